"""The building blocks of the convolutional backbones. Layers take timm's names, so conversion needs few rules."""

from collections.abc import Callable, Iterator

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from swin_flax.models.backbone import Backbone, BackboneOptions
from swin_flax.models.baselines.convolution import FeatureMaps
from swin_flax.models.layers import apply_module

Layer = Callable[[FeatureMaps], FeatureMaps]


class Sequential(nnx.Module):
    """Layers applied in order. Those without a name are called n0, n1, and so on."""

    def __init__(self, *numbered: Layer, **named: Layer) -> None:
        layers = {f"n{index}": layer for index, layer in enumerate(numbered)} | named
        self.order = tuple(layers)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def get_layers(self) -> Iterator[Layer]:
        return (getattr(self, name) for name in self.order)

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        for layer in self.get_layers():
            x = layer(x)
        return x


class ConcatBranches(Sequential):
    """Layers applied to one input, with their outputs concatenated."""

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        return jnp.concatenate([layer(x) for layer in self.get_layers()], axis=-1)


class ResidualBlock(nnx.Module):
    def __init__(self, body: Layer, downsample: Layer | None = None, *, scale: float = 1.0, relu: bool = False) -> None:
        self.body, self.downsample = body, downsample
        self.scale, self.relu = scale, relu

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        y = self.scale * self.body(x) + (x if self.downsample is None else self.downsample(x))
        return nnx.relu(y) if self.relu else y


class ConvNet(Backbone):
    def __init__(
        self, options: BackboneOptions, stages: list[dict[str, Layer]], *, num_features: int, min_side: int = 1
    ) -> None:
        super().__init__(options, min_side=min_side)
        self.stages = nnx.List([Sequential(**layers) for layers in stages])
        self.num_features = num_features

    def get_stage_modules(self) -> list[list[nnx.Module]]:
        return [[stage] for stage in self.stages]

    def forward_features(
        self, images: Float[Array, "batch height width 3"], key: PRNGKeyArray | None = None
    ) -> FeatureMaps:
        x = self.validate_input(images)
        for stage in self.stages:
            for layer in stage.get_layers():
                x = apply_module(layer, x, remat=self.options.remat) if isinstance(layer, nnx.Module) else layer(x)
        return x
