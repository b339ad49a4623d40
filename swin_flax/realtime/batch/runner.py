"""Runs a job for each video in worker processes. Finished videos are skipped, so a killed run resumes."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.files import NewerFormatError, remove_partial_files, write_atomically
from swin_flax.core.locks import claim_outputs, lock_directory
from swin_flax.core.processes import ProgressCallback, WorkerCrash, run_tasks
from swin_flax.realtime.batch import directory as layout
from swin_flax.realtime.settings import MonitorSettings

logger = logging.getLogger(__name__)

_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"


@dataclasses.dataclass(frozen=True)
class RecordingJob:
    path: str  # The video's relative path, which is also that of its subdirectory.
    location: Path  # The video or, in a replay, its subdirectory of the earlier output.
    size: int  # Bytes to read, which estimate the work.
    settings: MonitorSettings
    # What determines the measurements: the video's `fingerprint`, which is None if it is unreadable, and the options.
    input: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class BatchOutput:
    root: Path
    worker_count: int
    overwrite: bool


# Writes a job's subdirectory, and reports the bytes read. Returns the error message for a bad input, or None.
JobFunction = Callable[[RecordingJob, ProgressCallback], str | None]


def run_batch(function: JobFunction, jobs: Sequence[RecordingJob], output: BatchOutput) -> None:
    """Runs the jobs that have no result yet, writes summary.csv and prints the totals.

    Raises:
        UserError: The output is locked or holds other results, or, after all other jobs have run, some failed.
    """
    root = output.root
    with lock_directory(root):
        replaceable = [layout.SUMMARY_TABLE] if output.overwrite or _has_summary_table(root) else []
        pending = [job for job in jobs if not _has_result(job, output)]
        if len(pending) < len(jobs):
            logger.info("%s of %s videos are done already.", f"{len(jobs) - len(pending):,}", f"{len(jobs):,}")
        with claim_outputs(root, [layout.SUMMARY_TABLE], replaceable):
            try:
                failures = _run_jobs(function, pending, output)
            finally:
                rows = layout.write_summary_table(root, (job.path for job in jobs))
    print(_format_totals([row for row in rows if row["status"] == "ok"], root))
    if failures:
        messages = "".join(f"\n  {path}: {message}" for path, message in sorted(failures.items()))
        raise UserError(f"{len(failures):,} of {len(jobs):,} videos failed. Run again to retry only those.{messages}")


def _has_summary_table(root: Path) -> bool:
    path = root / layout.SUMMARY_TABLE
    return path.is_file() and path.read_bytes().startswith(",".join(layout.TABLE_COLUMNS).encode())


def _has_result(job: RecordingJob, output: BatchOutput) -> bool:
    """Raises UserError for a result of another video or other flags, unless it may be overwritten."""
    directory = output.root / job.path
    if any(path.is_file() for path in (directory, *directory.parents)):
        raise UserError(f"The results of {job.path} need a directory at {directory}. Choose another --output.")
    remove_partial_files(directory)
    try:
        summary = layout.read_summary(directory)
    except NewerFormatError:
        raise
    except (UserError, FileNotFoundError):
        return False
    stored = summary.get("input", {}) | summary.get("settings", {})
    expected = {**job.input, **dataclasses.asdict(job.settings)}
    is_same_file = summary.get("source") == escape_surrogates(str(job.location))
    if is_same_file and expected["fingerprint"] is None:
        del expected["fingerprint"]  # The result stays valid while its video is unreadable.
    differences = [name for name, value in expected.items() if stored.get(name) != value]
    if not differences:
        return layout.has_whole_files(directory, summary)
    if output.overwrite:
        return False
    if differences == ["fingerprint"] and is_same_file:
        backups = (directory.with_name(f".{directory.name}.replaced-{index}") for index in itertools.count(1))
        backup = directory.rename(next(backup for backup in backups if not backup.exists()))
        logger.info("%s has changed. Moved its earlier results to %s.", job.location, backup)
        return False
    if "fingerprint" in differences:
        cause = f"another video, {summary.get('source')}"
    else:
        cause = format_truncated_list(f"{name}={stored.get(name)!r}, not {expected[name]!r}" for name in differences)
    raise UserError(f"{directory} holds results for {cause}. Choose another --output, or add --overwrite.")


def escape_surrogates(text: str) -> str:
    """A file name need not be UTF-8, and the output must be."""
    return os.fsencode(text).decode(errors="backslashreplace")


def _run_jobs(function: JobFunction, jobs: Sequence[RecordingJob], output: BatchOutput) -> dict[str, str]:
    """Returns the error message of each failed job, by path."""
    failures, done_bytes = dict[str, str](), 0
    if not jobs:
        return failures
    update_interval = 0.2 if os.isatty(2) else 30  # Seconds. A log file needs few lines.
    total, description = sum(job.size for job in jobs) or 1, f"0/{len(jobs):,} videos"
    bar = tqdm(desc=description, total=total, bar_format=_BAR_FORMAT, miniters=0, mininterval=update_interval)

    def update_bar(running_bytes: float) -> None:
        bar.update(min(done_bytes + int(running_bytes), total) - bar.n)

    # Largest first, so that the run does not end with one long video on one core.
    results = run_tasks(function, sorted(jobs, key=lambda job: -job.size), output.worker_count, update_bar)
    with bar, contextlib.closing(results):
        for count, (job, failure) in enumerate(results, 1):
            if isinstance(failure, WorkerCrash):
                failure = f"Its process ended with exit code {failure.exit_code}. If memory ran out, lower --workers."
            if failure:
                failures[job.path] = escape_surrogates(failure)
                write_atomically(output.root / job.path / layout.ERROR_FILE, f"{failures[job.path]}\n")
                (output.root / job.path / layout.SUMMARY_FILE).unlink(missing_ok=True)
            done_bytes += job.size
            failed = f", {len(failures):,} failed" if failures else ""
            bar.set_description_str(f"{count:,}/{len(jobs):,} videos{failed}", refresh=False)
    return failures


def _format_totals(rows: Sequence[Mapping[str, Any]], root: Path) -> str:
    frames, seconds = (sum(row.get(name, 0) for row in rows) for name in ("frames", "seconds_total"))
    lines = [f"{len(rows):,} video{'s' * (len(rows) != 1)}, {frames:,} frames, {tqdm.format_interval(seconds)} long."]
    if names := dict.fromkeys(name for row in rows for name in row if name.startswith("events_")):
        counts = (f"{name.removeprefix('events_')} {sum(row.get(name, 0) for row in rows):,}" for name in names)
        lines.append(f"Events: {', '.join(counts)}.")
    if unread := [row["path"] for row in rows if row.get("seconds_unknown", 0) > row.get("seconds_total", 0) / 2]:
        lines.append(f"The eyes could not be read for most of {format_truncated_list(unread)}.")
    return "\n".join([*lines, f"Summary: {root / layout.SUMMARY_TABLE}"])
