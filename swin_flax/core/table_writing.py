"""Writes CSV tables whose text a spreadsheet never evaluates as a formula."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from etils import epath

from swin_flax.core.files import write_atomically

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class TableWriter:
    """Streams rows to a text file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def __init__(self, file: TextIO, header: Sequence[str]) -> None:
        self._minimal_writer = csv.writer(file, lineterminator="\n")
        self._quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        self.write(header)

    def write(self, row: Iterable[Any]) -> None:
        cells = [f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell for cell in row]
        # Some spreadsheets start a new cell at any of these unless it is quoted.
        needs_quotes = any(isinstance(cell, str) and (";" in cell or "\t" in cell or "\r" in cell) for cell in cells)
        (self._quoting_writer if needs_quotes else self._minimal_writer).writerow(cells)


def write_table(path: epath.PathLike, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    text = io.StringIO()
    writer = TableWriter(text, header)
    for row in rows:
        writer.write(row)
    write_atomically(path, text.getvalue())
