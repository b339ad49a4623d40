"""Reads CSV tables as spreadsheets save them. Cells stay in Arrow arrays, so that millions of rows parse quickly."""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import IO, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from etils import epath
from jaxtyping import Float, Int

from swin_flax.core.errors import UserError
from swin_flax.core.table_writing import FORMULA_STARTS

MAX_TABLE_BYTES = 2**30
CHUNK_BYTES = 2**22
_MAX_ROW_BYTES = 2**25
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 50
_ESCAPED_FORMULA = f"^'([{re.escape(''.join(FORMULA_STARTS))}])"

T = TypeVar("T")


class MissingHeaderError(UserError):
    """No line has the required columns."""


class EmptyTableError(UserError):
    """The header is followed by no row."""


@dataclasses.dataclass(frozen=True)
class Cells(Sequence[str]):
    """The cells of one column, converted to Python strings only on access."""

    array: pa.ChunkedArray

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, row: Any) -> Any:
        return self.array[row].as_py()

    def __iter__(self) -> Iterator[str]:
        return iter(self.array.to_pylist())

    def __eq__(self, other: Any) -> bool:
        return self.array.equals(other.array) if isinstance(other, Cells) else list(self) == other


@dataclasses.dataclass(frozen=True)
class _CsvFile:
    """A CSV file from its header on. Row 0 is the header, and empty lines are not rows."""

    name: str
    content: bytes
    header_index: int  # The count of lines above the header.
    delimiter: str
    column_count: int

    def iterate_rows(self) -> Iterator[tuple[list[str], int]]:
        """Yields each row's cells with the number of its last line. Raises UserError at a malformed row."""
        text = io.TextIOWrapper(io.BytesIO(self.content), encoding="utf-8", newline="")
        reader = csv.reader(text, delimiter=self.delimiter, skipinitialspace=True)
        previous_line, row_delimiters = self.header_index, max(1, self.column_count - 1)
        for cells in filter(None, reader):
            line = self.header_index + reader.line_num
            spans_lines, previous_line = line > previous_line + 1, line
            if spans_lines and any(
                "\n" in cell.strip() and cell.count(self.delimiter) >= row_delimiters for cell in cells
            ):
                raise UserError(f"{self.name}, line {line}: a cell contains whole rows. Look for an unclosed quote.")
            if any(map(str.strip, cells[self.column_count :])):
                raise UserError(
                    f"{self.name}, line {line}: more cells than columns. "
                    f"Put quotes around any value that contains {self.delimiter!r}."
                )
            yield cells, line

    def read_columns(self) -> list[pa.ChunkedArray]:
        """Arrow supports neither ragged rows nor spaces before a quote, so `csv` rewrites such a file first."""
        has_quotes = b'"' in self.content
        if not (has_quotes and b' "' in self.content):
            with contextlib.suppress(pa.ArrowInvalid):
                columns = self._parse_columns(self.content, has_quotes)
                # A line break inside a cell may come from an unclosed quote, which `iterate_rows` reports.
                if not (has_quotes and any(pc.any(pc.match_substring(column, "\n")).as_py() for column in columns)):
                    return columns
        text, padding = io.StringIO(), [""] * self.column_count
        rows = ((cells + padding)[: self.column_count] for cells, _ in self.iterate_rows())
        csv.writer(text, delimiter=self.delimiter).writerows(rows)
        return self._parse_columns(text.getvalue().encode(), has_quotes)

    def _parse_columns(self, content: bytes, has_quotes: bool) -> list[pa.ChunkedArray]:
        names = list(map(str, range(self.column_count)))
        # Arrow's threads may release their input during interpreter shutdown, which aborts if Python owns the memory.
        arrow_copy = pa.BufferOutputStream()
        arrow_copy.write(content)
        return pyarrow.csv.read_csv(
            pa.BufferReader(arrow_copy.getvalue()),
            pyarrow.csv.ReadOptions(column_names=names, block_size=2**22),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        ).columns


@dataclasses.dataclass(frozen=True)
class Table:
    """The data rows of a CSV file. `columns` maps each normalized column name to its stripped cells."""

    name: str
    columns: dict[str, Cells]
    _file: _CsvFile
    _file_rows: pa.Array  # The index in `_file` of each data row.

    def __len__(self) -> int:
        return len(self._file_rows)

    @property
    def delimiter(self) -> str:
        return self._file.delimiter

    def select_rows(self, rows: Sequence[int]) -> "Table":
        """Returns a table of `rows`, which keep their line numbers."""
        indices = pa.array(rows, pa.int64())
        columns = {name: Cells(cells.array.take(indices)) for name, cells in self.columns.items()}
        return Table(self.name, columns, self._file, self._file_rows.take(indices))

    def list_origins(self) -> list[str]:
        """Returns the file name and the line number of every row, as `make_error` writes them."""
        with _translate_csv_errors(self.name):
            lines = [line for _, line in self._file.iterate_rows()]
        return [f"{self.name}, line {lines[row]}" for row in self._file_rows.to_pylist()]

    def make_error(self, row: int, message: str) -> UserError:
        """Returns an error that prefixes `message` with the file name and the line number of `row`."""
        with _translate_csv_errors(self.name):
            _, line = next(itertools.islice(self._file.iterate_rows(), self._file_rows[row].as_py(), None))
        return UserError(f"{self.name}, line {line}: {message}")

    def parse(self, column: str, parser: Callable[[str], T]) -> list[T]:
        """Returns `parser(cell)` for each row. See `parse_distinct`."""
        values, codes = self.parse_distinct(column, parser)
        return [values[code] for code in codes.tolist()]

    def parse_distinct(self, column: str, parser: Callable[[str], T]) -> tuple[list[T], Int[np.ndarray, " rows"]]:
        """Parses each distinct cell of `column` once. An absent column counts as empty cells.

        Returns:
            The distinct values, and each row's index into them.

        Raises:
            UserError: The error of `parser`, with the file name, line number and column added.
        """
        if column in self.columns:
            encoded = self.columns[column].array.dictionary_encode().combine_chunks()
            cells, codes = encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)
        else:
            cells, codes = [""], np.zeros(len(self), np.int32)
        values: list[T] = []
        try:
            values.extend(map(parser, cells))  # `extend` keeps the values before an error.
        except UserError as error:
            raise self.make_error(int(np.argmax(codes == len(values))), f"in column {column}, {error}") from error
        return values, codes

    def parse_numbers(self, column: str) -> Float[np.ndarray, " rows"]:
        """Returns `parse_number(cell)` for each row, vectorized where all cells are plain decimals."""
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = np.from_dlpack(self.columns[column].array.cast(pa.float64()).combine_chunks())
            if np.isfinite(numbers).all():
                return numbers
        return np.array(self.parse(column, parse_number))


def normalize_column_name(header: str) -> str:
    return re.sub(r"\s+", "_", header.strip().lower())


def parse_number(cell: str) -> float:
    """Parses a finite number with a decimal point or a decimal comma, or a percentage. No thousands separators."""
    try:
        number = float(cell.removesuffix("%").replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{cell!r} is not a number. Correct it, or remove the row.")
    return number / 100 if cell.endswith("%") else number


def read_table(path: epath.PathLike, required: Collection[str], aliases: Mapping[str, str] | None = None) -> Table:
    """Reads the CSV file at `path`. See `parse_table`."""
    file = epath.Path(path)
    if not file.exists() or file.is_dir():
        raise UserError(f"There is no file at {path}. Give the path of a CSV file.")
    if file.stat().length > MAX_TABLE_BYTES:
        raise UserError(f"{path} is larger than {MAX_TABLE_BYTES >> 30} GiB, the limit for a table. Split it.")
    return parse_table(file.read_bytes(), str(path), required, aliases)


def parse_table_chunks(
    file: IO[bytes], name: str, required: Collection[str], aliases: Mapping[str, str] | None = None
) -> Iterator[Table]:
    """Yields a CSV file of any size as consecutive tables of about CHUNK_BYTES. See `parse_table`."""
    header, pending, line_offset = b"", b"", 0
    while content := pending + (block := file.read(CHUNK_BYTES)):
        end = len(content) if len(block) < CHUNK_BYTES else _find_last_row_end(content)
        if not end:
            if len(pending := content) > _MAX_ROW_BYTES:
                raise UserError(f"{name} has a row of over {_MAX_ROW_BYTES >> 20} MiB. Look for an unclosed quote.")
            continue
        rows, pending = content[:end], content[end:]
        try:
            yield (table := parse_table(header + rows, name, required, aliases, line_offset))
        except EmptyTableError:
            if not header:
                raise
        line_offset += rows.count(b"\n") - (not header)
        header = header or re.split(b"[\r\n]", table._file.content, maxsplit=1)[0] + b"\n"
    if not header:
        raise MissingHeaderError(f"{name} needs a header row with the columns {', '.join(required)}. It is empty.")


def _find_last_row_end(content: bytes) -> int:
    """Returns the index after the last line break that is outside quotes, or 0."""
    line_break, end, quote_count = b"\n" if b"\n" in content else b"\r", len(content), content.count(b'"')
    while (index := content.rfind(line_break, 0, end)) >= 0:
        quote_count, end = quote_count - content.count(b'"', index, end), index
        if quote_count % 2 == 0:
            break
    return index + 1


def parse_table(
    content: bytes, name: str, required: Collection[str], aliases: Mapping[str, str] | None = None, line_offset: int = 0
) -> Table:
    """Parses a CSV file. Skips the lines above the header, repeated headers and empty rows.

    Args:
        content: UTF-8 text, delimited by commas, semicolons, tabs or vertical bars.
        name: The file name, for error messages.
        required: Column names. The header is the first line that has them all.
        aliases: Maps other column names to the canonical ones. An alias keeps its name if its target is present too.
        line_offset: Is added to the line numbers of rows in error messages.

    Raises:
        UserError: The content is not UTF-8, has no header or no rows, or has a malformed row.
    """
    with _translate_csv_errors(name):
        file, header = _find_header(content.removeprefix(b"\xef\xbb\xbf"), name, required, aliases or {})
        file = dataclasses.replace(file, header_index=file.header_index + line_offset)
        columns = file.read_columns()
    columns = [pc.utf8_trim_whitespace(columns.pop(0)) for _ in header]  # `pop` frees each column once it is copied.
    is_header = functools.reduce(pc.and_, (pc.equal(column, column[0]) for column in columns))
    is_filled = functools.reduce(pc.or_, (pc.binary_length(column).cast(pa.bool_()) for column in columns))
    is_data = pc.and_not(is_filled, is_header)
    cells = {title: Cells(_unescape_formulas(columns.pop(0).filter(is_data))) for title in header}
    cells.pop("", None)
    table = Table(name, cells, file, pc.indices_nonzero(is_data))
    if not len(table):
        raise EmptyTableError(f"{name} has a header and no rows.")
    return table


@contextlib.contextmanager
def _translate_csv_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(
            f'{name} is not UTF-8 text. In Excel, choose File > Save As and the type "CSV UTF-8 (Comma delimited)".'
        ) from error
    except (csv.Error, pa.ArrowInvalid) as error:
        raise UserError(f"{name} is not valid CSV ({error}). Look for an unclosed quote.") from error


def _find_header(
    content: bytes, name: str, required: Collection[str], aliases: Mapping[str, str]
) -> tuple[_CsvFile, list[str]]:
    text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="")
    lines = list(itertools.islice(text, _MAX_HEADER_LINE))
    for index, line in enumerate(lines):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = [normalize_column_name(re.sub(_ESCAPED_FORMULA, r"\1", cell)) for cell in cells]
            header = [title if aliases.get(title) in names else aliases.get(title, title) for title in names]
            if set(required) <= set(header):
                if repeated := [title for title in header if title and header.count(title) > 1]:
                    raise UserError(f"{name}, line {index + 1}: two columns are called {repeated[0]}. Rename one.")
                offset = len("".join(lines[:index]).encode())
                return _CsvFile(name, content[offset:], index, delimiter, len(header)), header
    first_line = next((line.strip() for line in lines if line.strip()), "")
    found = f"It starts with {first_line[:80]!r}" if first_line else "It is empty"
    raise MissingHeaderError(f"{name} needs a header row with the columns {', '.join(required)}. {found}.")


def _unescape_formulas(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Removes the apostrophe that `TableWriter` puts before a formula."""
    has_escapes = pc.any(pc.starts_with(cells, "'")).as_py()
    return pc.replace_substring_regex(cells, _ESCAPED_FORMULA, r"\1") if has_escapes else cells
