import collections
import json
import pickle
import shutil

import numpy as np
import pytest

from input_pipeline.datasets import synthetic
from input_pipeline.preparation import shard_writer
from input_pipeline.preparation.pipeline import prepare_synthetic
from input_pipeline.shards import Shards, decode_crop
from swin_flax.core.errors import UserError
from tests.media_files import encode_image, make_noise_image, read_all_records, write_file


def test_tfds_reads_same_records_across_shards(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(shard_writer, "SHARD_BYTES", 30_000)
    shards = prepare_synthetic(tmp_path / "s", examples=60, subjects=6)
    assert len(shards.summary["splits"]["train"]["files"]) > 3
    builder = tfds.builder_from_directory(shards.directory)
    assert tuple(builder.info.features["label"].names) == shards.class_names == ("alert", "drowsy")
    tfds_examples, records = builder.as_data_source(split="train"), shards.records("train")
    assert len(tfds_examples) == len(records) == 20
    for example, record in zip(tfds_examples, records, strict=True):
        assert (example["label"], example["source"].decode()) == (record.label, record.source)
        assert json.loads(example["attributes"]) == record.attributes
        np.testing.assert_allclose(example["crops"]["mouth"], decode_crop(record.crops["mouth"]), atol=2)


def test_cropped_images_are_stored_losslessly(tmp_path, prepare):
    import tensorflow_datasets as tfds

    color, gray = make_noise_image(0), make_noise_image(1, (9, 7))
    write_file(tmp_path / "in/closed/a.png", encode_image(color))
    write_file(tmp_path / "in/open/b.png", encode_image(gray))
    shards = prepare("folder", tmp_path / "in", "--cropped", "eye", "--test-share", "1")
    tfds_examples = tfds.builder_from_directory(shards.directory).as_data_source(split="test")
    for example, record, expected in zip(
        tfds_examples, shards.records("test"), (color, np.dstack([gray] * 3)), strict=True
    ):
        np.testing.assert_array_equal(decode_crop(record.crops["eye"]), expected)
        np.testing.assert_array_equal(example["crops"]["eye"], expected)


def test_records_are_picklable_and_match_summary(synthetic_shards):
    shards = Shards(synthetic_shards)
    records, summary = shards.records("test"), shards.summary["splits"]["test"]
    assert records[-1] == records[len(records) - 1] == pickle.loads(pickle.dumps(records))[-1:][0]
    assert collections.Counter(shards.class_names[record.label] for record in records) == summary["labels"]
    assert collections.Counter(record.gender for record in records) == summary["genders"]
    assert {record.subject: record.gender for record in records} == summary["subject_genders"]
    assert len(shards.records("absent")) == 0


def test_shards_reject_missing_damaged_and_newer_files(tmp_path, synthetic_shards):
    with pytest.raises(UserError, match="No prepared data"):
        Shards(tmp_path)
    shards = Shards(shutil.copytree(synthetic_shards, tmp_path / "copy"))
    truncated, corrupted, deleted = (
        next(tmp_path.glob(f"copy/*-{split}.*")) for split in ("train", "validation", "test")
    )
    truncated.write_bytes(truncated.read_bytes()[:100_000])
    corrupted.write_bytes(corrupted.read_bytes()[:3000] + b"rot" + corrupted.read_bytes()[3003:])
    deleted.unlink()
    for split in ("train", "validation", "test"):
        with pytest.raises(UserError, match=rf"synthetic-{split}\S+ is missing or damaged"):
            list(shards.records(split))
    write_file(tmp_path / "copy/summary.json", json.dumps(shards.summary | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        Shards(tmp_path / "copy")


def test_synthetic_set_depends_only_on_seed(tmp_path):
    first, second, other = (prepare_synthetic(tmp_path / str(n), 12, 6, seed) for n, seed in enumerate((0, 0, 1)))
    assert first.fingerprint == second.fingerprint != other.fingerprint
    assert read_all_records(first) == read_all_records(second)


def test_synthetic_labels_need_gender_and_both_streams(tmp_path):
    """The best guess for each combination of what can be observed, measured from the pixels."""
    records = read_all_records(prepare_synthetic(tmp_path / "s", examples=1000, subjects=20))
    eyes, mouths = [], []
    for record in records:
        eye, mouth = (decode_crop(record.crops[kind])[..., 2].astype(float) for kind in ("left_eye", "mouth"))
        skin = np.median(mouth[:5])
        eyes.append((eye - skin).clip(0).mean() / max(eye.max() - skin, skin / 2))
        mouths.append((mouth < 0.45 * skin).mean() > 0.14)
    eyes = np.digitize(eyes, np.quantile(eyes, [0.125, 0.625]))
    genders, labels = zip(*((record.gender, record.label) for record in records), strict=True)

    def compute_best_accuracy(*features):
        counts = collections.Counter(zip(zip(*features, strict=True), labels, strict=True))
        return sum(max(counts[key, 0], counts[key, 1]) for key in {key for key, _ in counts}) / len(labels)

    assert compute_best_accuracy(eyes, mouths, genders) > 0.95
    assert 0.76 < compute_best_accuracy(eyes, mouths) < 0.84
    assert compute_best_accuracy(eyes, genders) < 0.91
    assert compute_best_accuracy(mouths, genders) < 0.85


def test_synthetic_splits_are_balanced_by_gender():
    dataset = synthetic.generate_dataset(240)
    counts = collections.Counter((dataset.subject_splits[item.subject], item.gender) for item in dataset.items)
    assert [counts[split, "male"] for split in ("train", "validation", "test")] == [84, 12, 24]
    assert all(counts[split, "male"] == counts[split, "female"] for split, _ in counts)
