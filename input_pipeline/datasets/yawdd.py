"""YawDD (Abtahi et al., 2014): cabin videos, labelled whole by their names."""

import posixpath
import re

from input_pipeline.datasets.dataset import Dataset, Item
from input_pipeline.datasets.registry import register_dataset
from input_pipeline.datasets.source import Source

_NAME = re.compile(
    r"(?P<number>\d+)-(?P<gender>female|male)(?P<glasses>no|sun)?[a-z ]*"
    r"(?:-\s*(?P<behavior>normal|talking|yawning|talking\s*&\s*yawning))?\s*(?:\.\w+)+"
)
_WARNING = "YawDD labels whole videos: many frames of a `yawn` video show no yawn, which caps accuracy by frame."


@register_dataset("yawdd", expects="the mirror camera's videos, named like 1-FemaleNoGlasses-Yawning.avi")
def read(source: Source) -> Dataset:
    items, ignored = [], {}
    for path in source.videos():
        name = posixpath.basename(path).lower()
        if (match := _NAME.fullmatch(name)) and not match["behavior"]:
            ignored[path] = "the dash camera's videos mix all behaviours and have no label"
        elif match:
            behavior = match["behavior"].replace(" ", "")
            glasses = {"no": "no", "sun": "sunglasses", None: "yes" if "glasses" in name else "no"}[match["glasses"]]
            subject = f"{match['gender']}{int(match['number']):02d}"  # Numbers repeat across genders.
            label = "yawn" if "yawning" in behavior else "no_yawn"
            attributes = {"behaviour": behavior, "glasses": glasses}
            items.append(Item(path, label, subject, match["gender"], attributes=attributes))
    return Dataset(items, ignored=ignored, warnings=(_WARNING,))
