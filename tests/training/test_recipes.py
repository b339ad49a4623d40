import collections
import functools
import signal
from unittest import mock

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from input_pipeline.shards import Shards
from swin_flax import runtime
from swin_flax.config.experiments import load_experiment, split_overrides
from swin_flax.config.settings import build_architecture, resolve_config
from swin_flax.training.conditioning import shuffle_values
from swin_flax.training.data import RunData
from swin_flax.training.dry_run import build_abstract_steps, trace_step
from swin_flax.training.initial_weights import create_initial_weights
from swin_flax.training.job import run_training
from swin_flax.training.loss import compute_class_weights, compute_example_losses
from swin_flax.training.optimizer import build_optimizer, clip_by_global_norm, compute_rates
from swin_flax.training.progress import Progress
from swin_flax.training.sharding import ShardingStrategy
from swin_flax.training.steps import StepFunctionCache
from swin_flax.weights.bundle import read_tensors

SMALL = {"model.backbone": "swin_test", "model.streams": "eyes", "model.image_size": 16}


def compute_all_rates(settings, steps_per_epoch=10):
    config = resolve_config({"train.epochs": 10} | settings)
    return np.array([compute_rates(step, config, steps_per_epoch, 1.0) for step in range(10 * steps_per_epoch)])


def test_cosine_schedule_warms_up_then_decays():
    backbone, head, _ = compute_all_rates({"optimizer.warmup_epochs": 2, "optimizer.head_learning_rate": 1e-2}).T
    np.testing.assert_allclose(backbone[[0, 9, 19, 20, 60]], [5e-6, 5e-5, 1e-4, 1e-4, 5e-5], rtol=1e-5)
    assert 0 < backbone[-1] < 1e-7
    np.testing.assert_allclose(head, 100 * backbone, rtol=1e-5)


def test_swa_averages_weights_at_epoch_ends():
    weights, average = np.random.default_rng(0).normal(size=100), 99.0
    for weight, rate in zip(weights, compute_all_rates({"optimizer.average": "swa"})[:, 2], strict=True):
        average += rate * (weight - average)
    assert average == pytest.approx(weights[49::10].mean(), abs=1e-5)


def test_ema_ignores_initial_weights_and_reaches_its_decay():
    average_rates = compute_all_rates({"optimizer.average": "ema", "optimizer.ema_decay": 0.8})[:, 2]
    assert (average_rates[0], average_rates[-1]) == pytest.approx((1, 0.2))


def test_progress_lowers_rate_on_plateau_and_stops_early():
    settings, progress, scales = resolve_config({"optimizer.schedule": "plateau"}).optimizer, Progress(), []
    for epoch, loss in enumerate([3, 2, 2.5, 1, 1, 1.5, 2, 2, 2], 1):
        assert not progress.should_stop_early(5)
        progress.record_validation(epoch, {"loss": loss}, settings)
        scales.append(progress.plateau_scale)
    assert scales == pytest.approx([1, 1, 1, 1, 1, 0.1, 0.1, 0.01, 0.01])
    assert (progress.best_epoch, progress.should_stop_early(5), progress.should_stop_early(0)) == (4, True, False)


@pytest.mark.parametrize(
    ("name", "kernel", "bias"), [("adamw", 1 + 0.5 * 2, 1), ("adam", 1, 1), ("sgd", 0.3 + 0.5 * 2, 0.3)]
)
def test_optimizer_decays_only_kernels(name, kernel, bias):
    optimizer = build_optimizer(resolve_config({"optimizer.name": name, "optimizer.weight_decay": 0.5}).optimizer)
    params = {"a/kernel": np.float32(2), "a/bias": np.float32(2)}
    directions, _ = optimizer.update(dict.fromkeys(params, np.float32(0.3)), optimizer.init(params), params)
    assert jax.tree.map(float, directions) == pytest.approx({"a/kernel": kernel, "a/bias": bias}, rel=1e-4)


@pytest.mark.parametrize(("scale", "norm"), [(0, 0), (0.1, 0.5), (0.4, 2), (1000, 2)])
def test_clip_by_global_norm_scales_only_gradients_above_limit(scale, norm):
    clipped, _ = clip_by_global_norm(2).update({"a": np.float32(3 * scale), "b": np.float32(-4 * scale)}, ())
    assert jax.tree.map(float, clipped) == pytest.approx({"a": 0.6 * norm, "b": -0.8 * norm})


def test_loss_applies_smoothing_class_weights_and_distillation():
    rng = np.random.default_rng(0)
    (logits, teacher), labels = rng.normal(size=(2, 50, 3)), rng.integers(0, 3, 50)
    weights = compute_class_weights("balanced", [60, 30, 10])
    np.testing.assert_allclose(weights * [60, 30, 10], 100 / 3, rtol=1e-6)
    settings = resolve_config({"loss.label_smoothing": 0.3, "loss.teacher_share": 0.25, "loss.temperature": 3}).loss
    smoothed = -((0.7 * np.eye(3)[labels] + 0.1) * log_softmax(logits, -1)).sum(-1)
    divergence = (softmax(teacher / 3, -1) * (log_softmax(teacher / 3, -1) - log_softmax(logits / 3, -1))).sum(-1)
    expected = weights[labels] * (0.75 * smoothed + 0.25 * 9 * divergence)
    np.testing.assert_allclose(compute_example_losses(logits, labels, teacher, settings, weights), expected, rtol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_shuffle_values_keeps_counts_and_is_independent_of_true_gender(seed):
    men, women = np.random.default_rng(seed).integers(2, 30, 2)
    truth = {f"s{index}": gender for index, gender in enumerate(["male"] * men + ["female"] * women)}
    shuffled = shuffle_values(truth, seed)
    assert collections.Counter(shuffled.values()) == collections.Counter(truth.values())
    still_women = sum(truth[subject] == shuffled[subject] == "female" for subject in truth)
    assert abs(still_women - women * women / (men + women)) <= 1


def test_frozen_stages_have_no_backward_pass_or_optimizer_state():
    flops = {}
    for freeze in (0, 1, "all"):
        steps = build_abstract_steps(resolve_config(SMALL, {"model.freeze": freeze}), ShardingStrategy("data"))
        flops[freeze] = trace_step(steps).lower().cost_analysis()["flops"]
        moments = sum(array.size for array in jax.tree.leaves(steps.abstract_state.optimizer) if array.ndim)
        assert moments == 2 * steps.network.count_parameters()[1]
    assert set(steps.abstract_state.params) == {name for name in steps.network.shapes if name.startswith("head/")}
    assert flops["all"] < flops[1] < flops[0]
    assert flops["all"] < 0.45 * flops[0]


def test_init_from_loads_matching_modules(reference):
    settings = SMALL | {"model.init_from": str(reference), "model.head": "mlp", "model.hidden": 64}
    stored, same = read_tensors(reference), resolve_config(settings, {"model.conditioning": "film"})
    np.testing.assert_equal(create_initial_weights(same, build_architecture(same, 2), ("alert", "drowsy")), stored)
    other = resolve_config(settings, {"model.streams": "mouth", "model.image_size": 8})
    tensors = create_initial_weights(other, build_architecture(other, 2), ("no_yawn", "yawn"))
    np.testing.assert_equal(tensors["encoders/mouth/patch_embed/kernel"], stored["encoders/eyes/patch_embed/kernel"])
    assert not np.array_equal(tensors["head/output/kernel"], stored["head/output/kernel"])
    shapes = build_abstract_steps(other, ShardingStrategy("data")).network.shapes
    assert {name: tensor.shape for name, tensor in tensors.items()} == {name: s.shape for name, s in shapes.items()}


def test_resume_is_exact_with_every_training_feature(runs, reference, tmp_path):
    recipe = {
        "model.init_from": reference,
        "model.freeze": 1,
        "loss.teacher": reference,
        "loss.class_weights": "balanced",
        "data.shuffle_gender": True,
        "optimizer.name": "sgd",
        "optimizer.learning_rate": 1e-12,
        "optimizer.head_learning_rate": 3,  # So high that validation stalls.
        "optimizer.schedule": "plateau",
        "optimizer.plateau_patience": 1,
        "optimizer.average": "swa",
        "optimizer.swa_start_epoch": 2,
        "train.epochs": 30,
        "train.patience": 2,
    }
    uninterrupted = runs.train(tmp_path / "uninterrupted", recipe)
    result = runs.read_result(uninterrupted)
    assert result["steps"] == 6 * (result["best_epoch"] + 2) < 180
    assert runs.read_curve(uninterrupted, "learning_rate")[-1][1] < 2e-13
    runs.interrupt(tmp_path / "interrupted", recipe, step=result["steps"] - 4, signal_number=signal.SIGINT)
    runs.assert_identical(runs.train(tmp_path / "interrupted", recipe), uninterrupted)
    before, after = read_tensors(reference), read_tensors(uninterrupted)
    np.testing.assert_equal(after["encoders/eyes/patch_embed/kernel"], before["encoders/eyes/patch_embed/kernel"])
    assert np.abs(after["head/output/kernel"] - before["head/output/kernel"]).max() > 0.01


def test_accumulation_and_remat_change_only_rounding(runs, tmp_path):
    baseline = {"model.dropout": 0, "model.drop_path": 0, "loss.class_weights": "1,3", "train.epochs": 1}
    low_memory = baseline | {"compute.accumulate": 4, "compute.remat": True}
    runs.assert_close(runs.train(tmp_path / "low_memory", low_memory), runs.train(tmp_path / "baseline", baseline))


def test_device_augmentation_tracks_host_and_resumes_exactly(runs, reference, tmp_path, monkeypatch):
    monkeypatch.setattr("swin_flax.training.job.RunData", functools.partial(RunData, augment_on_device=True))
    uninterrupted = runs.train(tmp_path / "uninterrupted")
    assert runs.read_curve(uninterrupted) != runs.read_curve(reference)
    np.testing.assert_allclose(runs.read_curve(uninterrupted), runs.read_curve(reference), rtol=2e-3)
    runs.interrupt(tmp_path / "interrupted", step=8)
    runs.assert_identical(runs.train(tmp_path / "interrupted"), uninterrupted)


def test_bfloat16_tracks_float32_and_stores_float32(runs, reference, tmp_path):
    runs.train(tmp_path, {"compute.dtype": "bfloat16"})
    assert runs.read_curve(tmp_path) != runs.read_curve(reference)
    np.testing.assert_allclose(runs.read_curve(tmp_path), runs.read_curve(reference), rtol=0.02)
    assert {tensor.dtype for tensor in read_tensors(tmp_path).values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize(("enabled", "capable"), [(True, True), (True, False), (False, True)])
def test_cpu_bfloat16_needs_setting_and_processor_support(monkeypatch, enabled, capable):
    monkeypatch.setattr(runtime, "has_cpu_bfloat16", lambda: capable)
    steps = build_abstract_steps(resolve_config(SMALL, {"compute.cpu_bfloat16": enabled}), ShardingStrategy("data"))
    assert ("bf16" in str(trace_step(steps).jaxpr)) == (enabled and capable)


def test_most_per_subject_shortens_epoch(synthetic_shards):
    shards = Shards(synthetic_shards)
    data = RunData(
        resolve_config(SMALL, {"data.most_per_subject": 2, "data.batch_size": 4}), shards, ShardingStrategy("data")
    )
    assert data.steps_per_epoch == len(data.get_subjects("train"))
    with data.open_training_batches(range(data.steps_per_epoch)) as batches:
        assert np.mean([batch["label"] for batch in batches]) == 0.5


def test_step_cache_does_not_change_results(runs, reference, tmp_path):
    def build_config(settings):
        overrides, _ = split_overrides(runs.make_flags(tmp_path, settings))
        return load_experiment("quickstart").build_config(overrides)

    cache, built = StepFunctionCache(), []

    def build_steps(*arguments):
        built.append(cache(*arguments))
        return built[-1]

    other = {"seed": 5, "optimizer.learning_rate": 0.02, "train.epochs": 1, "data.augmentation": "none"}
    run_training(build_config(other), tmp_path / "other", build_steps)
    run_training(build_config({}), tmp_path / "again", build_steps)
    assert built[0].train_step is built[1].train_step
    runs.assert_identical(tmp_path / "again", reference)
    smoothed = build_config({"loss.label_smoothing": 0.2})
    with mock.patch.object(jax, "clear_caches"):  # It would slow the other tests down.
        assert (
            cache(smoothed, build_architecture(smoothed, 2), built[0].strategy, np.ones(2)).train_step
            is not built[0].train_step
        )
