"""Every kernel against the reference, in outputs and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import swin_flax
from swin_flax.core.errors import UserError
from swin_flax.ops.gpu import attention, layer_norm, mlp
from swin_flax.ops.gpu.triton_ops import TritonOps
from swin_flax.ops.gpu.verification import (
    TOLERANCES,
    KernelCase,
    build_attention_case,
    build_layer_norm_case,
    build_mlp_case,
    measure_error,
    verify_kernels,
)
from swin_flax.ops.reference import Residual

CASES = {
    "attention": build_attention_case((7, 14), 64, 2, shifted=False),
    "attention, shifted": build_attention_case((14, 14), 32, 1, shifted=True),
    "attention, shifted and padded": build_attention_case((10, 9), 32, 2, shifted=True),
    "attention, non-square window": build_attention_case((3, 12), 64, 1, shifted=True),
    "attention, one token": build_attention_case((1, 1), 128, 4, shifted=False),
    "attention, 64 tokens": build_attention_case((8, 16), 32, 1, shifted=True, window_size=8),
    "layer norm, residual": build_layer_norm_case(45, 96, None),
    "layer norm, stochastic depth": build_layer_norm_case(5, 1024, (0.0, 1.25)),
    "layer norm, no branch": KernelCase(
        lambda ops, x, *parameters: ops.add_and_normalize(Residual(x), *parameters, 1e-5), [(2, 9, 192)], [(192,)] * 2
    ),
    "layer norm, no sum": KernelCase(
        lambda ops, *inputs: ops.apply_layer_norm(*inputs, 1e-6), [(3, 1, 1536)], [(1536,)] * 2
    ),
    "MLP, fused and recomputed": build_mlp_case(70, 96),
    "MLP, saved derivative": build_mlp_case(3, 256),
    "matmul, split gradient": KernelCase(lambda ops, *inputs: ops.matmul(*inputs), [(2, 400, 48)], [(48, 32)]),
}


@pytest.fixture(autouse=True)
def small_grids(monkeypatch):
    """Makes each program loop over several images or tiles, as at full size."""
    for module in (attention, layer_norm):
        monkeypatch.setattr(module, "MULTIPROCESSOR_COUNT", 0)


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_reference_in_float32(name):
    assert measure_error(CASES[name], TritonOps(), np.float32) < TOLERANCES["float32"] / 10


@pytest.mark.parametrize("name", ["attention, shifted and padded", "layer norm, residual", "MLP, fused and recomputed"])
def test_kernel_matches_reference_in_half_precision(name, half_dtype):
    assert 0 < measure_error(CASES[name], TritonOps(), jnp.dtype(half_dtype)) < TOLERANCES[half_dtype] / 2


@pytest.mark.parametrize("shared_parameters", [False, True])
@pytest.mark.parametrize(
    "name", ["attention, non-square window", "layer norm, stochastic depth", "MLP, saved derivative"]
)
def test_vmap_matches_reference(name, shared_parameters):
    function, activation_shapes, parameter_shapes = CASES[name]

    def apply_to_streams(ops, *inputs):
        activations, parameters = inputs[: len(activation_shapes)], inputs[len(activation_shapes) :]
        if not shared_parameters:
            parameters = [jnp.stack([parameter, jnp.flip(parameter)]) for parameter in parameters]
        map_streams = jax.vmap(lambda a, p: function(ops, *a, *p), in_axes=(0, None if shared_parameters else 0))
        return map_streams(activations, parameters)

    case = KernelCase(apply_to_streams, [(2, *shape) for shape in activation_shapes], parameter_shapes)
    assert measure_error(case, TritonOps(), np.float32) < TOLERANCES["float32"] / 10


def test_large_window_uses_reference():
    case = build_attention_case((12, 12), 32, 1, shifted=False, window_size=12)
    assert measure_error(case, TritonOps(), np.float32) < TOLERANCES["float32"] / 10


def test_verify_kernels_rejects_wrong_gradient(monkeypatch):
    compute_kernel_grad = mlp.compute_kernel_grad
    monkeypatch.setattr(mlp, "compute_kernel_grad", lambda *arrays: 1.01 * compute_kernel_grad(*arrays))
    with pytest.raises(UserError, match=r"kernel for MLP .* differs from the reference by 0.01.*kernels=reference"):
        verify_kernels.__wrapped__(np.dtype(np.float32))


def test_verify_kernels_reports_launch_failure(monkeypatch):
    monkeypatch.setattr(attention, "launch_kernel", lambda *_, **__: 1 / 0)
    with pytest.raises(UserError, match="kernel for window attention failed: division by zero"):
        verify_kernels.__wrapped__(np.dtype(np.float32))


def test_create_backbone_uses_selected_kernels():
    images = np.random.default_rng(0).standard_normal((2, 20, 36, 3), np.float32)
    backbones = [swin_flax.create_backbone("swin_nano", (20, 36), kernels=name) for name in ("triton", "reference")]
    assert [backbone.stages[0].blocks[0].attn.ops.name for backbone in backbones] == ["Triton", "reference"]
    np.testing.assert_allclose(*(nnx.jit(lambda model: model(images))(backbone) for backbone in backbones), atol=1e-5)
