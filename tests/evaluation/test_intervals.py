import numpy as np
import pytest

from swin_flax.evaluation import metrics
from swin_flax.evaluation.analysis import Provenance, evaluate_predictions
from swin_flax.evaluation.fairness import compute_fairness
from swin_flax.evaluation.intervals import build_jackknife, estimate_metrics
from swin_flax.evaluation.predictions import Column

CHECKED_METRICS = ("accuracy", "precision", "recall", "f1", "roc_auc", "average_precision", "brier")
HOMOGENEOUS = {"separation": 1.0, "std": 0.25, "female_penalty": 0.2}
HETEROGENEOUS = {"separation": 2.0, "std": 0.55, "frames": 200, "frames_std": 0.7, "female_penalty": 0.2}


def simulate_coverage(distribution, men, women, study_count):
    """The fraction of studies whose interval holds the population's value, and the intervals' median width."""
    rng = np.random.default_rng(men)
    (population,) = distribution.sample_runs(rng, 2000 * men // (men + women) * 3, 2000 * women // (men + women) * 3)
    truth = metrics.compute_metrics(population) | {
        name: gap.value for name, gap in compute_fairness(population).gaps.items()
    }
    actual = {name: [] for name in (*CHECKED_METRICS, "eod", "dpd", "dir", "percentile bootstrap")}
    for _ in range(study_count):
        (study,) = distribution.sample_runs(rng, men, women)
        for name, item in (
            estimate_metrics(study).estimates | (compute_fairness(study).gaps if women > 2 else {})
        ).items():
            if name in actual and item.interval:
                actual[name].append(item.interval)
        subjects = study.columns["subject"].codes
        correct, sizes = np.bincount(subjects, study.predicted_labels == study.labels), np.bincount(subjects)
        resamples = np.hstack([rng.integers(0, men, (400, men)), men + rng.integers(0, women, (400, women))])
        actual["percentile bootstrap"].append(
            np.quantile(correct[resamples].sum(1) / sizes[resamples].sum(1), [0.025, 0.975])
        )
    truth["percentile bootstrap"] = truth["accuracy"]
    bounds = {name: np.array(intervals).T for name, intervals in actual.items() if intervals}
    coverage = {
        name: float(((low <= truth[name]) & (truth[name] <= high)).mean()) for name, (low, high) in bounds.items()
    }
    return coverage, {name: float(np.median(high - low)) for name, (low, high) in bounds.items()}


@pytest.mark.parametrize(("men", "women"), [(2, 2), (6, 6)])
def test_intervals_cover_better_than_percentile_bootstrap(make_population, men, women):
    coverage, width = simulate_coverage(make_population(**HOMOGENEOUS), men, women, study_count=300)
    assert coverage.pop("percentile bootstrap") < 0.92
    assert min(coverage.values()) >= 0.93, coverage
    if men > 2:
        assert width["accuracy"] < 1.8 * width["percentile bootstrap"]


@pytest.mark.slow
@pytest.mark.parametrize(("men", "women"), [(2, 2), (5, 2), (6, 6), (20, 20)])
@pytest.mark.parametrize("distribution", [HOMOGENEOUS, HETEROGENEOUS], ids=["homogeneous", "heterogeneous"])
def test_intervals_reach_documented_coverage(make_population, distribution, men, women):
    coverage, _ = simulate_coverage(make_population(**distribution), men, women, study_count=1000)
    print({name: round(fraction, 3) for name, fraction in coverage.items()})
    assert coverage["accuracy"] >= 0.9 and coverage["accuracy"] > coverage.pop("percentile bootstrap")
    assert min(coverage.values()) >= 0.85


def test_interval_ignores_repeated_frames(make_population):
    (study,) = make_population(**HOMOGENEOUS).sample_runs(np.random.default_rng(0), 6, 6)
    repeated = study.select_rows(np.tile(np.arange(len(study)), 20))
    once, twenty = (estimate_metrics(run).estimates["accuracy"].interval for run in (study, repeated))
    assert twenty == pytest.approx(once)


def test_jackknife_stratifies_by_gender(make_population):
    (study,) = make_population(separation=2, std=0.05, female_penalty=2).sample_runs(np.random.default_rng(0), 15, 15)
    stratified = estimate_metrics(study).estimates["accuracy"].interval
    del study.columns["gender"]
    assert np.ptp(stratified) < 0.5 * np.ptp(estimate_metrics(study).estimates["accuracy"].interval)


def test_interval_has_width_without_errors(make_binary_predictions):
    low, high = (
        estimate_metrics(make_binary_predictions([0, 1] * 10, [0.1, 0.9] * 10, subject="abcde" * 4))
        .estimates["accuracy"]
        .interval
    )
    assert low < 0.85 and high == 1


@pytest.mark.parametrize(
    ("subjects", "expected_text", "has_interval"),
    [
        ([""] * 8, "not given", False),
        ("aaaabbbb", "Too few subjects (2", False),
        ("aabbccdd", "4 subjects are too few", True),
    ],
)
def test_evaluation_reports_few_subjects(make_binary_predictions, subjects, expected_text, has_interval):
    evaluation = evaluate_predictions(
        make_binary_predictions([0, 1] * 4, [0.1, 0.9, 0.6, 0.7] * 2, subject=subjects), Provenance()
    )
    (notice,) = evaluation.provenance.notices
    assert expected_text in notice.text
    assert (evaluation.overall.estimates["accuracy"].interval is not None) == has_interval


def test_jackknife_grouping_ignores_subject_ids_and_row_order(make_population):
    rng = np.random.default_rng(0)
    (study,) = make_population(frames=10).sample_runs(rng, 400, 300)
    jackknife = build_jackknife(study)
    assert (jackknife.subject_count, len(jackknife.unit_strata)) == (700, 200)
    other = study.select_rows(rng.permutation(len(study)))
    other.columns["subject"] = Column.encode(name[::-1] for name in other.columns["subject"].to_list())
    assert estimate_metrics(other).estimates["f1"].interval == pytest.approx(
        estimate_metrics(study).estimates["f1"].interval
    )
