import json
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax2onnx
import numpy as np
import onnx
import pytest
from flax import nnx

from input_pipeline.shards import Shards, decode_crop
from swin_flax import export
from swin_flax.core.errors import UserError
from swin_flax.core.files import write_json
from swin_flax.core.locks import OutputLockedError, lock_path
from swin_flax.exporting import onnx_graph, quantization
from swin_flax.exporting.exporter import UNUSED_PLUGINS, export_model
from swin_flax.exporting.stablehlo import convert_to_stablehlo
from swin_flax.inference.examples import Example, build_model_input
from swin_flax.inference.loading import open_model
from swin_flax.inference.model import PACKAGED_BUNDLE, PACKAGED_ONNX
from swin_flax.models.architecture import Architecture
from swin_flax.models.classifier import Classifier
from swin_flax.models.registry import BUILT_IN_BACKBONES
from swin_flax.weights.bundle import load_bundle, save_bundle
from swin_flax.weights.metadata import ModelInfo, read_info
from swin_flax.weights.tensors import get_state_dict

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:jax2onnx")


def write_random_bundle(directory, architecture):
    """No tensor keeps a value, such as FiLM's zeros, that would hide a defect."""
    rng = np.random.default_rng(0)

    def make_tensor(name, shape):
        if name.endswith("kernel"):
            return rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[:-1])))
        return 0.1 * rng.standard_normal(shape, np.float32) + name.endswith(("scale", "var"))

    shapes = get_state_dict(nnx.state(Classifier(architecture, rngs=None)))
    info = ModelInfo(architecture, ("alert", "drowsy"), "drowsy")
    save_bundle(directory, info, {name: make_tensor(name, tensor.shape) for name, tensor in shapes.items()})
    return directory


@pytest.mark.parametrize(("flags", "tolerance"), [([], 1e-5), (["--format=stablehlo"], 1e-5), (["--int8"], 0.05)])
def test_export_matches_model_on_real_crops(trained_run, synthetic_shards, tmp_path, flags, tolerance):
    data = [f"--data={synthetic_shards}"] if "--int8" in flags else []
    export.main([f"--model={trained_run}", f"--output={tmp_path / 'model'}", *flags, *data])
    reference, exported = open_model(trained_run), open_model(tmp_path / "model")
    assert exported.info == reference.info
    records = Shards(synthetic_shards).records("test")[:4]
    examples = [Example({key: decode_crop(crop) for key, crop in r.crops.items()}, r.gender) for r in records]
    inputs = build_model_input(reference.info.architecture, examples)
    np.testing.assert_allclose(
        exported.predict_probabilities(*inputs), reference.predict_probabilities(*inputs), atol=tolerance
    )
    if "--format=stablehlo" in flags:
        assert jax.export.deserialize(bytearray((tmp_path / "model").read_bytes())).platforms == ("cpu", "cuda", "tpu")
    else:
        graph = onnx.load(tmp_path / "model", format="protobuf")
        onnx.checker.check_model(graph)
        assert {node.domain for node in graph.graph.node} == {""}
        assert any(tensor.data_type == onnx.TensorProto.INT8 for tensor in graph.graph.initializer) == bool(data)


def test_export_skips_unused_plugins_silently(tmp_path):
    command = [sys.executable, "-v", "-m", "swin_flax.export", f"--output={tmp_path / 'model.onnx'}"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "import 'jax2onnx.plugins.jax." in log
    assert not [name for name in UNUSED_PLUGINS if name in log]
    assert all((Path(jax2onnx.__file__).parents[1] / name.replace(".", "/")).is_dir() for name in UNUSED_PLUGINS)


def test_export_supports_padded_windows_attention_fusion_and_concat_conditioning(tmp_path):
    streams = {"eyes": (20, 36), "mouth": (20, 36)}
    options = {"fusion": "attention", "conditioning": "concat", "head": "mlp", "shared_encoder": True, "dropout": 0.1}
    bundle = write_random_bundle(tmp_path, Architecture("swin_test", streams, **options))
    assert "Checked against JAX" in export_model(bundle, "onnx", tmp_path / "model.onnx")


@pytest.mark.parametrize("export_format", ["onnx", "stablehlo"])
def test_export_includes_zoom(tmp_path, export_format):
    bundle = write_random_bundle(tmp_path, Architecture("swin_test", {"eye": (16, 24)}, grey=True, eye_zoom=(1.7, 1.2)))
    export_model(bundle, export_format, tmp_path / "exported")
    inputs = {"eye": np.random.default_rng(0).integers(0, 256, (3, 16, 24, 1), np.uint8)}, np.zeros(3, np.int32)
    expected = open_model(bundle).predict_probabilities(*inputs)
    np.testing.assert_allclose(open_model(tmp_path / "exported").predict_probabilities(*inputs), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backbone", [n for n in BUILT_IN_BACKBONES if not {"small", "base", "large"} & set(n.split("_"))]
)
def test_export_supports_every_backbone_family(tmp_path, backbone):
    bundle = write_random_bundle(tmp_path, Architecture(backbone, {"face": (80, 96)}))
    assert "Checked against JAX" in export_model(bundle, "onnx", tmp_path / "model.onnx")


def test_export_rejects_wrong_conversion(tmp_path, monkeypatch):
    def replace_relu_with_add(graph):
        node = next(node for node in graph.node if node.op_type == "Max")
        node.op_type = "Add"

    monkeypatch.setattr(onnx_graph, "_rewrite_operators", replace_relu_with_add)
    with pytest.raises(UserError, match="differs from the JAX model"):
        export.main([f"--output={tmp_path / 'model.onnx'}"])
    assert not list(tmp_path.iterdir())


def test_export_rejects_bad_calibration(tmp_path, synthetic_shards, monkeypatch):
    shutil.copytree(PACKAGED_BUNDLE, tmp_path / "model")
    write_json(
        tmp_path / "model/model.json",
        read_info(PACKAGED_BUNDLE).to_json() | {"class_names": ("alert", "drowsy"), "positive_class": "drowsy"},
    )
    quantize_model = quantization.quantize_model
    black_images = [{"eye": np.zeros((1, 48, 48, 1), np.uint8)}]
    monkeypatch.setattr(quantization, "quantize_model", lambda graph, _: quantize_model(graph, black_images))
    with pytest.raises(UserError, match="without --int8"):
        export_model(tmp_path, "onnx", tmp_path / "model.onnx", synthetic_shards)
    assert not (tmp_path / "model.onnx").exists()


def test_export_rejects_invalid_flags(tmp_path, synthetic_shards):
    (tmp_path / "mine").write_text("mine")
    new = f"--output={tmp_path / 'new'}"
    for flags, message in [
        ([f"--output={tmp_path / 'mine'}"], "--overwrite"),
        ([f"--output={tmp_path}"], "is a directory"),
        ([new, "--int8"], "--data"),
        ([new, "--int8", "--format=stablehlo", "--data=x"], "--format onnx"),
        ([new, "--int8", f"--data={synthetic_shards}"], "classes"),
        ([new, f"--model={PACKAGED_ONNX}"], "No trained model"),
    ]:
        with pytest.raises(UserError, match=message):
            export.main(flags)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_open_model_rejects_damaged_foreign_and_newer_files(tmp_path):
    foreign, newer = onnx.load(PACKAGED_ONNX), onnx.load(PACKAGED_ONNX)
    del foreign.metadata_props[:]
    onnx.helper.set_model_props(newer, {"swin_flax": json.dumps({"format_version": 99})})
    for content, message in [
        (b"", "damaged"),
        (PACKAGED_ONNX.read_bytes()[:5000], "damaged"),
        (b"PK\x05\x06" + bytes(18), "damaged"),
        (foreign.SerializeToString(), "did not write"),
        (newer.SerializeToString(), "Upgrade"),
    ]:
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(UserError, match=message):
            open_model(tmp_path / "model")


def test_export_reports_failed_write_and_runs_again(tmp_path):
    flags, limits = [f"--output={tmp_path / 'model.onnx'}"], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(UserError, match="set TMPDIR"):
            export.main(flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
    export.main(flags)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_export_refuses_output_of_another_process(tmp_path):
    with lock_path(tmp_path / "model.onnx"), pytest.raises(OutputLockedError):
        export.main([f"--output={tmp_path / 'model.onnx'}", "--overwrite"])


def test_export_requests_full_float32_precision(tmp_path):
    """By default a GPU rounds the operands to TF32 and a TPU to bfloat16, which would fail the verification."""
    options = {"fusion": "attention", "conditioning": "film", "eye_zoom": (1.5, 1.5)}
    swin_bundle = write_random_bundle(
        tmp_path, Architecture("swin_test", {"eye": (20, 20), "mouth": (8, 8)}, **options)
    )
    for bundle in (swin_bundle, PACKAGED_BUNDLE):
        module = jax.export.deserialize(bytearray(convert_to_stablehlo(*load_bundle(bundle)))).mlir_module()
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", module)
        assert products
        assert [line for line in products if "HIGHEST" not in line] == []


@pytest.mark.parametrize("export_format", ["onnx", "stablehlo"])
def test_open_model_detects_damaged_export(tmp_path, export_format):
    content = PACKAGED_ONNX.read_bytes()
    if export_format == "stablehlo":
        content = convert_to_stablehlo(*load_bundle(PACKAGED_BUNDLE))
    for index in np.linspace(0, len(content) - 1, 20, dtype=int):
        (tmp_path / "model").write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        with pytest.raises(UserError, match="checksum"):
            open_model(tmp_path / "model")
