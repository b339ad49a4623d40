"""The command as a whole: bad files, the output directory, kills, and real videos through to training."""

import concurrent.futures
import errno
import json
import shutil
import subprocess
import sys
import time

import numpy as np
import PIL.Image
import pytest

from input_pipeline.datasets.source import open_source
from input_pipeline.faces.tracking import DriverTracker
from input_pipeline.media.video import Video
from input_pipeline.preparation import extraction, pipeline
from input_pipeline.shards import Shards, decode_crop
from swin_flax import cli
from swin_flax import prepare as command
from swin_flax.core.errors import UserError
from swin_flax.core.locks import lock_path
from swin_flax.core.tables import read_table
from tests.media_files import encode_image, make_noise_image, read_all_records, write_file, write_images, write_video

CROPPED_EYE = ("--cropped", "eye")


@pytest.fixture
def eye_directory(tmp_path):
    return write_images(tmp_path / "in", [f"{label}/{n}.png" for label in ("open", "closed") for n in range(10)])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_prepare_skips_and_lists_corrupt_files(eye_directory, prepare, capsys):
    write_file(eye_directory / "open/3.png", b"")
    video = write_video(eye_directory / "closed/cut.avi", [make_noise_image(seed, (32, 32, 3)) for seed in range(60)])
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    shards = prepare("folder", eye_directory, *CROPPED_EYE)
    assert [entry["path"] for entry in shards.summary["skipped"]] == ["closed/cut.avi", "open/3.png"]
    assert len(read_all_records(shards)) == 19
    assert "closed/cut.avi: it is cut short" in capsys.readouterr().out


def test_prepare_stops_at_max_skipped_until_files_are_repaired(tmp_path, eye_directory, prepare):
    for number in range(4):
        write_file(eye_directory / f"open/{number}.png", b"junk")
    with pytest.raises(UserError, match=r"Too many files are unreadable.*open/0\.png"):
        prepare("folder", eye_directory, *CROPPED_EYE)
    assert not (tmp_path / "shards").exists()
    assert (
        len(prepare("folder", eye_directory, *CROPPED_EYE, "--max-skipped", "0.2", output="lenient").summary["skipped"])
        == 4
    )
    write_images(eye_directory, [f"open/{number}.png" for number in range(4)])
    assert len(read_all_records(prepare("folder", eye_directory, *CROPPED_EYE))) == 20
    assert not (tmp_path / "shards.preparing").exists()


def test_prepare_retries_files_after_transient_error(eye_directory, prepare, monkeypatch):
    def raise_io_error(*_):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(type(open_source(eye_directory)), "_open", raise_io_error)
        with pytest.raises(UserError, match="Input/output error"):
            prepare("folder", eye_directory, *CROPPED_EYE)
    assert len(read_all_records(prepare("folder", eye_directory, *CROPPED_EYE))) == 20


def test_prepare_replaces_output_only_with_overwrite(tmp_path, eye_directory, prepare):
    first = prepare("folder", eye_directory, *CROPPED_EYE)
    before, written = read_files(tmp_path / "shards"), (tmp_path / "shards/summary.json").stat().st_mtime_ns
    assert prepare("folder", eye_directory, *CROPPED_EYE, "--workers", "1").fingerprint == first.fingerprint
    assert (tmp_path / "shards/summary.json").stat().st_mtime_ns == written
    with pytest.raises(UserError, match="--overwrite"):
        prepare("folder", eye_directory, *CROPPED_EYE, "--seed", "1")
    write_file(eye_directory / "open/0.png", encode_image(make_noise_image(99)))
    with pytest.raises(UserError, match="--overwrite"):
        prepare("folder", eye_directory, *CROPPED_EYE)
    assert read_files(tmp_path / "shards") == before
    assert prepare("folder", eye_directory, *CROPPED_EYE, "--overwrite").fingerprint != first.fingerprint


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 255
    path.write_bytes(content)


DAMAGES = {
    "deleted_shard": lambda shard: shard.unlink(),
    "flipped_byte": lambda shard: flip_byte(shard, 1000),
    "truncated_shard": lambda shard: shard.write_bytes(shard.read_bytes()[:1000]),
    "shard_of_other_split": lambda shard: shutil.copy(next(shard.parent.glob("*-train.*")), shard),
    "tfds_metadata": lambda shard: flip_byte(shard.with_name("label.labels.txt"), 0),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_prepare_rebuilds_damaged_output(tmp_path, eye_directory, prepare, damage):
    expected = read_all_records(prepare("folder", eye_directory, *CROPPED_EYE))
    DAMAGES[damage](next(tmp_path.glob("shards/*-test.*")))
    with pytest.raises(UserError, match="repeat its `prepare` command"):
        Shards(tmp_path / "shards").validate_checksums()
    assert read_all_records(prepare("folder", eye_directory, *CROPPED_EYE)) == expected
    assert (tmp_path / "shards/label.labels.txt").read_text().split() == ["open", "closed"]


@pytest.mark.parametrize("content", ["", '{"format_version": 1}'])
def test_overwrite_repairs_damaged_summary(tmp_path, eye_directory, prepare, content):
    expected = prepare("folder", eye_directory, *CROPPED_EYE).fingerprint
    write_file(tmp_path / "shards/summary.json", content)
    for call in (lambda: Shards(tmp_path / "shards"), lambda: prepare("folder", eye_directory, *CROPPED_EYE)):
        with pytest.raises(UserError, match="--overwrite"):
            call()
    assert prepare("folder", eye_directory, *CROPPED_EYE, "--overwrite").fingerprint == expected


@pytest.mark.parametrize("name", ["shards/notes.txt", "shards/summary.json", "shards/.git/HEAD", "shards.preparing/x"])
def test_prepare_never_replaces_foreign_files(tmp_path, eye_directory, prepare, name):
    path = write_file(tmp_path / name, "mine")
    with pytest.raises(UserError, match=r"will not replace|Move them"):
        prepare("folder", eye_directory, *CROPPED_EYE, "--overwrite")
    assert path.read_text() == "mine"


def test_overwrite_keeps_file_added_to_output(tmp_path, eye_directory, prepare):
    prepare("folder", eye_directory, *CROPPED_EYE)
    write_file(tmp_path / "shards/notes.txt", "mine")
    assert prepare("folder", eye_directory, *CROPPED_EYE).dataset == "folder"
    with pytest.raises(UserError, match=r"holds notes\.txt"):
        prepare("folder", eye_directory, *CROPPED_EYE, "--overwrite")


def test_prepare_ignores_output_inside_source(eye_directory, prepare):
    first = prepare("folder", eye_directory, *CROPPED_EYE, output="in/shards")
    assert (
        prepare("folder", eye_directory, *CROPPED_EYE, "--overwrite", output="in/shards").fingerprint
        == first.fingerprint
    )


def test_prepare_rejects_locked_output(tmp_path, eye_directory, prepare):
    with lock_path(tmp_path / "shards"), pytest.raises(UserError, match="Another process is writing"):
        prepare("folder", eye_directory, *CROPPED_EYE)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in"]


def test_prepare_synthetic_writes_once_for_concurrent_callers(tmp_path, monkeypatch):
    calls, write_shards = [], pipeline.write_shards
    monkeypatch.setattr(pipeline, "write_shards", lambda *args: calls.append(write_shards(*args)))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: pipeline.prepare_synthetic(tmp_path / "shards", 12, 6), range(3)))
    assert (len(calls), len({shards.fingerprint for shards in results})) == (1, 1)


def test_prepare_writes_directory_for_each_fold(tmp_path, eye_directory, prepare):
    prepare("folder", eye_directory, *CROPPED_EYE, "--folds", "4")
    folds = [Shards(tmp_path / f"shards/fold{fold}") for fold in range(4)]
    assert len({record.source for fold in folds for record in fold.records("test")}) == 20
    assert (
        prepare("folder", eye_directory, *CROPPED_EYE, "--folds", "4", "--fold", "2", output="one").fingerprint
        == folds[2].fingerprint
    )
    with pytest.raises(UserError, match="holds several folds"):
        Shards(tmp_path / "shards")


def test_split_by_frame_reports_leaks(tmp_path, prepare):
    for split in ("train", "val", "test"):
        write_images(tmp_path / "in" / split, ["open/a.png", "closed/b.png"])
    summary = prepare("folder", tmp_path / "in", *CROPPED_EYE, "--split-by", "frame").summary
    assert summary["subjects_leak"]
    assert "by frame, so subjects leak" in summary["warnings"][0]
    assert summary["warnings"][1].startswith("4 files are copies of a file in another split")
    assert summary["warning_codes"] == ["split_by_frame", "possible_leak"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--dataset", "nthu"],
        ["--dataset", "folder", "--source", "nowhere"],
        ["--dataset", "synthetic", "--fold", "0"],
        ["--dataset", "synthetic", "--test-share", "20"],
        ["--dataset", "synthetic", "--every", "0"],
        ["--dataset", "synthetic", "--examples", "3"],
        ["--dataset", "synthetic", "--examples", "12", "--train-every", "closed=2"],
        ["--dataset", "synthetic", "--examples", "12", "--subjects", "nowhere.csv"],
    ],
)
def test_invalid_flags_exit_with_2_and_write_nothing(tmp_path, flags, capsys):
    with pytest.raises(SystemExit) as exit_:
        cli.run_command(command.main, [*flags, "--output", str(tmp_path / "shards")])
    assert (exit_.value.code, list(tmp_path.iterdir())) == (2, [])
    assert "error: " in capsys.readouterr().err


def test_prepare_counts_and_lists_frames_without_face(tmp_path, prepare, yunet, cabin_frames, capsys):
    for number, frame in enumerate(cabin_frames(330)):
        write_file(tmp_path / f"in/{'drowsy' if number else 'alert'}/{number}.jpg", encode_image(frame, "JPEG"))
    write_images(tmp_path / "in", ["drowsy/=slumped.png"])
    shards = prepare("folder", tmp_path / "in", "--test-share", "1", "--crops", "mouth,eyes")
    test = shards.summary["splits"]["test"]
    assert (test["no_face"], test["face_coverage"]) == ({"alert": 0, "drowsy": 1}, {"alert": 1, "drowsy": 2 / 3})
    assert read_table(shards.directory / "no_face.csv", ["source"]).columns["source"] == ["drowsy/=slumped.png"]
    assert "No face was found in 1 of 4 test frames" in capsys.readouterr().out
    assert set(shards.records("test")[0].crops) == {"eyes", "mouth"}
    assert np.asarray(PIL.Image.open(shards.directory / "contact_sheet.png"))[30:100, 90:160].std() > 20


def test_prepare_suggests_cropped_when_no_face_is_found(eye_directory, prepare):
    with pytest.raises(UserError, match="--cropped eye"):
        prepare("folder", eye_directory, "--detector", "haar")


@pytest.fixture
def clips(tmp_path, test_data_directory, yunet):
    (tmp_path / "in").mkdir()
    for name in ("long_closure", "glasses_glare"):
        (tmp_path / f"in/{name}.avi").symlink_to(test_data_directory.absolute() / f"clips/{name}.avi")
    return write_file(tmp_path / "in/manifest.csv", "path,label\nlong_closure.avi,drowsy\nglasses_glare.avi,alert\n")


def test_prepare_resumes_inside_video_after_kill(tmp_path, clips, prepare, monkeypatch):
    flags = ["--test-share", "1", "--crops", "left_eye", "--every", "4"]
    monkeypatch.setattr(extraction, "FRAMES_PER_PART", 20)
    tracked_times, update = [], DriverTracker.update
    monkeypatch.setattr(DriverTracker, "update", lambda *args: tracked_times.append(args[-1]) or update(*args))
    whole = prepare("manifest", clips, *flags, output="whole")
    full_frame_count = len(tracked_times)

    code = (
        "import sys; from input_pipeline.preparation import extraction; extraction.FRAMES_PER_PART = 20;"
        "from swin_flax.prepare import main; main(sys.argv[1:])"
    )
    arguments = ["--dataset", "manifest", "--source", clips, "--output", tmp_path / "shards", "--workers", "1", *flags]
    with subprocess.Popen([sys.executable, "-c", code, *arguments], stderr=subprocess.DEVNULL) as process:
        while len(list(tmp_path.glob("shards.preparing/parts/*.msgpack"))) < 3 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "shards").exists()

    tracked_times.clear()
    assert prepare("manifest", clips, *flags).fingerprint == whole.fingerprint
    assert len(tracked_times) <= full_frame_count - 60
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "shards", "whole"]


def test_prepare_applies_rotation_metadata(tmp_path, prepare, yunet, cabin_frames):
    (frame,) = cabin_frames(1000)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    write_file(tmp_path / "in/alert/a.png", encode_image(frame))
    write_file(tmp_path / "in/alert/b.PNG", encode_image(np.rot90(frame), exif=exif))
    write_video(tmp_path / "in/drowsy/a.mov", [frame], codec="png")
    write_video(tmp_path / "in/drowsy/b.MOV", [np.rot90(frame)], codec="png", rotation=-90)
    image, rotated_image, video, rotated_video = prepare("folder", tmp_path / "in", "--test-share", "1").records("test")
    assert (image.crops, video.crops) == (rotated_image.crops, rotated_video.crops)


def test_nthu_shards_of_real_clips_train_paper_model(tmp_path, test_data_directory, prepare, yunet):
    """Drowsy frames are tinted blue, so each stored crop shows which label its frame had."""
    from swin_flax import train

    rng, root = np.random.default_rng(0), tmp_path / "Training_Evaluation_Dataset"
    clips = [
        [frame.to_rgb() for frame in Video(path, max_side=320).read_frames() if frame.index < 62]
        for path in sorted(test_data_directory.glob("clips/*.avi"))
    ]
    recordings = [
        (f"Training Dataset/{s}/glasses", "yawning.avi", f"{s}_yawning") for s in ("001", "002", "005", "006")
    ]
    recordings += [(f"Evaluation Dataset/{s}", f"{s}_glasses_mix.mp4", f"{s}_glasses_mixing") for s in ("004", "022")]
    for index, (directory, video, labels) in enumerate(recordings):
        drowsy = rng.integers(0, 2, 62)
        tinted = [
            (frame * ((0.5, 0.5, 1) if blue else (1, 0.5, 0.5))).astype(np.uint8)
            for frame, blue in zip(clips[index % len(clips)], drowsy, strict=True)
        ]
        write_video(root / directory / video, tinted)
        write_file(root / directory / f"{labels}_drowsiness.txt", "".join(map(str, drowsy[:60])))
    table = write_file(tmp_path / "subjects.csv", "subject,gender\n1,M\n2,F\n5,M\n6,F\n4,M\n22,F\n")
    shards = prepare("nthu", root, "--subjects", table)

    records = read_all_records(shards)
    assert len(records) == 6 * 12
    for record in records:
        red, _, blue = decode_crop(record.crops["face"]).mean(axis=(0, 1))
        assert record.label == (blue > red)

    overrides = {"model.backbone": "swin_test", "model.pretrained": "false", "model.image_size": 16}
    overrides |= {"data.dir": shards.directory, "data.batch_size": 8, "train.epochs": 1, "train.report": "false"}
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    train.main(["--config", "swt_dd_3s", "--workdir", str(tmp_path / "run"), *flags])
    predicted = read_table(tmp_path / "run/eval/predictions.csv", ["label"]).columns
    assert list(
        zip(predicted["subject"], predicted["gender"], predicted["frame"], predicted["label"], strict=True)
    ) == [(record.subject, record.gender, str(record.frame), str(record.label)) for record in shards.records("test")]
    assert 0 <= json.loads((tmp_path / "run/eval/metrics.json").read_text())["accuracy"] <= 1
