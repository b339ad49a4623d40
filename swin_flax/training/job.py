"""One training job, from a validated config to a bundle and its test metrics."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from input_pipeline.shards import Shards
from swin_flax.config.settings import resolve_config
from swin_flax.config.values import parse_path
from swin_flax.core.errors import UserError
from swin_flax.core.files import remove_partial_files
from swin_flax.core.locks import lock_directory
from swin_flax.evaluation.model_evaluation import write_evaluation
from swin_flax.evaluation.provenance import hash_training_examples
from swin_flax.models.architecture import BUILT_IN_FUSIONS
from swin_flax.models.registry import BACKBONES
from swin_flax.models.stacking import stack_tensors
from swin_flax.models.temporal import TEMPORAL_MODELS
from swin_flax.training import distributed, workdir
from swin_flax.training.checkpoints import CheckpointStore
from swin_flax.training.data import RunData, resolve_data_directory
from swin_flax.training.evaluator import Evaluator
from swin_flax.training.initial_weights import create_initial_weights
from swin_flax.training.loss import compute_class_weights, load_teacher, resolve_loss_name
from swin_flax.training.optimizer import compute_rates
from swin_flax.training.progress import Progress
from swin_flax.training.sharding import ShardingStrategy
from swin_flax.training.signals import SignalHandler
from swin_flax.training.steps import StepFunctions
from swin_flax.training.trainer import Trainer
from swin_flax.weights.bundle import read_tensors
from swin_flax.weights.metadata import ModelInfo, RowInfo, has_bundle

logger = logging.getLogger(__name__)


def train_model(config: ConfigDict, workdir: epath.PathLike, *, handle_signals: bool = False) -> dict[str, Any]:
    """Trains and evaluates a model, or resumes the run in `workdir`. Every host of a job must call it.

    Args:
        config: The run's settings, as from `load_config`. It is not modified.
        workdir: The run's directory, local or on gs://.
        handle_signals: Whether SIGTERM and Ctrl-C save a checkpoint and raise `SystemExit`, as in the command.
            Otherwise an interrupted run resumes from its last checkpoint.

    Returns:
        The content of result.json. A finished run returns its stored result.

    Raises:
        UserError: `config` is invalid, the data cannot serve it, a plugin fails, or `workdir` holds another run.
    """
    return run_training(resolve_config(config), parse_path(workdir), handle_signals=handle_signals)


def run_training(
    config: ConfigDict,
    directory: epath.PathLike,
    build_steps: Callable[..., StepFunctions] = StepFunctions,
    *,
    handle_signals: bool = True,
) -> dict[str, Any]:
    """`train_model` for a validated config. `build_steps` creates the step functions; a sweep passes a cache."""
    directory = epath.Path(directory)
    strategy = ShardingStrategy(config.compute.layout)
    strategy.validate_batch_size(config.data.batch_size, config.compute.accumulate)
    workdir.validate_workdir(directory)
    with contextlib.ExitStack() as stack:
        data = RunData(config, Shards(resolve_data_directory(config, directory)), strategy)
        info = _build_model_info(config, data)
        teacher, teacher_tensors = load_teacher(config.loss.teacher, info)
        class_weights = compute_class_weights(config.loss.class_weights, data.class_counts)
        loss_name = resolve_loss_name(config.loss.name, len(info.class_names), data.shards.ordinal)
        step_config = resolve_config(config, {"loss.name": loss_name})
        steps = build_steps(step_config, info.architecture, strategy, class_weights, teacher)
        if distributed.is_primary_host():
            stack.enter_context(lock_directory(directory))
            remove_partial_files(directory / "model")
        distributed.synchronize_hosts()

        checkpoints = stack.enter_context(CheckpointStore(directory / "checkpoints"))
        stored, result = workdir.read_config(directory), workdir.read_result(directory)
        # A job that failed before its first checkpoint has nothing to protect.
        if stored and (result or checkpoints.list_steps() or (directory / "model").exists()):
            length_changed = workdir.validate_continuation(directory, stored, config, data.shards.fingerprint)
            _validate_plugin_tensors(directory, steps)
            if result and not length_changed:
                logger.info("The run in %s has finished. Raise train.epochs to continue it.", directory)
                return result
            if result and not checkpoints.list_steps():
                raise UserError(f"The run in {directory} has no checkpoints to continue from. Use a new --workdir.")
        _log_job(steps, data)
        if restored := checkpoints.restore(steps.abstract_checkpoint):
            state, progress = steps.stack_state(restored[0]), restored[1]
            del restored  # Frees the unstacked copy.
            _log_resume(progress, stored[0] if stored else config, config, data.steps_per_epoch)
        else:
            tensors = steps.shard_tensors(
                create_initial_weights(config, info.architecture, info.class_names, data.get_buffers())
            )
            state, progress = steps.initialize_state(tensors), Progress()
        if distributed.is_primary_host():
            (directory / workdir.RESULT_FILE).unlink(missing_ok=True)
            workdir.write_config(directory, config, data.shards.fingerprint)

        teacher_tensors = steps.shard_tensors(teacher_tensors, for_teacher=True)
        evaluator = Evaluator(steps, data, SignalHandler(strategy, config.train.checkpoint_minutes))
        with evaluator.signals.handle_signals() if handle_signals else contextlib.nullcontext():
            Trainer(directory, evaluator, checkpoints, info, teacher_tensors, state, progress).train()
        return _evaluate_bundle(directory, evaluator, progress)


def _validate_plugin_tensors(directory: epath.Path, steps: StepFunctions) -> None:
    """A plugin's code is not part of the config, so only its tensors show that it changed."""
    architecture = steps.network.architecture
    registry = TEMPORAL_MODELS if architecture.sequence else BACKBONES
    is_built_in = registry.resolve(architecture.backbone).is_built_in and architecture.fusion in BUILT_IN_FUSIONS
    if is_built_in or not has_bundle(directory):
        return
    tensors = stack_tensors(read_tensors(directory), steps.network.shapes)
    if jax.tree.map(np.shape, tensors) != jax.tree.map(np.shape, steps.network.shapes):
        raise UserError(
            f"{directory} holds another run: the layers of model.backbone={architecture.backbone} or "
            f"model.fusion={architecture.fusion} have changed. Undo that, or use a new --workdir."
        )


def _build_model_info(config: ConfigDict, data: RunData) -> ModelInfo:
    shards, rows = data.shards, None
    if stored := shards.summary.get("sequences"):
        rows = RowInfo(config.data.stride, stored["frame_step"], stored["row_seconds"], stored["encoder_fingerprint"])
    return ModelInfo(
        architecture=data.architecture,
        class_names=shards.class_names,
        positive_class=shards.positive_class,
        detector=shards.detector,
        crop_settings=shards.crop_settings,
        dataset=shards.dataset,
        data_fingerprint=shards.fingerprint,
        train_subjects=data.get_subjects("train"),
        validation_subjects=data.get_subjects("validation"),
        example_hashes=hash_training_examples(shards),
        class_values=shards.class_values,
        rows=rows,
    )


def _log_job(steps: StepFunctions, data: RunData) -> None:
    device, (total, trainable) = jax.devices()[0], steps.network.count_parameters()
    architecture = steps.network.architecture
    conditioning = f", conditioned on {architecture.condition.attribute}" * (architecture.conditioning != "none")
    logger.info(
        f"Platform {device.platform}: {jax.device_count()} x {device.device_kind} on {jax.process_count()} host(s), "
        f"{steps.strategy.layout} layout, {steps.ops.name} kernels, "
        f"{steps.dtype}{' with bfloat16 products' * steps.uses_bfloat16_matmul}.\n"
        f"Model: {architecture.backbone} on {', '.join(architecture.streams)}{conditioning}, "
        f"{total:,} parameters ({trainable:,} trainable), {steps.config.loss.name} loss.\n"
        f"Data: {data.shards.dataset}, {data.count_examples('train'):,} training, "
        f"{data.count_examples('validation'):,} validation and {data.count_examples('test'):,} test examples; "
        f"{data.steps_per_epoch:,} steps per epoch."
    )


def _log_resume(progress: Progress, old: ConfigDict, new: ConfigDict, steps_per_epoch: int) -> None:
    logger.info("Resuming from step %d.", progress.step)
    if old.train.epochs != new.train.epochs:
        before, after = (compute_rates(progress.step, c, steps_per_epoch, progress.plateau_scale) for c in (old, new))
        effect = "is recomputed over the new length" if new.optimizer.schedule == "cosine" else "continues unchanged"
        logger.info(
            f"train.epochs went from {old.train.epochs} to {new.train.epochs}. The {new.optimizer.schedule} schedule "
            f"{effect}: the next learning rate is {after.backbone:.3g}, where it was {before.backbone:.3g}."
        )


def _evaluate_bundle(directory: epath.Path, evaluator: Evaluator, progress: Progress) -> dict[str, Any]:
    """Evaluates the stored bundle, so the test metrics are those of the model that users load."""
    steps, data = evaluator.steps, evaluator.data
    distributed.synchronize_hosts()
    tensors = steps.shard_tensors(read_tensors(directory))
    parameters, trainable = steps.network.count_parameters()
    result: dict[str, Any] = {
        "format_version": workdir.FORMAT_VERSION,
        "steps": progress.step,
        "best_epoch": progress.best_epoch,
        "parameters": parameters,
        "trainable_parameters": trainable,
        "size_mb": sum(tensor.nbytes for tensor in tensors.values()) / 2**20,
        "latency_ms": evaluator.measure_latency_ms(tensors),
        "validation": progress.best_validation,
        "test": None,
        "summary": f"The data has no test split. Best validation accuracy: {progress.best_validation['accuracy']:.2%}.",
    }
    if data.count_examples("test"):
        result["test"], probabilities = evaluator.evaluate_split(tensors, "test")
        if distributed.is_primary_host():
            with lock_directory(directory / "eval", wait=True):
                result["summary"] = write_evaluation(
                    directory, data.shards, "test", probabilities, directory / "eval", report=steps.config.train.report
                )
    if distributed.is_primary_host():
        workdir.write_result(directory, result)
    distributed.synchronize_hosts()
    return result
