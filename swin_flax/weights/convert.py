"""Converts a backbone's tensors from timm's names and layouts to ours, and back."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from swin_flax.core.errors import UserError
from swin_flax.models.registry import build_backbone
from swin_flax.weights.geometry import Size, infer_geometry
from swin_flax.weights.tensors import get_state_dict, validate_shapes
from swin_flax.weights.timm_names import HEAD_TENSORS, IGNORED_TENSORS, TIMM_MAPPINGS, get_timm_mapping, rename_to_timm

if TYPE_CHECKING:  # The benchmark's model rows run without the hub's client.
    from swin_flax.weights.checkpoint import Checkpoint

Tensors = dict[str, np.ndarray]

# A kernel's axes in PyTorch's order: outputs, inputs, then rows and columns.
_TORCH_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}
_DEFAULT_SIZE = (224, 224)


@dataclasses.dataclass(frozen=True)
class BackboneWeights:
    name: str
    image_size: Size
    tensors: Tensors
    window_size: int | None = None  # None is the architecture's own.
    head: Tensors | None = None  # The `kernel` and `bias` of the checkpoint's classifier, if that is one linear layer.

    @property
    def num_classes(self) -> int:
        return len(self.head["bias"]) if self.head else 0


def convert_to_timm(name: str, state_dict: Mapping[str, np.ndarray]) -> Tensors:
    """Returns the state dictionary of timm's headless model, built at the backbone's image size."""
    get_key = get_timm_mapping(name).get_tensor_name
    return {get_key(path): _convert_layout_to_timm(path, np.asarray(value)) for path, value in state_dict.items()}


def convert_from_timm(
    checkpoint: "Checkpoint", name: str | None = None, likely_size: Size | None = None, *, features_only: bool = False
) -> BackboneWeights:
    """Converts a checkpoint at the image size and window size that it was saved with.

    Args:
        checkpoint: Tensors of timm, Transformers, torchvision or Microsoft's Swin release.
        name: The backbone. By default, the one whose tensor names and shapes match best.
        likely_size: An image size to try after the checkpoint's own and 224x224.
        features_only: Whether Swin's final LayerNorm may be absent. It then gets its initial values.

    Raises:
        UserError: A tensor is missing, unused or of another shape, or the checkpoint needs another normalization.
    """
    renamed = {key: x for key, x in rename_to_timm(checkpoint.tensors).items() if not IGNORED_TENSORS.search(key)}
    stored = {key: x for key, x in renamed.items() if not HEAD_TENSORS.match(key)}
    stored_shapes = {(key, tensor.shape) for key, tensor in stored.items()}

    def count_mismatches(spec: _BackboneSpec) -> tuple[int, bool]:
        return len(stored_shapes ^ spec.timm_shapes.items()), not spec.matches_normalization(checkpoint)

    names = [name] if name else TIMM_MAPPINGS
    best = min((_BackboneSpec(candidate, _DEFAULT_SIZE) for candidate in names), key=count_mismatches)
    sizes = [size for size in (checkpoint.image_size, _DEFAULT_SIZE, likely_size) if size]
    image_size, window_size = infer_geometry(best.backbone, stored, sizes)
    if (image_size, window_size) != (_DEFAULT_SIZE, None):
        best = _BackboneSpec(best.name, image_size, window_size)
    num_features = best.backbone.num_features
    if features_only:
        stored = {
            "norm.weight": np.ones(num_features, np.float32),
            "norm.bias": np.zeros(num_features, np.float32),
        } | stored
    validate_shapes(best.timm_shapes, stored)
    if not best.matches_normalization(checkpoint):
        raise UserError(
            f"The checkpoint expects pixels normalized by mean={checkpoint.mean} and std={checkpoint.std}, and "
            f"{best.name} uses mean={best.mean} and std={best.std}. Choose other weights, or a backbone that matches "
            "them: vit_* and deit_* differ only in this."
        )
    get_key = get_timm_mapping(best.name).get_tensor_name
    tensors = {key: _convert_layout_from_timm(key, stored[get_key(key)], shape) for key, shape in best.shapes.items()}
    head = _convert_head({key: x for key, x in renamed.items() if key not in stored}, num_features)
    return BackboneWeights(best.name, image_size, tensors, window_size, head)


def _convert_head(tensors: Tensors, num_features: int) -> Tensors | None:
    """Returns None unless `tensors` are one linear layer, or one 1x1 convolution, on the pooled features."""
    layer = min(tensors, default="").removesuffix(".bias")
    if tensors.keys() != {f"{layer}.weight", f"{layer}.bias"} or layer.startswith("pooler"):
        return None
    weight, bias = tensors[f"{layer}.weight"], tensors[f"{layer}.bias"]
    if weight.shape not in ((*bias.shape, num_features), (*bias.shape, num_features, 1, 1)) or bias.ndim != 1:
        return None
    return {"kernel": np.ascontiguousarray(weight.reshape(-1, num_features).T), "bias": bias}


class _BackboneSpec:
    """The tensor shapes and the pixel normalization of one backbone at one image size."""

    def __init__(self, name: str, image_size: Size, window_size: int | None = None) -> None:
        backbone = build_backbone(name, image_size, rngs=None, window_size=window_size)
        self.backbone, self.name, self.mean, self.std = backbone, backbone.options.name, backbone.mean, backbone.std
        self.shapes = {path: tensor.shape for path, tensor in get_state_dict(backbone).items()}
        placeholders = {path: np.broadcast_to(np.float32(0), shape) for path, shape in self.shapes.items()}
        self.timm_shapes = {key: tensor.shape for key, tensor in convert_to_timm(self.name, placeholders).items()}

    def matches_normalization(self, checkpoint: "Checkpoint") -> bool:
        return np.allclose([checkpoint.mean or self.mean, checkpoint.std or self.std], [self.mean, self.std])


def _convert_layout_to_timm(path: str, value: np.ndarray) -> np.ndarray:
    if path.endswith("/kernel"):
        return value.transpose(_TORCH_AXES[value.ndim])
    return value.reshape(-1, value.shape[-1]) if path.endswith("/position_bias") else value


def _convert_layout_from_timm(path: str, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if path.endswith("/kernel"):
        return np.ascontiguousarray(value.transpose(np.argsort(_TORCH_AXES[value.ndim])))
    return value.reshape(shape)
