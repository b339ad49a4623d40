import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from etils import epath
from tensorboardX.proto.event_pb2 import Event

from input_pipeline.shards import Shards
from swin_flax import train
from swin_flax.core import files, locks
from swin_flax.core.errors import UserError
from swin_flax.training import metric_writer
from swin_flax.training.steps import StepFunctions
from swin_flax.weights.metadata import read_info


def read_tensorboard_curve(workdir, tag):
    points = []
    for file in (workdir / "tensorboard").iterdir():
        data = file.read_bytes()
        while data:  # Each record is a length, a checksum, an event and a checksum.
            end = 12 + int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12:end]), data[end + 4 :]
            points += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return points


def test_train_writes_bundle_logs_and_test_metrics(trained_run, synthetic_shards, runs):
    shards, info, result = Shards(synthetic_shards), read_info(trained_run), runs.read_result(trained_run)
    assert (info.class_names, list(info.architecture.streams)) == (("alert", "drowsy"), ["eyes", "face", "mouth"])
    assert set(info.train_subjects) == set(shards.summary["splits"]["train"]["subjects"])
    assert result["validation"]["loss"] == min(loss for _, loss in runs.read_curve(trained_run, "validation/loss"))
    with (trained_run / "eval/predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(shards.records("test")) == result["test"]["examples"]
    assert len(rows) % 16, "the last batch should be padded"
    label_probabilities = np.array(
        [float(row["probability"]) if row["label"] == "1" else 1 - float(row["probability"]) for row in rows]
    )
    assert result["test"]["loss"] == pytest.approx(-np.log(label_probabilities).mean(), rel=1e-4)
    assert result["test"]["accuracy"] == pytest.approx((label_probabilities > 0.5).mean())


def test_resume_logs_no_step_twice(runs, reference, tmp_path):
    runs.interrupt(tmp_path, step=8)
    shutil.rmtree(tmp_path / "checkpoints" / str(runs.list_saved_steps(tmp_path)[-1]))  # As if killed before that save.
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 12, "train/lo')
    runs.assert_identical(runs.train(tmp_path), reference)
    np.testing.assert_allclose(read_tensorboard_curve(tmp_path, "train/loss"), runs.read_curve(reference), rtol=1e-6)


def test_train_accepts_relative_paths_and_special_characters(runs, reference, synthetic_shards, tmp_path, monkeypatch):
    parent = tmp_path / "Zoë's runs #1 (50%)"
    shutil.copytree(synthetic_shards, parent / "data")
    monkeypatch.chdir(parent)
    runs.interrupt("runs/a", {"data.dir": "data"}, step=8)
    runs.train("./runs/a/", {"data.dir": "data"})
    runs.assert_identical(parent / "runs/a", reference)


def test_train_rejects_workdir_with_glob_characters(runs, tmp_path, monkeypatch):
    (tmp_path / "runs [old]").mkdir()
    monkeypatch.chdir(tmp_path / "runs [old]")
    with pytest.raises(UserError, match=r"runs \[old\].*another --workdir"):
        runs.train("a")


@pytest.fixture
def forbid_tracing(monkeypatch):
    monkeypatch.setattr(StepFunctions, "_train_step", lambda *_: pytest.fail("the step was traced"))


def copy_with_edited_summary(shards, directory, edit):
    shutil.copytree(shards, directory)
    summary = json.loads((directory / "summary.json").read_text())
    edit(summary)
    (directory / "summary.json").write_text(json.dumps(summary))
    return directory


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda summary: summary.update(crop_kinds=["eye"]), "needs the stream eyes"),
        (lambda summary: summary["splits"]["train"].update(genders={"unknown": 9}), "gives no gender"),
        (lambda summary: summary["splits"].pop("validation"), "no validation examples"),
        (lambda summary: summary["splits"]["train"].update(labels={"alert": 9}), "only one class"),
    ],
)
def test_train_rejects_unsuitable_data_before_compiling(
    runs, synthetic_shards, tmp_path, forbid_tracing, edit, message
):
    data = copy_with_edited_summary(synthetic_shards, tmp_path / "data", edit)
    with pytest.raises(UserError, match=message):
        runs.train(tmp_path / "run", {"data.dir": data})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.backbone": "swin_tinny"}, "swin_tinny"),
        ({"compute.accumulate": 3}, "multiple of 3"),
        ({"loss.class_weights": "1,2,3"}, "2 classes"),
        ({"model.freeze": 3, "model.pretrained": True}, "has 2 stages"),
        ({"loss.teacher": "nowhere"}, "No trained model"),
        ({"model.init_from": "nowhere"}, "No trained model"),
        ({"data.dir": "nowhere"}, "No prepared data"),
    ],
)
def test_train_rejects_invalid_config_before_compiling(runs, tmp_path, forbid_tracing, settings, message):
    with pytest.raises(UserError, match=message):
        runs.train(tmp_path, settings)


def test_train_reports_user_error_in_one_line_with_exit_code_2():
    command = [sys.executable, "-m", "swin_flax", "train", "--config", "quickstart", "--config.train.epoch=3"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout, len(process.stderr.splitlines())) == (2, "", 1)
    assert "train.epochs" in process.stderr


def test_train_returns_stored_result_of_finished_run(reference, tmp_path, forbid_tracing, capsys, runs):
    shutil.copytree(reference, tmp_path / "run")
    train.main(["--config", str(tmp_path / "run/config.json"), "--workdir", str(tmp_path / "run")])
    assert runs.read_result(reference)["summary"] in capsys.readouterr().out


def test_resume_rejects_other_model_or_data(runs, reference, synthetic_shards, tmp_path, forbid_tracing):
    workdir = shutil.copytree(reference, tmp_path / "run")
    with pytest.raises(UserError, match=r'model.fusion was "sum" and is now "attention"'):
        runs.train(workdir, {"model.fusion": "attention"})
    other = copy_with_edited_summary(
        synthetic_shards, tmp_path / "other", lambda summary: summary.update(fingerprint="other")
    )
    with pytest.raises(UserError, match="not the data that it trained on"):
        runs.train(workdir, {"data.dir": other})
    runs.assert_identical(
        runs.train(workdir, {"data.dir": shutil.copytree(synthetic_shards, tmp_path / "moved")}), reference
    )


def test_resume_accepts_more_epochs(runs, reference, tmp_path, caplog):
    workdir = shutil.copytree(reference, tmp_path / "run")
    with caplog.at_level("INFO", "swin_flax"):
        runs.train(workdir, {"train.epochs": 4, "compute.profile_start": 1, "compute.profile_steps": 2})
    assert "cosine schedule is recomputed" in caplog.text
    assert runs.read_curve(workdir)[:9] == runs.read_curve(reference)
    assert [step for step, _ in runs.read_curve(workdir, "validation/loss")] == [6, 12, 18, 24]
    assert dict(runs.read_curve(workdir, "learning_rate"))[20] > 0
    assert list((workdir / "profile").rglob("*.xplane.pb"))


def test_train_rejects_directory_that_is_not_a_run(runs, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match="not a run"):
        runs.train(tmp_path)


def test_train_rejects_locked_workdir(runs, tmp_path, forbid_tracing):
    with locks.lock_directory(epath.Path(tmp_path)), pytest.raises(locks.OutputLockedError):
        runs.train(tmp_path)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A local directory that is treated as object storage, and that refuses appends and directory renames."""
    root, is_active = str(tmp_path / "bucket"), [True]
    for module in (files, metric_writer):
        monkeypatch.setattr(module, "is_local", lambda path: not os.fspath(path).startswith(root))
    monkeypatch.setattr(locks, "LEASE_RENEWAL_SECONDS", 0.2)

    def reject_append_and_rename(event, arguments):
        if is_active and event in ("open", "os.rename") and str(arguments[0]).startswith(root):
            assert not (arguments[2] & os.O_APPEND if event == "open" else os.path.isdir(arguments[0])), arguments  # noqa: PTH112

    sys.addaudithook(reject_append_and_rename)
    yield tmp_path / "bucket"
    is_active.clear()


def test_train_on_object_storage_needs_no_append_or_rename(runs, reference, bucket):
    runs.interrupt(bucket, step=8)
    (bucket / locks.LOCK_FILE).write_text("a job that was killed")
    runs.assert_identical(runs.train(bucket), reference)
    np.testing.assert_allclose(read_tensorboard_curve(bucket, "train/loss"), runs.read_curve(reference), rtol=1e-6)
