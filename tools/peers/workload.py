"""A model workload, and how it is timed. Both sides import this, so it needs only NumPy."""

import ctypes
import dataclasses
import json
import platform
import time
from collections.abc import Callable
from typing import Any

import numpy as np

LEARNING_RATE = 1e-5
WEIGHT_DECAY = 0.01
CLIP_NORM = 1.0
MATMUL_SIZE = 2048
HIDDEN_DIM = 224
CHECKED_CALLS = 2  # The second call of a training step shows whether the first update was right.
GPU_STEPS_PER_SYNC = 10  # A training loop on a GPU queues steps, and does not wait for each.


@dataclasses.dataclass(frozen=True)
class Workload:
    """A Swin-T classifier of faces or, with `three_streams`, SWT-DD-3S."""

    training: bool
    size: tuple[int, int]
    batch: int
    three_streams: bool = False
    device: str = "cpu"
    dtype: str = "float32"
    seconds: float = 4.0  # Spent on timed calls, of which there are at least five.
    kernels: str = "auto"

    def __str__(self) -> str:
        return f"{self.size[0]}x{self.size[1]}, batch {self.batch}"

    @property
    def streams(self) -> tuple[str, ...]:
        return ("eyes", "face", "mouth") if self.three_streams else ("face",)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Workload":
        fields = json.loads(text)
        return cls(**fields | {"size": tuple(fields["size"])})

    def make_inputs(self) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """Images by stream, genders and labels."""
        rng = np.random.default_rng(0)
        images = {stream: rng.integers(0, 256, (self.batch, *self.size, 3), np.uint8) for stream in self.streams}
        return images, rng.integers(0, 3, self.batch), rng.integers(0, 2, self.batch)

    def measure(self, call: Callable[[], Any], to_numpy: Callable[[Any], np.ndarray]) -> dict[str, object]:
        """`call` runs the workload once and returns the logits. `to_numpy` waits for them and copies them."""
        start = time.perf_counter()
        logits = [to_numpy(call()).tolist()]
        first_call = time.perf_counter() - start
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # Releases the compiler's memory, as the trainer does.
        logits += [to_numpy(call()).tolist() for _ in range(CHECKED_CALLS - 1)]
        to_numpy(call())  # CUDA graphs are captured on the third call.
        count = GPU_STEPS_PER_SYNC if self.training and self.device == "cuda" else 1
        seconds = time_calls(lambda: to_numpy([call() for _ in range(count)][-1]), self.seconds)
        return {"logits": logits, "first_call_s": first_call, "seconds": [total / count for total in seconds]}

    def measure_matmul_rate(self, build_matmul: Callable[[int], Callable[[], object]]) -> dict[str, float]:
        """On a CPU, the best rate of a large square float32 matmul."""
        if self.device != "cpu":
            return {}
        return {"matrix_gflops": 2 * MATMUL_SIZE**3 / min(time_calls(build_matmul(MATMUL_SIZE), 0)) / 1e9}


def time_calls(call: Callable[[], object], min_seconds: float) -> list[float]:
    seconds: list[float] = []
    while len(seconds) < 5 or sum(seconds) < min_seconds:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds
