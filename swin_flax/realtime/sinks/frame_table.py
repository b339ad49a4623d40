"""The per-frame CSV table. A row holds the policy's whole input, so that the policy can be replayed from the table."""

import csv
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from swin_flax.core.errors import UserError
from swin_flax.core.table_writing import TableWriter
from swin_flax.realtime.records import EYE_TYPES, RESULT_COLUMNS, STORED_DECIMALS, FrameResult, Measurement

_CHUNK_ROWS = 1024
_LEADING_COLUMNS = ["frame", "time", "face", "state", *EYE_TYPES]
_CLOSURE_COLUMNS = ["closure", "closure_seconds", "alarm", "perclos", "score"]
_OTHER_RESULT_COLUMNS = [name for name in RESULT_COLUMNS if name not in _LEADING_COLUMNS + _CLOSURE_COLUMNS]
# Every other field of Measurement, which is a bool or an optional float, is a column of the same name.
_SCALAR_FIELDS = {
    field.name: field
    for field in dataclasses.fields(Measurement)
    if field.name not in ("time", "has_face", "eyes", "others")
}
_BOOLEANS = {"0": False, "1": True}


class FrameTableWriter:
    """Writes one row for each frame. `auxiliary_names` are the keys of `Measurement.others`."""

    def __init__(self, file: TextIO, auxiliary_names: Sequence[str]) -> None:
        raw_columns = [f"{name}_raw" for name in auxiliary_names]
        released_columns = [*_LEADING_COLUMNS, *_CLOSURE_COLUMNS, *auxiliary_names]
        header = [*released_columns, *_SCALAR_FIELDS, *raw_columns, *_OTHER_RESULT_COLUMNS]
        TableWriter(file, header)  # Only the header can hold the user's text.
        self._file, self._row_count = file, 0
        self._get_closure_cells = operator.attrgetter(*_CLOSURE_COLUMNS)
        self._get_other_cells = operator.attrgetter(*_OTHER_RESULT_COLUMNS)
        self._get_scalar_cells = operator.attrgetter(*_SCALAR_FIELDS)

    def write_result(self, result: FrameResult, frame_index: int | None = None) -> None:
        """`frame_index` is the frame's index in its video. The default is the row's index."""
        measurement = result.measurement
        cells = (
            measurement.has_face,
            result.state,
            *measurement.eyes,
            *self._get_closure_cells(result),
            *result.others.values(),
            *self._get_scalar_cells(measurement),
            *measurement.others.values(),
            *self._get_other_cells(result),
        )
        index = self._row_count if frame_index is None else frame_index
        self._file.write(f"{index},{measurement.time},{','.join(map(_format_cell, cells))}\n")
        self._row_count += 1


@functools.lru_cache(maxsize=2**13, typed=True)
def _format_cell(cell: float | str | None) -> str:
    """Cached, because most values recur, and formatting floats would be a third of a replay's time."""
    if isinstance(cell, float):
        return str(round(cell, STORED_DECIMALS) + 0.0)  # Adding 0.0 turns -0 into 0.
    return "" if cell is None else str(int(cell) if isinstance(cell, bool) else cell)


def read_measurements(
    lines: Iterable[str], name: object, auxiliary_names: Sequence[str] = ()
) -> Iterator[tuple[int, Measurement]]:
    """Yields the frame index and the measurement of each row that `FrameTableWriter` wrote, in constant memory.

    Raises:
        UserError: The table is damaged. The message calls it `name`.
    """
    reader = csv.reader(lines)
    try:
        header = next(reader, [])
        while rows := list(itertools.islice(reader, _CHUNK_ROWS)):
            columns = dict(zip(header, zip(*rows, strict=True), strict=True))
            yield from zip(map(int, columns["frame"]), _parse_columns(columns, auxiliary_names), strict=True)
    except (ValueError, KeyError, csv.Error) as error:
        raise UserError(
            f"{name} is damaged, or was saved by another program ({error!r:.200}, by line {reader.line_num}). "
            "Delete it, and run `monitor --output` again."
        ) from error


def _parse_columns(columns: Mapping[str, Sequence[str]], auxiliary_names: Sequence[str]) -> Iterator[Measurement]:
    def parse_floats(column: str) -> list[float | None]:
        return [float(cell) if cell else None for cell in columns[column]]

    def parse_booleans(column: str) -> Iterator[bool]:
        return map(_BOOLEANS.__getitem__, columns[column])

    others = {name: parse_floats(f"{name}_raw") for name in auxiliary_names}
    values: dict[str, Iterable[Any]] = {
        "time": map(float, columns["time"]),
        "has_face": parse_booleans("face"),
        "eyes": zip(*map(parse_floats, EYE_TYPES), strict=True),
        "others": ({name: column[row] for name, column in others.items()} for row in itertools.count()),
    }
    for name, field in _SCALAR_FIELDS.items():
        parse = parse_booleans if field.type is bool else parse_floats
        values[name] = parse(name) if name in columns else itertools.repeat(field.default)
    return map(Measurement, *(values[field.name] for field in dataclasses.fields(Measurement)))
