"""The packaged model, and the command that rebuilds it."""

import cv2
import numpy as np
import pytest

from input_pipeline.shards import Shards, decode_crop
from input_pipeline.synthetic_eyes import render_eye
from swin_flax import prepare
from swin_flax.inference.examples import Example, build_model_input
from swin_flax.inference.loading import open_model
from swin_flax.inference.model import PACKAGED_BUNDLE, PACKAGED_ONNX
from swin_flax.realtime.perception.eye_model_check import validate_eye_model
from tools.eye_model import __main__ as rebuild


def predict_closed(model, crops):
    return model.predict_probabilities(
        *build_model_input(model.info.architecture, [Example({"eye": crop}) for crop in crops])
    )[:, 1]


@pytest.fixture(scope="module")
def mrl_test_records(test_data_directory, create_once):
    flags = ["--dataset=mrl", f"--source={test_data_directory / 'mrl_sample.zip'}"]
    return Shards(create_once("mrl_sample", lambda path: prepare.main([*flags, f"--output={path}"]))).records("test")[:]


def test_packaged_model_is_under_two_megabytes():
    assert sum(path.stat().st_size for path in PACKAGED_BUNDLE.iterdir()) < 2_000_000


def test_packaged_model_accuracy_on_test_subjects(mrl_test_records):
    exported, bundle = open_model(None), open_model(PACKAGED_BUNDLE)
    assert exported.info == bundle.info
    assert not {record.subject for record in mrl_test_records} & {
        *bundle.info.train_subjects,
        *bundle.info.validation_subjects,
    }
    crops, labels = (
        [decode_crop(record.crops["eye"]) for record in mrl_test_records],
        [record.label for record in mrl_test_records],
    )
    downscaled = [cv2.resize(crop, (24, 24), interpolation=cv2.INTER_AREA) for crop in crops]
    int8, float32, at_24_pixels = (
        np.mean((predict_closed(model, images) >= 0.5) == labels)
        for model, images in ((exported, crops), (bundle, crops), (exported, downscaled))
    )
    assert int8 > 0.93  # Measured: 93.7%. The sample weighs all subjects and classes alike, unlike the whole split.
    assert float32 - int8 < 0.003
    assert at_24_pixels > int8 - 0.02


def test_packaged_model_classifies_new_synthetic_eyes():
    rng, model = np.random.default_rng(1), open_model(None)
    opened, closed, occluded = (
        predict_closed(model, [np.dstack([render_eye(rng, *arguments)] * 3) for _ in range(150)])
        for arguments in ((False, False), (True, False), (False, True))
    )
    assert min(np.mean(opened < 0.5), np.mean(closed > 0.5)) > 0.9
    assert np.mean(np.abs(occluded - 0.5) < 0.2) > 0.85


@pytest.mark.slow
def test_rebuild_command_reproduces_architecture_and_subjects(test_data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(rebuild, "SYNTHETIC_EYE_COUNT", 500)
    flags = [
        f"--source={test_data_directory / 'mrl_sample.zip'}",
        f"--workdir={tmp_path}",
        f"--output={tmp_path / 'new'}",
    ]
    for _ in range(2):  # The second run finds everything done.
        rebuild.main([*flags, "--config.train.steps_per_epoch=60"])
    built = open_model(tmp_path / "new" / PACKAGED_ONNX.name).info
    assert built.architecture == open_model(None).info.architecture
    assert built.train_subjects == open_model(None).info.train_subjects


@pytest.mark.slow
def test_fine_tuning_command_gives_model_that_monitor_accepts(test_data_directory, tmp_path):
    prepare.main(
        ["--dataset=mrl", f"--source={test_data_directory / 'mrl_sample.zip'}", f"--output={tmp_path / 'mrl'}"]
    )
    rebuild.main([f"--data={tmp_path / 'mrl'}", f"--workdir={tmp_path / 'run'}", "--config.train.steps_per_epoch=100"])
    validate_eye_model(open_model(tmp_path / "run" / "run" / PACKAGED_ONNX.name))
