"""Frames labelled by interval, through the prepare command."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from input_pipeline.annotations.labeling import IntervalLabels
from input_pipeline.annotations.model import Interval, Recording, normalize_recording
from input_pipeline.preparation import extraction, shard_writer
from swin_flax.core.errors import UserError
from tests.annotation_files import WRITERS, create_elan_document, write_boris_export, write_openlabel_files
from tests.media_files import (
    decode_frame_index,
    make_indexed_frames,
    read_all_records,
    write_file,
    write_images,
    write_video,
    zip_directory,
)

FLAGS = ("--cropped", "eye", "--every", "1", "--test-share", "1")
TICKS = [*range(10), *range(12, 42, 3)]  # 30 frames per second, and then 10.
TIMES = np.array([*TICKS, 42]) / 30
VIDEOS = {"p1/drive.mp4": [(2, 5, "open"), (5, 14, "closed")], "p2/drive.mp4": [(13, 20, "open")], "p3/drive.mp4": []}


@pytest.fixture
def source(tmp_path):
    for path in VIDEOS:
        write_video(tmp_path / "in" / path, make_indexed_frames(20), timestamps=TICKS)
    return tmp_path / "in"


def read_labels(shards):
    return [(x.source, decode_frame_index(x), shards.class_names[x.label]) for x in read_all_records(shards)]


def test_prepare_writes_identical_shards_for_every_format(tmp_path, source, prepare):
    write_file(source / "manifest.csv", "path,subject\n" + "\n".join(f"{path},{path[:2]}" for path in VIDEOS))
    contents = set()
    for write in WRITERS:
        annotations = write(tmp_path / write.__name__, VIDEOS, TIMES)
        shards = prepare("manifest", source, *FLAGS, "--annotations", annotations, "--overwrite")
        contents.add(b"".join(map(shards.records("test").read_serialized, range(19))))
        assert shards.summary["unlabeled_frames"] == 12 + 9
    assert len(contents) == 1
    assert read_labels(shards) == [
        (path, frame, label) for path in VIDEOS for start, end, label in VIDEOS[path] for frame in range(start, end)
    ]
    records = read_all_records(shards)
    assert [record.time for record in records] == pytest.approx([TIMES[record.frame] for record in records], abs=1e-6)
    assert {record.subject for record in records} == {"p1", "p2"}


def test_prepare_reads_annotations_without_manifest(tmp_path, source, prepare):
    write_video(source / "unreviewed.mp4", make_indexed_frames(2))
    flags = (*FLAGS, "--default-label", "Open", "--annotations", write_openlabel_files(source, VIDEOS, TIMES))
    shards = prepare("manifest", source, *flags)
    assert shards.summary["splits"]["test"]["labels"] == {"open": 51, "closed": 9}
    assert shards.summary["ignored"] == [{"path": "unreviewed.mp4", "reason": "the annotations do not mention it"}]
    archive = zip_directory(source, tmp_path / "in.zip")
    assert prepare("manifest", archive, *flags, output="zip").fingerprint == shards.fingerprint
    export = write_boris_export(source, VIDEOS, TIMES)
    assert prepare("manifest", export, *flags[:-2], output="boris").fingerprint == shards.fingerprint


def test_manifest_mixes_intervals_with_whole_files(source, prepare):
    import tensorflow_datasets as tfds

    rows = [
        "a.png,,,closed,dark",
        "p1/drive.mp4,0,0.1,closed,dark",
        "p1/drive.mp4,1,1.1,closed,",
        "p2/drive.mp4,,,,day",
    ]
    write_file(write_images(source, ["a.png"]) / "manifest.csv", "\n".join(["path,start,end,label,light", *rows]))
    shards = prepare("manifest", source, *FLAGS, "--every", "8", "--default-label", "open")
    records = read_all_records(shards)
    assert [(record.time, record.label, record.attributes["light"]) for record in records] == [
        *[(None, 1, "dark"), (0, 1, "dark"), (0.266667, 0, ""), (1, 1, "")],
        *[(0, 0, "day"), (0.266667, 0, "day"), (1, 0, "day")],
    ]
    examples = tfds.builder_from_directory(shards.directory).as_data_source(split="test")
    np.testing.assert_equal([example["time"] for example in examples], [math.nan, *(x.time for x in records[1:])])
    shards.validate_checksums()


def test_fingerprint_omits_times(source, prepare, monkeypatch):
    """A run that started on shards without times must continue on the same data prepared again."""
    manifest = write_file(source / "manifest.csv", "path,label\np1/drive.mp4,open")
    timed = prepare("manifest", manifest, *FLAGS)
    monkeypatch.setattr(
        "input_pipeline.preparation.pipeline.write_shards", lambda *args: shard_writer.write_shards(*args[:-1], False)
    )
    untimed = prepare("manifest", manifest, *FLAGS, output="untimed")
    assert (timed.records("test")[3].time, untimed.records("test")[3].time) == (0.1, None)
    assert timed.fingerprint == untimed.fingerprint


def test_prepare_selects_tier_and_classes(tmp_path, source, prepare):
    tiers = {"eyes": [(0, 100, "closed"), (100, 200, "opening")], "mouth": [(0, 300, "yawn")]}
    create_elan_document("p1/drive.mp4", tiers).to_file(tmp_path / "a.eaf")
    arguments = ("manifest", source, *FLAGS, "--annotations", tmp_path / "a.eaf", "--default-label", "open")
    with pytest.raises(UserError, match=r"has the tiers eyes, mouth.*--tier"):
        prepare(*arguments)
    with pytest.raises(UserError, match=r"tier mouth, annotation a\d: .* contradicts 'closed'"):
        prepare(*arguments, "--tier", "eyes", "--tier", "mouth")
    shards = prepare(*arguments, "--tier", "Eyes", "--classes", "open,closed")
    assert [(frame, label) for _, frame, label in read_labels(shards)[2:4]] == [(2, "closed"), (6, "open")]


def test_prepare_keeps_crops_after_interval_past_end(source, prepare, monkeypatch):
    manifest = write_file(
        source / "manifest.csv", "path,start,end,label\np1/drive.mp4,0,1,open\np1/drive.mp4,1,9,closed"
    )
    with pytest.raises(
        UserError, match=r"manifest\.csv, line 3: .* past the end of p1/drive\.mp4, which has 1\.3\d+ s"
    ):
        prepare("manifest", source, *FLAGS)
    write_file(manifest, manifest.read_text().replace(",9,", ",1.5,"))
    monkeypatch.delattr(extraction.Extractor, "_extract_video")
    assert prepare("manifest", source, *FLAGS).summary["splits"]["test"]["labels"] == {"open": 16, "closed": 4}
    write_file(manifest, manifest.read_text().replace(",1.5,", ",1.2,"))
    with pytest.raises(UserError, match="--overwrite"):
        prepare("manifest", source, *FLAGS)


@pytest.mark.parametrize(
    ("manifest", "flags", "message"),
    [
        ("path,start,end,label\np9.mp4,0,1,open", (), r"manifest\.csv, line 2: there is no video p9\.mp4"),
        (
            "path,start,end,label\np1/drive.mp4,,,open\np1/drive.mp4,0,1,closed",
            (),
            "line 3 annotates .* all of it open",
        ),
        ("path,start,end,label\np1/drive.mp4,,,", (), "have no interval"),
        ("path,start,end,label\np1/drive.mp4,0.1,0.2,open", ("--every", "9"), "No kept frame"),
        ("path,start,end,label\np1/drive.mp4,0,1,open", ("--tier", "eyes"), "has no tier 'eyes'"),
        ("path,start,end,label,split\np1/drive.mp4,0,1,open,test\np2/drive.mp4,0,1,open,", (), "line 3: .* no split"),
        ("path,label\np1/drive.mp4,open", ("--default-label", "open"), "need --annotations"),
        ("path,label\np1/drive.mp4,open", ("--annotations", "nowhere"), "nothing at nowhere"),
    ],
)
def test_prepare_rejects_inconsistent_manifest(source, prepare, manifest, flags, message):
    write_file(source / "manifest.csv", manifest)
    with pytest.raises(UserError, match=message):
        prepare("manifest", source, *FLAGS, *flags)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.tuples(st.floats(0.004, 0.2), st.sampled_from([None, "open", "closed"])), min_size=1, max_size=12),
    st.sampled_from([math.floor, round]),
)
def test_interval_labels_recover_frames_from_rounded_times(frames, round_milliseconds):
    times = np.cumsum([0, *(period for period, _ in frames)]).tolist()
    bounds = [round_milliseconds(1000 * time) / 1000 for time in times]
    intervals = [Interval(*bounds[index : index + 2], label) for index, (_, label) in enumerate(frames) if label]
    labels = IntervalLabels(normalize_recording(Recording("a.mp4", "", tuple(reversed(intervals)))))
    assert [labels.find_label(*frame)[0] for frame in enumerate(times[:-1])] == [label for _, label in frames]
