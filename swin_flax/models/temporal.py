"""Causal models of a window of feature rows, by name. Output t of each depends only on the rows up to t."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from swin_flax.core.errors import UserError
from swin_flax.core.registry import Decorated, Registry
from swin_flax.models.adapters import Buffer, ModuleAdapter
from swin_flax.models.architecture import Architecture
from swin_flax.models.attention import SelfAttention, TransformerBlock
from swin_flax.models.backbone import Backbone, BackboneOptions
from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import LayerNorm, Linear, OpsModule
from swin_flax.ops.recurrence import apply_gru
from swin_flax.ops.reference import Residual

Rows = Float[Array, "batch window dim"]
NUM_HEADS = 2
_MASKED_LOGIT = -1e9
_MAX_Z_SCORE = 1e6

TEMPORAL_MODELS: Registry[Callable[..., Any]] = Registry(
    "temporal_model",
    "an nnx.Module with __init__(dim, *, rngs), whose __call__ maps rows of shape (batch, window, dim) to outputs of "
    "the same shape",
)


def register_temporal_model(name: str) -> Callable[[Decorated], Decorated]:
    """Returns a decorator that makes a module available as `model.temporal=name`.

    It decorates an `nnx.Module` class with `__init__(dim, *, rngs)` and optionally the keyword parameters `window`
    and `depth`. The module maps projected rows of shape (batch, window, dim) to outputs of the same shape.
    """
    return TEMPORAL_MODELS.register(name)


@register_temporal_model("mean")
class RowMlp(OpsModule):
    """The control. Each row is transformed alone and the outputs are averaged, so order has no effect."""

    def __init__(self, dim: int, window: int, depth: int, init: Initializer) -> None:
        super().__init__()
        self.layers = nnx.List([Linear(dim, dim, init, std=dim**-0.5) for _ in range(depth)])

    def __call__(self, x: Rows) -> Rows:
        for layer in self.layers:
            x = x + jax.nn.relu(layer(x))
        return x


class GruLayer(nnx.Module):
    def __init__(self, dim: int, init: Initializer) -> None:
        self.input, self.hidden = (Linear(dim, 3 * dim, init, std=(3 * dim) ** -0.5) for _ in range(2))

    def __call__(self, x: Float[Array, "window batch dim"]) -> Float[Array, "window batch dim"]:
        assert self.hidden.bias is not None
        return apply_gru(self.input(x), self.hidden.kernel[...], self.hidden.bias[...])


@register_temporal_model("gru")
class Gru(nnx.Module):
    def __init__(self, dim: int, window: int, depth: int, init: Initializer) -> None:
        self.layers = nnx.List([GruLayer(dim, init) for _ in range(depth)])

    def __call__(self, x: Rows) -> Rows:
        x = x.swapaxes(0, 1)
        for layer in self.layers:
            x = layer(x)
        return x.swapaxes(0, 1)


@register_temporal_model("tcn")
class TemporalConvNet(nnx.Module):
    """Residual causal convolutions of 3 taps. Dilations triple until they cover the window, `depth` times over."""

    def __init__(self, dim: int, window: int, depth: int, init: Initializer) -> None:
        self.dilations = tuple(3**power for power in range(window.bit_length()) if 3**power < max(window, 2)) * depth
        self.norms = nnx.List([LayerNorm(dim, init) for _ in self.dilations])
        self.layers = nnx.List([Linear(3 * dim, dim, init, std=(3 * dim) ** -0.5) for _ in self.dilations])

    def __call__(self, x: Rows) -> Rows:
        window = x.shape[1]
        for dilation, norm, layer in zip(self.dilations, self.norms, self.layers, strict=True):
            padded = jnp.pad(norm(x), ((0, 0), (2 * dilation, 0), (0, 0)))
            taps = [padded[:, tap * dilation : tap * dilation + window] for tap in range(3)]
            x = x + jax.nn.relu(layer(jnp.concatenate(taps, axis=-1)))
        return x


class CausalAttention(SelfAttention):
    """Attention to earlier rows, with a penalty that is linear in their distance (ALiBi; Press et al., 2022)."""

    def attend(self, x: Rows) -> Rows:
        distances = np.subtract.outer(*[np.arange(x.shape[1], dtype=np.float32)] * 2)
        slopes = np.geomspace(1, 1 / x.shape[1], self.num_heads, dtype=np.float32)[:, None, None]
        bias = np.where(distances >= 0, -slopes * distances, _MASKED_LOGIT)
        return self.ops.apply_attention(self.qkv(x), self.num_heads, jnp.asarray(bias))


@register_temporal_model("transformer")
class CausalTransformer(OpsModule):
    def __init__(self, dim: int, window: int, depth: int, init: Initializer) -> None:
        super().__init__()
        self.position_embedding = init.create_param(window, dim, std=0.2)
        num_heads = math.gcd(dim, NUM_HEADS)
        self.blocks = nnx.List(
            [TransformerBlock(dim, CausalAttention(dim, num_heads, init), 0.0, init) for _ in range(depth)]
        )

    def __call__(self, x: Rows) -> Rows:
        residual = Residual(x + self.position_embedding[...].astype(x.dtype))
        for block in self.blocks:
            residual = block(residual, (None, None))
        return self.ops.add_residual(residual)


class TemporalEncoder(Backbone):
    """Normalizes and projects a window's rows, applies a temporal model, and pools its outputs.

    The input has raw feature values, with NaN for unknown ones. `center` and `scale` are the training split's.
    """

    has_feature_map = False

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs | None, dtype: DTypeLike) -> None:
        sequence = architecture.sequence
        assert sequence is not None
        window, feature_count, dim = sequence.window, len(sequence.features), sequence.dim
        options = BackboneOptions(architecture.backbone, (window, feature_count), jnp.dtype(dtype), 0.0, False)
        super().__init__(options, min_side=1)
        registration, init = TEMPORAL_MODELS.resolve(architecture.backbone), Initializer()
        self.center, self.scale = (
            Buffer(np.zeros(feature_count, np.float32)),
            Buffer(np.ones(feature_count, np.float32)),
        )
        self.projection = Linear(feature_count, dim, init, std=feature_count**-0.5)
        self.unknown_projection = Linear(feature_count, dim, init, bias=False, std=0.0)
        self.is_ordered = registration.component is not RowMlp
        self.num_features = 2 * dim if self.is_ordered else dim
        if registration.is_built_in:
            self.model = registration.component(dim, window, sequence.depth, init)
        else:
            self.model = ModuleAdapter(registration, dim, rngs=rngs, window=window, depth=sequence.depth)
            shape = self.model.trace_output(window, dim)
            with registration.translate_errors():
                if shape != (window, dim):
                    raise UserError(f"it maps the shape {('batch', window, dim)} to {('batch', *shape)}")
        if rngs is not None:
            init.initialize_variables(rngs)

    def get_stage_modules(self) -> list[list[nnx.Module]]:
        return [[self.projection, self.unknown_projection], [self.model]]

    def forward_features(self, images: Float[Array, "batch window features"], key: PRNGKeyArray | None = None) -> Rows:
        is_known = images == images
        z = jnp.where(is_known, (images - self.center[...]) / self.scale[...], 0)
        # Linear near the median and logarithmic in the tails, so that an outlier does not saturate the model.
        z = jnp.sign(z) * jnp.log(1 + jnp.minimum(jnp.abs(z), _MAX_Z_SCORE))
        dtype = self.options.dtype
        x = self.projection(z.astype(dtype)) + self.unknown_projection(1 - is_known.astype(dtype))
        return self.model(x, key) if isinstance(self.model, ModuleAdapter) else self.model(x)

    def pool_features(self, activations: Rows, key: PRNGKeyArray | None = None) -> Float[Array, "batch features"]:
        """The mean output summarizes the window, and the last output describes the labeled row."""
        mean = activations.mean(axis=1)
        return jnp.concatenate([mean, activations[:, -1]], axis=-1) if self.is_ordered else mean
