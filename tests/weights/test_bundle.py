import copy
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from input_pipeline.crops import CropSettings
from swin_flax.core.errors import UserError
from swin_flax.models.architecture import Architecture
from swin_flax.models.classifier import Classifier
from swin_flax.weights.bundle import read_tensors, save_bundle
from swin_flax.weights.metadata import ModelInfo, parse_info, read_info

INFO = ModelInfo(
    Architecture(
        "swin_test", {"eye": (16, 16)}, 2, "concat", "mlp", (8,), "relu", 0.1, 0.2, "film", True, True, "unit"
    ),
    ("open", "closed"),
    "closed",
    "haar",
    {"margin": 0.3, "max_pixels": 64},
    "mrl",
    "fingerprint",
    ("s1",),
    ("s2",),
    "hashes",
)
STORED = {
    "format_version": 2,
    "architecture": {
        "backbone": "swin_test",
        "streams": {"eye": [16, 16]},
        "num_classes": 2,
        "fusion": "concat",
        "head": "mlp",
        "hidden": [8],
        "head_activation": "relu",
        "dropout": 0.1,
        "drop_path": 0.2,
        "conditioning": "film",
        "shared_encoder": True,
        "grey": True,
        "normalisation": "unit",
        "eye_zoom": [1.0, 1.0],
    },
    "class_names": ["open", "closed"],
    "positive_class": "closed",
    "detector": "haar",
    "crop_settings": {"margin": 0.3, "max_pixels": 64},
    "dataset": "mrl",
    "data_fingerprint": "fingerprint",
    "train_subjects": ["s1"],
    "validation_subjects": ["s2"],
    "example_marks": "hashes",
}
TENSORS = {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T, "scale": np.float32(2)}
KEY_PATHS = [
    *((key,) for key in STORED),
    *((section, key) for section in ("architecture", "crop_settings") for key in STORED[section]),
    ("architecture", "streams", "eye"),
    ("architecture", "streams", "nose"),
    ("crop_settings", "unknown"),
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 40) | st.integers() | st.floats() | st.text(max_size=3),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(["eye", "margin", ""]), values),
    max_leaves=4,
)


def replace_field(key_path, value):
    stored = section = copy.deepcopy(STORED)
    for key in key_path[:-1]:
        section = section[key]
    section[key_path[-1]] = value
    return json.dumps(stored)


def test_save_bundle_writes_stored_keys(tmp_path):
    save_bundle(tmp_path, INFO, TENSORS)
    assert json.loads((tmp_path / "model.json").read_text()) == STORED
    assert read_info(tmp_path) == INFO
    np.testing.assert_equal(read_tensors(tmp_path), TENSORS)


def test_read_tensors_never_returns_damaged_values(tmp_path):
    save_bundle(tmp_path, INFO, TENSORS)
    path = tmp_path / "model.safetensors"
    content, detected_count = path.read_bytes(), 0
    for index, byte in enumerate(content):
        path.write_bytes(content[:index] + bytes([byte ^ 1]) + content[index + 1 :])
        try:
            np.testing.assert_equal(read_tensors(tmp_path), TENSORS)  # Only the checksum's own key was damaged.
        except UserError:
            detected_count += 1
    assert detected_count >= len(content) - len("__metadata__swin_flax_checksum")


@pytest.mark.parametrize(
    ("key_path", "value", "message"),
    [
        (("architecture", "normalisation"), "per-crop", "normalisation='per-crop' is invalid"),
        (("architecture", "grey"), "false", "grey='false' is invalid"),
        (("architecture",), None, "backbone is missing"),
        (("class_names",), ["a", "b", "closed"], "does not match num_classes=2"),
        (("positive_class",), "yawn", "positive_class='yawn'"),
        (("format_version",), 5, "Upgrade"),
    ],
)
def test_parse_info_names_invalid_field(key_path, value, message):
    with pytest.raises(UserError, match=f"^bundle .*{message}"):
        parse_info(replace_field(key_path, value), "bundle")


@settings(deadline=None, derandomize=True, database=None)
@given(st.sampled_from(KEY_PATHS), JSON_VALUES)
def test_parse_info_gives_usable_model_or_user_error(key_path, value):
    try:
        info = parse_info(replace_field(key_path, value), "bundle")
        Classifier(info.architecture, rngs=None)
    except UserError:
        return
    assert CropSettings(**info.crop_settings).max_pixels >= 1
    assert parse_info(json.dumps(info.to_json(), allow_nan=False), "bundle") == info


def test_model_info_stores_other_condition_as_version_3():
    condition = {"attribute": "glasses", "values": ["no", "yes", "unknown"]}
    architecture = STORED["architecture"] | {"condition": condition}
    stored = STORED | {"format_version": 3, "architecture": architecture, "class_values": [0, 7.5]}
    info = parse_info(json.dumps(stored), "bundle")
    assert (info.architecture.condition.values, info.class_values) == (("no", "yes", "unknown"), (0, 7.5))
    assert json.loads(json.dumps(info.to_json())) == stored
    with pytest.raises(UserError, match="class_values does not match"):
        parse_info(json.dumps(stored | {"class_values": [0]}), "bundle")
    condition["values"].pop()
    with pytest.raises(UserError, match=r"values=.* is invalid"):
        parse_info(json.dumps(stored), "bundle")
