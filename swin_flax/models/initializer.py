"""Initial weights from one random draw.

XLA compiles a separate generator for every draw, which takes most of a minute for a model of hundreds of tensors. So
layers only declare their tensors, and `initialize_variables` slices them all from one vector. A model that
loads its weights stays abstract until then.
"""

import functools
import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

VariableType = TypeVar("VariableType", bound=nnx.Variable)


class _Normal(NamedTuple):
    shape: tuple[int, ...]
    mean: float
    std: float


class Initializer:
    def __init__(self) -> None:
        self._declared: list[tuple[nnx.Variable, _Normal]] = []

    def create_param(self, *shape: int, mean: float = 0.0, std: float = 0.0) -> nnx.Param:
        return self._declare_variable(nnx.Param, _Normal(shape, mean, std))

    def create_batch_stat(self, *shape: int, value: float) -> nnx.BatchStat:
        return self._declare_variable(nnx.BatchStat, _Normal(shape, value, 0.0))

    def initialize_variables(self, rngs: nnx.Rngs) -> None:
        variables, normals = zip(*self._declared, strict=True)
        for variable, value in zip(variables, _draw_values(rngs.params(), normals), strict=True):
            variable.set_value(value)

    def _declare_variable(self, variable_type: type[VariableType], normal: _Normal) -> VariableType:
        variable = variable_type(jax.ShapeDtypeStruct(normal.shape, jnp.float32))
        self._declared.append((variable, normal))
        return variable


@functools.partial(jax.jit, static_argnums=1)
def _draw_values(key: PRNGKeyArray, normals: tuple[_Normal, ...]) -> list[Array]:
    sizes = [math.prod(normal.shape) for normal in normals if normal.std]
    # The barrier keeps XLA from copying the generator into every slice.
    noise = jax.lax.optimization_barrier(jax.random.normal(key, (sum(sizes),)))
    slices = iter(jax.lax.split(noise, sizes) if sizes else [])
    return [
        mean + std * next(slices).reshape(shape) if std else jnp.full(shape, mean, jnp.float32)
        for shape, mean, std in normals
    ]
