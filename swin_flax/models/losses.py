"""The classification losses. Each maps logits and integer labels to one loss for each example."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from swin_flax.core.registry import Decorated, Registry

Logits = Float[Array, "batch classes"]
Labels = Int[Array, " batch"]
Losses = Float[Array, " batch"]

LOSSES: Registry[Callable[..., Losses]] = Registry(
    "loss", "a function of logits (batch, classes) and integer labels (batch,) that returns float losses (batch,)"
)


def register_loss(name: str) -> Callable[[Decorated], Decorated]:
    """Returns a decorator that makes a loss available as `loss.name=name`.

    It decorates a function of logits (batch, classes) and integer labels (batch,) that returns one loss for each
    example. A parameter named `label_smoothing` or `focal_gamma` receives that setting. Training applies the class
    weights and distillation to the result.
    """
    return LOSSES.register(name)


@register_loss("auto")  # Training replaces this name by `ordinal` if the classes are ordered.
@register_loss("cross_entropy")
def compute_cross_entropy(logits: Logits, labels: Labels, label_smoothing: float = 0.0) -> Losses:
    return optax.softmax_cross_entropy(logits, _build_targets(logits, labels, label_smoothing))


@register_loss("focal")
def compute_focal_loss(
    logits: Logits, labels: Labels, label_smoothing: float = 0.0, focal_gamma: float = 2.0
) -> Losses:
    """Cross-entropy with each class's term scaled by (1 - p) ** focal_gamma (Lin et al., 2017)."""
    log_probabilities = jax.nn.log_softmax(logits)
    # The floor keeps the gradient finite at p = 1 for focal_gamma < 1.
    weights = jnp.maximum(-jnp.expm1(log_probabilities), 1e-12) ** focal_gamma
    return -(_build_targets(logits, labels, label_smoothing) * weights * log_probabilities).sum(-1)


@register_loss("ordinal")
def compute_ordinal_loss(logits: Logits, labels: Labels, label_smoothing: float = 0.0) -> Losses:
    """The mean, over the thresholds between adjacent classes, of the binary cross-entropy of `label > threshold`.

    A distant error crosses more thresholds than a near one. The rule is strictly proper, so the softmax still estimates
    the class probabilities. With two classes it equals cross-entropy.
    """
    log_probabilities = jax.nn.log_softmax(logits)
    log_below = jax.lax.cumlogsumexp(log_probabilities, axis=1)[:, :-1]
    log_above = jax.lax.cumlogsumexp(log_probabilities, axis=1, reverse=True)[:, 1:]
    targets_below = _build_targets(logits, labels, label_smoothing).cumsum(-1)[:, :-1]
    return -(targets_below * log_below + (1 - targets_below) * log_above).mean(-1)


def _build_targets(logits: Logits, labels: Labels, label_smoothing: float) -> Float[Array, "batch classes"]:
    return optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), label_smoothing)
