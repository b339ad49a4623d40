"""`evaluate` and `compare` on predictions files, against reference scripts, as whole processes."""

import json
import math
import random
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tools.benchmarks.harness import ProcessError, ProcessResult, Row, build_row, run_module

PREDICTION_COUNT = 1_000_000
SUBJECT_COUNT = 60


def write_predictions(path: Path, row_count: int, seed: int = 0) -> None:
    """Writes line by line, because a child's peak memory starts at this process's."""
    with path.open("w") as file:
        file.write("source,frame,subject,gender,scenario,glasses,lighting,label,probability\n")
        file.writelines(_generate_lines(row_count, seed))


def _generate_lines(row_count: int, seed: int) -> Iterator[str]:
    rng, label_rng = np.random.default_rng(seed + 1), np.random.default_rng(0)
    mean_logits = rng.normal(2.5, 0.7, SUBJECT_COUNT)
    for index in range(row_count):
        subject, label = index % SUBJECT_COUNT, int(label_rng.random() < 0.5)
        probability = 1 / (1 + math.exp(rng.normal((1 - 2 * label) * mean_logits[subject], 1.5)))
        groups = f"{('male', 'female')[subject % 2]},s{index % 7},{subject % 3 == 0},{('day', 'night')[index % 11 < 4]}"
        yield f"{subject:03d}/frame_{index:07d}.jpg,{index},{subject:03d},{groups},{label},{probability:.8f}\n"


def benchmark_evaluate(row_count: int) -> Row:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "predictions.csv")
        write_predictions(path, row_count)
        ours = run_module("swin_flax.evaluate", "--predictions", path, "--output", directory)
        peer = run_module("tools.peers.reference_evaluate", path)
        actual = json.loads(Path(directory, "metrics.json").read_text())
    error = max(abs((actual | actual["fairness"])[name] - value) for name, value in json.loads(peer.stdout).items())
    return _build_verified_row("evaluate", row_count, ours, peer, error)


def benchmark_compare(row_count: int) -> Row:
    with tempfile.TemporaryDirectory() as directory:
        files = Path(directory, "baseline.csv"), Path(directory, "candidate.csv")
        for seed, path in enumerate(files):
            write_predictions(path, row_count, seed)
        ours = run_module("swin_flax.compare", "--baseline", files[0], "--candidate", files[1], "--output", directory)
        peer = run_module("tools.peers.reference_compare", *files)
        actual = json.loads(Path(directory, "comparison.json").read_text())["metrics"]["accuracy"]["difference"]
    return _build_verified_row("compare", row_count, ours, peer, abs(actual - json.loads(peer.stdout)["difference"]))


def _build_verified_row(name: str, row_count: int, ours: ProcessResult, peer: ProcessResult, error: float) -> Row:
    if not error < 1e-9:
        raise ProcessError(f"our metrics differ from the script's by {error:.2g}")
    extras = {"ours_peak_mb": ours.peak_mb, "peer_peak_mb": peer.peak_mb, "largest_difference": error}
    return build_row(name, [ours.seconds], [peer.seconds], "s", case=f"{row_count:,} predictions", **extras)


def _benchmark_small_and_large(measure: Callable[[int], Row]) -> list[Row]:
    return [measure(random.randint(1000, 20_000)), measure(PREDICTION_COUNT)]


ROWS = {
    "evaluate": lambda: _benchmark_small_and_large(benchmark_evaluate),
    "compare": lambda: _benchmark_small_and_large(benchmark_compare),
}
