import numpy as np
import pytest
from scipy import stats

from swin_flax.evaluation.intervals import build_subject_jackknife
from swin_flax.evaluation.predictions import Column
from swin_flax.events.scoring import Outcome, score_label


def make_outcome(onset_errors, false_alarm_count, miss_count):
    indices = np.arange(len(onset_errors))
    annotated, detected = (np.zeros((len(indices) + count, 2)) for count in (miss_count, false_alarm_count))
    return Outcome(annotated, detected, indices, indices, np.array(onset_errors), np.array(onset_errors) + 1)


def score_subjects(outcomes, subjects):
    seconds = np.full(len(outcomes), 3600.0)
    jackknife = build_subject_jackknife({"subject": Column.encode(map(str, subjects))}, seconds)
    return score_label(outcomes, seconds, jackknife).estimates


def test_score_label_intervals_cover_population_values():
    rng, expected = np.random.default_rng(0), {"recall": 0.8, "false_alarms_per_hour": 3, "median_onset_error": 0.2}
    covered = []
    for _ in range(200):
        outcomes = []
        for _ in range(12):
            hit_count = rng.binomial(10, rng.beta(4, 1))
            onset_errors = rng.normal(rng.normal(0.2, 0.2), 0.2, hit_count)
            outcomes.append(make_outcome(onset_errors, rng.poisson(rng.exponential(3)), 10 - hit_count))
        estimates = score_subjects(outcomes, range(12))
        intervals = {name: estimates[name].interval for name in expected}
        covered.append([low <= expected[name] <= high for name, (low, high) in intervals.items()])
    assert np.mean(covered, axis=0) == pytest.approx([0.96] * 3, abs=0.035)


def test_score_label_bounds_zero_false_alarms_as_poisson():
    rate = score_subjects([make_outcome([0.1], 0, 0)] * 90, range(90))["false_alarms_per_hour"]
    assert (rate.value, *rate.interval) == pytest.approx((0, 0, stats.gamma.ppf(0.975, 1) / 90), rel=0.04)


def test_score_label_resamples_subjects_and_not_recordings():
    outcomes = [make_outcome([0.1] * hit_count, 0, 10 - hit_count) for hit_count in (2, 5, 9, 10) for _ in range(6)]
    by_subject, by_recording = (score_subjects(outcomes, np.arange(24) // size)["recall"] for size in (6, 1))
    assert np.ptp(by_subject.interval) > 2 * np.ptp(by_recording.interval)
    assert "too few subjects" in score_subjects(outcomes, [0] * 24)["recall"].reason
