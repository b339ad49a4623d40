import errno
import json
import os
import resource
import signal

import jax
import numpy as np
import pytest
from etils import epath

from swin_flax.core.errors import UserError
from swin_flax.training import trainer
from swin_flax.training.checkpoints import CheckpointStore
from swin_flax.training.progress import Progress
from swin_flax.training.sharding import ShardingStrategy
from swin_flax.weights.bundle import read_tensors


def make_state(step):
    return jax.device_put({"weights": np.random.default_rng(step).normal(size=100_000).astype(np.float32)})


@pytest.fixture
def directory(tmp_path):
    checkpoints = CheckpointStore(epath.Path(tmp_path))
    for step in (1, 2, 3):
        checkpoints.save(make_state(step), Progress(step=step))
    checkpoints.wait_until_saved()
    assert sorted(os.listdir(tmp_path)) == ["2", "3"]  # noqa: PTH208
    return tmp_path


def restore_step(directory):
    state, progress = CheckpointStore(epath.Path(directory)).restore(
        ShardingStrategy("data").make_abstract(make_state(0))
    )
    np.testing.assert_array_equal(state["weights"], make_state(progress.step)["weights"])
    return progress.step


def find_largest_file(directory):
    return max((file for file in directory.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


def flip_bit(directory):
    data = bytearray(find_largest_file(directory).read_bytes())
    data[len(data) // 2] ^= 1
    find_largest_file(directory).write_bytes(data)


def edit_progress(directory):
    file = directory / "progress.json"
    file.write_text(file.read_text().replace('"step": 3', '"step": 7'))


@pytest.mark.parametrize(
    "corrupt",
    [
        flip_bit,
        edit_progress,
        lambda directory: os.truncate(find_largest_file(directory), 1000),
        lambda directory: find_largest_file(directory).unlink(),
        lambda directory: (directory / "progress.json").write_text(""),
        lambda directory: (directory / "state/_METADATA").write_text("{"),
    ],
)
def test_restore_skips_corrupt_checkpoint(directory, corrupt, caplog):
    assert restore_step(directory) == 3
    corrupt(directory / "3")
    assert restore_step(directory) == 2
    assert "3 is damaged" in caplog.text


def test_restore_deletes_uncommitted_checkpoint(directory):
    (directory / "3/state/commit_success.txt").unlink()
    assert restore_step(directory) == 2
    assert not (directory / "3").exists()


def test_restore_deletes_nothing_if_all_checkpoints_are_corrupt(directory):
    flip_bit(directory / "2")
    flip_bit(directory / "3")
    with pytest.raises(UserError, match="Nothing was changed"):
        restore_step(directory)
    assert CheckpointStore(epath.Path(directory)).list_steps() == [2, 3]


def test_restore_does_not_treat_newer_format_as_corruption(directory):
    (directory / "3/progress.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        restore_step(directory)
    assert (directory / "3").exists()


def test_failed_save_keeps_older_checkpoints(directory):
    checkpoints, limits = CheckpointStore(epath.Path(directory)), resource.getrlimit(resource.RLIMIT_FSIZE)
    state = make_state(4)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"step 4.*step 3 is intact"):
            checkpoints.save(state, Progress(step=4))
            checkpoints.wait_until_saved()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints.list_steps() == [2, 3]
    assert restore_step(directory) == 3


@pytest.mark.parametrize(("step", "number"), [(3, signal.SIGINT), (11, signal.SIGTERM)])
def test_signal_saves_checkpoint_that_resumes_exactly(runs, reference, tmp_path, step, number):
    runs.interrupt(tmp_path, step=step, signal_number=number)
    assert runs.list_saved_steps(tmp_path)[-1] > step
    runs.assert_identical(runs.train(tmp_path), reference)


def test_trainer_stops_at_non_finite_loss(runs, reference, tmp_path, monkeypatch):
    compute_rates = trainer.compute_rates
    with monkeypatch.context() as patch:
        compute_nan_rates = lambda step, *rest: compute_rates(step, *rest)._replace(head=np.float32("nan"))  # noqa: E731
        patch.setattr(
            trainer,
            "compute_rates",
            lambda step, *rest: (compute_nan_rates if step == 8 else compute_rates)(step, *rest),
        )
        with pytest.raises(UserError, match=r"not finite at step 10\. Checkpoints kept: step 6\."):
            runs.train(tmp_path)
    assert all(np.isfinite(tensor).all() for tensor in read_tensors(tmp_path).values())
    runs.assert_identical(runs.train(tmp_path), reference)


def test_trainer_finishes_pending_save_when_disk_is_full(runs, reference, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space left.*step 6 is intact"):
        patch.setattr(trainer, "save_bundle", raise_disk_full)
        runs.train(tmp_path)
    runs.assert_identical(runs.train(tmp_path), reference)
