import dataclasses
import json

import fairlearn.metrics
import numpy as np
import pytest

from swin_flax import compare, evaluate
from swin_flax.core.errors import UserError
from swin_flax.evaluation.analysis import AnalysisOptions, Provenance, evaluate_predictions
from swin_flax.evaluation.fairness import compute_fairness
from swin_flax.evaluation.outputs import serialize_evaluation
from swin_flax.evaluation.predictions import Column, write_predictions


def add_column(predictions, name, cells):
    return dataclasses.replace(predictions, columns=predictions.columns | {name: Column.encode(cells)})


def evaluate_to_json(predictions, sensitive):
    return serialize_evaluation(evaluate_predictions(predictions, Provenance(), AnalysisOptions(sensitive)))


def compute_reference_gaps(predictions, groups):
    arguments = {"y_true": predictions.labels, "y_pred": predictions.predicted_labels, "sensitive_features": groups}
    return {
        "eod": fairlearn.metrics.equal_opportunity_difference(**arguments),
        "dpd": fairlearn.metrics.demographic_parity_difference(**arguments),
        "dir": fairlearn.metrics.demographic_parity_ratio(**arguments),
    }


@pytest.mark.parametrize("group_count", [2, 3, 7])
def test_fairness_of_any_attribute_equals_fairlearn(make_population, group_count):
    rng = np.random.default_rng(group_count)
    (predictions,) = make_population(separation=0.8).sample_runs(rng, 6, 6)
    names = [f"group{index}" for index in range(group_count)]
    cells = rng.choice([*names, "", "unknown", "N/A"], len(predictions))
    actual = evaluate_to_json(add_column(predictions, "age_group", cells.tolist()), "Age group")
    assert (actual["sensitive"], actual["sensitive_groups"]) == ("age_group", names)
    rows = np.flatnonzero(np.isin(cells, names))
    known = predictions.select_rows(rows)
    for name, expected in compute_reference_gaps(known, cells[rows]).items():
        low, high = actual["fairness"]["intervals"][name]
        assert actual["fairness"][name] == pytest.approx(expected, abs=1e-12) and 0 <= low <= expected <= high <= 1
    rates = {"tpr": fairlearn.metrics.true_positive_rate, "ppr": fairlearn.metrics.selection_rate}
    frame = fairlearn.metrics.MetricFrame(
        metrics=rates, y_true=known.labels, y_pred=known.predicted_labels, sensitive_features=cells[rows]
    )
    for rate in rates:
        assert [actual["fairness"][name][rate] for name in names] == pytest.approx(frame.by_group[rate].tolist())


@pytest.mark.parametrize("study_count", [20, pytest.param(500, marks=pytest.mark.slow)])
def test_gap_interval_allows_for_many_groups(make_population, study_count):
    """Six groups of four subjects. The groups are alike, or the last three are much harder."""
    rng, detections = np.random.default_rng(0), {}
    for penalty in (0.0, 2.0):
        population, lower_bounds = make_population(separation=2.0, std=0.25, female_penalty=penalty), []
        for _ in range(study_count):
            (study,) = population.sample_runs(rng, 12, 12)
            study.columns["site"] = Column(list("abcdef"), study.columns["subject"].codes // 4)
            lower_bounds.append(compute_fairness(study, "site").gaps["eod"].interval[0])
        detections[penalty] = np.mean(np.array(lower_bounds) > 0)
    print(detections)
    assert detections[0.0] <= 0.05 and detections[2.0] >= 0.7


def test_fairness_leaves_out_group_without_positives(make_binary_predictions):
    light = ["day", "day", "undefined", "undefined", "night"]
    actual = evaluate_to_json(make_binary_predictions([1, 1, 1, 1, 0], [0.9, 0.9, 0.9, 0.1, 0.1], light=light), "light")
    assert [actual["fairness"][name] for name in ("eod", "dpd", "dir")] == [0.5, 1, 0]
    notices = {notice["kind"]: notice["text"] for notice in actual["notices"]}
    assert "light = night:" in notices["groups_left_out"] and "'day'" in notices["small_groups"]
    assert actual["fairness"]["undefined"] == {} and actual["fairness"]["undefined_"]["tpr"] == 0.5


@pytest.mark.parametrize("cells", [["day", "day"], ["", ""]])
def test_fairness_is_null_with_reason_for_one_group(make_binary_predictions, cells):
    actual = evaluate_to_json(make_binary_predictions([0, 1], [0.2, 0.9], light=cells), "light")["fairness"]
    assert actual["dpd"] is None and "fewer than two" in actual["undefined"]["dpd"]


def test_sensitive_rejects_absent_and_continuous_columns(make_binary_predictions):
    predictions = make_binary_predictions([0, 1] * 20, [0.2, 0.9] * 20, age=map(str, range(40)))
    for column, message in (("glasses", "not a column of the data, which has age"), ("age", "more than 30 values")):
        with pytest.raises(UserError, match=message):
            evaluate_to_json(predictions, column)


@pytest.mark.parametrize(("times", "is_grouped"), [(["0", "0.5", "1e0", "n/a"], False), (["day", "night"] * 2, True)])
def test_time_column_is_grouped_only_as_attribute(make_binary_predictions, times, is_grouped):
    predictions = make_binary_predictions([0, 1] * 2, [0.2, 0.9] * 2, frame="0123", time=times)
    assert ("time" in evaluate_to_json(predictions, "gender")["groups"]) == is_grouped


def test_evaluate_and_compare_use_sensitive_column(make_population, tmp_path):
    rng, paths = np.random.default_rng(0), [str(tmp_path / "a.csv"), str(tmp_path / "b.csv")]
    runs = make_population(separation=0.8).sample_runs(rng, 4, 4, gains=(0.0, 0.5))
    cells = rng.choice(["Day", "day", "day.", "=dusk", "<b>night"], len(runs[0])).tolist()
    for path, run in zip(paths, runs, strict=True):
        write_predictions(path, add_column(run, "light", cells))
    expected = [compute_reference_gaps(run, [cell.lower().rstrip(".") for cell in cells]) for run in runs]
    evaluate.main(["--predictions", paths[0], "--sensitive=light", f"--output={tmp_path / 'a'}"])
    assert json.loads((tmp_path / "a/metrics.json").read_text())["fairness"]["eod"] == pytest.approx(expected[0]["eod"])
    page = (tmp_path / "a/report.html").read_text()
    assert "Fairness by light" in page and "<b>night" not in page
    assert "\n'=dusk," in (tmp_path / "a/tables/fairness.csv").read_text()
    compare.main(["--baseline", paths[0], "--candidate", paths[1], "--sensitive=light", f"--output={tmp_path}"])
    actual = json.loads((tmp_path / "comparison.json").read_text())
    assert len(actual["accuracy_by_light"]) == 3
    for name, change in actual["fairness"].items():
        assert [change["baseline"], change["candidate"]] == pytest.approx([gaps[name] for gaps in expected])
