"""Grad-CAM and plain CAM, for each stream of a JAX model."""

import dataclasses
from typing import Literal

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from input_pipeline.preprocess import combine_views, get_crop_views
from swin_flax.core.errors import UserError
from swin_flax.inference.examples import Example, build_model_input
from swin_flax.inference.jax_model import JaxModel
from swin_flax.inference.model import Model, predict_classes
from swin_flax.models.adapters import PluginBackbone
from swin_flax.models.backbone import Backbone
from swin_flax.models.classifier import Classifier
from swin_flax.models.layers import LayerNorm, set_ops
from swin_flax.ops.selection import select_ops

Method = Literal["gradcam", "cam"]


@dataclasses.dataclass(frozen=True)
class HeatMap:
    pixels: UInt8[np.ndarray, "height width channels"]  # As the model was given them.
    evidence: Float[np.ndarray, "rows columns"]  # Positive for the class, negative against it.
    zoom: tuple[float, float] = (1.0, 1.0)  # The model's. The evidence covers only the part that it read.

    def over_crop(self, width: int, height: int) -> Float[np.ndarray, "height width"]:
        """The evidence at each pixel of the whole crop, drawn at that size."""
        top, left = (int(side * (1 - 1 / factor) / 2) for side, factor in zip((height, width), self.zoom, strict=True))
        return np.pad(cv2.resize(self.evidence, (width - 2 * left, height - 2 * top)), ((top, top), (left, left)))


@dataclasses.dataclass(frozen=True)
class Explanation:
    probabilities: Float[np.ndarray, " classes"]
    target: int
    maps: dict[str, HeatMap]  # By crop type.


def supports_heat_maps(model: Model) -> bool:
    """Whether `model` has gradients, and a feature map on which to draw them."""
    return isinstance(model, JaxModel) and model.classifier.get_encoder(model.classifier.streams[0]).has_feature_map


class Explainer:
    """Explains a class's logit minus the mean of the others, since what raises all logits alike decides nothing.

    Where the model is linear after pooling, Grad-CAM's weights are the head's own, so it is plain CAM and each map
    splits that margin exactly, but for a constant. The method `cam` requires this.
    """

    def __init__(self, model: Model, method: Method = "gradcam") -> None:
        if not isinstance(model, JaxModel):
            raise UserError("An exported model has no gradients. Give the workdir or bundle that it came from.")
        self._architecture = model.info.architecture
        if not supports_heat_maps(model):
            raise UserError(
                f"The backbone {self._architecture.backbone!r} returns pooled features, which have no heat map. "
                "Make it return the feature map (batch, rows, columns, num_features); the model pools it by its mean."
            )
        if method == "cam":
            _validate_linear_head(model)
        classifier = nnx.clone(model.classifier)
        set_ops(classifier, select_ops("auto", jnp.float32))  # Never Triton, which `auto` selects only for bfloat16.
        classifier.head.norm = _FixedScaleNorm(classifier.head.norm)  # type: ignore[assignment]
        graph, self._state = nnx.split(classifier)
        self._compute_maps = jax.jit(
            lambda state, images, condition: _compute_class_maps(nnx.merge(graph, state), images, condition)
        )

    def explain(self, example: Example, target: int | None = None) -> Explanation:
        """Explains the class `target`, or by default the predicted class."""
        images, condition = build_model_input(self._architecture, [example])
        by_view, maps = jax.device_get(self._compute_maps(self._state, images, condition))
        probabilities = combine_views(by_view[None])[0]
        target = int(predict_classes(probabilities)) if target is None else target
        by_crop_type = {
            crop_type: HeatMap(images[stream][row], maps[stream][target, row], self._architecture.get_zoom(stream))
            for row, view in enumerate(get_crop_views(self._architecture.streams, example.crops))
            for stream, crop_type in view.items()
        }
        return Explanation(probabilities, target, by_crop_type)


def _compute_class_maps(
    model: Classifier, images: dict[str, Array], condition: Array
) -> tuple[Float[Array, "batch classes"], dict[str, Float[Array, "classes batch rows columns"]]]:
    activations = {
        name: model.get_encoder(name).forward_features(model.normalize_images(name, images[name]))
        for name in model.streams
    }

    def compute_margins(activations: dict[str, Array]) -> tuple[Array, Array]:
        logits = model.classify(
            {name: model.get_encoder(name).pool_features(features) for name, features in activations.items()}, condition
        )
        others = (logits.sum(axis=1, keepdims=True) - logits) / (logits.shape[1] - 1)
        return (logits - others).sum(axis=0), logits

    gradients, logits = jax.jacrev(compute_margins, has_aux=True)(activations)
    maps = {}
    for name in model.streams:
        grid = model.get_encoder(name).reshape_to_grid
        # Summed rather than averaged over the grid, so that streams with different grids share one scale.
        weights = jax.vmap(grid)(gradients[name]).sum(axis=(2, 3))
        maps[name] = jnp.einsum("kbc,bhwc->kbhw", weights, grid(activations[name]), precision="highest")
    return jax.nn.softmax(logits), maps


class _FixedScaleNorm(nnx.Module):
    """The head's LayerNorm with its divisor held constant.

    Its true gradient is zero along the feature vector itself, which holds a confident model's evidence.
    """

    def __init__(self, norm: LayerNorm) -> None:
        self.norm = norm

    def __call__(self, x: Float[Array, "batch features"]) -> Float[Array, "batch features"]:
        std = jax.lax.stop_gradient(jnp.sqrt(x.var(axis=-1, keepdims=True) + self.norm.epsilon))
        return (x - x.mean(axis=-1, keepdims=True)) / std * self.norm.scale[...] + self.norm.bias[...]


def _validate_linear_head(model: JaxModel) -> None:
    architecture = model.info.architecture
    encoder = model.classifier.get_encoder(model.classifier.streams[0])
    obstacles = {
        "its head has hidden layers": architecture.head != "linear",
        f"it fuses streams by {architecture.fusion}": architecture.fusion not in ("sum", "concat"),
        f"{architecture.backbone} does not pool by a plain mean": type(encoder).pool_features
        not in (Backbone.pool_features, PluginBackbone.pool_features),
    }
    if causes := [obstacle for obstacle, present in obstacles.items() if present]:
        raise UserError(f"Plain CAM needs a model that is linear after pooling, and {causes[0]}. Use --method gradcam.")
