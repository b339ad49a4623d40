import json

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import ndimage

from swin_flax.inference.model import PACKAGED_BUNDLE
from swin_flax.models.architecture import Architecture
from swin_flax.models.classifier import Classifier
from swin_flax.models.zoom import zoom_center
from swin_flax.weights.bundle import load_bundle, save_bundle
from swin_flax.weights.metadata import INFO_FILE, ModelInfo, read_info
from swin_flax.weights.tensors import get_state_dict


@pytest.mark.parametrize("seed", range(6))
def test_zoom_center_equals_scipy_affine_transform(seed):
    rng = np.random.default_rng(seed)
    size, zoom = rng.integers(8, 40, 2), np.maximum(1, rng.uniform(0.3, 3, 2))
    images = rng.random((2, *size, 3), np.float32)
    scales = np.array([1, *1 / zoom, 1])
    expected = ndimage.affine_transform(images, scales, (np.array(images.shape) - 1) / 2 * (1 - scales), order=1)
    np.testing.assert_allclose(jax.jit(zoom_center, static_argnums=1)(images, tuple(zoom)), expected, atol=1e-6)


def test_bundle_with_zoom_reads_only_crop_center(tmp_path):
    architecture = Architecture("swin_test", {"eye": (16, 24)}, normalisation="per_crop", eye_zoom=(2, 1))
    info = ModelInfo(architecture, ("open", "closed"), "closed")
    save_bundle(tmp_path, info, get_state_dict(Classifier(architecture, rngs=nnx.Rngs(0))))
    classifier, stored = load_bundle(tmp_path)
    crops = np.random.default_rng(0).integers(0, 256, (1, 16, 24, 3), np.uint8).repeat(3, 0)
    crops[1, :3] = crops[1, -3:] = crops[2, :, :3] = 0
    original, without_top_and_bottom, without_left = nnx.jit(lambda m: m({"eye": crops}, np.zeros(3, int)))(classifier)
    assert stored == info
    np.testing.assert_allclose(without_top_and_bottom, original, atol=1e-7)
    assert np.abs(without_left - original).max() > 1e-4


def test_zoom_applies_only_to_single_eye_streams():
    streams = dict.fromkeys(["eye", "eyes", "face", "left_eye", "mouth", "right_eye"], (8, 8))
    model = Classifier(Architecture("swin_test", streams, normalisation="unit", eye_zoom=(2, 2)), rngs=None)
    crops = np.random.default_rng(0).integers(0, 256, (1, 8, 8, 3), np.uint8)
    unchanged = [stream for stream in streams if np.allclose(model.normalize_images(stream, crops), crops / 255)]
    assert unchanged == ["eyes", "face", "mouth"]


def test_bundle_version_1_has_no_zoom(tmp_path):
    stored = json.loads((PACKAGED_BUNDLE / INFO_FILE).read_text()) | {"format_version": 1}
    stored["architecture"].pop("eye_zoom", None)
    (tmp_path / INFO_FILE).write_text(json.dumps(stored))
    assert read_info(tmp_path).architecture.eye_zoom == (1, 1)
