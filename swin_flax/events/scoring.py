"""Event-level metrics, overall and by group, with intervals over subjects."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from swin_flax.core.errors import format_truncated_list
from swin_flax.evaluation.analysis import Notice, check_subject_count, sort_notices
from swin_flax.evaluation.fairness import MAX_GROUPS_WITH_INTERVALS
from swin_flax.evaluation.intervals import UNDEFINED_REPLICATE, Estimate, Jackknife, build_subject_jackknife
from swin_flax.evaluation.predictions import Column
from swin_flax.events.matching import Indices, Spans, match_spans
from swin_flax.events.study import Study, StudyRecording

COUNT_NAMES = ("true_positives", "false_positives", "false_negatives")
# False alarms are a binomial rate over this many trials a second, whose interval is Poisson's in the limit.
_TRIALS_PER_SECOND = 100
_TRIALS_PER_HOUR = 3600 * _TRIALS_PER_SECOND
_MIN_MEDIAN_QUANTILE = 0.1  # Below this, the extremes of the sample would not bound the median.

ByRecording = Float[np.ndarray, " recordings"]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The matching of one label in one recording. The last four arrays have an entry for each matched pair."""

    annotated: Spans
    detected: Spans
    annotated_indices: Indices
    detected_indices: Indices
    onset_errors: Float[np.ndarray, " pairs"]  # Positive if the detection starts late.
    alarm_delays: Float[np.ndarray, " pairs"]  # From the annotated start. NaN if nothing announced the detection.

    @property
    def counts(self) -> tuple[int, int, int]:
        """In the order of COUNT_NAMES."""
        pair_count = len(self.annotated_indices)
        return pair_count, len(self.detected) - pair_count, len(self.annotated) - pair_count

    @property
    def misses(self) -> Spans:
        return np.delete(self.annotated, self.annotated_indices, axis=0)

    @property
    def false_alarms(self) -> Spans:
        return np.delete(self.detected, self.detected_indices, axis=0)


class LabelScore(NamedTuple):
    counts: dict[str, int]
    estimates: dict[str, Estimate]


class GroupScore(NamedTuple):
    recording_count: int
    subject_count: int | None
    hours: float
    labels: dict[str, LabelScore]


class CurvePoint(NamedTuple):
    threshold: float
    recall: Estimate
    false_alarms_per_hour: Estimate


@dataclasses.dataclass(frozen=True)
class EventEvaluation:
    study: Study
    label_types: Mapping[str, Sequence[str]]
    min_iou: float
    columns: Mapping[str, Column]  # A row for each recording.
    outcomes: dict[str, list[Outcome]]  # By label, for each recording.
    overall: GroupScore
    groups: dict[str, dict[str, GroupScore]]  # Column name -> value -> score.
    curves: dict[str, list[CurvePoint]]  # By label.
    notices: Sequence[Notice]


def evaluate_study(
    study: Study, label_types: Mapping[str, Sequence[str]], columns: Mapping[str, Column], min_iou: float
) -> EventEvaluation:
    """Scores each label.

    Args:
        study: The recordings.
        label_types: The result of `resolve_label_types`.
        columns: The result of `build_group_columns`.
        min_iou: The minimum intersection over union of a match.
    """
    outcomes = {
        label: [match_recording(recording, label, types, min_iou) for recording in study.recordings]
        for label, types in label_types.items()
    }
    seconds = np.array([recording.scored_seconds for recording in study.recordings], float)

    def score_rows(rows: Sequence[int]) -> GroupScore:
        subset = {name: Column(column.values, column.codes[rows]) for name, column in columns.items()}
        jackknife = build_subject_jackknife(subset, seconds[rows])
        labels = {
            label: score_label([by_recording[row] for row in rows], seconds[rows], jackknife)
            for label, by_recording in outcomes.items()
        }
        return GroupScore(len(rows), jackknife.subject_count or None, float(seconds[rows].sum() / 3600), labels)

    groups = {
        name: {
            value: score_rows(np.flatnonzero(columns[name].codes == code).tolist())
            for code, value in enumerate(columns[name].values)
        }
        for name in _select_group_columns(columns)
    }
    jackknife = build_subject_jackknife(columns, seconds)
    curves = {
        label: _compute_curve(study, outcomes[label], types, min_iou, seconds, jackknife)
        for label, types in label_types.items()
        if not set(types).isdisjoint(study.thresholds.types)
    }
    notices = sort_notices([*study.notices, *_check_labels(study, label_types), *check_subject_count(jackknife)])
    overall = score_rows(list(range(len(seconds))))
    return EventEvaluation(study, label_types, min_iou, columns, outcomes, overall, groups, curves, notices)


def match_recording(recording: StudyRecording, label: str, types: Sequence[str], min_iou: float) -> Outcome:
    annotated, detected = recording.find_annotated_spans(label), recording.detector.find_spans(types)
    rows, columns = match_spans(annotated, detected, min_iou)
    # A pair's alarm is the first from its earlier start, if that was raised for this event and not for a later one.
    alarm_times = np.append(recording.detector.find_alarm_times(types), np.inf)
    first_alarms = alarm_times[np.searchsorted(alarm_times, np.minimum(annotated[rows, 0], detected[columns, 0]))]
    deadlines = np.maximum(annotated[rows, 1], detected[columns, 1] + recording.detector.latency)
    delays = np.where(first_alarms <= deadlines, first_alarms, np.nan) - annotated[rows, 0]
    onset_errors = detected[columns, 0] - annotated[rows, 0]
    return Outcome(annotated, detected, rows, columns, onset_errors.round(6), delays.round(6))


def score_label(outcomes: Sequence[Outcome], seconds: ByRecording, jackknife: Jackknife) -> LabelScore:
    """Pools the events of one label over recordings. `jackknife` has a row for each."""
    counts = np.array([outcome.counts for outcome in outcomes])
    onset_errors = [outcome.onset_errors for outcome in outcomes]
    delays = [outcome.alarm_delays[~np.isnan(outcome.alarm_delays)] for outcome in outcomes]
    no_match = "no event was matched"
    estimates = _estimate_rates(counts, seconds, jackknife) | {
        "median_onset_error": _estimate_median(onset_errors, jackknife, no_match),
        "median_absolute_onset_error": _estimate_median(list(map(np.abs, onset_errors)), jackknife, no_match),
        "median_alarm_delay": _estimate_median(delays, jackknife, "no matched event raised an alarm"),
    }
    return LabelScore(dict(zip(COUNT_NAMES, counts.sum(axis=0).tolist(), strict=True)), estimates)


def _estimate_rates(
    counts: Int[np.ndarray, "recordings 3"], seconds: ByRecording, jackknife: Jackknife
) -> dict[str, Estimate]:
    hits, false_alarms, misses = counts.T
    rate = _estimate_ratio(false_alarms, seconds * _TRIALS_PER_SECOND, jackknife, "the recordings have no duration")
    interval = rate.interval and (rate.interval[0] * _TRIALS_PER_HOUR, rate.interval[1] * _TRIALS_PER_HOUR)
    per_hour = None if rate.value is None else float(false_alarms.sum() * 3600 / seconds.sum())
    return {
        "recall": _estimate_ratio(hits, hits + misses, jackknife, "no event was annotated"),
        "precision": _estimate_ratio(hits, hits + false_alarms, jackknife, "no event was detected"),
        "f1": _estimate_ratio(hits, hits + (false_alarms + misses) / 2, jackknife, "there is no event"),
        "false_alarms_per_hour": Estimate(per_hour, interval, rate.reason),
    }


def _estimate_ratio(successes: np.ndarray, trials: np.ndarray, jackknife: Jackknife, undefined_reason: str) -> Estimate:
    """Estimates `successes.sum() / trials.sum()`. Both have an entry for each recording."""
    if not trials.any():
        return Estimate(None, reason=undefined_reason)
    value = float(successes.sum() / trials.sum())
    if jackknife.no_interval_reason:
        return Estimate(value, reason=jackknife.no_interval_reason)
    unit_successes, unit_trials = (np.bincount(jackknife.row_units, values) for values in (successes, trials))
    if np.count_nonzero(unit_trials) < 2:
        return Estimate(value, reason=UNDEFINED_REPLICATE)
    replicates = (successes.sum() - unit_successes) / (trials.sum() - unit_trials)
    return Estimate(value, jackknife.compute_rate_interval(value, replicates, trials.sum()))


def _estimate_median(values: Sequence[np.ndarray], jackknife: Jackknife, undefined_reason: str) -> Estimate:
    """Uses Woodruff's interval, the quantiles at the bounds of the fraction below the median. A jackknife of the
    median itself would be inconsistent.
    """
    if not len(pooled := np.concatenate(values)):
        return Estimate(None, reason=undefined_reason)
    median = round(float(np.median(pooled)), 6)
    below = np.array([(1 - np.sign(part - median)).sum() / 2 for part in values])  # A tie counts as half.
    fraction = _estimate_ratio(below, np.array(list(map(len, values))), jackknife, undefined_reason)
    if fraction.value is None or fraction.interval is None:
        return Estimate(median, reason=fraction.reason)
    low, high = np.add(fraction.interval, 0.5 - fraction.value)
    if min(low, 1 - high) < _MIN_MEDIAN_QUANTILE:
        return Estimate(median, reason="too few matched events or subjects to bound a median")
    bounds = np.quantile(pooled, low, method="lower"), np.quantile(pooled, high, method="higher")
    return Estimate(median, (float(bounds[0]), float(bounds[1])))


def _compute_curve(
    study: Study,
    outcomes: Sequence[Outcome],
    types: Sequence[str],
    min_iou: float,
    seconds: ByRecording,
    jackknife: Jackknife,
) -> list[CurvePoint]:
    def count_events(annotated: Spans, detected: Spans) -> tuple[int, int, int]:
        pair_count = len(match_spans(annotated, detected, min_iou)[0])
        return pair_count, len(detected) - pair_count, len(annotated) - pair_count

    points = []
    for threshold in study.thresholds.values:
        counts = [
            count_events(outcome.annotated, recording.detector.find_spans(types, threshold))
            for recording, outcome in zip(study.recordings, outcomes, strict=True)
        ]
        rates = _estimate_rates(np.array(counts), seconds, jackknife)
        points.append(CurvePoint(threshold, rates["recall"], rates["false_alarms_per_hour"]))
    return points


def _select_group_columns(columns: Mapping[str, Column]) -> list[str]:
    attributes = [name for name in columns if name not in ("gender", "subject")]
    names = ["gender", *(name for name in attributes if 1 < len(columns[name].values) <= MAX_GROUPS_WITH_INTERVALS)]
    return [name for name in (*names, "subject") if columns[name].values not in ([""], ["unknown"])]


def _check_labels(study: Study, label_types: Mapping[str, Sequence[str]]) -> list[Notice]:
    notices = []
    if labels := [label for label, types in label_types.items() if not types]:
        text = (
            f"Nothing detects {format_truncated_list(labels)}, so all of those count as misses. Use --tier to leave "
            f"them out, or --match LABEL=TYPES with any of {', '.join(study.known_types)}."
        )
        notices.append(Notice("undetectable_labels", "warning", "Labels without a detector", text))
    if paths := study.unannotated_paths:
        text = (
            f"Left out {len(paths):,} that the annotations do not mention: {format_truncated_list(paths, 5)}. A row "
            "with only a path marks a recording that was reviewed and holds no event."
        )
        notices.append(Notice("unannotated", "note", "Recordings without annotations", text))
    return notices
