import csv
import json

import numpy as np
import pytest

import swin_flax
from swin_flax import evaluate, sweep, train
from swin_flax.core.errors import UserError
from swin_flax.exporting.exporter import export_model
from swin_flax.weights.bundle import read_tensors
from tests.feature_tables import TEMPORAL_SETTINGS, build_order_rows, write_rows

ORDERED_MODELS = ("gru", "tcn", "transformer")


@pytest.fixture(scope="session")
def order_data(create_once):
    def prepare(path):
        swin_flax.prepare_dataset("features", write_rows(path.with_suffix(".csv"), build_order_rows()), output=path)

    return create_once("order_data", prepare)


@pytest.fixture(scope="session")
def get_order_run(create_once, order_data):
    def get_run(name):
        config = swin_flax.load_config(f"temporal:{name}", TEMPORAL_SETTINGS | {"data.dir": order_data})
        return create_once(f"order_{name}", lambda path: swin_flax.train_model(config, path))

    return get_run


def read_predictions(directory):
    with (directory / "predictions.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", [*ORDERED_MODELS, "mean"])
def test_temporal_model_learns_order_and_mean_does_not(get_order_run, name):
    accuracy = json.loads((get_order_run(name) / "result.json").read_text())["test"]["accuracy"]
    assert accuracy > 0.9 if name in ORDERED_MODELS else 0.3 < accuracy < 0.7


def test_sequence_stream_equals_batch_predictions(get_order_run, tmp_path):
    rows = [row for row in build_order_rows(2, 40, seed=1) if row["frame"] not in (14, 15, 30)]
    rows = [row for row in rows if row["source"] != "s01_alert" or row["frame"] < 5]  # Shorter than a window.
    rows[20]["wave"] = None
    data = swin_flax.prepare_dataset(
        "features", write_rows(tmp_path / "t.csv", rows), output=tmp_path / "d", test_share=1
    )
    swin_flax.evaluate_model(get_order_run("gru"), data, output=tmp_path / "eval")
    expected = {
        (row["source"], int(row["frame"])): float(row["probability"]) for row in read_predictions(tmp_path / "eval")
    }
    for source in ("s00_alert", "s01_alert"):
        stream, actual = swin_flax.SequenceStream(get_order_run("gru")), {}
        values = {row["frame"]: (row["wave"], row["noise"]) for row in rows if row["source"] == source}
        for frame in range(max(values) + 1):
            stream.append_row(values.get(frame))
            actual[source, frame] = stream.predict_probabilities()[1]
        keys = [key for key in expected if key[0] == source]
        assert keys
        np.testing.assert_allclose([actual[key] for key in keys], [expected[key] for key in keys], rtol=1e-3)


def test_evaluate_aggregates_windows_of_temporal_model(get_order_run, order_data, tmp_path):
    evaluate.main(
        [f"--model={get_order_run('gru')}", f"--data={order_data}", "--aggregate=source", f"--output={tmp_path}"]
    )
    windows = read_predictions(get_order_run("gru") / "eval")
    recordings = read_predictions(tmp_path)
    assert len(recordings) == len({row["source"] for row in windows}) < len(windows)
    for recording in recordings:
        expected = np.mean([float(row["probability"]) for row in windows if row["source"] == recording["source"]])
        assert float(recording["probability"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "export_format"),
    [("gru", "onnx"), ("gru", "stablehlo"), ("tcn", "onnx"), ("transformer", "onnx")],
)
def test_export_of_temporal_model_streams_like_bundle(get_order_run, tmp_path, name, export_format):
    assert "Checked against JAX" in export_model(get_order_run(name), export_format, tmp_path / "exported")
    stream = swin_flax.SequenceStream(tmp_path / "exported")
    for frame in range(20):
        stream.append_row([-frame % 6, 0])
    assert stream.class_names[stream.predict_probabilities().argmax()] == "drowsy"


def test_temporal_sweep_with_film_and_ordinal_labels_resumes_exactly(tmp_path):
    rows = build_order_rows(12, 16)
    for index, row in enumerate(rows):
        row |= {"label": f"kss{3 + index // 16 % 3}", "noise": index // 16 % 3, "wave": 0}
    table = write_rows(tmp_path / "t.parquet", rows)
    swin_flax.prepare_dataset("features", table, output=tmp_path / "data", ordinal=True, folds=2)
    settings = TEMPORAL_SETTINGS | {"model.conditioning": "film", "train.steps_per_epoch": 3, "compute.layout": "fsdp"}
    settings |= {"optimizer.schedule": "constant", "optimizer.warmup_epochs": 0, "data.most_per_subject": 2}
    flags = ["--config=temporal:mean", *(f"--config.{key}={value}" for key, value in settings.items())]
    sweep.main([*flags, f"--config.data.dir={tmp_path / 'data'}", f"--workdir={tmp_path / 'sweep'}"])
    (pooled,) = (tmp_path / "sweep/pooled").iterdir()
    assert json.loads((pooled / "metrics.json").read_text())["class_values"] == [3, 4, 5]
    for epochs in (1, 2):
        data_flag = f"--config.data.dir={tmp_path / 'data/fold0'}"
        train.main([*flags, data_flag, f"--config.train.epochs={epochs}", f"--workdir={tmp_path / 'resumed'}"])
    (whole,) = (tmp_path / "sweep/runs").glob("*fold0*")
    results = [json.loads((run / "result.json").read_text()) for run in (whole, tmp_path / "resumed")]
    assert [result["best_epoch"] for result in results] == [2, 2]
    np.testing.assert_equal(read_tensors(tmp_path / "resumed"), read_tensors(whole))


def test_commands_reject_mismatched_data_and_model(get_order_run, order_data, synthetic_shards, tmp_path):
    for config, data, message in (
        ("temporal", synthetic_shards, "holds images"),
        ("swt_dd_3s", order_data, "--config temporal"),
    ):
        with pytest.raises(UserError, match=message):
            swin_flax.train_model(swin_flax.load_config(config, {"data.dir": data}), tmp_path / config)
    with pytest.raises(UserError, match="temporal model"):
        swin_flax.load(get_order_run("gru"))
    with pytest.raises(UserError, match="wave, noise, which the monitor does not measure"):
        swin_flax.Monitor(get_order_run("gru"))
    table = order_data.with_suffix(".csv")
    swapped = swin_flax.prepare_dataset("features", table, output=tmp_path / "swapped", features="noise,wave")
    with pytest.raises(UserError, match="same --features"):
        swin_flax.evaluate_model(get_order_run("gru"), swapped)
