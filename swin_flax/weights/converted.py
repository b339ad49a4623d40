"""The directories that `convert_weights` writes: one in our format, and one that timm loads."""

from pathlib import Path
from typing import Any

from swin_flax.core.files import read_versioned_json, write_atomically, write_json
from swin_flax.core.locks import claim_outputs, lock_directory
from swin_flax.models.registry import build_backbone
from swin_flax.weights.checkpoint import CONFIG_FILE, WEIGHTS_FILE, read_tensor_file
from swin_flax.weights.checksums import encode_tensors
from swin_flax.weights.convert import BackboneWeights, Tensors, convert_to_timm
from swin_flax.weights.schema import Schema, is_image_size, is_number, is_string, read_fields, write_fields
from swin_flax.weights.tensors import get_state_dict, validate_shapes
from swin_flax.weights.timm_names import get_timm_mapping

FORMAT_VERSION = 2  # Written only with a window_size, which a reader of version 1 would ignore.
INFO_FILE = "backbone.json"
TENSORS_FILE = "backbone.safetensors"
HEAD_FILE = "head.safetensors"
_SCHEMA: Schema = {
    "backbone": ("name", is_string),
    "image_size": ("image_size", is_image_size),
    "window_size": ("window_size", lambda value: value is None or is_number(1, 8192, int)(value)),
    "num_classes": ("num_classes", is_number(0, 2**20, int)),
}
_DEFAULTS = {"window_size": None, "num_classes": 0}


def is_converted(directory: Path) -> bool:
    return (directory / INFO_FILE).exists()


def read_converted(directory: Path) -> BackboneWeights:
    path = directory / INFO_FILE
    fields = read_fields(_DEFAULTS | read_versioned_json(path, FORMAT_VERSION), _SCHEMA, path)
    backbone = build_backbone(fields["name"], fields["image_size"], rngs=None, window_size=fields["window_size"])
    tensors, head = read_tensor_file(directory / TENSORS_FILE), None
    validate_shapes({name: tensor.shape for name, tensor in get_state_dict(backbone).items()}, tensors)
    if num_classes := fields.pop("num_classes"):
        head = read_tensor_file(directory / HEAD_FILE)
        validate_shapes({"kernel": (backbone.num_features, num_classes), "bias": (num_classes,)}, head)
    return BackboneWeights(**fields, tensors=tensors, head=head)


def write_converted(directory: Path, weights: BackboneWeights) -> None:
    info = {"format_version": FORMAT_VERSION if weights.window_size else 1} | write_fields(weights, _SCHEMA)
    tensor_files = {TENSORS_FILE: weights.tensors} | ({HEAD_FILE: weights.head} if weights.head else {})
    _write_files(directory, tensor_files, INFO_FILE, info)


def write_for_timm(directory: Path, weights: BackboneWeights) -> None:
    """`timm.create_model(f"local-dir:{directory}", pretrained=True)` loads the result."""
    backbone = build_backbone(weights.name, weights.image_size, rngs=None)
    has_positions = any(path.endswith(("/position_bias", "/pos_embed")) for path in weights.tensors)
    model_args: dict[str, Any] = {"img_size": weights.image_size} if has_positions else {}
    config = {
        "architecture": get_timm_mapping(weights.name).architecture,
        "num_classes": 0,
        "model_args": model_args | ({"window_size": weights.window_size} if weights.window_size else {}),
        "pretrained_cfg": {"input_size": (3, *weights.image_size), "mean": backbone.mean, "std": backbone.std},
    }
    _write_files(directory, {WEIGHTS_FILE: convert_to_timm(weights.name, weights.tensors)}, CONFIG_FILE, config)


def _write_files(directory: Path, tensor_files: dict[str, Tensors], info_name: str, info: dict[str, Any]) -> None:
    with lock_directory(directory), claim_outputs(directory, (*tensor_files, info_name)):
        for name, tensors in tensor_files.items():
            write_atomically(directory / name, encode_tensors(tensors))
        write_json(directory / info_name, info)
