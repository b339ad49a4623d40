"""The layers that transformers share. Each computes in its input's dtype and keeps float32 parameters."""

from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from swin_flax.models.initializer import Initializer
from swin_flax.ops.reference import REFERENCE_OPS, Ops, Residual, Tokens

WEIGHT_STD = 0.02


class OpsModule(nnx.Module):
    """A module that computes through `self.ops`, which is the reference until `set_ops` replaces it."""

    def __init__(self) -> None:
        self.ops = REFERENCE_OPS


def set_ops(model: nnx.Module, ops: Ops) -> None:
    """Selects the implementation of every op in `model`. Its tensors do not change."""
    model.set_attributes(OpsModule, ops=ops, raise_if_not_found=False)


class Linear(OpsModule):
    def __init__(
        self, in_features: int, out_features: int, init: Initializer, *, bias: bool = True, std: float = WEIGHT_STD
    ) -> None:
        super().__init__()
        self.kernel = init.create_param(in_features, out_features, std=std)
        self.bias = init.create_param(out_features) if bias else None

    def __call__(self, x: Float[Array, "... in_features"]) -> Float[Array, "... out_features"]:
        return self.ops.apply_linear(x, self.kernel[...], None if self.bias is None else self.bias[...])


class LayerNorm(OpsModule):
    def __init__(self, dim: int, init: Initializer, *, epsilon: float = 1e-5) -> None:
        super().__init__()
        self.scale = init.create_param(dim, mean=1.0)
        self.bias = init.create_param(dim)
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
        return self.ops.apply_layer_norm(x, self.scale[...], self.bias[...], self.epsilon)

    def add_and_normalize(self, residual: Residual) -> tuple[Tokens, Tokens]:
        """Returns the sum of `residual`, and the normalized sum."""
        return self.ops.add_and_normalize(residual, self.scale[...], self.bias[...], self.epsilon)


class PatchEmbed(OpsModule):
    """A convolution whose stride is its size, as one matmul. Pixels past the last whole patch are dropped."""

    def __init__(self, patch_size: int, embed_dim: int, init: Initializer) -> None:
        super().__init__()
        self.kernel = init.create_param(patch_size, patch_size, 3, embed_dim, std=(9 * patch_size**2) ** -0.5)
        self.bias = init.create_param(embed_dim)

    def __call__(self, images: Float[Array, "batch height width 3"]) -> Tokens:
        size, _, channels, embed_dim = self.kernel.shape
        batch_size, rows, columns = images.shape[0], images.shape[1] // size, images.shape[2] // size
        patches = images[:, : rows * size, : columns * size].reshape(batch_size, rows, size, columns, size * channels)
        patches = patches.transpose(0, 1, 3, 2, 4).reshape(batch_size, rows * columns, size * size * channels)
        return self.ops.apply_linear(patches, self.kernel[...].reshape(-1, embed_dim), self.bias[...])


def apply_module(module: nnx.Module, *inputs: Any, remat: bool) -> Any:
    """With `remat`, the backward pass recomputes the module's activations instead of saving them."""
    return nnx.remat(lambda module, *arrays: module(*arrays))(module, *inputs) if remat else module(*inputs)


def derive_key(key: PRNGKeyArray | None, index: Any) -> PRNGKeyArray | None:
    return None if key is None else jax.random.fold_in(key, index)
