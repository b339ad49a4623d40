"""Classes, splits and subjects from directory layouts."""

import itertools

import pytest

from input_pipeline.datasets.registry import read_dataset
from swin_flax.core.errors import UserError
from tests.media_files import write_file, write_images


def read_layout(root, directories, class_names=(), other_files=()):
    """Reads one empty image in each directory."""
    for name in (*(f"{directory}/a.png" for directory in directories), *other_files):
        write_file(root / name, b"")
    return read_dataset("folder", root, class_names)[0]


def cross(*levels):
    return ["/".join(names) for names in itertools.product(*map(str.split, levels))]


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (cross("yawning sleepyCombination", "drowsy notdrowsy"), "drowsy alert drowsy alert"),
        (["drowsy/yawning", "drowsy/nodding", "notdrowsy"], "drowsy drowsy alert"),
        (["drowsy/yawn", "drowsy/no_yawn", "alert"], "drowsy drowsy alert"),
        (["a/open", "a/closed", "b/open", "b/blurred"], "open closed open blurred"),
        (["eyes/open", "eyes/closed", "yawn"], "open closed yawn"),
        (cross("p1 p2", "phone normal"), "phone normal phone normal"),
        (cross("phone normal", "p1 p2"), "phone phone normal normal"),
        (["phone/monday", "phone/tuesday", "normal/friday"], "phone phone normal"),
        (cross("train test", "images", "phone normal"), "phone normal phone normal"),
        (cross("p1 p2", "drowsy"), "drowsy drowsy"),
        (["1", "5", "9"], "1 5 9"),
    ],
)
def test_folder_selects_only_fitting_labeling(tmp_path, directories, expected):
    labels = {item.path: item.label for item in read_layout(tmp_path, directories).items}
    assert [labels[f"{directory}/a.png"] for directory in directories] == expected.split()


@pytest.mark.parametrize(
    ("directories", "readings"),
    [
        (cross("yawn no_yawn", "open closed"), ["no_yawn,yawn", "closed,open"]),
        (cross("alert drowsy distracted", "open closed"), ["alert,distracted,drowsy", "closed,open"]),
        (cross("ann bob eve", "normal phone"), ["ann,bob,eve", "normal,phone"]),
        (cross("day night", "drowsy"), ["day,night", "drowsy"]),
        (cross("drowsy", "p1 p2 p3"), ["p1,p2,p3"]),
    ],
)
def test_folder_shows_readings_of_ambiguous_layout(tmp_path, directories, readings):
    with pytest.raises(UserError) as error:
        read_layout(tmp_path, directories)
    for reading in readings:
        assert f"--classes {reading} labels" in str(error.value)
        class_names = reading.split(",")
        assert {item.label for item in read_layout(tmp_path, directories, class_names).items} == set(class_names)


@pytest.mark.parametrize(
    ("directories", "other_files", "name"),
    [
        (cross("train valid", "images"), ["train/labels/a.txt", "data.yaml"], "YOLO"),
        (cross("images", "train val"), ["labels/train/a.txt"], "YOLO"),
        (cross("day night rain", "images"), ["day/labels/a.txt"], "YOLO"),
        (["obj_train_data"], ["obj_train_data/a.txt", "obj.names"], "YOLO"),
        (["train", "test"], ["train/_annotations.coco.json"], "COCO"),
        (["JPEGImages"], ["Annotations/a.xml"], "Pascal VOC"),
        (["train", "test"], ["train/_classes.csv"], "Roboflow CSV"),
    ],
)
def test_folder_rejects_annotation_exports_by_name(tmp_path, directories, other_files, name):
    with pytest.raises(UserError, match=f"is a {name} export.*--dataset manifest"):
        read_layout(tmp_path, directories, other_files=other_files)


def test_folder_rejects_two_splits_in_one_path(tmp_path):
    with pytest.raises(UserError, match="test/train/closed names the splits test and train"):
        read_layout(tmp_path, cross("test", "train val", "open closed"))


@pytest.mark.parametrize(
    "layout",
    [
        "P0{subject}/{label}/{index}.png",
        "{label}/subject_{subject}/{index}.png",
        "00{subject}/{label}/{index}.png",
        "{label}/s000{subject}_0000{index}_0_0_0_0_0_01.png",
        "{label}/00{subject}_glasses_yawning_{index}_drowsy.png",
    ],
)
def test_folder_infers_subjects_from_paths(tmp_path, prepare, layout):
    cases = itertools.product(range(5), ("open", "closed"), range(2))
    names = [layout.format(subject=subject, label=label, index=index) for subject, label, index in cases]
    shards = prepare("folder", write_images(tmp_path / "in", names), "--cropped", "eye")
    counts = [list(split["subject_examples"].values()) for split in shards.summary["splits"].values()]
    assert counts == [[4, 4, 4], [4], [4]]


def test_read_dataset_lists_every_unused_file(tmp_path):
    other_files = ["open/b.cr2", "open/drive.xyz", "more.zip", "preview.png", "open/é.png", "open/e\u0301.png"]
    dataset = read_layout(tmp_path, ["open", "closed"], other_files=other_files)
    if len(list((tmp_path / "open").iterdir())) == 5:  # The file system may normalize names.
        assert len(dataset.items) + len(dataset.ignored) == 8
    assert dataset.ignored["open/b.cr2"] == "its suffix is not that of a supported image or video"
    assert dataset.ignored.keys() >= set(other_files[:4])
