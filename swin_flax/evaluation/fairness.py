"""Fairness between the groups of a sensitive attribute: paper 1's equations 6 to 11, for two groups or more."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from scipy import special

from swin_flax.core.conditions import GENDER, UNKNOWN, normalize_attribute_name, normalize_attribute_value
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.labels import COLUMN_ALIASES
from swin_flax.evaluation.intervals import (
    TAIL_PROBABILITY,
    Estimate,
    GroupResult,
    Interval,
    compute_difference_interval,
    estimate_metrics,
)
from swin_flax.evaluation.predictions import Column, Predictions

COMPARED_GENDERS = ("male", "female")
GROUP_RATES = {"tpr": "recall", "ppr": "positive_rate", "brier": "brier"}
MAX_GROUPS_WITH_INTERVALS = 30


@dataclasses.dataclass(frozen=True)
class Fairness:
    attribute: str
    groups: dict[str, GroupResult]
    gaps: dict[str, Estimate]


def resolve_sensitive_column(columns: dict[str, Column], sensitive: str) -> str:
    """Returns the name in `columns` that `sensitive` spells. Gender need not be present.

    Raises:
        UserError: There is no such column, or it has too many values.
    """
    name = normalize_attribute_name(sensitive)
    name = next((item for item in (f"attribute_{name}", name) if item in columns), COLUMN_ALIASES.get(name, name))
    if name == GENDER:
        return name
    if name not in columns:
        names = format_truncated_list(sorted(columns), 30) or "only the label and the probabilities"
        raise UserError(f"--sensitive {sensitive} is not a column of the data, which has {names}.")
    if len(columns[name].values) > MAX_GROUPS_WITH_INTERVALS:
        raise UserError(
            f"--sensitive {sensitive} has more than {MAX_GROUPS_WITH_INTERVALS} values, the limit for groups. "
            "Use a column of ranges, such as an age group."
        )
    return name


def list_compared_groups(predictions: Predictions, attribute: str) -> list[str]:
    """Returns the values of the column `attribute`, without those that mean unknown."""
    if attribute == GENDER:
        return list(COMPARED_GENDERS)
    return [value for value in predictions.columns[attribute].values if normalize_attribute_value(value) != UNKNOWN]


def compute_fairness(predictions: Predictions, attribute: str = GENDER) -> Fairness:
    values = list_compared_groups(predictions, attribute)
    groups = {value: _estimate_group_rates(predictions, attribute, value) for value in values}
    gaps = compute_fairness_gaps(attribute, [result.estimates for result in groups.values()])
    return Fairness(attribute, groups, gaps)


def compute_fairness_gaps(attribute: str, groups: Sequence[dict[str, Estimate]]) -> dict[str, Estimate]:
    """Computes EOD, DPD and DIR from the `tpr` and `ppr` of each of `list_compared_groups`.

    EOD and DPD are the largest rate minus the smallest. DIR is female over male for gender, as in paper 1, and
    otherwise the smallest rate over the largest, as in fairlearn. A group whose rate is undefined is left out.
    """
    if len(groups) < 2:
        return dict.fromkeys(("eod", "dpd", "dir"), Estimate(None, reason=f"{attribute} has fewer than two values"))
    tpr, ppr = ([group[rate] for group in groups] for rate in ("tpr", "ppr"))
    return {"eod": _estimate_gap(tpr), "dpd": _estimate_gap(ppr), "dir": _estimate_ratio(ppr, attribute == GENDER)}


def _estimate_group_rates(predictions: Predictions, attribute: str, value: str) -> GroupResult:
    result = estimate_metrics(predictions.select_rows(predictions.find_rows(attribute, value)))
    rates = dict.fromkeys(GROUP_RATES, Estimate(None, reason="fairness is defined for two classes"))
    for rate, metric in GROUP_RATES.items() if predictions.is_binary else ():
        estimate = result.estimates[metric]
        rates[rate] = dataclasses.replace(estimate, reason=estimate.reason and f"{value}: {estimate.reason}")
    return dataclasses.replace(result, estimates=rates)


def _join_reasons(rates: Sequence[Estimate], field: str) -> str:
    """Joins the reasons of the estimates whose `field` is None."""
    return "; ".join(dict.fromkeys(str(rate.reason) for rate in rates if getattr(rate, field) is None))


def _estimate_gap(rates: Sequence[Estimate]) -> Estimate:
    values = [rate.value for rate in rates if rate.value is not None]
    if len(values) < 2:
        return Estimate(None, reason=_join_reasons(rates, "value"))
    gap, intervals = max(values) - min(values), [rate.interval for rate in rates if rate.interval]
    if len(intervals) < len(values):
        return Estimate(gap, reason=_join_reasons([rate for rate in rates if rate.value is not None], "interval"))
    return Estimate(gap, _compute_range_interval(values, intervals))


def _estimate_ratio(rates: Sequence[Estimate], is_gender: bool) -> Estimate:
    values = [rate.value for rate in rates if rate.value is not None]
    if len(values) < len(rates):
        return Estimate(None, reason=_join_reasons(rates, "value"))
    denominator, numerator = values if is_gender else (max(values), min(values))
    if denominator == 0:
        reason = f"{'male: ' * is_gender}no example was predicted positive, so the ratio divides by zero"
        return Estimate(None, reason=reason)
    ratio, intervals = numerator / denominator, [rate.interval for rate in rates if rate.interval]
    if len(intervals) < len(rates):
        return Estimate(ratio, reason=_join_reasons(rates, "interval"))
    if min(low for low, _ in intervals) < 1e-9:
        return Estimate(ratio, reason="a positive prediction rate may be zero, which leaves the ratio unbounded")
    logs, log_intervals = list(map(math.log, values)), [(math.log(low), math.log(high)) for low, high in intervals]
    if is_gender:
        low, high = compute_difference_interval(logs[1], log_intervals[1], logs[0], log_intervals[0])
    else:
        high, low = (-bound for bound in _compute_range_interval(logs, log_intervals))
    return Estimate(ratio, (math.exp(low), math.exp(high)))


def _compute_range_interval(values: Sequence[float], intervals: Sequence[Interval]) -> Interval:
    """Computes the interval of the largest value minus the smallest, from those of all pairwise differences.

    The largest of many differences is positive by chance, so the lower bound has a Bonferroni correction.
    """
    inflation = special.ndtri(TAIL_PROBABILITY / math.comb(len(values), 2)) / special.ndtri(TAIL_PROBABILITY)
    lower_bound = upper_bound = 0.0
    for (a, a_interval), (b, b_interval) in itertools.permutations(zip(values, intervals, strict=True), 2):
        low, high = compute_difference_interval(a, a_interval, b, b_interval)
        lower_bound, upper_bound = max(lower_bound, low - (inflation - 1) * (a - b - low)), max(upper_bound, high)
    return float(lower_bound), upper_bound
