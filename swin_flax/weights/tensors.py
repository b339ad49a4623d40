"""A module's tensors as a flat dictionary, keyed by their paths joined with "/"."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from swin_flax.core.errors import UserError

MAX_LISTED_NAMES = 5


def get_state_dict(module_or_state: nnx.Module | nnx.State) -> dict[str, Any]:
    return {name: _get_value(leaf) for name, leaf in _get_leaves(module_or_state).items()}


def load_state_dict(module: nnx.Module, state_dict: Mapping[str, Any]) -> None:
    """Replaces every tensor of a module, which may be abstract. On an error the module is left as it was."""
    variables = _get_leaves(module)
    validate_shapes({name: variable.shape for name, variable in variables.items()}, state_dict)
    values = jax.device_put({name: state_dict[name].astype(variable.dtype) for name, variable in variables.items()})
    for name, variable in variables.items():
        variable.set_value(values[name])


def validate_shapes(expected: Mapping[str, Sequence[int]], tensors: Mapping[str, Any]) -> None:
    """Raises `UserError`, listing the tensors that are missing, unused or of another shape."""
    errors = {
        "Missing": [name for name in expected if name not in tensors],
        "Unused": [name for name in tensors if name not in expected],
        "Misshapen": [
            f"{name} is {np.shape(tensors[name])}, not {tuple(shape)}"
            for name, shape in expected.items()
            if name in tensors and np.shape(tensors[name]) != tuple(shape)
        ],
    }
    if sentences := [f"{category}: {_format_names(names)}." for category, names in errors.items() if names]:
        raise UserError(f"The weights do not fit the model. {' '.join(sentences)} Use weights of this architecture.")


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return "; ".join(names[:MAX_LISTED_NAMES]) + (f"; and {omitted_count} more" if omitted_count > 0 else "")


def _get_leaves(module_or_state: nnx.Module | nnx.State) -> dict[str, Any]:
    state = nnx.state(module_or_state) if isinstance(module_or_state, nnx.Module) else module_or_state
    return {"/".join(map(str, path)): leaf for path, leaf in nnx.to_flat_state(state)}


def _get_value(leaf: Any) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
