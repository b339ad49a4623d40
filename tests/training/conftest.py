import json
import os
import signal

import numpy as np
import pytest

from swin_flax import train
from swin_flax.training.checkpoints import CheckpointStore
from swin_flax.training.trainer import Trainer
from swin_flax.weights.bundle import read_tensors


class Runs:
    """Trains and inspects one-stream runs, which compile fastest. An epoch is 6 steps."""

    base = {  # noqa: RUF012
        "model.streams": "eyes",
        "model.dropout": 0.1,
        "model.drop_path": 0.1,
        "data.augmentation": "light",
        "train.steps_per_epoch": 6,
        "train.epochs": 3,
        "train.log_steps": 2,
    }

    def __init__(self, make_train_flags):
        self._make_train_flags = make_train_flags

    def make_flags(self, workdir, settings=None):
        return self._make_train_flags(workdir, self.base | (settings or {}))

    def train(self, workdir, settings=None):
        train.main(self.make_flags(workdir, settings))
        return workdir

    def interrupt(self, workdir, settings=None, *, step, signal_number=signal.SIGTERM):
        """Sends this process a real signal just before `step`."""
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
            patch.setattr(
                Trainer, "_update_profiler", lambda _, current: current == step and os.kill(os.getpid(), signal_number)
            )
            self.train(workdir, settings)
        assert stopped.value.code == 128 + signal_number
        return workdir

    @staticmethod
    def read_curve(workdir, name="train/loss"):
        rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
        return [(row["step"], row[name]) for row in rows if name in row]

    @staticmethod
    def read_result(workdir):
        return json.loads((workdir / "result.json").read_text())

    @staticmethod
    def list_saved_steps(workdir):
        return CheckpointStore(workdir / "checkpoints").list_steps()

    def assert_identical(self, workdir, reference):
        """Asserts the same bundle, logs and final state (weights, optimizer and averages), bit for bit."""
        np.testing.assert_equal(read_tensors(workdir), read_tensors(reference))
        for name in ("train/loss", "validation/loss", "learning_rate"):
            assert self.read_curve(workdir, name) == self.read_curve(reference, name)
        last = f"checkpoints/{self.list_saved_steps(reference)[-1]}/progress.json"
        assert json.loads((workdir / last).read_text()) == json.loads((reference / last).read_text())

    def assert_close(self, workdir, reference):
        for name in ("train/loss", "train/gradient_norm", "validation/loss"):
            np.testing.assert_allclose(self.read_curve(workdir, name), self.read_curve(reference, name), rtol=2e-4)
        actual, expected = (json.loads((run / "eval/metrics.json").read_text()) for run in (workdir, reference))
        assert actual["confusion_matrix"] == expected["confusion_matrix"]
        assert self.read_result(workdir)["test"] == pytest.approx(self.read_result(reference)["test"], rel=2e-4)


@pytest.fixture(scope="session")
def runs(make_train_flags):
    return Runs(make_train_flags)


@pytest.fixture(scope="session")
def reference(create_once, runs):
    """An uninterrupted run on one device."""
    return create_once("reference_run", runs.train)
