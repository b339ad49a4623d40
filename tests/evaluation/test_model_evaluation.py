import dataclasses
import json

import numpy as np
import PIL.Image
import pytest

from input_pipeline.shards import Shards
from swin_flax import evaluate, prepare
from swin_flax.core.errors import UserError
from swin_flax.core.files import write_json
from swin_flax.evaluation.model_evaluation import write_evaluation
from swin_flax.evaluation.provenance import hash_training_examples
from swin_flax.inference.model import PACKAGED_BUNDLE, PACKAGED_ONNX
from swin_flax.models.architecture import Architecture
from swin_flax.weights.metadata import ModelInfo


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def get_notice_codes(result):
    return [notice["kind"] for notice in result["notices"] if notice["kind"] not in ("few_subjects", "preparation")]


def prepare_noise_shards(directory, *flags, seed=0, name="{}"):
    """Eight subjects' noise images. Another seed is other people under the same names and paths."""
    directory.mkdir()
    rng, lines = np.random.default_rng(seed), ["path,label,subject"]
    for index in range(64):
        PIL.Image.fromarray(rng.integers(0, 256, (8, 8), np.uint8)).save(directory / f"{index}.png")
        lines.append(f"{index}.png,{('open', 'closed')[index % 2]},{name.format(index // 8)}")
    (directory / "manifest.csv").write_text("\n".join(lines), encoding="utf-8")
    source = ["--source", str(directory), "--output", str(directory / "shards")]
    prepare.main(["--dataset", "manifest", "--cropped", "eye", *source, *flags])
    return Shards(directory / "shards")


def build_model_info(shards):
    splits = shards.summary["splits"]
    return ModelInfo(
        Architecture("swin_test", {"eye": (16, 16)}),
        shards.class_names,
        shards.positive_class,
        shards.detector,
        shards.crop_settings,
        shards.dataset,
        shards.fingerprint,
        tuple(splits["train"]["subjects"]),
        tuple(splits["validation"]["subjects"]),
        hash_training_examples(shards),
    )


@pytest.fixture
def evaluate_constant_model(tmp_path):
    """The results of a model that always gives its second class 0.9."""

    def run_evaluation(info, shards, split="test"):
        write_json(tmp_path / "model" / "model.json", info.to_json())
        probabilities = np.tile([0.1, 0.9], (len(shards.records(split)), 1))
        summary = write_evaluation(tmp_path / "model", shards, split, probabilities, tmp_path / "out", report=False)
        return read_metrics(tmp_path / "out") | {"summary": summary}

    return run_evaluation


@pytest.fixture(scope="module")
def training_shards(tmp_path_factory):
    return prepare_noise_shards(tmp_path_factory.mktemp("own") / "data")


def test_leakage_check_distinguishes_splits(training_shards, evaluate_constant_model):
    assert get_notice_codes(evaluate_constant_model(build_model_info(training_shards), training_shards)) == []
    assert get_notice_codes(
        evaluate_constant_model(build_model_info(training_shards), training_shards, "validation")
    ) == ["validation_subjects"]
    result = evaluate_constant_model(build_model_info(training_shards), training_shards, "train")
    assert result["subjects_seen_in_training"] == training_shards.summary["splits"]["train"]["subjects"]
    assert result["summary"].startswith("WARNING: Training subjects leak")


@pytest.mark.parametrize("name", ["{}", "renamed{}"])
def test_leakage_check_detects_resplit_data(training_shards, evaluate_constant_model, tmp_path, name):
    resplit = prepare_noise_shards(tmp_path / "again", "--test-share", "1", name=name)
    seen = evaluate_constant_model(build_model_info(training_shards), resplit)["subjects_seen_in_training"]
    assert seen == [name.format(subject) for subject in training_shards.summary["splits"]["train"]["subjects"]]


def test_leakage_check_detects_recropped_files(training_shards, evaluate_constant_model, tmp_path):
    source_only = build_model_info(training_shards).example_hashes.split()[0]
    info = dataclasses.replace(
        build_model_info(training_shards), crop_settings={"max_pixels": 4}, example_hashes=source_only
    )
    assert (
        get_notice_codes(evaluate_constant_model(info, prepare_noise_shards(tmp_path / "again", "--test-share", "1")))[
            0
        ]
        == "seen_subjects"
    )


def test_leakage_check_ignores_equal_ids_in_other_data(training_shards, evaluate_constant_model, tmp_path):
    result = evaluate_constant_model(
        build_model_info(training_shards), prepare_noise_shards(tmp_path / "other", "--test-share", "1", seed=1)
    )
    assert result["subjects_seen_in_training"] == [] and "WARNING" not in result["summary"]
    assert get_notice_codes(result) == ["shared_names"]


@pytest.mark.parametrize(("trained_on", "leaks"), [("nthu", True), ("nthu_frames", True), ("uta_rldd", False)])
def test_leakage_check_identifies_public_datasets_by_name(
    training_shards, evaluate_constant_model, tmp_path, trained_on, leaks
):
    other = prepare_noise_shards(tmp_path / "other", "--test-share", "1", seed=1)
    other.dataset = "nthu"
    actual = get_notice_codes(
        evaluate_constant_model(dataclasses.replace(build_model_info(training_shards), dataset=trained_on), other)
    )
    assert actual == ["seen_subjects", "validation_subjects"] * leaks


def test_evaluation_reports_split_by_frame(evaluate_constant_model, tmp_path):
    shards = prepare_noise_shards(tmp_path / "frames", "--split-by", "frame")
    assert get_notice_codes(evaluate_constant_model(build_model_info(shards), shards)) == [
        "seen_subjects",
        "split_by_frame",
    ]
    assert "subjects leak" in (tmp_path / "out" / "tables" / "headline.tex").read_text()


def test_evaluation_reports_face_coverage(training_shards, evaluate_constant_model):
    shards = Shards(training_shards.directory)
    test = shards.summary["splits"]["test"]
    shards.detector, test["no_face"] = "yunet", {"open": 0, "closed": test["examples"]}
    result = evaluate_constant_model(build_model_info(training_shards), shards)
    assert (result["face_coverage"], result["accuracy"]) == (0.5, 0.5)
    assert "accuracy to 25.00%" in result["notices"][0]["text"]


def test_evaluation_matches_classes_by_name(training_shards, evaluate_constant_model):
    assert evaluate_constant_model(build_model_info(training_shards), training_shards)["recall"] == 1
    assert (
        evaluate_constant_model(
            dataclasses.replace(build_model_info(training_shards), class_names=("closed", "open")), training_shards
        )["recall"]
        == 0
    )
    with pytest.raises(UserError, match="classes are alert, drowsy"):
        evaluate_constant_model(
            dataclasses.replace(
                build_model_info(training_shards), class_names=("alert", "drowsy"), positive_class="drowsy"
            ),
            training_shards,
        )


def test_evaluate_reproduces_metrics_of_training_and_of_predictions_file(trained_run, synthetic_shards, tmp_path):
    model = ["--model", str(trained_run), "--data", str(synthetic_shards)]
    evaluate.main([*model, "--output", str(tmp_path / "model")])
    actual = read_metrics(tmp_path / "model")
    assert actual["brier"] == pytest.approx(read_metrics(trained_run / "eval")["brier"], abs=1e-5)
    assert get_notice_codes(actual) == ["synthetic"] and list(actual["groups"]) == [
        "gender",
        "glasses",
        "lighting",
        "subject",
    ]

    evaluate.main(["--predictions", str(tmp_path / "model" / "predictions.csv"), "--output", str(tmp_path / "file")])
    assert read_metrics(tmp_path / "file") | {"files": []} == actual | {"files": []}

    with pytest.raises(UserError, match="no holdout examples"):
        evaluate.main([*model, "--split", "holdout", "--output", str(tmp_path / "none")])


@pytest.mark.parametrize("faces", [True, False])
def test_report_shows_heat_maps_unless_faces_are_disabled(trained_run, synthetic_shards, tmp_path, faces):
    shards = Shards(synthetic_shards)
    drowsy = np.linspace(0.6, 0.99, len(shards.records("test")))
    write_evaluation(trained_run, shards, "test", np.stack([1 - drowsy, drowsy], axis=1), tmp_path, faces=faces)
    page = (tmp_path / "report.html").read_text()
    last_alert = [record for record in shards.records("test") if record.label == 0][-1]
    assert last_alert.source in page.split("Labelled <strong>")[1]
    error_count = page.count("Labelled <strong>")
    assert len(shards.summary["splits"]["test"]["subjects"]) <= error_count <= 12
    assert page.count("data:image/jpeg") == 3 * error_count * faces
    assert "<h2>Training</h2>" in page and "Synthetic data" in page


def test_report_skips_near_duplicate_images(tmp_path):
    rng, lines = np.random.default_rng(0), ["path,label,subject"]
    scenes = rng.integers(0, 200, (3, 16, 16))
    for index in range(18):
        pixels = scenes[index % 3] + index + rng.integers(0, 20, (16, 16))
        PIL.Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{index}.png")
        lines.append(f"{index}.png,{'closed' if index == 0 else 'open'},a")
    (tmp_path / "manifest.csv").write_text("\n".join(lines))
    prepare.main(
        [
            "--dataset=manifest",
            "--cropped=eye",
            "--test-share=1",
            f"--source={tmp_path}",
            f"--output={tmp_path / 'shards'}",
        ]
    )
    probabilities = np.tile([0.1, 0.9], (18, 1))
    write_evaluation(PACKAGED_BUNDLE, Shards(tmp_path / "shards"), "test", probabilities, tmp_path / "out", faces=False)
    assert (tmp_path / "out/report.html").read_text().count("Labelled <strong>") == 3


def test_evaluate_does_not_overwrite_foreign_predictions(training_shards, tmp_path):
    (tmp_path / "predictions.csv").write_text("mine")
    with pytest.raises(UserError, match=r"predictions\.csv exists"):
        evaluate.main([f"--model={PACKAGED_ONNX}", f"--data={training_shards.directory}", f"--output={tmp_path}"])


@pytest.mark.parametrize(("trained", "evaluated"), [("P0{}", "p{}"), ("Jos\u00e9{}", "Jose\u0301{}")])
def test_leakage_check_normalizes_subject_ids(training_shards, evaluate_constant_model, tmp_path, trained, evaluated):
    shards = prepare_noise_shards(tmp_path / "other", "--test-share", "1", seed=1, name=evaluated)
    shards.dataset = "nthu"
    info = dataclasses.replace(build_model_info(training_shards), dataset="nthu", train_subjects=(trained.format(3),))
    assert len(evaluate_constant_model(info, shards)["subjects_seen_in_training"]) == 1
