"""The interval table: a CSV file with the columns path, start, end and label."""

import contextlib
import functools
import math
import re
from collections.abc import Iterable, Sequence

from input_pipeline.annotations.model import Interval, Recording, merge_recordings
from input_pipeline.annotations.times import MISSING_VALUES, TimeParser
from swin_flax.core.errors import UserError
from swin_flax.core.labels import COLUMN_ALIASES, parse_class, parse_gender, parse_split
from swin_flax.core.paths import normalize_path
from swin_flax.core.tables import MissingHeaderError, Table, parse_table

MANIFEST_ALIASES = (
    COLUMN_ALIASES | {"class": "label"} | dict.fromkeys(("file", "filename", "file_name", "file_path"), "path")
)
FIELDS = ("path", "label", "subject", "gender", "split", "frame")

_FALLBACK_ALIASES = {
    **dict.fromkeys(("video", "media_file", "media_file_name", "media_file_path"), "path"),
    **dict.fromkeys(("behavior", "behaviour", "event"), "label"),
}
_SUBJECT_COLUMN = re.compile(r"(subject|participant|person|driver|user|patient|volunteer)([_-]?(id|name|no|number))?")
_UNIT = (
    r"(?:[_-]?[(\[]?(?:time|frames?|index|idx|s|secs?|seconds|ms|msec|milliseconds|min|minutes|ts|timestamp)[)\]]?)*"
)
_BOUND_COLUMNS = {
    bound: re.compile(rf"(?:(?:time|frame|t)[_-]?)?(?:{words}){_UNIT}")
    for bound, words in (
        ("start", "start|begin|onset|from|first"),
        ("end", "end|stop|offset|to|last"),
        ("duration", "duration"),
    )
}


def parse_interval_table(content: bytes, name: str) -> list[Recording]:
    """Raises MissingHeaderError for a table of something else, and UserError with the line for a bad row."""
    for aliases in (MANIFEST_ALIASES, MANIFEST_ALIASES | _FALLBACK_ALIASES):
        with contextlib.suppress(MissingHeaderError):
            table = parse_table(content, name, ("path", "label"), aliases)
            if columns := find_time_columns(table):
                return parse_interval_rows(table, columns, find_subject_column(table))
            break
    raise MissingHeaderError(
        f"{name} needs a header row with the columns path, start, end and label, or those of BORIS's aggregated events."
    )


def find_time_columns(table: Table) -> dict[str, list[str]]:
    """Returns the columns that may be `start`, `end` and `duration`, by those keys. Empty if there are no intervals."""
    columns = {bound: list(filter(pattern.fullmatch, table.columns)) for bound, pattern in _BOUND_COLUMNS.items()}
    has_intervals = columns["start"] and (columns["end"] or columns["duration"])
    return columns if has_intervals or {"start", "end"} & table.columns.keys() else {}


def find_subject_column(table: Table) -> str:
    """Without subjects in `subject`, a column such as `participant` supplies them. One with two values is a flag."""
    if any(table.columns.get("subject", ())):
        return "subject"
    names = filter(_SUBJECT_COLUMN.fullmatch, table.columns)
    return next((name for name in names if len(set(table.columns[name]) - {""}) > 2), "subject")


def parse_path(cell: str) -> str:
    if not cell or "\0" in cell:
        raise UserError("the cell is empty or damaged. Fill it in, or remove the row.")
    return normalize_path(cell)


def parse_interval_rows(table: Table, time_columns: dict[str, list[str]], subject_column: str) -> list[Recording]:
    """Returns a recording for each video of `table`. `time_columns` is the result of `find_time_columns`."""
    has_end = bool(time_columns["end"] or not time_columns["duration"])
    columns = [_select_column(table, time_columns, bound) for bound in ("start", "end" if has_end else "duration")]
    starts, ends = parse_time_columns(table, columns)
    excluded = {*FIELDS, "tier", *(name for names in time_columns.values() for name in names)}
    attributes = {name: list(cells) for name, cells in table.columns.items() if name not in excluded and any(cells)}
    cells = zip(
        table.list_origins(),
        table.parse("path", parse_path),
        table.parse("label", parse_class),
        table.parse("tier", str),
        table.parse(subject_column, str),
        table.parse("gender", parse_gender),
        table.parse("split", parse_split),
        strict=True,
    )
    recordings, first_rows = [], dict[tuple[str, str], Recording]()
    for row, (origin, path, label, tier, subject, gender, split) in enumerate(cells):
        start, end = starts[row], ends[row] if has_end else round(starts[row] + ends[row], 9)
        values = {name: column[row] for name, column in attributes.items()}
        is_event = label not in MISSING_VALUES or not (math.isnan(start) and math.isnan(ends[row]))
        intervals = (Interval(start, end, label, tier, origin, values),) if is_event else ()
        recording = Recording(
            path,
            origin,
            intervals,
            is_path_exact=not re.match(r"/|\w+:/", path),
            subject=subject,
            gender=gender,
            split=split,
            attributes=values,
        )
        if bool((first := first_rows.setdefault((path, tier), recording)).intervals) != bool(intervals):
            raise UserError(
                f"{origin}: this row contradicts {first.origin}. A row without start, end and label says that {path} "
                "holds no event, and the other gives it one. Remove one of them."
            )
        recordings.append(recording)
    return group_rows(recordings)


def parse_time_columns(table: Table, columns: Sequence[str]) -> list[list[float]]:
    """Returns each column in seconds, with NaN for an empty cell. A column's name may give its unit."""
    parser = TimeParser({cell for column in columns for cell in table.columns[column]}, table.delimiter)
    units = [1e-3 if re.search("ms|milli", name) else 60 if "min" in name else 1 for name in columns]
    return [
        table.parse(column, functools.partial(parser.parse_time, unit=unit))
        for column, unit in zip(columns, units, strict=True)
    ]


def group_rows(recordings: Iterable[Recording]) -> list[Recording]:
    by_path: dict[str, list[Recording]] = {}
    for recording in recordings:
        by_path.setdefault(recording.path, []).append(recording)
    return list(map(merge_recordings, by_path.values()))


def _select_column(table: Table, time_columns: dict[str, list[str]], bound: str) -> str:
    names = time_columns[bound]
    timed = [bound] if bound in names else [name for name in names if not re.search("frame|index|idx", name)]
    if len(timed) == 1:
        return timed[0]
    if timed:
        problem = f"the columns {' and '.join(timed)} could each be the {bound}. Rename one to {bound}."
    elif names:
        problem = (
            f"{names[0]} is ambiguous, as frames may count from 0 or 1 and may include the end. Give the columns "
            "start and end in seconds."
        )
    else:
        problem = f"an interval needs the column {bound} too. Add it, or rename the other time column."
    raise table.make_error(0, problem)
