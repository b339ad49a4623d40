"""Requests to save or stop, which any host may make and all hosts follow at the same step.

Each host passes its request to the compiled step, which returns the maximum. That costs no extra round trip.
"""

import contextlib
import signal
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from swin_flax.core.errors import UserError
from swin_flax.training.sharding import ShardingStrategy

# A larger request is a signal number: save, then stop.
NO_REQUEST, SAVE_REQUEST = 0, 1


class Preempted(SystemExit):
    """The run was asked to stop, and has saved. The exit code tells a script that it is not finished."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


class SignalHandler:
    def __init__(self, strategy: ShardingStrategy, save_minutes: float) -> None:
        self._strategy = strategy
        self._save_interval_seconds = 60 * save_minutes
        self._signal = NO_REQUEST
        self._last_save_time = time.monotonic()
        self._request_arrays: dict[int, jax.Array] = {}

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        previous_handlers = {
            number: signal.signal(number, self._record_signal) for number in (signal.SIGTERM, signal.SIGINT)
        }
        try:
            yield
        except Exception as error:
            # The signal also kills loader workers that are still starting. At most one step is then unsaved.
            if self._signal and not isinstance(error, UserError | OSError):
                raise Preempted(self._signal) from error
            raise
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
        if self._signal and jax.process_count() == 1:  # The signal arrived after the last step had started.
            raise Preempted(self._signal)

    def _record_signal(self, number: int, _frame: Any) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self._signal = number

    def reset_save_timer(self) -> None:
        self._last_save_time = time.monotonic()

    def get_request(self) -> jax.Array:
        """Returns a global array that has this host's request for each of its devices."""
        is_due = 0 < self._save_interval_seconds <= time.monotonic() - self._last_save_time
        request = self._signal or (SAVE_REQUEST if is_due else NO_REQUEST)
        if request not in self._request_arrays:
            local_requests = np.full(len(self._strategy.mesh.local_devices), request, np.int32)
            self._request_arrays[request] = self._strategy.make_global_batch(local_requests)
        return self._request_arrays[request]
