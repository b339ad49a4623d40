import errno
import json
import os
import re
import sys

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import swin_flax
from swin_flax import convert_weights
from swin_flax.core.downloads import MODELS_ENV_VAR
from swin_flax.core.errors import UserError
from swin_flax.models.registry import build_backbone
from swin_flax.weights import converted, retinaface
from swin_flax.weights.bundle import read_tensors
from swin_flax.weights.checkpoint import Checkpoint, read_checkpoint
from swin_flax.weights.convert import convert_from_timm, convert_to_timm
from swin_flax.weights.pretrained import load_pretrained_weights, read_weights
from swin_flax.weights.resize import resize_position_tables
from swin_flax.weights.tensors import get_state_dict, load_state_dict
from swin_flax.weights.timm_names import rename_to_timm
from tools.peers.parity_cases import make_noise

QKV = "blocks.3.attn.qkv.weight"


def make_seeded_tensors(name, size=(224, 224)):
    return {
        path: make_noise(path, tensor.shape)
        for path, tensor in get_state_dict(build_backbone(name, size, rngs=None)).items()
    }


def save_tensors(tensors, path):
    safetensors.numpy.save_file({name: np.ascontiguousarray(value) for name, value in tensors.items()}, path)
    return str(path)


def run_conversion(model, output, *flags):
    convert_weights.main(["--model", str(model), "--output", str(output), *flags])
    return str(output)


@pytest.fixture(scope="module")
def vit():
    return make_seeded_tensors("vit_tiny")


@pytest.fixture
def timm_vit(vit):
    return convert_to_timm("vit_tiny", vit) | {"head.weight": np.zeros((1000, 192), np.float32)}


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda tensors: tensors.pop(QKV), f"Missing: {QKV}."),
        (lambda tensors: tensors.update({"blocks.0.ls1.gamma": np.ones(192)}), "Unused: blocks.0.ls1.gamma."),
        (lambda tensors: tensors.update({QKV: tensors[QKV].T}), f"Misshapen: {QKV} is (192, 576), not (576, 192)."),
        (lambda tensors: tensors.update({"pos_embed": np.ones((1, 190, 192))}), "pos_embed is (1, 190, 192)"),
    ],
)
def test_convert_from_timm_names_mismatched_tensor(timm_vit, modify, message):
    modify(timm_vit)
    with pytest.raises(UserError, match=re.escape(message)):
        convert_from_timm(Checkpoint(timm_vit), "vit_tiny")


def test_load_state_dict_changes_nothing_on_error(vit):
    backbone = build_backbone("vit_tiny", rngs=None)
    with pytest.raises(UserError, match="Misshapen: norm/scale"):
        load_state_dict(backbone, vit | {"norm/scale": np.ones(3)})
    assert all(isinstance(tensor, jax.ShapeDtypeStruct) for tensor in get_state_dict(backbone).values())


def test_convert_weights_infers_backbone_and_round_trips(vit, timm_vit, tmp_path, capsys):
    flax_directory = run_conversion(save_tensors(timm_vit, tmp_path / "vit.safetensors"), tmp_path / "flax_directory")
    assert capsys.readouterr().out.startswith("vit_tiny at 224x224: 150 tensors, 5,524,416 values")
    np.testing.assert_equal(load_pretrained_weights("vit_tiny", (224, 224), flax_directory), vit)
    timm_directory = run_conversion(flax_directory, tmp_path / "timm", "--to", "timm")
    np.testing.assert_equal(
        safetensors.numpy.load_file(f"{timm_directory}/model.safetensors"), convert_to_timm("vit_tiny", vit)
    )
    with pytest.raises(UserError, match="holds vit_tiny, and the backbone is vit_small"):
        load_pretrained_weights("vit_small", (224, 224), flax_directory)
    with pytest.raises(UserError, match="already exists"):
        run_conversion(timm_directory, flax_directory)


def test_read_weights_takes_normalization_and_image_size_from_config(tmp_path):
    tall = make_seeded_tensors("deit_tiny", (80, 48))
    save_tensors(convert_to_timm("deit_tiny", tall), tmp_path / "model.safetensors")
    settings = {"input_size": [3, 80, 48], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    assert read_weights(str(tmp_path)).name == "deit_tiny"
    wide = load_pretrained_weights("deit_tiny", (48, 80), tmp_path)
    np.testing.assert_equal(wide, resize_position_tables("deit_tiny", tall, (80, 48), (48, 80)))
    assert not np.array_equal(wide["embedding/pos_embed"], tall["embedding/pos_embed"])
    with pytest.raises(UserError, match="normalized by mean"):
        load_pretrained_weights("vit_tiny", (80, 48), tmp_path)


@pytest.mark.parametrize("seed", range(8))
def test_convert_from_timm_infers_image_and_window_size(seed):
    side, window_size = np.random.default_rng(seed).integers((4, 1), (400, 14)).tolist()
    shapes = get_state_dict(build_backbone("swin_tiny", (side, side), rngs=None, window_size=window_size))
    stored = convert_to_timm("swin_tiny", {path: np.zeros(x.shape[::-1], np.float32).T for path, x in shapes.items()})
    weights = convert_from_timm(Checkpoint(stored), "swin_tiny")
    rebuilt = build_backbone("swin_tiny", weights.image_size, rngs=None, window_size=weights.window_size)
    assert get_state_dict(rebuilt) == shapes


def test_convert_weights_stores_window_size_and_head(tmp_path, capsys, caplog):
    shapes = get_state_dict(build_backbone("swin_tiny", (32, 96), rngs=None, window_size=12))
    tensors = {path: make_noise(path, tensor.shape) for path, tensor in shapes.items()}
    head = {"head.fc.weight": make_noise("head", (3, 768)), "head.fc.bias": np.ones(3, np.float32)}
    file = save_tensors(convert_to_timm("swin_tiny", tensors) | head, tmp_path / "swin.safetensors")
    flags = ("--backbone", "swin_tiny")
    with pytest.raises(UserError, match="--image-size HEIGHT WIDTH"):
        run_conversion(file, tmp_path / "out", *flags)
    output = run_conversion(file, tmp_path / "out", *flags, "--image-size", "32", "96")
    assert re.match(r"swin_tiny at 32x96 with window_size=12: .* a head of 3 classes", capsys.readouterr().out)
    assert json.loads((tmp_path / "out/backbone.json").read_text())["format_version"] == 2
    model = swin_flax.create_backbone("swin_tiny", (32, 96), pretrained=output, window_size=12, num_classes=3)
    np.testing.assert_equal(jax.device_get(get_state_dict(model.backbone)), tensors)
    np.testing.assert_equal(np.asarray(model.head.kernel[...]), head["head.fc.weight"].T)
    model = swin_flax.create_backbone("swin_tiny", (32, 96), pretrained=output, num_classes=4)
    assert model.backbone.stages[0].blocks[0].attn.position_bias.shape == (13, 13, 3)
    assert "saved with window_size=12" in caplog.text
    assert "a head of 3 classes, so the head of num_classes=4 starts random" in caplog.text


def test_read_weights_infers_image_size_of_vit(tmp_path):
    file = save_tensors(convert_to_timm("vit_tiny", make_seeded_tensors("vit_tiny", (96, 96))), tmp_path / "vit")
    assert read_weights(file, "vit_tiny").image_size == (96, 96)
    assert read_weights(file, "vit_tiny", saved_size=(64, 144)).image_size == (64, 144)
    with pytest.raises(UserError, match=re.escape("fit image_size=(96, 96), and not (64, 64)")):
        read_weights(file, "vit_tiny", saved_size=(64, 64))


@pytest.mark.parametrize(
    ("shapes", "num_classes"),
    [
        ({"head.1": (5, 192)}, 5),
        ({"fc": (5, 192, 1, 1)}, 5),
        ({"head": (5, 384)}, 0),
        ({"head": (5, 192), "head_dist": (5, 192)}, 0),
        ({"pooler.dense": (192, 192)}, 0),
    ],
)
def test_convert_from_timm_keeps_only_linear_head(vit, shapes, num_classes):
    head = {f"{layer}.weight": np.ones(shape) for layer, shape in shapes.items()}
    head |= {f"{layer}.bias": np.ones(shape[0]) for layer, shape in shapes.items()}
    assert convert_from_timm(Checkpoint(convert_to_timm("vit_tiny", vit) | head), "vit_tiny").num_classes == num_classes


@pytest.mark.parametrize(
    "renamed",
    [
        {
            "features.0.0.weight": "patch_embed.proj.weight",
            "features.1.0.attn.qkv.bias": "layers.0.blocks.0.attn.qkv.bias",
            "features.5.3.mlp.3.bias": "layers.2.blocks.3.mlp.fc2.bias",
            "features.2.norm.bias": "layers.1.downsample.norm.bias",
        },
        {
            "embeddings.patch_embeddings.projection.bias": "patch_embed.proj.bias",
            "encoder.layers.0.downsample.norm.bias": "layers.1.downsample.norm.bias",
            "encoder.layers.2.blocks.1.attention.o_proj.bias": "layers.2.blocks.1.attn.proj.bias",
            "layers.11.layernorm_after.bias": "blocks.11.norm2.bias",
        },
        {
            "conv_proj.bias": "patch_embed.proj.bias",
            "encoder.layers.encoder_layer_10.ln_2.bias": "blocks.10.norm2.bias",
        },
        {"features.1.conv.1.weight": "blocks.0.0.conv_pw.weight", "features.17.conv.3.bias": "blocks.6.0.bn3.bias"},
    ],
    ids=["torchvision_swin", "transformers_5", "torchvision_vit", "torchvision_mobilenet"],
)
def test_rename_to_timm_maps_library_names(renamed):
    assert rename_to_timm(renamed) == {name: name for name in renamed.values()}


def test_convert_from_timm_reads_microsoft_layout_at_custom_size():
    weights = make_seeded_tensors("swin_tiny", (64, 96))

    def shift_downsample(name):
        return re.sub(r"\d(?=\.downsample)", lambda stage: str(int(stage[0]) - 1), name)

    stored = {shift_downsample(name): value for name, value in convert_to_timm("swin_tiny", weights).items()}
    stored["layers.0.blocks.1.attn_mask"] = np.zeros(1)
    converted = convert_from_timm(Checkpoint(stored), "swin_tiny", likely_size=(64, 96)).tensors
    assert all(np.array_equal(converted[path], value) for path, value in weights.items())


def test_read_weights_gives_equal_tensors_for_both_hub_releases():
    try:
        microsoft_weights = read_weights("microsoft/swin-tiny-patch4-window7-224")
        timm_tensors = load_pretrained_weights("swin_tiny", (224, 224))
    except UserError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip("needs the Hugging Face hub")
    assert (microsoft_weights.name, microsoft_weights.tensors.keys()) == ("swin_tiny", timm_tensors.keys())
    assert all(np.array_equal(microsoft_weights.tensors[path], value) for path, value in timm_tensors.items())


def test_convert_from_timm_names_missing_qkv_projection():
    layer = "vit.encoder.layer.0.attention.attention"
    names = ["vit.embeddings.patch_embeddings.projection.bias", f"{layer}.query.bias", f"{layer}.value.bias"]
    with pytest.raises(UserError, match=r"blocks\.0\.attn\.key\.bias is missing"):
        convert_from_timm(Checkpoint({name: np.zeros(192) for name in names}), "vit_tiny")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_read_weights_casts_half_precision_to_float32(vit, timm_vit, tmp_path, dtype):
    file = save_tensors({name: value.astype(dtype) for name, value in timm_vit.items()}, tmp_path / "half.safetensors")
    scale = load_pretrained_weights("vit_tiny", (224, 224), file)["norm/scale"]
    np.testing.assert_array_equal(scale, vit["norm/scale"].astype(dtype).astype(np.float32), strict=True)


def test_read_weights_never_executes_pickled_code(vit, timm_vit, tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"model": {name: torch.tensor(value) for name, value in timm_vit.items()}}, tmp_path / "vit.pth")
    np.testing.assert_equal(load_pretrained_weights("vit_tiny", (224, 224), tmp_path / "vit.pth"), vit)
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module.pth")
    with pytest.raises(UserError, match="not a file of tensors"):
        read_weights(str(tmp_path / "module.pth"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent/model.safetensors", "No weights at absent/model.safetensors"),
        ("resnet50", "No weights at resnet50"),
        ("cut.safetensors", "cut.safetensors is damaged"),
        ("old.pth", "old.pth is damaged"),
        (".", "has no model.safetensors"),
        ("nobody/nothing", "nobody/nothing is not a local path, and could not be downloaded"),
    ],
)
def test_convert_weights_rejects_bad_source_without_writing(source, message, tmp_path, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    monkeypatch.chdir(tmp_path)
    for name in ("cut.safetensors", "old.pth"):
        (tmp_path / name).write_bytes(safetensors.numpy.save({"a": np.ones(9)})[:-1])
    with pytest.raises(UserError, match=message):
        run_conversion(source, "output")
    assert not (tmp_path / "output").exists()


def test_create_backbone_skips_initialization_when_pretrained(tmp_path, monkeypatch):
    weights = make_seeded_tensors("mobilenetv2")
    file = save_tensors(convert_to_timm("mobilenetv2", weights), tmp_path / "mobilenet.safetensors")
    monkeypatch.delattr("swin_flax.models.initializer._draw_values")
    backbone = swin_flax.create_backbone("mobilenetv2", 64, pretrained=file)
    np.testing.assert_equal(jax.device_get(get_state_dict(backbone)), weights)
    assert backbone.stages[0].bn1.use_running_average
    with pytest.raises(UserError, match="no pretrained weights for swin_nano"):
        swin_flax.create_backbone("swin_nano", pretrained=True)


def test_create_backbone_initializes_only_gate_of_vgg19_attention(tmp_path):
    weights = make_seeded_tensors("vgg19")
    file = save_tensors(convert_to_timm("vgg19", weights), tmp_path / "vgg.safetensors")
    loaded = jax.device_get(get_state_dict(swin_flax.create_backbone("vgg19_attention", pretrained=file)))
    assert all(np.array_equal(loaded.pop(path), value) for path, value in weights.items())
    assert all("/gate/" in path for path in loaded)
    assert loaded["stages/5/gate/fc1/kernel"].std() > 0


def test_convert_weights_extracts_encoder_of_trained_model(trained_run, tmp_path):
    with pytest.raises(UserError, match="Choose one with --stream"):
        run_conversion(trained_run, tmp_path / "mouth")
    with pytest.raises(UserError, match="timm has no model like swin_test"):
        run_conversion(trained_run, tmp_path / "mouth", "--stream", "mouth", "--to", "timm")
    weights = read_weights(run_conversion(trained_run, tmp_path / "mouth", "--stream", "mouth"))
    trained = {name: value for name, value in read_tensors(trained_run).items() if name.startswith("encoders/mouth/")}
    np.testing.assert_equal({f"encoders/mouth/{path}": value for path, value in weights.tensors.items()}, trained)


@pytest.mark.parametrize("export_format", ["flax", "timm"])
def test_read_weights_detects_damaged_converted_file(timm_vit, tmp_path, export_format):
    output = run_conversion(
        save_tensors(timm_vit, tmp_path / "vit.safetensors"), tmp_path / "out", "--to", export_format
    )
    (path,) = (tmp_path / "out").glob("*.safetensors")
    with path.open("r+b") as file:
        file.seek(2**20)
        file.write(bytes(4))
    with pytest.raises(UserError, match="checksum"):
        read_weights(output)


def test_convert_weights_runs_again_after_failed_write(timm_vit, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    source = save_tensors(timm_vit, tmp_path / "vit.safetensors")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(converted, "write_json", raise_disk_full)
        run_conversion(source, tmp_path / "out")
    run_conversion(source, tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["backbone.json", "backbone.safetensors"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", "[1]"),
        ("config.json", '{"pretrained_cfg": 3}'),
        ("config.json", '{"pretrained_cfg": {"input_size": 224}}'),
        ("preprocessor_config.json", '{"image_mean": [0.5]}'),
        ("backbone.json", '{"format_version": 1, "backbone": "vit_tiny", "image_size": [224]}'),
    ],
)
def test_read_weights_rejects_malformed_config(tmp_path, name, content):
    save_tensors({"a": np.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=r"JSON config|three numbers|image_size=\[224\]"):
        read_weights(str(tmp_path))


def test_load_detector_replaces_damaged_cache_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    if MODELS_ENV_VAR not in os.environ:
        pytest.skip(f"set {MODELS_ENV_VAR} to the directory of detector weights")
    monkeypatch.setattr(retinaface, "get_cache_directory", lambda: tmp_path)
    retinaface.load_detector()
    path = tmp_path / retinaface.CONVERTED_FILE
    content = path.read_bytes()
    path.write_bytes(content[:-1000] + bytes(1000))
    retinaface.load_detector()
    assert path.read_bytes() == content


def test_read_checkpoint_replaces_truncated_hub_cache_entry(tmp_path, monkeypatch):
    path, content = tmp_path / "model.safetensors", safetensors.numpy.save({"a": np.ones(9)})

    def download_file(_repository, name, force_download):
        if force_download:  # Otherwise the hub's client returns the cached file.
            path.write_bytes(content)
        return str(tmp_path / name)

    path.write_bytes(content[:-1])
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: str(path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    np.testing.assert_equal(read_checkpoint("owner/model").tensors, {"a": np.ones(9)})
