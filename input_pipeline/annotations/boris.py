"""BORIS's aggregated events, exported as CSV or TSV. A behavioral category is a tier."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterator

from input_pipeline.annotations.model import TIME_RESOLUTION, Interval, Recording
from input_pipeline.annotations.table import group_rows, parse_time_columns
from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_class
from swin_flax.core.paths import normalize_path
from swin_flax.core.tables import parse_number, parse_table

logger = logging.getLogger(__name__)

_REQUIRED_COLUMNS = ("observation_id", "behavior", "start_(s)", "stop_(s)")
_MEDIA_COLUMNS = ("source", "media_file", "media_file_name")
_ROLES = {"driver", "subject", "participant"}  # Values of Subject that identify nobody.
_MEDIA_FILE = re.compile(r"\s*(.+?\.\w{2,4})(?:;|$)")  # A file's name may contain the separator.


def parse_boris_table(content: bytes, name: str) -> list[Recording]:
    """Raises MissingHeaderError for another table, and UserError with the line for a bad row."""
    table = parse_table(content, name, _REQUIRED_COLUMNS)
    is_point = table.parse("behavior_type", lambda cell: cell.upper() == "POINT")
    states = table.select_rows([row for row, point in enumerate(is_point) if not point])
    bounds = zip(*parse_time_columns(states, ("start_(s)", "stop_(s)")), strict=True)
    media_cells = zip(*(table.parse(column, _parse_playlist) for column in _MEDIA_COLUMNS), strict=True)
    rows = zip(
        table.list_origins(),
        table.columns["observation_id"],
        (next(filter(None, cells), ()) for cells in media_cells),
        table.parse("media_duration_(s)", str),
        table.parse("time_offset_(s)", lambda cell: parse_number(cell or "0")),
        table.parse("subject", lambda cell: "" if cell == "No focal subject" else cell),
        table.parse("behavior", parse_class),
        table.parse("behavioral_category", str),
        is_point,
        strict=True,
    )
    recordings, playlists = [], dict[str, tuple[str, ...]]()
    for origin, observation, playlist, durations, offset, subject, label, tier, point in rows:
        if not playlist:
            raise UserError(f"{origin}: the observation names no media file. Export only observations of videos.")
        # BORIS 7 names only the row's own file, and still counts its times from the start of the playlist.
        if playlists.setdefault(observation, playlist) != playlist:
            raise UserError(
                f"{origin}: observation {observation} spans {playlists[observation][0]} and {playlist[0]}, and this "
                "export does not say where each starts. Export it again with a current BORIS."
            )
        parts = {}
        if not point:
            start, end = (round(time - offset, 9) for time in next(bounds))
            parts = dict(_split_interval(start, end, _parse_durations(durations, len(playlist), origin)))
        for index, path in enumerate(playlist):
            intervals = (Interval(*parts[index], label, tier, origin),) if index in parts else ()
            recordings.append(Recording(path, origin, intervals, subject=subject))
    if any(is_point):
        logger.warning("%s: %s point events have no duration, and are not read.", name, f"{sum(is_point):,}")
    # Grouping comes first, so that a passenger's events are an error and not the driver's.
    return [dataclasses.replace(x, subject="") if x.subject.lower() in _ROLES else x for x in group_rows(recordings)]


def _parse_playlist(cell: str) -> tuple[str, ...]:
    """Returns the first player's files, from a cell such as `player #1:a.mp4;b.mp4|player #2:c.mp4`."""
    files = re.sub(r"^(player )?#1:", "", cell.partition("|")[0])
    return tuple(map(normalize_path, _MEDIA_FILE.findall(files))) if re.search(r"\.\w{2,4}$", files) else ()


def _parse_durations(cell: str, file_count: int, origin: str) -> list[float]:
    """Returns the duration of each file but the last."""
    durations = cell.partition("|")[0].split(";")[:-1] if file_count > 1 else []
    if len(durations) != file_count - 1 or not all(re.fullmatch(r"\d+([.,]\d+)?", text) for text in durations):
        raise UserError(
            f"{origin}: the observation plays {file_count} files in a row, and the column Media duration (s) does not "
            "give the length of each. Export it again with a current BORIS."
        )
    return list(map(parse_number, durations))


def _split_interval(start: float, end: float, durations: list[float]) -> Iterator[tuple[int, tuple[float, float]]]:
    """BORIS counts time across a playlist. Yields the index of each file that the interval reaches, and its part."""
    for index, duration in enumerate([*durations, math.inf]):
        if not start > duration - TIME_RESOLUTION:
            if not end > duration + TIME_RESOLUTION:
                yield index, (start, end)
                return
            yield index, (start, duration)
            start = duration
        start, end = round(max(0, start - duration), 9), round(end - duration, 9)
