"""Augmented three-crop examples per second against PyTorch's DataLoader, and the CPU cost of feeding an accelerator."""

import contextlib
import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from input_pipeline.batches import BatchOptions
from input_pipeline.preparation.options import count_usable_cores
from input_pipeline.shards import Shards
from swin_flax.core.memory import keep_freed_memory
from tools.benchmarks.harness import MALLOC_ENVIRONMENT, Row, build_row, get_test_data_path, run_module

STREAMS = ("eyes", "mouth", "face")
BATCH_SIZE, WARMUP_STEPS, STEPS = 32, 12, 60


def measure_loader(
    shards: Shards, size: int, worker_count: int, augmentation: str, on_device: bool
) -> dict[str, float]:
    """Returns examples per second, and per CPU-second of the workers and of the process that receives the batches."""
    import jax
    import numpy as np

    from input_pipeline.loader import create_training_batches, prefetch_batches

    keep_freed_memory()  # As in `train`.

    def read_clocks() -> np.ndarray:
        worker_seconds = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
        return np.array([time.perf_counter(), worker_seconds, time.process_time()])

    options, steps = BatchOptions(dict.fromkeys(STREAMS, (size, size)), BATCH_SIZE), range(10 * STEPS)
    dataset = create_training_batches(
        shards, options, steps, seed=0, augmentation=augmentation, augment_on_device=on_device
    )
    # An accelerator copies each batch to a staging buffer, where a CPU device would only alias the shared memory.
    transfer = functools.partial(jax.tree.map, np.array) if on_device else dict
    clocks = []
    with contextlib.closing(prefetch_batches(dataset, transfer, process_count=worker_count)) as batches:
        for count in (WARMUP_STEPS, STEPS):
            for _ in itertools.islice(batches, count):
                pass
            clocks.append(read_clocks())
    rates = STEPS * BATCH_SIZE / (clocks[1] - clocks[0])
    return dict(zip(("wall", "worker", "receiver"), rates.tolist(), strict=True))


@contextlib.contextmanager
def _prepare_yawn_shards() -> Iterator[tuple[Shards, Path]]:
    with tempfile.TemporaryDirectory() as directory:
        source, output = get_test_data_path("yawn_frames.zip"), Path(directory, "shards")
        run_module("swin_flax.prepare", "--dataset", "manifest", "--source", source, "--output", output)
        yield Shards(output), Path(directory)


def compare_with_torch() -> list[Row]:
    rows, worker_count = [], count_usable_cores()
    with _prepare_yawn_shards() as (shards, directory):
        for stream in STREAMS:
            (directory / "jpegs" / stream).mkdir(parents=True)
            for index, record in enumerate(shards.records("train")):
                (directory / "jpegs" / stream / f"{index}.jpg").write_bytes(record.crops[stream])
        for size in (64, 224):
            peer_rates = {}
            for backend in ("pillow", "tensor"):
                arguments = directory / "jpegs", backend, size, BATCH_SIZE, worker_count, WARMUP_STEPS, STEPS
                result = run_module("tools.peers.torch_loader", *arguments, peer=True, env=MALLOC_ENVIRONMENT)
                peer_rates[backend] = float(result.stdout)
            rate = measure_loader(shards, size, worker_count, "light", on_device=False)["wall"]
            case = f"{size} px, {worker_count} workers"
            rows.append(build_row("loader", [rate], [max(peer_rates.values())], "examples/s", case=case, **peer_rates))
    return rows


def compare_augmentation_placement() -> list[Row]:
    """A worker's rate when the device augments, against its rate when it augments itself."""
    rows = []
    with _prepare_yawn_shards() as (shards, _):
        for augmentation in ("light", "heavy"):
            device, host = (measure_loader(shards, 224, 1, augmentation, on_device) for on_device in (True, False))
            extras = {"case": f"224 px, {augmentation}", "receiver": device["receiver"]}
            rows.append(build_row("loader_worker", [device["worker"]], [host["worker"]], "examples/s", **extras))
    return rows


ROWS: dict[str, Callable[[], list[Row]]] = {
    "loader": compare_with_torch,
    "loader_worker": compare_augmentation_placement,
}
