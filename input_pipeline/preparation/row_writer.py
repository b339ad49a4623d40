"""Writes the column files of feature rows, and summarizes a split of their recordings."""

import collections
import contextlib
import dataclasses
import hashlib
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.annotations.labeling import IntervalLabels
from input_pipeline.datasets.dataset import Dataset, Item
from input_pipeline.preparation.row_spool import RowSpool
from input_pipeline.preparation.shard_writer import SplitCounter
from input_pipeline.shards import compute_file_checksum
from input_pipeline.windows import COLUMN_TYPES, get_column_file

_SAMPLE_VALUES = 2**21  # Normalization is estimated from about this many values, of at least _MIN_SAMPLE_ROWS rows.
_MIN_SAMPLE_ROWS = 2**11
_NORMAL_IQR = 1.349  # Standard deviations.


@dataclasses.dataclass(frozen=True)
class StoredRecording:
    item: Item
    start: int  # The index of its first row.
    row_count: int
    checksum: str  # Of its feature values.
    attributes: Mapping[str, str]  # Those that all of its rows share.
    counts: list[tuple[int, dict[str, str], int]]  # Label, attributes and the count of such rows.


class RowWriter:
    """Writes the rows of `dataset`'s recordings into `directory`, by recording and then by frame.

    Attributes:
        frame_step: The most common difference between the frames of consecutive rows. A larger one is a gap.
        row_seconds: The mean time of that step, or None without times.
        gap_counts: For each class, the count of its rows that follow a gap.
    """

    def __init__(self, directory: Path, spool: RowSpool, dataset: Dataset, class_names: Sequence[str]) -> None:
        self._spool, self._class_names = spool, class_names
        self._attributes = {
            name: sorted(values)
            for name, values in spool.categories.items()
            if name != "label" and name not in spool.dropped_columns
        }
        self.frame_step, self.row_seconds = _measure_row_spacing(spool, dataset.items)
        self.recordings: list[StoredRecording] = []
        self.gap_counts = np.zeros(len(class_names), np.int64)
        self._row_count = self._next_position = 0
        self.paths = [directory / get_column_file(column) for column in COLUMN_TYPES]
        with contextlib.ExitStack() as stack:
            self._files = dict(zip(COLUMN_TYPES, (stack.enter_context(p.open("wb")) for p in self.paths), strict=True))
            for item in dataset.items:
                self._write_recording(
                    item, {**item.get_attributes(0, 0), **dataset.subject_attributes.get(item.subject, {})}
                )
            for file in self._files.values():
                file.flush()
                os.fsync(file.fileno())
        self.checksums = {path.name: compute_file_checksum(path) for path in self.paths}

    def _write_recording(self, item: Item, attributes: Mapping[str, str]) -> None:
        keys, digest = self._spool.read_keys(item.path), hashlib.sha256()
        for values in self._spool.read_values(keys["row"]):
            self._files["features"].write(values.data)
            digest.update(values.data)
        increments = np.maximum(1, np.rint(np.diff(keys["frame"]) / self.frame_step)).astype(np.int64)
        labels, codes = self._read_labels(item, keys), np.zeros((len(keys), len(self._attributes)), np.int64)
        for index, (name, categories) in enumerate(self._attributes.items()):
            codes[:, index] = self._recode(keys, name, categories)
        positions = self._next_position + np.concatenate([[0], increments.cumsum()])
        columns = {"position": positions, "frame": keys["frame"], "time": keys["time"]}
        for name, column in (columns | {"label": labels, "attributes": codes}).items():
            self._files[name].write(column.astype(COLUMN_TYPES[name]).tobytes())
        self.gap_counts += np.bincount(labels[1:][increments > 1] + 1, minlength=len(self._class_names) + 1)[1:]
        groups = labels
        for column in codes.T:
            groups = np.unique(groups * 2**15 + column, return_inverse=True)[1]
        counts = [
            (int(labels[row]), {n: v[c] for (n, v), c in zip(self._attributes.items(), codes[row], strict=True)}, count)
            for row, count in zip(*(a.tolist() for a in np.unique(groups, True, return_counts=True)[1:]), strict=True)
            if labels[row] >= 0
        ]
        checksum = digest.hexdigest()[:16]
        self.recordings.append(StoredRecording(item, self._row_count, len(keys), checksum, attributes, counts))
        self._row_count, self._next_position = self._row_count + len(keys), positions[-1] + 1

    def _recode(self, keys: np.ndarray, column: str, values: Sequence[str]) -> np.ndarray:
        """Returns each row's index into `values`, or -1."""
        indices = [values.index(value) if value in values else -1 for value in self._spool.categories[column]]
        return np.array(indices)[keys["codes"][:, list(self._spool.categories).index(column)]]

    def _read_labels(self, item: Item, keys: np.ndarray) -> np.ndarray:
        if not isinstance(item.label, IntervalLabels):
            return self._recode(keys, "label", self._class_names)
        indices = {name: index for index, name in enumerate(self._class_names)}
        labels = map(item.get_label, keys["frame"], keys["time"])
        return np.fromiter((indices.get(label or "", -1) for label in labels), np.int64, len(keys))

    def summarize_splits(self, splits: Mapping[str, str]) -> dict[str, Any]:
        """Returns `splits` of summary.json, which counts labeled rows, given each recording's split."""
        counters: dict[str, SplitCounter] = collections.defaultdict(lambda: SplitCounter(self._class_names))
        for recording in self.recordings:
            item = recording.item
            for label, attributes, count in recording.counts:
                counters[splits[item.path]].add(
                    label, item.subject, item.gender, {**attributes, **recording.attributes}, count
                )
        return {name: counter.summarize() | {"files": {}} for name, counter in counters.items()}

    def describe_sequences(self, splits: Mapping[str, str]) -> dict[str, Any]:
        """Returns `sequences` of summary.json, given each recording's split."""
        recordings = [
            {
                "source": recording.item.path,
                "subject": recording.item.subject,
                "gender": recording.item.gender,
                "split": splits[recording.item.path],
                "attributes": recording.attributes,
                "start": recording.start,
                "rows": recording.row_count,
                "checksum": recording.checksum,
            }
            for recording in self.recordings
        ]
        center, scale = self._estimate_normalization([r for r in self.recordings if splits[r.item.path] == "train"])
        return {
            "features": self._spool.feature_names,
            "center": center.tolist(),
            "scale": scale.tolist(),
            "frame_step": self.frame_step,
            "row_seconds": self.row_seconds,
            "rows": self._row_count,
            "attributes": self._attributes,
            "recordings": recordings,
        }

    def _estimate_normalization(self, recordings: Sequence[StoredRecording]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each feature's median and robust standard deviation, from a fixed sample of `recordings`' rows."""
        feature_count, rng = len(self._spool.feature_names), np.random.default_rng(0)
        total = sum(recording.row_count for recording in recordings)
        fraction = min(1, max(_MIN_SAMPLE_ROWS, _SAMPLE_VALUES // feature_count) / max(1, total))
        samples = [np.full((1, feature_count), np.nan, np.float32)]
        for recording in recordings:
            stored = np.memmap(self.paths[0], COLUMN_TYPES["features"], "r", shape=(self._row_count, feature_count))
            samples.append(stored[recording.start + np.flatnonzero(rng.random(recording.row_count) < fraction)])
        sample = np.concatenate(samples).astype(np.float64)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A feature may be always unknown.
            (low, center, high), std = np.nanpercentile(sample, (25, 50, 75), axis=0), np.nanstd(sample, axis=0)
        scale = np.where(high - low > 1e-30, (high - low) / _NORMAL_IQR, np.where(std > 1e-30, std, 1))
        return np.nan_to_num(center), scale


def _measure_row_spacing(spool: RowSpool, items: Sequence[Item]) -> tuple[int, float | None]:
    steps: collections.Counter[int] = collections.Counter()
    seconds = frame_count = 0.0
    for item in items:
        keys = spool.read_keys(item.path)
        steps.update(dict(zip(*(a.tolist() for a in np.unique_counts(np.diff(keys["frame"]))), strict=True)))
        if (duration := keys["time"][-1] - keys["time"][0]) > 0:
            seconds, frame_count = seconds + duration, frame_count + keys["frame"][-1] - keys["frame"][0]
    step = max(sorted(steps), key=steps.__getitem__, default=1)
    return step, float(step * seconds / frame_count) if frame_count else None
