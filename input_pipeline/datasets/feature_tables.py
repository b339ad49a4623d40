"""Reads a feature table in chunks of bounded size: CSV, Parquet, a zip file of either, or `monitor --output`."""

import contextlib
import dataclasses
import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jaxtyping import Float32

from input_pipeline.media.file_types import is_system_file
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.labels import COLUMN_ALIASES, MONITOR_SIGNALS
from swin_flax.core.tables import Cells, Table, normalize_column_name, parse_number, parse_table_chunks

EMBEDDING = "embedding"
METADATA_KEY = "swin_flax"  # Of a Parquet file that `embed` wrote.
RECORDING_COLUMNS = ("subject", "gender", "split", "fold")
KEY_COLUMNS = ("source", "frame", "label", "time", *RECORDING_COLUMNS)
MAX_FEATURES = 2**14
_CHUNK_VALUES = 2**20
_MONITOR_TABLE = "frames.csv"
_INDEX_PREFIXES = ("__index_level_", "unnamed:_")  # A row index that pandas saved would leak the label.
_MISSING_CELLS = ("", "nan", "na", "n/a", "#n/a", "null", "none", "?")


@dataclasses.dataclass(frozen=True)
class _ParquetChunk:
    """Rows of a Parquet file, behind the interface of `Table`. Numeric columns keep their type."""

    name: str
    columns: dict[str, Cells]
    first_row: int

    def __len__(self) -> int:
        return len(self.columns["frame"])

    def make_error(self, row: int, message: str) -> UserError:
        return UserError(f"{self.name}, row {self.first_row + row + 1}: {message}")

    def parse_distinct(self, column: str, parser: Any) -> Any:
        columns = {}
        if column in self.columns:
            columns[column] = Cells(pc.utf8_trim_whitespace(self.columns[column].array.cast(pa.string()).fill_null("")))
        text_chunk: Any = dataclasses.replace(self, columns={"frame": self.columns["frame"]} | columns)
        return Table.parse_distinct(text_chunk, column, parser)


Chunk = Table | _ParquetChunk


class FeatureTable:
    """The rows of `--source`.

    Args:
        location: The table, or the output directory of `monitor`.
        has_labels: Whether the table must have a `label` column.

    Attributes:
        metadata: What `embed` stored about the classes and the frame model. It is set once a chunk has been read.
    """

    def __init__(self, location: Path, has_labels: bool) -> None:
        if not location.exists():
            raise UserError(f"There is nothing at {location}. Give --source a feature table, or `monitor --output`.")
        self.location, self.is_monitor_output = location, location.is_dir()
        if self.is_monitor_output and has_labels:
            raise UserError(f"--source {location} is a directory. The output of `monitor` needs --annotations.")
        self._required = ("source", "frame", "label")[: 2 + has_labels]
        self.metadata: dict[str, Any] = {}

    def read_chunks(self) -> Iterator[Chunk]:
        try:
            if self.is_monitor_output:
                yield from self._read_monitor_output()
            elif self.location.suffix.lower() == ".zip":
                with zipfile.ZipFile(self.location) as archive, archive.open(self._find_member(archive)) as file:
                    yield from self._read_file(file, f"{self.location}/{file.name}")
            else:
                with self.location.open("rb") as file:
                    yield from self._read_file(file, str(self.location))
        except (zipfile.BadZipFile, pa.ArrowException) as error:
            raise UserError(f"{self.location} is damaged ({error}). Copy or write it again.") from error

    def _find_member(self, archive: zipfile.ZipFile) -> str:
        names = [name for name in archive.namelist() if not any(map(is_system_file, name.split("/")))]
        tables = [name for name in names if name.lower().endswith((".csv", ".tsv", ".parquet"))]
        if len(tables) != 1:
            raise UserError(f"{self.location} must hold one .csv or .parquet file, and holds {len(tables)}.")
        return tables[0]

    def _read_file(self, file: IO[bytes], name: str) -> Iterator[Chunk]:
        if not name.lower().endswith(".parquet"):
            yield from parse_table_chunks(file, name, self._required, COLUMN_ALIASES)
            return
        parquet, first_row = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False), 0
        schema = parquet.schema_arrow
        self.metadata = json.loads((schema.metadata or {}).get(METADATA_KEY.encode(), "{}"))
        names = [normalize_column_name(title) for title in schema.names]
        names = [title if COLUMN_ALIASES.get(title) in names else COLUMN_ALIASES.get(title, title) for title in names]
        if not set(self._required) <= set(names) or len(set(names)) < len(names) or not parquet.metadata.num_rows:
            raise UserError(f"{name} needs rows, and distinct column names that include {', '.join(self._required)}.")
        value_count = sum(getattr(field.type, "list_size", 2**10 if field.type.num_fields else 1) for field in schema)
        for batch in parquet.iter_batches(max(1, _CHUNK_VALUES // value_count), use_threads=False):
            cells = (Cells(pa.chunked_array([column])) for column in batch.columns)
            yield _ParquetChunk(name, dict(zip(names, cells, strict=True)), first_row)
            first_row += len(batch)

    def _read_monitor_output(self) -> Iterator[Chunk]:
        paths = sorted(path for path in self.location.rglob(_MONITOR_TABLE) if path.parent != self.location)
        if not paths:
            raise UserError(f"{self.location} holds no PATH/{_MONITOR_TABLE}. Give a directory that `monitor` wrote.")
        for path in paths:
            if not path.with_name("summary.json").exists():
                raise UserError(f"The monitor has not finished {path.parent}. Run it again, or remove that directory.")
            source = path.parent.relative_to(self.location).as_posix()
            with path.open("rb") as file:
                for table in parse_table_chunks(file, str(path), ("frame", "time")):
                    sources = Cells(pa.chunked_array([pa.repeat(source, len(table))]))
                    yield dataclasses.replace(table, columns=table.columns | {"source": sources})

    def select_columns(self, chunk: Chunk, features: Sequence[str]) -> tuple[list[str], list[str]]:
        """Returns the feature columns and the attribute columns, given the first chunk and `--features`."""
        candidates = [
            name for name in chunk.columns if name not in KEY_COLUMNS and not name.startswith(_INDEX_PREFIXES)
        ]
        selected = list(dict.fromkeys(map(normalize_column_name, features)))
        if unknown := format_truncated_list(name for name in selected if name not in candidates):
            raise UserError(
                f"--features names {unknown}, and {chunk.name} has {format_truncated_list(candidates, 30)}."
            )
        if self.is_monitor_output:
            return selected or [name for name in MONITOR_SIGNALS if name in candidates], []
        if not selected:
            selected = [EMBEDDING] if EMBEDDING in candidates else [c for c in candidates if _is_numeric(chunk, c)]
        if not selected:
            raise UserError(f"{chunk.name} has no numeric column and no `{EMBEDDING}` column. Add the features.")
        return selected, [c for c in candidates if c not in selected and not chunk.columns[c].array.type.num_fields]


def _is_numeric(chunk: Chunk, column: str) -> bool:
    """A text column is numeric if most of its known cells are, so that a mistyped number raises an error later."""
    array = chunk.columns[column].array
    if not isinstance(chunk, Table):
        return pa.types.is_floating(array.type) or pa.types.is_integer(array.type) or pa.types.is_null(array.type)
    counts = {True: 0, False: 0}
    for entry in array.value_counts()[:1000].to_pylist():
        if entry["values"].lower() not in _MISSING_CELLS:
            try:
                counts[math.isfinite(parse_number(entry["values"]))] += entry["counts"]
            except UserError:
                counts[False] += entry["counts"]
    return counts[True] >= counts[False]


def read_numbers(chunk: Chunk, column: str) -> np.ndarray:
    """Returns a column as float64, with NaN for an unknown value. An absent column is unknown."""
    if column in chunk.columns:
        array = chunk.columns[column].array
        if isinstance(chunk, Table):
            array = pc.if_else(pc.equal(array, ""), None, pc.replace_substring(array, ",", "."))
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            if not np.isinf(numbers := array.cast(pa.float64()).to_numpy()).any():
                return numbers
    values, codes = chunk.parse_distinct(column, lambda c: math.nan if c.lower() in _MISSING_CELLS else parse_number(c))
    return np.array(values)[codes]


def read_features(chunk: Chunk, column: str) -> Float32[np.ndarray, "rows width"]:
    """Returns a numeric column, or one of lists of equal length, with NaN for unknown values."""
    if column not in chunk.columns:
        raise UserError(f"{chunk.name} has no column {column}, which the other tables have.")
    array = chunk.columns[column].array
    if column == EMBEDDING and isinstance(chunk, Table):  # A list as text, such as "[0.1, 0.2]".
        text = pc.utf8_trim_whitespace(pc.replace_substring_regex(array, r"[\[\],;]", " "))
        array = pc.utf8_split_whitespace(pc.if_else(pc.equal(text, ""), None, text))
    if not array.type.num_fields:
        values = read_numbers(chunk, column)[:, None]
    else:
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        width = getattr(array.type, "list_size", None) or lengths[np.argmax(lengths > 0)]
        for row in np.flatnonzero((lengths != width) & (lengths > 0))[:1]:
            raise chunk.make_error(row, f"{column} has {lengths[row]} values, and an earlier row has {width}.")
        values = np.full((len(chunk), width), np.nan)
        try:
            flat = pc.list_flatten(array).cast(pa.float64()).to_numpy()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise UserError(f"{chunk.name}: the column {column} must hold lists of numbers ({error}).") from error
        values[lengths > 0] = flat.reshape(np.count_nonzero(lengths), width)
    for row in np.flatnonzero((np.abs(values) > 1e30).any(axis=1))[:1]:
        raise chunk.make_error(row, f"{column} is infinite or above 1e30. Leave an unknown value empty.")
    return values.astype(np.float32)
