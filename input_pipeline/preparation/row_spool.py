"""A feature table's rows in temporary files, from which each recording is read in the order of its frames."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from jaxtyping import Float32, Int

from input_pipeline.datasets.feature_tables import (
    MAX_FEATURES,
    RECORDING_COLUMNS,
    Chunk,
    FeatureTable,
    read_features,
    read_numbers,
)
from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_class, parse_gender, parse_split

MAX_CATEGORIES = 256  # Of the labels, and of an attribute.
_MAX_FRAME = 2**40
_BLOCK_BYTES = 2**23


def _parse_source(cell: str) -> str:
    if not cell:
        raise UserError("the recording's name is missing. Fill it in, or remove the row.")
    return cell


def _parse_known_gender(cell: str) -> str:
    return "" if (gender := parse_gender(cell)) == "unknown" else gender


_RECORDING_PARSERS: dict[str, Callable[[str], str]] = {
    "gender": _parse_known_gender,
    "split": lambda cell: parse_split(cell) or "",
}


@dataclasses.dataclass
class SpooledRecording:
    runs: list[range] = dataclasses.field(default_factory=list)  # Its rows in the spool.
    fields: dict[str, str] = dataclasses.field(default_factory=dict)  # The known values of RECORDING_COLUMNS.


class RowSpool:
    """Reads `table` once. Memory depends on the longest recording, and not on the table's size.

    Args:
        table: The source.
        features: The value of `--features`.
        frame_stride: Only frames whose index is a multiple of this are kept.
        files: Two empty temporary files, for the rows' keys and their feature values.

    Attributes:
        categories: The values of `label` and of each attribute, in the order of their codes.
        dropped_columns: The columns that are no features, and have too many values for an attribute.
    """

    def __init__(
        self, table: FeatureTable, features: Sequence[str], frame_stride: int, files: Sequence[IO[bytes]]
    ) -> None:
        self._key_file, self._value_file = files
        self._location, self._row_count, self.digest = table.location, 0, hashlib.sha256()
        self.recordings: dict[str, SpooledRecording] = collections.defaultdict(SpooledRecording)
        self.feature_names: list[str] = []
        self.dropped_columns: set[str] = set()
        for index, chunk in enumerate(table.read_chunks()):
            if index == 0:
                self.feature_columns, attributes = table.select_columns(chunk, features)
                self.categories: dict[str, dict[str, int]] = {name: {} for name in ("label", *attributes)}
                codes = ("codes", "<i2", (len(self.categories),))
                self._key_type = np.dtype([("frame", "<i8"), ("time", "<f8"), ("row", "<i8"), codes])
            self._write_chunk(chunk, frame_stride)
        for file in files:
            file.flush()

    def _write_chunk(self, chunk: Chunk, frame_stride: int) -> None:
        frames, keys = read_numbers(chunk, "frame"), np.zeros(len(chunk), self._key_type)
        for row in np.flatnonzero(~((frames >= 0) & (frames < _MAX_FRAME) & (frames == frames.round())))[:1]:
            raise chunk.make_error(row, f"frame={chunk.columns['frame'][row]!r} is not an integer of 0 or more.")
        keys["frame"], keys["time"] = frames, read_numbers(chunk, "time")
        for index, column in enumerate(self.categories):
            keys["codes"][:, index] = self._encode_categories(chunk, column)
        sources, source_codes = chunk.parse_distinct("source", _parse_source)
        for column in filter(chunk.columns.__contains__, RECORDING_COLUMNS):
            self._update_fields(chunk, column, sources, source_codes)
        values = self._read_values(chunk)
        order = np.flatnonzero(keys["frame"] % frame_stride == 0)
        order = order[np.argsort(source_codes[order], kind="stable")]
        keys, start = keys[order], self._row_count
        keys["row"] = start + np.arange(len(order))
        for source, count in zip(sources, np.bincount(source_codes[order]).tolist(), strict=False):
            if count:
                self.recordings[source].runs.append(range(self._row_count, self._row_count + count))
                self._row_count += count
        for file, array in ((self._key_file, keys), (self._value_file, values[order])):
            file.write(content := array.tobytes())
            self.digest.update(content)

    def _read_values(self, chunk: Chunk) -> Float32[np.ndarray, "rows features"]:
        matrices = {column: read_features(chunk, column) for column in self.feature_columns}
        names = [
            column if matrix.shape[1] == 1 else f"{column}_{index}"
            for column, matrix in matrices.items()
            for index in range(matrix.shape[1])
        ]
        if not 1 <= len(names) <= MAX_FEATURES:
            raise UserError(f"{chunk.name} has {len(names):,} features, and must have from 1 to {MAX_FEATURES:,}.")
        self.feature_names = self.feature_names or names
        if names != self.feature_names:
            raise chunk.make_error(
                0, f"there are {len(names)} features from here, and {len(self.feature_names)} before."
            )
        return np.concatenate(list(matrices.values()), axis=1)

    def _encode_categories(self, chunk: Chunk, column: str) -> Any:
        if column in self.dropped_columns:
            return 0
        values, codes = chunk.parse_distinct(column, parse_class if column == "label" else str)
        known = self.categories[column]
        indices = [known.setdefault(value, len(known)) for value in values[: MAX_CATEGORIES + 1]]
        if max(len(known), len(values)) <= MAX_CATEGORIES:
            return np.array(indices)[codes]
        if column == "label":
            raise UserError(f"{chunk.name} has over {MAX_CATEGORIES} distinct labels. Bin them into classes.")
        self.dropped_columns.add(column)
        return 0

    def _update_fields(self, chunk: Chunk, column: str, sources: list[str], source_codes: np.ndarray) -> None:
        values, codes = chunk.parse_distinct(column, _RECORDING_PARSERS.get(column, str))
        pairs = source_codes.astype(np.int64) * len(values) + codes
        for row in np.sort(np.unique(pairs, return_index=True)[1]).tolist():
            source, value = sources[source_codes[row]], values[codes[row]]
            if value and (earlier := self.recordings[source].fields.setdefault(column, value)) != value:
                raise chunk.make_error(
                    row, f"{source} has {column}={value} here and {earlier} earlier. A recording has one {column}."
                )

    def read_keys(self, source: str) -> np.ndarray:
        """Returns a recording's `frame`, `time`, `row` and category `codes`, by frame. Refuses a repeated frame."""
        keys = np.concatenate([_read_rows(self._key_file, self._key_type, run) for run in self.recordings[source].runs])
        if (np.diff(keys["frame"]) <= 0).any():
            keys = keys[np.argsort(keys["frame"])]
        for frame in keys["frame"][1:][np.diff(keys["frame"]) == 0][:1]:
            raise UserError(
                f"{self._location} has two rows for frame {frame} of {source}. Remove one, or give each recording "
                "its own `source`."
            )
        return keys

    def read_values(self, rows: Int[np.ndarray, " rows"]) -> Iterator[Float32[np.ndarray, "block features"]]:
        """Yields the values of `rows` in blocks. Each block has its own mapping, so resident memory stays bounded."""
        shape = self._row_count, len(self.feature_names)
        for block in np.array_split(rows, math.ceil(len(rows) * shape[1] * 4 / _BLOCK_BYTES)):
            yield np.asarray(np.memmap(self._value_file, np.float32, "r", shape=shape)[block])


def _read_rows(file: IO[bytes], dtype: np.dtype, rows: range) -> np.ndarray:
    file.seek(rows.start * dtype.itemsize)
    return np.frombuffer(file.read(len(rows) * dtype.itemsize), dtype)
