"""The transformer's MLP, with bias and GELU in the epilogue of the first matmul and of its gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from swin_flax.ops.gpu.launch import (
    IS_INTERPRETED,
    UNUSED_OUTPUT,
    add_stream_axis,
    describe_float32,
    get_dot_precision,
    launch_kernel,
)
from swin_flax.ops.gpu.linear import compute_kernel_grad, compute_matmul_grads
from swin_flax.ops.reference import REFERENCE_OPS, Tokens, Vector

CHANNEL_MULTIPLE = 32
# Up to this many channels, recomputing the first matmul is faster than saving the derivative of GELU.
MAX_RECOMPUTED_CHANNELS = 192
# Up to this many channels, inference keeps the hidden layer in registers.
MAX_FUSED_CHANNELS = 128
FORWARD_CONFIG = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3}
BACKWARD_CONFIG = {"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}
FUSED_CONFIG = {"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 8, "num_stages": 2}
FLOAT32_CONFIG = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 2}

HAS_TANH_INSTRUCTION = tl.constexpr(not IS_INTERPRETED)


@triton.jit
def _compute_gelu(x: tl.tensor, PRECISION: tl.constexpr) -> tuple:
    """GELU and its derivative. For 16-bit activations, a polynomial inside tanh replaces erf, with an error of 3e-5."""
    if PRECISION == "ieee":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        density = tl.exp(-0.5 * x * x) * 0.3989422804014327
    else:
        square = tl.minimum(x * x, 50.0)
        argument = x * (0.797507884 + square * (0.037005646 - 0.000351517 * square))
        if HAS_TANH_INSTRUCTION:
            tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [argument], tl.float32, True, 1)
        else:
            tanh = 2 / (1 + tl.exp(-2 * argument)) - 1
        cdf = 0.5 + 0.5 * tanh
        density = (1 - tanh * tanh) * (0.398753942 + square * (0.055508469 - 0.000878792 * square))
    return x * cdf, cdf + x * density


@triton.jit
def _multiply_tile(
    row_ptr: tl.tensor, column_ptr: tl.tensor, valid: tl.tensor,
    COLUMN_STRIDE: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiplies the rows that start at `row_ptr` by the columns that start at `column_ptr`."""
    inner = tl.arange(0, BLOCK_K)
    accumulator = tl.zeros((row_ptr.shape[0], column_ptr.shape[1]), tl.float32)
    for start in range(0, CHANNELS, BLOCK_K):
        left = tl.load(row_ptr + (start + inner)[None, :], mask=valid, other=0.0)
        right = tl.load(column_ptr + (start + inner)[:, None] * COLUMN_STRIDE)
        accumulator = tl.dot(left, right, accumulator, input_precision=PRECISION)
    return accumulator


@triton.jit
def _locate_tile(row_count: tl.tensor, HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple:
    """Returns this program's stream, rows (counted across streams), hidden columns and row mask."""
    stream, tile = tl.program_id(1), tl.program_id(0)
    rows = tile // (HIDDEN // BLOCK_N) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tile % (HIDDEN // BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    return stream, (stream * row_count + rows).to(tl.int64), columns, rows < row_count


@triton.jit
def _mlp_forward_kernel(
    x_ptr: tl.tensor, kernel_ptr: tl.tensor, bias_ptr: tl.tensor, row_count: tl.tensor,
    hidden_ptr: tl.tensor, derivative_ptr: tl.tensor,
    CHANNELS: tl.constexpr, HIDDEN: tl.constexpr, SAVE_DERIVATIVE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    stream, rows, columns, valid = _locate_tile(row_count, HIDDEN, BLOCK_M, BLOCK_N)
    column_ptr = kernel_ptr + stream * CHANNELS * HIDDEN + columns
    x = _multiply_tile(x_ptr + rows * CHANNELS, column_ptr, valid, HIDDEN, CHANNELS, BLOCK_K, PRECISION)
    hidden, derivative = _compute_gelu(x + tl.load(bias_ptr + stream * HIDDEN + columns), PRECISION)
    tl.store(hidden_ptr + rows * HIDDEN + columns, hidden.to(hidden_ptr.dtype.element_ty), mask=valid)
    if SAVE_DERIVATIVE:
        tl.store(derivative_ptr + rows * HIDDEN + columns, derivative.to(hidden_ptr.dtype.element_ty), mask=valid)


@triton.jit
def _mlp_backward_kernel(
    x_ptr: tl.tensor, kernel_ptr: tl.tensor, bias_ptr: tl.tensor, derivative_ptr: tl.tensor,
    output_kernel_ptr: tl.tensor, output_grad_ptr: tl.tensor, row_count: tl.tensor,
    grad_ptr: tl.tensor, partials_ptr: tl.tensor,
    CHANNELS: tl.constexpr, HIDDEN: tl.constexpr, HAS_DERIVATIVE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    stream, rows, columns, valid = _locate_tile(row_count, HIDDEN, BLOCK_M, BLOCK_N)
    if HAS_DERIVATIVE:
        derivative = tl.load(derivative_ptr + rows * HIDDEN + columns, mask=valid, other=0.0)
    else:
        column_ptr = kernel_ptr + stream * CHANNELS * HIDDEN + columns
        x = _multiply_tile(x_ptr + rows * CHANNELS, column_ptr, valid, HIDDEN, CHANNELS, BLOCK_K, PRECISION)
        _, derivative = _compute_gelu(x + tl.load(bias_ptr + stream * HIDDEN + columns), PRECISION)
    column_ptr = output_kernel_ptr + (stream * HIDDEN + columns) * CHANNELS
    grad = _multiply_tile(output_grad_ptr + rows * CHANNELS, column_ptr, valid, 1, CHANNELS, BLOCK_K, PRECISION)
    grad *= derivative
    tl.store(grad_ptr + rows * HIDDEN + columns, grad.to(grad_ptr.dtype.element_ty), mask=valid)
    partials_ptr += (stream * tl.num_programs(0) + tl.program_id(0)) * BLOCK_N
    tl.store(partials_ptr + tl.arange(0, BLOCK_N), tl.sum(grad, 0))


@triton.jit
def _mlp_fused_kernel(
    x_ptr: tl.tensor, kernel_ptr: tl.tensor, bias_ptr: tl.tensor, output_kernel_ptr: tl.tensor, row_count: tl.tensor,
    output_ptr: tl.tensor,
    CHANNELS: tl.constexpr, HIDDEN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    stream, channels = tl.program_id(1), tl.arange(0, BLOCK_K)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offsets = (stream * row_count + rows).to(tl.int64) * CHANNELS + channels[None, :]
    valid = (rows < row_count) & (channels[None, :] < CHANNELS)
    x = tl.load(x_ptr + offsets, mask=valid, other=0.0)
    output = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for start in range(0, HIDDEN, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        kernel_offsets = (stream * CHANNELS + channels[:, None]) * HIDDEN + columns[None, :]
        kernel = tl.load(kernel_ptr + kernel_offsets, mask=channels[:, None] < CHANNELS, other=0.0)
        hidden = tl.dot(x, kernel, input_precision=PRECISION) + tl.load(bias_ptr + stream * HIDDEN + columns)[None, :]
        hidden, _ = _compute_gelu(hidden, PRECISION)
        output_offsets = (stream * HIDDEN + columns[:, None]) * CHANNELS + channels[None, :]
        output_kernel = tl.load(output_kernel_ptr + output_offsets, mask=channels[None, :] < CHANNELS, other=0.0)
        output = tl.dot(hidden.to(x.dtype), output_kernel, output, input_precision=PRECISION)
    tl.store(output_ptr + offsets, output.to(x.dtype), mask=valid)


def _plan_launch(x: Array, kernel: Array, config: dict[str, int]) -> tuple[int, dict[str, Any]]:
    """Returns the number of rows in a stream, and the kernel's options."""
    stream_count, channels, hidden_dim = kernel.shape
    row_count = x.shape[1] * x.shape[2]
    config = FLOAT32_CONFIG if x.dtype == jnp.float32 else config
    block_n = config["BLOCK_N"] if hidden_dim % config["BLOCK_N"] == 0 else 4 * CHANNEL_MULTIPLE
    return row_count, config | {
        "grid": (triton.cdiv(row_count, config["BLOCK_M"]) * (hidden_dim // block_n), stream_count),
        "BLOCK_N": block_n,
        "BLOCK_K": config["BLOCK_K"] if channels % config["BLOCK_K"] == 0 else CHANNEL_MULTIPLE,
        "CHANNELS": channels,
        "HIDDEN": hidden_dim,
        "PRECISION": get_dot_precision(x),
    }


@add_stream_axis
def _launch_fused(x: Array, kernel: Array, bias: Array, output_kernel: Array) -> Array:
    row_count, options = _plan_launch(x, kernel, FUSED_CONFIG)
    options["grid"] = triton.cdiv(row_count, options["BLOCK_M"]), len(x)
    options["BLOCK_K"] = triton.next_power_of_2(x.shape[-1])
    return launch_kernel(_mlp_fused_kernel, x, kernel, bias, output_kernel, row_count, out_type=x, **options)


@add_stream_axis
def _launch_forward(x: Array, kernel: Array, bias: Array, *, save_derivative: bool) -> tuple[Array, Array | None]:
    row_count, options = _plan_launch(x, kernel, FORWARD_CONFIG)
    hidden_type = jax.ShapeDtypeStruct((*x.shape[:-1], kernel.shape[-1]), x.dtype)
    out_type = hidden_type, hidden_type if save_derivative else UNUSED_OUTPUT
    hidden, derivative = launch_kernel(
        _mlp_forward_kernel, x, kernel, bias, row_count, out_type=out_type, SAVE_DERIVATIVE=save_derivative, **options
    )
    return hidden, derivative if save_derivative else None


@add_stream_axis
def _launch_backward(
    x: Array, kernel: Array, bias: Array, derivative: Array | None, output_kernel: Array, output_grad: Array
) -> tuple[Array, Array]:
    row_count, options = _plan_launch(x, kernel, BACKWARD_CONFIG)
    stream_count, hidden_dim = bias.shape
    grad, partials = launch_kernel(
        _mlp_backward_kernel,
        *(x, kernel, bias, x if derivative is None else derivative, output_kernel, output_grad, row_count),
        out_type=(
            jax.ShapeDtypeStruct((*x.shape[:-1], hidden_dim), x.dtype),
            describe_float32(stream_count, triton.cdiv(row_count, options["BLOCK_M"]), hidden_dim),
        ),
        HAS_DERIVATIVE=derivative is not None,
        **options,
    )
    return grad, partials.sum(axis=1)


@jax.custom_vjp
def apply_mlp(x: Tokens, kernel: Array, bias: Vector, output_kernel: Array) -> Tokens:
    """As `Ops.apply_mlp`. `x` needs a multiple of `CHANNEL_MULTIPLE` channels, and `bias` 4 times as many."""
    kernel, output_kernel = kernel.astype(x.dtype), output_kernel.astype(x.dtype)
    if x.shape[-1] <= MAX_FUSED_CHANNELS:
        return _launch_fused(x, kernel, bias, output_kernel)
    return REFERENCE_OPS.matmul(_launch_forward(x, kernel, bias, save_derivative=False)[0], output_kernel)


def _compute_forward(x: Array, kernel: Array, bias: Array, output_kernel: Array) -> tuple[Array, tuple]:
    kernel, output_kernel = kernel.astype(x.dtype), output_kernel.astype(x.dtype)
    hidden, derivative = _launch_forward(x, kernel, bias, save_derivative=x.shape[-1] > MAX_RECOMPUTED_CHANNELS)
    return REFERENCE_OPS.matmul(hidden, output_kernel), (x, kernel, bias, derivative, output_kernel, hidden)


def _compute_backward(saved: tuple, output_grad: Array) -> tuple[Array, Array, Array, Array]:
    x, kernel, bias, derivative, output_kernel, hidden = saved
    grad, bias_grad = _launch_backward(x, kernel, bias, derivative, output_kernel, output_grad)
    return *compute_matmul_grads((x, kernel), grad), bias_grad, compute_kernel_grad(hidden, output_grad)


apply_mlp.defvjp(_compute_forward, _compute_backward)
