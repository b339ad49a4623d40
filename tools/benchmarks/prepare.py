"""Video preparation against a reference script, as whole processes, and its peak memory as the input grows."""

import json
import random
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from input_pipeline.faces import yunet
from swin_flax.core.downloads import fetch_detector_weights
from swin_flax.core.table_writing import write_table
from tools.benchmarks.harness import Row, build_row, get_test_data_path, run_module

REPEAT_COUNT = 2


def _link_videos(directory: Path, copy_count: int) -> list[Path]:
    """Writes symbolic links to the cabin clips, and a manifest."""
    clips = sorted(get_test_data_path("clips").glob("*.avi"))
    links = {directory / f"{copy}_{clip.name}": clip for copy in range(copy_count) for clip in clips}
    for link, clip in links.items():
        link.symlink_to(clip.resolve())
    write_table(directory / "manifest.csv", ("path", "label"), ((link.name, "alert") for link in links))
    return list(links)


def _build_command(directory: Path) -> list[Any]:
    flags = ["--dataset", "manifest", "--source", directory, "--output", directory / "shards", "--test-share", 1]
    return ["swin_flax.prepare", *flags]


def benchmark_speed(copy_count: int) -> Row:
    ours, peers = [], []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, weights = Path(temporary_directory), fetch_detector_weights(yunet.WEIGHTS)
        videos = _link_videos(directory, copy_count)
        for _ in range(REPEAT_COUNT):
            ours.append(run_module(*_build_command(directory)))
            peers.append(run_module("tools.peers.reference_prepare", weights, directory / "jpegs", *videos))
            split = json.loads((directory / "shards" / "summary.json").read_bytes())["splits"]["test"]
            for output in ("shards", "jpegs"):
                shutil.rmtree(directory / output)
    frame_count = split["examples"] + sum(split["no_face"].values())
    our_rates, peer_rates = ([frame_count / run.seconds for run in runs] for runs in (ours, peers))
    coverage = {"coverage": split["examples"] / frame_count, "peer_coverage": int(peers[-1].stdout) / frame_count}
    case = f"{len(videos)} videos, {frame_count} kept frames, against the usual OpenCV script"
    return build_row("prepare", our_rates, peer_rates, "frames/s", case=case, **coverage)


def benchmark_memory() -> list[Row]:
    rows = []
    for copy_count in (2, 20):
        with tempfile.TemporaryDirectory() as temporary_directory:
            case = f"{len(_link_videos(Path(temporary_directory), copy_count))} videos"
            peak = float(run_module("tools.peak_memory", *_build_command(Path(temporary_directory))).stdout)
        rows.append({"name": "prepare_memory", "case": case, "ours": peak, "peer": None, "speedup": None, "unit": "MB"})
    return rows


ROWS: dict[str, Callable[[], list[Row]]] = {
    "prepare": lambda: [benchmark_speed(1), benchmark_speed(random.randint(3, 5))],
    "prepare_memory": benchmark_memory,
}
