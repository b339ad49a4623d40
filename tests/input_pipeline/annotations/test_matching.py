import json

import pytest

from input_pipeline.annotations.matching import match_recordings
from input_pipeline.annotations.reader import read_annotations
from swin_flax.core.errors import UserError
from tests.annotation_files import create_label_studio_task
from tests.media_files import write_file


def match_tables(tmp_path, tables, videos):
    """`tables` maps a file name to the paths that it annotates. Returns each video's interval starts."""
    for start, (name, paths) in enumerate(tables.items()):
        rows = [f"{path},{start},{start + 1},yawn" for path in paths]
        write_file(tmp_path / name, "\n".join(["path,start,end,label", *rows]))
    recordings = match_recordings(read_annotations(tmp_path), videos, "study")
    return {path: [interval.start for interval in recording.intervals] for path, recording in recordings.items()}


@pytest.mark.parametrize(
    ("tables", "videos", "expected"),
    [
        ({"a.csv": ["C:\\old\\Drive.MP4"]}, ["new/drive.mp4"], {"new/drive.mp4": [0]}),
        ({"a.csv": ["a.mp4"]}, ["a.mp4", "p1/a.mp4"], {"a.mp4": [0]}),
        ({"a.csv": ["../videos/p1/a.mp4"]}, ["p1/a.mp4", "p2/a.mp4"], {"p1/a.mp4": [0]}),
        ({"p1/a.csv": ["a.mp4"], "p2/a.csv": ["a.mp4"]}, ["p2/a.mp4", "p1/a.mp4"], {"p1/a.mp4": [0], "p2/a.mp4": [1]}),
        ({"a.csv": ["a.mp4"], "b.csv": ["./a.mp4"]}, ["a.mp4"], {"a.mp4": [0, 1]}),
        ({"a.csv": ["a b.mp4"]}, ["a_b.mp4", "a b.mp4"], {"a b.mp4": [0]}),
    ],
)
def test_match_recordings_finds_video(tmp_path, tables, videos, expected):
    assert match_tables(tmp_path, tables, videos) == expected


@pytest.mark.parametrize(
    ("tables", "videos", "message"),
    [
        ({"a.csv": ["a.mp4", "b.mp4"]}, ["a.mp4"], "line 3: there is no video b.mp4 in study"),
        ({"a.csv": ["p3/a.mp4"]}, ["p1/a.mp4"], "line 2: there is no video p3/a.mp4"),
        ({"a.csv": ["a.mp4"]}, ["p1/a.mp4", "p2/a.mp4"], "line 2: a.mp4 fits p1/a.mp4, p2/a.mp4"),
        ({"a.csv": ["p1/a.mp4", "p2/a.mp4"]}, ["a.mp4"], "line 3 names p2/a.mp4.* one video is missing"),
        ({"p1/a.csv": ["a.mp4"], "p2/a.csv": ["a.mp4"]}, ["p1/a.mp4"], "one video is missing"),
    ],
)
def test_match_recordings_rejects_missing_and_ambiguous_videos(tmp_path, tables, videos, message):
    with pytest.raises(UserError, match=message):
        match_tables(tmp_path, tables, videos)


@pytest.mark.parametrize("video", ["p1/night drive (2).mp4", "0a1b2c3d-night_drive_2.mp4"])
def test_match_recordings_finds_label_studio_upload(tmp_path, video):
    task = create_label_studio_task("/data/upload/3/0a1b2c3d-night_drive_2.mp4", [])
    recordings = read_annotations(write_file(tmp_path / "a.json", json.dumps([task])))
    assert list(match_recordings(recordings, [video, "other.mp4"], "study")) == [video]


def test_match_recordings_skips_videos_outside_subset(tmp_path):
    for start, subject in enumerate(("p1", "p2")):
        write_file(tmp_path / subject / "a.csv", f"path,start,end,label\na.mp4,{start},9,yawn")
    write_file(tmp_path / "b.csv", "path,start,end,label\nC:/study/p1/b.mp4,0,1,yawn\nc.mp4,0,1,yawn")
    recordings = match_recordings(read_annotations(tmp_path), ["p2/a.mp4", "p2/b.mp4"], "test", allow_missing=True)
    assert {path: [x.start for x in recordings[path].intervals] for path in recordings} == {"p2/a.mp4": [1]}
