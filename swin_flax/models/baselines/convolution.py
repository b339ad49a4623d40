"""Convolution, BatchNorm and pooling with PyTorch's arithmetic."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import OpsModule

FeatureMaps = Float[Array, "batch rows columns channels"]


class Conv(OpsModule):
    """Pads by half the kernel on every side, unless `padded` is off. XLA's "SAME" differs when there is a stride."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: int | tuple[int, int],
        init: Initializer,
        *,
        stride: int = 1,
        padded: bool = True,
        bias: bool = False,
        groups: int = 1,
    ) -> None:
        super().__init__()
        size = (size, size) if isinstance(size, int) else size
        fan_in = math.prod(size) * in_channels // groups
        self.kernel = init.create_param(*size, in_channels // groups, out_channels, std=math.sqrt(2 / fan_in))
        self.bias = init.create_param(out_channels) if bias else None
        self.padding = tuple((side // 2 * padded,) * 2 for side in size)
        self.stride, self.groups = stride, groups

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        y = self.ops.convolve(x, self.kernel[...], self.stride, self.padding, self.groups)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


class BatchNorm(nnx.Module):
    """Under `jax.jit` the statistics are the global batch's, however it is sharded.

    Unlike Flax's, the running variance is the unbiased one, which is what pretrained weights hold.
    """

    def __init__(self, channels: int, init: Initializer, *, epsilon: float = 1e-5, scale: float = 1.0) -> None:
        self.scale = init.create_param(channels, mean=scale)
        self.bias = init.create_param(channels)
        self.mean = init.create_batch_stat(channels, value=0.0)
        self.var = init.create_batch_stat(channels, value=1.0)
        self.epsilon = epsilon
        self.momentum = 0.9
        self.use_running_average = False

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        x32 = x.astype(jnp.float32)
        mean, variance = (self.mean[...], self.var[...]) if self.use_running_average else self._update_statistics(x32)
        multiplier = self.scale[...] * jax.lax.rsqrt(variance + self.epsilon)
        return ((x32 - mean) * multiplier + self.bias[...]).astype(x.dtype)

    def _update_statistics(self, x: FeatureMaps) -> tuple[Array, Array]:
        mean, variance = x.mean(axis=(0, 1, 2)), x.var(axis=(0, 1, 2))
        count = math.prod(x.shape[:3])
        for running, observed in ((self.mean, mean), (self.var, variance * (count / max(count - 1, 1)))):
            running[...] = self.momentum * running[...] + (1 - self.momentum) * jax.lax.stop_gradient(observed)
        return mean, variance


@dataclasses.dataclass(frozen=True)
class MaxPool:
    size: int
    stride: int
    padding: int = 0

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        return nnx.max_pool(x, (self.size,) * 2, (self.stride,) * 2, [(self.padding,) * 2] * 2)


@dataclasses.dataclass(frozen=True)
class AveragePool(MaxPool):
    count_padding: bool = True

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        return nnx.avg_pool(x, (self.size,) * 2, (self.stride,) * 2, [(self.padding,) * 2] * 2, self.count_padding)
