"""Each format, tiers, and the errors that name a file and a row."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from input_pipeline.annotations.matching import match_recordings
from input_pipeline.annotations.reader import read_annotations
from swin_flax.core.errors import UserError
from tests.annotation_files import (
    BORIS_HEADER,
    WRITERS,
    create_elan_document,
    create_label_studio_task,
    create_openlabel_document,
    format_boris_row,
)
from tests.media_files import write_file

HEADER = "path,start,end,label\n"
QUICK = settings(
    derandomize=True, max_examples=100, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def read_intervals(location, tiers=()):
    return {
        recording.path: [(interval.start, interval.end, interval.label) for interval in recording.intervals]
        for recording in read_annotations(location, tiers)
    }


def write_json(tmp_path, document):
    return write_file(tmp_path / "a.json", json.dumps(document))


@pytest.mark.parametrize("write", WRITERS)
def test_formats_give_same_seconds_at_variable_frame_rate(tmp_path, write):
    times = np.cumsum([0, *[0.04] * 10, *[0.1] * 10])
    videos = {"p1/drive.mp4": [(0, 4, "open"), (4, 20, "closed")], "p2/drive.mp4": []}
    recordings = match_recordings(read_annotations(write(tmp_path, videos, times + 1e-9)), [*videos, "other.mp4"], "")
    assert recordings.keys() == videos.keys()
    for path, expected in videos.items():
        intervals = recordings[path].to_seconds(range(20), times[:20])
        assert [x.label for x in intervals] == [label for _, _, label in expected]
        np.testing.assert_allclose([(x.start, x.end) for x in intervals], [times[[a, b]] for a, b, _ in expected])


@pytest.mark.parametrize(
    "content",
    [
        "Study 1\n\nFile;Start (s);Stop (s);Behavior\na.mp4;5,8;69,4;Closed\n",
        "video,onset,duration,event\na.mp4,5.8,63.6,closed\n",
        "path\tstart_ms\tend_ms\tlabel\n.\\a.mp4\t5800\t69400\teyes closed\n",
        "path,start_frame,start_time,end_time,label\na.mp4,174,0:05.8,1:09.4,closed\n",
        f"{HEADER}a.mp4,5.8,40,closed\na.mp4,30,69.4,closed\na.mp4,5.8,40,closed\n",
    ],
)
def test_interval_table_reads_other_spellings(tmp_path, content):
    assert read_intervals(write_file(tmp_path / "a.csv", content)) == {"a.mp4": [(5.8, 69.4, "closed")]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{HEADER}a.mp4,1,2,open\n\na.mp4,9,6,closed", "line 4: .* from 9 to 6 s ends before it starts"),
        (f"{HEADER}a.mp4,2,2,open", "line 2: .* is empty"),
        (f"{HEADER}a.mp4,6.9E-05,0.000104,open", "line 2: .* fractions of a day"),
        (f"{HEADER}a.mp4,-1,2,open", "line 2: .* before the video"),
        (f"{HEADER}a.mp4,1,,open", "line 2: .* needs both a start and an end"),
        (f"{HEADER}a.mp4,,,open", "line 2: .* needs both a start and an end"),
        (f"{HEADER}a.mp4,1,2,", "line 2: .* has no label"),
        (f"{HEADER}a.mp4,1,5,open\na.mp4,4,6,closed", "line 3: .* contradicts 'open' .*line 2"),
        (f"{HEADER}a.mp4,,,\na.mp4,4,6,closed", "line 3: this row contradicts .*line 2"),
        (f'{HEADER}a.mp4,1.5,"1,200",open', "line 2: in column end, '1,200' is ambiguous"),
        (f"{HEADER},1,2,open", "line 2: in column path"),
        ("path,start,end,label,subject\na.mp4,1,2,open,p1\na.mp4,3,4,open,p2", "line 3: the subject of a.mp4"),
        ("path,start_frame,end_frame,label\na.mp4,1,2,open", "start_frame is ambiguous"),
        ("path,start,label\na.mp4,1,open", "needs the column end"),
        ("path,label\na.mp4,open", "needs a header row with the columns path, start, end"),
        (f"{BORIS_HEADER}\n{format_boris_row('a.mp4;b.mp4', 'open', 1, 2)}", "line 2: .* 2 files in a row"),
        (
            "\n".join(
                [BORIS_HEADER, *(format_boris_row("a.mp4", "yawn", 1, 2, subject=x) for x in ("driver", "guest"))]
            ),
            "line 3: the subject of a.mp4 is guest",
        ),
        ("Observation id,Media file,Behavior,Start (s),Stop (s)\no,a.mp4,x,1,2\no,b.mp4,x,91,92", "line 3: .* spans"),
        (f"{BORIS_HEADER}\n{format_boris_row('NA', 'open', 1, 2)}", "line 2: .* no media file"),
        (f"{BORIS_HEADER}\n{format_boris_row('a.mp4', 'open', 3, 2)}", "line 2: .* ends before it starts"),
    ],
)
def test_table_errors_name_file_and_line(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"a\.csv.*{message}"):
        read_annotations(write_file(tmp_path / "a.csv", content))


def test_interval_table_allows_overlap_of_unrelated_labels(tmp_path):
    table = write_file(tmp_path / "a.csv", f"{HEADER}a.mp4,1,5,closure\na.mp4,2,3,yawn\na.mp4,5,6,closure")
    assert read_intervals(table) == {"a.mp4": [(1, 5, "closure"), (2, 3, "yawn"), (5, 6, "closure")]}


def test_interval_table_reads_missing_values_of_r_as_no_event(tmp_path):
    assert read_intervals(write_file(tmp_path / "a.csv", f'{HEADER}"a.mp4",NA,NA,NA')) == {"a.mp4": []}


def test_tier_keeps_table_beside_other_formats(tmp_path):
    create_elan_document("a.mp4", {"eyes": [(0, 500, "open")], "mouth": [(0, 900, "yawn")]}).to_file(tmp_path / "a.eaf")
    write_file(tmp_path / "b.csv", f"{HEADER}b.mp4,1,2,closed")
    assert read_intervals(tmp_path, ["eyes"]) == {"../a.mp4": [(0, 0.5, "open")], "b.mp4": [(1, 2, "closed")]}


def test_boris_splits_playlist_and_skips_point_events(tmp_path):
    source, options = "a;1.mp4;b.mp4;c.mp4|player #2:road.mp4", {"durations": "10.000;20.000;5.000|35.000"}
    rows = [format_boris_row(source, *event, **options) for event in [("Closed", 8, 12), ("x", 3, 3), ("Yawn", 13, 14)]]
    assert read_intervals(write_file(tmp_path / "a.csv", "\n".join([BORIS_HEADER, *rows]))) == {
        "a;1.mp4": [(8, 10, "closed")],
        "b.mp4": [(0, 2, "closed"), (3, 4, "yawn")],
        "c.mp4": [],
    }


def test_boris_reads_columns_of_version_7(tmp_path):
    header = "Observation id,Media file,Total length,FPS,Subject,Behavior,Behavior type,Start (s),Stop (s)"
    table = write_file(tmp_path / "a.tsv", f"{header}\nobs,T:\\a.mp4,60,25,p07,closed,STATE,1.5,2.5".replace(",", "\t"))
    assert read_intervals(table) == {"T:/a.mp4": [(1.5, 2.5, "closed")]}
    assert read_annotations(table)[0].subject == "p07"


def test_elan_applies_time_origin_and_resolves_tiers(tmp_path):
    document = create_elan_document("a.mp4", {"Eyes": [(1000, 2000, "closed")], "Yawning": [(0, 500, "")]}, 250)
    document.add_linguistic_type("association", "Symbolic_Association", False)
    document.add_tier("kss", "association", "Eyes")
    document.add_ref_annotation("kss", "Eyes", 1500, "8")
    document.to_file(tmp_path / "a.eaf")
    expected = {"eyes": (1.25, 2.25, "closed"), "yawning": (0.25, 0.75, "yawn"), "kss": (1.25, 2.25, "8")}
    for tier, interval in expected.items():
        assert read_intervals(tmp_path, [tier]) == {"../a.mp4": [interval]}
    assert read_intervals(tmp_path, ["default"]) == {"../a.mp4": []}
    with pytest.raises(UserError, match=r"a\.eaf has no tier 'head'\. Its tiers are Eyes, Yawning"):
        read_annotations(tmp_path, ["head"])


def test_elan_rejects_unaligned_annotation_of_selected_tier_only(tmp_path):
    document = create_elan_document("a.mp4", {"eyes": [(0, 500, "open")], "notes": [(600, 700, "glare")]})
    document.timeslots[max(document.timeslots)] = None
    document.to_file(tmp_path / "a.eaf")
    assert read_intervals(tmp_path, ["eyes"]) == {"../a.mp4": [(0, 0.5, "open")]}
    with pytest.raises(UserError, match=r"a\.eaf, tier notes, annotation a\d: 'glare' needs both"):
        read_annotations(tmp_path)


def test_label_studio_reads_only_submitted_annotations(tmp_path):
    tasks = [create_label_studio_task(f"/data/upload/1/0a1b2c3d-{n}.mp4", [(2, 5, "Closed")], n) for n in range(3)]
    tasks[1]["annotations"][0]["was_cancelled"] = True
    tasks[2]["annotations"] = []
    assert read_intervals(write_json(tmp_path, tasks)) == {"0.mp4": [(2, 5, "closed")]}


def test_label_studio_converts_frames_at_rate_of_task(tmp_path):
    task = create_label_studio_task("https://example.org/a.mp4?token=1", [(25, 50, "closed")], fps=25)
    (recording,) = read_annotations(write_json(tmp_path, task))
    assert [(x.start, x.end) for x in recording.to_seconds(range(90), np.arange(90) / 30)] == [(1, 2)]


def test_label_studio_needs_ground_truth_among_different_annotations(tmp_path):
    task, other = (create_label_studio_task("a.mp4", [(0, end, "closed")], 7) for end in (5, 6))
    task["annotations"] += other["annotations"]
    with pytest.raises(UserError, match=r"a\.json, task 7: its 2 annotations differ"):
        read_annotations(write_json(tmp_path, [task]))
    task["annotations"][1]["ground_truth"] = True
    assert read_intervals(write_json(tmp_path, [task])) == {"a.mp4": [(0, 6, "closed")]}


def test_label_studio_reads_minimal_export(tmp_path):
    regions = [{"ranges": [{"start": 3, "end": 3}], "timelinelabels": ["yawn"]}]
    rows = [{"id": 1, "video": "a.mp4", "annotation_id": 4, "mouth": regions}]
    assert read_intervals(write_json(tmp_path, rows), ["mouth"]) == {"a.mp4": [(2, 3, "yawn")]}


def test_openlabel_clips_mosaic_to_face_camera_and_reads_driver(tmp_path):
    intervals = [(-3, -1, "open"), (-1, 4, "close"), (4, 9, "Yawning with hand")]
    document = create_openlabel_document("a.mp4", intervals, frame_count=20)
    root = document["openlabel"]
    root["streams"]["face_camera"]["stream_properties"]["total_frames"] = 7
    root["objects"] = {"0": {"name": "12", "type": "driver", "object_data": {"text": [{"name": "gender", "val": "F"}]}}}
    assert read_intervals(write_json(tmp_path, document)) == {"gA/a.mp4": [(0, 4, "closed"), (4, 7, "yawn")]}
    (recording,) = read_annotations(tmp_path)
    assert (recording.subject, recording.gender) == ("12", "female")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (create_openlabel_document("a.mp4", [(5, 3, "open")]), r", action 0 \(eyes/open\), interval 1: .* before"),
        ([create_label_studio_task("a.mp4", [(5, 3, "open")])], ", task 1, region r0: .* before"),
        ([create_label_studio_task("a.txt", [])], ", task 1: .* no address of a video"),
        ([{"data": {"video": "a.mp4"}, "annotations": [{"result": [{"type": "choices"}]}]}], " has no TimelineLabels"),
        ({"openlabel": {"actions": {"0": {}}}}, " has a missing or malformed field"),
        ({"images": []}, " is neither"),
    ],
)
def test_json_errors_name_file_and_element(tmp_path, document, message):
    with pytest.raises(UserError, match=rf"a\.json{message}"):
        read_annotations(write_json(tmp_path, document))


def test_read_annotations_lists_other_files_and_rejects_damaged_ones(tmp_path, caplog):
    write_file(tmp_path / "p1/labels.csv", f"{HEADER}a.mp4,1,2,open")
    write_file(tmp_path / "p1/._labels.csv", b"\xff")
    write_file(tmp_path / "subjects.csv", "subject,gender\np1,F")
    assert list(read_intervals(tmp_path)) == ["a.mp4"]
    assert "hold no interval annotations: subjects.csv." in caplog.text
    for name in ("b.json", "a.eaf"):
        write_file(tmp_path / name, "<")
        with pytest.raises(UserError, match=rf"{name} is not (a )?valid"):
            read_annotations(tmp_path)


CELLS = ["a.mp4", "a.mp4;b.mp4", "", "1", "2.5", "0:03", "-1", "1e99", "nan", "open", "closed", "POINT", "1;1", "\0"]


@QUICK
@given(
    st.sampled_from([HEADER, "observation_id,source,start_(s),stop_(s),behavior,behavior_type,media_duration_(s)\n"]),
    st.lists(st.lists(st.sampled_from(CELLS), min_size=3, max_size=7).map(",".join), max_size=3),
)
def test_read_annotations_raises_only_user_errors(tmp_path, header, rows):
    prefix = "a.mp4," if header == HEADER else "obs,a.mp4;b.mp4,"
    with contextlib.suppress(UserError):
        for intervals in read_intervals(write_file(tmp_path / "a.csv", header + prefix + "\n".join(rows))).values():
            assert all(0 <= start < end and label for start, end, label in intervals)
