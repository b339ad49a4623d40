"""The compiled programs of a run: the training step, the evaluation step and the BatchNorm refresh."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from clu import metrics
from jaxtyping import Array, PRNGKeyArray
from ml_collections import ConfigDict

from input_pipeline.device_augmentation import apply_device_augmentation
from input_pipeline.preprocess import combine_views
from swin_flax import runtime
from swin_flax.models.architecture import Architecture
from swin_flax.models.registry import is_transformer
from swin_flax.models.stacking import STREAM_SEPARATOR, stack_tensors, unstack_tensors
from swin_flax.ops.cpu import CpuOps
from swin_flax.ops.selection import get_compiler_options, select_ops
from swin_flax.training.loss import compute_example_losses, resize_for_teacher
from swin_flax.training.optimizer import Rates, build_optimizer
from swin_flax.training.sharding import ShardingStrategy
from swin_flax.training.state import Network, Tensors, TrainState, map_state_dicts
from swin_flax.weights.tensors import get_state_dict

Batch = dict[str, Any]
Metrics = dict[str, Array]
# The programs can read only these settings, so runs that agree in them can share programs.
_COMPILED_SETTINGS = {
    "model": ("freeze",),
    "optimizer": ("name", "weight_decay", "momentum", "clip_norm", "average"),
    "loss": ("name", "label_smoothing", "focal_gamma", "teacher_share", "temperature"),
    "compute": ("dtype", "cpu_bfloat16", "kernels", "deterministic", "accumulate", "remat"),
}


class StepFunctions:
    """The jitted functions of a run. On accelerators their tensors are stacked (`models.stacking`).

    Args:
        config: The run's settings.
        architecture: The model to train.
        strategy: The mesh, and the sharding of state and batches.
        class_weights: The weight of each class in the loss.
        teacher: The model to distill from, if any.
        device: The device for which the programs are built. Defaults to a device of the mesh.
    """

    def __init__(
        self,
        config: ConfigDict,
        architecture: Architecture,
        strategy: ShardingStrategy,
        class_weights: np.ndarray,
        teacher: Architecture | None = None,
        device: Any = None,
    ) -> None:
        self.config, self.strategy, self._class_weights = config, strategy, class_weights
        self._settings = settings = ConfigDict(_select_compiled_settings(config))
        compute, device = settings.compute, device or strategy.mesh.local_devices[0]
        default_dtype = "float32" if device.platform == "cpu" else "bfloat16"
        self.dtype = default_dtype if compute.dtype == "auto" else compute.dtype
        has_transformer = any(model and is_transformer(model.backbone) for model in (architecture, teacher))
        self.ops = self._training_ops = select_ops(
            compute.kernels, self.dtype, is_transformer=has_transformer, device=device, mesh=strategy.mesh
        )
        stacked = self.ops.prefers_stacking
        self.network = Network(architecture, self.dtype, settings.model.freeze, compute.remat, stacked=stacked)
        self.teacher = Network(teacher, self.dtype, stacked=stacked) if teacher else None
        self.uses_bfloat16_matmul = False
        if isinstance(self.ops, CpuOps) and compute.cpu_bfloat16 and self.dtype == "float32":
            self.uses_bfloat16_matmul = runtime.has_cpu_bfloat16()
            self._training_ops = CpuOps(bfloat16_matmul=self.uses_bfloat16_matmul)
        self._optimizer = build_optimizer(settings.optimizer)
        initialize = functools.partial(
            self.network.create_initial_state, optimizer=self._optimizer, averaging=settings.optimizer.average != "none"
        )
        self.abstract_state = strategy.make_abstract(jax.eval_shape(initialize, self.network.shapes))
        shardings = strategy.get_shardings(self.abstract_state)
        options = get_compiler_options(device.platform, deterministic=compute.deterministic)
        jit = functools.partial(jax.jit, compiler_options=options)
        self.initialize_state = jit(initialize, out_shardings=shardings, donate_argnums=0)
        self.train_step = jit(self._train_step, out_shardings=(shardings, strategy.replicated), donate_argnums=0)
        self.eval_step = jit(self._eval_step, out_shardings=strategy.replicated)
        self.refresh_statistics = jit(self._refresh_statistics, out_shardings=shardings.statistics)
        # Checkpoints hold one encoder for each stream. `unstack_state` and `stack_state` convert the state.
        self.abstract_checkpoint, self.unstack_state = self._build_conversion(unstack_tensors, self.abstract_state)
        stack = functools.partial(stack_tensors, stacked_names=self.network.shapes)
        self.stack_state = self._build_conversion(stack, self.abstract_checkpoint)[1]

    def shard_tensors(self, tensors: Tensors, *, for_teacher: bool = False) -> Tensors:
        """Stacks and shards a state dict that every host holds in full, such as a bundle's."""
        network = self.teacher if for_teacher and self.teacher else self.network
        return self.strategy.shard_state(stack_tensors(tensors, network.shapes))

    def fetch_tensors(self, tensors: Tensors) -> dict[str, np.ndarray]:
        """The inverse of `shard_tensors`. Every host must call it."""
        return unstack_tensors(self.strategy.fetch_to_host(tensors))

    def _build_conversion(
        self, convert: Callable[[Tensors], Tensors], abstract_input: TrainState
    ) -> tuple[TrainState, Callable[[TrainState], TrainState]]:
        if not any(STREAM_SEPARATOR in name for name in self.network.shapes):
            return abstract_input, lambda state: state
        convert_state = functools.partial(map_state_dicts, convert)
        abstract_output = self.strategy.make_abstract(jax.eval_shape(convert_state, abstract_input))
        return abstract_output, jax.jit(convert_state, out_shardings=self.strategy.get_shardings(abstract_output))

    def _train_step(
        self,
        state: TrainState,
        batch: Batch,
        seed_and_step: tuple[Any, Any],
        rates: Rates,
        request: Array,
        teacher: Tensors,
    ) -> tuple[TrainState, Metrics]:
        key = jax.random.fold_in(jax.random.key(seed_and_step[0]), seed_and_step[1])
        batch = apply_device_augmentation(batch)
        grads, statistics, step_metrics = self._accumulate_gradients(state, batch, key, teacher)
        grads = jax.lax.with_sharding_constraint(grads, self.strategy.get_shardings(grads))
        directions, optimizer = self._optimizer.update(grads, state.optimizer, state.params)
        params = {
            name: value - (rates.backbone if name.startswith("encoders/") else rates.head) * directions[name]
            for name, value in state.params.items()
        }
        average = state.average and optax.incremental_update(params, state.average, rates.average)
        step_metrics |= {"gradient_norm": optax.tree.norm(grads), "request": request.max()}
        return TrainState(params, statistics, state.frozen, optimizer, average), step_metrics

    def _accumulate_gradients(
        self, state: TrainState, batch: Batch, key: PRNGKeyArray, teacher: Tensors
    ) -> tuple[Tensors, Tensors, Metrics]:
        params, frozen, teacher = self.strategy.all_gather((state.params, state.frozen, teacher))
        compute_grads = jax.grad(functools.partial(self._compute_loss, frozen=frozen, teacher=teacher), has_aux=True)
        count = self._settings.compute.accumulate
        if count == 1:
            grads, (statistics, step_metrics) = compute_grads(params, state.statistics, batch, key)
            return grads, statistics, step_metrics

        def add_microbatch(carry: tuple[Tensors, Tensors], index: Array) -> tuple[tuple[Tensors, Tensors], Metrics]:
            # Every `count`-th row, so that no row moves between devices.
            microbatch = jax.tree.map(lambda rows: rows.reshape(-1, count, *rows.shape[1:])[:, index], batch)
            microbatch_key = jax.random.fold_in(key, index)
            grads, (statistics, step_metrics) = compute_grads(params, carry[1], microbatch, microbatch_key)
            return (optax.tree.add_scale(carry[0], 1 / count, grads), statistics), step_metrics

        initial = optax.tree.zeros_like(params), state.statistics
        (grads, statistics), step_metrics = jax.lax.scan(add_microbatch, initial, jnp.arange(count))
        return grads, statistics, jax.tree.map(jnp.mean, step_metrics)

    def _compute_loss(
        self,
        params: Tensors,
        statistics: Tensors,
        batch: Batch,
        key: PRNGKeyArray,
        *,
        frozen: Tensors,
        teacher: Tensors,
    ) -> tuple[Array, tuple[Tensors, Metrics]]:
        model = self.network.bind(params | statistics | frozen, training=True, ops=self._training_ops)
        logits, labels, teacher_logits = model(batch["images"], batch["condition"], key), batch["label"], None
        if self.teacher:
            images = resize_for_teacher(batch["images"], self.teacher.architecture)
            teacher_logits = self.teacher.bind(teacher, training=False, ops=self._training_ops)(
                images, batch["condition"]
            )
        loss = compute_example_losses(logits, labels, teacher_logits, self._settings.loss, self._class_weights).mean()
        step_metrics = {"loss": loss, "accuracy": (logits.argmax(-1) == labels).mean()}
        return loss, (self.network.select_statistics(get_state_dict(model)), step_metrics)

    def _eval_step(self, tensors: Tensors, batch: Batch, request: Array) -> tuple[Array, dict[str, Any], Array]:
        """Returns class probabilities, the batch's partial metrics, and the strongest request of any host."""
        model = self.network.bind(self.strategy.all_gather(tensors), training=False, ops=self.ops)
        rows, views = next(iter(batch["images"].values())).shape[:2]
        images = {stream: pixels.reshape(rows * views, *pixels.shape[2:]) for stream, pixels in batch["images"].items()}
        logits = model(images, jnp.repeat(batch["condition"], views)).reshape(rows, views, -1)
        log_probabilities = combine_views(jax.nn.log_softmax(logits))
        labels, mask = batch["label"], batch["mask"]
        losses = optax.softmax_cross_entropy_with_integer_labels(log_probabilities, labels)
        sums = {
            "loss": metrics.Average.from_model_output(losses, mask=mask),
            "accuracy": metrics.Accuracy.from_model_output(logits=log_probabilities, labels=labels, mask=mask),
        }
        return jnp.exp(log_probabilities), sums, request.max()

    def _refresh_statistics(self, tensors: Tensors, batch: Batch, batch_count: Array) -> Tensors:
        """Adds one batch to the mean of BatchNorm's statistics over the previous `batch_count` batches."""
        model = self.network.bind(self.strategy.all_gather(tensors), training=True, ops=self.ops)
        model.set_attributes(momentum=0.0, deterministic=True, raise_if_not_found=False)
        model(batch["images"], batch["condition"])
        latest, mean = self.network.select_statistics(get_state_dict(model)), self.network.select_statistics(tensors)
        updated = optax.incremental_update(latest, mean, 1 / (batch_count + 1))
        return {name: updated[name].astype(mean[name].dtype) for name in mean}  # A plugin may count in integers.


class StepFunctionCache:
    """Builds `StepFunctions`, and reuses the last programs for a run that would compile the same ones."""

    def __init__(self) -> None:
        self._last: tuple[object, StepFunctions] | None = None

    def __call__(
        self,
        config: ConfigDict,
        architecture: Architecture,
        strategy: ShardingStrategy,
        class_weights: np.ndarray,
        teacher: Architecture | None = None,
    ) -> StepFunctions:
        key = _select_compiled_settings(config), architecture, strategy.layout, class_weights.tolist(), teacher
        if self._last and self._last[0] != key:
            self._last = None
            jax.clear_caches()  # Compiled programs would otherwise accumulate over hundreds of runs.
        self._last = self._last or (key, StepFunctions(config, architecture, strategy, class_weights, teacher))
        steps = copy.copy(self._last[1])
        steps.config = config
        return steps


def _select_compiled_settings(config: ConfigDict) -> dict[str, dict[str, Any]]:
    return {section: {name: config[section][name] for name in names} for section, names in _COMPILED_SETTINGS.items()}
