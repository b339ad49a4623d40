"""Real training, long enough to learn."""

import jax
import numpy as np
import pytest
from flax import nnx

from input_pipeline.batches import BatchOptions
from input_pipeline.loader import create_training_batches
from input_pipeline.preparation.pipeline import prepare_synthetic
from input_pipeline.shards import Shards
from swin_flax.config.experiments import load_experiment
from swin_flax.training.job import run_training
from swin_flax.weights.bundle import load_bundle, read_tensors
from swin_flax.weights.tensors import get_state_dict


@pytest.fixture(scope="session")
def shards(create_once):
    return create_once("synthetic_for_learning", lambda path: prepare_synthetic(path, examples=3000))


def train_quickstart(shards, workdir, settings):
    common = {"data.dir": shards, "train.report": False, "train.epochs": 1, "train.steps_per_epoch": 200}
    return run_training(load_experiment("quickstart").build_config(common, settings), workdir)


def test_synthetic_task_needs_eyes_and_mouth(shards, tmp_path):
    settings = {"model.backbone": "swin_test", "optimizer.learning_rate": 3e-3, "train.steps_per_epoch": 400}
    accuracy = {
        streams: train_quickstart(shards, tmp_path / streams, settings | {"model.streams": streams})["test"]["accuracy"]
        for streams in ("eyes", "mouth", "eyes,mouth")
    }
    assert accuracy["eyes,mouth"] > 0.96
    assert max(accuracy["eyes"], accuracy["mouth"]) < 0.91


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "size"),
    [
        ("vit_tiny", 32),
        ("deit_tiny_distilled", 32),
        ("resnet50", 32),
        ("resnetv2_50", 32),
        ("vgg19_attention", 32),
        ("densenet169", 32),
        ("inception_v3", 75),
        ("inception_resnet_v2", 75),
        ("mobilenetv2", 32),
    ],
)
def test_backbone_family_learns(shards, tmp_path, backbone, size):
    """From random weights it learns that a yawn means drowsy, which is worth 70% where guessing gets 50%."""
    settings = {"model.backbone": backbone, "model.streams": "mouth", "model.image_size": size}
    settings |= {"train.steps_per_epoch": 60, "train.log_steps": 20, "data.batch_size": 16}
    # EMA also refreshes BatchNorm, whose running statistics lag in so short a run.
    settings |= {"optimizer.learning_rate": 2e-4, "optimizer.warmup_epochs": 0.1, "optimizer.average": "ema"}
    assert train_quickstart(shards, tmp_path, settings)["test"]["accuracy"] > 0.62


BATCH_NORM = {"model.backbone": "eye_net", "model.image_size": 24, "optimizer.name": "sgd"}


def test_batch_norm_is_recomputed_when_averaged_and_fixed_when_frozen(runs, synthetic_shards, tmp_path):
    averaged = runs.train(tmp_path / "averaged", BATCH_NORM | {"optimizer.average": "ema", "train.epochs": 1})
    model, info = load_bundle(averaged)
    model.set_attributes(use_running_average=False, momentum=0.0)

    @nnx.jit
    def compute_batch_statistics(model, batch):
        model(batch["images"], batch["condition"])
        return get_state_dict(nnx.state(model, nnx.BatchStat))

    batches = create_training_batches(
        Shards(synthetic_shards), BatchOptions(info.architecture.streams, 16), range(6), seed=0
    )
    expected = jax.tree.map(
        lambda *each: np.mean(each, 0), *(compute_batch_statistics(model, batch) for batch in batches)
    )
    before = read_tensors(averaged)
    for name in expected:
        np.testing.assert_allclose(before[name], expected[name], rtol=1e-3, atol=1e-5)

    frozen = runs.train(tmp_path / "frozen", BATCH_NORM | {"model.init_from": averaged, "model.freeze": 1})
    changed = [not np.array_equal(read_tensors(frozen)[name], before[name]) for name in sorted(expected)]
    assert not changed[0]
    assert changed[-1]
