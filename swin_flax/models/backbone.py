"""The interface that the classifier, freezing and Grad-CAM need from any backbone."""

import dataclasses
from typing import Any

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from swin_flax.core.errors import UserError
from swin_flax.models.layers import OpsModule, derive_key

Images = Float[Array, "batch height width 3"]
# The mean and standard deviation of weights trained on pixels from -1 to 1.
INCEPTION_STATISTICS = (0.5, 0.5, 0.5)
_POOLING_KEY_INDEX = 2**16


@dataclasses.dataclass(frozen=True)
class BackboneOptions:
    name: str
    image_size: tuple[int, int]
    dtype: DTypeLike  # Of the activations. Parameters are always float32.
    drop_path_rate: float  # Of the last block, in transformers.
    remat: bool
    window_size: int | None = None  # Replaces the architecture's, in Swin.


class Backbone(OpsModule):
    """Maps normalized NHWC images to pooled features.

    `train()` and `eval()` switch stochastic depth and BatchNorm. `key` is needed only in training mode.
    """

    num_features: int
    has_feature_map = True  # Whether the activations before pooling have positions.
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)

    def __init__(self, options: BackboneOptions, *, min_side: int) -> None:
        super().__init__()
        if min(options.image_size) < min_side:
            height, width = options.image_size
            raise UserError(
                f"{options.name} needs images of at least {min_side}x{min_side} pixels, and image_size is "
                f"{height}x{width}. Increase image_size, or choose another backbone."
            )
        self.options = options

    def validate_input(self, images: Images) -> Images:
        """Checks the shape of `images`, and casts them to the dtype of the activations."""
        expected = (*self.options.image_size, 3)
        if images.shape[1:] != expected:
            raise UserError(
                f"This {self.options.name} takes images of shape (batch, {str(expected)[1:]}, and was given "
                f"{images.shape}. Put the channels last, and resize the images or set image_size to theirs."
            )
        return images.astype(self.options.dtype)

    def get_stage_modules(self) -> list[list[nnx.Module]]:
        """Every module with weights, grouped by stage from the input on. The stem belongs to the first stage."""
        raise NotImplementedError

    def forward_features(self, images: Images, key: PRNGKeyArray | None = None) -> Any:
        """The activations before pooling, which Grad-CAM explains."""
        raise NotImplementedError

    def pool_features(self, activations: Any, key: PRNGKeyArray | None = None) -> Float[Array, "batch features"]:
        return activations.mean(axis=(1, 2))

    def reshape_to_grid(self, activations: Any) -> Float[Array, "batch rows columns features"]:
        """Arranges the result of `forward_features`, or its gradient, by position in the image."""
        return activations

    def __call__(self, images: Images, key: PRNGKeyArray | None = None) -> Float[Array, "batch features"]:
        return self.pool_features(self.forward_features(images, key), derive_key(key, _POOLING_KEY_INDEX))
