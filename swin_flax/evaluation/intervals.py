"""95% confidence intervals that treat subjects, not frames, as the independent samples.

The variance comes from a jackknife over subjects, stratified by gender. With as few subjects as these data sets have,
the coverage of a percentile bootstrap is far below its nominal level.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from swin_flax.evaluation.metrics import (
    ORDINAL_METRICS,
    compute_leave_one_out_metrics,
    compute_metrics,
    explain_undefined_metric,
)
from swin_flax.evaluation.predictions import Column, Predictions

CONFIDENCE_LEVEL = 0.95
TAIL_PROBABILITY = (1 - CONFIDENCE_LEVEL) / 2
MIN_SUBJECTS = 3
MAX_UNITS_PER_STRATUM = 100
UNDEFINED_REPLICATE = "too few subjects (without one of them the value is undefined)"

Interval = tuple[float, float]
Replicates = Float[np.ndarray, " units"]  # A statistic with each unit left out in turn.


@dataclasses.dataclass(frozen=True)
class Estimate:
    value: float | None
    interval: Interval | None = None
    reason: str | None = None  # Why `value` is None or, if it is not, why `interval` is.


@dataclasses.dataclass(frozen=True)
class GroupResult:
    example_count: int
    subject_count: int | None
    estimates: dict[str, Estimate]


class Variance(NamedTuple):
    value: float
    degrees_of_freedom: float

    @property
    def t_quantile(self) -> float:
        return float(special.stdtrit(self.degrees_of_freedom, 1 - TAIL_PROBABILITY))


def sum_variances(parts: list[Variance]) -> Variance:
    """Sums independent variances, with Satterthwaite's degrees of freedom."""
    value = sum(part.value for part in parts)
    if value < 1e-24:  # Rounding error: the subjects agree exactly.
        return Variance(0.0, sum(part.degrees_of_freedom for part in parts))
    return Variance(value, value**2 / sum(part.value**2 / part.degrees_of_freedom for part in parts))


@dataclasses.dataclass(frozen=True)
class Jackknife:
    """The units that are left out in turn: subjects or, when there are hundreds, fixed random groups of them."""

    subject_count: int
    row_units: Int[np.ndarray, " rows"]
    unit_strata: Int[np.ndarray, " units"]

    @property
    def no_interval_reason(self) -> str | None:
        if not self.subject_count:
            return "subjects are not given, and frames of one person are not independent"
        if self.subject_count < MIN_SUBJECTS:
            return f"too few subjects ({self.subject_count}, and an interval needs {MIN_SUBJECTS})"
        return None

    def compute_replicates(self, predictions: Predictions, *, include_areas: bool = True) -> dict[str, Replicates]:
        unit_count = len(self.unit_strata)
        return compute_leave_one_out_metrics(predictions, self.row_units, unit_count, include_areas=include_areas)

    def compute_variance(self, replicates: Replicates) -> Variance:
        strata = [replicates[self.unit_strata == stratum] for stratum in np.unique(self.unit_strata)]
        return sum_variances([Variance((len(values) - 1) * values.var(), len(values) - 1) for values in strata])

    def compute_rate_interval(self, rate: float, replicates: Replicates, max_trials: float) -> Interval:
        """Computes the interval of a `rate` in [0, 1], for an effective sample size of at most `max_trials`."""
        if rate < 0.5:
            low, high = self.compute_rate_interval(1 - rate, 1 - replicates, max_trials)
            return 1 - high, 1 - low
        variance = self.compute_variance(replicates)
        # Most errors come from a few subjects, whom a small sample tends to miss. As in Fay and Feuer's interval,
        # the lower bound allows for one more subject with the largest influence observed.
        influence = max(replicates.max() - rate, 0.0)
        inflated = variance._replace(value=variance.value + influence**2)
        low, _ = _compute_korn_graubard_interval(max(rate - influence, 0.0), inflated, max_trials)
        return low, _compute_korn_graubard_interval(rate, variance, max_trials)[1]


def build_jackknife(predictions: Predictions) -> Jackknife:
    return build_subject_jackknife(predictions.columns, predictions.probabilities[:, -1] + predictions.labels)


def build_subject_jackknife(columns: Mapping[str, Column], sort_keys: Float[np.ndarray, " rows"]) -> Jackknife:
    """Takes the rows' `subject` and `gender` columns. Subjects are ordered by their sums of `sort_keys`."""
    column = columns.get("subject")
    if column is None or not len(sort_keys) or column.values == [""]:
        return Jackknife(0, np.empty(0, np.int64), np.empty(0, np.int64))
    subjects, first_rows, row_subjects = np.unique(column.codes, return_index=True, return_inverse=True)
    strata = np.zeros(len(subjects), np.int64)
    if "gender" in columns:
        gender_codes = columns["gender"].codes[first_rows]
        _, genders, sizes = np.unique(gender_codes, return_inverse=True, return_counts=True)
        # A stratum of one subject has no variance, so that subject joins the largest stratum.
        strata = np.where(sizes[genders] > 1, genders, sizes.argmax())
    # The order depends only on the data, so that renaming subjects or sorting rows changes nothing.
    order = np.argsort(np.bincount(row_subjects, sort_keys).round(6))
    unit_indices = np.empty_like(strata)
    for stratum in np.unique(strata):
        members = order[strata[order] == stratum]
        unit_indices[members] = np.random.default_rng(0).permutation(len(members)) % MAX_UNITS_PER_STRATUM
    units, subject_units = np.unique(strata * MAX_UNITS_PER_STRATUM + unit_indices, return_inverse=True)
    return Jackknife(len(subjects), subject_units[row_subjects], units // MAX_UNITS_PER_STRATUM)


def estimate_metrics(predictions: Predictions) -> GroupResult:
    """Computes every metric with its interval or, where either is missing, the reason."""
    jackknife, class_names = build_jackknife(predictions), predictions.class_names
    support = np.bincount(predictions.labels, minlength=len(class_names))
    estimates = build_point_estimates(compute_metrics(predictions), class_names, support, jackknife.no_interval_reason)
    if jackknife.no_interval_reason is None:
        replicates = jackknife.compute_replicates(predictions)
        for name, max_trials in _count_max_trials(predictions, support).items():
            if (value := estimates[name].value) is None:
                continue
            if not np.isfinite(replicates[name]).all():
                estimates[name] = Estimate(value, reason=UNDEFINED_REPLICATE)
                continue
            minimum, maximum = _get_metric_range(name, predictions)
            scale = maximum - minimum
            rate, rate_replicates = (value - minimum) / scale, (replicates[name] - minimum) / scale
            low, high = jackknife.compute_rate_interval(rate, rate_replicates, max_trials)
            estimates[name] = Estimate(value, (minimum + low * scale, minimum + high * scale))
    return GroupResult(len(predictions), jackknife.subject_count or None, estimates)


def build_point_estimates(
    metrics: dict[str, float], class_names: tuple[str, ...], support: np.ndarray, no_interval_reason: str | None = None
) -> dict[str, Estimate]:
    return {
        name: Estimate(None, reason=explain_undefined_metric(name, class_names, support))
        if math.isnan(value)
        else Estimate(value, reason=no_interval_reason)
        for name, value in metrics.items()
    }


def compute_difference_interval(a: float, a_interval: Interval, b: float, b_interval: Interval) -> Interval:
    """Computes the interval of `a - b` for independent estimates, by Newcombe's square-and-add method."""
    lower_margin = np.hypot(a - a_interval[0], b_interval[1] - b)
    upper_margin = np.hypot(a_interval[1] - a, b - b_interval[0])
    return float(a - b - lower_margin), float(a - b + upper_margin)


def _get_metric_range(metric: str, predictions: Predictions) -> Interval:
    if metric == "mae" and predictions.class_values:
        return 0, predictions.class_values[-1] - predictions.class_values[0]
    if metric in ("quadratic_kappa", "spearman"):
        return -1, 1
    return 0, 2 if metric == "brier" and not predictions.is_binary else 1


def _count_max_trials(predictions: Predictions, support: np.ndarray) -> dict[str, float]:
    """Returns the largest effective sample size of each metric that gets an interval."""
    row_count = len(predictions)
    balanced = min(row_count, support[support > 0].min() * np.count_nonzero(support))
    trials = {"accuracy": row_count, "brier": row_count, "balanced_accuracy": balanced, "roc_auc": balanced}
    if predictions.class_values:  # An ordinal example is one trial at each threshold between two classes.
        trials |= dict.fromkeys(ORDINAL_METRICS, row_count * (len(support) - 1))
    if not predictions.is_binary:
        return trials | dict.fromkeys(("precision", "recall", "f1", "average_precision"), balanced)
    predicted_positives, positives = predictions.predicted_labels.sum(), support[1]
    trials |= {"recall": positives, "average_precision": positives, "f1": max(predicted_positives, positives)}
    return trials | {"precision": predicted_positives, "positive_rate": row_count}


def _compute_korn_graubard_interval(rate: float, variance: Variance, trials: float) -> Interval:
    """Computes the Clopper-Pearson interval for as many independent trials as would give `variance`."""
    rate = min(rate, 1.0)
    if variance.value > 0:
        trials = min(trials, max(1.0, rate * (1 - rate) / variance.value))
    trials *= (special.ndtri(1 - TAIL_PROBABILITY) / variance.t_quantile) ** 2
    successes, failures = trials * rate, trials * (1 - rate)
    low = special.betaincinv(successes, failures + 1, TAIL_PROBABILITY) if successes > 0 else 0.0
    high = special.betaincinv(successes + 1, failures, 1 - TAIL_PROBABILITY) if failures > 0 else 1.0
    return float(low), float(high)
