"""A cuBLAS matmul whose kernel gradient is split along the rows, so that it occupies the whole GPU."""

import jax
import jax.numpy as jnp
import triton
from jaxtyping import Array, Float

from swin_flax.ops.gpu.launch import MULTIPROCESSOR_COUNT, add_stream_axis
from swin_flax.ops.reference import REFERENCE_OPS, Tokens

TILE_SIZE = 128
MIN_ROWS_PER_SPLIT = 256


@add_stream_axis
def compute_kernel_grad(x: Array, output_grad: Array) -> Float[Array, "inputs outputs"]:
    """`x.T @ output_grad` in float32. The result has few tiles, and the contracted axis has all the tokens."""
    stream_count, input_count, output_count = len(x), x.shape[-1], output_grad.shape[-1]
    row_count = x.size // (stream_count * input_count)
    tile_count = stream_count * triton.cdiv(input_count, TILE_SIZE) * triton.cdiv(output_count, TILE_SIZE)
    max_splits = max(1, min(MULTIPROCESSOR_COUNT // tile_count, row_count // MIN_ROWS_PER_SPLIT))
    split_count = max(count for count in range(1, max_splits + 1) if row_count % count == 0)
    partials = jnp.einsum(
        "sri,sro->sio",
        *(array.reshape(stream_count * split_count, row_count // split_count, -1) for array in (x, output_grad)),
        precision=REFERENCE_OPS.get_precision(x),
        preferred_element_type=jnp.float32,
    )
    return partials.reshape(stream_count, split_count, input_count, output_count).sum(axis=1)


@jax.custom_vjp
def matmul(x: Tokens, kernel: Float[Array, "inputs outputs"]) -> Tokens:
    return REFERENCE_OPS.matmul(x, kernel)


def _compute_forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    kernel = kernel.astype(x.dtype)
    return REFERENCE_OPS.matmul(x, kernel), (x, kernel)


def compute_matmul_grads(saved: tuple[Array, Array], output_grad: Array) -> tuple[Array, Array]:
    """The gradients of `x @ kernel`, for `saved = (x, kernel)`."""
    x, kernel = saved
    return REFERENCE_OPS.matmul(output_grad, kernel.T), compute_kernel_grad(x, output_grad)


matmul.defvjp(_compute_forward, compute_matmul_grads)
