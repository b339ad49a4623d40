import types

import jax
import numpy as np
import pytest
from flax import nnx

import swin_flax
from swin_flax.core.errors import UserError
from swin_flax.ops import selection
from swin_flax.ops.selection import select_ops


def make_device(platform, compute_capability=None):
    return types.SimpleNamespace(platform=platform, compute_capability=compute_capability, device_kind="test GPU")


@pytest.fixture(autouse=True)
def without_triton(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(selection, "find_spec", lambda name: None)


@pytest.mark.parametrize(
    ("device", "expected"),
    [(make_device("cpu"), "CPU"), (make_device("tpu"), "reference"), (make_device("gpu", "9.0"), "reference")],
)
def test_auto_selects_ops_by_platform(device, expected):
    assert select_ops("auto", "bfloat16", device=device).name == expected
    assert select_ops("reference", "bfloat16", device=device).name == "reference"


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        (make_device("cpu"), "needs an NVIDIA GPU, and JAX runs on platform=cpu"),
        (make_device("gpu", "gfx942"), "needs an NVIDIA GPU"),
        (make_device("gpu", "7.5"), "test GPU has 7.5"),
        (make_device("gpu", "9.0"), "jax_triton is not installed"),
    ],
)
def test_triton_error_names_cause(device, cause):
    with pytest.raises(UserError, match=cause):
        select_ops("triton", "bfloat16", device=device)


def test_create_backbone_rejects_unknown_kernels():
    with pytest.raises(UserError, match="kernels='cuda' is not one of auto, reference, triton"):
        swin_flax.create_backbone("swin_test", 8, kernels="cuda")


def test_reference_backbone_supports_jvp():
    backbone = swin_flax.create_backbone("swin_test", (20, 24), kernels="reference")
    x, tangent = np.random.default_rng(0).standard_normal((2, 1, 20, 24, 3), np.float32)

    @nnx.jit
    def differentiate(model):
        return jax.jvp(model, (x,), (tangent,))[1], (model(x + 0.01 * tangent) - model(x - 0.01 * tangent)) / 0.02

    actual, expected = differentiate(backbone)
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["swin_test", "eye_net"])
def test_reference_float32_requests_full_precision(name):
    backbone = swin_flax.create_backbone(name, 16, kernels="reference")
    program = nnx.jit(lambda model, x: model(x)).lower(backbone, np.zeros((1, 16, 16, 3), np.float32)).as_text()
    matmuls = [line for line in program.splitlines() if "dot_general" in line or "stablehlo.convolution" in line]
    assert {"HIGHEST" in line for line in matmuls} == {True}
