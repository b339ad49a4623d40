"""The fusions, which combine the features of the streams into one vector."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from swin_flax.core.errors import UserError
from swin_flax.core.registry import Decorated, Registry, select_arguments
from swin_flax.models.adapters import ModuleAdapter, get_example_shape
from swin_flax.models.attention import SelfAttention
from swin_flax.models.initializer import Initializer

NUM_HEADS = 8
StreamFeatures = Float[Array, "batch streams in_features"]
FusedFeatures = Float[Array, "batch features"]

FUSIONS: Registry[Callable[..., Any]] = Registry(
    "fusion",
    "a function, or an nnx.Module with __init__(stream_count, in_features, *, rngs), that maps features of shape "
    "(batch, streams, in_features) to (batch, out_features)",
)


def register_fusion(name: str) -> Callable[[Decorated], Decorated]:
    """Returns a decorator that makes a fusion available as `model.fusion=name`.

    It decorates a function, or an `nnx.Module` class with `__init__(stream_count, in_features, *, rngs)`. Either maps
    features of shape (batch, streams, in_features), with the streams in alphabetical order, to (batch, out_features).
    """
    return FUSIONS.register(name)


@register_fusion("sum")
def sum_streams(features: StreamFeatures) -> FusedFeatures:
    return features.sum(axis=1)


@register_fusion("concat")
def concatenate_streams(features: StreamFeatures) -> FusedFeatures:
    return features.reshape(-1, math.prod(features.shape[1:]))


@register_fusion("attention")
class AttentionFusion(nnx.Module):
    def __init__(self, in_features: int, init: Initializer) -> None:
        self.attention = SelfAttention(in_features, math.gcd(in_features, NUM_HEADS), init)
        self.num_features = in_features

    def __call__(self, features: StreamFeatures, key: PRNGKeyArray | None = None) -> FusedFeatures:
        return self.attention(features).mean(axis=1)


class RegisteredFusion(nnx.Module):
    """A registered function or plain NNX module, with the feature count of its output."""

    def __init__(self, name: str, stream_count: int, in_features: int, rngs: nnx.Rngs | None) -> None:
        self.registration = registration = FUSIONS.resolve(name)
        is_module = isinstance(registration.component, type) or select_arguments(registration.component, rngs=rngs)
        self.adapter = ModuleAdapter(registration, stream_count, in_features, rngs=rngs) if is_module else None
        if self.adapter is None:
            inputs = jax.ShapeDtypeStruct((stream_count + 1, stream_count, in_features), jnp.float32)
            shape = get_example_shape(registration, inputs, jax.eval_shape(lambda x: self(x), inputs))
        else:
            shape = self.adapter.trace_output(stream_count, in_features)
        with registration.translate_errors():
            if len(shape) != 1:
                raise UserError(f"its output has the shape {('batch', *shape)}")
        self.num_features = shape[0]

    def __call__(self, features: StreamFeatures, key: PRNGKeyArray | None = None) -> FusedFeatures:
        if self.adapter is not None:
            return self.adapter(features, key)
        with self.registration.translate_errors():
            return self.registration.component(features)


def build_fusion(
    name: str, stream_count: int, in_features: int, init: Initializer, rngs: nnx.Rngs | None
) -> AttentionFusion | RegisteredFusion:
    """Built-in layers declare their tensors in `init`, and plugins draw theirs from `rngs`."""
    if FUSIONS.resolve(name).component is AttentionFusion:
        return AttentionFusion(in_features, init)
    return RegisteredFusion(name, stream_count, in_features, rngs)
