"""Every setting with its default and its allowed values. docs/training.md explains them."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from ml_collections import ConfigDict

from input_pipeline.augmentation import AUGMENTATIONS
from swin_flax.config.values import (
    Parser,
    make_choice_parser,
    make_integer_parser,
    make_keyword_parser,
    make_number_parser,
    make_sequence_parser,
    parse_boolean,
    parse_boolean_or_path,
    parse_image_size,
    parse_path,
    parse_string,
    parse_zoom,
)
from swin_flax.core.conditions import GENDER, Condition, normalize_attribute_name
from swin_flax.core.errors import UserError
from swin_flax.models.architecture import (
    BUILT_IN_FUSIONS,
    Architecture,
    Conditioning,
    Head,
    Normalization,
    SequenceSpec,
)
from swin_flax.ops import KERNEL_CHOICES

STREAMS = ("eyes", "mouth", "face", "face_margin", "eye", "left_eye", "right_eye")
BUILT_IN_LOSSES = ("auto", "cross_entropy", "focal", "ordinal")
# Their values name registered components, so they can be validated only after the plugins have run.
REGISTRY_SETTINGS = ("data.augmentation", "model.fusion", "loss.name")
_TEMPORAL_REQUIREMENTS = {"data.augmentation": "none", "model.pretrained": False, "loss.teacher": ""}
_parse_fraction = make_number_parser(0, 1)


def _parse_name(value: Any) -> str:
    return parse_string(value).strip().lower()


def _parse_attribute(value: Any) -> str:
    if not (name := normalize_attribute_name(parse_string(value))):
        raise ValueError("expected the name of an attribute, such as gender or glasses")
    return name


def _parse_augmentation(value: Any) -> str:
    AUGMENTATIONS.resolve(name := _parse_name(value))
    return name


def _parse_fusion(value: Any) -> str:
    if (name := _parse_name(value)) not in BUILT_IN_FUSIONS:
        from swin_flax.models.fusion import FUSIONS  # Imports JAX, which a built-in name does not need.

        FUSIONS.resolve(name)
    return name


def _parse_loss(value: Any) -> str:
    if (name := _parse_name(value)) not in BUILT_IN_LOSSES:
        from swin_flax.models.losses import LOSSES

        LOSSES.resolve(name)
    return name


SETTINGS: dict[str, tuple[Any, Parser]] = {
    "seed": (0, make_integer_parser(0, 2**31)),
    "data.dir": ("", parse_path),
    "data.synthetic": (False, parse_boolean),
    "data.batch_size": (32, make_integer_parser(1)),
    "data.augmentation": ("light", _parse_augmentation),
    "data.most_per_subject": (0, make_integer_parser()),
    "data.grey": (False, parse_boolean),
    "data.normalisation": ("pretrained", make_choice_parser(*get_args(Normalization))),
    "data.hide_gender": (0.1, _parse_fraction),
    "data.shuffle_gender": (False, parse_boolean),
    "data.workers": ("auto", make_keyword_parser("auto", make_integer_parser(0, 257))),
    "data.window": (32, make_integer_parser(1, 4097)),
    "data.stride": (1, make_integer_parser(1)),
    "model.temporal": ("none", _parse_name),
    "model.temporal_dim": (32, make_integer_parser(1, 4097)),
    "model.temporal_depth": (2, make_integer_parser(1, 33)),
    "model.backbone": ("swin_tiny", _parse_name),
    "model.pretrained": (True, parse_boolean_or_path),
    "model.init_from": ("", parse_path),
    "model.streams": (("eyes", "mouth", "face"), make_sequence_parser(make_choice_parser(*STREAMS))),
    "model.image_size": ((224, 224), parse_image_size),
    **{f"model.sizes.{stream}": ("default", make_keyword_parser("default", parse_image_size)) for stream in STREAMS},
    "model.eye_zoom": ((1.0, 1.0), parse_zoom),
    "model.shared_encoder": (False, parse_boolean),
    "model.fusion": ("sum", _parse_fusion),
    "model.head": ("linear", make_choice_parser(*get_args(Head))),
    "model.hidden": ((256,), make_sequence_parser(make_integer_parser(1, 2**16))),
    "model.head_activation": ("gelu", make_choice_parser("gelu", "relu")),
    "model.dropout": (0.0, _parse_fraction),
    "model.drop_path": (0.1, _parse_fraction),
    "model.conditioning": ("none", make_choice_parser(*get_args(Conditioning))),
    "model.condition_on": (GENDER, _parse_attribute),
    "model.freeze": (0, make_keyword_parser("all", make_integer_parser())),
    "optimizer.name": ("adamw", make_choice_parser("adamw", "adam", "sgd")),
    "optimizer.learning_rate": (1e-4, make_number_parser(1e-12)),
    "optimizer.head_learning_rate": ("same", make_keyword_parser("same", make_number_parser(1e-12))),
    "optimizer.weight_decay": (0.01, make_number_parser()),
    "optimizer.momentum": (0.9, _parse_fraction),
    "optimizer.clip_norm": (1.0, make_number_parser()),
    "optimizer.schedule": ("cosine", make_choice_parser("cosine", "plateau", "constant")),
    "optimizer.warmup_epochs": (0.5, make_number_parser()),
    "optimizer.plateau_factor": (0.1, make_number_parser(1e-6, 1)),
    "optimizer.plateau_patience": (2, make_integer_parser(1)),
    "optimizer.average": ("none", make_choice_parser("none", "ema", "swa")),
    "optimizer.ema_decay": (0.999, _parse_fraction),
    "optimizer.swa_start_epoch": (5, make_integer_parser(1)),
    "loss.name": ("auto", _parse_loss),
    "loss.focal_gamma": (2.0, make_number_parser(0, 100)),
    "loss.label_smoothing": (0.0, _parse_fraction),
    "loss.class_weights": (
        "none",
        make_keyword_parser(("none", "balanced"), make_sequence_parser(make_number_parser(1e-6))),
    ),
    "loss.teacher": ("", parse_path),
    "loss.teacher_share": (0.5, make_number_parser(0, 1.000001)),
    "loss.temperature": (2.0, make_number_parser(0.01)),
    "train.epochs": (30, make_integer_parser(1)),
    "train.steps_per_epoch": (0, make_integer_parser()),
    "train.patience": (5, make_integer_parser()),
    "train.log_steps": (50, make_integer_parser(1)),
    "train.checkpoint_minutes": (10.0, make_number_parser()),
    "train.report": (True, parse_boolean),
    "compute.dtype": ("auto", make_choice_parser("auto", "float32", "bfloat16")),
    "compute.cpu_bfloat16": (False, parse_boolean),
    "compute.kernels": ("auto", make_choice_parser(*KERNEL_CHOICES)),
    "compute.deterministic": (True, parse_boolean),
    "compute.layout": ("data", make_choice_parser("data", "fsdp")),
    "compute.accumulate": (1, make_integer_parser(1)),
    "compute.remat": (False, parse_boolean),
    "compute.profile_start": (10, make_integer_parser(1)),
    "compute.profile_steps": (0, make_integer_parser()),
}


def defaults() -> ConfigDict:
    """The config that every config file starts from. Setting a key that it lacks is an error."""
    return _unflatten_config({key: default for key, (default, _) in SETTINGS.items()})


def flatten_config(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in config.items():
        nested = isinstance(value, ConfigDict | Mapping)
        flat.update(flatten_config(value, f"{prefix}{name}.") if nested else {prefix + name: value})
    return flat


def parse_setting(key: str, value: Any) -> Any:
    if key not in SETTINGS:
        last = key.rpartition(".")[2]
        matches = [k for k in SETTINGS if k.rpartition(".")[2] == last] or difflib.get_close_matches(key, SETTINGS, 2)
        hint = f"Did you mean {' or '.join(matches)}?" if matches else "`train --print-config` shows every setting."
        raise UserError(f"There is no setting {key}. {hint}")
    try:
        return SETTINGS[key][1](value)
    except ValueError as error:
        raise UserError(f"{key} cannot be {value!r}: {error}.") from None
    except UserError as error:
        raise UserError(f"{key} cannot be {value!r}. {error}") from error


def resolve_config(*layers: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """The defaults overridden by each layer, validated. Layers may be nested or use dotted keys."""
    flat = flatten_config(defaults())
    for layer in layers:
        flat.update(flatten_config(layer))
    config = _unflatten_config({key: parse_setting(key, value) for key, value in flat.items()})
    streams = get_stream_sizes(config)
    if len(streams) != len(config.model.streams):
        raise UserError(f"model.streams names a stream twice: {', '.join(config.model.streams)}.")
    if config.model.shared_encoder and len(set(streams.values())) > 1:
        raise UserError("model.shared_encoder needs one size for every stream. Leave model.sizes at its defaults.")
    if config.data.shuffle_gender and config.model.conditioning == "none":
        raise UserError(
            f"data.shuffle_gender needs a model that reads {config.model.condition_on}. Set model.conditioning to film."
        )
    if config.data.augmentation == "infrared" and config.data.normalisation != "per_crop":
        raise UserError("The infrared augmentation normalizes contrast, so it needs data.normalisation=per_crop.")
    if config.model.freeze and not (config.model.pretrained or config.model.init_from):
        raise UserError("model.freeze would freeze random weights. Set model.pretrained or model.init_from.")
    for key, value in _TEMPORAL_REQUIREMENTS.items() if is_temporal(config) else ():
        if config[key] != value:
            raise UserError(
                f"{key}={config[key]} applies to images, and model.temporal={config.model.temporal} reads feature "
                f"rows. Start from --config temporal, and leave {key} as it is there."
            )
    return config


def is_temporal(config: ConfigDict) -> bool:
    return config.model.temporal != "none"


def get_stream_sizes(config: ConfigDict) -> dict[str, tuple[int, int]]:
    sizes = {stream: config.model.sizes[stream] for stream in config.model.streams}
    return {stream: config.model.image_size if size == "default" else size for stream, size in sizes.items()}


def build_architecture(
    config: ConfigDict, num_classes: int, condition: Condition | None = None, features: Sequence[str] = ("feature",)
) -> Architecture:
    """`features` names the columns of a temporal model's rows. The default serves a dry run without data."""
    model, sequence = config.model, None
    if is_temporal(config):
        sequence = SequenceSpec(tuple(features), config.data.window, model.temporal_dim, model.temporal_depth)
    return Architecture(
        backbone=model.temporal if sequence else model.backbone,
        streams=get_stream_sizes(config),
        num_classes=num_classes,
        fusion=model.fusion,
        head=model.head,
        hidden=model.hidden,
        head_activation=model.head_activation,
        dropout=model.dropout,
        drop_path=model.drop_path,
        conditioning=model.conditioning,
        shared_encoder=model.shared_encoder,
        grey=config.data.grey,
        normalisation=config.data.normalisation,
        eye_zoom=model.eye_zoom,
        condition=condition if condition and model.conditioning != "none" else Condition(),
        sequence=sequence,
    )


def _unflatten_config(flat: Mapping[str, Any]) -> ConfigDict:
    # Not type safe: several settings take a keyword or a number, and `resolve` checks them all.
    config = ConfigDict(type_safe=False)
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = config
        for section in sections:
            if section not in node:
                node[section] = ConfigDict(type_safe=False)
            node = node[section]
        node[name] = value
    return config.lock()
