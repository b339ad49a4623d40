import csv
import json
import shutil

import numpy as np
import pytest

from swin_flax import evaluate, predict
from swin_flax.core.errors import UserError
from swin_flax.evaluation import outputs
from swin_flax.evaluation.analysis import Notice, Provenance, evaluate_predictions
from swin_flax.evaluation.predictions import read_predictions
from swin_flax.events import command
from tests import annotation_files
from tests.media_files import write_file
from tests.planted_study import AWAKE_VIDEO, FRAME_RATE

# In frames. p02's second closure is not annotated, and its last annotation has open eyes. p03's closure is under 1 s.
ANNOTATED = {
    "p01/drive.avi": [(20, 40, "closure"), (70, 105, "closure")],
    "p02/drive.avi": [(10, 30, "closure"), (95, 115, "closure")],
    "p03/drive.avi": [(20, 27, "closure")],
    AWAKE_VIDEO: [],
}
FRAME_TIMES = np.arange(200) / FRAME_RATE


@pytest.fixture
def run_evaluate(tmp_path):
    """run_evaluate(events, annotations, *flags) returns metrics.json. `annotations` is a path, or a table's rows."""

    def run(events, annotations, *flags, report=False):
        if isinstance(annotations, str):
            annotations = write_file(tmp_path / "labels.csv", f"path,start,end,label\n{annotations}")
        with pytest.MonkeyPatch.context() as patch:
            if not report:  # Plotting takes most of the time.
                patch.setattr(command, "render_event_report", lambda *_: "")
            evaluate.main([f"--events={events}", f"--annotations={annotations}", f"--output={tmp_path}/out", *flags])
        return json.loads((tmp_path / "out/metrics.json").read_text())

    return run


def get_counts(metrics, label="closure"):
    return tuple(metrics["events"][label][name] for name in ("true_positives", "false_positives", "false_negatives"))


def read_rows(tmp_path, table):
    return list(csv.DictReader((tmp_path / f"out/tables/{table}.csv").read_text().splitlines()))


def write_events(directory, events, **summary):
    """An event is (type, start, end), or (type, start, None, raised_at, cause)."""
    fields = (dict(zip(("type", "start", "end", "raised_at", "cause"), event, strict=False)) for event in events)
    write_file(directory / "events.jsonl", "".join(json.dumps(x | {"format_version": 1}) + "\n" for x in fields))
    write_file(directory / "summary.json", json.dumps({"format_version": 1, "seconds": {"total": 1800}} | summary))


def write_predictions(path, probabilities, header="source,time,probability", suffix=""):
    rows = (f"a.mp4,{index / 10},{value}{suffix}\n" for index, value in enumerate(probabilities))
    return write_file(path, f"{header}\n{''.join(rows)}")


def test_evaluate_events_counts_planted_closures(planted_study, run_evaluate, tmp_path, capsys):
    labels = annotation_files.write_interval_table(tmp_path, ANNOTATED, FRAME_TIMES)
    subjects = write_file(tmp_path / "subjects.csv", "subject,gender,glasses\nP1,F,no\nP2,M,Yes\nP3,M,yes\n")
    metrics = run_evaluate(planted_study / "monitored", labels, f"--subjects={subjects}", report=True)
    closure = metrics["events"]["closure"]
    assert get_counts(metrics) == (3, 1, 2)
    assert (closure["recall"], closure["precision"], closure["f1"]) == pytest.approx((3 / 5, 3 / 4, 2 / 3))
    assert closure["false_alarms_per_hour"] == pytest.approx(3600 / 32.6)
    assert (closure["median_onset_error"], closure["median_alarm_delay"]) == pytest.approx((0, 1), abs=0.11)
    assert closure["intervals"]["recall"][0] < 3 / 5 < closure["intervals"]["recall"][1]
    assert (metrics["recordings"], metrics["subjects"], metrics["unannotated_recordings"]) == (4, 3, 1)
    assert {value: get_counts(group) for value, group in metrics["groups"]["gender"].items()} == {
        "female": (2, 0, 0),
        "male": (1, 1, 2),
    }
    assert len(metrics["groups"]["glasses"]) == 2
    recalls = {point["threshold"]: point["recall"] for point in metrics["thresholds"]["closure"]}
    assert [recalls[seconds] for seconds in (0.5, 1, 2.5, 6)] == pytest.approx([4 / 5, 3 / 5, 1 / 5, 0])
    misses, (false_alarm,) = read_rows(tmp_path, "misses"), read_rows(tmp_path, "false_alarms")
    assert [(row["Recording"], row["Time"]) for row in misses] == [
        ("p02/drive.avi", "0:00:09.5"),
        ("p03/drive.avi", "0:00:02.0"),
    ]
    assert "blink" in misses[1]["Overlaps"]
    assert (float(false_alarm["Start (s)"]), float(false_alarm["End (s)"])) == pytest.approx((6, 8), abs=0.11)
    report = (tmp_path / "out/report.html").read_text()
    assert [report.count(f'<path class="{name}"') for name in ("matched", "false-alarm", "missed")] == [6, 1, 2]
    assert "60.0%" in capsys.readouterr().out


def test_evaluate_events_converts_annotated_frames_to_times(planted_study, run_evaluate, tmp_path):
    results = [
        run_evaluate(planted_study / "monitored", write(tmp_path, ANNOTATED, FRAME_TIMES))["events"]["closure"]
        for write in (annotation_files.write_interval_table, annotation_files.write_label_studio_export)
    ]
    assert results[0] == results[1]


def test_evaluate_events_scores_output_of_predict(planted_study, run_evaluate, tmp_path, capsys):
    capsys.readouterr()
    predict.main([str(planted_study / "videos/p02"), "--every=2"])
    predictions = write_file(tmp_path / "frames.csv", capsys.readouterr().out)
    for labels in (
        annotation_files.write_label_studio_export(
            tmp_path, {"p02/drive.avi": ANNOTATED["p02/drive.avi"]}, FRAME_TIMES
        ),
        annotation_files.write_interval_table(tmp_path, ANNOTATED, FRAME_TIMES),
    ):
        metrics = run_evaluate(predictions, labels)
        assert (get_counts(metrics), metrics["label_types"]) == ((1, 1, 1), {"closure": ["closed"]})
        assert metrics["events"]["closure"]["median_onset_error"] == pytest.approx(0, abs=0.21)
    assert "3 annotated videos have no predictions" in str(metrics["notices"])


def test_evaluate_events_matches_labels_to_event_types(run_evaluate, tmp_path):
    events = [("alarm", 10.25, None, 11.25), ("sleep", 10.25, 14), ("blink", 20, 20.5), ("unresponsive", 50, 59)]
    events += [("warning", 30.5, None, 32, "yawn"), ("yawn", 30.5, 34), ("yawn", 90, 94)]
    write_events(tmp_path / "run/a.mp4", events)
    labels = "a.mp4,10,14,closure\na.mp4,20,21,closure\na.mp4,30,34,Yawning\na.mp4,49,60,tired\n"
    metrics = run_evaluate(tmp_path / "run", labels)
    assert [get_counts(metrics, label) for label in metrics["events"]] == [(1, 1, 1), (0, 0, 1), (1, 1, 0)]
    names = ("false_alarms_per_hour", "median_onset_error", "median_alarm_delay")
    assert [metrics["events"][label][name] for label in ("closure", "yawn") for name in names] == [
        2,
        0.25,
        1.25,
        2,
        0.5,
        2,
    ]
    assert metrics["notices"][0]["kind"] == "undetectable_labels"
    metrics = run_evaluate(tmp_path / "run", labels, "--match=tired=closure,yawn", "--min-iou=0.8")
    assert (get_counts(metrics, "tired"), metrics["events"]["tired"]["median_alarm_delay"]) == ((1, 3, 0), None)
    assert get_counts(run_evaluate(tmp_path / "run", labels, "--min-iou=0.95")) == (0, 2, 2)
    assert get_counts(run_evaluate(tmp_path / "run", "a.mp4,,,\n")) == (0, 2, 0)


def test_evaluate_events_warns_of_unmeasured_labels_and_mixed_settings(run_evaluate, tmp_path):
    for name, seconds in (("a.mp4", 1), ("b.mp4", 2)):
        write_events(tmp_path / "run" / name, [], input={"eyes_only": True}, settings={"microsleep_seconds": seconds})
    metrics = run_evaluate(tmp_path / "run", "a.mp4,1,4,yawn\nb.mp4,,,\n")
    assert [notice["kind"] for notice in metrics["notices"][:2]] == ["mixed_settings", "undetectable_labels"]


def test_evaluate_events_smooths_predictions(run_evaluate, tmp_path):
    probabilities = np.zeros(200, object)
    probabilities[20:40] = probabilities[60:66] = probabilities[100:140:3] = probabilities[150:180] = 1
    probabilities[28:30], probabilities[160:170] = 0, ""
    predictions = write_predictions(tmp_path / "p.csv", probabilities)
    metrics = run_evaluate(predictions, "a.mp4,2,4,drowsy\n")
    drowsy = metrics["events"]["drowsy"]
    assert [(row["Start (s)"], row["End (s)"]) for row in read_rows(tmp_path, "false_alarms")] == [
        ("15.0", "16.0"),
        ("17.0", "18.0"),
    ]
    assert (get_counts(metrics, "drowsy"), drowsy["median_onset_error"], drowsy["median_alarm_delay"]) == (
        (1, 2, 0),
        0,
        1.25,
    )
    assert drowsy["false_alarms_per_hour"] == pytest.approx(360)
    metrics = run_evaluate(predictions, "a.mp4,2,4,drowsy\n", "--smoothing-seconds=0", "--min-seconds=0")
    assert get_counts(metrics, "drowsy") == (1, 1 + 1 + 14 + 2, 0)


def test_evaluate_events_takes_classes_and_warnings_from_evaluation(run_evaluate, tmp_path):
    table = write_predictions(tmp_path / "p.csv", [0.9] * 20 + [0.1] * 20, "source,time,probability,label", ",drowsy")
    provenance = Provenance(dataset="study", notices=(Notice("leak", "warning", "Subjects leak", "Text."),))
    directory = outputs.epath.Path(tmp_path / "frames")
    outputs.write_results(directory, evaluate_predictions(read_predictions(table), provenance), None)
    metrics = run_evaluate(directory, "a.mp4,0,2,drowsy\na.mp4,2,30,alert\n")
    assert (get_counts(metrics, "drowsy"), get_counts(metrics, "alert")) == ((1, 0, 0), (0, 1, 1))
    assert [notice["kind"] for notice in metrics["notices"][:2]] == ["leak", "low_coverage"]
    with pytest.raises(UserError, match="frame-level"):
        run_evaluate(directory, "a.mp4,0,2,drowsy\n", f"--output={directory}")


def test_evaluate_events_escapes_names_and_removes_stale_tables(run_evaluate, tmp_path):
    name = "=<img src=x>.mp4"
    write_events(tmp_path / "run" / name, [("<b>", 1, 3), ("<b>", 8, 9), ("sleep", 1, 5), ("face_lost", 9, 20)])
    labels = f"{name},1,3,<b>\n{name},12,13,<b>\n{name},1,5,closure\n"
    run_evaluate(tmp_path / "run", labels, "--subject-pattern=<.*>", report=True)
    report = (tmp_path / "out/report.html").read_text()
    assert "<img src=x>" not in report
    assert report.count("&lt;b&gt;") > 3
    assert [row["Recording"] for row in read_rows(tmp_path, "misses")] == [f"'{name}"]
    assert (tmp_path / "out/tables/by_subject.csv").exists()
    run_evaluate(tmp_path / "run", labels)
    assert not (tmp_path / "out/tables/by_subject.csv").exists()


def test_evaluate_events_rejects_invalid_input(run_evaluate, tmp_path):
    root, valid = tmp_path / "run", "a.mp4,1,2,closure\n"
    write_events(root / "a.mp4", [])
    write_events(root / "reversed.mp4", [("blink", 1, 2), ("sleep", 5, 4)])
    write_file(root / "failed.mp4/error.txt", "It is cut short.")
    shutil.copytree(root / "a.mp4", root / "killed.mp4", ignore=shutil.ignore_patterns("summary.json"))
    table = write_predictions(tmp_path / "p.csv", [0.5, 0.5])
    for events, labels, flags, message in [
        (root, "b.mp4,1,2,closure\n", [], "line 2: there is no video b.mp4"),
        (root, "a.mp4,1,1900,closure\n", [], "line 2.*past the end"),
        (root, "failed.mp4,1,2,closure\n", [], "line 2.*cut short"),
        (root, "killed.mp4,1,2,closure\n", [], "has not finished"),
        (root, "reversed.mp4,1,2,closure\n", [], "events.jsonl, line 2"),
        (root, valid, ["--min-iou=20"], "--min-iou=20"),
        (root, valid, ["--match=closure=slep"], "'slep'"),
        (root, valid, ["--match=closur=sleep"], "'closur'"),
        (root, valid, ["--threshold=0.7"], "--replay"),
        (root / "a.mp4/events.jsonl", valid, [], "does not name its video"),
        (table, "b.mp4,1,2,closure\n", [], "there is no video b.mp4"),
        (table, f"{valid}a.mp4,3,4,yawn\n", [], "--positive CLASS"),
        (write_predictions(tmp_path / "logits.csv", [0.5, 3]), valid, [], "line 3.*between 0 and 1"),
        (write_file(tmp_path / "twice.csv", table.read_text() + "a.mp4,0.1,0\n"), valid, [], "line 4.*two rows"),
        (write_file(tmp_path / "image.csv", table.read_text() + "a.mp4,,0\n"), valid, [], "line 4.*time is empty"),
    ]:
        with pytest.raises(UserError, match=message):
            run_evaluate(events, labels, *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--events=run"], "needs --annotations"),
        (["--events=run", "--annotations=a", "--split=test"], "--split does not apply"),
        (["--predictions=p.csv", "--min-iou=0.5"], "--min-iou applies only"),
    ],
)
def test_evaluate_rejects_flags_of_another_input(flags, message, capsys):
    with pytest.raises(SystemExit):
        evaluate.main([*flags, "--output=out"])
    assert message in capsys.readouterr().err
