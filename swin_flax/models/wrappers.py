"""timm's two other forms of a backbone: with a linear head, and with a feature map for each stage."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from swin_flax.core.errors import UserError
from swin_flax.models.backbone import Backbone, Images
from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import Linear
from swin_flax.models.swin import PATCH_SIZE, SwinTransformer
from swin_flax.ops.reference import FeatureMap


class ImageClassifier(nnx.Module):
    """Maps normalized NHWC images to float32 logits."""

    def __init__(self, backbone: Backbone, num_classes: int, init: Initializer) -> None:
        self.backbone, self.mean, self.std = backbone, backbone.mean, backbone.std
        self.head = Linear(backbone.num_features, num_classes, init)
        self.num_features, self.num_classes = backbone.num_features, num_classes

    def forward_features(self, images: Images, key: PRNGKeyArray | None = None) -> Any:
        return self.backbone.forward_features(images, key)

    def __call__(self, images: Images, key: PRNGKeyArray | None = None) -> Float[Array, "batch classes"]:
        return self.head(self.backbone(images, key).astype(jnp.float32))


@dataclasses.dataclass(frozen=True)
class FeatureInfo:
    """The channel count and the stride in pixels of each feature map. The methods have timm's names."""

    channel_counts: tuple[int, ...]
    strides: tuple[int, ...]

    def channels(self) -> list[int]:
        return list(self.channel_counts)

    def reduction(self) -> list[int]:
        return list(self.strides)


class FeatureExtractor(nnx.Module):
    """Maps normalized NHWC images to the NHWC outputs of Swin's stages, without the final LayerNorm.

    Args:
        backbone: It loses the layers that no output depends on.
        out_indices: The stages to return, in order. Negative indices count from the end. By default, all stages.
    """

    def __init__(self, backbone: SwinTransformer, out_indices: Sequence[int] | None = None) -> None:
        stage_count = len(backbone.stages)
        indices = range(stage_count) if out_indices is None else out_indices
        if not (isinstance(indices, Sequence) and indices and set(indices) <= set(range(-stage_count, stage_count))):
            raise UserError(
                f"out_indices={out_indices!r} must be a sequence of stage indices, from 0 to {stage_count - 1}."
            )
        self.out_indices = tuple(index % stage_count for index in indices)
        self.feature_info = FeatureInfo(
            tuple(backbone.embed_dim * 2**index for index in self.out_indices),
            tuple(PATCH_SIZE * 2**index for index in self.out_indices),
        )
        backbone.stages = nnx.List(list(backbone.stages)[: max(self.out_indices) + 1])
        del backbone.norm
        self.backbone, self.mean, self.std = backbone, backbone.mean, backbone.std

    def __call__(self, images: Images, key: PRNGKeyArray | None = None) -> list[FeatureMap]:
        feature_maps = self.backbone.forward_intermediates(images, key)
        return [feature_maps[index] for index in self.out_indices]
