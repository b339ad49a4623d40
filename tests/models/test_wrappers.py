"""The options of `create_backbone` that timm has. `test_parity.py` compares their outputs with timm's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import swin_flax
from swin_flax.core.errors import UserError
from swin_flax.models.registry import build_backbone
from swin_flax.weights import pretrained
from swin_flax.weights.convert import BackboneWeights
from swin_flax.weights.tensors import get_state_dict
from tools.peers.parity_cases import make_noise

IMAGES = make_noise("images", (2, 16, 24, 3))
apply_model = nnx.jit(lambda model: model(IMAGES))


def create_model(**options):
    return swin_flax.create_backbone("swin_test", (16, 24), **options)


@pytest.fixture
def requested_sources(monkeypatch):
    """Replaces every checkpoint by zeros with no head."""
    sources = []

    def read_zeros(source, name, size, **_):
        sources.append(source)
        shapes = get_state_dict(build_backbone(name, size, rngs=None))
        return BackboneWeights(name, size, {path: np.zeros(x.shape, np.float32) for path, x in shapes.items()})

    monkeypatch.setattr(pretrained, "read_weights", read_zeros)
    monkeypatch.setattr(pretrained, "load_state_dict", lambda *_: None)
    return sources


def test_image_classifier_adds_trainable_head_to_same_backbone():
    classifier = create_model(num_classes=3, dtype=jnp.bfloat16)
    np.testing.assert_equal(*jax.device_get([get_state_dict(classifier.backbone), get_state_dict(create_model())]))
    logits = apply_model(classifier)
    assert (logits.shape, logits.dtype) == ((2, 3), jnp.float32)
    gradients = get_state_dict(nnx.jit(nnx.grad(lambda model: (model(IMAGES) ** 2).sum()))(classifier))
    assert gradients["head/kernel"].any()
    assert gradients["backbone/patch_embed/kernel"].any()


def test_feature_extractor_returns_out_indices_and_drops_unused_layers():
    first, last = apply_model(create_model(features_only=True))
    reordered = create_model(features_only=True, out_indices=(-1, 0))
    assert (reordered.feature_info.channels(), reordered.feature_info.reduction()) == ([16, 8], [8, 4])
    for actual, expected in zip(apply_model(reordered), (last, first), strict=True):
        np.testing.assert_array_equal(actual, expected)
    shallow = create_model(features_only=True, out_indices=[0])
    np.testing.assert_allclose(apply_model(shallow)[0], first, atol=1e-6)
    assert not [path for path in get_state_dict(shallow) if path.startswith(("backbone/stages/1", "backbone/norm"))]


@pytest.mark.parametrize(
    ("name", "source", "side"),
    [
        ("swin_base_384", "timm/swin_base_patch4_window12_384.ms_in1k", 384),
        ("swin_tiny_patch4_window7_224", "timm/swin_tiny_patch4_window7_224.ms_in1k", 224),
        ("swin_tiny_patch4_window7_224.ms_in22k", "timm/swin_tiny_patch4_window7_224.ms_in22k", 224),
    ],
)
def test_create_backbone_resolves_default_size_and_timm_names(name, source, side, requested_sources):
    assert swin_flax.create_backbone(name, pretrained=True).options.image_size == (side, side)
    assert requested_sources == [source]


def test_create_backbone_rejects_imagenet_head_that_it_cannot_load(requested_sources):
    with pytest.raises(UserError, match="classifier of deit_tiny_distilled is not one linear layer"):
        swin_flax.create_backbone("deit_tiny_distilled", pretrained=True, num_classes=1000)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("swin_test", {"num_classes": -1}, "num_classes=-1"),
        ("swin_test", {"window_size": 0}, "window_size=0"),
        ("swin_test", {"window_size": (7, 7)}, "window_size=(7, 7)"),
        ("swin_test", {"drop_path_rate": 1.0}, "drop_path_rate=1.0"),
        ("swin_test", {"features_only": True, "num_classes": 2}, "Feature maps have no head"),
        ("swin_test", {"out_indices": [0]}, "needs features_only=True"),
        ("swin_test", {"features_only": True, "out_indices": [2]}, "from 0 to 1"),
        ("resnet50", {"drop_path_rate": 0.1}, "only to transformers"),
        ("vit_tiny", {"window_size": 7, "pretrained": True}, "only to Swin"),
        ("resnet50", {"features_only": True, "pretrained": True}, "only to Swin"),
    ],
)
def test_create_backbone_rejects_invalid_option(name, options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        swin_flax.create_backbone(name, (16, 24), **options)
