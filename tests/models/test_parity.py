"""Our backbones against stored outputs of timm's. `tools/peers/timm_reference.py` regenerates them."""

import contextlib
import functools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import swin_flax
from swin_flax.core.errors import UserError
from swin_flax.models.layers import set_ops
from swin_flax.models.registry import build_backbone
from swin_flax.ops.cpu import CpuOps
from swin_flax.ops.reference import REFERENCE_OPS
from swin_flax.weights.checkpoint import Checkpoint
from swin_flax.weights.convert import convert_from_timm, convert_to_timm
from swin_flax.weights.pretrained import load_pretrained_weights
from swin_flax.weights.tensors import get_state_dict, load_state_dict
from swin_flax.weights.timm_names import TIMM_MAPPINGS
from tools.peers.parity_cases import (
    CASES,
    GRADIENT_SIZES,
    KEEP_THRESHOLDS,
    REFERENCE_FILE,
    compute_digest,
    make_images,
    make_noise,
    make_seeded_tensor,
)

TOLERANCE = 1e-4


def is_slow(case):
    if case.mode == "gradients":
        return case.backbone != "swin_tiny" or case.size != GRADIENT_SIZES[0]
    if case.options:
        return bool(case.source) or case.backbone not in ("swin_tiny", "vit_tiny")
    return not {"small", "base", "large"}.isdisjoint(case.backbone.split("_"))


def list_cases(*modes, has_options=False):
    return [
        pytest.param(case, id=str(case), marks=[pytest.mark.slow] if is_slow(case) else [])
        for case in CASES
        if case.mode in modes and bool(case.options) == has_options
    ]


@pytest.fixture
def ops():
    return CpuOps()


def read_reference(case, name):
    with np.load(REFERENCE_FILE) as stored:
        return stored[f"{case}/{name}"]


def read_timm_shapes(case):
    return {name: tuple(shape) for name, shape in json.loads(read_reference(case, "shapes").item()).items()}


@contextlib.contextmanager
def skip_without_hub(case):
    try:
        yield
    except UserError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(f"{case.source} needs the Hugging Face hub")


def make_timm_tensors(case):
    return {name: make_seeded_tensor(name, shape) for name, shape in read_timm_shapes(case).items()}


def create_model(case, directory):
    """Through the public function, from the hub or from a file of timm's tensors."""
    if not case.source:
        safetensors.numpy.save_file(make_timm_tensors(case), directory / "seeded.safetensors")
    with skip_without_hub(case):
        source = case.source or directory / "seeded.safetensors"
        return swin_flax.create_backbone(case.backbone, case.size, pretrained=source, **case.options)


def load_backbone(case, ops):
    if case.source:
        with skip_without_hub(case):
            weights = load_pretrained_weights(case.backbone, case.size, case.source)
    else:
        weights = convert_from_timm(Checkpoint(make_timm_tensors(case), case.size), case.backbone).tensors
    backbone = build_backbone(case.backbone, case.size, rngs=None)
    load_state_dict(backbone, weights)
    set_ops(backbone, ops)
    if case.mode != "training":
        backbone.eval()
    return backbone


@nnx.jit
def compute_features(backbone, pixels, key=None):
    return backbone(pixels, key)


@nnx.jit
@functools.partial(nnx.grad, has_aux=True)
def compute_gradients(backbone, pixels):
    features = backbone(pixels)
    return (features * make_noise("loss", features.shape)).sum(), features


def assert_features_match(case, features):
    expected = read_reference(case, "features")
    scale = 1 if case.backbone.startswith("swin") else np.abs(expected).max()
    error = np.abs(features - expected).max() / scale
    print(f"features {error:.1e}")
    assert error < TOLERANCE
    # The two images must differ by far more than the tolerance, or the check would not see the input.
    assert np.abs(expected[0] - expected[1]).max() / scale > 20 * TOLERANCE


def assert_tensors_match(case, state):
    """Each tensor within the tolerance of its own norm."""
    tensors = convert_to_timm(case.backbone, get_state_dict(state))
    expected = read_reference(case, "digest")
    # A window of one token has no use for its position bias, whose gradient is then rounding noise.
    norms = np.maximum(expected[:, 0], 1e-3 * np.median(expected[:, 0]))
    errors = dict(zip(sorted(tensors), np.abs(compute_digest(tensors) - expected).max(axis=1) / norms, strict=True))
    print(f"tensors {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


@pytest.mark.parametrize("case", list_cases("features"))
def test_features_match_timm(case, ops):
    assert_features_match(case, compute_features(load_backbone(case, ops), make_images(case)))


@pytest.mark.parametrize("case", list_cases("features", "logits", has_options=True))
def test_create_backbone_matches_timm_with_head_or_window_size(case, tmp_path):
    assert_features_match(case, compute_features(create_model(case, tmp_path), make_images(case)))


@pytest.mark.parametrize("case", list_cases("features_only", has_options=True))
def test_feature_maps_match_timm(case, tmp_path):
    model = create_model(case, tmp_path)
    feature_maps, expected = compute_features(model, make_images(case)), read_reference(case, "digest")
    assert [list(x.shape) for x in feature_maps] == read_reference(case, "feature_shapes").tolist()
    info = [model.feature_info.channels(), model.feature_info.reduction()]
    assert info == read_reference(case, "feature_info").tolist()
    digest = compute_digest({str(index): np.asarray(x) for index, x in enumerate(feature_maps)})
    error = (np.abs(digest - expected) / expected[:, :1]).max()
    print(f"feature maps {error:.1e}")
    assert error < TOLERANCE


@pytest.mark.parametrize("case", list_cases("drop_path", has_options=True))
def test_stochastic_depth_matches_timm_with_fixed_masks(case, tmp_path, monkeypatch):
    monkeypatch.setattr(jax.random, "bernoulli", lambda _key, probability, _: probability > np.array(KEEP_THRESHOLDS))
    model = create_model(case, tmp_path)
    model.train()
    assert_features_match(case, compute_features(model, make_images(case), jax.random.key(0)))


@pytest.mark.parametrize("case", list_cases("gradients"))
@pytest.mark.parametrize("ops", [CpuOps(), REFERENCE_OPS], ids=lambda ops: ops.name)
def test_gradients_match_timm(case, ops):
    gradients, features = compute_gradients(load_backbone(case, ops), make_images(case))
    assert_features_match(case, features)
    assert_tensors_match(case, gradients)


@pytest.mark.parametrize("case", list_cases("training"))
def test_batch_norm_statistics_match_timm(case, ops):
    backbone = load_backbone(case, ops)
    assert_features_match(case, compute_features(backbone, make_images(case)))
    assert_tensors_match(case, nnx.state(backbone, nnx.BatchStat))


@pytest.mark.parametrize("name", TIMM_MAPPINGS)
def test_parameter_count_and_exported_tensors_match_timm(name):
    case = next(case for case in CASES if case.backbone == name and not (case.source or case.options))
    backbone = build_backbone(name, case.size, rngs=None)
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(backbone, nnx.Param))) == read_reference(
        case, "parameters"
    )
    placeholders = {path: np.broadcast_to(0, tensor.shape) for path, tensor in get_state_dict(backbone).items()}
    assert {key: tensor.shape for key, tensor in convert_to_timm(name, placeholders).items()} == read_timm_shapes(case)
