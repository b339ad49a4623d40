"""The options of `prepare`. This module has no slow imports, so that `--help` is fast."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class SplitOptions:
    by: str = "subject"  # Or "frame", as in the papers.
    resplit: bool = False  # Ignore the source's own splits.
    test_fraction: float = 0.2
    validation_fraction: float = 0.2  # Of the data outside the test split.
    fold_count: int | None = None
    fold_index: int | None = None  # None writes all folds.
    seed: int = 0

    def to_json(self) -> dict[str, Any]:
        """Returns `split` of summary.json."""
        shares = {"test_share": self.test_fraction, "validation_share": self.validation_fraction}
        folds = {"folds": self.fold_count, "fold": self.fold_index}
        return {"by": self.by, "resplit": self.resplit, **shares, **folds, "seed": self.seed}


@dataclasses.dataclass(frozen=True)
class PrepareOptions:
    """An option that changes the shards must also be serialized in `fingerprints.hash_request`."""

    split: SplitOptions = SplitOptions()
    positive_class: str | None = None
    classes: tuple[str, ...] = ()  # The classes to keep. Empty: the data set's default.
    stride: int = 5  # Between the kept frames of a video.
    train_strides: Mapping[str, int] = dataclasses.field(default_factory=dict)  # By class.
    seat: str | None = None
    crop_types: tuple[str, ...] = ()  # Empty: all.
    max_skipped_fraction: float = 0.05
    worker_count: int | None = None
    overwrite: bool = False
    ordinal: bool = False  # Order the classes by value.

    def get_stride(self, split: str, label: str) -> int:
        """Only the training split is rebalanced by class."""
        return self.train_strides.get(label, self.stride) if split == "train" else self.stride


def count_usable_cores() -> int:
    """Counts the cores in the process's affinity mask, which a cluster's scheduler may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
