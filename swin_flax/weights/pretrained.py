"""Pretrained backbones, from the hub, a checkpoint file or a converted directory."""

import dataclasses
import logging
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from swin_flax.core.errors import UserError
from swin_flax.models.backbone import Backbone
from swin_flax.models.initializer import Initializer
from swin_flax.models.layers import set_ops
from swin_flax.models.registry import BACKBONES, build_backbone, is_transformer
from swin_flax.models.swin import SwinTransformer
from swin_flax.models.wrappers import FeatureExtractor, ImageClassifier
from swin_flax.ops.selection import select_ops
from swin_flax.weights.checkpoint import read_checkpoint
from swin_flax.weights.convert import BackboneWeights, Tensors, convert_from_timm
from swin_flax.weights.converted import is_converted, read_converted
from swin_flax.weights.geometry import Size
from swin_flax.weights.resize import resize_position_tables
from swin_flax.weights.tensors import get_state_dict, load_state_dict
from swin_flax.weights.timm_names import TIMM_MAPPINGS

logger = logging.getLogger(__name__)

PretrainedSource = bool | str | os.PathLike[str]
# These add layers, which start from random weights, to a pretrained backbone.
_BASE_BACKBONES = {"vgg19_attention": "vgg19"}
# These differ only in their default window_size.
_WINDOW_VARIANTS = {"swin_base_384": "swin_base", "swin_large_384": "swin_large"}
_NAMES_OF_ARCHITECTURES = {mapping.architecture: name for name, mapping in TIMM_MAPPINGS.items()}
_IMAGENET_CLASS_COUNT = 1000


def create_backbone(
    name: str,
    image_size: int | Sequence[int] | None = None,
    *,
    pretrained: PretrainedSource = False,
    num_classes: int = 0,
    features_only: bool = False,
    out_indices: Sequence[int] | None = None,
    drop_path_rate: float = 0.0,
    window_size: int | None = None,
    dtype: DTypeLike = jnp.float32,
    seed: int = 0,
    kernels: str = "auto",
) -> Any:
    """Returns a model in evaluation mode. It takes NHWC images, normalized by its `mean` and `std`.

    Args:
        name: A name in `models.registry.BACKBONES`, or timm's name of one, with an optional pretrained tag.
        image_size: One side, or (height, width). The default is 384 for `swin_*_384`, and otherwise 224.
        pretrained: True for the default ImageNet weights, or a hub name, a checkpoint file or a converted directory.
        num_classes: Adds a linear head: the checkpoint's if it has that many classes, and otherwise a random one.
        features_only: Returns the feature map of each stage. For Swin only.
        out_indices: The stages that `features_only` returns. By default, all.
        drop_path_rate: Stochastic depth of the last block, in training mode. Not for the built-in CNNs.
        window_size: Replaces the side of the attention windows, in tokens. For Swin only.
        dtype: Of the activations. Parameters are always float32.
        seed: Of the weights that are not pretrained.
        kernels: "auto", "reference" (plain JAX, for any transform such as `jax.jvp`) or "triton".

    Returns:
        A `Backbone`, which gives pooled features; with `num_classes` an `ImageClassifier`, which gives logits; with
        `features_only` a `FeatureExtractor`, which gives a list of NHWC feature maps.

    Raises:
        UserError: An option is invalid or does not apply to this backbone, or the weights do not fit it.
    """
    name, pretrained = _resolve_name(name, pretrained)
    _validate_options(name, num_classes, drop_path_rate, window_size)
    if (features_only and num_classes) or (out_indices is not None and not features_only):
        raise UserError(
            f"{features_only=} conflicts with {num_classes=} or {out_indices=}. Feature maps have no head, and "
            "out_indices needs features_only=True."
        )
    if image_size is None:
        image_size = TIMM_MAPPINGS[name].image_size if name in TIMM_MAPPINGS else 224
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    rngs = None if pretrained and name not in _BASE_BACKBONES else nnx.Rngs(seed)
    backbone = build_backbone(name, size, rngs=rngs, dtype=dtype, drop_path=drop_path_rate, window_size=window_size)
    if (features_only or window_size) and not isinstance(backbone, SwinTransformer):
        raise UserError(f"{features_only=} and {window_size=}: both apply only to Swin, and the backbone is {name}.")
    set_ops(backbone, select_ops(kernels, dtype, is_transformer=is_transformer(name)))
    weights = None
    if pretrained:
        weights = _load_resized_weights(name, size, pretrained, window_size, features_only=features_only)
        load_state_dict(backbone, get_state_dict(backbone) | weights.tensors)
    model: nnx.Module = backbone
    if num_classes:
        model = _add_head(backbone, num_classes, weights, pretrained, seed)
    elif features_only and isinstance(backbone, SwinTransformer):
        model = FeatureExtractor(backbone, out_indices)
    model.eval()
    return model


def load_pretrained_weights(name: str, image_size: Sequence[int], source: PretrainedSource = True) -> Tensors:
    """The backbone's tensors, resized to `image_size`, except for `vgg19_attention`'s gate."""
    return _load_resized_weights(name, image_size, source).tensors


def read_weights(
    source: str,
    name: str | None = None,
    likely_size: Size | None = None,
    *,
    saved_size: Size | None = None,
    features_only: bool = False,
) -> BackboneWeights:
    """Reads weights at the sizes that they were saved with. The other arguments are those of `convert_from_timm`.

    Args:
        source: A hub name, a checkpoint or a converted directory.
        saved_size: The image size that the weights were trained at. It replaces the one in a checkpoint's config.
    """
    directory = Path(source).expanduser()
    name = name and name.lower()
    base = name and _BASE_BACKBONES.get(name, name)
    if is_converted(directory):
        weights = read_converted(directory)
    else:
        checkpoint = read_checkpoint(source)
        checkpoint = dataclasses.replace(checkpoint, image_size=saved_size or checkpoint.image_size)
        weights = convert_from_timm(checkpoint, base, likely_size, features_only=features_only)
    family = _WINDOW_VARIANTS.get(weights.name, weights.name)
    if name and family not in (base, _WINDOW_VARIANTS.get(name, name)):
        raise UserError(
            f"{source} holds {weights.name}, and the backbone is {name}. Change the backbone, or convert the "
            f"checkpoint again with --backbone {name}."
        )
    if saved_size not in (None, weights.image_size):
        raise UserError(f"The position tables of {source} fit image_size={weights.image_size}, and not {saved_size}.")
    return weights


def _resolve_name(name: str, pretrained: PretrainedSource) -> tuple[str, PretrainedSource]:
    architecture, _, tag = name.partition(".")
    if name in BACKBONES or architecture not in _NAMES_OF_ARCHITECTURES:
        return name.lower(), pretrained
    return _NAMES_OF_ARCHITECTURES[architecture], f"timm/{name}" if tag and pretrained is True else pretrained


def _validate_options(name: str, num_classes: int, drop_path_rate: float, window_size: int | None) -> None:
    if not (isinstance(num_classes, numbers.Integral) and num_classes >= 0):
        raise UserError(f"{num_classes=} must be a positive integer, or 0 for no head.")
    if window_size is not None and not (isinstance(window_size, numbers.Integral) and window_size >= 1):
        raise UserError(f"{window_size=} must be a positive integer.")
    if not (isinstance(drop_path_rate, numbers.Real) and 0 <= drop_path_rate < 1):
        raise UserError(f"{drop_path_rate=} must be at least 0 and less than 1.")
    if drop_path_rate and BACKBONES.resolve(name).is_built_in and not is_transformer(name):
        raise UserError(f"{drop_path_rate=} applies only to transformers, and the backbone is {name}.")


def _load_resized_weights(
    name: str,
    image_size: Sequence[int],
    source: PretrainedSource,
    window_size: int | None = None,
    *,
    features_only: bool = False,
) -> BackboneWeights:
    base, size = _BASE_BACKBONES.get(name.lower(), name.lower()), (image_size[0], image_size[1])
    if source is True and base not in TIMM_MAPPINGS:
        raise UserError(f"There are no pretrained weights for {name}. Turn `pretrained` off, or use swin_tiny.")
    location = TIMM_MAPPINGS[base].hub_name if isinstance(source, bool) else os.fspath(source)
    weights = read_weights(location, name, size, features_only=features_only)
    if weights.window_size and not window_size:
        logger.warning(
            "%s was saved with window_size=%d. Its position bias is resized to the window of %s.",
            *(location, weights.window_size, name),
        )
    tensors = resize_position_tables(base, weights.tensors, weights.image_size, size, window_size)
    return BackboneWeights(base, size, tensors, window_size, weights.head)


def _add_head(
    backbone: Backbone, num_classes: int, weights: BackboneWeights | None, source: PretrainedSource, seed: int
) -> ImageClassifier:
    init = Initializer()
    classifier = ImageClassifier(backbone, num_classes, init)
    if weights and weights.head and weights.num_classes == num_classes:
        load_state_dict(classifier.head, weights.head)
        return classifier
    if source is True and num_classes == _IMAGENET_CLASS_COUNT:
        raise UserError(
            f"The ImageNet classifier of {backbone.options.name} is not one linear layer on its features, so "
            f"{num_classes=} cannot load it. Use num_classes=0, or another backbone."
        )
    if weights:
        found = f"a head of {weights.num_classes} classes" if weights.head else "no linear head"
        logger.warning("The checkpoint has %s, so the head of num_classes=%d starts random.", found, num_classes)
    init.initialize_variables(nnx.Rngs(jax.random.fold_in(jax.random.key(seed), 1)))  # Not the backbone's draw.
    return classifier
