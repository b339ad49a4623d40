"""Compares every Triton kernel with the reference, on the device that will run it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
from jaxtyping import Array

from swin_flax.core.errors import UserError
from swin_flax.ops.gpu.triton_ops import TritonOps
from swin_flax.ops.reference import REFERENCE_OPS, Ops, Residual
from swin_flax.ops.windows import compute_window_layout

# The largest error that rounding explains, relative to the norm of an output or a gradient.
TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}


class KernelCase(NamedTuple):
    """`function(ops, *activations, *parameters)`, with the shapes of its inputs."""

    function: Callable[..., Any]
    activation_shapes: Sequence[tuple[int, ...]]
    parameter_shapes: Sequence[tuple[int, ...]]


def build_attention_case(
    grid_size: tuple[int, int], channels: int, num_heads: int, *, shifted: bool, window_size: int = 7
) -> KernelCase:
    layout = compute_window_layout(grid_size, window_size, shifted=shifted)
    return KernelCase(
        lambda ops, *inputs: ops.apply_window_attention(*inputs, layout),
        [(2, grid_size[0] * grid_size[1], channels)],
        [(channels, 3 * channels), (3 * channels,), (*layout.table_size, num_heads)],
    )


def build_layer_norm_case(token_count: int, channels: int, branch_scale: Sequence[float] | None) -> KernelCase:
    def normalize(ops: Ops, shortcut: Array, branch: Array, branch_bias: Array, scale: Array, bias: Array) -> Any:
        residual = Residual(shortcut, branch, branch_bias, None if branch_scale is None else jnp.array(branch_scale))
        return ops.add_and_normalize(residual, scale, bias, 1e-5)

    return KernelCase(normalize, [(2, token_count, channels)] * 2, [(channels,)] * 3)


def build_mlp_case(token_count: int, channels: int) -> KernelCase:
    parameter_shapes = [(channels, 4 * channels), (4 * channels,), (4 * channels, channels)]
    return KernelCase(lambda ops, *inputs: ops.apply_mlp(*inputs), [(2, token_count, channels)], parameter_shapes)


def measure_error(case: KernelCase, ops: Ops, dtype: Any) -> float:
    """The largest relative error of `ops` in `dtype` against the float32 reference, over outputs and gradients."""
    rng = np.random.default_rng(0)

    def draw_normal(shape: tuple[int, ...]) -> np.ndarray:
        return rng.standard_normal(shape, np.float32).astype(dtype).astype(np.float32)

    activations = [draw_normal(shape) for shape in case.activation_shapes]
    # Kernels are scaled to preserve the variance of their inputs.
    parameters = [draw_normal(shape) / (shape[0] ** 0.5 if len(shape) == 2 else 1) for shape in case.parameter_shapes]

    def evaluate(ops: Ops, dtype: Any, activations: list[Array], *parameters: Array) -> Any:
        outputs = case.function(ops, *(x.astype(dtype) for x in activations), *parameters)
        return jax.tree.map(lambda x: x.astype(jnp.float32), outputs)

    actual, expected = functools.partial(evaluate, ops, dtype), functools.partial(evaluate, REFERENCE_OPS, jnp.float32)
    cotangents = jax.tree.map(lambda x: draw_normal(x.shape), jax.eval_shape(expected, activations, *parameters))

    @jax.jit
    def compute_results(cotangents: Any, *inputs: Any) -> list[list[Array]]:
        results = []
        for function in (actual, expected):
            outputs, backward = jax.vjp(function, *inputs)
            # Inference can use another kernel than the forward pass of training.
            results.append(jax.tree.leaves((function(*inputs), outputs, backward(cotangents))))
        return results

    pairs = zip(*jax.device_get(compute_results(cotangents, activations, *parameters)), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.maximum(np.linalg.norm(b), 1) for a, b in pairs]))


@functools.cache
def verify_kernels(dtype: np.dtype) -> None:
    """Raises `UserError` unless every kernel matches the reference, forward and backward."""
    cases = {
        "window attention": build_attention_case((8, 12), 96, 3, shifted=True),
        "residual LayerNorm": build_layer_norm_case(72, 96, (0.5, 2.0)),
        "MLP (96 channels)": build_mlp_case(72, 96),
        "MLP (384 channels)": build_mlp_case(8, 384),
    }
    for name, case in cases.items():
        try:
            with jax.core.eval_context():  # A model may be built while another function is traced.
                error = measure_error(case, TritonOps(), dtype)
            problem = f"differs from the reference by {error:.2g}, above the tolerance {TOLERANCES[dtype.name]}"
        except Exception as failure:  # Triton, jax-triton and the CUDA driver each have their own exception types.
            error, problem = np.inf, f"failed: {str(failure).strip()[-300:]}"
        if not error <= TOLERANCES[dtype.name]:
            raise UserError(
                f"The Triton kernel for {name} {problem} (dtype={dtype.name}, {jax.local_devices()[0].device_kind}, "
                f"Triton {triton.__version__}, JAX {jax.__version__}). Set kernels=reference to run without Triton."
            )
