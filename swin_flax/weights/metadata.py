"""The metadata of a trained model, and its stored form, model.json. This module imports no JAX."""

import dataclasses
import sys
from typing import Any, get_args

from etils import epath

from swin_flax.core.conditions import MAX_CONDITION_VALUES, UNKNOWN, Condition
from swin_flax.core.errors import UserError
from swin_flax.core.files import parse_versioned_json
from swin_flax.core.labels import CROP_TYPES, FEATURE_STREAM
from swin_flax.models.architecture import BUILT_IN_FUSIONS, Architecture, Conditioning, Head, SequenceSpec
from swin_flax.weights.schema import (
    Schema,
    is_image_size,
    is_list,
    is_mapping,
    is_number,
    is_one_of,
    is_string,
    read_fields,
    write_fields,
)

# Version 1 has no eye_zoom. Version 3 adds `condition` and plugins' fusions, and only models that need it have it.
# Version 4 is a temporal model.
FORMAT_VERSION = 4
INFO_FILE = "model.json"
LOG_FILE = "metrics.jsonl"  # In a workdir, beside the bundle.

_CROP_SETTINGS = {
    **dict.fromkeys(("eyes_width", "eyes_height", "eye_side", "mouth_side"), is_number(0.01, 10)),
    **dict.fromkeys(("margin", "mouth_drop"), is_number(-0.4, 10)),
    "max_pixels": is_number(1, 8192, int),
}
_STREAMS = {**dict.fromkeys(CROP_TYPES, is_image_size), FEATURE_STREAM: is_list(is_number(1, 2**16, int), length=2)}
_ARCHITECTURE_SCHEMA: Schema = {
    "backbone": ("backbone", is_string),
    "streams": ("streams", lambda value: bool(value) and is_mapping(_STREAMS)(value)),
    "num_classes": ("num_classes", is_number(2, 2**20, int)),
    "fusion": ("fusion", is_string),
    "head": ("head", is_one_of(*get_args(Head))),
    "hidden": ("hidden", is_list(is_number(1, 2**16, int))),
    "head_activation": ("head_activation", is_one_of("gelu", "relu")),
    "dropout": ("dropout", is_number(0, 1)),
    "drop_path": ("drop_path", is_number(0, 1)),
    "conditioning": ("conditioning", is_one_of(*get_args(Conditioning))),
    "shared_encoder": ("shared_encoder", is_one_of(True, False)),
    "grey": ("grey", is_one_of(True, False)),
    "normalisation": ("normalisation", is_one_of("pretrained", "per_crop", "unit")),
    "eye_zoom": ("eye_zoom", is_list(is_number(1, 4), length=2)),
}
_CONDITION_SCHEMA: Schema = {
    "attribute": ("attribute", is_string),
    "values": (
        "values",
        lambda v: is_list(is_string)(v) and 2 <= len(v) == len(set(v)) <= MAX_CONDITION_VALUES + 1 and v[-1] == UNKNOWN,
    ),
}
_SEQUENCE_SCHEMA: Schema = {
    "features": ("features", lambda value: bool(value) and is_list(is_string)(value)),
    "window": ("window", is_number(1, 4096, int)),
    "dim": ("dim", is_number(1, 4096, int)),
    "depth": ("depth", is_number(1, 32, int)),
}
_ROWS_SCHEMA: Schema = {
    "stride": ("stride", is_number(1, 2**40, int)),
    "frame_step": ("frame_step", is_number(1, 2**40, int)),
    "row_seconds": ("row_seconds", lambda value: value is None or is_number(sys.float_info.min, 1e300)(value)),
    "encoder_fingerprint": ("encoder_fingerprint", is_string),
}
_ORDINAL_SCHEMA: Schema = {
    "class_values": ("class_values", is_list(is_number(-sys.float_info.max, sys.float_info.max)))
}
_INFO_SCHEMA: Schema = {
    "class_names": ("class_names", is_list(is_string)),
    "positive_class": ("positive_class", lambda value: value is None or is_string(value)),
    "detector": ("detector", lambda value: value is None or is_string(value)),
    "crop_settings": ("crop_settings", is_mapping(_CROP_SETTINGS)),
    "dataset": ("dataset", is_string),
    "data_fingerprint": ("data_fingerprint", is_string),
    "train_subjects": ("train_subjects", is_list(is_string)),
    "validation_subjects": ("validation_subjects", is_list(is_string)),
    "example_marks": ("example_hashes", is_string),
}


@dataclasses.dataclass(frozen=True)
class RowInfo:
    """How the rows and windows of a temporal model's training data were made."""

    stride: int  # Rows between the ends of consecutive windows.
    frame_step: int  # Frames between consecutive rows.
    row_seconds: float | None  # The same interval in seconds, if the rows had times.
    encoder_fingerprint: str  # Of the frame model whose embeddings the rows are, or empty.


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    architecture: Architecture
    class_names: tuple[str, ...]
    positive_class: str | None
    detector: str | None = None  # None when the training images were already cropped.
    crop_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    dataset: str = ""
    data_fingerprint: str = ""
    train_subjects: tuple[str, ...] = ()
    validation_subjects: tuple[str, ...] = ()
    example_hashes: str = ""  # Hashes of a sample of training crops, which identify them under other subject names.
    class_values: tuple[float, ...] | None = None  # The numeric value of each class, if the classes are ordered.
    rows: RowInfo | None = None  # Set in a temporal model.

    def to_json(self) -> dict[str, Any]:
        architecture = write_fields(self.architecture, _ARCHITECTURE_SCHEMA)
        version = 2
        sequence = self.architecture.sequence
        if sequence or self.architecture.condition != Condition() or self.architecture.fusion not in BUILT_IN_FUSIONS:
            version, architecture["condition"] = 3, write_fields(self.architecture.condition, _CONDITION_SCHEMA)
        fields = write_fields(self, {**_INFO_SCHEMA, **(_ORDINAL_SCHEMA if self.class_values else {})})
        if sequence:
            version, architecture["sequence"] = 4, write_fields(sequence, _SEQUENCE_SCHEMA)
            fields["rows"] = write_fields(self.rows, _ROWS_SCHEMA)
        return {"format_version": version, "architecture": architecture} | fields

    @classmethod
    def from_json(cls, stored: dict[str, Any], source: object = INFO_FILE) -> "ModelInfo":
        """Raises `UserError`, naming `source`, if a field is missing, invalid or inconsistent with another."""
        fields = _get_object(stored, "architecture")
        defaults = {"eye_zoom": (1.0, 1.0)} if stored["format_version"] == 1 else {}
        condition, sequence, rows = Condition(), None, None
        if stored["format_version"] >= 3:
            condition = Condition(**read_fields(_get_object(fields, "condition"), _CONDITION_SCHEMA, source))
        if stored["format_version"] >= 4:
            sequence = SequenceSpec(**read_fields(_get_object(fields, "sequence"), _SEQUENCE_SCHEMA, source))
            rows = RowInfo(**read_fields(_get_object(stored, "rows"), _ROWS_SCHEMA, source))
        architecture = Architecture(
            **read_fields(defaults | fields, _ARCHITECTURE_SCHEMA, source), condition=condition, sequence=sequence
        )
        schema = {**_INFO_SCHEMA, **(_ORDINAL_SCHEMA if "class_values" in stored else {})}
        info = cls(architecture, **read_fields(stored, schema, source), rows=rows)
        names, class_count = info.class_names, architecture.num_classes
        if not len(names) == len(set(names)) == class_count or info.positive_class not in (None, *names):
            raise UserError(
                f"{source} is damaged: class_names={list(names)} does not match num_classes={class_count} and "
                f"positive_class={info.positive_class!r}. Copy it again."
            )
        if info.class_values is not None and len(info.class_values) != class_count:
            raise UserError(
                f"{source} is damaged: class_values does not match num_classes={class_count}. Copy it again."
            )
        return info


def _get_object(stored: dict[str, Any], key: str) -> dict[str, Any]:
    return stored[key] if isinstance(stored.get(key), dict) else {}


def parse_info(content: bytes | str, source: object) -> ModelInfo:
    """Parses the JSON metadata of the bundle or export `source`."""
    return ModelInfo.from_json(parse_versioned_json(content, FORMAT_VERSION, source), source)


def has_bundle(model: epath.PathLike) -> bool:
    return any((epath.Path(model) / name).exists() for name in (INFO_FILE, f"model/{INFO_FILE}"))


def find_bundle(model: epath.PathLike) -> epath.Path:
    """Returns the bundle directory, given that directory or the workdir that contains it."""
    if not has_bundle(model):
        raise UserError(f"No trained model at {model}: expected a workdir or a bundle directory with {INFO_FILE}.")
    path = epath.Path(model)
    return path if (path / INFO_FILE).exists() else path / "model"


def read_info(model: epath.PathLike) -> ModelInfo:
    path = find_bundle(model) / INFO_FILE
    return parse_info(path.read_bytes(), path)
