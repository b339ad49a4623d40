"""UTA-RLDD (Ghoddoosian et al., 2019): one video for each subject and state, in five folds."""

import re

from input_pipeline.datasets.dataset import Dataset, Item
from input_pipeline.datasets.registry import register_dataset
from input_pipeline.datasets.source import Source

_NAME = re.compile(r"(?:^|/)(?P<subject>\d+)/(?P<state>0|5|10)(?:_\d+)?\.\w+$")
_FOLD = re.compile(r"fold(\d)_part", re.IGNORECASE)
_LABELS = {"0": "alert", "5": "low_vigilance", "10": "drowsy"}
_WARNING = "UTA-RLDD labels whole videos: a single frame of a `drowsy` video may look alert."


@register_dataset("uta_rldd", expects="videos such as Fold1_part1/01/0.mp4 and Fold1_part1/01/10.mov")
def read(source: Source) -> Dataset:
    items, folds = [], {}
    for match in filter(None, map(_NAME.search, source.videos())):
        path, subject = match.string, match["subject"].zfill(2)
        items.append(Item(path, _LABELS[match["state"]], subject))
        if fold := _FOLD.findall(path):
            folds[subject] = int(fold[-1]) - 1
    values = {label: float(state) for state, label in _LABELS.items()}
    return Dataset(items, subject_folds=folds, classes=("alert", "drowsy"), class_values=values, warnings=(_WARNING,))
