import dataclasses
import json

import numpy as np
import pytest
from etils import epath
from scipy import special, stats
from sklearn import metrics as reference

from swin_flax import compare, evaluate
from swin_flax.core.errors import UserError
from swin_flax.evaluation import metrics
from swin_flax.evaluation.analysis import Provenance, evaluate_predictions
from swin_flax.evaluation.intervals import estimate_metrics
from swin_flax.evaluation.outputs import write_results
from swin_flax.evaluation.predictions import Column, Predictions, write_predictions

KSS = tuple(range(1, 10))


def sample_predictions(rng, subject_count=8, frames=40, noise=1.0, values=KSS, label_rng=None):
    """Subjects differ in their sleepiness, and in the model's bias on them."""
    label_rng, size = label_rng or rng, len(values)
    subjects = np.repeat(np.arange(subject_count), frames)
    levels = label_rng.normal(size / 2, size / 8, subject_count)[subjects] + label_rng.normal(
        0, size / 5, len(subjects)
    )
    labels = levels.clip(0, size - 1).astype(np.int64)
    estimates = labels + noise * (rng.normal(0, 0.6, subject_count)[subjects] + rng.normal(size=len(labels)))
    columns = {
        "subject": Column([f"s{index:05d}" for index in range(subject_count)], subjects),
        "gender": Column(["female", "male"], subjects % 2),
    }
    probabilities = special.softmax(-((np.arange(size) - estimates[:, None]) ** 2) / 2, axis=1)
    return Predictions(tuple(map(str, values)), labels, probabilities, columns, values)


def compute_reference_metrics(predictions):
    values = np.array(predictions.class_values)
    labels, predicted = values[predictions.labels], values[predictions.probabilities.argmax(axis=1)]
    every_level = np.arange(values[0], values[-1] + 1)  # scikit-learn weights by the position in `labels`.
    return {
        "mae": reference.mean_absolute_error(labels, predicted),
        "quadratic_kappa": reference.cohen_kappa_score(labels, predicted, labels=every_level, weights="quadratic"),
        "spearman": stats.spearmanr(labels, predicted).statistic,
    }


def write_scores(path, predictions, order=None, names=None):
    """Writes an external file, with class names as labels and the probability columns in `order`."""
    names, order = names or predictions.class_names, order or range(len(predictions.class_names))
    lines = ["subject,gender,label," + ",".join(f"probability_{names[index]}" for index in order)]
    for row, label in enumerate(predictions.labels):
        cells = [predictions.get_cell("subject", row), predictions.get_cell("gender", row), names[label]]
        lines.append(",".join([*cells, *map(str, predictions.probabilities[row, list(order)])]))
    path.write_text("\n".join(lines))
    return str(path)


@pytest.fixture
def run_evaluate(tmp_path):
    def run(path, *flags):
        evaluate.main(["--predictions", str(path), "--output", str(tmp_path / "out"), *flags])
        return json.loads((tmp_path / "out/metrics.json").read_text())

    return run


@pytest.mark.parametrize("values", [KSS, (0, 5, 10), (-2, 1, 3, 9), (3, 7)])
def test_ordinal_metrics_equal_references_overall_by_group_and_left_out(values):
    predictions = sample_predictions(np.random.default_rng(len(values)), 4, 60, values=values)
    subjects = predictions.columns["subject"].codes
    cases = [(predictions, metrics.compute_metrics(predictions))]
    for compute, select in (
        (metrics.compute_group_metrics, np.equal),
        (metrics.compute_leave_one_out_metrics, np.not_equal),
    ):
        by_subject = compute(predictions, subjects, 4)
        for subject in range(4):
            subset = predictions.select_rows(np.flatnonzero(select(subjects, subject)))
            cases.append((subset, {name: results[subject] for name, results in by_subject.items()}))
    for subset, actual in cases:
        for name, expected in compute_reference_metrics(subset).items():
            assert actual[name] == pytest.approx(expected, abs=1e-12), name


def test_ordinal_metrics_are_null_with_reason_for_constant_classes():
    constant = np.tile([0.1, 0.8, 0.1], (3, 1))
    varied, same = (
        estimate_metrics(Predictions(("1", "2", "3"), np.array(labels), constant, {}, (1, 2, 3))).estimates
        for labels in ([0, 1, 2], [1, 1, 1])
    )
    assert (varied["quadratic_kappa"].value, varied["spearman"].value) == (0, None)
    assert "predicted as one class" in varied["spearman"].reason
    assert (same["mae"].value, same["quadratic_kappa"].reason) == (0, "every example is 2")


@pytest.mark.parametrize(
    ("subject_count", "study_count"),
    [(10, 100), *(pytest.param(count, 1000, marks=pytest.mark.slow) for count in (4, 12, 40))],
)
def test_ordinal_intervals_cover_population_value(subject_count, study_count):
    rng = np.random.default_rng(0)
    expected = metrics.compute_metrics(sample_predictions(rng, 5000), include_areas=False)
    studies = [estimate_metrics(sample_predictions(rng, subject_count)).estimates for _ in range(study_count)]
    for name in metrics.ORDINAL_METRICS:
        low, high = np.array([study[name].interval for study in studies]).T
        coverage = np.mean((low <= expected[name]) & (expected[name] <= high))
        print(name, coverage, np.median(high - low))
        assert coverage >= 0.92
        assert subject_count < 10 or np.median(high - low) < 0.6


def test_evaluate_orders_columns_by_value_and_adds_binary_view(run_evaluate, tmp_path, capsys):
    predictions = sample_predictions(np.random.default_rng(0), values=tuple(range(1, 11)))
    path = write_scores(tmp_path / "a.csv", predictions, order=[0, 9, *range(1, 9)])  # Alphabetical: 1, 10, 2.
    actual = run_evaluate(path, "--positive-from", "7")
    for name, expected in compute_reference_metrics(predictions).items():
        assert actual[name] == pytest.approx(expected)
        assert actual["intervals"][name][0] < expected < actual["intervals"][name][1]
    targets, scores, binary = predictions.labels >= 6, predictions.probabilities[:, 6:].sum(axis=1), actual["binary"]
    assert binary["class_names"] == ["1 to 6", "7 to 10"]
    assert binary["f1"] == pytest.approx(reference.f1_score(targets, scores >= 0.5))
    assert binary["roc_auc"] == pytest.approx(reference.roc_auc_score(targets, scores))
    assert binary["fairness"]["eod"] is not None and "mae" in actual["groups"]["gender"]["male"]
    assert "Binary view: 7 to 10" in (tmp_path / "out/report.html").read_text()
    assert "Fairness by gender (positive: 7 to 10)" in capsys.readouterr().out
    assert "mae" not in run_evaluate(path) and not list((tmp_path / "out/tables").glob("binary_*"))


def test_evaluate_requires_order_of_named_classes(run_evaluate, tmp_path):
    predictions = sample_predictions(np.random.default_rng(0), values=(0, 1, 2))
    path = write_scores(tmp_path / "a.csv", predictions, order=[0, 2, 1], names=["alert", "low_vigilance", "drowsy"])
    for flags, message in [
        (["--ordinal"], "--classes"),
        (["--classes=alert,drowsy"], "must list each"),
        (["--classes=alert,low_vigilance,drowsy", "--positive-from=alert"], "above the lowest"),
        (["--classes=alert,low_vigilance,drowsy", "--positive-from=3"], "above the lowest"),
        (["--classes=alert,low_vigilance,drowsy", "--positive-from=tired"], "above the lowest"),
    ]:
        with pytest.raises(UserError, match=message):
            run_evaluate(path, *flags)
    actual = run_evaluate(path, "--classes=Awake, low_vigilance,drowsy", "--positive-from=drowsy")
    assert actual["mae"] == pytest.approx(compute_reference_metrics(predictions)["mae"])
    assert actual["binary"]["positive_class"] == "drowsy"


def test_reordering_evaluation_in_place_keeps_predictions_readable(run_evaluate, tmp_path):
    predictions = sample_predictions(np.random.default_rng(0), values=(1, 2, 10))
    alphabetical = dataclasses.replace(predictions, class_names=("1", "10", "2"), class_values=None)
    write_results(epath.Path(tmp_path / "out"), evaluate_predictions(alphabetical, Provenance(dataset="folder")), None)
    first, second = (run_evaluate(tmp_path / "out/predictions.csv", "--ordinal") for _ in range(2))
    assert first["class_names"] == ["1", "2", "10"] and first["confusion_matrix"] == second["confusion_matrix"]


def test_compare_decides_by_mae_for_ordinal_runs(tmp_path):
    runs = [
        sample_predictions(np.random.default_rng(seed), 12, noise=noise, label_rng=np.random.default_rng(9))
        for seed, noise in enumerate((2.0, 0.7))
    ]
    write_predictions(tmp_path / "noisy.csv", runs[0])
    paths = str(tmp_path / "noisy.csv"), write_scores(tmp_path / "precise.csv", runs[1], order=range(8, -1, -1))
    for (baseline, candidate), sign, verdict in ((paths, 1, "better"), (paths[::-1], -1, "worse")):
        compare.main(["--baseline", baseline, "--candidate", candidate, f"--output={tmp_path}", "--positive-from=7"])
        actual = json.loads((tmp_path / "comparison.json").read_text())
        assert (actual["verdict"], actual["verdict_metric"], actual["binary"]["verdict"]) == (verdict, "mae", verdict)
        before, after = map(compute_reference_metrics, runs)
        for name in metrics.ORDINAL_METRICS:
            assert actual["metrics"][name]["difference"] == pytest.approx(sign * (after[name] - before[name]))
        assert list(actual["mae_by_gender"]) == ["male", "female"]
