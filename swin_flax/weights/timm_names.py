"""Maps tensor names to timm's: ours, and those of Hugging Face Transformers, torchvision and Microsoft's Swin.

Rules are regular expression substitutions, applied in order. Ours run on a tensor's path with dots for slashes, and
serve both directions of conversion.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from swin_flax.core.errors import UserError

Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

_SWIN: Rules = (
    (r"^patch_embed", "patch_embed.proj"),
    (r"^patch_norm", "patch_embed.norm"),
    (r"^stages", "layers"),
    (r"position_bias$", "relative_position_bias_table"),
)
_VIT: Rules = ((r"^embedding\.patches", "patch_embed.proj"), (r"^embedding\.", ""))
_STRIP_STAGE = (r"^stages\.\d\.", "")
_RESNET: Rules = ((r"^stages\.(\d)\.block", lambda match: f"layer{int(match[1]) + 1}."), _STRIP_STAGE)
_RESNET_V2: Rules = ((r"^stages\.\d\.(?!block)", ""), (r"\.block", ".blocks."))
_VGG: Rules = ((r"^stages\.\d", "features"),)
_DENSENET: Rules = ((r"^stages\.(\d)(?=\.dense)", lambda match: f"features.denseblock{int(match[1]) + 1}"), *_VGG)
_MOBILENET: Rules = (_STRIP_STAGE, (r"^block(\d)_", r"blocks.\1."))
_INCEPTION: Rules = (
    _STRIP_STAGE,
    (r"^conv2d_3b", "Conv2d_3b_1x1"),
    (r"^conv2d_(..)", r"Conv2d_\1_3x3"),
    (r"^mixed", "Mixed"),
    (r"\.n(\d)(\.(a|b)\b)?", lambda match: f"_{int(match[1]) + 1}{match[3] or ''}"),
)
_INCEPTION_RESNET: Rules = (
    (r"^stages\.1\.n", "repeat."),
    (r"^stages\.(2|3)\.n", lambda match: f"repeat_{int(match[1]) - 1}."),
    _STRIP_STAGE,
)
_COMMON: Rules = (
    (r"\bbody\.", ""),
    (r"\bn(\d+)\b", r"\1"),
    (r"\.(kernel|scale)$", ".weight"),
    (r"\.(mean|var)$", r".running_\1"),
)
_TRANSFORMERS: Rules = (
    (r"^(swin|vit|deit)\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.norm", "patch_embed.norm"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.distillation_token", "dist_token"),
    (r"^(embeddings|encoder)\.", ""),
    (r"^layers?\.(\d+)\.(?!blocks|downsample)", r"blocks.\1."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.(self|attention)", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    # Version 5 names its modules differently in memory, and so in a state dict.
    (r"attention\.([qkv])_proj", lambda match: "attn." + {"q": "query", "k": "key", "v": "value"}[match[1]]),
    (r"attention\.o_proj", "attn.proj"),
    (r"attention\.relative_position_bias\.", "attn."),
)
_TORCHVISION_MLP: Rules = ((r"mlp\.(0|linear_1)\.", "mlp.fc1."), (r"mlp\.(3|linear_2)\.", "mlp.fc2."))
_TORCHVISION_SWIN: Rules = (
    (r"^features\.0\.0", "patch_embed.proj"),
    (r"^features\.0\.2", "patch_embed.norm"),
    (r"^features\.([1357])", lambda match: f"layers.{int(match[1]) // 2}.blocks"),
    (r"^features\.([246])", lambda match: f"layers.{int(match[1]) // 2}.downsample"),
    *_TORCHVISION_MLP,
)
_TORCHVISION_VIT: Rules = (
    (r"^conv_proj", "patch_embed.proj"),
    (r"^class_token", "cls_token"),
    (r"^encoder\.pos_embedding", "pos_embed"),
    (r"^encoder\.layers\.encoder_layer_", "blocks."),
    (r"^encoder\.ln|ln_", "norm"),
    (r"self_attention\.in_proj_", "attn.qkv."),
    (r"self_attention\.out_proj", "attn.proj"),
    *_TORCHVISION_MLP,
)
_MOBILENET_BLOCKS = [f"{stage}.{index}" for stage, depth in enumerate((1, 2, 3, 4, 3, 3, 1)) for index in range(depth)]
_TORCHVISION_MOBILENET: Rules = (
    (r"^features\.0\.0", "conv_stem"),
    (r"^features\.0\.1", "bn1"),
    (r"^features\.18\.0", "conv_head"),
    (r"^features\.18\.1", "bn2"),
    (r"^features\.(\d|1[0-7])\.", lambda match: f"blocks.{_MOBILENET_BLOCKS[int(match[1]) - 1]}."),
    (r"(?<=^blocks\.0\.0\.)conv\.0\.0", "conv_dw"),  # The first block has no expansion.
    (r"(?<=^blocks\.0\.0\.)conv\.1", "conv_pw"),
    (r"(?<=^blocks\.0\.0\.)conv\.2", "bn2"),
    (r"conv\.0\.0", "conv_pw"),
    (r"conv\.1\.0", "conv_dw"),
    (r"conv\.([01])\.1", lambda match: f"bn{int(match[1]) + 1}"),
    (r"conv\.2", "conv_pwl"),
    (r"conv\.3", "bn3"),
)
# Microsoft and Transformers merge patches at the end of a stage, and timm at the start of the next.
_SHIFT_DOWNSAMPLE: Rules = ((r"^layers\.(\d)\.downsample", lambda match: f"layers.{int(match[1]) + 1}.downsample"),)

# Each layout, under a pattern that only its names match. A checkpoint passes through every layout that matches.
_LAYOUTS: dict[str, Rules] = {
    r"embeddings\.patch_embeddings\.": _TRANSFORMERS,
    r"^features\.1\.0\.attn\.": _TORCHVISION_SWIN,
    r"^conv_proj\.": _TORCHVISION_VIT,
    r"^features\.1\.conv\.": _TORCHVISION_MOBILENET,
    r"^layers_0\.": ((r"^layers_", "layers."),),  # timm's Swin with features_only=True.
    r"^layers\.0\.downsample\.": _SHIFT_DOWNSAMPLE,
}

# The layers after pooling.
HEAD_TENSORS = re.compile(r"(heads?|head_dist|fc|classif|(cls_|distillation_)?classifier|pooler|pre_logits\.fc[12])\.")
# Inception's auxiliary classifier, and the buffers that follow from the architecture.
IGNORED_TENSORS = re.compile(r"^AuxLogits\.|(num_batches_tracked|relative_position_index|attn_mask)$")


class TimmMapping(NamedTuple):
    architecture: str
    tag: str  # Of timm's default pretrained weights.
    rules: Rules
    image_size: tuple[int, int] = (224, 224)  # The default of `create_backbone`.

    @property
    def hub_name(self) -> str:
        return f"timm/{self.architecture}.{self.tag}"

    def get_tensor_name(self, path: str) -> str:
        return _apply_rules(path.replace("/", "."), (*self.rules, *_COMMON))


_VARIANTS = ("tiny", "small", "base")
TIMM_MAPPINGS = {
    **{f"swin_{variant}": TimmMapping(f"swin_{variant}_patch4_window7_224", "ms_in1k", _SWIN) for variant in _VARIANTS},
    "swin_large": TimmMapping("swin_large_patch4_window7_224", "ms_in22k_ft_in1k", _SWIN),
    "swin_base_384": TimmMapping("swin_base_patch4_window12_384", "ms_in1k", _SWIN, (384, 384)),
    "swin_large_384": TimmMapping("swin_large_patch4_window12_384", "ms_in22k_ft_in1k", _SWIN, (384, 384)),
    **{
        f"vit_{variant}": TimmMapping(f"vit_{variant}_patch16_224", "augreg_in21k_ft_in1k", _VIT)
        for variant in _VARIANTS
    },
    **{
        name: TimmMapping(f"{name}_patch16_224", "fb_in1k", _VIT)
        for variant in _VARIANTS
        for name in (f"deit_{variant}", f"deit_{variant}_distilled")
    },
    "resnet50": TimmMapping("resnet50", "a1_in1k", _RESNET),
    "resnetv2_50": TimmMapping("resnetv2_50", "a1h_in1k", _RESNET_V2),
    "vgg19": TimmMapping("vgg19", "tv_in1k", _VGG),
    "densenet169": TimmMapping("densenet169", "tv_in1k", _DENSENET),
    "inception_v3": TimmMapping("inception_v3", "tv_in1k", _INCEPTION),
    "inception_resnet_v2": TimmMapping("inception_resnet_v2", "tf_in1k", _INCEPTION_RESNET),
    "mobilenetv2": TimmMapping("mobilenetv2_100", "ra_in1k", _MOBILENET),
}


def _apply_rules(name: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def get_timm_mapping(backbone: str) -> TimmMapping:
    if backbone not in TIMM_MAPPINGS:
        raise UserError(f"timm has no model like {backbone}. These backbones convert: {', '.join(TIMM_MAPPINGS)}.")
    return TIMM_MAPPINGS[backbone]


def rename_to_timm(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames a checkpoint of Transformers, torchvision or Microsoft. A checkpoint of timm is returned unchanged."""
    for pattern, rules in _LAYOUTS.items():
        if any(re.search(pattern, name) for name in tensors):
            tensors = {_apply_rules(name, rules): value for name, value in tensors.items()}
            tensors = _fuse_qkv(tensors) if rules is _TRANSFORMERS else tensors
    return tensors


def _fuse_qkv(tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    projection_pattern = re.compile(r"\.(query|key|value)\.")
    fused = {name: value for name, value in tensors.items() if not projection_pattern.search(name)}
    for name in {projection_pattern.sub(".qkv.", name) for name in tensors if projection_pattern.search(name)}:
        parts = [name.replace("qkv", part) for part in ("query", "key", "value")]
        shapes = {part: tensors[part].shape if part in tensors else "missing" for part in parts}
        if len(set(shapes.values())) > 1:
            details = "; ".join(f"{part} is {shape}" for part, shape in shapes.items())
            raise UserError(
                f"The checkpoint's query, key and value do not agree: {details}. Use a complete checkpoint."
            )
        fused[name] = np.concatenate([tensors[part] for part in parts])
    return fused
