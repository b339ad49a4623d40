"""`monitor --output`, `--replay` and `evaluate --events`, as whole processes. The peer is one ordinary monitor."""

import contextlib
import json
import os
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from input_pipeline.preparation.options import count_usable_cores
from swin_flax.core.files import write_json
from swin_flax.core.table_writing import write_table
from swin_flax.realtime.records import Event
from swin_flax.realtime.sinks.writers import write_events
from tools.benchmarks.harness import ProcessError, Row, build_row, get_test_data_path, run_module
from tools.benchmarks.monitor import write_looped_video

VIDEO_SECONDS, VIDEOS_PER_CORE, REPEAT_COUNT = 120, 2, 2
MEMORY_SECONDS = (120, 1200)
STUDY_HOURS, SUBJECT_COUNT = 100, 25


def _write_videos(directory: Path, count: int, seconds: float) -> list[Path]:
    directory.mkdir()
    paths = [directory / f"{index}.avi" for index in range(count)]
    write_looped_video(get_test_data_path("clips") / "long_closure.avi", paths[0], seconds)
    for path in paths[1:]:
        shutil.copy(paths[0], path)
    return paths


def _count_frames(directory: Path) -> int:
    return sum(json.loads(path.read_text())["frames"] for path in directory.rglob("summary.json"))


def _measure_frame_rate(output: Path, *arguments: object) -> float:
    """From launch to exit, of a command that writes into the directory `output`."""
    shutil.rmtree(output, ignore_errors=True)
    seconds = run_module("swin_flax.monitor", *arguments).seconds
    return _count_frames(output) / seconds


def _measure_single_monitor(video: Path, output: Path) -> float:
    names = {"events": "events.jsonl", "csv": "frames.csv", "summary": "summary.json"}
    return _measure_frame_rate(output, video, *(f"--{flag}={output / name}" for flag, name in names.items()))


@contextlib.contextmanager
def _pin_to_one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _verify_replay(original: Path, replayed: Path) -> None:
    for path in original.rglob("events.jsonl"):
        if path.read_bytes() != (replayed / path.relative_to(original)).read_bytes():
            raise ProcessError(f"the replay of {path.parent.name} gave other events")


def benchmark_batch() -> list[Row]:
    """A single monitor decodes on a second core, so the batch is also compared with one that is pinned to one core."""
    core_count = count_usable_cores()
    with tempfile.TemporaryDirectory() as directory:
        videos, output, single = (Path(directory, name) for name in ("videos", "output", "single"))
        video, *_ = _write_videos(videos, VIDEOS_PER_CORE * core_count, VIDEO_SECONDS)
        batch_rates, single_rates, pinned_rates = [], [], []
        for _ in range(REPEAT_COUNT):
            batch_rates.append(_measure_frame_rate(output, videos, f"--output={output}") / core_count)
            single_rates.append(_measure_single_monitor(video, single))
            with _pin_to_one_core():
                pinned_rates.append(_measure_single_monitor(video, single))
    case = f"for each of {core_count} cores, against one monitor on"
    return [
        build_row("events_batch", batch_rates, pinned_rates, "frames/s", case=f"{case} one core"),
        build_row("events_batch", batch_rates, single_rates, "frames/s", case=f"{case} all cores"),
    ]


def benchmark_replay() -> list[Row]:
    """One worker's frame rate on the longer video, and the peak memory of a batch and a replay at two lengths."""
    peaks: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as directory:
        for seconds in MEMORY_SECONDS:
            videos, output, replayed = (Path(directory, f"{name}_{seconds}") for name in ("in", "out", "replayed"))
            _write_videos(videos, 1, seconds)
            commands = {
                "batch": (videos, f"--output={output}"),
                "replay": (f"--replay={output}", f"--output={replayed}"),
            }
            for name, arguments in commands.items():
                process = run_module("tools.peak_memory", "swin_flax.monitor", *arguments)
                peaks[f"{name}_peak_mb_at_{seconds}_s"] = float(process.stdout)
            _verify_replay(output, replayed)
        replay_rates = [_measure_frame_rate(replayed, *commands["replay"]) for _ in range(REPEAT_COUNT)]
        monitor_rate = json.loads((output / "0.avi/summary.json").read_text())["frames_per_second"]
    return [build_row("events_replay", replay_rates, [monitor_rate], "frames/s", case="one worker", **peaks)]


def write_synthetic_study(root: Path, hours: int) -> dict[str, int]:
    """Writes one-hour recordings with an event every 4 s, and their annotations. Returns the closures' counts."""
    rng, rows = random.Random(0), list[list[object]]()
    counts = dict.fromkeys(("true_positives", "false_positives", "false_negatives"), 0)
    for index in range(hours):
        subject, events = index % SUBJECT_COUNT, list[Event]()
        path = f"p{subject:02d}/drive_{index:03d}.mp4"
        for start in range(1, 3596, 4):
            (label,) = rng.choices(("blink", "closure", "yawn"), (97, 2, 1))
            (outcome,) = rng.choices(list(counts), (8, 1, 1))
            duration = rng.uniform(0.2, 0.5) if label == "blink" else rng.uniform(1.2, 2.9)
            onset = start + rng.uniform(-0.05, 0.1)
            counts[outcome] += label == "closure"
            if outcome != "false_positives":
                rows.append([path, start, start + duration, label, subject, ("male", "female")[subject % 2]])
            if outcome != "false_negatives":
                events += [Event("alarm", onset, raised_at=onset + 1)] if label == "closure" else []
                events.append(Event("microsleep" if label == "closure" else label, onset, onset + duration))
        write_json(root / "monitored" / path / "summary.json", {"format_version": 1, "seconds": {"total": 3600}})
        with (root / "monitored" / path / "events.jsonl").open("w") as file:
            write_events(file, events)
    header = ("path", "start", "end", "label", "subject", "gender")
    write_table(root / "with_blinks.csv", header, rows)
    write_table(root / "without_blinks.csv", header, (row for row in rows if row[3] != "blink"))
    return counts


def benchmark_scoring() -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        expected = write_synthetic_study(root, STUDY_HOURS)
        for name, case in (("without_blinks", "closures and yawns"), ("with_blinks", "every blink too")):
            flags = f"--events={root / 'monitored'}", f"--annotations={root / name}.csv", f"--output={root / name}"
            process = run_module("swin_flax.evaluate", *flags)
            actual = json.loads((root / name / "metrics.json").read_text())["events"]["closure"]
            if not expected.items() <= actual.items():
                raise ProcessError(f"expected the closure counts {expected}, and got {actual}")
            row = {"name": "events_scoring", "case": f"{STUDY_HOURS} hours, {case}", "ours": process.seconds}
            rows.append(row | {"peer": None, "speedup": None, "unit": "s", "ours_peak_mb": process.peak_mb})
    return rows


ROWS = {"events_batch": benchmark_batch, "events_replay": benchmark_replay, "events_scoring": benchmark_scoring}
