"""Converts state dicts between one encoder for each stream, and stacked encoders.

The stacked tensor `encoders/eyes+mouth/NAME` has a leading stream axis. It exists only in memory: checkpoints and
bundles hold `encoders/eyes/NAME` and `encoders/mouth/NAME`.
"""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

STREAM_SEPARATOR = "+"


def split_tensor_name(name: str) -> list[str]:
    """The names of the tensors that a stacked tensor holds. Any other tensor holds only itself."""
    if STREAM_SEPARATOR not in name:
        return [name]
    prefix, streams, suffix = name.split("/", 2)
    return [f"{prefix}/{stream}/{suffix}" for stream in streams.split(STREAM_SEPARATOR)]


def stack_tensors(tensors: Mapping[str, Any], stacked_names: Collection[str]) -> dict[str, Any]:
    """Builds each tensor of `stacked_names` whose parts are in `tensors`. NumPy arrays stay on the host."""
    stacked = dict(tensors)
    for name in stacked_names:
        if len(names := split_tensor_name(name)) > 1 and names[0] in tensors:
            parts = [stacked.pop(part) for part in names]
            stacked[name] = np.stack(parts) if isinstance(parts[0], np.ndarray) else jnp.stack(parts)
    return stacked


def unstack_tensors(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `stack_tensors`."""
    return {
        part: tensor if part == name else tensor[index]
        for name, tensor in tensors.items()
        for index, part in enumerate(split_tensor_name(name))
    }
