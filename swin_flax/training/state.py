"""The training state, as flat dictionaries of arrays, and the abstract classifier to which they bind."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike

from swin_flax.core.errors import UserError
from swin_flax.models.adapters import Buffer
from swin_flax.models.architecture import Architecture
from swin_flax.models.classifier import Classifier
from swin_flax.models.layers import set_ops
from swin_flax.ops.reference import REFERENCE_OPS, Ops
from swin_flax.weights.tensors import get_state_dict, load_state_dict

Tensors = dict[str, Any]


class TrainState(NamedTuple):
    """The field names are checkpoint keys."""

    params: Tensors
    statistics: Tensors  # Of BatchNorm, in the stages that train.
    frozen: Tensors  # Never differentiated, so they need no backward pass and no optimizer state.
    optimizer: optax.OptState
    average: Tensors  # EMA or SWA of `params`; empty without averaging.


def map_state_dicts(function: Callable[[Tensors], Tensors], state: TrainState) -> TrainState:
    """Applies `function` to each state dict in `state`, those of the optimizer's moments included."""
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, dict) else node, state, is_leaf=lambda n: isinstance(n, dict)
    )


class Network:
    """An abstract classifier, and the partition of its tensors into trainable and frozen."""

    def __init__(
        self,
        architecture: Architecture,
        dtype: DTypeLike,
        freeze: int | str = 0,
        remat: bool = False,
        *,
        stacked: bool = False,
    ) -> None:
        self.architecture = architecture
        self._model = Classifier(architecture, rngs=None, dtype=dtype, remat=remat)
        if stacked:
            self._model.stack_encoders()
        self._model.train()
        frozen_ids = {id(node) for _, node in nnx.iter_graph(self._model) if isinstance(node, Buffer)}
        for encoder in self._model.encoders.values():
            stages = encoder.get_stage_modules()
            frozen_count = len(stages) if isinstance(freeze, str) else freeze
            if frozen_count > len(stages):
                raise UserError(f"model.freeze is {freeze}, but {architecture.backbone} has {len(stages)} stages.")
            for module in (module for stage in stages[:frozen_count] for module in stage):
                module.eval()  # A frozen BatchNorm also keeps its statistics.
                frozen_ids |= {id(node) for _, node in nnx.iter_graph(module)}
        self.shapes = get_state_dict(self._model)
        self._frozen = set(get_state_dict(nnx.state(self._model, lambda _, variable: id(variable) in frozen_ids)))
        self._params = set(get_state_dict(nnx.state(self._model, nnx.Param)))

    def bind(self, tensors: Mapping[str, Any], *, training: bool, ops: Ops = REFERENCE_OPS) -> Classifier:
        model = nnx.clone(self._model)
        load_state_dict(model, tensors)
        set_ops(model, ops)
        if not training:
            model.eval()
        return model

    def select_statistics(self, tensors: Mapping[str, Any]) -> Tensors:
        return {name: tensors[name] for name in tensors if name not in self._params and name not in self._frozen}

    def create_initial_state(
        self, tensors: Tensors, optimizer: optax.GradientTransformation, averaging: bool
    ) -> TrainState:
        params = {name: tensors[name] for name in sorted(self._params - self._frozen)}
        frozen = {name: tensors[name] for name in sorted(self._frozen)}
        average = jax.tree.map(jnp.copy, params) if averaging else {}
        return TrainState(params, self.select_statistics(tensors), frozen, optimizer.init(params), average)

    def count_parameters(self) -> tuple[int, int]:
        """Returns the total count, and the trainable count."""
        sizes = {name: math.prod(self.shapes[name].shape) for name in self._params}
        return sum(sizes.values()), sum(size for name, size in sizes.items() if name not in self._frozen)
