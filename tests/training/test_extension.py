"""The Python API, plugins in training, ordered classes and conditioning on any attribute."""

import collections
import json
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import swin_flax
from input_pipeline.shards import Shards
from swin_flax import export
from swin_flax.core.conditions import Condition
from swin_flax.core.errors import UserError
from swin_flax.training.conditioning import resolve_condition, shuffle_condition
from swin_flax.training.trainer import Trainer
from swin_flax.weights.bundle import read_tensors
from swin_flax.weights.metadata import read_info

PLUGIN = """
import numpy as np
import optax
from flax import nnx

import swin_flax


@swin_flax.register_backbone("pooled")
class PooledNet(nnx.Module):
    num_features = 16

    def __init__(self, image_size, *, rngs):
        self.linear = nnx.Linear(3, 16, bias_init=nnx.initializers.normal(1), rngs=rngs)

    def __call__(self, images):
        x = nnx.avg_pool(nnx.max_pool(images, (2, 2), (2, 2), ((1, 1), (1, 1))), (2, 2))
        return nnx.tanh(self.linear(x.mean(axis=(1, 2))))


@swin_flax.register_fusion("normalized")
class NormalizedFusion(nnx.Module):
    def __init__(self, stream_count, in_features, *, rngs):
        self.norm, self.dropout = nnx.BatchNorm(in_features, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.mask = np.arange(in_features) > 0

    def __call__(self, features):
        return self.dropout(self.norm(features.sum(axis=1))) * self.mask


@swin_flax.register_loss("squared")
def compute_squared_loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels) ** 2


@swin_flax.register_augmentation("noise")
def add_noise(image, rng):
    return image ^ rng.integers(16, size=image.shape, dtype=np.uint8)
"""
LEVELS = ("1", "3", "7", "10")  # Their alphabetical order differs.
SETTINGS = {
    "model.backbone": "pooled",
    "model.streams": "eye",
    "model.image_size": 8,
    "model.condition_on": "Glasses",
    "data.normalisation": "pretrained",
    "optimizer.learning_rate": 1e-2,
    "train.epochs": 1,
    "train.steps_per_epoch": 150,
    "train.report": False,
}
PLUGIN_SETTINGS = {"model.fusion": "normalized", "loss.name": "squared", "data.augmentation": "noise"}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:jax2onnx")


def write_planted_shards(directory):
    """Brightness gives one of three levels, and glasses raise the level by one. The image does not show them.

    Every subject has each brightness equally often, so a model without `glasses` can reach only 50%.
    """
    rng, items, images = np.random.default_rng(0), [], {}
    for index in range(24 * 18):
        subject, brightness, path = index // 18, index % 3, f"{index}.png"
        images[path] = rng.normal(60 + 60 * brightness, 8, (8, 8, 3)).astype(np.uint8)
        split, glasses = ("train", "train", "train", "train", "validation", "test")[subject // 4], subject % 2
        attributes = {"glasses": ("no", "Yes")[glasses], "lighting": str(index % 2), "serial": str(index)}
        label = LEVELS[brightness + glasses]
        items.append(swin_flax.Item(path, label, f"s{subject}", split=split, attributes=attributes))
    dataset = swin_flax.Dataset(items, cropped="eye", draw=lambda item: (images[item.path], None))
    swin_flax.register_dataset("planted")(lambda *, seed: dataset)
    swin_flax.prepare_dataset("planted", output=directory, ordinal=True)


@pytest.fixture(scope="module")
def plugin(create_once):
    path = create_once("extension_plugin.py", lambda path: path.write_text(PLUGIN))
    swin_flax.load_plugin(path)
    return path


@pytest.fixture(scope="module")
def make_config(create_once, plugin):
    directory = create_once("planted_shards", write_planted_shards)
    return lambda settings=(): swin_flax.load_config("quickstart", SETTINGS | {"data.dir": directory} | dict(settings))


@pytest.fixture(scope="module")
def planted_run(create_once, make_config):
    return create_once("planted_run", lambda path: swin_flax.train_model(make_config(), path))


def test_ordinal_task_is_learned_from_attribute_and_not_by_shuffled_control(make_config, planted_run, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "swin_flax"):
        shuffled = swin_flax.train_model(make_config({"data.shuffle_gender": True, "train.report": True}), tmp_path)
    assert "conditioned on glasses" in caplog.text and "ordinal loss" in caplog.text
    assert shuffled == json.loads((tmp_path / "result.json").read_text())
    assert swin_flax.train_model(make_config(), planted_run)["test"]["accuracy"] > 0.95
    assert swin_flax.evaluate_model(planted_run, make_config().data.dir)["mae"] < 0.2
    assert shuffled["test"]["accuracy"] < 0.7
    info = read_info(planted_run)
    assert (info.class_names, info.class_values) == (LEVELS, (1, 3, 7, 10))
    assert info.architecture.condition == Condition("glasses", ("no", "yes", "unknown"))


@pytest.mark.parametrize("export_format", ["onnx", "stablehlo"])
def test_export_keeps_condition(planted_run, tmp_path, export_format):
    export.main([f"--model={planted_run}", f"--format={export_format}", f"--output={tmp_path / 'model'}"])
    predictor = swin_flax.load(tmp_path / "model")
    assert predictor.info == read_info(planted_run)
    image = np.full((8, 8), 120, np.uint8)
    predictions = [predictor.predict(image, cropped=True, attributes={"glasses": value}) for value in ("no", "YES")]
    assert [prediction.predicted for (prediction,) in predictions] == ["3", "7"]


@pytest.mark.parametrize(("attribute", "key_count"), [("glasses", 16), ("lighting", 16 * 18)])
def test_shuffle_condition_is_independent_of_true_value(make_config, attribute, key_count):
    config = make_config({"model.condition_on": attribute, "data.shuffle_gender": True, "data.hide_gender": 0})
    shards = Shards(config.data.dir)
    assert len(shuffle_condition(shards, "train", resolve_condition(config, shards), seed=0)) == key_count
    true_config = make_config({"model.condition_on": attribute, "data.hide_gender": 0})
    for split, pair_count in (("train", 4), ("test", 2)):
        true, assigned = (
            np.concatenate([batch["condition"] for batch in swin_flax.create_loader(each, split)])
            for each in (true_config, config)
        )
        counts = collections.Counter(zip(true, assigned, strict=True))
        assert len(counts) == pair_count and max(counts.values()) < 1.1 * min(counts.values())


@pytest.mark.parametrize(("attribute", "message"), [("age", "no attribute 'age'.*glasses"), ("serial", "2 to 256")])
def test_train_model_rejects_unusable_attribute(make_config, tmp_path, attribute, message):
    with pytest.raises(UserError, match=message):
        swin_flax.train_model(make_config({"model.condition_on": attribute}), tmp_path)


def test_teacher_must_read_same_attribute(make_config, planted_run):
    config = make_config({"loss.teacher": planted_run, "model.conditioning": "none"})
    assert resolve_condition(config, Shards(config.data.dir)).attribute == "glasses"
    with pytest.raises(UserError, match=r"teacher is conditioned on glasses.* on lighting"):
        swin_flax.create_loader(make_config({"loss.teacher": planted_run, "model.condition_on": "lighting"}))


def test_train_model_resumes_plugins_exactly_and_keeps_process_state(make_config, tmp_path, monkeypatch):
    def get_process_state():
        handlers = [list(logging.getLogger(name).handlers) for name in ("", "swin_flax")]
        return dict(os.environ), dict(jax.config.values), signal.getsignal(signal.SIGINT), handlers

    def interrupt(_trainer, step):
        assert get_process_state() == before
        if step == 6:
            raise KeyboardInterrupt

    config = make_config(PLUGIN_SETTINGS | {"train.epochs": 2, "train.steps_per_epoch": 4})
    before = get_process_state()
    swin_flax.train_model(config, tmp_path / "uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_update_profiler", interrupt)
        swin_flax.train_model(config, tmp_path / "resumed")
    swin_flax.train_model(config, tmp_path / "resumed")
    expected, actual = ((tmp_path / name / "checkpoints/8/progress.json") for name in ("uninterrupted", "resumed"))
    assert actual.read_text() == expected.read_text()
    np.testing.assert_equal(read_tensors(tmp_path / "resumed"), read_tensors(tmp_path / "uninterrupted"))
    assert get_process_state() == before


def test_train_model_rejects_changed_plugin_layers(make_config, planted_run, plugin):
    exec(PLUGIN.replace("16", "8"), {})
    try:
        with pytest.raises(UserError, match=r"layers of model\.backbone=pooled"):
            swin_flax.train_model(make_config(), planted_run)
    finally:
        swin_flax.load_plugin(plugin)


def test_api_page_names_every_export_and_its_loop_learns(make_config, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert all(getattr(swin_flax, name) and f"`{name}" in page for name in swin_flax.__all__)
    names = {}
    config = make_config()
    monkeypatch.setattr(swin_flax, "load_config", lambda _: config, raising=False)
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
        config.model.fusion = "max"
    assert np.mean(names["losses"][-10:]) < 0.5 * np.mean(names["losses"][:10])


def test_loader_serves_one_epoch_for_each_iteration(make_config):
    config = make_config({"train.steps_per_epoch": 3})
    loader = swin_flax.create_loader(config)
    epochs = [list(loader), list(loader)]
    assert len(epochs[0]) == len(loader) == 3
    assert not np.array_equal(epochs[0][0]["label"], epochs[1][0]["label"])
    loader.epoch = 1
    np.testing.assert_equal(next(iter(loader)), epochs[1][0])
    test_loader = swin_flax.create_loader(config, "test")
    assert [batch["images"]["eye"].shape for batch in test_loader] == [(32, 8, 8, 3)] * 2 + [(8, 8, 8, 3)]
    assert len(test_loader) == 3


def test_loader_workers_get_augmentation_without_running_script(make_config, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os
import swin_flax
from input_pipeline import batches, loader, shards

swin_flax.register_augmentation("mark")(lambda image, rng: image * 0 + (os.getpid() != PARENT))
PARENT, data = os.getpid(), shards.Shards({make_config().data.dir!r})
options = batches.BatchOptions({{"eye": (8, 8)}}, 2)
source = loader.create_training_batches(data, options, range(3), seed=0, augmentation="mark")
print([int(batch["images"]["eye"].max()) for batch in loader.prefetch_batches(source, process_count=1)], __spec__)
""")
    process = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=600)
    assert process.stdout == "[0, 1, 1] None\n", process.stderr


def test_broken_augmentation_names_file_and_interface(make_config):
    swin_flax.register_augmentation("broken")(lambda image, rng: image / 255)
    with pytest.raises(UserError, match=r"test_extension.py: .* returned float64 .* Expected a function"):
        next(iter(swin_flax.create_loader(make_config({"data.augmentation": "broken"}))))
