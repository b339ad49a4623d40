"""Multi-head self-attention, over all tokens or within windows, and the transformer block around it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import WEIGHT_STD, LayerNorm, Linear, OpsModule, apply_module
from swin_flax.ops.reference import Residual, Tokens
from swin_flax.ops.windows import WindowLayout

MLP_RATIO = 4
# Stochastic depth multiplies each example's attention branch and MLP branch by 0 or by 1 / (1 - rate).
BranchScales = Sequence[Float[Array, " batch"] | None]


class SelfAttention(OpsModule):
    def __init__(self, dim: int, num_heads: int, init: Initializer) -> None:
        super().__init__()
        self.qkv = Linear(dim, 3 * dim, init)
        self.proj = Linear(dim, dim, init)
        self.num_heads = num_heads

    def attend(self, x: Tokens) -> Tokens:
        """Attention without the output projection."""
        return self.ops.apply_attention(self.qkv(x), self.num_heads)

    def __call__(self, x: Tokens) -> Tokens:
        return self.proj(self.attend(x))


class WindowAttention(SelfAttention):
    def __init__(self, dim: int, num_heads: int, layout: WindowLayout, init: Initializer) -> None:
        super().__init__(dim, num_heads, init)
        self.position_bias = init.create_param(*layout.table_size, num_heads, std=WEIGHT_STD)
        self.layout = layout

    def attend(self, x: Tokens) -> Tokens:
        return self.ops.apply_window_attention(x, *_get_weights(self.qkv), self.position_bias[...], self.layout)


class Mlp(nnx.Module):
    """The parameters of a block's MLP."""

    def __init__(self, dim: int, init: Initializer) -> None:
        self.fc1 = Linear(dim, MLP_RATIO * dim, init)
        self.fc2 = Linear(MLP_RATIO * dim, dim, init)


class TransformerBlock(OpsModule):
    """A pre-norm block. Its input and output are `Residual`s, so that each sum fuses with the LayerNorm after it."""

    def __init__(
        self, dim: int, attention: SelfAttention, drop_path_rate: float, init: Initializer, *, epsilon: float = 1e-5
    ) -> None:
        super().__init__()
        self.norm1 = LayerNorm(dim, init, epsilon=epsilon)
        self.attn = attention
        self.norm2 = LayerNorm(dim, init, epsilon=epsilon)
        self.mlp = Mlp(dim, init)
        self.drop_path_rate = drop_path_rate
        self.deterministic = False

    def __call__(self, residual: Residual, scales: BranchScales) -> Residual:
        x, normalized = self.norm1.add_and_normalize(residual)
        kernel, bias = _get_weights(self.attn.proj)
        branch = self.ops.matmul(self.attn.attend(normalized), kernel)
        x, normalized = self.norm2.add_and_normalize(Residual(x, branch, bias, scales[0]))
        kernel, bias = _get_weights(self.mlp.fc2)
        return Residual(x, self.ops.apply_mlp(normalized, *_get_weights(self.mlp.fc1), kernel), bias, scales[1])


def apply_block(block: TransformerBlock, residual: Residual, scales: BranchScales, *, remat: bool) -> Residual:
    if remat:  # The backward pass then saves one array for the block, instead of two.
        residual = Residual(block.ops.add_residual(residual))
    return apply_module(block, residual, scales, remat=remat)


def draw_branch_scales(
    blocks: Mapping[Any, TransformerBlock], key: PRNGKeyArray | None, batch_size: int
) -> dict[tuple[int, ...], BranchScales]:
    """Draws stochastic depth for all blocks at once, since XLA compiles a separate generator for each draw.

    Args:
        blocks: Each block, under the indices that are folded into `key` to derive its own key.
        key: May be None if no block drops its branches.
        batch_size: The number of examples.
    """
    rates = {path: block.drop_path_rate for path, block in blocks.items() if not block.deterministic}
    rates = {path: rate for path, rate in rates.items() if rate}
    scales: dict[tuple[int, ...], BranchScales] = dict.fromkeys(blocks, (None, None))
    if not rates:
        return scales
    if key is None:
        raise ValueError("Stochastic depth needs a key in training mode. Pass `key`, or call eval() on the model.")

    def draw_scale(path: Any, keep_probability: Any) -> Array:
        branch_key = functools.reduce(jax.random.fold_in, path, key)
        return jax.random.bernoulli(branch_key, keep_probability, (batch_size,)) / keep_probability

    paths = np.array([(*path, branch) for path in rates for branch in range(2)], np.uint32)
    keep_probabilities = np.array([1 - rate for rate in rates.values()], np.float32).repeat(2)
    drawn = jax.vmap(draw_scale)(paths, keep_probabilities)
    return scales | {path: (drawn[2 * index], drawn[2 * index + 1]) for index, path in enumerate(rates)}


def _get_weights(layer: Linear) -> tuple[Array, Array]:
    assert layer.bias is not None
    return layer.kernel[...], layer.bias[...]
