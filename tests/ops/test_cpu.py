"""The CPU ops, with their custom backward passes, against the reference and its automatic derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from swin_flax.ops.cpu import CpuOps
from swin_flax.ops.packing import pack_windows
from swin_flax.ops.reference import REFERENCE_OPS
from swin_flax.ops.windows import compute_window_layout

HEADS = [(3, 2, 2, 5, 4)] * 3
# The op's name, the shapes of its arrays, and its other arguments.
CASES = {
    "matmul": ("matmul", [(2, 3, 5), (5, 4)], ()),
    "matmul with few outputs": ("matmul", [(40, 9), (9, 2)], ()),
    "gelu": ("apply_gelu", [(7, 9)], ()),
    "layer norm": ("apply_layer_norm", [(7, 9), (9,), (9,)], (0.1,)),
    "attention": ("attend_heads", HEADS, (None,)),
    "attention with shared bias": ("attend_heads", [*HEADS, (1, 2, 5, 5)], ()),
    "attention with bias by window": ("attend_heads", [*HEADS, (2, 2, 5, 5)], ()),
    "depthwise convolution": ("convolve", [(2, 8, 11, 3), (3, 5, 1, 3)], (1, ((1, 1), (2, 2)), 3)),
    "strided depthwise convolution": ("convolve", [(2, 8, 11, 3), (3, 5, 1, 3)], (2, ((1, 1), (2, 2)), 3)),
    "unpadded depthwise convolution": ("convolve", [(2, 8, 11, 3), (3, 5, 1, 3)], (2, ((0, 0), (0, 0)), 3)),
}


def assert_matches_reference(name, shapes, arguments):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def compute_results(ops):
        @jax.jit
        def differentiate(*inputs):
            output, backward = jax.vjp(lambda *arrays: getattr(ops, name)(*arrays, *arguments), *inputs)
            return output, *backward(np.random.default_rng(1).standard_normal(output.shape, np.float32))

        return differentiate(*inputs)

    for actual, expected in zip(compute_results(CpuOps()), compute_results(REFERENCE_OPS), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", CASES)
def test_op_matches_reference(name):
    assert_matches_reference(*CASES[name])


@pytest.mark.parametrize(
    ("grid_size", "shifted", "is_packed"),
    [((8, 8), False, True), ((16, 9), True, True), ((3, 15), True, True), ((14, 7), True, False)],
)
def test_window_attention_matches_reference(grid_size, shifted, is_packed):
    layout = compute_window_layout(grid_size, 7, shifted=shifted)
    assert (pack_windows(layout) is not None) == is_packed
    shapes = (2, np.prod(grid_size), 4), (4, 12), (12,), (*layout.table_size, 2)
    assert_matches_reference("apply_window_attention", shapes, (layout,))


def test_bfloat16_matmul_rounds_only_its_inputs():
    rng = np.random.default_rng(0)
    x, kernel, cotangent = (rng.standard_normal(shape, np.float32) for shape in [(6, 40), (40, 9), (6, 9)])
    value, backward = jax.vjp(CpuOps(bfloat16_matmul=True).matmul, x, kernel)
    results = value, *backward(cotangent)
    x, kernel, cotangent = (array.astype(jnp.bfloat16).astype(np.float32) for array in (x, kernel, cotangent))
    for actual, expected in zip(results, (x @ kernel, cotangent @ kernel.T, x.T @ cotangent), strict=True):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, atol=1e-5)
