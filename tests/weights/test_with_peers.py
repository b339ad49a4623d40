"""Round trips through the real timm, torchvision and Transformers, in the peers' environment."""

import json
import os
import subprocess

import jax
import numpy as np
import pytest
from flax import nnx

import swin_flax
from swin_flax import convert_weights
from swin_flax.weights.convert import BackboneWeights
from swin_flax.weights.converted import write_converted
from swin_flax.weights.pretrained import load_pretrained_weights, read_weights
from tools.benchmarks import harness
from tools.peers.parity_cases import REFERENCE_FILE, SWIN, Case, make_images

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(harness.PEER_PYTHON_ENV_VAR not in os.environ, reason=f"set {harness.PEER_PYTHON_ENV_VAR}"),
]


def compute_peer_features(case, code):
    script = f"""
import torch
from tools.peers.parity_cases import Case, make_images
pixels = torch.from_numpy(make_images({case!r})).permute(0, 3, 1, 2)
{code}
print(features.tolist())
"""
    return json.loads(subprocess.check_output([harness.get_peer_python(), "-c", script], cwd=harness.ROOT))


@pytest.mark.parametrize(
    "case", [Case("swin_tiny", (96, 224), SWIN), Case("resnet50", (66, 97), "timm/resnet50.a1_in1k")]
)
def test_timm_output_matches_after_conversion_to_timm(case, tmp_path):
    weights = BackboneWeights(case.backbone, case.size, load_pretrained_weights(case.backbone, case.size, case.source))
    write_converted(tmp_path / "ours", weights)
    convert_weights.main(["--model", str(tmp_path / "ours"), "--output", str(tmp_path / "timm"), "--to", "timm"])
    code = f"import timm; features = timm.create_model('local-dir:{tmp_path}/timm', pretrained=True).eval()(pixels)"
    with np.load(REFERENCE_FILE) as stored:
        np.testing.assert_allclose(compute_peer_features(case, code), stored[f"{case}/features"], atol=1e-4)


def test_timm_output_matches_after_conversion_with_window_size(tmp_path):
    case = Case("swin_tiny", (96, 96))
    code = f"""
import timm
from tools.peers.timm_reference import seed_tensors
model = seed_tensors(timm.create_model("swin_tiny_patch4_window7_224", img_size=96, window_size=12, num_classes=0))
torch.save(model.state_dict(), "{tmp_path}/model.pth")
features = model.eval()(pixels)
"""
    expected = compute_peer_features(case, code)
    convert_weights.main(["--model", str(tmp_path / "model.pth"), "--output", str(tmp_path / "ours")])
    convert_weights.main(["--model", str(tmp_path / "ours"), "--output", str(tmp_path / "timm"), "--to", "timm"])
    code = f"import timm; features = timm.create_model('local-dir:{tmp_path}/timm', pretrained=True).eval()(pixels)"
    np.testing.assert_allclose(compute_peer_features(case, code), expected, atol=1e-6)


def test_checkpoint_layouts_match_their_libraries(tmp_path):
    subprocess.check_call(
        [harness.get_peer_python(), "-m", "tools.peers.checkpoint_layouts", tmp_path], cwd=harness.ROOT
    )
    compute_outputs = nnx.jit(lambda model, x: {"features": model.backbone(x), "logits": model(x)})
    errors = {}
    for path in sorted(tmp_path.glob("*.json")):
        expected, checkpoint = json.loads(path.read_text()), path.with_suffix("")
        name = expected["options"]["name"]
        assert read_weights(str(checkpoint)).name == name.replace("deit", "vit")  # Their tensors are the same.
        model = swin_flax.create_backbone(pretrained=checkpoint, num_classes=2, **expected["options"])
        checkpoint.unlink()
        with jax.default_matmul_precision("highest"):
            outputs = compute_outputs(model, make_images(Case(name, model.backbone.options.image_size)))
        for key, output in outputs.items():
            scale = 1 if name.startswith("swin") else np.abs(expected[key]).max()
            errors[checkpoint.name, key] = np.abs(output - np.array(expected[key])).max() / scale
            print(f"{checkpoint.name} {key} {errors[checkpoint.name, key]:.1e}")
    assert len(errors) == 40
    assert {layout: error for layout, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.parametrize(
    ("name", "model", "features"),
    [
        ("swin_tiny", "SwinModel(SwinConfig())", "model(pixels).pooler_output"),
        (
            "deit_tiny_distilled",
            "DeiTForImageClassificationWithTeacher("
            "DeiTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768, layer_norm_eps=1e-6))",
            "model.deit(pixels).last_hidden_state[:, :2].mean(1)",
        ),
    ],
)
def test_backbone_output_matches_transformers(name, model, features, tmp_path):
    case = Case(name, (224, 224))
    code = f"""
from transformers import DeiTConfig, DeiTForImageClassificationWithTeacher, SwinConfig, SwinModel
torch.manual_seed(0)
model = {model}.eval()
for parameter in model.parameters():
    parameter.data += 0.02 * torch.randn_like(parameter)
model.save_pretrained("{tmp_path}")
features = {features}
"""
    expected = compute_peer_features(case, code)
    backbone = swin_flax.create_backbone(name, pretrained=tmp_path)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(nnx.jit(type(backbone).__call__)(backbone, make_images(case)), expected, atol=1e-4)
