import os

import pytest

from swin_flax.core.errors import UserError
from swin_flax.core.processes import WorkerCrash, run_tasks


class Evaluator:
    """Unpickles as a function that evaluates its task, because a worker cannot import a test module."""

    def __reduce__(self):
        return eval, ("lambda task, _: eval(task, vars(__import__('sys').modules['swin_flax.core.processes']))", {})


def test_run_tasks_reuses_worker_and_replaces_it_after_crash():
    tasks = ["os.getpid()", "os.getpid() + 0", "os.kill(os.getpid(), 9)", "os.getpid() * 1"]
    first, second, crash, last = (result for _, result in run_tasks(Evaluator(), tasks, 1, lambda _: None))
    assert first == second != last
    assert crash == WorkerCrash(-9)
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)


def test_run_tasks_raises_user_error_and_stops_running_workers():
    tasks = ["threading.Event().wait()", "load_plugin('absent.py')"]
    with pytest.raises(UserError, match=r"absent\.py"):
        list(run_tasks(Evaluator(), tasks, 2, lambda _: None))
