"""Ops for XLA's CPU backend, with custom backward passes.

Each saves fewer activations and makes fewer passes over them than its automatic derivative. `jax.jvp` does not support
custom backward passes, so it needs the reference.
"""

import dataclasses
import functools
import itertools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from swin_flax.ops.packing import PackedWindowOps
from swin_flax.ops.reference import (
    REFERENCE_OPS,
    AttentionBias,
    FeatureMap,
    Heads,
    Padding,
    compute_attention_weights,
    compute_normal_cdf,
    compute_standardization,
)


@dataclasses.dataclass(frozen=True)
class CpuOps(PackedWindowOps):
    name: ClassVar[str] = "CPU"
    prefers_stacking: ClassVar[bool] = False  # A CPU has no launch overhead, and batched kernels are no faster.
    # Rounds the inputs of dense layers to bfloat16, which some CPUs multiply twice as fast. Sums stay in float32.
    bfloat16_matmul: bool = False

    def matmul(self, x: Array, kernel: Array) -> Array:
        input_count, output_count = kernel.shape
        input_dtype = jnp.bfloat16 if self.bfloat16_matmul else x.dtype
        y = _matmul(x.reshape(-1, input_count), kernel.astype(x.dtype), input_dtype)
        return y.reshape(*x.shape[:-1], output_count)

    def apply_gelu(self, x: Array) -> Array:
        return _apply_gelu(x)

    def standardize(self, x: Array, epsilon: float) -> Array:
        return _standardize(x, epsilon)

    def attend_heads(self, query: Heads, key: Heads, value: Heads, bias: AttentionBias | None) -> Heads:
        return _attend_heads(query, key, value, bias)

    def convolve(self, x: FeatureMap, kernel: Array, stride: int, padding: Padding, groups: int) -> FeatureMap:
        """XLA's depthwise convolution is many times slower on a CPU than a sum of shifted taps."""
        if not groups == x.shape[-1] == kernel.shape[-1]:
            return super().convolve(x, kernel, stride, padding, groups)
        padded, kernel = jnp.pad(x, ((0, 0), *padding, (0, 0))), kernel.astype(x.dtype)
        rows, columns = padded.shape[1] - kernel.shape[0] + 1, padded.shape[2] - kernel.shape[1] + 1
        taps = [
            padded[:, top : top + rows : stride, left : left + columns : stride] * kernel[top, left, 0]
            for top, left in itertools.product(*map(range, kernel.shape[:2]))
        ]
        return functools.reduce(jnp.add, taps)

    def get_precision(self, x: Array) -> None:
        """A CPU never rounds float32 inputs."""


def _matmul_transposed(
    left: Float[Array, "... tokens rows"], right: Float[Array, "... tokens columns"], dtype: DTypeLike
) -> Float[Array, "... rows columns"]:
    """`left.mT @ right`. XLA's fast CPU kernel cannot transpose its left operand, so the smaller operand is copied."""
    matmul = functools.partial(jnp.matmul, preferred_element_type=dtype)
    (token_count, row_count), column_count = left.shape[-2:], right.shape[-1]
    if token_count * row_count <= (token_count + row_count) * column_count:
        return matmul(_copy_transposed(left), right)
    return _copy_transposed(matmul(_copy_transposed(right), left))


def _copy_transposed(x: Array) -> Array:
    # The barriers prevent fusion with adjacent operations. An unfused transpose gets a tiled kernel.
    return jax.lax.optimization_barrier(jax.lax.optimization_barrier(x).mT)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, input_dtype: DTypeLike) -> Array:
    return _compute_matmul_forward(x, kernel, input_dtype)[0]


def _compute_matmul_forward(x: Array, kernel: Array, input_dtype: DTypeLike) -> tuple[Array, tuple[Array, Array]]:
    inputs = x.astype(input_dtype), kernel.astype(input_dtype)
    return jnp.dot(*inputs, preferred_element_type=x.dtype), inputs


def _compute_matmul_backward(input_dtype: DTypeLike, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    rounded = grad.astype(input_dtype)
    return jnp.dot(rounded, kernel.T, preferred_element_type=grad.dtype), _matmul_transposed(x, rounded, grad.dtype)


_matmul.defvjp(_compute_matmul_forward, _compute_matmul_backward)


def _compute_gelu_backward(x: Array, grad: Array) -> tuple[Array]:
    # Without the barrier, XLA would save the forward pass's erf, which is as large as any activation of the model.
    x, grad = jax.lax.optimization_barrier((x, grad))
    x32 = x.astype(jnp.float32)
    derivative = compute_normal_cdf(x32) + x32 * jnp.exp(-0.5 * x32 * x32) / math.sqrt(2 * math.pi)
    return ((grad * derivative).astype(x.dtype),)


_apply_gelu = jax.custom_vjp(REFERENCE_OPS.apply_gelu)
_apply_gelu.defvjp(lambda x: (_apply_gelu(x), x), _compute_gelu_backward)


def _compute_standardize_forward(x: Array, epsilon: float) -> tuple[Array, tuple[Array, Array]]:
    standardized, inverse_std = compute_standardization(x, epsilon)
    return standardized, (standardized, inverse_std)


def _compute_standardize_backward(_epsilon: float, saved: tuple[Array, Array], grad: Array) -> tuple[Array]:
    standardized, inverse_std = saved
    centered = grad - grad.mean(axis=-1, keepdims=True)
    return ((centered - standardized * (grad * standardized).mean(axis=-1, keepdims=True)) * inverse_std,)


_standardize = jax.custom_vjp(REFERENCE_OPS.standardize, nondiff_argnums=(1,))
_standardize.defvjp(_compute_standardize_forward, _compute_standardize_backward)


@jax.custom_vjp
def _attend_heads(query: Heads, key: Heads, value: Heads, bias: AttentionBias | None) -> Heads:
    return _compute_attention_forward(query, key, value, bias)[0]


def _compute_attention_forward(query: Heads, key: Heads, value: Heads, bias: AttentionBias | None) -> tuple:
    weights = compute_attention_weights(query @ key.mT, bias)
    output = weights @ value
    return output, (query, key, value, bias, weights, output)


def _compute_attention_backward(saved: tuple, grad: Heads) -> tuple[Heads, Heads, Heads, AttentionBias | None]:
    query, key, value, bias, weights, output = saved
    # The row sum of the softmax gradient, taken over the output instead of the weights (Dao et al., 2022).
    row_sum = (grad.astype(jnp.float32) * output).sum(axis=-1, keepdims=True)
    scores_grad = weights * (grad @ value.mT - row_sum)
    bias_grad = None if bias is None else scores_grad.reshape(-1, *bias.shape).sum(axis=0)
    scores_grad = scores_grad.astype(query.dtype)
    key_grad = _matmul_transposed(scores_grad, query, key.dtype)
    return scores_grad @ key, key_grad, _matmul_transposed(weights, grad, value.dtype), bias_grad


_attend_heads.defvjp(_compute_attention_forward, _compute_attention_backward)
