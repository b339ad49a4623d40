"""Every backbone, by name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from swin_flax.core.registry import Decorated, Registry
from swin_flax.models.adapters import PluginBackbone
from swin_flax.models.backbone import Backbone, BackboneOptions
from swin_flax.models.baselines.densenet import build_densenet169
from swin_flax.models.baselines.inception import build_inception_resnet_v2, build_inception_v3
from swin_flax.models.baselines.mobilenet import build_mobilenetv2
from swin_flax.models.baselines.resnet import build_resnet50, build_resnetv2_50
from swin_flax.models.baselines.vgg import build_vgg19
from swin_flax.models.baselines.vit import VisionTransformer
from swin_flax.models.eye_net import build_eye_net
from swin_flax.models.initializer import Initializer
from swin_flax.models.swin import SwinTransformer

_VIT_EMBED_DIMS = {"tiny": 192, "small": 384, "base": 768}
_Builder = Callable[[BackboneOptions, Initializer], Backbone]
_SWIN_BASE = partial(SwinTransformer, embed_dim=128, depths=(2, 2, 18, 2), num_heads=(4, 8, 16, 32))
_SWIN_LARGE = partial(SwinTransformer, embed_dim=192, depths=(2, 2, 18, 2), num_heads=(6, 12, 24, 48))
_TRANSFORMERS: dict[str, _Builder] = {
    "swin_tiny": partial(SwinTransformer, embed_dim=96, depths=(2, 2, 6, 2), num_heads=(3, 6, 12, 24)),
    "swin_small": partial(SwinTransformer, embed_dim=96, depths=(2, 2, 18, 2), num_heads=(3, 6, 12, 24)),
    "swin_base": _SWIN_BASE,
    "swin_large": _SWIN_LARGE,
    "swin_base_384": partial(_SWIN_BASE, window_size=12),
    "swin_large_384": partial(_SWIN_LARGE, window_size=12),
    "swin_nano": partial(SwinTransformer, embed_dim=32, depths=(2, 1), num_heads=(2, 4), window_size=4),
    "swin_test": partial(SwinTransformer, embed_dim=8, depths=(1, 1), num_heads=(1, 2), window_size=4),
    **{f"vit_{size}": partial(VisionTransformer, embed_dim=dim) for size, dim in _VIT_EMBED_DIMS.items()},
    **{
        f"deit_{size}{suffix}": partial(VisionTransformer, embed_dim=dim, deit=True, distilled=bool(suffix))
        for suffix in ("", "_distilled")
        for size, dim in _VIT_EMBED_DIMS.items()
    },
}
BUILT_IN_BACKBONES: dict[str, _Builder] = {
    **_TRANSFORMERS,
    "resnet50": build_resnet50,
    "resnetv2_50": build_resnetv2_50,
    "vgg19": build_vgg19,
    "vgg19_attention": partial(build_vgg19, attention=True),
    "densenet169": build_densenet169,
    "inception_v3": build_inception_v3,
    "inception_resnet_v2": build_inception_resnet_v2,
    "mobilenetv2": build_mobilenetv2,
    "eye_net": build_eye_net,
}
BACKBONES: Registry[Callable[..., Any]] = Registry(
    "backbone",
    "an nnx.Module with __init__(image_size, *, rngs), an integer num_features, and a __call__ that maps images of "
    "shape (batch, height, width, 3) to (batch, rows, columns, num_features) or (batch, num_features)",
)


def register_backbone(name: str) -> Callable[[Decorated], Decorated]:
    """Returns a decorator that makes a backbone available as `model.backbone=name`.

    It decorates an `nnx.Module` class with `__init__(image_size, *, rngs)`, or a function of those arguments that
    returns a module. The module has `num_features`, and maps normalized NHWC images to a feature map of shape
    (batch, rows, columns, num_features), or to pooled features of shape (batch, num_features).
    """
    return BACKBONES.register(name)


for _name, _builder in BUILT_IN_BACKBONES.items():
    register_backbone(_name)(_builder)


def is_transformer(name: str) -> bool:
    """A transformer has no batch statistics or convolutions. It can be stacked, and has Triton kernels."""
    return name.lower() in _TRANSFORMERS


def build_backbone(
    name: str,
    image_size: Sequence[int] = (224, 224),
    *,
    rngs: nnx.Rngs | None,
    dtype: DTypeLike = jnp.float32,
    drop_path: float = 0.0,
    remat: bool = False,
    window_size: int | None = None,
) -> Backbone:
    """A backbone in training mode. With `rngs=None` its tensors are abstract, ready for `load_state_dict`."""
    registration, (height, width) = BACKBONES.resolve(name), image_size
    options = BackboneOptions(name.lower(), (height, width), jnp.dtype(dtype), drop_path, remat, window_size)
    if not registration.is_built_in:
        return PluginBackbone(registration, options, rngs)
    init = Initializer()
    backbone = registration.component(options, init)
    if rngs is not None:
        init.initialize_variables(rngs)
    return backbone
