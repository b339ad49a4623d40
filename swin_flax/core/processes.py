"""Worker processes that never outlive their parent, and whose crash fails only the task that caused it."""

import collections
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeVar

from swin_flax.core.errors import UserError
from swin_flax.core.plugins import get_loaded_plugins, load_plugin

_POLL_SECONDS = 0.2

Task = TypeVar("Task")
ProgressCallback = Callable[[float], None]


class WorkerCrash(NamedTuple):
    exit_code: int | None  # Negative for a signal.


def exit_with_parent() -> None:
    """Starts a thread that ends this worker process as soon as its parent has ended."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_and_exit() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def run_tasks(
    function: Callable[[Task, ProgressCallback], Any],
    tasks: Iterable[Task],
    worker_count: int,
    report_progress: ProgressCallback,
) -> Generator[tuple[Task, Any], None, None]:
    """Yields each task with its result, or with a `WorkerCrash`, in completion order. Closing it kills the workers.

    `concurrent.futures` cannot do this: one crash breaks its whole pool, and it cannot cancel a running task.

    Args:
        function: Picklable. It runs in a spawned process with the parent's plugins, and may report its task's progress.
        tasks: Picklable. They start in this order.
        worker_count: The maximum number of processes.
        report_progress: Is called a few times a second, with the sum of the running tasks' progress.

    Raises:
        UserError, OSError: `function` raised it.
    """
    pending, running = collections.deque(tasks), dict[Any, tuple[_Worker, Task]]()
    with contextlib.ExitStack() as stack:
        idle: list[_Worker] = []
        while pending or running:
            while pending and len(running) < worker_count:
                worker = idle.pop() if idle else stack.enter_context(contextlib.closing(_Worker(function)))
                running[worker.connection] = worker, pending[0]
                worker.submit_task(pending.popleft())
            for connection in multiprocessing.connection.wait(list(running), _POLL_SECONDS):
                worker, task = running.pop(connection)
                result = worker.receive_result()
                idle += [] if isinstance(result, WorkerCrash) else [worker]
                yield task, result
            report_progress(sum(worker.progress.value for worker, _ in running.values()))


class _Worker:
    def __init__(self, function: Callable[[Any, ProgressCallback], Any]) -> None:
        context = multiprocessing.get_context("spawn")  # Forking is unsafe once a library has started threads.
        self.connection, worker_connection = context.Pipe()
        self.progress = context.RawValue("d")
        arguments = function, worker_connection, self.progress, get_loaded_plugins()
        self._process = context.Process(target=_serve_tasks, args=arguments, daemon=True)
        self._process.start()
        worker_connection.close()

    def submit_task(self, task: Any) -> None:
        self.progress.value = 0
        with contextlib.suppress(ConnectionError):  # `receive_result` reports the crash.
            self.connection.send(task)

    def receive_result(self) -> Any:
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            self.close()
            return WorkerCrash(self._process.exitcode)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


def _serve_tasks(
    function: Callable[[Any, ProgressCallback], Any], connection: Any, progress: Any, plugins: Iterable[str]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C signals the whole process group, and the parent handles it.
    exit_with_parent()
    for plugin in plugins:
        load_plugin(plugin)

    def set_progress(value: float) -> None:
        progress.value = value

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            task = connection.recv()
            try:
                result = function(task, set_progress)
            except (UserError, OSError) as error:
                result = error
            connection.send(result)
