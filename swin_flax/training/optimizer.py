"""The optimizer, and the per-step rates of learning and weight averaging.

Rates are computed on the host and passed into the step. So reduce-on-plateau needs no device state, and runs that
differ only in their schedule share one compiled program.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

if TYPE_CHECKING:  # The benchmark imports this file on machines that have only JAX, Flax and Optax.
    from ml_collections import ConfigDict


class Rates(NamedTuple):
    backbone: Any
    head: Any
    average: Any  # How far the averaged weights move towards the current ones.


def build_optimizer(settings: "ConfigDict") -> optax.GradientTransformation:
    """Gives the direction of descent; the step scales it by the learning rate."""
    clipping = [clip_by_global_norm(settings.clip_norm)] if settings.clip_norm else []
    decay = optax.add_decayed_weights(settings.weight_decay, mask=_get_decay_mask)
    if settings.name == "adamw":
        return optax.chain(*clipping, optax.scale_by_adam(settings.momentum), decay)
    # Adam and SGD take decay as an L2 penalty, as in PyTorch.
    momentum = optax.scale_by_adam if settings.name == "adam" else optax.trace
    return optax.chain(*clipping, decay, momentum(settings.momentum))


def clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Multiplies by one factor. Optax's own clipping divides, for which XLA writes a copy of every gradient."""
    return optax.stateless(
        lambda gradients, _: optax.tree.scale(max_norm / jnp.maximum(optax.tree.norm(gradients), max_norm), gradients)
    )


def _get_decay_mask(params: Mapping[str, Any]) -> dict[str, bool]:
    """Norms, biases, position tables and embeddings are not decayed."""
    return {name: name.endswith("/kernel") for name in params}


def compute_rates(step: int, config: "ConfigDict", steps_per_epoch: int, plateau_scale: float) -> Rates:
    """The rates of the update that takes the run from `step` to `step + 1`."""
    settings = config.optimizer
    total_steps = config.train.epochs * steps_per_epoch
    warmup_steps = min(round(settings.warmup_epochs * steps_per_epoch), total_steps // 2)
    scale = plateau_scale
    if step < warmup_steps:
        scale *= (step + 1) / warmup_steps
    elif settings.schedule == "cosine":
        scale *= (1 + math.cos(math.pi * min(1, (step - warmup_steps) / (total_steps - warmup_steps)))) / 2
    head = settings.learning_rate if settings.head_learning_rate == "same" else settings.head_learning_rate
    average = _compute_average_rate(step, settings, steps_per_epoch)
    return Rates(np.float32(scale * settings.learning_rate), np.float32(scale * head), np.float32(average))


def _compute_average_rate(step: int, settings: "ConfigDict", steps_per_epoch: int) -> float:
    if settings.average == "ema":
        # The decay ramps up, or a short run's average would be mostly its initial weights.
        return 1 - min(settings.ema_decay, step / (step + 10))
    epoch, within_epoch = divmod(step + 1, steps_per_epoch)
    # SWA: the mean of the weights at the end of each epoch, from the starting one on.
    return 0 if within_epoch else 1 / max(1, epoch - settings.swa_start_epoch + 1)
