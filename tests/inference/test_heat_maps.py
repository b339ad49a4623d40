import dataclasses

import cv2
import jax
import numpy as np
import pytest
from flax import nnx
from sklearn.linear_model import LogisticRegression

from input_pipeline.crops import crop_face
from input_pipeline.datasets.synthetic_faces import Appearance, draw_face
from input_pipeline.preparation.pipeline import prepare_synthetic
from swin_flax import train
from swin_flax.core.errors import UserError
from swin_flax.inference.examples import Example, build_model_input
from swin_flax.inference.heat_maps import Explainer
from swin_flax.inference.jax_model import JaxModel
from swin_flax.models.architecture import Architecture
from swin_flax.models.classifier import Classifier
from swin_flax.models.registry import BUILT_IN_BACKBONES
from swin_flax.weights.bundle import save_bundle
from swin_flax.weights.metadata import ModelInfo
from swin_flax.weights.pretrained import load_pretrained_weights
from swin_flax.weights.tensors import get_state_dict, load_state_dict

ALERT, DROWSY_OPENINGS = (
    (1.0, 0.1),
    {"closed eyes": (0.05, 0.1), "yawn": (1.0, 0.9)},
)  # Openings of the eyes and the mouth.


def draw_face_crop(seed, openings, side=96):
    rng = np.random.default_rng(seed)
    return crop_face(*draw_face(rng, *openings, Appearance.sample(rng), side=side), ["face"])["face"]


def open_bundle(directory, architecture, classifier=None):
    classifier = classifier or Classifier(architecture, rngs=nnx.Rngs(0))
    names = ("alert", "drowsy", "asleep")[: architecture.num_classes]
    save_bundle(directory, ModelInfo(architecture, names, "drowsy"), get_state_dict(classifier))
    return JaxModel(directory)


def measure_heat_ratio(explainer, signal, side=96, target=1):
    """The fraction of heat on the pixels that the signal changes, over their fraction of the area; and the maps."""
    heat_fractions, area_fractions, maps = [], [], []
    for seed in range(1000, 1020):
        drowsy, alert = draw_face_crop(seed, DROWSY_OPENINGS[signal], side), draw_face_crop(seed, ALERT, side)
        changed = (drowsy != alert).any(axis=2)
        maps.append(explainer.explain(Example({"face": (alert, drowsy)[target]}, "male"), target).maps["face"].evidence)
        heat = cv2.resize(maps[-1], changed.shape[::-1]).clip(0)
        heat_fractions.append(heat[changed].sum() / max(heat.sum(), 1e-12))
        area_fractions.append(changed.mean())
    return np.mean(heat_fractions) / np.mean(area_fractions), np.array(maps)


def test_grad_cam_locates_planted_eyelids_only_after_training(make_train_flags, tmp_path):
    prepare_synthetic(tmp_path / "data", examples=2000, subjects=60)
    settings = {"data.dir": tmp_path / "data", "data.normalisation": "pretrained", "optimizer.learning_rate": 3e-3}
    settings |= {"model.streams": "face", "model.image_size": 56, "train.epochs": 8}
    ratios = []
    for seed in range(3):
        train.main(make_train_flags(tmp_path / f"run{seed}", settings | {"seed": seed}))
        model = JaxModel(tmp_path / f"run{seed}")
        explainer = Explainer(model)
        closed, maps = measure_heat_ratio(explainer, "closed eyes")
        ratios.append(
            [
                closed,
                measure_heat_ratio(explainer, "yawn")[0],
                measure_heat_ratio(explainer, "closed eyes", target=0)[0],
            ]
        )
    random, random_maps = measure_heat_ratio(
        Explainer(open_bundle(tmp_path / "random", model.info.architecture)), "closed eyes"
    )
    correlation = np.corrcoef(maps.ravel(), random_maps.ravel())[0, 1]
    print(f"closed eyes, yawn, open eyes: {np.round(ratios, 2).tolist()}; random {random:.2f}, r = {correlation:.2f}")
    assert maps.shape[1:] == (7, 7)
    assert np.mean(ratios, axis=0)[0] >= 2 > random and abs(correlation) < 0.5


@pytest.mark.slow
def test_grad_cam_on_pretrained_swin_t_finds_yawns_and_open_eyes(tmp_path):
    architecture = Architecture("swin_tiny", {"face": (224, 224)})
    classifier = Classifier(architecture, rngs=nnx.Rngs(0))
    classifier.eval()
    load_state_dict(classifier.get_encoder("face"), load_pretrained_weights("swin_tiny", (224, 224)))
    openings = [ALERT, DROWSY_OPENINGS["closed eyes"], ALERT, DROWSY_OPENINGS["yawn"]] * 30
    images, _ = build_model_input(
        architecture, [Example({"face": draw_face_crop(*pair, 256)}) for pair in enumerate(openings)]
    )
    encode = nnx.jit(
        lambda model, batch: model.head.norm(model.get_encoder("face")(model.normalize_images("face", batch)))
    )
    features = np.concatenate([encode(classifier, batch) for batch in np.split(images["face"], 15)])
    probe = LogisticRegression(C=0.1, fit_intercept=False).fit(features, [opening != ALERT for opening in openings])
    classifier.head.output.kernel[...] = np.stack([np.zeros(768), probe.coef_[0]], axis=1).astype(np.float32)
    explainer = Explainer(open_bundle(tmp_path, architecture, classifier))
    ratios = {signal: measure_heat_ratio(explainer, signal, 256)[0] for signal in DROWSY_OPENINGS}
    ratios["open eyes"] = measure_heat_ratio(explainer, "closed eyes", 256, target=0)[0]
    print(ratios)
    # This model detects closed eyes by the absence of open ones, so only the other class's map locates them.
    assert ratios["yawn"] >= 2 and ratios["open eyes"] >= 2


def test_cam_applies_head_weights_at_each_position(tmp_path):
    architecture = Architecture("swin_test", {"eyes": (16, 32), "mouth": (16, 16)}, num_classes=3, fusion="concat")
    model = open_bundle(tmp_path, architecture)
    rng = np.random.default_rng(0)
    example = Example({name: rng.integers(0, 256, (20, 20, 3), np.uint8) for name in architecture.streams})
    images, gender = build_model_input(architecture, [example])
    compute_features = nnx.jit(
        lambda module: [
            module.get_encoder(name).forward_features(module.normalize_images(name, images[name]))[0]
            for name in module.streams
        ]
    )
    eyes, mouth = jax.device_get(compute_features(model.classifier))
    weights = np.asarray(model.classifier.head.output.kernel[...]) @ [-0.5, -0.5, 1]
    pooled = np.concatenate([eyes.mean(axis=(0, 1)), mouth.mean(axis=(0, 1))])
    weights = np.split((weights - weights.mean()) / np.sqrt(pooled.var() + 1e-5), 2)
    explanation = Explainer(model, "cam").explain(example, target=2)
    np.testing.assert_allclose(explanation.maps["eyes"].evidence, eyes @ weights[0], atol=1e-5)
    np.testing.assert_allclose(explanation.maps["mouth"].evidence, mouth @ weights[1], atol=1e-5)
    margin = np.log(model.predict_probabilities(images, gender)[0]) @ [-0.5, -0.5, 1]
    assert sum(heat_map.evidence.mean() for heat_map in explanation.maps.values()) == pytest.approx(margin, abs=1e-5)


def test_heat_map_covers_only_zoomed_region(tmp_path):
    explainer = Explainer(open_bundle(tmp_path, Architecture("swin_test", {"eye": (16, 16)}, eye_zoom=(2, 1.25))))
    heat_map = explainer.explain(Example({"eye": draw_face_crop(0, ALERT)})).maps["eye"]
    drawn = heat_map.over_crop(width=101, height=40)
    covered = np.argwhere(drawn)
    assert drawn.shape == (40, 101)
    assert (covered.min(axis=0).tolist(), covered.max(axis=0).tolist()) == ([10, 10], [29, 90])
    assert drawn[10, 90] == pytest.approx(heat_map.evidence[0, -1])


@pytest.mark.parametrize(
    ("change", "cause"), [({"head": "mlp"}, "hidden layers"), ({"fusion": "attention"}, "attention")]
)
def test_cam_rejects_nonlinear_model(tmp_path, change, cause):
    architecture = dataclasses.replace(Architecture("swin_test", {"eyes": (16, 16), "mouth": (16, 16)}), **change)
    with pytest.raises(UserError, match=cause):
        Explainer(open_bundle(tmp_path, architecture), "cam")


@pytest.mark.slow
@pytest.mark.parametrize(
    "backbone", [n for n in BUILT_IN_BACKBONES if not {"small", "base", "large"} & set(n.split("_"))]
)
def test_explainer_supports_every_backbone_family(tmp_path, backbone):
    size = (139, 107) if "inception" in backbone else (96, 64)
    explainer = Explainer(open_bundle(tmp_path, Architecture(backbone, {"face": size})))
    first, second = (
        explainer.explain(Example({"face": draw_face_crop(0, openings)}), 1).maps["face"].evidence
        for openings in DROWSY_OPENINGS.values()
    )
    assert first.shape[0] > first.shape[1] > 1
    assert np.isfinite(first).all() and np.ptp(first) > 0 and not np.array_equal(first, second)
