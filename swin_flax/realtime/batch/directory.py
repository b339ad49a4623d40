"""The output directory of `monitor --output`: a subdirectory for each video, at its relative path, and summary.csv.

summary.json is written last, so a subdirectory without it belongs to a video that failed or has not finished.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from input_pipeline.media.file_types import is_system_file
from swin_flax.core.errors import UserError
from swin_flax.core.files import parse_versioned_json, read_versioned_json, write_json
from swin_flax.core.paths import normalize_path
from swin_flax.core.table_writing import write_table
from swin_flax.realtime.policy.alert_policy import LANDMARK_EVENT_TYPES, SUMMARY_VERSION
from swin_flax.realtime.records import Event, FrameResult
from swin_flax.realtime.sinks.frame_table import FrameTableWriter
from swin_flax.realtime.sinks.writers import EVENTS_VERSION, write_events

EVENTS_FILE, FRAMES_FILE, SUMMARY_FILE, ERROR_FILE = "events.jsonl", "frames.csv", "summary.json", "error.txt"
SUMMARY_TABLE = "summary.csv"
TABLE_COLUMNS = ("path", "status", "error")  # The fields of summary.json follow.
_UNTABULATED_FIELDS = ("format_version", "settings", "input", "auxiliary_names", "file_sizes")

Summary = dict[str, Any]


def list_recordings(root: Path) -> dict[str, Path]:
    """Returns the subdirectory of each video, finished or not, by the video's relative path."""
    recordings = {}
    for directory, subdirectories, files in os.walk(root):
        subdirectories[:] = [name for name in subdirectories if not is_system_file(name)]
        if {EVENTS_FILE, ERROR_FILE} & set(files) and Path(directory) != root:
            recordings[Path(directory).relative_to(root).as_posix()] = Path(directory)
    return dict(sorted(recordings.items()))


def find_recordings(root: Path) -> dict[str, Path]:
    """Like `list_recordings`, and raises UserError if there is none."""
    if not (recordings := list_recordings(root)):
        raise UserError(f"{root} holds no PATH/{EVENTS_FILE}. Give the directory that `monitor --output` wrote.")
    return recordings


def get_failure(directory: Path) -> str | None:
    """Returns why a video's subdirectory holds no result, or None if it holds one."""
    if (directory / SUMMARY_FILE).exists():
        return None
    error_file = directory / ERROR_FILE
    return error_file.read_text(encoding="utf-8").strip() if error_file.exists() else "The run has not finished."


def read_summary(directory: Path) -> Summary:
    return read_versioned_json(directory / SUMMARY_FILE, SUMMARY_VERSION)


def has_whole_files(directory: Path, summary: Summary) -> bool:
    """Returns False if a file was deleted or truncated after `summary` was written."""
    sizes = summary.get("file_sizes", {}).items()
    return all((directory / name).is_file() and (directory / name).stat().st_size >= size for name, size in sizes)


def read_events(path: Path) -> Iterator[Event]:
    """Raises UserError, with the line number, for a line that is not an event."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            fields = parse_versioned_json(line, EVENTS_VERSION, f"{path}, line {number}")
            event_type, start, end, raised_at = (fields.pop(key, None) for key in ("type", "start", "end", "raised_at"))
            times = start, raised_at if end is None else end
            are_times_valid = all(isinstance(time, int | float) and math.isfinite(time) for time in times)
            if not (isinstance(event_type, str) and are_times_valid and start <= times[1]):
                raise UserError(f"{path}, line {number}: an event needs a type, a start, and a later end or raised_at.")
            yield Event(event_type, start, end, raised_at, fields)


def write_recording(
    directory: Path,
    results: Iterable[tuple[int | None, FrameResult]],
    auxiliary_names: Sequence[str],
    finish: Callable[[], list[Event]],
    build_summary: Callable[[], Summary],
) -> None:
    """Writes one video's files in constant memory. After an error, the events and frames so far stay.

    Args:
        directory: The video's subdirectory. Earlier files in it are replaced.
        results: Each frame's index and result.
        auxiliary_names: The keys of `Measurement.others`.
        finish: Returns the events that are in progress at the last frame.
        build_summary: Returns the content of summary.json, once `finish` has run.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for name in (SUMMARY_FILE, ERROR_FILE):
        (directory / name).unlink(missing_ok=True)
    with (
        (directory / EVENTS_FILE).open("w", encoding="utf-8", newline="") as events_file,
        (directory / FRAMES_FILE).open("w", encoding="utf-8", newline="") as frames_file,
    ):
        table = FrameTableWriter(frames_file, auxiliary_names)
        try:
            for frame_index, result in results:
                table.write_result(result, frame_index)
                if result.events:
                    write_events(events_file, result.events)
        finally:
            write_events(events_file, finish())
        for file in (events_file, frames_file):
            file.flush()
            os.fsync(file.fileno())
    sizes = {name: (directory / name).stat().st_size for name in (EVENTS_FILE, FRAMES_FILE)}
    summary = build_summary() | {"auxiliary_names": list(auxiliary_names), "file_sizes": sizes}
    write_json(directory / SUMMARY_FILE, summary)


def write_summary_table(root: Path, expected_paths: Iterable[str]) -> list[dict[str, Any]]:
    """Writes a row for each of `expected_paths` and each video of earlier runs into `root`, and returns the rows."""
    rows = []
    for path in sorted({*list_recordings(root), *expected_paths}):
        try:
            failure = get_failure(root / path)
            summary = {} if failure else read_summary(root / path)
        except UserError as error:
            failure, summary = str(error), {}
        status = "ok" if not failure else "failed" if (root / path / ERROR_FILE).exists() else "unfinished"
        fields = _flatten_fields({key: value for key, value in summary.items() if key not in _UNTABULATED_FIELDS})
        rows.append(dict(zip(TABLE_COLUMNS, (normalize_path(path), status, failure), strict=True)) | dict(fields))
    header = list(dict.fromkeys(name for row in rows for name in row))
    # summary.json omits the count of an event type that did not occur, and of a landmark event that was not measured.
    counts = {
        name: 0
        for name in header
        if name.startswith("events_") and name.removeprefix("events_") not in LANDMARK_EVENT_TYPES
    }
    rows = [counts | row if row["status"] == "ok" else row for row in rows]
    write_table(root / SUMMARY_TABLE, header, (map(row.get, header) for row in rows))
    return rows


def _flatten_fields(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten_fields(value, f"{prefix}{name}_")
        elif value is not None:
            yield prefix + name, " ".join(map(str, value)) if isinstance(value, list) else value
