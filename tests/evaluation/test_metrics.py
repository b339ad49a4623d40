import json

import fairlearn.metrics as fair
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import calibration
from sklearn import metrics as sk

from swin_flax.evaluation import metrics
from swin_flax.evaluation.analysis import MAX_GROUPS, Provenance, evaluate_predictions
from swin_flax.evaluation.outputs import serialize_evaluation
from swin_flax.evaluation.predictions import Column, Predictions


def evaluate_to_json(predictions):
    return json.loads(
        json.dumps(serialize_evaluation(evaluate_predictions(predictions, Provenance())), allow_nan=False)
    )


def sample_binary_predictions(make_binary_predictions, seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(60, 400))
    labels = (rng.random(rows) < rng.uniform(0.25, 0.75)).astype(int)
    # Rounding makes ties, and probabilities of exactly 0, 0.5 and 1.
    positive = (rng.normal(0.4, 0.3, rows) + 0.2 * labels).clip(0, 1).round(rng.choice([1, 2, 9]))
    subjects = rng.integers(0, 6, rows)
    genders = np.where(subjects % 2, "male", "female")
    return (
        make_binary_predictions(labels, positive, subject=map(str, subjects), gender=genders.tolist()),
        labels,
        positive,
        genders,
    )


@pytest.mark.parametrize("seed", range(12))
def test_binary_metrics_equal_scikit_learn(make_binary_predictions, seed):
    predictions, labels, positive, _ = sample_binary_predictions(make_binary_predictions, seed)
    predicted, actual = positive >= 0.5, evaluate_to_json(predictions)
    observed, confidence = calibration.calibration_curve(labels, positive, n_bins=10)
    counts = np.array([item["examples"] for item in actual["calibration"]])
    expected = {
        "accuracy": sk.accuracy_score(labels, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted),
        "precision": sk.precision_score(labels, predicted),
        "recall": sk.recall_score(labels, predicted),
        "f1": sk.f1_score(labels, predicted),
        "roc_auc": sk.roc_auc_score(labels, positive),
        "average_precision": sk.average_precision_score(labels, positive),
        "brier": sk.brier_score_loss(labels, positive),
        "log_loss": sk.log_loss(labels, positive),
        "ece": np.average(np.abs(observed - confidence), weights=counts),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-12)
    assert actual["confusion_matrix"] == sk.confusion_matrix(labels, predicted).tolist()
    assert [item["observed"] for item in actual["calibration"]] == pytest.approx(observed)
    np.testing.assert_allclose(
        metrics.compute_roc_curve(labels == 1, positive), sk.roc_curve(labels, positive, drop_intermediate=False)[:2]
    )


@pytest.mark.parametrize("seed", range(6))
def test_fairness_equals_fairlearn(make_binary_predictions, seed):
    predictions, labels, positive, genders = sample_binary_predictions(make_binary_predictions, seed)
    predicted, actual = (positive >= 0.5).astype(int), evaluate_to_json(predictions)["fairness"]
    arguments = {"y_true": labels, "y_pred": predicted, "sensitive_features": genders}
    rates = fair.MetricFrame(metrics={"tpr": fair.true_positive_rate, "ppr": fair.selection_rate}, **arguments).by_group
    for gender in ("male", "female"):
        brier = sk.brier_score_loss(labels[genders == gender], positive[genders == gender])
        assert [actual[gender][name] for name in ("tpr", "ppr", "brier")] == pytest.approx([*rates.loc[gender], brier])
    assert actual["eod"] == pytest.approx(fair.equal_opportunity_difference(**arguments))
    assert actual["dpd"] == pytest.approx(fair.demographic_parity_difference(**arguments))
    assert actual["dir"] == pytest.approx(rates.ppr["female"] / rates.ppr["male"])
    assert min(actual["dir"], 1 / actual["dir"]) == pytest.approx(fair.demographic_parity_ratio(**arguments))


@pytest.mark.parametrize("classes", [3, 4, 7])
def test_multiclass_metrics_equal_scikit_learn(classes):
    rng = np.random.default_rng(classes)
    labels = rng.integers(0, classes, 500)
    probabilities = 0.8 * rng.dirichlet(np.ones(classes), 500) + 0.2 * np.eye(classes)[labels]
    columns = {"subject": Column.encode(map(str, rng.integers(0, 8, 500))), "gender": Column.encode(["male"] * 500)}
    actual = evaluate_to_json(Predictions(tuple("abcdefg"[:classes]), labels, probabilities, columns))
    predicted = probabilities.argmax(axis=1)
    precision, recall, f1, _ = sk.precision_recall_fscore_support(labels, predicted, average="macro")
    expected = {
        "accuracy": sk.accuracy_score(labels, predicted),
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "roc_auc": sk.roc_auc_score(labels, probabilities, multi_class="ovr"),
        "average_precision": sk.average_precision_score(labels, probabilities),
        "brier": sk.brier_score_loss(labels, probabilities),
        "log_loss": sk.log_loss(labels, probabilities),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)
    assert [item["f1"] for item in actual["classes"].values()] == pytest.approx(
        sk.f1_score(labels, predicted, average=None)
    )
    assert actual["intervals"]["brier"][0] < actual["brier"] < actual["intervals"]["brier"][1]
    assert actual["fairness"]["eod"] is None and "two classes" in actual["fairness"]["undefined"]["eod"]


@st.composite
def generate_predictions(draw):
    """Small tables with ties, exact zeros, and classes that are missing from the labels or the predictions."""
    class_count = draw(st.integers(2, 5))
    weights = st.lists(st.integers(0, 4), min_size=class_count, max_size=class_count).filter(any)
    rows = draw(st.lists(st.tuples(st.integers(0, class_count - 1), weights), min_size=1, max_size=12))
    labels, counts = map(np.array, zip(*rows, strict=True))
    return Predictions(tuple("abcde"[:class_count]), labels, counts / counts.sum(axis=1, keepdims=True))


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=100, deadline=None, derandomize=True)
@given(generate_predictions())
def test_metrics_equal_scikit_learn_on_degenerate_inputs(predictions):
    labels, predicted, probabilities = predictions.labels, predictions.predicted_labels, predictions.probabilities
    classes = list(range(len(predictions.class_names)))
    average, zero_division = ("binary", np.nan) if predictions.is_binary else ("macro", 0)
    scores = sk.precision_recall_fscore_support(labels, predicted, average=average, zero_division=zero_division)
    expected = dict(zip(("precision", "recall", "f1"), scores[:3], strict=True)) | {
        "accuracy": sk.accuracy_score(labels, predicted),
        "brier": sk.brier_score_loss(labels, probabilities, labels=classes),
        "log_loss": sk.log_loss(labels, probabilities, labels=classes),
    }
    if len(set(labels)) > 1:
        tasks = [
            (labels == index, probabilities[:, index]) for index in ([1] if predictions.is_binary else set(labels))
        ]
        expected["balanced_accuracy"] = sk.balanced_accuracy_score(labels, predicted)
        expected["roc_auc"] = np.mean([sk.roc_auc_score(*task) for task in tasks])
        expected["average_precision"] = np.mean([sk.average_precision_score(*task) for task in tasks])
    actual = metrics.compute_metrics(predictions)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, nan_ok=True)


def test_macro_precision_counts_class_that_is_never_predicted():
    labels = np.array([0] * 30 + [1, 2, 3] * 10)
    predictions = Predictions(tuple("abcd"), labels, np.tile([0.7, 0.1, 0.1, 0.1], (60, 1)))
    assert metrics.compute_metrics(predictions)["precision"] == 0.125


@pytest.mark.parametrize("seed", range(3))
def test_group_metrics_equal_metrics_of_selected_rows(make_binary_predictions, seed):
    predictions, *_ = sample_binary_predictions(make_binary_predictions, seed)
    codes = predictions.columns["subject"].codes
    within = metrics.compute_group_metrics(predictions, codes, 6)
    without = metrics.compute_leave_one_out_metrics(predictions, codes, 6)
    for group in range(6):
        for actual, rows in ((within, codes == group), (without, codes != group)):
            expected = metrics.compute_metrics(predictions.select_rows(np.flatnonzero(rows)))
            assert {name: values[group] for name, values in actual.items()} == pytest.approx(expected, nan_ok=True)


def test_metrics_are_null_with_reason_for_single_class(make_binary_predictions):
    actual = evaluate_to_json(make_binary_predictions([0, 0, 0, 0], [0.1, 0.2, 0.3, 0.4], subject="abcd"))
    assert actual["accuracy"] == 1
    assert actual["undefined"] == {"precision": "no example was predicted drowsy"} | dict.fromkeys(
        ("balanced_accuracy", "recall", "f1", "roc_auc", "average_precision"), "every example is alert"
    )
    assert all(actual[name] is None and actual["intervals"][name] is None for name in actual["undefined"])
    assert actual["classes"]["drowsy"]["undefined"]["recall"] == "no example is drowsy"


def test_fairness_is_null_with_reason_for_empty_gender(make_binary_predictions):
    actual = evaluate_to_json(make_binary_predictions([0, 1, 1], [0.1, 0.9, 0.2], gender=["male", "male", "unknown"]))[
        "fairness"
    ]
    assert (actual["male"]["tpr"], actual["female"]["tpr"], actual["eod"], actual["dpd"], actual["dir"]) == (
        1,
        *[None] * 4,
    )
    assert set(actual["undefined"].values()) == {"female: there are no examples"}


def test_fairness_ratio_is_null_for_zero_denominator(make_binary_predictions):
    actual = evaluate_to_json(make_binary_predictions([1, 1], [0.1, 0.9], gender=["male", "female"]))["fairness"]
    assert (actual["eod"], actual["dpd"], actual["dir"]) == (1, 1, None)
    assert "divides by zero" in actual["undefined"]["dir"]


@pytest.mark.filterwarnings("error")
def test_evaluation_gives_value_or_reason_for_small_inputs():
    rng = np.random.default_rng(0)
    for _ in range(120):
        rows, classes = rng.integers(1, 16), rng.integers(2, 4)
        probabilities = rng.multinomial(rng.integers(1, 4), np.ones(classes) / classes, rows).astype(float)
        subjects = rng.integers(0, 8, rows)
        genders = rng.choice(["male", "female", "unknown"], 8, p=[0.45, 0.45, 0.1])[subjects]
        predictions = Predictions(
            tuple("abc"[:classes]),
            rng.integers(0, classes, rows),
            probabilities / probabilities.sum(axis=1, keepdims=True),
            {"subject": Column.encode(map(str, subjects)), "gender": Column.encode(genders.tolist())},
        )
        actual = evaluate_to_json(predictions)
        for result in (actual, actual["fairness"], *actual["groups"]["subject"].values()):
            for name, interval in result["intervals"].items():
                assert (result[name] is None) == (name in result["undefined"])
                assert interval is None or interval[0] - 1e-9 <= result[name] <= interval[1] + 1e-9


def test_evaluation_groups_by_default_and_low_cardinality_columns(make_binary_predictions):
    rows = MAX_GROUPS + 10
    labels = [1] * (rows - 1) + [0]
    names = [f"{row:05d}" for row in range(rows)]
    lighting, camera = ["dim"] * rows, ["a", "b"] * (rows // 2)
    groups = evaluate_to_json(
        make_binary_predictions(labels, [0.9] * rows, subject=names, lighting=lighting, camera=camera, time=names)
    )["groups"]
    assert list(groups) == ["lighting", "subject", "camera"]
    assert len(groups["subject"]) == MAX_GROUPS and groups["subject"][names[-1]]["accuracy"] == 0
