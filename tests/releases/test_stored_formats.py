"""Files that released commits stored must open and continue. write_fixtures.py writes the archives."""

import csv
import importlib
import json
import shlex
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import swin_flax
from input_pipeline.shards import Shards, decode_crop
from swin_flax.models.registry import build_backbone
from swin_flax.weights.tensors import get_state_dict

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0], autouse=True)
def expected(request, tmp_path, monkeypatch):
    """Extracts a release's files into the working directory, and returns the values that it computed."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return read_json("expected.json")


def run_command(command_line):
    verb, *arguments = shlex.split(command_line)
    importlib.import_module(f"swin_flax.{verb}").main(arguments)


def read_json(path):
    return json.loads(Path(path).read_text())


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*") if path.is_file()}


def read_records(directory):
    shards = Shards(directory)
    return [(split, record) for split in ("train", "validation", "test") for record in shards.records(split)]


def read_probabilities(directory):
    with Path(directory, "predictions.csv").open() as file:
        return {row["source"]: float(row["probability"]) for row in csv.DictReader(file)}


def read_weights(bundle):
    return safetensors.numpy.load_file(Path(bundle, "model.safetensors"))


def read_log(directory):
    rows = map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines())
    columns = "train/loss", "train/gradient_norm", "learning_rate", "validation/loss"
    return {(row["step"], name): row[name] for row in rows for name in columns if name in row}


def find_sweep_runs():
    """Returns the finished run and the interrupted run."""
    return sorted(Path("sweep/runs").iterdir(), key=lambda run: not (run / "result.json").exists())


def assert_continuation_matches(workdir, initial_weights, reference):
    """Another processor rounds differently, so the error is bounded by 0.1% of the remaining steps' update."""
    actual_weights, expected_weights = read_weights(Path(workdir, "model")), read_weights(reference)
    assert actual_weights.keys() == expected_weights.keys()

    def compute_distance(weights):
        return np.linalg.norm(np.concatenate([(weights[name] - expected_weights[name]).ravel() for name in weights]))

    assert compute_distance(actual_weights) < 1e-3 * compute_distance(initial_weights)
    assert read_log(workdir) == pytest.approx(read_log(reference), rel=1e-4)


def test_prepare_is_no_op_on_stored_shards(expected):
    before = read_modification_times("shards") | read_modification_times("recordings")
    run_command(expected["commands"]["prepare_synthetic"])
    run_command(f"{expected['commands']['prepare_manifest']} --output recordings")
    assert read_modification_times("shards") | read_modification_times("recordings") == before


def test_prepare_continues_without_reading_finished_files(expected):
    # The zip directory keeps its CRCs, so the files look unchanged, and reading one would fail.
    content = Path("source.zip").read_bytes()
    with zipfile.ZipFile("source.zip") as archive:
        for member in map(archive.read, ("0.jpg", "finished.mp4")):
            content = content.replace(member, bytes(len(member)))
    Path("source.zip").write_bytes(content)
    run_command(f"{expected['commands']['prepare_manifest']} --output interrupted")
    assert not Path("interrupted.preparing").exists()
    actual_records, expected_records = read_records("interrupted"), read_records("recordings")
    assert len(expected_records) == 14
    for (actual_split, actual), (split, record) in zip(actual_records, expected_records, strict=True):
        assert actual_split == split
        for field in ("source", "frame", "label", "subject", "gender", "attributes"):
            assert getattr(actual, field) == getattr(record, field)
        np.testing.assert_allclose(decode_crop(actual.crops["mouth"]), decode_crop(record.crops["mouth"]), atol=8)


def test_train_restores_exact_state_and_continues(expected):
    # The checkpoint precedes its epoch's validation. Ending there writes the restored average, with no arithmetic.
    shutil.copytree("run", "shortened")
    run_command(f"{expected['commands']['train']} --workdir shortened --config.train.epochs=2")
    np.testing.assert_equal(read_weights("shortened/model"), read_weights("checkpoint_average"))

    stored_rows = Path("run/metrics.jsonl").read_text()
    run_command(expected["commands"]["train"])
    assert Path("run/metrics.jsonl").read_text().startswith(stored_rows)  # A restart would log other speeds.
    assert_continuation_matches("run", read_weights("checkpoint_average"), "bundle")


def test_sweep_continues_without_repeating_finished_run(expected):
    finished_run, interrupted_run = find_sweep_runs()
    before, initial_weights = read_modification_times(finished_run), read_weights(interrupted_run / "model")
    stored_rows = (interrupted_run / "metrics.jsonl").read_text()
    run_command(expected["commands"]["sweep"])
    assert set(Path("sweep/runs").iterdir()) == {finished_run, interrupted_run}
    assert read_modification_times(finished_run) == before
    assert (interrupted_run / "metrics.jsonl").read_text().startswith(stored_rows)
    assert_continuation_matches(interrupted_run, initial_weights, "sweep_continuation")
    assert Path("sweep/results.csv").exists()


@pytest.mark.parametrize("model", ["workdir", "exports/float.onnx", "exports/model.stablehlo", "exports/int8.onnx"])
def test_stored_model_reproduces_probabilities(model):
    finished_run, _ = find_sweep_runs()
    run_command(
        f"evaluate --model {finished_run if model == 'workdir' else model} --data shards --output new --no-faces"
    )
    tolerance = 0.01 if "int8" in model else 1e-5
    assert read_probabilities("new") == pytest.approx(read_probabilities(finished_run / "eval"), abs=tolerance)


def test_evaluate_replaces_stored_evaluation_with_equal_values():
    probabilities, metrics = read_probabilities("evaluation"), read_json("evaluation/metrics.json")
    run_command("evaluate --model bundle --data shards --output evaluation --no-faces")
    assert read_probabilities("evaluation") == pytest.approx(probabilities, abs=1e-5)
    actual = read_json("evaluation/metrics.json")
    for name in ("class_names", "confusion_matrix", "subjects_seen_in_training"):
        assert actual[name] == metrics[name]


def test_compare_reads_stored_evaluations():
    finished_run, _ = find_sweep_runs()
    run_command(f"compare --baseline evaluation --candidate {finished_run} --output comparison")
    baseline, candidate = (read_json(path / "metrics.json") for path in (Path("evaluation"), finished_run / "eval"))
    difference = read_json("comparison/comparison.json")["metrics"]["brier"]["difference"]
    assert difference == pytest.approx(candidate["brier"] - baseline["brier"], abs=1e-6)
    assert "drawn by code" in Path("comparison/comparison.json").read_text()  # A notice that the release stored.


def test_converted_weights_reproduce_features(expected):
    backbone = swin_flax.create_backbone("swin_test", 16, pretrained="converted")
    features = backbone(np.linspace(-2, 2, 16 * 16 * 3, dtype=np.float32).reshape(1, 16, 16, 3))
    np.testing.assert_allclose(features, expected["converted_features"], atol=1e-5)


def test_backbones_keep_tensor_names_and_shapes(expected):
    for name, shapes in expected["tensor_shapes"].items():
        tensors = get_state_dict(build_backbone(name, rngs=None))
        assert {key: list(tensor.shape) for key, tensor in tensors.items()} == shapes, name
