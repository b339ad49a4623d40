"""The frame release of NTHU-DDD: images of four subjects, with everything in their names."""

import re

from input_pipeline.datasets.dataset import Dataset, Item, remove_repeats
from input_pipeline.datasets.nthu import BEHAVIOR, SCENARIO, Recording
from input_pipeline.datasets.registry import register_dataset
from input_pipeline.datasets.source import Source
from swin_flax.core.labels import parse_class

FILE_NAME = re.compile(
    rf"(?:^|/)(?P<subject>\d+)_{SCENARIO}_{BEHAVIOR}_(?P<frame>\d{{1,9}})_(?P<label>(?:not)?drowsy)\.\w+$",
    re.IGNORECASE,
)


@register_dataset("nthu_frames", expects="images named like 001_glasses_sleepyCombination_1000_drowsy.jpg")
def read(source: Source) -> Dataset:
    items, ignored = remove_repeats(map(_parse_item, filter(None, map(FILE_NAME.search, source.images()))))
    return Dataset([items[key] for key in sorted(items)], ignored=ignored)


def _parse_item(match: re.Match[str]) -> tuple[tuple[Recording, int], Item]:
    recording, frame, label = Recording.from_match(match), int(match["frame"]), parse_class(match["label"])
    item = Item(match.string, label, recording.subject, attributes=recording.get_attributes(), frame=frame)
    return (recording, frame), item
