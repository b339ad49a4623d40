"""Shared by all benchmark rows: the peers' interpreter, timed processes, and the row format."""

import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from swin_flax.core.errors import UserError

Row = dict[str, Any]

ROOT = Path(__file__).parents[2]
PEER_PYTHON_ENV_VAR = "SWIN_FLAX_PEER_PYTHON"
EAGER_PEER_ENV_VAR = "SWIN_FLAX_EAGER_PEER"
# What swin_flax.runtime sets for our commands, as environment variables for a peer. One arena lets every thread
# reuse freed memory; our commands keep several, because one slows XLA's compiler.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class ProcessError(RuntimeError):
    pass


@dataclasses.dataclass(frozen=True)
class ProcessResult:
    seconds: float
    peak_mb: float  # Never below the benchmark's own. tools.peak_memory measures a smaller process.
    stdout: str


def get_peer_python() -> str:
    if not os.environ.get(PEER_PYTHON_ENV_VAR):
        raise UserError(
            "This row needs the peers. Install tools/peers/requirements.txt into an environment of its own, and name "
            f"its Python with --peer-python or ${PEER_PYTHON_ENV_VAR}."
        )
    return os.environ[PEER_PYTHON_ENV_VAR]


def get_test_data_path(name: str) -> Path:
    path = Path(os.environ.get("SWIN_FLAX_TEST_DATA", ""), name).absolute()
    if not path.exists():
        raise UserError(f"This row needs {name} in the directory $SWIN_FLAX_TEST_DATA.")
    return path


def make_cold_cache_environment(directory: Path) -> dict[str, str]:
    """Returns the environment of a first run, with an empty JAX compilation cache."""
    return {"JAX_COMPILATION_CACHE_DIR": tempfile.mkdtemp(dir=directory)}


def run_module(
    module: str, *arguments: object, peer: bool = False, env: Mapping[str, str] | None = None
) -> ProcessResult:
    """Runs `python -m module` from the repository's root, and times it from launch to exit."""
    command = [get_peer_python() if peer else sys.executable, "-m", module, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=stdout, stderr=stderr, cwd=ROOT, env={**os.environ, **(env or {})}
        ) as child:
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        stdout.seek(0)
        stderr.seek(0)
        if status:
            raise ProcessError(f"{module} failed:\n{stderr.read()[-2000:]}")
        return ProcessResult(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), stdout.read())


def build_row(name: str, ours: Sequence[float], peer: Sequence[float], unit: str, **extras: Any) -> Row:
    """Compares the medians of repeated measurements. A unit that ends in "/s" is a rate, and any other is a cost."""
    our_median, peer_median = statistics.median(ours), statistics.median(peer)
    return {
        "name": name,
        "ours": our_median,
        "peer": peer_median,
        "speedup": our_median / peer_median if unit.endswith("/s") else peer_median / our_median,
        "unit": unit,
        "ours_spread": (max(ours) - min(ours)) / our_median,
        "peer_spread": (max(peer) - min(peer)) / peer_median,
        **extras,
    }


def build_unmeasured_row(name: str, reason: str, **extras: Any) -> Row:
    return {"name": name, "ours": None, "peer": None, "speedup": None, "note": f"not measured: {reason}", **extras}
