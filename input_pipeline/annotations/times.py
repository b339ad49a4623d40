"""Parses the times of a table, as people type them and spreadsheets save them."""

import math
import re
import unicodedata
from collections.abc import Iterable

from swin_flax.core.errors import UserError

MISSING_VALUES = ("", "na", "nan", "n/a")  # R and pandas write these for an empty cell.
_SPACE = "[ '\N{RIGHT SINGLE QUOTATION MARK}]"
_DECIMAL = r"(?:\d+(?:[.,]\d*)?|[.,]\d+)"
_NUMBER = re.compile(rf"(?P<number>[+-]?{_DECIMAL}(?:e[+-]?\d{{1,2}})?)")
_GROUPED_NUMBER = re.compile(
    rf"(?P<integer>[1-9]\d{{0,2}}(?P<separator>[.,]|{_SPACE})\d{{3}}(?:(?P=separator)\d{{3}})*)"
    r"(?:(?!(?P=separator))[.,](?P<fraction>\d+))?"
)
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
# Spreadsheets store a duration as a time of day on the first day of their calendar, and pandas writes "0 days".
_ZERO_DATE = (
    r"(?:1899-12-3[01]|1900-01-0[01]|1904-01-01|3[01][./]12[./]1899|12/3[01]/1899|0?[01][./]0?[01][./]1900|0 days)"
)
_CLOCK = re.compile(
    rf"(?:{_ZERO_DATE}[ t](?=\d+:\d+:))?(?:(?P<hours>\d+):(?=[0-5]?\d:))?(?P<minutes>\d+):"
    r"(?P<seconds>[0-5]\d(?:[.,]\d+)?)(?(hours)\s*(?P<meridiem>am)?)"
)
_DURATION = re.compile(  # 1h 2m 3.5s, and ISO 8601's PT1H2M3.5S.
    rf"(?:pt)?(?=\d)(?:(?P<hours>{_DECIMAL})\s*h\s*)?(?:(?P<minutes>{_DECIMAL})\s*m(?:in)?\s*)?"
    rf"(?:(?P<seconds>{_DECIMAL})\s*s(?:ec(?:ond)?s?)?)?"
)
_MAX_LENGTH = 40


class TimeParser:
    """Parses the time cells of one table. Together they show whether 1,234 has a decimal or a thousands separator.

    Args:
        cells: Every time cell of the table.
        delimiter: The table's delimiter. Spreadsheets use semicolons where the decimal separator is a comma.
    """

    def __init__(self, cells: Iterable[str], delimiter: str) -> None:
        unambiguous = (cell for cell in cells if not _AMBIGUOUS_NUMBER.fullmatch(cell))
        self._separators = {match[1] for cell in unambiguous if (match := re.search(r"([.,])\d+$", cell))}
        self._default_separators = {".", ","} if delimiter == ";" else {"."}

    def parse_time(self, cell: str, unit: float = 1.0) -> float:
        """Returns seconds, or NaN for an empty cell. `unit` is the seconds that a plain number counts."""
        text = unicodedata.normalize("NFKC", cell).lower()
        if text in MISSING_VALUES:
            return math.nan
        if len(text) <= _MAX_LENGTH:
            if (number := self._parse_number(text)) is not None:
                return round(number * unit, 9)
            if match := _CLOCK.fullmatch(text) or _DURATION.fullmatch(text):
                hours, minutes, seconds = (_to_float(match[name] or "0") for name in ("hours", "minutes", "seconds"))
                hours %= 12 if match.groupdict().get("meridiem") else math.inf  # 12:00:05 AM is 5 s.
                return round(3600 * hours + 60 * minutes + seconds, 9)
        raise UserError(
            f"{cell[:_MAX_LENGTH]!r} is not a time from the video's start, or is ambiguous. Write seconds or "
            "[hh:]mm:ss.fff. Dates, times of day and timecodes with a frame count are not read."
        )

    def _parse_number(self, text: str) -> float | None:
        if match := _AMBIGUOUS_NUMBER.fullmatch(text):
            if match[1] not in (self._separators or self._default_separators):
                decimal, integer = text.replace(",", "."), text.replace(match[1], "")
                raise UserError(
                    f"{text!r} is ambiguous: {match[1]!r} may separate decimals or thousands. Write {integer} or "
                    f"{decimal}0, or save the table without a thousands separator."
                )
        elif match := _GROUPED_NUMBER.fullmatch(text):
            return float(f"{match['integer'].replace(match['separator'], '')}.{match['fraction'] or 0}")
        return _to_float(text) if _NUMBER.fullmatch(text) else None


def _to_float(text: str) -> float:
    return float(text.replace(",", "."))
