"""Window attention in Triton. Shift, padding and partition are one row gather inside the kernel.

A program computes one head of one window, for a range of images. A window occupies the top left of an 8x8 tile of
slots. The key bias cancels in the softmax and the value bias is added to the output, so padding has key 0 and value 0.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from swin_flax.ops import windows
from swin_flax.ops.gpu.launch import (
    MULTIPROCESSOR_COUNT,
    add_stream_axis,
    describe_float32,
    get_dot_precision,
    launch_kernel,
)
from swin_flax.ops.windows import PADDING_INDEX, WindowLayout

MAX_WINDOW_SIZE = 8
HEAD_DIMS = (16, 32, 64)
FORWARD_CONFIG = {"programs_per_multiprocessor": 12, "num_warps": 4, "num_stages": 3}
BACKWARD_CONFIG = {"programs_per_multiprocessor": 8, "num_warps": 4, "num_stages": 2}

SIDE = tl.constexpr(MAX_WINDOW_SIZE)
SLOTS = tl.constexpr(MAX_WINDOW_SIZE**2)
OFFSETS = tl.constexpr(2 * MAX_WINDOW_SIZE)  # Relative positions along one axis, rounded up to a power of 2.
LOG2_E = tl.constexpr(math.log2(math.e))
MASKED_SCORE = tl.constexpr(windows.MASKED_SCORE)


@triton.jit
def _load_score_bias(
    table_ptr: tl.tensor, region_ptr: tl.tensor, HEADS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The position bias plus the shift mask, in base 2. Slots outside the window get no attention."""
    slots = tl.arange(0, SLOTS)
    position = slots // SIDE * (2 * WIDTH - 1) + slots % SIDE
    in_window = (slots // SIDE < HEIGHT) & (slots % SIDE < WIDTH)
    offset = position[:, None] - position[None, :] + ((HEIGHT - 1) * (2 * WIDTH - 1) + WIDTH - 1)
    bias = tl.load(table_ptr + offset * HEADS, mask=in_window[:, None] & in_window[None, :], other=0.0)
    region = tl.load(region_ptr + slots)
    bias += tl.where(region[:, None] == region[None, :], 0.0, MASKED_SCORE)
    return tl.where(in_window[None, :], bias * LOG2_E, float("-inf"))


@triton.jit
def _load_window(
    table_ptr: tl.tensor, index_ptr: tl.tensor, region_ptr: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple:  # fmt: skip
    """Returns this program's stream, the token index of each slot, its head's channels and its score bias."""
    head, window, stream = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS, tl.program_id(2)
    table_ptr += stream * ((2 * HEIGHT - 1) * (2 * WIDTH - 1) * HEADS) + head
    bias = _load_score_bias(table_ptr, region_ptr + window * SLOTS, HEADS, HEIGHT, WIDTH)
    rows = tl.load(index_ptr + window * SLOTS + tl.arange(0, SLOTS))[:, None]
    return stream, rows, head * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :], bias


@triton.jit
def _compute_weights(query: tl.tensor, key: tl.tensor, bias: tl.tensor, PRECISION: tl.constexpr) -> tuple:
    """The unnormalized attention weights, and the inverse of each row's sum."""
    scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * (query.shape[1] ** -0.5 * LOG2_E) + bias
    weights = tl.exp2(scores - tl.max(scores, 1)[:, None])
    return weights, (1 / tl.sum(weights, 1))[:, None]


@triton.jit
def _attention_forward_kernel(
    qkv_ptr: tl.tensor, qkv_bias_ptr: tl.tensor, table_ptr: tl.tensor, index_ptr: tl.tensor, region_ptr: tl.tensor,
    token_count: tl.tensor, batch_size: tl.tensor, chunk_size: tl.tensor, output_ptr: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = HEADS * HEAD_DIM
    stream, rows, channels, bias = _load_window(table_ptr, index_ptr, region_ptr, HEADS, HEAD_DIM, HEIGHT, WIDTH)
    query_bias = tl.load(qkv_bias_ptr + stream * 3 * CHANNELS + channels)
    value_bias = tl.load(qkv_bias_ptr + stream * 3 * CHANNELS + 2 * CHANNELS + channels)
    first_image = tl.program_id(1) * chunk_size
    for image in range(first_image, tl.minimum(first_image + chunk_size, batch_size)):
        first_row = (stream * batch_size + image).to(tl.int64) * token_count
        source = qkv_ptr + first_row * 3 * CHANNELS + (rows * 3 * CHANNELS + channels)
        query = tl.load(source, mask=rows >= 0, other=0.0)
        key = tl.load(source + CHANNELS, mask=rows >= 0, other=0.0)
        value = tl.load(source + 2 * CHANNELS, mask=rows >= 0, other=0.0)
        weights, inverse_sum = _compute_weights((query + query_bias).to(key.dtype), key, bias, PRECISION)
        output = tl.dot(weights.to(key.dtype), value, input_precision=PRECISION) * inverse_sum + value_bias
        tl.store(output_ptr + first_row * CHANNELS + (rows * CHANNELS + channels), output.to(key.dtype), mask=rows >= 0)


@triton.jit
def _sum_by_offset(bias_grad: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Sums (query slot, key slot) pairs by their relative position, as two one-hot matmuls."""
    pairs = tl.reshape(tl.permute(tl.reshape(bias_grad, (SIDE, SIDE, SIDE, SIDE)), (0, 2, 1, 3)), (SLOTS, SLOTS))
    slots = tl.arange(0, SLOTS)[:, None]
    one_hot = (slots // SIDE - slots % SIDE + SIDE - 1 == tl.arange(0, OFFSETS)[None, :]).to(tl.float32)
    return tl.dot(tl.trans(one_hot), tl.dot(pairs, one_hot, input_precision=PRECISION), input_precision=PRECISION)


@triton.jit
def _attention_backward_kernel(
    output_grad_ptr: tl.tensor,
    qkv_ptr: tl.tensor, qkv_bias_ptr: tl.tensor, table_ptr: tl.tensor, index_ptr: tl.tensor, region_ptr: tl.tensor,
    token_count: tl.tensor, batch_size: tl.tensor, chunk_size: tl.tensor,
    qkv_grad_ptr: tl.tensor, partials_ptr: tl.tensor,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = HEADS * HEAD_DIM
    stream, rows, channels, bias = _load_window(table_ptr, index_ptr, region_ptr, HEADS, HEAD_DIM, HEIGHT, WIDTH)
    query_bias = tl.load(qkv_bias_ptr + stream * 3 * CHANNELS + channels)
    bias_grad = tl.zeros((SLOTS, SLOTS), tl.float32)
    query_grad_sum, value_grad_sum = tl.zeros((SLOTS, HEAD_DIM), tl.float32), tl.zeros((SLOTS, HEAD_DIM), tl.float32)
    first_image = tl.program_id(1) * chunk_size
    for image in range(first_image, tl.minimum(first_image + chunk_size, batch_size)):
        first_row = (stream * batch_size + image).to(tl.int64) * token_count
        offsets = first_row * 3 * CHANNELS + (rows * 3 * CHANNELS + channels)
        query = tl.load(qkv_ptr + offsets, mask=rows >= 0, other=0.0)
        key = tl.load(qkv_ptr + offsets + CHANNELS, mask=rows >= 0, other=0.0)
        value = tl.load(qkv_ptr + offsets + 2 * CHANNELS, mask=rows >= 0, other=0.0)
        output_offsets = first_row * CHANNELS + (rows * CHANNELS + channels)
        output_grad = tl.load(output_grad_ptr + output_offsets, mask=rows >= 0, other=0.0)
        query = (query + query_bias).to(key.dtype)
        weights, inverse_sum = _compute_weights(query, key, bias, PRECISION)
        weights *= inverse_sum
        weights_grad = tl.dot(output_grad, tl.trans(value), input_precision=PRECISION)
        scores_grad = weights * (weights_grad - tl.sum(weights * weights_grad, 1)[:, None])
        bias_grad += scores_grad
        scores_grad = scores_grad.to(key.dtype)
        query_grad = tl.dot(scores_grad, key, input_precision=PRECISION) * HEAD_DIM**-0.5
        query_grad_sum += query_grad
        tl.store(qkv_grad_ptr + offsets, query_grad.to(key.dtype), mask=rows >= 0)
        key_grad = tl.dot(tl.trans(scores_grad), query, input_precision=PRECISION) * HEAD_DIM**-0.5
        tl.store(qkv_grad_ptr + offsets + CHANNELS, key_grad.to(key.dtype), mask=rows >= 0)
        value_grad = tl.dot(tl.trans(weights.to(key.dtype)), output_grad, input_precision=PRECISION)
        value_grad_sum += value_grad
        tl.store(qkv_grad_ptr + offsets + 2 * CHANNELS, value_grad.to(key.dtype), mask=rows >= 0)
    # Each program writes its own partial sums. Atomic additions would make the result depend on their order.
    program = (stream * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    partials_ptr += program * (2 * HEAD_DIM + OFFSETS * OFFSETS)
    tl.store(partials_ptr + tl.arange(0, HEAD_DIM), tl.sum(query_grad_sum, 0))
    tl.store(partials_ptr + HEAD_DIM + tl.arange(0, HEAD_DIM), tl.sum(value_grad_sum, 0))
    table_offsets = tl.arange(0, OFFSETS)[:, None] * OFFSETS + tl.arange(0, OFFSETS)[None, :]
    tl.store(partials_ptr + 2 * HEAD_DIM + table_offsets, _sum_by_offset(bias_grad, PRECISION))


def _pad_to_slots(values: Int[np.ndarray, "windows positions"], layout: WindowLayout) -> Int[Array, "windows 8 8"]:
    padding = [(0, 0), *((0, MAX_WINDOW_SIZE - size) for size in layout.window_size)]
    return jnp.asarray(np.pad(values.reshape(-1, *layout.window_size), padding, constant_values=PADDING_INDEX))


def _plan_launch(qkv: Array, table: Array, layout: WindowLayout, config: dict[str, int]) -> tuple[tuple, dict]:
    """Returns the trailing inputs and the options that both kernels share."""
    stream_count, batch_size, token_count, qkv_channels = qkv.shape
    num_heads, options = table.shape[-1], dict[str, Any](config)
    programs_per_chunk = len(layout.token_indices) * num_heads
    target_programs = options.pop("programs_per_multiprocessor") * MULTIPROCESSOR_COUNT
    chunk_size = triton.cdiv(batch_size, max(1, target_programs // (stream_count * programs_per_chunk)))
    indices, regions = (_pad_to_slots(values, layout) for values in (layout.token_indices, layout.region_ids))
    return (indices, regions, token_count, batch_size, chunk_size), options | {
        "grid": (programs_per_chunk, triton.cdiv(batch_size, chunk_size), stream_count),
        "HEADS": num_heads,
        "HEAD_DIM": qkv_channels // (3 * num_heads),
        "HEIGHT": layout.window_size[0],
        "WIDTH": layout.window_size[1],
        "PRECISION": get_dot_precision(qkv),
    }


@add_stream_axis
def _launch_forward(qkv: Array, qkv_bias: Array, table: Array, *, layout: WindowLayout) -> Array:
    inputs, options = _plan_launch(qkv, table, layout, FORWARD_CONFIG)
    out_type = jax.ShapeDtypeStruct((*qkv.shape[:-1], qkv.shape[-1] // 3), qkv.dtype)
    return launch_kernel(_attention_forward_kernel, qkv, qkv_bias, table, *inputs, out_type=out_type, **options)


@add_stream_axis
def _launch_backward(
    output_grad: Array, qkv: Array, qkv_bias: Array, table: Array, *, layout: WindowLayout
) -> tuple[Array, Array, Array]:
    inputs, options = _plan_launch(qkv, table, layout, BACKWARD_CONFIG)
    stream_count, num_heads, head_dim, side = len(qkv), options["HEADS"], options["HEAD_DIM"], OFFSETS.value
    partial_count = math.prod(options["grid"][:2]) // num_heads
    out_type = qkv, describe_float32(stream_count, partial_count, num_heads, 2 * head_dim + side * side)
    qkv_grad, partials = launch_kernel(
        _attention_backward_kernel, output_grad, qkv, qkv_bias, table, *inputs, out_type=out_type, **options
    )
    query_grad, value_grad, table_grad = jnp.split(partials.sum(axis=1), [head_dim, 2 * head_dim], axis=-1)
    qkv_bias_grad = jnp.stack([query_grad, jnp.zeros_like(query_grad), value_grad], axis=1)
    rows, columns = (slice(MAX_WINDOW_SIZE - size, MAX_WINDOW_SIZE + size - 1) for size in layout.window_size)
    table_grad = table_grad.reshape(stream_count, num_heads, side, side)[:, :, rows, columns]
    return qkv_grad, qkv_bias_grad.reshape(qkv_bias.shape), jnp.moveaxis(table_grad, 1, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def attend_windows(
    qkv: Float[Array, "batch tokens 3*channels"], qkv_bias: Array, table: Array, layout: WindowLayout
) -> Float[Array, "batch tokens channels"]:
    """`qkv` is in raster order, and does not include `qkv_bias`."""
    return _launch_forward(qkv, qkv_bias, table, layout=layout)


attend_windows.defvjp(
    lambda qkv, qkv_bias, table, layout: (attend_windows(qkv, qkv_bias, table, layout), (qkv, qkv_bias, table)),
    lambda layout, saved, output_grad: _launch_backward(output_grad, *saved, layout=layout),
)
