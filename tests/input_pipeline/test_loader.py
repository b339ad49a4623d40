import collections
import dataclasses

import jax
import numpy as np
import pytest

from input_pipeline.augmentation import AUGMENTATIONS, AugmentationStrength, register_augmentation
from input_pipeline.batches import BatchOptions, EvaluationBatches, build_training_example
from input_pipeline.loader import compute_sampling_groups, create_training_batches, prefetch_batches
from input_pipeline.preprocess import combine_views, get_crop_views, preprocess_crop
from input_pipeline.shards import Record, Shards, decode_crop
from swin_flax.core.errors import UserError

OPTIONS = BatchOptions({"eyes": (8, 24), "mouth": (12, 12)}, batch_size=8)
register_augmentation("flip_only")(AugmentationStrength(degrees=0, scale=0, shift=0, jitter=0))


@pytest.fixture
def shards(synthetic_shards):
    return Shards(synthetic_shards)


def create_batches(shards, steps=range(4), options=OPTIONS, **arguments):
    arguments = {"seed": 3, "augmentation": "heavy", "hide_probability": 0.3} | arguments
    return create_training_batches(shards, options, steps, **arguments)


def concatenate_batches(batches):
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)


def read_on_hosts(create, options, host_count):
    """Returns the global batches that the hosts' slices form."""
    hosts = [dataclasses.replace(options, host_index=index, host_count=host_count) for index in range(host_count)]
    return [concatenate_batches(slices) for slices in zip(*map(create, hosts), strict=True)]


def preprocess_mouth(record):
    return preprocess_crop(decode_crop(record.crops["mouth"]), (12, 12), False).tobytes()


@pytest.mark.parametrize(("host_count", "on_device"), [(2, False), (4, False), (4, True)])
def test_training_batches_do_not_depend_on_host_count(shards, host_count, on_device):
    def create(options):
        return list(create_batches(shards, options=options, augment_on_device=on_device))

    np.testing.assert_equal(read_on_hosts(create, OPTIONS, host_count), create(OPTIONS))


@pytest.mark.parametrize("parallelism", [{"process_count": 2}, {"thread_count": 3}])
def test_prefetch_batches_transfers_each_batch_in_order(shards, parallelism):
    options = dataclasses.replace(OPTIONS, streams={"eyes": (8, 24), "mouth": (64, 64)})  # Pickled, and shared memory.
    batches = create_batches(shards, range(3, 9), options, augmentation="infrared", augment_on_device=True)
    actual = list(prefetch_batches(batches, jax.device_put, **parallelism))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(actual))
    np.testing.assert_equal(jax.device_get(actual), list(batches))


@pytest.mark.parametrize("step_count", [0, 1])
def test_prefetch_batches_accepts_fewer_batches_than_workers(shards, step_count):
    assert len(list(prefetch_batches(create_batches(shards, range(step_count)), process_count=2))) == step_count


def test_training_batches_are_determined_by_step_and_seed(shards):
    batches = list(create_batches(shards))
    np.testing.assert_equal(list(create_batches(shards, range(2, 4))), batches[2:])
    eyes = batches[0]["images"]["eyes"]
    assert not np.array_equal(create_batches(shards, seed=4)[0]["images"]["eyes"], eyes)
    assert (eyes.shape, eyes.dtype) == ((8, 8, 24, 3), np.uint8)


def test_training_pass_has_every_record_once_in_new_order(shards):
    records = shards.records("train")
    options = dataclasses.replace(OPTIONS, batch_size=len(records))
    passes = list(create_batches(shards, range(2), options, augmentation="none"))
    first, second = ([image.tobytes() for image in batch["images"]["mouth"]] for batch in passes)
    assert sorted(first) == sorted(second) == sorted(map(preprocess_mouth, records))
    assert first != second
    assert 0.2 < np.mean(concatenate_batches(passes)["condition"] == 2) < 0.4


def test_flip_applies_to_all_streams_and_swaps_eyes(shards):
    options = BatchOptions(dict.fromkeys(["left_eye", "right_eye", "mouth"], (12, 12)), batch_size=32)
    original, augmented = (
        create_batches(shards, options=options, augmentation=name)[0]["images"] for name in ("none", "flip_only")
    )
    flipped = (original["mouth"] != augmented["mouth"]).any((1, 2, 3))
    assert 0 < flipped.sum() < len(flipped)
    for stream, mirrored in [("mouth", "mouth"), ("left_eye", "right_eye"), ("right_eye", "left_eye")]:
        np.testing.assert_equal(augmented[stream][flipped], original[mirrored][flipped, :, ::-1])
        np.testing.assert_equal(augmented[stream][~flipped], original[stream][~flipped])


def test_flip_is_skipped_when_other_eye_is_not_stored(shards):
    record = shards.records("train")[0]
    record = dataclasses.replace(record, crops={"left_eye": record.crops["left_eye"]})
    expected = preprocess_crop(decode_crop(record.crops["left_eye"]), (12, 12), False)
    arguments = {"augmentation": AUGMENTATIONS.resolve("flip_only"), "hide_probability": 0, "augment_on_device": False}
    for seed in range(10):
        rng, options = np.random.default_rng(seed), BatchOptions({"left_eye": (12, 12)}, 1)
        example = build_training_example(record, rng, options=options, **arguments)
        np.testing.assert_equal(example["images"]["left_eye"], expected)


@pytest.mark.parametrize("host_count", [1, 3])
def test_evaluation_batches_have_each_record_once_in_order(shards, host_count):
    records, options = shards.records("test"), BatchOptions({"eye": (8, 8)}, batch_size=9, grayscale=True)
    assert len(records) % options.batch_size
    rows = concatenate_batches(read_on_hosts(lambda host: EvaluationBatches(shards, "test", host), options, host_count))
    assert rows["label"][rows["mask"]].tolist() == [record.label for record in records]
    expected = preprocess_crop(decode_crop(records[5].crops["right_eye"]), (8, 8), True)
    np.testing.assert_equal(rows["images"]["eye"][5, 1], expected)


@pytest.mark.parametrize("seed", range(10))
def test_sampling_groups_cap_each_subject_and_class_and_keep_every_record(seed):
    rng = np.random.default_rng(seed)
    keys = [(str(rng.choice(["", "a", "b", "c"], p=[0.2, 0.7, 0.07, 0.03])), int(rng.integers(2))) for _ in range(200)]
    cap = int(rng.integers(1, 30))
    groups = compute_sampling_groups([Record({}, label, subject, "unknown", "", 0, {}) for subject, label in keys], cap)
    assert sorted(index for group in groups for index in group) == list(range(len(keys)))
    assert all(len({keys[index] for index in group}) == 1 for group in groups)
    expected = {key: min(count, cap) if key[0] else count for key, count in collections.Counter(keys).items()}
    assert collections.Counter(keys[group[0]] for group in groups) == expected


def test_capped_passes_are_balanced_vary_and_ignore_host_count(shards):
    records = list(shards.records("train"))
    keys = {preprocess_mouth(record): (record.subject, record.label) for record in records}
    groups = compute_sampling_groups(records, 2)
    options = dataclasses.replace(OPTIONS, batch_size=len(groups))

    def create(options):
        return list(create_batches(shards, range(2), options, augmentation="none", sampling_groups=groups))

    first, second = ([image.tobytes() for image in batch["images"]["mouth"]] for batch in create(options))
    for images in (first, second):
        assert collections.Counter(map(keys.get, images)) == dict.fromkeys(keys.values(), 2)
    assert set(first) != set(second)
    np.testing.assert_equal(read_on_hosts(create, options, 2), create(options))


def test_combine_views_reports_closed_only_if_every_eye_is():
    closed = np.array([[0.9, 0.2], [0.7, 0.8]])
    np.testing.assert_allclose(combine_views(np.stack([1 - closed, closed], -1))[:, 1], [0.2, 0.7])


def test_get_crop_views_names_missing_stream():
    with pytest.raises(UserError, match="stream mouth, and the data has only eye"):
        get_crop_views(["eye", "mouth"], ["eye"])
