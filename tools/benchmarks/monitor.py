"""The monitor against MediaPipe with the same signals, on the three cabin clips, and its memory over an hour."""

import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import av

from swin_flax.core.errors import UserError
from swin_flax.realtime.records import CLOSURE_GRADES
from tools.benchmarks.harness import (
    PEER_PYTHON_ENV_VAR,
    ProcessResult,
    Row,
    build_row,
    get_peer_python,
    get_test_data_path,
    run_module,
)

MEDIAPIPE_PYTHON_ENV_VAR = "SWIN_FLAX_MEDIAPIPE_PYTHON"
# The closures of a second or more in each clip, model-labelled.
CLIPS = {"long_closure.avi": [(5.8, 9.4)], "lowered_lids.avi": [], "glasses_glare.avi": []}
REPEAT_COUNT = 3

ClipResult = dict[str, Any]


def _run_monitor(video: Path, *flags: str) -> tuple[ClipResult, ProcessResult]:
    with tempfile.TemporaryDirectory() as directory:
        summary_file = Path(directory) / "summary.json"
        process = run_module("swin_flax.monitor", video, "--events=-", f"--summary={summary_file}", *flags)
        summary = json.loads(summary_file.read_text())
    events = [json.loads(line) for line in process.stdout.splitlines()]
    closures = [[event["start"], event["end"]] for event in events if event["type"] in CLOSURE_GRADES[1:]]
    seconds = summary["frames"] / summary["frames_per_second"]
    return {"frames": summary["frames"], "seconds": seconds, "closures": {"": closures}}, process


def _measure_peak_mb(video: Path, *flags: str) -> float:
    return float(run_module("tools.peak_memory", "swin_flax.monitor", video, *flags).stdout)


def run_mediapipe(*paths: Path) -> ProcessResult:
    if not (os.environ.get(MEDIAPIPE_PYTHON_ENV_VAR) or os.environ.get(PEER_PYTHON_ENV_VAR)):
        raise UserError(
            f"Install tools/peers/requirements-mediapipe.txt, and name its Python in ${MEDIAPIPE_PYTHON_ENV_VAR}."
        )
    with mock.patch.dict(
        os.environ, {PEER_PYTHON_ENV_VAR: os.environ.get(MEDIAPIPE_PYTHON_ENV_VAR) or get_peer_python()}
    ):
        return run_module("tools.peers.mediapipe_monitor", *paths, peer=True)


def _monitor_with_mediapipe(video: Path) -> tuple[ClipResult, ProcessResult]:
    process = run_mediapipe(video)
    return json.loads(process.stdout.splitlines()[-1]), process


def _match_alarms(results: list[ClipResult], threshold: str) -> tuple[int, list[list[float]]]:
    """Returns the number of alarms that overlap no labeled closure, and the times of those that do."""
    alarms = [
        (alarm, any(alarm[0] < end and start < alarm[1] for start, end in labeled_closures))
        for result, labeled_closures in zip(results, CLIPS.values(), strict=True)
        for alarm in result["closures"][threshold]
    ]
    detections = [[round(time, 2) for time in alarm] for alarm, is_correct in alarms if is_correct]
    return len(alarms) - len(detections), detections


def benchmark_monitor() -> list[Row]:
    """Frames per second from the first frame's decoding to the last frame's result.

    Both classify the eyes in every frame. The peer's one network gives the pose and the mouth in every frame too,
    whereas ours measures them 4 to 8 times a second.
    """
    clips = [get_test_data_path("clips") / name for name in CLIPS]
    rates: dict[str, list[float]] = {"ours": [], "peer": []}
    extras: dict[str, Any] = {}
    for _ in range(REPEAT_COUNT):
        for system, run_system in {"ours": _run_monitor, "peer": _monitor_with_mediapipe}.items():
            results, processes = zip(*map(run_system, clips), strict=True)
            frames = sum(result["frames"] for result in results)
            rates[system].append(frames / sum(result["seconds"] for result in results))
            extras[f"{system}_frames"] = frames
            extras[f"{system}_frames_per_s_with_start_up"] = frames / sum(process.seconds for process in processes)
            for threshold in results[0]["closures"]:
                suffix = f"_at_ear_{threshold}" if threshold not in ("", "0.25") else ""
                false_count, detections = _match_alarms(list(results), threshold)
                extras |= {f"{system}_false_alarms{suffix}": false_count, f"{system}_closure{suffix}": detections}
    extras["ours_peak_mb"] = _measure_peak_mb(clips[0])
    # From launch to exit, so an upper bound.
    extras["first_frame_s"] = statistics.median(
        _run_monitor(clips[0], "--seconds=0.001")[1].seconds for _ in range(REPEAT_COUNT)
    )
    return [build_row("monitor", rates["ours"], rates["peer"], "frames/s", case="640x480, peer at EAR 0.25", **extras)]


def write_looped_video(clip: Path, output: Path, seconds: float) -> None:
    """Writes `seconds` of video by remuxing the clip's packets in a loop."""
    with av.open(clip) as source, av.open(output, "w") as target:
        stream = source.streams.video[0]
        output_stream = target.add_stream_from_template(stream)
        packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux(stream) if packet.size]
        assert stream.average_rate
        for index in range(round(seconds * stream.average_rate)):
            content, is_keyframe = packets[index % len(packets)]
            packet = av.Packet(content)
            packet.stream, packet.time_base, packet.is_keyframe = output_stream, 1 / stream.average_rate, is_keyframe
            packet.pts = packet.dts = index
            target.mux(packet)


def benchmark_long_drive() -> list[Row]:
    """Peak memory after five minutes and after an hour, with the events, the table and the timeline being written."""
    with tempfile.TemporaryDirectory() as directory:
        video = Path(directory) / "hour.avi"
        write_looped_video(get_test_data_path("clips") / "long_closure.avi", video, 3600)
        flags = (
            f"--events={directory}/events.jsonl",
            f"--csv={directory}/frames.csv",
            f"--timeline={directory}/timeline.png",
            "--overwrite",
        )
        five_minute_mb, hour_mb = (_measure_peak_mb(video, f"--seconds={seconds}", *flags) for seconds in (300, 3600))
        frames = len((Path(directory) / "frames.csv").read_text().splitlines()) - 1
    measured = {"frames": frames, "after_five_minutes_mb": five_minute_mb}
    return [{"name": "long_drive", "ours": hour_mb, "peer": None, "speedup": None, "unit": "MB", **measured}]


ROWS = {"monitor": benchmark_monitor, "long_drive": benchmark_long_drive}
