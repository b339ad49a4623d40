"""Runs the Triton kernels in Triton's interpreter or, with SWIN_FLAX_TEST_GPU=1, on a GPU: `make test-kernels`."""

import importlib.util
import os

import pytest

ON_GPU = os.environ.get("SWIN_FLAX_TEST_GPU") == "1"
if not importlib.util.find_spec("jax_triton"):
    collect_ignore_glob = ["*"]
elif ON_GPU:
    os.environ |= {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
else:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def half_dtype():
    """The interpreter has no bfloat16. float16 takes the same branches of the kernels."""
    return "bfloat16" if ON_GPU else "float16"
