"""The training loss: the registered loss with class weights, and distillation from a teacher."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, UInt8
from ml_collections import ConfigDict

from swin_flax.core.errors import UserError
from swin_flax.core.registry import select_arguments
from swin_flax.models.architecture import Architecture
from swin_flax.models.losses import LOSSES
from swin_flax.weights.bundle import read_tensors
from swin_flax.weights.metadata import ModelInfo, read_info

_LUMA = (0.299, 0.587, 0.114)


def compute_class_weights(setting: str | tuple[float, ...], counts: list[int]) -> Float[np.ndarray, "classes"]:
    """Scaled to average 1 over the training set, so the loss keeps its scale and is a mean over microbatches."""
    example_counts = np.array(counts, np.float64)
    if isinstance(setting, str):
        weights = 1 / np.maximum(example_counts, 1) if setting == "balanced" else np.ones(len(counts))
    elif len(setting) == len(counts):
        weights = np.array(setting)
    else:
        raise UserError(f"loss.class_weights has {len(setting)} values, but the data has {len(counts)} classes.")
    return (weights * example_counts.sum() / (weights @ example_counts)).astype(np.float32)


def compute_example_losses(
    logits: Float[Array, "batch classes"],
    labels: Int[Array, "batch"],
    teacher_logits: Float[Array, "batch classes"] | None,
    settings: ConfigDict,
    weights: Float[np.ndarray, "classes"],
) -> Float[Array, "batch"]:
    one_hot = jax.nn.one_hot(labels, logits.shape[-1])
    losses = _apply_registered_loss(logits, labels, settings)
    if teacher_logits is not None:
        student, teacher = (jax.nn.log_softmax(values / settings.temperature) for values in (logits, teacher_logits))
        # The square keeps the gradient's scale independent of the temperature (Hinton et al., 2015).
        divergence = settings.temperature**2 * optax.losses.kl_divergence_with_log_targets(student, teacher)
        losses = (1 - settings.teacher_share) * losses + settings.teacher_share * divergence
    return losses * (one_hot * weights).sum(-1)


def _apply_registered_loss(
    logits: Float[Array, "batch classes"], labels: Int[Array, "batch"], settings: ConfigDict
) -> Float[Array, "batch"]:
    loss = LOSSES.resolve(settings.name)
    options = select_arguments(
        loss.component, label_smoothing=settings.label_smoothing, focal_gamma=settings.focal_gamma
    )
    with loss.translate_errors():
        if settings.label_smoothing and "label_smoothing" not in options:
            raise UserError(f"it has no label_smoothing parameter for loss.label_smoothing={settings.label_smoothing}")
        losses = loss.component(logits, labels, **options)
        if getattr(losses, "shape", None) != labels.shape or not jnp.issubdtype(losses.dtype, jnp.floating):
            actual = f"{losses.dtype} of shape {losses.shape}" if hasattr(losses, "shape") else type(losses).__name__
            raise UserError(f"it returned {actual} for logits of shape {logits.shape}")
    return losses


def resolve_loss_name(name: str, class_count: int, is_ordinal: bool) -> str:
    """Returns the loss that `loss.name` selects for the data's classes."""
    if name == "ordinal" and class_count > 2 and not is_ordinal:
        raise UserError("loss.name=ordinal needs ordered classes. Prepare the data again with --ordinal.")
    default = "ordinal" if is_ordinal else "cross_entropy"
    return default if name == "auto" else name


def load_teacher(bundle: str, student: ModelInfo) -> tuple[Architecture | None, dict[str, np.ndarray]]:
    if not bundle:
        return None, {}
    teacher = read_info(bundle)
    if teacher.class_names != student.class_names:
        raise UserError(f"loss.teacher has the classes {teacher.class_names}, and the data has {student.class_names}.")
    if missing := teacher.architecture.streams.keys() - student.architecture.streams.keys():
        raise UserError(f"loss.teacher needs the stream {', '.join(sorted(missing))}. Add it to model.streams.")
    return teacher.architecture, read_tensors(bundle)


def resize_for_teacher(
    images: dict[str, UInt8[Array, "batch h w channels"]], teacher: Architecture
) -> dict[str, Float[Array, "batch H W channels"]]:
    """The student's augmented crops, at the teacher's sizes."""
    inputs = {}
    for stream, size in teacher.streams.items():
        pixels = images[stream].astype(jnp.float32)
        if teacher.grey and pixels.shape[-1] == 3:
            pixels = (pixels * jnp.asarray(_LUMA)).sum(-1, keepdims=True)
        inputs[stream] = jax.image.resize(pixels, (len(pixels), *size, pixels.shape[-1]), "linear")
    return inputs
