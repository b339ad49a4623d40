"""Every Python name, flag and config key that the released manual shows. Removing one breaks users' programs."""

import importlib
import json
import re

import jax.numpy as jnp
import numpy as np
import pytest

import swin_flax
from input_pipeline.datasets.dataset import Dataset, Item, PerFrame
from input_pipeline.datasets.source import Source
from input_pipeline.shards import Shards, decode_crop
from swin_flax import train
from swin_flax.config import defaults, extend
from swin_flax.inference.heat_maps import Explainer, HeatMap
from swin_flax.models.backbone import Backbone

INPUT_FLAGS = "--model --cropped --detector --driver --every --gender"
FLAGS = {
    "prepare": "--classes --cropped --crops --dataset --detector --driver --every --examples --fold --folds "
    "--max-skipped --output --overwrite --positive --resplit --seed --source --split-by --subject-pattern --subjects "
    "--test-share --train-every --validation-share --workers",
    "train": "--config --coordinator --devices --distributed --dry-run --list-rows --num-processes --print-config "
    "--process-id --workdir",
    "evaluate": "--batch-size --data --model --no-faces --output --positive --predictions --split",
    "predict": f"{INPUT_FLAGS} --batch-size",
    "explain": f"{INPUT_FLAGS} --class --method --output",
    "compare": "--baseline --candidate --output --positive",
    "sweep": "--config --count --grid --index --keep-checkpoints --min-gain --no-refine --retry-failed --samples "
    "--search-seed --seeds --workdir",
    "export": "--data --format --int8 --model --output --overwrite",
    "monitor": "--cam --closed-above --csv --detector --driver --events --eyes-hidden-seconds --face-lost-seconds "
    "--gender --microsleep-seconds --model --no-sound --open-below --overwrite --perclos-limit --perclos-seconds "
    "--reopen-seconds --retry-seconds --rule --score-limit --seconds --show --sleep-seconds --smoothing-seconds "
    "--sound --summary --timeline --unresponsive-seconds --video-out",
    "convert_weights": "--backbone --model --output --stream --to",
}
FLAG_VALUES = {
    "prepare": "mrl nthu nthu_frames cew yawdd uta_rldd folder manifest synthetic yunet retinaface haar left right "
    "face face_margin eyes left_eye right_eye mouth eye frame",
    "train": "slurm ompi tpu",
    "explain": "gradcam cam",
    "export": "onnx stablehlo",
    "monitor": "paper",
    "convert_weights": "flax timm",
}
# Each key with its documented words, or else with one valid value.
CONFIG_VALUES = {
    "seed": [1],
    "data.dir": ["data/mrl"],
    "data.synthetic": [True],
    "data.batch_size": [256],
    "data.augmentation": ["none", "light", "heavy", "infrared", "cameras"],
    "data.most_per_subject": [100],
    "data.grey": [True],
    "data.normalisation": ["pretrained", "per_crop", "unit"],
    "data.hide_gender": [0.2],
    "data.shuffle_gender": [True],
    "data.workers": ["auto", 2],
    "model.backbone": ["vit_tiny"],
    "model.pretrained": [True, False, "timm/resnet50.a1_in1k"],
    "model.init_from": ["runs/first"],
    "model.streams": [["eyes", "mouth", "face", "face_margin", "left_eye", "right_eye"], ["eye"]],
    "model.image_size": [[64, 128]],
    **{f"model.sizes.{stream}": [[32, 96]] for stream in ("eyes", "mouth", "face", "face_margin", "eye")},
    **{f"model.sizes.{stream}": [[32, 32]] for stream in ("left_eye", "right_eye")},
    "model.eye_zoom": [[1.7, 1.2]],
    "model.shared_encoder": [True],
    "model.fusion": ["sum", "concat", "attention"],
    "model.conditioning": ["none", "film", "concat"],
    "model.head": ["linear", "mlp"],
    "model.hidden": [[64, 32]],
    "model.head_activation": ["gelu", "relu"],
    "model.dropout": [0.5],
    "model.drop_path": [0.2],
    "model.freeze": [2, "all"],
    "optimizer.name": ["adamw", "adam", "sgd"],
    "optimizer.learning_rate": [0.01],
    "optimizer.head_learning_rate": ["same", 0.01],
    "optimizer.weight_decay": [0.1],
    "optimizer.momentum": [0.8],
    "optimizer.clip_norm": [0],
    "optimizer.schedule": ["cosine", "plateau", "constant"],
    "optimizer.warmup_epochs": [1],
    "optimizer.plateau_factor": [0.5],
    "optimizer.plateau_patience": [3],
    "optimizer.average": ["none", "ema", "swa"],
    "optimizer.ema_decay": [0.99],
    "optimizer.swa_start_epoch": [2],
    "loss.label_smoothing": [0.1],
    "loss.class_weights": ["none", "balanced", [1, 2]],
    "loss.teacher": ["runs/teacher"],
    "loss.teacher_share": [0.25],
    "loss.temperature": [4],
    "train.epochs": [2],
    "train.steps_per_epoch": [10],
    "train.patience": [0],
    "train.log_steps": [5],
    "train.checkpoint_minutes": [0],
    "train.report": [False],
    "compute.dtype": ["auto", "float32", "bfloat16"],
    "compute.cpu_bfloat16": [True],
    "compute.layout": ["data", "fsdp"],
    "compute.accumulate": [2],
    "compute.remat": [True],
    "compute.profile_start": [3],
    "compute.profile_steps": [5],
}
CONFIG_NAMES = (
    "quickstart mrl_swin mrl_swin_short mrl_swin_long mrl_gender:none mrl_gender:film mrl_gender:shuffled "
    "mrl_backbones yawn_3s swt_dd_2s:gender_aware swt_dd_2s:agnostic swt_dd_2s:shuffled_gender swt_dd_2s:method "
    "swt_dd_3s:gender_aware swt_dd_3s:agnostic swt_dd_3s:shuffled_gender swt_dd_3s:method "
    "paper1:table4_vit_ss_frozen_none paper1:table6_s32 paper2:mrl_swin paper2:nthu_frames_vit paper2:cew_vgg19 "
    "algorithm1 quickstart_search eye_state"
)
CONFIG_FILE = """
from swin_flax.config import extend

ROWS = {"small": {"model.image_size": 96}}
SEARCH = {"model.head": ("linear", "mlp")}


def get_config():
    config = extend("swt_dd_3s")
    config.model.fusion = "attention"
    config.model.pretrained = True
    config.data.normalisation = "per_crop"
    return config
"""


@pytest.fixture
def resolve_config(capsys):
    def resolve(name, *flags):
        train.main(["--config", str(name), "--print-config", *flags])
        return json.loads(capsys.readouterr().out)

    return resolve


@pytest.mark.parametrize("verb", FLAGS)
def test_command_keeps_flags_and_values(verb, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(f"swin_flax.{verb}").main(["--help"])
    words = set(re.findall(r"[\w-]+", capsys.readouterr().out))
    assert not {*FLAGS[verb].split(), *FLAG_VALUES.get(verb, "").split()} - words


def test_config_keeps_keys_and_values(resolve_config, tmp_path):
    (tmp_path / "mine.py").write_text(CONFIG_FILE)
    for key, values in CONFIG_VALUES.items():
        for expected in values:
            separator = "x" if re.search("size|zoom", key) else ","
            text = separator.join(map(str, expected)) if isinstance(expected, list) else expected
            actual = resolve_config(tmp_path / "mine.py", f"--config.{key}={text}")
            for name in key.split("."):
                actual = actual[name]
            assert actual == expected, key
    model = resolve_config(f"{tmp_path / 'mine.py'}:small")["model"]
    assert (model["fusion"], model["image_size"]) == ("attention", [96, 96])
    assert (defaults().model.backbone, extend("quickstart").model.backbone) == ("swin_tiny", "swin_nano")


def test_packaged_configs_keep_names_and_rows(resolve_config):
    for name in CONFIG_NAMES.split():
        assert resolve_config(name)["model"]["streams"], name


def test_create_backbone_keeps_signature():
    backbone = swin_flax.create_backbone("swin_test", image_size=(8, 16), pretrained=False, dtype=jnp.bfloat16)
    assert isinstance(backbone, Backbone)
    assert backbone((np.zeros((2, 8, 16, 3)) / 255 - backbone.mean) / backbone.std).shape == (2, 16)


def test_shards_keep_record_fields(synthetic_shards):
    record = Shards(synthetic_shards).records("test")[0]
    assert decode_crop(record.crops["mouth"]).shape[2] == 3
    assert (record.subject, record.gender, record.frame) == ("synthetic002", "male", 0)
    assert record.source.startswith(record.subject)
    assert record.label in (0, 1)
    assert "lighting" in record.attributes


def test_dataset_reader_keeps_names():
    labels = PerFrame(b"01", ("alert", "drowsy"), "labels.txt")
    dataset = Dataset([Item("driver07/drowsy.mp4", label=labels, subject="driver07")])
    assert dataset.items[0].label[1] == "drowsy"
    assert callable(Source.videos)


def test_predictor_keeps_result_fields():
    predictor, image = swin_flax.load(detector="haar"), np.zeros((64, 64, 3), np.uint8)
    (result,) = predictor.predict([image], gender="female")
    assert (result.path, result.status, result.predicted, result.probabilities) == (None, "no_face", None, None)
    (streamed,) = predictor.stream([image], gender="female")
    assert streamed.frame == result.frame


def test_heat_map_keeps_names():
    heat_map = HeatMap(np.zeros((8, 8, 3), np.uint8), evidence=np.ones((2, 2), np.float32))
    assert heat_map.over_crop(width=6, height=4).shape == (4, 6)
    assert callable(Explainer.explain)


def test_monitor_keeps_arguments_and_result_fields():
    settings = swin_flax.MonitorSettings(microsleep_seconds=1.5)
    monitor = swin_flax.Monitor([], settings=settings, gender="female", detector="haar", seat="left", live=True)
    monitor.update(np.zeros((64, 64), np.uint8), 0.0)
    result = monitor.update(None, 0.1)
    assert (result.state, result.face, result.closure, result.alarm) == ("unknown", None, None, False)
    assert (result.closure_seconds, result.perclos, result.score, result.others) == (0, None, 0, {})
    assert tuple(result.eyes) == (None, None)
    assert [event.to_json()["cause"] for event in result.events] == ["source_lost"]
    assert "source_lost" in [event.to_json()["type"] for event in monitor.finish()]
    assert monitor.summary()["frames"] == 1
