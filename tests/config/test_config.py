import contextlib
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_flax import train
from swin_flax.config.experiments import load_experiment, split_overrides
from swin_flax.config.settings import SETTINGS, flatten_config, resolve_config
from swin_flax.core.errors import UserError


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--config.model.streams=eyes,mouth"], ("eyes", "mouth")),
        (["--config.model.streams=('eyes', 'mouth')"], ("eyes", "mouth")),
        (["--config.model.streams", "Eyes Mouth"], ("eyes", "mouth")),
        (["--config.model.image_size=96"], (96, 96)),
        (["--config.model.image_size=64x128"], (64, 128)),
        (["--config.model.sizes.eyes=(32, 96)"], (32, 96)),
        (["--config.model.eye_zoom=1.5 X 1"], (1.5, 1.0)),
        (["--config.model.pretrained=False"], False),
        (["--config.model.pretrained=weights/Swin.safetensors"], "weights/Swin.safetensors"),
        (["--config.model.conditioning=None"], "none"),
        (["--config.optimizer.learning_rate=1E-3"], 0.001),
        (["--config.optimizer.learning_rate=1"], 1.0),
        (["--config.data.grey"], True),
        (["--config.data.dir=2024"], "2024"),
        (["--config.data.dir=gs://bucket/a=b"], "gs://bucket/a=b"),
        (["--config.data.dir=~/shards"], str(Path.home() / "shards")),
        (["--config.loss.class_weights=1,2.5"], (1.0, 2.5)),
    ],
)
def test_split_overrides_parses_common_spellings(arguments, expected):
    overrides, others = split_overrides([*arguments, "--workdir", "here"])
    assert (list(overrides.values()), others) == ([expected], ["--workdir", "here"])


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.optimizer.learning_rat=1", "Did you mean optimizer.learning_rate"),
        ("--config.batch_size=8", "Did you mean data.batch_size"),
        ("--config.data.batch_size=0", "an integer of at least 1"),
        ("--config.data.batch_size=2.5", "an integer"),
        ("--config.optimizer.learning_rate=nan", "expected a number"),
        ("--config.optimizer.learning_rate=0,001", "expected a number"),
        ("--config.model.dropout=1", "below 1"),
        ("--config.model.fusion=mean", "sum, concat, attention"),
        ("--config.model.streams=eyes,eyes", "twice"),
        ("--config.model.image_size=100000", "below 2049"),
        ("--config.model.eye_zoom=0.6", "at least 1"),
        ("--config.model.eye_zoom=1,2", "decimal point"),
        ("--config.model.eye_zoom=1x2x3", "one for the height"),
        ("--config.model.shared_encoder=true", "one size for every stream"),
        ("--config.model.freeze=1", "random weights"),
        ("--config.data.dir", "needs a value"),
        ("--config.train.epochs=1e30", "an integer .* below 1e"),
    ],
)
def test_invalid_override_is_named(argument, message):
    with pytest.raises(UserError, match=message):
        train.main(["--config", "quickstart", "--print-config", argument])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("config.model.fusoin = 'sum'", r"line 4: .*fusoin.*fusion"),
        ("config.model.fusion = 3", "model.fusion cannot be 3"),
        ("config.model = {'fusoin': 'sum'}", "fusoin"),
        ("config.(", "invalid syntax"),
    ],
)
def test_invalid_config_file_is_explained(tmp_path, body, message):
    file = tmp_path / "mine.py"
    file.write_text(
        f"from swin_flax.config import *\ndef get_config():\n  config = defaults()\n  {body}\n  return config\n"
    )
    with pytest.raises(UserError, match=message):
        load_experiment(str(file)).build_config()


def test_load_experiment_finds_packaged_config_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_experiment("configs/quickstart.py") == load_experiment("quickstart")
    with pytest.raises(UserError, match="Did you mean quickstart"):
        load_experiment("quikstart")
    with pytest.raises(UserError, match="No config file"):
        load_experiment("mine/quickstart.py")


def test_print_config_round_trips(tmp_path, capsys):
    train.main(["--config", "paper2:cew_vgg19", "--print-config"])
    (tmp_path / "saved.json").write_text(capsys.readouterr().out, encoding="utf-8-sig")
    assert flatten_config(load_experiment(str(tmp_path / "saved.json")).build_config()) == flatten_config(
        load_experiment("paper2:cew_vgg19").build_config()
    )


def test_resolve_config_keeps_defaults():
    assert json.dumps(flatten_config(resolve_config()), sort_keys=True) == json.dumps(
        {k: v[0] for k, v in SETTINGS.items()}, sort_keys=True
    )


def test_docs_list_every_setting():
    manual = set(re.findall(r"`([\w.]+)`", (Path(__file__).parents[2] / "docs/training.md").read_text()))
    assert {key for key in SETTINGS if not key.startswith("model.sizes.")} <= manual


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("def get_config(): pass", "returned None"),
        ("get_config = dict\nROWS = ['small']", "ROWS must map"),
        ("get_config = dict\nROWS = {96: {'model.image_size': 96}}", "ROWS must map"),
        ("get_config = dict\nSEARCH = {'model.fusion': 'sum'}", "SEARCH must map"),
        ("raise KeyError", "line 1"),
    ],
)
def test_load_experiment_rejects_malformed_definitions(tmp_path, content, message):
    (tmp_path / "mine.py").write_text(content)
    with pytest.raises(UserError, match=message):
        load_experiment(str(tmp_path / "mine.py"))


def test_load_experiment_rejects_home_of_unknown_user():
    with pytest.raises(UserError, match="No config file"):
        load_experiment("~no_such_user/mine.py")


NUMBER_LIKE_TEXT = st.text("0123456789.,xe-+ ()'~/_naif\0", max_size=8)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | NUMBER_LIKE_TEXT,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values, max_size=2),
    max_leaves=4,
)


@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(st.sampled_from(sorted(SETTINGS)), JSON_VALUES, st.booleans())
def test_any_override_is_rejected_or_survives_config_json(key, value, on_command_line):
    with contextlib.suppress(UserError):
        overrides = split_overrides([f"--config.{key}={value}"])[0] if on_command_line else {key: value}
        config = resolve_config(overrides).to_dict()
        try:
            assert resolve_config(json.loads(json.dumps(config, allow_nan=False))).to_dict() == config
        except UserError as error:
            pytest.fail(f"the stored config is rejected: {error}")
