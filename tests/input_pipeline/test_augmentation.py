import dataclasses

import jax
import numpy as np
import pytest

from input_pipeline.augmentation import AUGMENTATION_STRENGTHS, augment_image, sample_device_params
from input_pipeline.batches import BatchOptions, stack_examples
from input_pipeline.device_augmentation import apply_device_augmentation
from input_pipeline.loader import create_training_batches
from input_pipeline.shards import Shards


@pytest.mark.parametrize("name", AUGMENTATION_STRENGTHS)
@pytest.mark.parametrize("shape", [(8, 8, 1), (9, 31, 3)])
def test_augment_image_keeps_shape_and_input(name, shape):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, shape, np.uint8)
    original = image.copy()
    results = [augment_image(image, AUGMENTATION_STRENGTHS[name], bool(index % 2), rng) for index in range(100)]
    assert {(result.shape, result.dtype) for result in results} == {(shape, np.dtype(np.uint8))}
    assert len({result.tobytes() for result in results}) == 100
    np.testing.assert_equal(image, original)


@pytest.mark.parametrize("shape", [(48, 48, 1), (20, 64, 3), (4, 4, 1)])
@pytest.mark.parametrize("max_value", [0, 255])
def test_camera_augmentation_is_finite_and_deterministic(shape, max_value):
    image = np.random.default_rng(0).integers(max_value + 1, size=shape, dtype=np.uint8)
    strength = AUGMENTATION_STRENGTHS["cameras"]
    with np.errstate(invalid="raise", divide="raise"):
        for seed in range(150):
            first, second = (augment_image(image, strength, True, np.random.default_rng(seed)) for _ in range(2))
            assert (first.shape, first.dtype) == (shape, np.uint8)
            np.testing.assert_equal(first, second)


def test_infrared_augmentation_is_invariant_to_exposure():
    bright = np.random.default_rng(0).integers(0, 50, (24, 24, 1), np.uint8) * 4
    for seed in range(20):
        first, second = (
            augment_image(image, AUGMENTATION_STRENGTHS["infrared"], False, np.random.default_rng(seed)).astype(int)
            for image in (bright, bright // 4 + 20)
        )
        assert np.abs(first - second).max() <= 8


@pytest.mark.parametrize("name", ["none", *AUGMENTATION_STRENGTHS])
@pytest.mark.parametrize("grayscale", [False, True])
def test_device_augmentation_matches_host(synthetic_shards, name, grayscale):
    options = BatchOptions({"eyes": (8, 21), "face": (96, 80)}, 48, grayscale)
    expected, batch = (
        create_training_batches(
            Shards(synthetic_shards), options, range(1), seed=0, augmentation=name, augment_on_device=on_device
        )[0]
        for on_device in (False, True)
    )
    assert ("augmentation" in batch) == (name not in ("none", "cameras"))
    actual = jax.device_get(jax.jit(apply_device_augmentation)(batch))
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for stream, images in actual["images"].items():
        assert images.dtype == np.uint8
        params = batch.get("augmentation", {}).get(stream, {})
        has_no_noise = params.get("noise", np.zeros((len(images), 2)))[:, 0] == 0
        errors = np.abs(images.astype(int) - expected["images"][stream])[has_no_noise]
        assert errors.max() <= 8  # OpenCV rounds positions to 1/32 pixel, which shows at sharp edges.
        assert errors.mean((1, 2, 3)).max() < 0.5


def test_device_noise_has_sampled_std_and_differs_between_rows():
    strength = dataclasses.replace(AUGMENTATION_STRENGTHS["heavy"], jitter=0, degradation_probability=1)
    rng, images = np.random.default_rng(0), np.full((4, 64, 64, 3), 128, np.uint8)
    params = stack_examples([sample_device_params(image.shape, strength, False, rng) for image in images])
    params["erase"][:] = 0
    augmented = apply_device_augmentation({"images": {"face": images}, "augmentation": {"face": params}})
    noise = np.asarray(augmented["images"]["face"]).reshape(4, -1) - 128.0
    np.testing.assert_allclose(noise.std(axis=1), params["noise"][:, 0], rtol=0.05)
    assert np.abs(np.corrcoef(noise) - np.eye(4)).max() < 0.05
