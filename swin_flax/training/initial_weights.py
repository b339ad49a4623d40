"""The weights that a run starts from: random, ImageNet's, or another run's."""

import logging

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from swin_flax.core.errors import UserError
from swin_flax.models.architecture import Architecture
from swin_flax.models.classifier import Classifier
from swin_flax.models.registry import BACKBONES
from swin_flax.training.state import Tensors
from swin_flax.weights.bundle import read_tensors
from swin_flax.weights.metadata import read_info
from swin_flax.weights.pretrained import load_pretrained_weights
from swin_flax.weights.resize import resize_position_tables
from swin_flax.weights.tensors import get_state_dict, validate_shapes

logger = logging.getLogger(__name__)


def create_initial_weights(
    config: ConfigDict, architecture: Architecture, class_names: tuple[str, ...], buffers: Tensors | None = None
) -> Tensors:
    """`buffers` are tensors that the data determines. Those of `model.init_from` take precedence."""
    shapes = get_state_dict(Classifier(architecture, rngs=None))
    loaded: Tensors = {}
    if config.model.init_from:
        loaded = _load_from_bundle(config.model.init_from, architecture, class_names, shapes)
    elif config.model.pretrained:
        for encoder, size in architecture.encoder_sizes.items():
            weights = load_pretrained_weights(architecture.backbone, size, config.model.pretrained)
            loaded |= _add_prefix(f"encoders/{encoder}/", weights)
    random_encoders = any(name.startswith("encoders/") for name in shapes.keys() - loaded.keys())
    initialized = get_state_dict(Classifier(architecture, rngs=nnx.Rngs(config.seed), random_encoders=random_encoders))
    return jax.device_get(initialized | (buffers or {}) | loaded)


def _load_from_bundle(
    bundle: str, architecture: Architecture, class_names: tuple[str, ...], shapes: Tensors
) -> Tensors:
    """Returns the bundle's encoders, and its other modules if their shapes, classes and streams match."""
    info, stored = read_info(bundle), read_tensors(bundle)
    if info.architecture.backbone != architecture.backbone:
        raise UserError(f"model.init_from is a {info.architecture.backbone}, not a {architecture.backbone}.")
    sequences = info.architecture.sequence, architecture.sequence
    if len({sequence and sequence.features for sequence in sequences}) > 1:
        raise UserError("model.init_from reads other features than data.dir has. Prepare it with the same --features.")
    available = info.architecture.encoder_sizes
    loaded: Tensors = {}
    for encoder, size in architecture.encoder_sizes.items():
        if encoder not in available and len(available) > 1:
            raise UserError(f"model.init_from has no {encoder} encoder, only {', '.join(available)}.")
        source = encoder if encoder in available else next(iter(available))
        weights = _select_prefix(stored, f"encoders/{source}/")
        if not architecture.sequence and BACKBONES.resolve(architecture.backbone).is_built_in:
            weights = resize_position_tables(architecture.backbone, weights, available[source], size)
        validate_shapes(jax.tree.map(np.shape, _select_prefix(shapes, f"encoders/{encoder}/")), weights)
        loaded |= _add_prefix(f"encoders/{encoder}/", weights)
    is_same_task = info.class_names == class_names and info.architecture.streams.keys() == architecture.streams.keys()
    new_modules = []
    for module in sorted({name.split("/")[0] for name in shapes} - {"encoders"}):
        tensors = _select_prefix(stored, module)
        has_same_shapes = jax.tree.map(np.shape, tensors) == jax.tree.map(np.shape, _select_prefix(shapes, module))
        has_same_input = module in ("fusion", "head") or info.architecture.condition == architecture.condition
        if is_same_task and has_same_shapes and has_same_input:
            loaded |= _add_prefix(module, tensors)
        else:
            new_modules.append(module)
    logger.info("Starting from %s%s.", bundle, f", with a new {' and '.join(new_modules)}" if new_modules else "")
    return loaded


def _select_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}
