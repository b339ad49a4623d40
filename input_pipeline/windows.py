"""Prepared feature rows, and the windows over them. Windows are gathered from memory-mapped rows, never stored."""

import copy
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float32, Int

from input_pipeline.batches import Batch, BatchOptions
from input_pipeline.shards import Record, Shards
from swin_flax.core.conditions import UNKNOWN
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.files import is_local
from swin_flax.core.labels import FEATURE_STREAM

# A stored format: one headerless little-endian file for each column. `features` and `attributes` are matrices.
# `position` increases by 1 from row to row, and by more across a gap. `label` is -1 in a row without a class.
COLUMN_TYPES = {
    "features": "<f4",
    "attributes": "<i2",
    "position": "<i8",
    "frame": "<i8",
    "time": "<f8",
    "label": "<i4",
}

Indices = Int[np.ndarray, " examples"]
WindowValues = Float32[np.ndarray, "examples window features"]


def get_column_file(column: str) -> str:
    return f"{column}.rows"


def compute_window_offsets(end_offsets: Indices, window: int) -> Int[np.ndarray, "examples window"]:
    """Returns the offsets, from its recording's first row, of the rows of each window.

    A window that would start before the recording repeats the rows up to its end cyclically. Constant or masked
    padding would show the model how short the recording is.
    """
    ends = end_offsets[:, None]
    return (ends + np.arange(1 - window, 1)) % (ends + 1)


class Windows(Sequence[Record]):
    """The windows of one split. A `Record` describes a window's last row, and its crop is the recording's checksum."""

    def __init__(self, shards: "WindowedShards", split: str) -> None:
        self._shards, sequences = shards, shards.summary["sequences"]
        self._attribute_values: dict[str, list[str]] = sequences["attributes"]
        self._recordings = [recording for recording in sequences["recordings"] if recording["split"] == split]
        ends = [self._find_end_rows(recording) for recording in self._recordings]
        self._start_rows = np.array([recording["start"] for recording in self._recordings], np.int64)
        self._end_rows = np.concatenate([np.empty(0, np.int64), *ends])

    def _find_end_rows(self, recording: Mapping[str, Any]) -> Indices:
        """Returns every `stride`-th labeled row that ends a whole window, or else the last labeled row."""
        start, columns = recording["start"], self._shards.columns
        rows = start + np.flatnonzero(columns["label"][start : start + recording["rows"]] >= 0)
        whole = rows[columns["position"][rows] - columns["position"][start] >= self._shards.window - 1]
        return whole[:: self._shards.stride] if len(whole) else rows[-1:]

    def _find_recordings(self, rows: Any) -> Any:
        return np.searchsorted(self._start_rows, rows, side="right") - 1

    def __len__(self) -> int:
        return len(self._end_rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        row, columns = self._end_rows[index], self._shards.columns
        recording, time = self._recordings[self._find_recordings(row)], float(columns["time"][row])
        codes = zip(self._attribute_values.items(), columns["attributes"][row].tolist(), strict=True)
        return Record(
            {FEATURE_STREAM: recording["checksum"].encode()},
            int(columns["label"][row]),
            recording["subject"],
            recording["gender"],
            recording["source"],
            int(columns["frame"][row]),
            {name: values[code] for (name, values), code in codes} | recording["attributes"],
            None if np.isnan(time) else time,
        )

    def read_labels(self, indices: Indices | slice = slice(None)) -> Indices:
        return self._shards.columns["label"][self._end_rows[indices]]

    def read_values(self, indices: Indices) -> WindowValues:
        """Returns the windows' feature values. An unknown value, and every value of a row in a gap, is NaN."""
        positions, window = self._shards.columns["position"], self._shards.window
        end_rows = self._end_rows[indices]
        first_positions = positions[self._start_rows[self._find_recordings(end_rows)]]
        expected = first_positions[:, None] + compute_window_offsets(positions[end_rows] - first_positions, window)
        rows = np.maximum(end_rows[:, None] + np.arange(1 - window, 1), 0)
        is_displaced = positions[rows] != expected  # Only beside a gap, or in a repeated recording.
        rows[is_displaced] = np.searchsorted(positions, expected[is_displaced])
        values = self._shards.columns["features"].take(rows, axis=0)
        values[positions[rows] != expected] = np.nan
        return values

    def read_batch(self, indices: Indices, options: BatchOptions, is_conditioned: bool) -> Batch:
        if is_conditioned:
            condition = np.array([options.get_targets(self[index])["condition"] for index in indices])
        else:
            condition = np.zeros(len(indices), np.int32)
        values = {FEATURE_STREAM: self.read_values(indices)}
        return {"images": values, "condition": condition, "label": self.read_labels(indices)}


class WindowedShards(Shards):
    """A directory of feature rows, whose examples are its windows.

    Args:
        shards: The result of `prepare --dataset features`.
        window: The row count of a window.
        stride: The row count between the ends of consecutive windows.

    Raises:
        UserError: `shards` holds images, is not on a local disk, or has a truncated file.
    """

    def __init__(self, shards: Shards, window: int, stride: int) -> None:
        if not shards.has_sequences:
            raise UserError(
                f"A temporal model reads feature rows, and {shards.directory} holds images. "
                "Run `embed` on it, and then `prepare --dataset features`."
            )
        if not is_local(shards.directory):
            raise UserError(f"Feature rows are memory-mapped, so copy or mount {shards.directory} on a local disk.")
        vars(self).update(vars(shards))
        self.window, self.stride, self.summary = window, stride, copy.deepcopy(shards.summary)
        self.columns = {name: self._map_column(name) for name in COLUMN_TYPES}
        self._windows = {split: Windows(self, split) for split in self.summary["splits"]}
        for split, windows in self._windows.items():
            counts = np.bincount(windows.read_labels(), minlength=len(self.class_names)).tolist()
            labels = dict(zip(self.class_names, counts, strict=True))
            self.summary["splits"][split] |= {"examples": len(windows), "labels": labels}

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(self.summary["sequences"]["features"])

    def _map_column(self, column: str) -> np.ndarray:
        sequences, dtype = self.summary["sequences"], np.dtype(COLUMN_TYPES[column])
        shape = (sequences["rows"], *([len(sequences[column])] if column in ("features", "attributes") else []))
        path, size = self.directory / get_column_file(column), np.prod(shape) * dtype.itemsize
        if not path.exists() or path.stat().length != size:
            raise UserError(f"{path} is missing or damaged. Copy the data again, or repeat its `prepare` command.")
        return np.asarray(np.memmap(os.fspath(path), dtype, "r", shape=shape)) if size else np.empty(shape, dtype)

    def validate_features(self, names: Sequence[str], encoder_fingerprint: str, frame_step: int) -> None:
        """Raises UserError unless the rows have the features that a model trained on."""
        if self.feature_names != tuple(names):
            raise UserError(
                f"The model reads the features {format_truncated_list(names)}, and {self.directory} has "
                f"{format_truncated_list(self.feature_names)}. Prepare it with the same --features, in that order."
            )
        if len({encoder_fingerprint, self.summary["sequences"]["encoder_fingerprint"]} - {""}) > 1:
            raise UserError(f"The model trained on the embeddings of another frame model than {self.directory} holds.")
        if frame_step != (actual := self.summary["sequences"]["frame_step"]):
            raise UserError(
                f"The model trained on rows that are {frame_step} frames apart, and those of {self.directory} are "
                f"{actual} apart. Prepare it with --every {frame_step}."
            )

    def records(self, split: str) -> Any:
        return self._windows.get(split, ())


@dataclasses.dataclass(frozen=True)
class EvaluationWindows(Sequence[Batch]):
    """Every window of a split once, in the format of `EvaluationBatches`."""

    windows: Windows
    options: BatchOptions
    is_conditioned: bool

    def __len__(self) -> int:
        return -(-len(self.windows) // self.options.batch_size)

    def __getitem__(self, step: Any) -> Any:
        rows = np.array(self.options.get_row_indices(range(len(self))[step]))
        batch = self.windows.read_batch(np.minimum(rows, len(self.windows) - 1), self.options, self.is_conditioned)
        views = {FEATURE_STREAM: batch["images"][FEATURE_STREAM][:, None]}
        return batch | {"images": views, "mask": rows < len(self.windows)}


class TrainingWindows(Sequence[Batch]):
    """This host's slice of each step's global batch, which depends only on `seed` and the step.

    `create_training_batches` describes the arguments. It reads one example at a time, which would take longer than
    a temporal model's step.
    """

    def __init__(
        self,
        windows: Windows,
        options: BatchOptions,
        is_conditioned: bool,
        steps: range,
        *,
        seed: int,
        hide_probability: float = 0.0,
        sampling_groups: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self._windows, self._options, self._is_conditioned, self._steps = windows, options, is_conditioned, steps
        self._seed, self._hide_probability, self._groups = seed, hide_probability, sampling_groups
        self._get_order = functools.lru_cache(maxsize=2)(self._draw_order)

    def _draw_order(self, epoch: int) -> Indices:
        rng = np.random.default_rng((self._seed, 0, epoch))
        if not self._groups:
            return rng.permutation(len(self._windows))
        choices = rng.integers(list(map(len, self._groups)))
        return rng.permutation([group[choice] for group, choice in zip(self._groups, choices, strict=True)])

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: Any) -> Any:
        step, options = self._steps[index], self._options
        rows = np.array(options.get_row_indices(step))
        epochs, offsets = np.divmod(rows, len(self._groups or self._windows))
        orders = [self._get_order(epoch)[offsets[epochs == epoch]] for epoch in range(epochs[0], epochs[-1] + 1)]
        batch = self._windows.read_batch(np.concatenate(orders), options, self._is_conditioned)
        if self._is_conditioned:
            samples = np.random.default_rng((self._seed, 1, step)).random(options.batch_size)[rows % options.batch_size]
            batch["condition"][samples < self._hide_probability] = options.condition.encode_value(UNKNOWN)
        return batch
