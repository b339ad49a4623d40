"""The residual sum, its bias, stochastic depth and LayerNorm, in one pass over memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from swin_flax.ops.gpu.launch import (
    MULTIPROCESSOR_COUNT,
    UNUSED_OUTPUT,
    add_stream_axis,
    describe_float32,
    launch_kernel,
)
from swin_flax.ops.reference import Residual, Tokens, Vector

FORWARD_CONFIG = {"tile_size": 4096, "num_warps": 4}
BACKWARD_CONFIG = {"tile_size": 2048, "programs_per_multiprocessor": 4, "num_warps": 4, "STAGES": 3}


@triton.jit
def _standardize_rows(x: tl.tensor, valid: tl.tensor, CHANNELS: tl.constexpr, EPSILON: tl.constexpr) -> tuple:
    centered = tl.where(valid, x - tl.sum(x, 1)[:, None] * (1 / CHANNELS), 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1)[:, None] * (1 / CHANNELS) + EPSILON)
    return centered * inverse_std, inverse_std


@triton.jit
def _layer_norm_forward_kernel(
    shortcut_ptr: tl.tensor, branch_ptr: tl.tensor, branch_bias_ptr: tl.tensor, branch_scale_ptr: tl.tensor,
    scale_ptr: tl.tensor, bias_ptr: tl.tensor, row_count: tl.tensor, token_count: tl.tensor,
    sum_ptr: tl.tensor, output_ptr: tl.tensor,
    CHANNELS: tl.constexpr, EPSILON: tl.constexpr, HAS_BRANCH: tl.constexpr, HAS_BRANCH_SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    stream, columns = tl.program_id(1), tl.arange(0, BLOCK_N)[None, :]
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    valid, stream_rows = (rows < row_count) & (columns < CHANNELS), stream * row_count + rows
    offsets, parameter_offsets = stream_rows.to(tl.int64) * CHANNELS + columns, stream * CHANNELS + columns
    x = tl.load(shortcut_ptr + offsets, mask=valid, other=0.0).to(tl.float32)
    if HAS_BRANCH:
        branch = tl.load(branch_ptr + offsets, mask=valid, other=0.0).to(tl.float32)
        branch += tl.load(branch_bias_ptr + parameter_offsets, mask=columns < CHANNELS, other=0.0)
        if HAS_BRANCH_SCALE:
            branch *= tl.load(branch_scale_ptr + stream_rows // token_count, mask=rows < row_count, other=0.0)
        x += branch
        tl.store(sum_ptr + offsets, x.to(sum_ptr.dtype.element_ty), mask=valid)
    standardized, _ = _standardize_rows(x, valid, CHANNELS, EPSILON)
    scale = tl.load(scale_ptr + parameter_offsets, mask=columns < CHANNELS)
    bias = tl.load(bias_ptr + parameter_offsets, mask=columns < CHANNELS)
    tl.store(output_ptr + offsets, (standardized * scale + bias).to(output_ptr.dtype.element_ty), mask=valid)


@triton.jit
def _layer_norm_backward_kernel(
    sum_ptr: tl.tensor, branch_scale_ptr: tl.tensor, scale_ptr: tl.tensor, sum_grad_ptr: tl.tensor,
    output_grad_ptr: tl.tensor, row_count: tl.tensor, token_count: tl.tensor,
    shortcut_grad_ptr: tl.tensor, branch_grad_ptr: tl.tensor, partials_ptr: tl.tensor,
    CHANNELS: tl.constexpr, EPSILON: tl.constexpr, HAS_SUM_GRAD: tl.constexpr, HAS_BRANCH_SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    stream, channels = tl.program_id(1), tl.arange(0, BLOCK_N)
    columns = channels[None, :]
    scale = tl.load(scale_ptr + stream * CHANNELS + columns, mask=columns < CHANNELS, other=0.0)
    scale_grad, bias_grad = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    branch_bias_grad = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first_row in tl.range(tl.program_id(0) * BLOCK_M, row_count, tl.num_programs(0) * BLOCK_M, num_stages=STAGES):
        rows = first_row + tl.arange(0, BLOCK_M)[:, None]
        valid, stream_rows = (rows < row_count) & (columns < CHANNELS), stream * row_count + rows
        offsets = stream_rows.to(tl.int64) * CHANNELS + columns
        x = tl.load(sum_ptr + offsets, mask=valid, other=0.0).to(tl.float32)
        output_grad = tl.load(output_grad_ptr + offsets, mask=valid, other=0.0).to(tl.float32)
        standardized, inverse_std = _standardize_rows(x, valid, CHANNELS, EPSILON)
        scale_grad += output_grad * standardized
        bias_grad += output_grad
        grad = output_grad * scale
        mean = tl.sum(grad, 1)[:, None] * (1 / CHANNELS)
        projection = tl.sum(grad * standardized, 1)[:, None] * (1 / CHANNELS)
        grad = (grad - mean - standardized * projection) * inverse_std
        if HAS_SUM_GRAD:
            grad += tl.load(sum_grad_ptr + offsets, mask=valid, other=0.0)
        tl.store(shortcut_grad_ptr + offsets, grad.to(shortcut_grad_ptr.dtype.element_ty), mask=valid)
        if HAS_BRANCH_SCALE:
            grad *= tl.load(branch_scale_ptr + stream_rows // token_count, mask=rows < row_count, other=0.0)
            tl.store(branch_grad_ptr + offsets, grad.to(branch_grad_ptr.dtype.element_ty), mask=valid)
        branch_bias_grad += grad
    partials_ptr += (stream * tl.num_programs(0) + tl.program_id(0)) * 3 * CHANNELS
    tl.store(partials_ptr + channels, tl.sum(branch_bias_grad, 0), mask=channels < CHANNELS)
    tl.store(partials_ptr + CHANNELS + channels, tl.sum(scale_grad, 0), mask=channels < CHANNELS)
    tl.store(partials_ptr + 2 * CHANNELS + channels, tl.sum(bias_grad, 0), mask=channels < CHANNELS)


def _plan_tiles(x: Array, config: dict[str, int]) -> tuple[int, dict[str, Any]]:
    """Returns the number of tiles in a stream, and the kernel's options."""
    _, batch_size, token_count, channels = x.shape
    options, block_n = dict(config), triton.next_power_of_2(channels)
    block_m = max(1, options.pop("tile_size") // block_n)
    tile_count = triton.cdiv(batch_size * token_count, block_m)
    return tile_count, options | {"CHANNELS": channels, "BLOCK_M": block_m, "BLOCK_N": block_n}


@add_stream_axis
def _launch_forward(residual: Residual, scale: Array, bias: Array, *, epsilon: float) -> tuple[Array | None, Array]:
    shortcut, has_branch = residual.shortcut, residual.branch is not None
    stream_count, batch_size, token_count, _ = shortcut.shape
    tile_count, options = _plan_tiles(shortcut, FORWARD_CONFIG)
    total, output = launch_kernel(
        _layer_norm_forward_kernel,
        *(scale if array is None else array for array in residual),  # The kernel does not read an absent input.
        *(scale, bias, batch_size * token_count, token_count),
        out_type=(shortcut if has_branch else UNUSED_OUTPUT, shortcut),
        grid=(tile_count, stream_count),
        EPSILON=epsilon,
        HAS_BRANCH=has_branch,
        HAS_BRANCH_SCALE=residual.scale is not None,
        **options,
    )
    return total if has_branch else None, output


@add_stream_axis
def _launch_backward(
    total: Array,
    branch_scale: Array | None,
    scale: Array,
    sum_grad: Array | None,
    output_grad: Array,
    *,
    epsilon: float,
) -> tuple[Array, Array | None, Array]:
    stream_count, batch_size, token_count, channels = total.shape
    tile_count, options = _plan_tiles(total, BACKWARD_CONFIG)
    target_programs = options.pop("programs_per_multiprocessor") * MULTIPROCESSOR_COUNT
    program_count = min(tile_count, max(1, target_programs // stream_count))
    has_scale = branch_scale is not None
    shortcut_grad, branch_grad, partials = launch_kernel(
        _layer_norm_backward_kernel,
        *(scale if array is None else array for array in (total, branch_scale, scale, sum_grad, output_grad)),
        *(batch_size * token_count, token_count),
        out_type=(
            total,
            total if has_scale else UNUSED_OUTPUT,
            describe_float32(stream_count, program_count, 3, channels),
        ),
        grid=(program_count, stream_count),
        EPSILON=epsilon,
        HAS_SUM_GRAD=sum_grad is not None,
        HAS_BRANCH_SCALE=has_scale,
        **options,
    )
    return shortcut_grad, branch_grad if has_scale else None, partials.sum(axis=1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def add_and_normalize(
    residual: Residual, scale: Vector, bias: Vector, epsilon: float, return_sum: bool
) -> tuple[Tokens | None, Tokens]:
    """Returns the sum of `residual` (None unless `return_sum`) and its LayerNorm. `residual.scale` is a constant."""
    return _compute_forward(residual, scale, bias, epsilon, return_sum)[0]


def _compute_forward(residual: Residual, scale: Array, bias: Array, epsilon: float, return_sum: bool) -> tuple:
    total, output = _launch_forward(residual, scale, bias, epsilon=epsilon)
    total = residual.shortcut if total is None else total
    return (total if return_sum else None, output), (total, residual.bias, residual.scale, scale)


def _compute_backward(epsilon: float, _return_sum: bool, saved: tuple, grads: tuple) -> tuple[Residual, Array, Array]:
    total, branch_bias, branch_scale, scale = saved
    shortcut_grad, branch_grad, sums = _launch_backward(total, branch_scale, scale, *grads, epsilon=epsilon)
    branch_bias_grad, scale_grad, bias_grad = jnp.unstack(sums)
    if branch_bias is None:
        return Residual(shortcut_grad), scale_grad, bias_grad
    branch_grad = shortcut_grad if branch_grad is None else branch_grad
    return Residual(shortcut_grad, branch_grad, branch_bias_grad), scale_grad, bias_grad


add_and_normalize.defvjp(_compute_forward, _compute_backward)
