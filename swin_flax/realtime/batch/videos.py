"""The jobs of `monitor FILE_OR_DIRECTORY... --output`: one run of the monitor for each video."""

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from input_pipeline.media.file_types import UnreadableError, is_video
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.processes import ProgressCallback
from swin_flax.realtime.batch.directory import Summary, write_recording
from swin_flax.realtime.batch.runner import RecordingJob, escape_surrogates
from swin_flax.realtime.capture.sources import CaptureSource
from swin_flax.realtime.monitor import Monitor
from swin_flax.realtime.records import FrameResult
from swin_flax.realtime.settings import MonitorSettings
from swin_flax.weights.metadata import find_bundle

logger = logging.getLogger(__name__)

_FINGERPRINT_BLOCK_BYTES = 2**16


def list_video_jobs(inputs: Sequence[str], settings: MonitorSettings, options: Mapping[str, Any]) -> list[RecordingJob]:
    """Returns a job for each video, with its path relative to the deepest directory that contains all `inputs`.

    Args:
        inputs: Video files, and directories that are searched recursively.
        settings: The policy's thresholds.
        options: The JSON values that determine the measurements, apart from the video.

    Raises:
        UserError: An input does not exist, or there is no video.
    """
    from input_pipeline.datasets.source import open_source  # Slow to import, and workers do not need it.

    locations, directories, ignored = list[Path](), list[Path](), list[str]()
    for name in inputs:
        path = Path(os.path.abspath(name))  # noqa: PTH100 - `resolve` would replace a link's name with its target's.
        if path.is_dir():
            source = open_source(path)
            files = [*source.files.values(), *source.shadowed_names]
            locations += (path / file for file in files if is_video(file))
            ignored += (os.path.normpath(file) for file in files if not is_video(file))
        elif path.is_file():
            locations.append(path)
        else:
            raise UserError(f"There is no file or directory at {name}. --output takes no camera or stream.")
        directories.append(path if path.is_dir() else path.parent)
    if not locations:
        raise UserError(f"There is no video in {format_truncated_list(inputs)}. Give the directory of the recordings.")
    if ignored:
        logger.info("Ignoring files that have no video suffix: %s.", format_truncated_list(ignored, 5))
    root, jobs = os.path.commonpath(directories), []
    for location in dict.fromkeys(locations):
        size, fingerprint = 0, None
        with contextlib.suppress(OSError):  # The job reports the cause.
            if location.is_file():
                size, fingerprint = location.stat().st_size, _compute_fingerprint(epath.Path(location))
        relative_path = location.relative_to(root).as_posix()
        jobs.append(RecordingJob(relative_path, location, size, settings, {"fingerprint": fingerprint, **options}))
    return jobs


def compute_model_fingerprint(model: epath.PathLike) -> str:
    """Identifies a workdir, a bundle or an exported model by its content. Raises UserError if it is missing."""
    path = epath.Path(model)
    files = sorted(find_bundle(path).glob("model.*")) if path.is_dir() or not path.exists() else [path]
    return "-".join(map(_compute_fingerprint, files))


def _compute_fingerprint(path: epath.Path) -> str:
    """Hashes the size and three blocks, so that a copy of a file matches and a large file is not read whole."""
    size = path.stat().length
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in (0, size // 2, max(0, size - _FINGERPRINT_BLOCK_BYTES)):
            file.seek(offset)
            digest.update(file.read(_FINGERPRINT_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def monitor_video(
    create_monitor: Callable[[], Monitor],
    max_seconds: float,
    root: Path,
    job: RecordingJob,
    report_progress: ProgressCallback,
) -> str | None:
    """A `JobFunction`, after its first three arguments. An unusable model or output raises, and ends the batch."""
    monitor, name = create_monitor(), escape_surrogates(str(job.location))

    def compute_results() -> Iterator[tuple[int | None, FrameResult]]:
        with contextlib.closing(iter(source)) as frames:
            for frame in frames:
                if frame.time > max_seconds:
                    return
                report_progress(job.size * frame.time / duration if duration else 0)
                yield frame.frame_index, monitor.update(frame.image, frame.time)

    def build_summary() -> Summary:
        summary = monitor.summary()
        speed = round(summary["frames"] / (time.monotonic() - start_time), 1)
        origin = {"source": name, "input": job.input, "warnings": list(map(escape_surrogates, warnings))}
        return summary | origin | {"dropped_frames": 0, "frames_per_second": speed}

    try:
        if not job.location.is_file():  # Opening a FIFO would block.
            raise UnreadableError(name, "it is a broken link or not a regular file")
        source = CaptureSource(str(job.location), retry_seconds=0)
        video = source.video
        assert video
        monitor.preview(video)
        duration, warnings, start_time = min(video.duration, max_seconds), video.warnings, time.monotonic()
        auxiliary_names = monitor.auxiliary_names
        write_recording(root / job.path, compute_results(), auxiliary_names, monitor.finish, build_summary)
    except UserError as error:
        return str(error)
    return None
