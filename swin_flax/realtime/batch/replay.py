"""The jobs of `monitor --replay`: the policy alone, over the measurements that `monitor --output` stored."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from swin_flax.core.errors import UserError
from swin_flax.core.processes import ProgressCallback
from swin_flax.realtime.batch import directory as layout
from swin_flax.realtime.batch.runner import RecordingJob
from swin_flax.realtime.policy.alert_policy import AlertPolicy
from swin_flax.realtime.records import FrameResult
from swin_flax.realtime.settings import MonitorSettings
from swin_flax.realtime.sinks.frame_table import read_measurements

_INHERITED_FIELDS = ("source", "dropped_frames", "input", "warnings")


def list_replay_jobs(root: Path, output_root: Path, overrides: Mapping[str, Any]) -> list[RecordingJob]:
    """Returns a job for each video of `root`, with its stored settings updated by `overrides`.

    Raises:
        UserError: `root` holds no results, one of the two directories contains the other, or a setting is invalid.
    """
    if root.resolve().is_relative_to(output_root.resolve()) or output_root.resolve().is_relative_to(root.resolve()):
        raise UserError(f"--output {output_root} overlaps --replay {root}. Choose a separate directory.")
    names, jobs = {field.name for field in dataclasses.fields(MonitorSettings)}, []
    for path, directory in layout.find_recordings(root).items():
        try:
            summary = _read_whole_summary(directory)
        except UserError:  # The job reports the cause.
            summary = {"settings": {}, "file_sizes": {}, "input": {"fingerprint": None}}
        stored = {name: value for name, value in summary["settings"].items() if name in names}
        size = summary["file_sizes"].get(layout.FRAMES_FILE, 0)
        settings = MonitorSettings(**(stored | dict(overrides)))
        jobs.append(RecordingJob(path, directory, size, settings, summary["input"]))
    return jobs


def _read_whole_summary(directory: Path) -> layout.Summary:
    if failure := layout.get_failure(directory):
        raise UserError(f"{directory} has no result to replay. {failure}")
    summary = layout.read_summary(directory)
    if "input" not in summary or not layout.has_whole_files(directory, summary):
        raise UserError(f"{directory} has a missing or truncated file. Run `monitor --output` again to restore it.")
    return summary


def replay_recording(root: Path, job: RecordingJob, report_progress: ProgressCallback) -> str | None:
    """A `JobFunction`, after its first argument."""

    def compute_results() -> Iterator[tuple[int, FrameResult]]:
        path, bytes_per_frame = job.location / layout.FRAMES_FILE, job.size / max(stored["frames"], 1)
        with path.open(encoding="utf-8-sig", newline="") as file:
            for frame_index, measurement in read_measurements(file, path, auxiliary_names):
                report_progress(frame_index * bytes_per_frame)
                yield frame_index, policy.update(measurement)

    def build_summary() -> layout.Summary:
        return policy.build_summary() | {name: stored[name] for name in _INHERITED_FIELDS}

    try:
        stored = _read_whole_summary(job.location)
        auxiliary_names = stored["auxiliary_names"]
        policy = AlertPolicy(job.settings, auxiliary_names)
        layout.write_recording(root / job.path, compute_results(), auxiliary_names, policy.finish, build_summary)
    except UserError as error:
        return str(error)
    return None
