import itertools

import jax
import numpy as np
import pytest
from flax import nnx

from swin_flax.models.architecture import Architecture
from swin_flax.models.classifier import Classifier
from swin_flax.models.stacking import stack_tensors, unstack_tensors
from swin_flax.training.state import Network
from swin_flax.weights.tensors import get_state_dict

PAPER_STREAMS = {"eyes": (224, 224), "mouth": (224, 224)}
STREAMS = {"eyes": (8, 16), "mouth": (8, 16)}
GENDERS = np.arange(3, dtype=np.int32)


def build_classifier(**options):
    model = Classifier(Architecture("swin_test", STREAMS, **options), rngs=nnx.Rngs(0))
    model.eval()
    return model


def make_repeated_images():
    rng = np.random.default_rng(0)
    return {name: rng.integers(0, 256, (1, *size, 3), np.uint8).repeat(3, 0) for name, size in STREAMS.items()}


@nnx.jit
def compute_logits(model, images, gender):
    return model(images, gender)


@pytest.mark.parametrize(
    ("options", "expected", "tolerance"),
    [
        ({}, 55_041_782, 0),
        ({"head": "mlp", "hidden": (256,)}, 55_237_622, 0),
        ({"fusion": "attention", "head": "mlp", "hidden": (384,)}, 57_698_678, 0),
        ({"conditioning": "concat", "head": "mlp", "hidden": (256,)}, 55_440_000, 5_000),
        ({"conditioning": "concat", "fusion": "concat", "head": "mlp", "hidden": (384,)}, 56_230_000, 5_000),
        ({"shared_encoder": True}, 55_041_782 - 55_038_708 // 2, 0),
    ],
)
def test_parameter_counts_match_paper(options, expected, tolerance):
    total, _ = Network(Architecture("swin_tiny", PAPER_STREAMS, **options), "float32").count_parameters()
    assert abs(total - expected) <= tolerance


def test_film_is_initialized_to_identity():
    images = make_repeated_images()
    without = compute_logits(build_classifier(), images, GENDERS)
    assert np.abs(without).max() > 0
    np.testing.assert_allclose(
        compute_logits(build_classifier(conditioning="film"), images, GENDERS), without, atol=1e-7
    )


@pytest.mark.parametrize("conditioning", ["film", "concat"])
def test_conditioning_changes_logits_by_gender(conditioning):
    model = build_classifier(conditioning=conditioning)
    if conditioning == "film":
        kernel = model.film.output.kernel
        kernel[...] = np.random.default_rng(0).normal(0, 0.1, kernel.shape).astype(np.float32)
    for first, second in itertools.combinations(np.asarray(compute_logits(model, make_repeated_images(), GENDERS)), 2):
        assert np.abs(first - second).max() > 1e-4


@pytest.mark.parametrize(
    ("fusion", "head", "conditioning"),
    list(itertools.product(["sum", "concat", "attention"], ["linear", "mlp"], ["none", "film", "concat"])),
)
def test_head_returns_float32_logits_from_bfloat16_encoders(fusion, head, conditioning):
    architecture = Architecture("swin_test", STREAMS, 5, fusion=fusion, head=head, conditioning=conditioning)
    network = Network(architecture, "bfloat16")
    output = jax.eval_shape(lambda t: network.bind(t, training=False)(make_repeated_images(), GENDERS), network.shapes)
    assert (output.shape, output.dtype) == ((3, 5), np.float32)
    assert {tensor.dtype for tensor in network.shapes.values()} == {np.dtype(np.float32)}


def test_encoders_have_independent_initial_weights():
    tensors = get_state_dict(build_classifier())
    assert not np.array_equal(tensors["encoders/eyes/patch_embed/kernel"], tensors["encoders/mouth/patch_embed/kernel"])


def test_normalize_images_applies_each_method():
    def normalize(method, pixels):
        return np.asarray(
            Classifier(Architecture("swin_test", STREAMS, normalisation=method), rngs=None).normalize_images(
                "eyes", pixels
            )
        )

    gray = np.random.default_rng(0).integers(0, 100, (2, 8, 16, 1), np.uint8)
    np.testing.assert_allclose(normalize("unit", gray), gray.repeat(3, -1) / 255, atol=1e-6)
    np.testing.assert_allclose(normalize("pretrained", gray)[..., 2], (gray[..., 0] / 255 - 0.406) / 0.225, atol=1e-5)
    standardized = normalize("per_crop", gray)
    np.testing.assert_allclose(standardized.mean((1, 2, 3)), 0, atol=1e-5)
    np.testing.assert_allclose(normalize("per_crop", 2 * gray + 50), standardized, atol=0.04)
    np.testing.assert_allclose(normalize("per_crop", np.full_like(gray, 7)), 0, atol=1e-4)


@pytest.mark.parametrize(
    ("backbone", "options", "expected"),
    [
        ("swin_test", {}, {"eyes+mouth", "face"}),
        ("deit_tiny", {}, {"eyes+mouth", "face"}),
        ("swin_test", {"shared_encoder": True}, {"shared"}),
        ("eye_net", {}, {"eyes", "face", "mouth"}),
    ],
)
def test_stack_encoders_groups_transformers_of_equal_size(backbone, options, expected):
    streams = {"eyes": (16, 32), "face": (16, 16), "mouth": (16, 32)}
    network = Network(Architecture(backbone, streams, **options), "float32", stacked=True)
    assert {name.split("/")[1] for name in network.shapes if name.startswith("encoders/")} == expected
    assert network.count_parameters() == Network(network.architecture, "float32").count_parameters()


@pytest.mark.parametrize("shared_encoder", [False, True])
def test_stacked_encoders_compute_same_gradients(shared_encoder):
    architecture = Architecture("swin_test", STREAMS, drop_path=0.5, shared_encoder=shared_encoder, fusion="concat")
    tensors = jax.device_get(get_state_dict(Classifier(architecture, rngs=nnx.Rngs(0))))
    rng = np.random.default_rng(0)
    images = {name: rng.integers(0, 256, (3, *size, 3), np.uint8) for name, size in STREAMS.items()}

    def compute_gradients(network):
        def compute_loss(tensors):
            return network.bind(tensors, training=True)(images, GENDERS, jax.random.key(0))[:, 0].sum()

        return unstack_tensors(jax.device_get(jax.jit(jax.grad(compute_loss))(stack_tensors(tensors, network.shapes))))

    expected, actual = (compute_gradients(Network(architecture, "float32", stacked=flag)) for flag in (False, True))
    assert actual.keys() == expected.keys() == tensors.keys()
    for name, gradient in expected.items():
        np.testing.assert_allclose(actual[name], gradient, atol=1e-4 * max(np.abs(gradient).max(), 1e-3))
