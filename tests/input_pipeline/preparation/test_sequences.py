import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest

from input_pipeline.batches import BatchOptions
from input_pipeline.windows import TrainingWindows, WindowedShards
from swin_flax.core import tables
from swin_flax.core.errors import UserError
from swin_flax.prepare import prepare_dataset
from tests.feature_tables import build_order_rows, write_rows


@pytest.fixture
def prepare_rows(tmp_path):
    def prepare(rows, name="table.csv", **options):
        return prepare_dataset(
            "features", write_rows(tmp_path / name, rows), output=tmp_path / f"{name}_out", **options
        )

    return prepare


def get_splits(shards):
    return {recording["source"]: recording["split"] for recording in shards.summary["sequences"]["recordings"]}


def test_prepare_features_ignores_format_row_order_and_chunk_size(tmp_path, prepare_rows, monkeypatch):
    rows = [row | {"road": "city" if row["frame"] % 3 else 'a "quiet",\nlane'} for row in build_order_rows(5, 20)]
    expected = prepare_rows(rows)
    monkeypatch.setattr(tables, "CHUNK_BYTES", 300)
    random.Random(0).shuffle(rows)
    with zipfile.ZipFile(tmp_path / "table.zip", "w") as archive:
        archive.write(write_rows(tmp_path / "zipped.csv", rows), "data/table.csv")
    zipped = prepare_dataset("features", tmp_path / "table.zip", output=tmp_path / "zipped")
    assert zipped.fingerprint == prepare_rows(rows, "shuffled.parquet").fingerprint == expected.fingerprint
    assert expected.summary["sequences"]["features"] == ["wave", "noise"]
    assert WindowedShards(expected, 4, 1).records("train")[1].attributes == {"road": "city"}


def test_prepare_features_normalizes_with_training_rows_only(prepare_rows):
    rows = build_order_rows(6, 20)
    first = prepare_rows(rows)
    splits = get_splits(first)
    shifted = [row | {"wave": row["wave"] + 100 * (splits[row["source"]] != "train")} for row in rows]
    sequences = prepare_rows(shifted, "shifted.csv").summary["sequences"]
    assert sequences["scale"] == first.summary["sequences"]["scale"]
    assert sequences["center"][0] == pytest.approx(
        np.median([r["wave"] for r in rows if splits[r["source"]] == "train"])
    )
    assert all(splits[f"s{index:02}_alert"] == splits[f"s{index:02}_drowsy"] for index in range(6))


def test_prepare_features_honors_fold_column_with_one_copy_of_rows(prepare_rows):
    rows = [row | {"fold": 1 + int(row["subject"][1:]) // 3} for row in build_order_rows(9, 5)]
    folds = prepare_rows(rows, folds=3)
    assert [fold.summary["splits"]["test"]["subjects"] for fold in folds] == [
        [f"s{index:02}" for index in range(start, start + 3)] for start in (0, 3, 6)
    ]
    assert Path(folds[0].directory, "features.rows").samefile(Path(folds[2].directory, "features.rows"))
    assert get_splits(prepare_rows(rows, "single.csv")) == get_splits(folds[0])
    with pytest.raises(UserError, match="does not match the 3 folds"):
        prepare_rows(rows, "other.csv", folds=4)


def test_prepare_features_repairs_damage_and_protects_other_data(prepare_rows):
    rows = build_order_rows(5, 5)
    path = prepare_rows(rows).directory / "features.rows"
    content = path.read_bytes()
    path.write_bytes(content[::-1])
    prepare_rows(rows)
    assert path.read_bytes() == content
    with pytest.raises(UserError, match="--overwrite"):
        prepare_rows(rows[1:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"wave": "1.2.3"}, r"line 42: in column wave, '1.2.3' is not a number"),
        ({"wave": "inf"}, "line 42"),
        ({"frame": "1.5"}, "line 42: frame='1.5' is not an integer"),
        ({"frame": "1"}, "two rows for frame 1 of s04_alert"),
        ({"subject": "s00"}, "s04_alert has subject=s04 here and s00 earlier"),
        ({"source": ""}, "line 42: in column source"),
    ],
)
def test_prepare_features_names_invalid_row(prepare_rows, monkeypatch, change, message):
    monkeypatch.setattr(tables, "CHUNK_BYTES", 500)
    rows = [{name: str(value) for name, value in row.items()} for row in build_order_rows(5, 5)]
    rows[40] |= change
    with pytest.raises(UserError, match=message):
        prepare_rows(rows)


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_prepare_features_reads_embedding_column(prepare_rows, name):
    encode = json.dumps if name.endswith("csv") else list
    rows = [row | {"embedding": encode([row["wave"], 2.0, 3.0])} for row in build_order_rows(5, 5)]
    rows[1]["embedding"] = None
    features = WindowedShards(prepare_rows(rows, name), 2, 1).columns["features"]
    np.testing.assert_allclose(features[:2], [[rows[0]["wave"], 2, 3], [np.nan] * 3], rtol=1e-6)


@pytest.mark.parametrize("name", ["table.csv", "table.parquet", "table.zip"])
def test_prepare_features_rejects_empty_file(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"is empty|is damaged"):
        prepare_dataset("features", tmp_path / name, output=tmp_path / "out")


def test_prepare_features_warns_when_gaps_follow_label(prepare_rows):
    rows = [row for row in build_order_rows(5, 20) if row["label"] == "alert" or row["frame"] % 3 == 0]
    assert "possible_leak" in prepare_rows(rows).summary["warning_codes"]


@pytest.mark.parametrize("seed", range(5))
def test_windows_match_reference_with_gaps_and_unlabeled_rows(prepare_rows, seed):
    rng, window, rows = random.Random(seed), 2 + seed, []
    for source in range(8):
        frames = [frame for frame in range(10, 10 + 5 * rng.randint(1, 14), 5) if frame == 10 or rng.random() < 0.8]
        rows += [
            {
                "source": f"r{source}",
                "frame": frame,
                "label": rng.choice(["alert", "drowsy", None if frame > 10 else "alert"]),
            }
            | {"x": None if rng.random() < 0.1 else 1000 * source + frame}
            for frame in frames
        ]
    by_key = {(row["source"], row["frame"]): row for row in rows}
    shards = WindowedShards(prepare_rows(rows, test_share=1), window, 1)
    windows = shards.records("test")
    assert {record.source for record in windows} == {row["source"] for row in rows}
    for record, values in zip(windows, windows.read_values(np.arange(len(windows))), strict=True):
        history = [by_key.get((record.source, frame), {}).get("x") for frame in range(10, record.frame + 1, 5)]
        np.testing.assert_array_equal(values[:, 0], np.array((history * window)[-window:], float))
        assert shards.class_names[record.label] == by_key[record.source, record.frame]["label"]


def test_windows_show_no_padding_in_short_recordings(prepare_rows):
    rows = [row | {"wave": 1.0} for row in build_order_rows(5, 30) if row["label"] == "alert" or row["frame"] < 3]
    windows = WindowedShards(prepare_rows(rows, features="wave"), 10, 1).records("train")
    assert set(windows.read_labels()) == {0, 1}
    assert (windows.read_values(np.arange(len(windows))) == 1).all()


def test_training_windows_do_not_depend_on_host_count(prepare_rows):
    windows = WindowedShards(prepare_rows(build_order_rows(5, 8)), 4, 1).records("train")

    def read_rows(host_index, host_count):
        options = BatchOptions({}, 10, host_index=host_index, host_count=host_count)
        batches = TrainingWindows(windows, options, True, range(6), seed=1, hide_probability=0.5)
        return np.array([np.c_[batch["images"]["features"][:, -1], batch["condition"]] for batch in batches])

    whole = read_rows(0, 1)
    np.testing.assert_array_equal(np.concatenate([read_rows(0, 2), read_rows(1, 2)], axis=1), whole)
    assert len(np.unique(whole[:3, :, :2].reshape(-1, 2), axis=0)) == len(windows) == 30
    assert set(whole[..., 2].ravel()) == {0, 1, 2}
