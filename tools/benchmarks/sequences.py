"""Temporal models: warm training beside PyTorch, and the time, memory and disk of `prepare` at two sizes."""

import json
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from swin_flax.config.experiments import load_config
from swin_flax.weights.metadata import LOG_FILE
from tools.benchmarks.harness import EAGER_PEER_ENV_VAR, MALLOC_ENVIRONMENT, Row, build_row, run_module

FEATURE_COUNT = 6
RECORDING_ROWS = 100_000  # About an hour at 30 frames/s.
BLOCK_COUNT = 7  # Of `train.log_steps` steps each. The first is the warm-up.


def write_feature_table(path: Path, recording_count: int, row_count: int) -> None:
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for index in range(recording_count):
            texts = {"source": f"drive{index}", "subject": f"s{index // 2}", "label": ("alert", "drowsy")[index % 2]}
            columns = {name: pa.repeat(text, row_count) for name, text in texts.items()}
            columns |= {f"x{column}": rng.normal(size=row_count).round(4) for column in range(FEATURE_COUNT)}
            options = pyarrow.csv.WriteOptions(include_header=not index)
            pyarrow.csv.write_csv(pa.table(columns | {"frame": np.arange(row_count)}), file, options)


def _build_prepare_flags(directory: Path) -> tuple[str, ...]:
    return "--dataset=features", f"--source={directory / 'table.csv'}", f"--output={directory / 'rows'}"


def benchmark_training(name: str) -> Row:
    """Ours is the `train` command with its loader and logging. The peer is a bare loop, eager or compiled."""
    config = load_config("temporal")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_feature_table(directory / "table.csv", 10, 1000)
        run_module("swin_flax.prepare", *_build_prepare_flags(directory))
        settings = {"data.dir": directory / "rows", "train.epochs": 1, "train.report": False}
        settings |= {"train.steps_per_epoch": BLOCK_COUNT * config.train.log_steps}
        flags = (f"--config.{key}={value}" for key, value in settings.items())
        run_module("swin_flax.train", f"--config=temporal:{name}", f"--workdir={directory / 'run'}", *flags)
        log = map(json.loads, (directory / "run" / LOG_FILE).read_text().splitlines())
        rates = [entry["examples_per_second"] for entry in log if "examples_per_second" in entry][1:]
        parameter_count = json.loads((directory / "run/result.json").read_text())["parameters"]
    window, dim, depth = config.data.window, config.model.temporal_dim, config.model.temporal_depth
    arguments = name, FEATURE_COUNT, window, dim, depth, config.data.batch_size, BLOCK_COUNT
    # torch.compile does not trace nn.GRU.
    modes = [()] if name == "gru" or os.environ.get(EAGER_PEER_ENV_VAR) else [(), ("--compile",)]
    peers = [
        json.loads(
            run_module("tools.peers.torch_temporal", *arguments, *mode, peer=True, env=MALLOC_ENVIRONMENT).stdout
        )
        for mode in modes
    ]
    peer = max(peers, key=lambda result: statistics.median(result["rates"]))
    case = f"{name}: window {window}, dim {dim}, depth {depth}, batch {config.data.batch_size}"
    counts = {"parameters": parameter_count, "peer_parameters": peer["parameters"]}
    return build_row("temporal_train", rates, peer["rates"], "windows/s", case=case, **counts)


def benchmark_preparation(recording_count: int) -> Row:
    row_count = recording_count * RECORDING_ROWS
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_feature_table(directory / "table.csv", recording_count, RECORDING_ROWS)
        process = run_module("tools.peak_memory", "swin_flax.prepare", *_build_prepare_flags(directory))
        stored_bytes = sum(path.stat().st_size for path in (directory / "rows").iterdir())
    return {
        "name": "feature_prepare",
        "case": f"{row_count:,} CSV rows of {FEATURE_COUNT} features",
        "ours": row_count / process.seconds,
        "peer": None,
        "speedup": None,
        "unit": "rows/s",
        "peak_mb": float(process.stdout),
        "stored_bytes_per_row": stored_bytes / row_count,
    }


ROWS: dict[str, Callable[[], list[Row]]] = {
    "temporal_train": lambda: [benchmark_training("gru"), benchmark_training("transformer")],
    "feature_prepare": lambda: [benchmark_preparation(10), benchmark_preparation(100)],
}
