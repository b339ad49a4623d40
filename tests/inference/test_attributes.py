import csv
import json
import logging

import jax
import numpy as np
import pytest

import swin_flax
from swin_flax import evaluate, explain, export, predict
from swin_flax.core.errors import UserError
from swin_flax.evaluation.model_evaluation import evaluate_model
from swin_flax.inference.model import PACKAGED_ONNX
from swin_flax.weights.bundle import load_bundle
from tests.inference.test_predictor import run_csv_command
from tests.media_files import make_noise_image


def read_probabilities(rows):
    return np.array([[float(row[f"probability_{name}"]) for name in "1234"] for row in rows])


def read_rows(directory):
    return list(csv.DictReader((directory / "predictions.csv").read_text().splitlines()))


@pytest.mark.parametrize("export_format", ["onnx", pytest.param("stablehlo", marks=pytest.mark.slow)])
def test_predictor_feeds_attribute_to_exported_model(glasses_model, tmp_path, export_format):
    model, image = tmp_path / "exported", make_noise_image(0)
    export.main([f"--model={glasses_model}", f"--format={export_format}", f"--output={model}"])
    classifier, _ = load_bundle(glasses_model)
    classifier.eval()
    expected = jax.jit(lambda x: jax.nn.softmax(classifier({"eye": x}, np.arange(3))))(np.stack([image] * 3))
    predictor = swin_flax.load(model, batch_size=2)
    actual = [
        list(predictor.predict(image, cropped=True, attributes=attributes)[0].probabilities.values())
        for attributes in ({"glasses": "no"}, {"Glasses": " YES"}, None)
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert np.abs(expected[0] - expected[1]).max() > 0.01


def test_predictor_rejects_unread_attribute_and_unseen_value(glasses_model):
    for model, arguments, message in [
        (glasses_model, {"attributes": {"glases": "yes"}}, "conditioned on glasses"),
        (glasses_model, {"attributes": {"glasses": "tinted"}}, "no, yes, unknown"),
        (None, {"attributes": {"glasses": "yes"}}, "conditioned on no attribute"),
        (None, {"attributes": {"gender": "F"}, "gender": "male"}, "both male and female"),
    ]:
        with pytest.raises(UserError, match=message):
            swin_flax.load(model).stream(make_noise_image(0), cropped=True, **arguments)


@pytest.mark.parametrize("flags", [["--attribute=glasses"], ["--attribute=glasses=no", "--attribute=Glasses=yes"]])
def test_attribute_flag_rejects_malformed_and_conflicting_values(flags, capsys):
    with pytest.raises(SystemExit):
        predict.main([*flags, "photo.jpg"])
    assert "argument --attribute" in capsys.readouterr().err


def test_commands_agree_on_attribute_and_time(glasses_model, glasses_shards, tmp_path, capsys):
    video = glasses_shards.directory.parent / "drive.mp4"
    flags = [f"--model={glasses_model}", "--attribute", "glasses=yes"]
    evaluate.main(
        [*flags, f"--data={glasses_shards.directory}", "--split=validation", "--no-faces", f"--output={tmp_path}"]
    )
    assert "Glasses is fixed" in capsys.readouterr().out
    evaluated = read_rows(tmp_path)
    assert "time" not in json.loads((tmp_path / "metrics.json").read_text())["groups"]
    for command, extra_flags in ((predict, []), (explain, ["--every=1", f"--output={tmp_path / 'pictures'}"])):
        rows = run_csv_command(command, capsys, *flags, *extra_flags, "--cropped", video)
        assert [float(row["time"]) for row in rows] == [float(row["time"]) for row in evaluated] == [0, 0.25, 0.5]
        np.testing.assert_allclose(read_probabilities(rows), read_probabilities(evaluated), atol=0.01)


def test_evaluate_model_reads_each_record_and_changes_no_global_state(glasses_model, glasses_shards, tmp_path, capsys):
    def get_global_state():
        return dict(jax.config.values), list(logging.getLogger("swin_flax").handlers)

    state, options = get_global_state(), {"sensitive": "glasses", "positive_from": 3}
    result = evaluate_model(glasses_model, glasses_shards, **options)
    assert get_global_state() == state and not capsys.readouterr().out
    assert result["class_values"] == [1, 2, 3, 4] and "MAE" in result["summary"]
    assert [sum(row) for row in result["confusion_matrix"]] == [0, 14, 13, 13]
    assert len(result["binary"]["sensitive_groups"]) == 2
    written = evaluate_model(glasses_model, glasses_shards.directory, output=tmp_path / "model", **options)
    assert written | {"summary": ""} == result | {"summary": ""}
    assert "data:image/jpeg" in (tmp_path / "model/report.html").read_text()

    rows, predictor = read_rows(tmp_path / "model"), swin_flax.load(glasses_model)
    assert {row["time"] for row in rows} == {""}
    for row in rows[:6]:
        path = glasses_shards.directory.parent / row["source"]
        (expected,) = predictor.predict(path, cropped=True, attributes={"glasses": row["glasses"]})
        np.testing.assert_allclose(read_probabilities([row])[0], list(expected.probabilities.values()), atol=1e-5)
    evaluate.main([f"--predictions={tmp_path / 'model/predictions.csv'}", f"--output={tmp_path / 'file'}"])
    assert json.loads((tmp_path / "file/metrics.json").read_text())["mae"] == result["mae"]


def test_evaluate_model_reports_unseen_attribute_values(glasses_model, glasses_shards):
    notices = {
        item["kind"]: item["text"]
        for item in evaluate_model(glasses_model, glasses_shards, split="validation")["notices"]
    }
    assert "3 of the 3 examples" in notices["unknown_attribute"]


def test_evaluate_model_raises_before_writing(glasses_model, glasses_shards, tmp_path):
    for model, options, message in [
        (glasses_model, {"sensitive": "age"}, "not a column"),
        (glasses_model, {"positive_from": 1}, "above the lowest"),
        (PACKAGED_ONNX, {}, "classes are open, closed"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate_model(model, glasses_shards, output=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
