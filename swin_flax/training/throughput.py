"""The progress bar, throughput, and the fraction of time spent waiting for input."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from swin_flax.training import distributed

# Without a terminal, as in a cluster's log file, a log line replaces the progress bar.
LOG_INTERVAL_SECONDS = 60

logger = logging.getLogger(__name__)


class ThroughputMeter:
    def __init__(self, steps: range, batch_size: int) -> None:
        self._batch_size, self._final_step = batch_size, steps.stop
        is_interactive = distributed.is_primary_host() and sys.stderr.isatty()
        self._bar = tqdm(total=steps.stop, initial=steps.start, unit="step", disable=not is_interactive, leave=False)
        self._last_log_time = time.perf_counter()
        self.restart()

    def restart(self) -> None:
        self._start_time, self._step_count, self._wait_seconds = time.perf_counter(), 0, 0.0

    def get_next_batch(self, batches: Iterator[Any]) -> Any:
        start = time.perf_counter()
        batch = next(batches)
        self._wait_seconds += time.perf_counter() - start
        return batch

    def count_step(self) -> None:
        self._step_count += 1
        self._bar.update()

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._start_time += time.perf_counter() - start

    def report_throughput(self, step: int, loss: float) -> dict[str, float]:
        """Displays and returns the throughput since the previous report."""
        now = time.perf_counter()
        seconds = now - self._start_time
        rate = self._step_count * self._batch_size / seconds
        throughput = {"examples_per_second": rate, "input_wait": self._wait_seconds / seconds}
        status = f"loss {loss:.4f}, {rate:.0f} examples/s, input wait {throughput['input_wait']:.0%}"
        self._bar.set_postfix_str(status)
        if self._bar.disable and now - self._last_log_time > LOG_INTERVAL_SECONDS:
            time_left = tqdm.format_interval((self._final_step - step) * self._batch_size / rate)
            logger.info("Step %d of %d: %s, at most %s left.", step, self._final_step, status, time_left)
            self._last_log_time = now
        self.restart()
        return throughput

    @contextlib.contextmanager
    def show_progress(self) -> Iterator[None]:
        """Shows the progress bar, and redirects log lines above it."""
        with self._bar, logging_redirect_tqdm([] if self._bar.disable else [logging.getLogger("swin_flax")]):
            yield
