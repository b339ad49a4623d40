"""Resolves the `kernels` setting to an implementation of the ops."""

import os
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from swin_flax.core.errors import UserError
from swin_flax.ops import KERNEL_CHOICES
from swin_flax.ops.cpu import CpuOps
from swin_flax.ops.reference import REFERENCE_OPS, Ops

MIN_COMPUTE_CAPABILITY = 8.0  # Older GPUs have no bfloat16 tensor cores.
# `auto` selects Triton only on the architectures where the benchmark has shown it to be correct and faster.
MEASURED_COMPUTE_CAPABILITIES: tuple[float, ...] = ()


def select_ops(
    kernels: str, dtype: DTypeLike, *, is_transformer: bool = True, device: Any = None, mesh: Mesh | None = None
) -> Ops:
    """Returns the ops for a model. Triton kernels are first compared with the reference on the device.

    Args:
        kernels: One of `KERNEL_CHOICES`.
        dtype: The dtype of the activations.
        is_transformer: Whether the model has any op with a Triton kernel.
        device: The target device. Defaults to the first local device.
        mesh: The mesh over which batches are sharded, if any.

    Raises:
        UserError: If `kernels` is unknown, or is "triton" and the kernels cannot run or differ from the reference.
    """
    if kernels not in KERNEL_CHOICES:
        raise UserError(f"kernels={kernels!r} is not one of {', '.join(KERNEL_CHOICES)}.")
    device = device or jax.local_devices()[0]
    if kernels == "auto" and device.platform == "cpu":
        return CpuOps()
    if kernels == "auto":
        is_faster = is_transformer and jnp.dtype(dtype) == jnp.bfloat16
        is_measured = _get_compute_capability(device) in MEASURED_COMPUTE_CAPABILITIES
        kernels = "triton" if is_faster and is_measured and not _find_triton_obstacle(device, dtype) else "reference"
    if kernels == "reference":
        return REFERENCE_OPS
    if obstacle := _find_triton_obstacle(device, dtype):
        raise UserError(f"kernels=triton cannot run: {obstacle}. kernels=auto runs on any device.")
    from swin_flax.ops.gpu.triton_ops import TritonOps
    from swin_flax.ops.gpu.verification import verify_kernels

    verify_kernels(jnp.dtype(dtype))
    return TritonOps(mesh)


def select_inference_ops(kernels: str, is_transformer: bool) -> tuple[Ops, DTypeLike]:
    """The ops and dtype for a trained model: bfloat16 with Triton on a GPU, as in training, and otherwise float32."""
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    ops = select_ops(kernels, dtype, is_transformer=is_transformer)
    return ops, jnp.float32 if ops == REFERENCE_OPS else dtype


def get_compiler_options(platform: str, *, deterministic: bool = True) -> dict[str, Any]:
    """XLA options for `jax.jit`, which affect no other program of the process.

    Args:
        platform: The `platform` of the target device.
        deterministic: On a GPU, whether to exclude atomic reductions and autotuning, whose results vary between runs.
    """
    if platform != "gpu":
        return {}
    return {"xla_gpu_enable_triton_gemm": False, "xla_gpu_deterministic_ops": deterministic}


def _get_compute_capability(device: Any) -> float | None:
    """None unless `device` is an NVIDIA GPU. An AMD GPU reports a name such as gfx942."""
    capability = device.compute_capability if device.platform == "gpu" else ""
    return float(capability) if capability[:1].isdigit() else None


def _find_triton_obstacle(device: Any, dtype: DTypeLike) -> str | None:
    capability, is_interpreted = _get_compute_capability(device), os.environ.get("TRITON_INTERPRET") == "1"
    if is_interpreted and jnp.dtype(dtype) == jnp.bfloat16:
        return "TRITON_INTERPRET=1 selects Triton's interpreter, which does not support dtype=bfloat16"
    if not is_interpreted and capability is None:
        return f"it needs an NVIDIA GPU, and JAX runs on platform={device.platform}"
    if not is_interpreted and capability is not None and capability < MIN_COMPUTE_CAPABILITY:
        return f"it needs compute capability {MIN_COMPUTE_CAPABILITY}, and {device.device_kind} has {capability}"
    if not find_spec(package := "triton" if is_interpreted else "jax_triton"):
        return f'{package} is not installed. On Python 3.12 or newer, `pip install ".[cuda]"` installs it'
    return None
