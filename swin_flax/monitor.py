"""Monitors a driver in a camera, a stream, a video or a whole study. A research tool, not a certified safety device."""

import argparse
import dataclasses
import functools
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swin_flax import cli
from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_gender
from swin_flax.model_flags import add_driver_flags, open_model_for_command, warn_if_synthetic
from swin_flax.realtime.settings import MonitorSettings

if TYPE_CHECKING:
    from swin_flax.inference.model import Model
    from swin_flax.realtime.monitor import Monitor

# These flags determine the measurements. A batch resumes only with the same values, and a replay takes none.
_MEASUREMENT_FLAGS = ("model", "detector", "driver", "gender", "attributes", "seconds", "eyes_only")
_SINGLE_SOURCE_FLAGS = ("events", "csv", "video_out", "summary", "timeline", "show", "cam", "sound")


def main(argv: list[str]) -> None:
    parser = _build_parser()
    flags = parser.parse_intermixed_args(argv)
    if not (flags.seconds > 0 and flags.retry_seconds >= 0):
        raise UserError(f"Expected --seconds={flags.seconds} > 0 and --retry-seconds={flags.retry_seconds} >= 0.")
    if bool(flags.sources) == bool(flags.replay):
        parser.error("give either a video, a camera or a URL, or --replay")
    thresholds = {field.name: getattr(flags, field.name) for field in dataclasses.fields(MonitorSettings)}
    overrides = {name: value for name, value in thresholds.items() if value is not None}
    if flags.output is not None:
        _reject_flags(parser, flags, _SINGLE_SOURCE_FLAGS, "applies to one source, and --output has its own files")
        if flags.replay:
            _reject_flags(parser, flags, _MEASUREMENT_FLAGS, "changes the measurements, and --replay reads stored ones")
        _run_batch(flags, overrides)
    elif flags.replay or flags.workers is not None or len(flags.sources) > 1 or Path(flags.sources[0]).is_dir():
        raise UserError("A directory, several videos, --replay and --workers need --output DIR.")
    else:
        _run_single_source(flags, MonitorSettings(**overrides))


def _reject_flags(
    parser: argparse.ArgumentParser, flags: argparse.Namespace, names: Iterable[str], reason: str
) -> None:
    for action in parser._actions:
        if action.dest in names and getattr(flags, action.dest) != action.default:
            raise UserError(f"{action.option_strings[0]} {reason}. Remove it.")


def _open_model(name: str) -> "Model":
    model = open_model_for_command(name)
    warn_if_synthetic(model)
    return model


_open_worker_model = functools.cache(_open_model)


def _create_monitor(
    flags: argparse.Namespace, models: list["Model"], settings: MonitorSettings, live: bool = False
) -> "Monitor":
    import cv2

    from swin_flax.realtime.monitor import Monitor

    cv2.setNumThreads(1)  # The images are small, and OpenCV's threads would spin on the decoder's core.
    return Monitor(
        models,
        settings,
        detector=flags.detector,
        gender=flags.gender,
        attributes=flags.attributes,
        seat=flags.driver,
        live=live,
        check_model=flags.check_model,
        eyes_only=flags.eyes_only,
    )


def _create_worker_monitor(flags: argparse.Namespace, settings: MonitorSettings) -> "Monitor":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The workers share a GPU.
    return _create_monitor(flags, list(map(_open_worker_model, flags.model)), settings)


def _run_single_source(flags: argparse.Namespace, settings: MonitorSettings) -> None:
    if flags.cam and not (flags.show or flags.video_out):
        raise UserError("--cam draws on the annotated frames. Add --show or --video-out.")

    from swin_flax.inference.model import PACKAGED_BUNDLE
    from swin_flax.realtime import session
    from swin_flax.realtime.capture.sources import CaptureSource
    from swin_flax.realtime.perception.face_analyzer import is_eye_model
    from swin_flax.realtime.sinks import writers

    for path, suffixes in ((flags.video_out, writers.VIDEO_SUFFIXES), (flags.timeline, (".png",))):
        if path and path.suffix.lower() not in suffixes:
            raise UserError(f"{path} must end in {' or '.join(suffixes)}.")
    if Path("-") in (flags.csv, flags.summary):
        raise UserError("Only --events takes - for stdout. Give --csv and --summary a file.")
    models = list(map(_open_model, flags.model))
    if flags.cam and not any(map(is_eye_model, models)):
        models.append(open_model_for_command(str(PACKAGED_BUNDLE)))
    source = CaptureSource(flags.sources[0], flags.retry_seconds)
    session.run_session(flags, _create_monitor(flags, models, settings, source.is_live), source)


def _run_batch(flags: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from input_pipeline.preparation.options import count_usable_cores
    from swin_flax.realtime.batch.runner import BatchOutput, run_batch

    if flags.workers is not None and flags.workers < 1:
        raise UserError(f"--workers={flags.workers} must be 1 or more.")
    if not flags.output or "://" in flags.output:
        raise UserError(f"--output={flags.output!r} must be a local directory.")
    output = BatchOutput(Path(flags.output), flags.workers or count_usable_cores(), flags.overwrite)
    if flags.replay:
        from swin_flax.realtime.batch.replay import list_replay_jobs, replay_recording

        jobs = list_replay_jobs(flags.replay, output.root, overrides)
        run_batch(functools.partial(replay_recording, output.root), jobs, output)
        return

    from swin_flax.inference.model import PACKAGED_ONNX
    from swin_flax.realtime.batch.videos import compute_model_fingerprint, list_video_jobs, monitor_video

    settings = MonitorSettings(**overrides)
    options = {name: getattr(flags, name) for name in _MEASUREMENT_FLAGS} | {
        "model": list(map(compute_model_fingerprint, [PACKAGED_ONNX, *flags.model])),
        "gender": parse_gender(flags.gender),
        "seconds": flags.seconds if math.isfinite(flags.seconds) else None,
    }
    create_monitor = functools.partial(_create_worker_monitor, flags, settings)
    jobs = list_video_jobs(flags.sources, settings, options)
    run_batch(functools.partial(monitor_video, create_monitor, flags.seconds, output.root), jobs, output)


def _build_parser() -> argparse.ArgumentParser:
    parser = cli.create_parser("monitor", __doc__)
    add = parser.add_argument
    add(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="a video, a camera's number or device, or a stream's URL; with --output, any videos and directories",
    )
    add(
        "--model",
        action="append",
        default=[],
        metavar="M",
        help="an eye model replaces the packaged one; a yawn, drowsiness or temporal model is added. May repeat",
    )
    add(
        "--no-check-model",
        dest="check_model",
        action="store_false",
        help="run an eye model that is not fit, to study it",
    )
    add("--eyes-only", action="store_true", help="run without face landmarks: no head pose, yawn, nod or distraction")
    add_driver_flags(parser)
    add("--seconds", type=float, default=math.inf, metavar="S", help="stop after this much video")
    add("--retry-seconds", type=float, default=30, metavar="S", help="timeout for a lost source (default: 30; inf)")
    add("--overwrite", action="store_true", help="replace existing files; with --output, results of other flags")
    add = parser.add_argument_group("many videos").add_argument
    add("--output", metavar="DIR", help="events, frames and a summary for each video; run again to resume")
    add("--workers", type=int, metavar="N", help="videos at a time (default: one for each core)")
    add("--replay", type=Path, metavar="DIR", help="apply other thresholds to an earlier --output, with no decoding")
    add = parser.add_argument_group("outputs of one source").add_argument
    add("--events", type=Path, metavar="FILE.jsonl", help="events as they happen; - for stdout")
    add("--csv", type=Path, metavar="FILE.csv", help="a row for each frame")
    add("--video-out", type=Path, metavar="FILE.mp4", help="the annotated video")
    add("--summary", type=Path, metavar="FILE.json", help="counts, durations and settings")
    add("--timeline", type=Path, metavar="FILE.png", help="a plot of the whole recording")
    add("--show", action="store_true", help="open a live window")
    add("--cam", action="store_true", help="draw the eyes' class activation maps")
    add("--sound", action=argparse.BooleanOptionalAction, help="default: on with --show, a camera or a stream")
    add = parser.add_argument_group("thresholds", "With --replay, each default is the stored value.").add_argument
    for field in dataclasses.fields(MonitorSettings):
        flag, help_text = f"--{field.name.replace('_', '-')}", f"{field.metadata['help']} (default: {field.default})"
        add(flag, type=type(field.default), metavar="X", help=help_text)
    return parser


if __name__ == "__main__":
    cli.run_command(main)
