"""Each reader on a miniature of its data set, with the quirks of the real one."""

import itertools

import numpy as np
import pytest

from swin_flax.core.errors import UserError
from tests.media_files import (
    decode_frame_index,
    encode_image,
    make_indexed_frames,
    make_noise_image,
    read_all_records,
    write_file,
    write_images,
    write_video,
    zip_directory,
)

NO_DETECTOR = ("--cropped", "face")


def index_by_file_name(shards):
    return {record.source.split("/")[-1]: record for record in read_all_records(shards)}


def get_class_name(shards, record):
    return shards.class_names[record.label]


def get_subjects(shards):
    return {name: split["subjects"] for name, split in shards.summary["splits"].items()}


def get_ignored_names(shards):
    return [entry["path"].split("/")[-1] for entry in shards.summary["ignored"]]


def write_videos(root, names):
    """Each video has frames of its own, which show their index."""
    for seed, name in enumerate(names):
        frames = [np.concatenate([frame, make_noise_image(seed, (16, 64, 3))]) for frame in make_indexed_frames(6)]
        write_video(root / name, frames)
    return root


def test_mrl_reads_file_names_and_ignores_directories(tmp_path, prepare):
    names = ["train/awake/s0001_00001_0_1_0_2_0_01.png", "val/sleepy/s0001_00002_0_0_1_0_1_02.PNG"]
    names += ["train/awake/s0017_00001_1_0_1_1_1_03.png", "val/awake/s0004_00001_0_0_0_0_0_01.png"]
    names += ["val/copy/s0004_00001_0_0_0_0_0_01 (1).png", "preview.png"]
    shards = prepare("mrl", write_images(tmp_path / "in", names))
    assert get_subjects(shards) == {"train": ["s0004"], "validation": ["s0017"], "test": ["s0001"]}
    closed, opened = shards.records("test")
    assert (get_class_name(shards, closed), get_class_name(shards, opened), shards.positive_class) == (
        "closed",
        "open",
        "closed",
    )
    assert closed.attributes == {"glasses": "yes", "reflections": "big", "lighting": "bad", "sensor": "01"}
    assert (closed.gender, shards.records("validation")[0].gender) == ("male", "female")
    assert (shards.crop_types, shards.detector, len(get_ignored_names(shards))) == (("eye",), None, 2)


def test_mrl_sample_gets_default_split(test_data_directory, prepare):
    shards = prepare("mrl", test_data_directory / "mrl_sample.zip")
    splits = shards.summary["splits"]
    assert [split["examples"] for split in splits.values()] == [3936, 720, 1260]
    assert splits["test"]["subjects"] == ["s0001", "s0013", "s0016", "s0024", "s0026", "s0030", "s0031"]
    female_subjects = {
        name for split in splits.values() for name, gender in split["subject_genders"].items() if gender != "male"
    }
    assert female_subjects == {"s0016", "s0017", "s0031", "s0036", "s0037"}


def is_drowsy_frame(frame):
    return frame % 3 == 1


@pytest.fixture
def nthu(tmp_path):
    root, count = tmp_path / "NTHU DDD", 30
    digits = "".join(str(int(is_drowsy_frame(frame))) for frame in range(count))
    training = root / "Training_Evaluation_Dataset/Training Dataset"
    recordings = [("001", "glasses", "yawning"), ("001", "nightglasses", "nonsleepyCombination")]
    recordings += [("002", "night_noglasses", "sleepyCombination"), ("005", "sunglasses", "slowBlinkWithNodding")]
    for subject, scenario, behavior in recordings:
        directory = training / subject / scenario
        write_video(
            directory / f"{behavior}.avi", make_indexed_frames(count + 2), rate=15 if "night" in scenario else 30
        )
        label_texts = {"drowsiness": digits + "\r\n", "eye": digits, "head": "2" * count, "mouth": "1" * count}
        for label_type, text in label_texts.items():
            write_file(directory / f"{subject}_{behavior}_{label_type}.txt", text)
    evaluation = root / "Training_Evaluation_Dataset/Evaluation Dataset/004"
    write_video(evaluation / "004_nightnoglasses_mix.mp4", make_indexed_frames(count))
    write_file(evaluation / "004_night_noglasses_mixing_drowsiness.txt", digits)
    testing = root / "Testing_Dataset"
    write_video(testing / "003_noglasses_mix.mp4", make_indexed_frames(count))
    for directory in ("noglasses", "wh"):
        write_file(testing / f"test_label_txt/{directory}/003_noglasses_mixing_drowsiness.txt", digits)
    return root


def test_nthu_labels_each_frame(tmp_path, nthu, prepare):
    table = write_file(
        tmp_path / "people.csv", "\ufeffDrivers;\r\nSubject;Gender\r\n1;M\r\n2;Female\r\n;\r\n4;f\r\n5;male\r\n"
    )
    shards = prepare("nthu", nthu, *NO_DETECTOR, "--subjects", table)
    records = read_all_records(shards)
    assert [record.frame for record in records] == [0, 5, 10, 15, 20, 25] * 6  # Frame 30 has no label.
    assert all(
        decode_frame_index(record) == record.frame and record.label == is_drowsy_frame(record.frame)
        for record in records
    )
    actual = get_subjects(shards)
    assert (actual["test"], actual["holdout"], len(actual["validation"])) == (["004"], ["003"], 1)
    assert sorted(actual["train"] + actual["validation"]) == ["001", "002", "005"]
    genders = {"001": "male", "002": "female", "003": "unknown", "004": "female", "005": "male"}
    assert {record.subject: record.gender for record in records} == genders
    assert "The subject table has no row for 003." in shards.summary["warnings"]
    assert index_by_file_name(shards)["nonsleepyCombination.avi"].attributes == {
        **{"scenario": "nightglasses", "behaviour": "nonsleepyCombination", "glasses": "yes", "lighting": "night"},
        **{"eye": "sleepy", "head": "looking_aside", "mouth": "yawning"},
    }
    assert shards.records("test")[0].attributes["scenario"] == "night_noglasses"
    archive = zip_directory(nthu, tmp_path / "nthu.zip", prefix="download/")
    assert prepare("nthu", archive, *NO_DETECTOR, "--subjects", table, output="zip").fingerprint == shards.fingerprint


def test_nthu_testing_videos_alone_are_a_test_split(nthu, prepare):
    assert get_subjects(prepare("nthu", nthu / "Testing_Dataset", *NO_DETECTOR)) == {"test": ["003"]}


@pytest.mark.parametrize("split_by", ["subject", "frame"])
def test_train_every_subsamples_only_training_split(nthu, prepare, split_by):
    shards = prepare("nthu", nthu, *NO_DETECTOR, "--train-every", "Drowsy=2,alert=9", "--split-by", split_by)
    assert {(record.label, record.frame) for record in shards.records("train")} == {
        *((0, frame) for frame in (0, 9, 18, 27)),
        *((1, frame) for frame in (4, 10, 16, 22, 28)),
    }
    assert {record.frame % 5 for split in ("validation", "test") for record in shards.records(split)} == {0}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("0" * 26, r"yawning\.avi has 32 frames, and .*001_yawning_drowsiness\.txt has 26 labels"),
        ("0" * 38, "has 38 labels"),
        ("0020", r"001_yawning_drowsiness\.txt .* has '2' for frame 2"),
        ("", "has 'nothing' for frame 0"),
        (None, r"yawning\.avi has no label file"),
    ],
)
def test_nthu_rejects_invalid_label_files(tmp_path, nthu, prepare, labels, message):
    path = next(nthu.rglob("001_yawning_drowsiness.txt"))
    path.unlink() if labels is None else path.write_text(labels)
    with pytest.raises(UserError, match=message):
        prepare("nthu", nthu, *NO_DETECTOR)
    assert not (tmp_path / "shards").exists()


def test_nthu_frames_reads_file_names(tmp_path, prepare):
    names = []
    for subject in ("001", "002", "005", "006"):
        names.append(f"train_data/drowsy/yawning/{subject}_glasses_yawning_1000_drowsy.jpg")
        names.append(f"train_data/notdrowsy/{subject}_noglasses_nonsleepyCombination_7_notdrowsy.jpg")
    shards = prepare("nthu_frames", write_images(tmp_path / "in", names), *NO_DETECTOR)
    assert [len(names) for names in get_subjects(shards).values()] == [2, 1, 1]
    actual = {
        (get_class_name(shards, record), record.frame, record.attributes["glasses"])
        for record in read_all_records(shards)
    }
    assert actual == {("drowsy", 1000, "yes"), ("alert", 7, "no")}


def test_cew_groups_patches_by_subject(tmp_path, prepare):
    names = []
    for number, (side, photo) in itertools.product(range(5), itertools.product(("Left", "Right"), (1, 2))):
        names.append(f"dataset_B_Eye_Images/open{side}Eyes/Person_{'ABCDE'[number]}_000{photo}_{side[0]}.jpg")
        names.append(f"dataset_B_Eye_Images/closed{side}Eyes/closed_eye_000{number}.jpg_face_{photo}_{side[0]}.jpg")
    shards = prepare("cew", write_images(tmp_path / "in", names))
    assert shards.crop_types == ("eye",)
    for split, size in zip(shards.summary["splits"].values(), (12, 4, 4), strict=True):
        assert split["labels"] == {"open": size, "closed": size}
        assert set(split["subject_examples"].values()) == {4}


def test_cew_detects_faces_in_face_release(tmp_path, prepare, yunet, cabin_frames):
    names = ["OpenFace/Person_A_0001.jpg", "ClosedFace/closed_eye_0001.jpg_face_1.jpg"]
    for name, frame in zip(names, cabin_frames(500), strict=True):
        write_file(tmp_path / "in/dataset_B_FacialImages" / name, encode_image(frame, "JPEG"))
    shards = prepare("cew", tmp_path / "in", "--test-share", "1")
    assert [(record.subject, record.label, len(record.crops)) for record in shards.records("test")] == [
        *(("closed_eye_0001", 1, 6), ("Person_A", 0, 6))
    ]


def test_yawdd_reads_irregular_file_names(tmp_path, prepare):
    expected = {
        "Mirror/Female_mirror/1-FemaleNoGlasses-Normal.avi": ("female01", "no_yawn", "no"),
        "Mirror/Female_mirror/1-FemaleNoGlasses-Talking&Yawning.avi": ("female01", "yawn", "no"),
        "Mirror/Female_mirror/12-FemaleSunGlasses-Talking&yawning.avi": ("female12", "yawn", "sunglasses"),
        "Mirror/Male_mirror Avi Videos/1-MaleGlassesBeard-Yawning.avi.avi": ("male01", "yawn", "yes"),
        "Mirror/Male_mirror Avi Videos/2-MaleNoGlasses-Talking .avi": ("male02", "no_yawn", "no"),
    }
    shards = prepare("yawdd", write_videos(tmp_path / "in", [*expected, "Dash/Male/1-MaleGlasses.avi"]), *NO_DETECTOR)
    records = read_all_records(shards)
    assert {
        f"Mirror/{record.source}": (record.subject, get_class_name(shards, record), record.attributes["glasses"])
        for record in records
    } == expected
    assert all(record.subject[:-2] == record.gender for record in records)
    assert get_ignored_names(shards) == ["1-MaleGlasses.avi"]


def test_uta_rldd_reads_official_folds(tmp_path, prepare):
    names = [
        "Fold1_part1/Fold1_part1/01/0.mp4",
        "Fold1_part1/Fold1_part1/01/5.mov",
        "Fold1_part1/Fold1_part1/01/10.MOV",
    ]
    names += ["Fold1_part2/07/0.m4v", "Fold2_part1/13/10_1.mp4", "Fold2_part1/13/10_2.mp4", "Fold2_part2/19/0.mp4"]
    root = write_videos(tmp_path / "in", names)
    write_video(root / "Fold2_part2/19/10.mov", [frame[::-1, ::-1] for frame in make_indexed_frames(6)], rotation=180)
    shards = prepare("uta_rldd", root, *NO_DETECTOR, "--folds", "2", "--fold", "1")
    assert get_subjects(shards)["test"] == ["13", "19"]
    assert shards.summary["splits"]["test"]["labels"] == {"alert": 2, "drowsy": 6}
    assert all(decode_frame_index(record) == record.frame for record in read_all_records(shards))
    assert get_ignored_names(shards) == ["5.mov"]
    three = prepare("uta_rldd", root, *NO_DETECTOR, "--classes", "alert,low_vigilance,drowsy", output="three")
    assert get_class_name(three, index_by_file_name(three)["5.mov"]) == "low_vigilance"


@pytest.mark.parametrize(
    "layout", ["{split}/{label}/{name}", "a/b/{label}/{split}/{name}", "{split}/day/{label}/more/{name}"]
)
def test_folder_reads_split_and_class_directories(tmp_path, prepare, layout):
    cases = itertools.product(("Training", "val", "TEST"), ("Closed_Eyes", "Open"))
    names = [layout.format(split=split, label=label, name=f"{split}-{label}.png") for split, label in cases]
    shards = prepare("folder", write_images(tmp_path / "in", [*names, "preview.png"]), "--cropped", "eye")
    for split, directory in (("train", "Training"), ("validation", "val"), ("test", "TEST")):
        actual = [(record.source.split("/")[-1], record.label) for record in shards.records(split)]
        assert actual == [(f"{directory}-Closed_Eyes.png", 1), (f"{directory}-Open.png", 0)]
    assert get_ignored_names(shards) == ["preview.png"]
    assert any("may leak" in warning for warning in shards.summary["warnings"])


def test_subject_pattern_groups_videos(tmp_path, prepare):
    root = write_videos(tmp_path / "in", [f"{label}/p{n}_x.avi" for label in ("phone", "normal") for n in range(3)])
    with pytest.raises(UserError, match="--positive phone"):
        prepare("folder", root, *NO_DETECTOR)
    shards = prepare("folder", root, *NO_DETECTOR, "--positive", "Phone", "--subject-pattern", r"(p\d)_")
    assert (shards.class_names, sorted(get_subjects(shards).values())) == (
        ("normal", "phone"),
        [["p0"], ["p1"], ["p2"]],
    )
    assert shards.summary["warnings"] == []


def test_source_ignores_system_files_and_parent_directories(tmp_path, prepare):
    names = [f"{label}/Zoë {number}.PNG" for label in ("open", "closed") for number in range(5)]
    reference = prepare("folder", write_images(tmp_path / "reference", names), "--cropped", "eye")
    variant = write_images(tmp_path / "variant", [f"my data/v2/{name}".replace("ë", "e\u0308") for name in names])
    for system_file in (".DS_Store", "my data/v2/open/Thumbs.db", "my data/v2/open/._a.png", "__MACOSX/open/a.png"):
        write_file(variant / system_file, b"system_file")
    for index, source in enumerate((variant, zip_directory(variant, tmp_path / "variant.ZIP"))):
        shards = prepare("folder", source, "--cropped", "eye", output=f"out{index}")
        assert (shards.fingerprint, shards.summary["skipped"], get_ignored_names(shards)) == (
            reference.fingerprint,
            [],
            [],
        )


MANIFEST = """path,label,subject,gender,weather
é 1/a.png,alert,001,male,=rain
é 1/b.png,drowsy,001,male,sun
c.png,drowsy,002,female,sun
d.avi,alert,003,unknown,sun
"""


@pytest.fixture
def manifest_directory(tmp_path):
    return write_videos(write_images(tmp_path / "in", ["é 1/a.png", "é 1/b.png", "c.png"]), ["d.avi"])


def test_manifest_accepts_spreadsheet_variants(tmp_path, manifest_directory, prepare):
    reference = prepare("manifest", write_file(manifest_directory / "list.csv", MANIFEST), *NO_DETECTOR)
    records = index_by_file_name(reference)
    assert (records["a.png"].attributes, records["d.avi"].frame, records["c.png"].label) == ({"weather": "=rain"}, 5, 1)
    saved = (
        "\ufeffMy drivers;;;;\r\n\r\nPath;LABEL;Subject ID;Sex;Weather\r\n.\\é 1\\a.png;Awake;1;M;=rain\r\n;;;;\r\n"
        "é 1\\B.PNG;Drowsy;001;;sun\r\nc.png;DROWSY;002;Female;sun\r\nd.avi;alert;003;;sun\r\n"
    )
    write_file(manifest_directory / "Manifest.CSV", saved)
    for index, source in enumerate(
        (manifest_directory, zip_directory(manifest_directory, tmp_path / "in.zip", prefix="wrapper/"))
    ):
        actual = read_all_records(prepare("manifest", source, *NO_DETECTOR, output=f"out{index}"))
        assert [vars(record) | {"source": record.source.lower()} for record in actual] == [
            vars(record) for record in read_all_records(reference)
        ]


def test_split_ignores_leading_zeros_of_ids(manifest_directory, prepare):
    first, second = (
        prepare("manifest", write_file(manifest_directory / "manifest.csv", text), *NO_DETECTOR, output=str(len(text)))
        for text in (MANIFEST, MANIFEST.replace(",00", ","))
    )
    assert [record.source for record in read_all_records(first)] == [
        record.source for record in read_all_records(second)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MANIFEST + "e.png,,004,male,sun", "line 6: in column label, the cell is empty"),
        (MANIFEST + "e.png,drowzy,004,male,sun", "'drowzy' looks like a misspelling of drowsy"),
        (MANIFEST + "c.png,alert,002,female,sun", "line 6: c.png is listed earlier"),
        (MANIFEST + "e.png,alert,1,female,sun", "Subject 1 is male in é 1/a.png and female in e.png"),
        ("path,label,split\nc.png,alert,train\nd.avi,drowsy,", "line 3: this row has no split"),
        ("path,label,split\nc.png,alert,holdover", "'holdover' is not a split"),
        ("path,label,subject,split\nc.png,alert,07,train\nd.avi,drowsy,7,test", "Subject 07 is in both train"),
        ("path,label,frame\nd.avi,alert,3", "a video has no frame"),
        (MANIFEST.replace(".png", ".jpg"), r"Too many files are unreadable.*a\.jpg \(there is no such file\)"),
    ],
)
def test_manifest_rejects_inconsistent_rows(manifest_directory, prepare, text, message):
    with pytest.raises(UserError, match=message):
        prepare("manifest", write_file(manifest_directory / "manifest.csv", text), *NO_DETECTOR)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("subject,gender\nx,m", "lists x, and the data's subjects are 001"),
        ("id,sex\n1,m\n001,f", "line 3: subject 001"),
    ],
)
def test_subject_table_rejects_mismatched_subjects(tmp_path, manifest_directory, prepare, table, message):
    with pytest.raises(UserError, match=message):
        prepare(
            "manifest",
            write_file(manifest_directory / "m.csv", MANIFEST),
            "--subjects",
            write_file(tmp_path / "s.csv", table),
        )


@pytest.mark.parametrize("dataset", ["mrl", "nthu", "nthu_frames", "cew", "yawdd", "uta_rldd", "folder", "manifest"])
def test_reader_reports_expected_layout(tmp_path, prepare, dataset):
    with pytest.raises(UserError, match=rf"--dataset {dataset} expects .* such as a\.png"):
        prepare(dataset, write_images(tmp_path / "in", ["a.png"]))
