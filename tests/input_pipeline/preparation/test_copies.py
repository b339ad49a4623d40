"""Copies of one image or video never land in two splits."""

import collections
import json
import shutil

import pytest

from input_pipeline.datasets.dataset import Item
from input_pipeline.preparation.copies import group_copies
from input_pipeline.shards import Shards
from swin_flax.core.errors import UserError
from tests.media_files import make_noise_image, write_file, write_images, write_video

CROPPED_EYE = ("--cropped", "eye")
HASH = "0123456789abcdef" * 2


def count_splits(shards, get_original):
    """Returns the set of split counts of the originals, and the count of records."""
    splits = collections.defaultdict(list)
    for split in shards.summary["splits"]:
        for record in shards.records(split):
            splits[get_original(record.source)].append(split)
    return {len(set(names)) for names in splits.values()}, sum(map(len, splits.values()))


@pytest.mark.parametrize(
    "paths",
    [
        [f"train/f1_jpg.rf.{HASH}.jpg", f"test/f1_jpg.rf.{HASH[::-1]}.jpg", f"f1_jpg.rf.{HASH}_jpg.rf.{HASH}.jpg"],
        ["cat.jpg", "cat_flip.jpg", "cat_rot-15.png", "cat_aug_2_blur.jpg", "aug_3_cat.jpg", "cat - Copy (2).jpg"],
        ["img7_aug0.jpg", "img7_aug1.jpg"],
        ["original/7.jpg", "augmented/flipped_7.jpg"],
        ["7.jpg", "open_original_7.jpg_0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f.jpg"],
    ],
)
def test_group_copies_recognizes_names(paths):
    assert group_copies([Item(path, "open") for path in [*paths, "other.jpg"]], {}) == dict.fromkeys(paths, min(paths))


def test_group_copies_separates_unrelated_names():
    items = [Item(path, "open") for path in ("a/1.jpg", "b/1.jpg", "cabin_mirror_1.jpg", "cabin_mirror_2.jpg")]
    items += [Item("b/1_flip.jpg", "open"), Item("c/1_flip.jpg", "closed"), Item("x (1).jpg", "open")]
    assert group_copies(items, {}) == {"b/1.jpg": "b/1.jpg", "b/1_flip.jpg": "b/1.jpg"}


def test_group_copies_joins_names_and_content():
    items = [Item(path, "open") for path in ("a1.jpg", "a1_flip.jpg", "b1.jpg", "b1_flip.jpg")]
    assert set(group_copies(items, {"a1_flip.jpg": 7, "b1.jpg": 7}).values()) == {"a1.jpg"}


@pytest.mark.parametrize("flags", [(), ("--split-by", "frame"), ("--folds", "3", "--fold", "1")])
def test_prepare_draws_copies_together(tmp_path, prepare, flags):
    stems = [f"{('open', 'closed')[index % 2]}/{index:02d}" for index in range(20)]
    root = write_images(tmp_path / "in", [f"{stem}_jpg.rf.{HASH}{copy}.png" for stem in stems for copy in range(2)])
    for stem in stems:
        shutil.copy(root / f"{stem}_jpg.rf.{HASH}0.png", root / f"{stem}renamed.png")
    shards = prepare("folder", root, *CROPPED_EYE, *flags)
    assert len(shards.summary["splits"]) == 3
    assert count_splits(shards, lambda path: path.split("/")[1][:2]) == ({1}, 60)


def test_prepare_draws_copies_of_video_together(tmp_path, prepare):
    for index in range(6):
        path = write_video(tmp_path / f"in/{('open', 'closed')[index % 2]}/{index}a.avi", [make_noise_image(index)])
        shutil.copy(path, path.with_stem(f"{index}b"))
    assert count_splits(prepare("folder", tmp_path / "in", *CROPPED_EYE), lambda path: path[:-5]) == ({1}, 12)


def test_prepare_leaves_out_training_copies_of_given_test_files(tmp_path, prepare):
    names = ["test/open/a1.png", "test/closed/b.png", "train/open/a1_flip.png", "train/open/c.png", "val/open/d.png"]
    root = write_images(tmp_path / "in", [*names, "train/closed/e.png"])
    shutil.copy(root / "test/closed/b.png", root / "train/closed/f.png")
    shards = prepare("folder", root, *CROPPED_EYE)
    assert [record.source for record in shards.records("train")] == ["train/closed/e.png", "train/open/c.png"]
    assert len(shards.records("test")) == 2
    assert shards.summary["ignored"] == [
        {"path": "train/closed/f.png", "reason": "it is a copy of test/closed/b.png, in the test split"},
        {"path": "train/open/a1_flip.png", "reason": "it is a copy of test/open/a1.png, in the test split"},
    ]


def test_prepare_leaves_out_copy_under_another_subject(tmp_path, prepare):
    names = [f"p{subject}/{label}/a.png" for subject in range(3) for label in ("open", "closed")]
    root = write_images(tmp_path / "in", names)
    for subject in (1, 2):
        shutil.copy(root / "p0/open/a.png", root / f"p{subject}/open/a.png")
    splits = prepare("folder", root, *CROPPED_EYE).summary["splits"]
    assert [split["labels"]["open"] for split in splits.values()] == [0, 0, 1]


def test_prepare_rejects_split_that_consists_of_copies(tmp_path, prepare):
    for split in ("train", "test"):
        write_images(tmp_path / "in" / split, [f"{label}/{n}.png" for label in ("open", "closed") for n in range(3)])
    with pytest.raises(UserError, match=r"Every file of the train split is a copy.*--resplit"):
        prepare("folder", tmp_path / "in", *CROPPED_EYE)
    shards = prepare("folder", tmp_path / "in", *CROPPED_EYE, "--resplit")
    assert count_splits(shards, lambda path: path.partition("/")[2]) == ({1}, 12)


def test_prepare_keeps_and_reports_output_of_earlier_release_that_leaks(tmp_path, prepare, monkeypatch, caplog):
    root = write_images(tmp_path / "in", [f"open/{n}{suffix}.png" for n in range(10) for suffix in ("", "_flip")])
    with monkeypatch.context() as patch:
        patch.setattr("input_pipeline.preparation.pipeline.group_copies", lambda *_: {})
        summary = prepare("folder", root, *CROPPED_EYE).summary
    for field in ("subject_attributes", "warning_codes", "metadata_checksums"):
        del summary[field]
    write_file(tmp_path / "shards/summary.json", json.dumps(summary))
    assert prepare("folder", root, *CROPPED_EYE).summary == summary
    assert "Add --overwrite" in caplog.text
    assert Shards(tmp_path / "shards").warnings[0][0] == "possible_leak"
