"""Videos go through `embed` or `monitor`, then `prepare`, `train` and `monitor` again."""

import concurrent.futures
import csv
import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

import swin_flax
from swin_flax import embed, monitor, prepare, train
from swin_flax.core.errors import UserError
from swin_flax.core.table_writing import write_table
from swin_flax.inference.streaming import SequenceStream
from swin_flax.models.architecture import Architecture, SequenceSpec
from swin_flax.realtime.perception.temporal_classifier import TemporalClassifier
from swin_flax.realtime.records import Measurement
from swin_flax.weights.metadata import ModelInfo, RowInfo
from tests.feature_tables import TEMPORAL_SETTINGS
from tests.planted_study import PLANTED, planted_study  # noqa: F401

VIDEO = "p02/drive.avi"


@pytest.fixture
def study(planted_study, tmp_path):  # noqa: F811
    intervals = [(path, *times, "drowsy") for path, (_, closures) in PLANTED.items() for times in closures]
    write_table(tmp_path / "labels.csv", ("path", "start", "end", "label"), intervals)
    splits = zip(
        ("p01", "p02", "p03", "p04"), ("male", "female") * 2, ("train", "test", "validation", "train"), strict=True
    )
    write_table(tmp_path / "subjects.csv", ("subject", "gender", "split"), splits)
    flags = [f"--annotations={tmp_path / 'labels.csv'}", "--default-label=alert", r"--subject-pattern=p\d+"]
    return planted_study, [*flags, f"--subjects={tmp_path / 'subjects.csv'}"]


def train_temporal_model(config, directory):
    settings = TEMPORAL_SETTINGS | {"data.dir": directory / "rows", "data.window": 4, "data.stride": 1}
    flags = [f"--config.{key}={value}" for key, value in (settings | {"train.steps_per_epoch": 20}).items()]
    train.main([f"--config={config}", f"--workdir={directory / 'run'}", *flags])
    return read_column(directory / "run/eval/predictions.csv", "probability")


def read_column(path, column):
    with path.open(encoding="utf-8-sig") as file:
        return {int(row["frame"]): float(row[column]) for row in csv.DictReader(file) if row[column]}


def test_monitor_runs_temporal_model_on_its_signals_like_batch(study, tmp_path):
    root, label_flags = study
    prepare.main(
        ["--dataset=features", f"--source={root / 'monitored'}", *label_flags, f"--output={tmp_path / 'rows'}"]
    )
    expected = train_temporal_model("temporal", tmp_path)
    monitor.main([str(root / "videos" / VIDEO), f"--model={tmp_path / 'run'}", f"--output={tmp_path / 'out'}"])
    levels = read_column(tmp_path / "out/drive.avi/frames.csv", "drowsy_raw")
    frames = sorted(levels.keys() & expected.keys())
    assert len(frames) > 50
    np.testing.assert_allclose([levels[frame] for frame in frames], [expected[frame] for frame in frames], atol=1e-4)
    assert levels[24] > 0.5 > levels[50]
    monitor.main([f"--replay={tmp_path / 'out'}", f"--output={tmp_path / 'replayed'}"])
    events = [(tmp_path / name / "drive.avi/events.jsonl").read_text() for name in ("out", "replayed")]
    assert events[0] == events[1]
    assert '"type": "drowsy"' in events[0]


def test_temporal_classifier_follows_clock_and_reports_ordinal_level_when_live():
    windows, names = [], ("kss1", "kss5", "kss9")

    def predict_probabilities(images, condition):
        windows.append(images["features"][0, :, 0])
        return np.array([[0.1, 0.2, 0.7]])

    architecture = Architecture("gru", {}, 3, sequence=SequenceSpec(("yaw",), 4, 8, 1))
    info = ModelInfo(architecture, names, None, class_values=(1, 5, 9), rows=RowInfo(1, 1, 0.5, ""))
    model = SimpleNamespace(info=info, predict_probabilities=predict_probabilities)
    if "SWIN_FLAX_MODELS" in os.environ:
        assert swin_flax.Monitor(model, eyes_only=True).auxiliary_names == ["drowsiness"]
    classifier, levels = TemporalClassifier(model, None, "unknown", {}, live=True), []
    for time in (0, 0.1, 0.5, 1.5, 1000, 1000.5, 1000.6):
        levels.append(classifier.poll(Measurement(time, yaw=time), None, None))
        concurrent.futures.wait(filter(None, [classifier._pending]))
    assert levels == [None, None, None, 0.8, 0.8, None, 0.8]
    np.testing.assert_array_equal(windows[-2:], [[0, 0.5, 1.5, 1.5], [np.nan, np.nan, 1000, 1000.5]])


def test_monitor_runs_temporal_head_on_embeddings(study, trained_run, tmp_path):
    root, label_flags = study
    source_flags = ["--dataset=manifest", f"--source={root / 'videos'}", "--every=3"]
    prepare.main([*source_flags, *label_flags, f"--output={tmp_path / 'shards'}"])
    table = tmp_path / "embeddings.parquet"
    embed.main([f"--model={trained_run}", f"--data={tmp_path / 'shards'}", f"--output={table}"])
    prepare.main(["--dataset=features", f"--source={table}", f"--output={tmp_path / 'rows'}"])
    expected = train_temporal_model("swt_dd_temporal", tmp_path)
    cached = np.array(pq.read_table(table, filters=[("source", "=", VIDEO)])["embedding"].to_pylist())
    assert len(expected) == len(cached) - 3
    flags = [
        str(root / "videos" / VIDEO),
        f"--model={tmp_path / 'run'}",
        "--gender=female",
        f"--csv={tmp_path / 'f.csv'}",
    ]
    with pytest.raises(UserError, match="Add another --model"):
        monitor.main(flags)
    append_row = mock.patch.object(SequenceStream, "append_row", autospec=True, side_effect=SequenceStream.append_row)
    with append_row as spy:
        monitor.main([*flags, f"--model={trained_run}"])
    levels = read_column(tmp_path / "f.csv", "drowsy_raw")
    streamed = np.array([call.args[1] for call in spy.call_args_list])
    # Shards hold JPEG crops from another pass of the face tracker, so the embeddings are aligned and not equal.
    assert np.argmin([np.linalg.norm(streamed - np.roll(cached, shift, axis=0)) for shift in range(len(cached))]) == 0
    assert np.median([abs(levels[frame] - probability) for frame, probability in expected.items()]) < 0.01
