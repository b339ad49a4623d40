"""Calls Triton kernels from JAX, on a GPU or in Triton's interpreter."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import triton
from jaxtyping import Array

# Grids are sized for an H100. The count is a constant, so that sums have the same order on every GPU.
MULTIPROCESSOR_COUNT = 132
IS_INTERPRETED = triton.knobs.runtime.interpret
# Stands for an optional output that a kernel does not write.
UNUSED_OUTPUT = jax.ShapeDtypeStruct((1,), jnp.float32)


def launch_kernel(kernel: Any, *inputs: Any, out_type: Any, grid: tuple[int, ...], **options: Any) -> Any:
    """Runs `kernel` on `inputs`, followed by one new buffer for each leaf of `out_type`.

    Args:
        kernel: A `triton.jit` function.
        inputs: Arrays and Python scalars.
        out_type: A pytree of objects with `shape` and `dtype`.
        grid: The number of programs along each axis.
        options: The kernel's constexpr parameters, `num_warps` and `num_stages`.
    """
    if IS_INTERPRETED:
        from swin_flax.ops.gpu.interpreter import interpret_kernel

        return interpret_kernel(kernel, inputs, out_type, grid, options)
    import jax_triton

    return jax_triton.triton_call(*inputs, kernel=kernel, out_type=out_type, grid=grid, **options)


def add_stream_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `jax.vmap` a single launch of a kernel, which is how stacked encoders run.

    Args:
        function: Its array inputs and outputs have a leading stream axis. Its keyword arguments are static.

    Returns:
        The same function on arrays without that axis. Under `jax.vmap`, the mapped axis is the stream axis.
    """

    @functools.wraps(function)
    def call_on_one_stream(*arrays: Array | None, **options: Any) -> Any:
        call = jax.custom_batching.custom_vmap(lambda *streams: function(*streams, **options))

        @call.def_vmap
        def call_batched(axis_size: int, is_batched: list[Any], *inputs: Any) -> tuple[Any, Any]:
            def merge_axes(x: Array, has_axis: bool) -> Array:
                return jax.lax.collapse(x if has_axis else jax.lax.broadcast(x, (axis_size,)), 0, 2)

            outputs = call(*jax.tree.map(merge_axes, list(inputs), is_batched))
            outputs = jax.tree.map(lambda x: x.reshape(axis_size, -1, *x.shape[1:]), outputs)
            return outputs, jax.tree.map(lambda _: True, outputs)

        return jax.tree.map(lambda x: x.squeeze(0), call(*jax.tree.map(lambda x: x[None], arrays)))

    return call_on_one_stream


def describe_float32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def get_dot_precision(x: Array) -> str:
    """Triton rounds float32 operands to TF32 unless `tl.dot` asks for IEEE arithmetic."""
    return "ieee" if x.dtype == jnp.float32 else "tf32"
