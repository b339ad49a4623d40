"""MRL Eye (Fusek, 2018): infrared patches of one eye. Copies regroup the files, so only their names are trusted."""

import functools
import posixpath
import re

from input_pipeline.datasets.dataset import Dataset, Item, remove_repeats
from input_pipeline.datasets.registry import register_dataset
from input_pipeline.datasets.source import Source
from swin_flax.core.downloads import Download

DOWNLOAD = Download("mrlEyes_2018_01.zip", "https://mrl.cs.vsb.cz/data/eyedataset/mrlEyes_2018_01.zip", None)
FILE_NAME = re.compile(r"(s\d{4})_\d+_([01])_([01])_([01])_([012])_([01])_(\d\d)(?!\d)", re.IGNORECASE)

_SUBJECT_SPLITS = {
    **dict.fromkeys(("s0001", "s0013", "s0016", "s0024", "s0026", "s0030", "s0031"), "test"),
    **dict.fromkeys(("s0003", "s0015", "s0017", "s0027"), "validation"),
}


@register_dataset(
    "mrl",
    expects="images named like s0001_00001_0_0_0_0_0_01.png",
    download=lambda: DOWNLOAD.fetch("Download it yourself and give it as --source."),
)
def read(source: Source) -> Dataset:
    matches = ((path, FILE_NAME.match(posixpath.basename(path))) for path in source.images())
    items, ignored = remove_repeats((match[0].lower(), _parse_item(path, match)) for path, match in matches if match)
    return Dataset([items[name] for name in sorted(items)], "eye", _SUBJECT_SPLITS, ignored=ignored)


def _parse_item(path: str, match: re.Match[str]) -> Item:
    subject, gender, glasses, state, *conditions = match.groups()
    label, attributes = ("closed", "open")[int(state)], _parse_attributes(glasses, *conditions)
    return Item(path, label, subject.lower(), ("male", "female")[int(gender)], attributes=attributes)


@functools.cache
def _parse_attributes(glasses: str, reflections: str, lighting: str, sensor: str) -> dict[str, str]:
    return {
        "glasses": ("no", "yes")[int(glasses)],
        "reflections": ("none", "small", "big")[int(reflections)],
        "lighting": ("bad", "good")[int(lighting)],
        "sensor": sensor,
    }
