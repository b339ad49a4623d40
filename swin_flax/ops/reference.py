"""The signature of every op, with its implementation in plain JAX."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from swin_flax.ops.windows import WindowLayout

Tokens = Float[Array, "batch tokens channels"]
Windows = Float[Array, "batch windows positions channels"]
Heads = Float[Array, "batch ... heads tokens head_dim"]
AttentionBias = Float[Array, "... heads tokens tokens"]
PositionTable = Float[Array, "row_offsets column_offsets heads"]
FeatureMap = Float[Array, "batch height width channels"]
Vector = Float[Array, " channels"]
Padding = tuple[tuple[int, int], ...]


class Residual(NamedTuple):
    """`shortcut + scale * (branch + bias)`, not yet summed, so that the next LayerNorm can sum it in the same pass."""

    shortcut: Tokens
    branch: Tokens | None = None
    bias: Vector | None = None  # Given together with `branch`.
    scale: Float[Array, " batch"] | None = None  # Of stochastic depth.


@dataclasses.dataclass(frozen=True)
class Ops:
    """The reference implementation. It supports every JAX transform, platform and export format.

    Each op computes in the dtype of its activations, with statistics in float32, and casts parameters as needed.
    Subclasses override ops with faster implementations of the same function.
    """

    name: ClassVar[str] = "reference"
    # Whether encoders of equal shape should run as one batched computation.
    prefers_stacking: ClassVar[bool] = True

    def matmul(self, x: Float[Array, "... inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
        return jnp.matmul(x, kernel.astype(x.dtype), precision=self.get_precision(x))

    def apply_linear(self, x: Array, kernel: Float[Array, "inputs outputs"], bias: Vector | None) -> Array:
        y = self.matmul(x, kernel)
        return y if bias is None else y + bias.astype(x.dtype)

    def apply_gelu(self, x: Array) -> Array:
        """The exact GELU, as in PyTorch. Flax defaults to the tanh approximation."""
        x32 = x.astype(jnp.float32)
        return (x32 * compute_normal_cdf(x32)).astype(x.dtype)

    def apply_mlp(self, x: Tokens, hidden_kernel: Array, hidden_bias: Vector, output_kernel: Array) -> Tokens:
        """`gelu(x @ hidden_kernel + hidden_bias) @ output_kernel`. The output bias belongs to the `Residual`."""
        hidden = self.apply_gelu(self.apply_linear(x.reshape(-1, x.shape[-1]), hidden_kernel, hidden_bias))
        return self.matmul(hidden, output_kernel).reshape(x.shape)

    def standardize(self, x: Float[Array, "rows channels"], epsilon: float) -> Float[Array, "rows channels"]:
        """Gives each row mean 0 and variance 1."""
        return compute_standardization(x, epsilon)[0]

    def apply_layer_norm(self, x: Array, scale: Vector, bias: Vector, epsilon: float) -> Array:
        standardized = self.standardize(x.reshape(-1, x.shape[-1]).astype(jnp.float32), epsilon)
        return (standardized * scale + bias).astype(x.dtype).reshape(x.shape)

    def add_residual(self, residual: Residual) -> Tokens:
        shortcut, branch, bias, scale = residual
        if branch is None or bias is None:
            return shortcut
        branch = branch + bias.astype(branch.dtype)
        return shortcut + (branch if scale is None else branch * scale.astype(branch.dtype)[:, None, None])

    def add_and_normalize(
        self, residual: Residual, scale: Vector, bias: Vector, epsilon: float
    ) -> tuple[Tokens, Tokens]:
        """Returns the sum of `residual`, and the LayerNorm of that sum."""
        x = self.add_residual(residual)
        return x, self.apply_layer_norm(x, scale, bias, epsilon)

    def attend_heads(self, query: Heads, key: Heads, value: Heads, bias: AttentionBias | None) -> Heads:
        """Softmax attention. `query` is already scaled, and `bias` is the same for the whole batch."""
        precision = self.get_precision(query)
        weights = compute_attention_weights(jnp.matmul(query, key.mT, precision=precision), bias)
        return jnp.matmul(weights, value, precision=precision)

    def apply_attention(
        self, qkv: Float[Array, "*groups tokens 3*channels"], num_heads: int, bias: AttentionBias | None = None
    ) -> Float[Array, "*groups tokens channels"]:
        """Multi-head self-attention among the tokens of each group."""
        *groups, token_count, qkv_channels = qkv.shape
        head_dim = qkv_channels // (3 * num_heads)
        query, key, value = (
            part.reshape(*groups, token_count, num_heads, head_dim).swapaxes(-2, -3)
            for part in jnp.split(qkv, 3, axis=-1)
        )
        output = self.attend_heads(query * head_dim**-0.5, key, value, bias)
        return output.swapaxes(-2, -3).reshape(*groups, token_count, num_heads * head_dim)

    def apply_window_attention(
        self, x: Tokens, qkv_kernel: Array, qkv_bias: Vector, table: PositionTable, layout: WindowLayout
    ) -> Tokens:
        """Swin's attention, from the qkv projection up to the output projection.

        Args:
            x: Tokens in raster order.
            qkv_kernel: Shape (channels, 3 * channels).
            qkv_bias: Shape (3 * channels,).
            table: The learned bias of each relative position, for each head.
            layout: The windows and their shift.
        """
        if any(layout.padding):
            # timm pads with zeros and then projects. Padding between the matmul and the bias gives the same values,
            # with no arithmetic on the padding.
            qkv = self.partition_windows(self.matmul(x, qkv_kernel), layout) + qkv_bias.astype(x.dtype)
        else:
            qkv = self.apply_linear(self.partition_windows(x, layout), qkv_kernel, qkv_bias)
        output = self.apply_attention(qkv, table.shape[-1], self.compute_window_bias(table, layout))
        return self.merge_windows(output, layout)

    def partition_windows(self, x: Tokens, layout: WindowLayout) -> Windows:
        """Shifts the grid, pads it with zeros and splits it into windows."""
        batch_size, _, channels = x.shape
        height, width = layout.window_size
        x = jnp.roll(x.reshape(batch_size, *layout.grid_size, channels), [-n for n in layout.shift_size], (1, 2))
        x = jnp.pad(x, [(0, 0), *((0, n) for n in layout.padding), (0, 0)])
        x = x.reshape(batch_size, x.shape[1] // height, height, x.shape[2] // width, width, channels)
        return x.swapaxes(2, 3).reshape(batch_size, *layout.token_indices.shape, channels)

    def merge_windows(self, x: Windows, layout: WindowLayout) -> Tokens:
        """The inverse of `partition_windows`."""
        batch_size, channels = x.shape[0], x.shape[-1]
        (rows, columns), (height, width) = layout.grid_size, layout.window_size
        padded_rows, padded_columns = rows + layout.padding[0], columns + layout.padding[1]
        x = x.reshape(batch_size, padded_rows // height, padded_columns // width, height, width, channels)
        x = x.swapaxes(2, 3).reshape(batch_size, padded_rows, padded_columns, channels)[:, :rows, :columns]
        return jnp.roll(x, layout.shift_size, (1, 2)).reshape(batch_size, rows * columns, channels)

    def compute_window_bias(self, table: PositionTable, layout: WindowLayout) -> AttentionBias:
        """The relative position bias plus the shift mask. One-hot matmuls keep scatters out of the gradient."""
        rows, columns = (
            np.eye(2 * size - 1, dtype=np.float32)[np.arange(size)[:, None] - np.arange(size) + size - 1]
            for size in layout.window_size
        )
        bias = jnp.einsum("ikr,jlc,rch->hijkl", rows, columns, table, precision="highest")
        bias = bias.reshape(1, table.shape[-1], *layout.attention_mask.shape[1:])
        return bias + layout.attention_mask[:, None] if any(layout.shift_size) else bias

    def convolve(self, x: FeatureMap, kernel: Array, stride: int, padding: Padding, groups: int) -> FeatureMap:
        """A 2-D convolution. `kernel` has the shape (height, width, inputs // groups, outputs)."""
        return jax.lax.conv_general_dilated(
            x,
            kernel.astype(x.dtype),
            (stride, stride),
            padding,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
            precision=self.get_precision(x),
        )

    def get_precision(self, x: Array) -> jax.lax.Precision | None:
        """By default, a float32 matmul rounds its inputs to TF32 on a GPU and to bfloat16 on a TPU."""
        return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


REFERENCE_OPS = Ops()


def compute_normal_cdf(x: Array) -> Array:
    return 0.5 * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def compute_standardization(x: Float[Array, "rows channels"], epsilon: float) -> tuple[Array, Array]:
    """Returns the standardized rows, and the inverse standard deviation of each."""
    centered = x - x.mean(axis=-1, keepdims=True)
    inverse_std = jax.lax.rsqrt((centered * centered).mean(axis=-1, keepdims=True) + epsilon)
    return centered * inverse_std, inverse_std


def compute_attention_weights(scores: Array, bias: AttentionBias | None) -> Array:
    scores32 = scores.astype(jnp.float32)
    return jax.nn.softmax(scores32 if bias is None else scores32 + bias, axis=-1).astype(scores.dtype)
