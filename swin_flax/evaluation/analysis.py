"""Everything that is measured on one set of predictions: overall, by class, by group, and fairness."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from swin_flax.core.conditions import GENDER
from swin_flax.core.errors import format_truncated_list
from swin_flax.evaluation import intervals, metrics
from swin_flax.evaluation.aggregation import aggregate_predictions
from swin_flax.evaluation.fairness import (
    COMPARED_GENDERS,
    MAX_GROUPS_WITH_INTERVALS,
    Fairness,
    compute_fairness,
    resolve_sensitive_column,
)
from swin_flax.evaluation.intervals import Estimate, GroupResult, Jackknife, estimate_metrics
from swin_flax.evaluation.ordinal import binarize_predictions, find_first_positive, order_predictions
from swin_flax.evaluation.predictions import ID_COLUMNS, Column, Predictions, has_timestamps

DEFAULT_GROUP_COLUMNS = ("gender", "scenario", "glasses", "lighting", "subject")
MAX_GROUPS = 5000
RECOMMENDED_SUBJECTS = 10
MIN_GROUP_EXAMPLES = 20
# Recomputed from the rows each time.
DERIVED_NOTICE_CODES = ("classes_swapped", "two_genders", "few_subjects", "groups_left_out", "small_groups")

NoticeLevel = Literal["warning", "note"]


@dataclasses.dataclass(frozen=True)
class Notice:
    """A caveat shown before the metrics. A warning means that they may not generalize to unseen subjects."""

    code: str
    level: NoticeLevel
    title: str
    text: str


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What is known about predictions beyond their rows."""

    model: str | None = None
    dataset: str | None = None
    split: str | None = None
    face_coverage: float | None = None
    leaked_subjects: list[str] | None = None
    notices: tuple[Notice, ...] = ()


class CalibrationBin(NamedTuple):
    example_count: int
    confidence: float
    observed_rate: float


@dataclasses.dataclass(frozen=True)
class AnalysisOptions:
    """The flags that `evaluate` and `compare` share. `evaluate_model` describes them."""

    sensitive: str = GENDER
    ordinal: bool = False
    classes: Sequence[str] | None = None
    positive_from: str | float | None = None
    aggregate: str | None = None

    @property
    def requires_order(self) -> bool:
        return self.ordinal or bool(self.classes) or self.positive_from is not None


DEFAULT_OPTIONS = AnalysisOptions()


@dataclasses.dataclass(frozen=True)
class Evaluation:
    provenance: Provenance
    predictions: Predictions
    overall: GroupResult
    fairness: Fairness
    classes: dict[str, GroupResult]
    groups: dict[str, dict[str, GroupResult]]  # Column name -> value -> result.
    calibration: list[CalibrationBin]
    binary: "Evaluation | None" = None  # The view at `positive_from`.


def prepare_predictions(predictions: Predictions, options: AnalysisOptions) -> tuple[Predictions, str, int | None]:
    """Validates `options` against `predictions`.

    Returns:
        The predictions, with ordinal classes if `options` asks for them; the name of the sensitive column; and the
        index of the binary view's lowest positive class, or None.

    Raises:
        UserError: An option does not match the classes or the columns.
    """
    if options.requires_order:
        predictions = order_predictions(predictions, options.classes)
    sensitive = resolve_sensitive_column(predictions.columns, options.sensitive)
    if options.positive_from is None:
        return predictions, sensitive, None
    return predictions, sensitive, find_first_positive(predictions, options.positive_from)


def evaluate_predictions(
    predictions: Predictions, provenance: Provenance, options: AnalysisOptions = DEFAULT_OPTIONS
) -> Evaluation:
    predictions, sensitive, first_positive = prepare_predictions(
        aggregate_predictions(predictions, options.aggregate), options
    )
    binary = None
    if first_positive is not None:
        binary_predictions = binarize_predictions(predictions, first_positive)
        binary = evaluate_predictions(binary_predictions, Provenance(), AnalysisOptions(sensitive))
    counts = metrics.count_outcomes(predictions, np.zeros(len(predictions), np.int64), 1)
    fairness = compute_fairness(predictions, sensitive)
    notices = [*provenance.notices, *check_class_order(predictions), *_check_subject_genders(predictions)]
    notices += check_subject_count(intervals.build_jackknife(predictions))
    notices += _check_fairness_groups(binary.fairness if binary else fairness)
    bins = zip(*(counts[name][0].tolist() for name in ("bin_examples", "bin_confidence", "bin_outcome")), strict=True)
    group_columns = _select_group_columns(predictions.columns, sensitive)
    return Evaluation(
        provenance=dataclasses.replace(provenance, notices=sort_notices(notices)),
        predictions=predictions,
        overall=estimate_metrics(predictions),
        fairness=fairness,
        classes=_evaluate_classes(predictions.class_names, counts),
        groups={name: _evaluate_groups(predictions, name) for name in group_columns},
        calibration=[CalibrationBin(size, total / size, outcomes / size) for size, total, outcomes in bins if size],
        binary=binary,
    )


def sort_notices(notices: Iterable[Notice]) -> tuple[Notice, ...]:
    """Puts warnings first."""
    return tuple(sorted(notices, key=lambda notice: notice.level != "warning"))


def check_subject_count(jackknife: Jackknife) -> list[Notice]:
    if jackknife.no_interval_reason:
        return [Notice("few_subjects", "note", "No intervals", f"{jackknife.no_interval_reason.capitalize()}.")]
    text = (
        f"{jackknife.subject_count} subjects are too few for precise metrics. The intervals are wide, and cannot "
        "allow for a type of driver who is not among them."
    )
    return [Notice("few_subjects", "note", "Few subjects", text)] * (jackknife.subject_count < RECOMMENDED_SUBJECTS)


def check_class_order(predictions: Predictions) -> list[Notice]:
    """Warns if a permutation of the classes would be far more accurate."""
    confusion, row_count = metrics.compute_confusion_matrix(predictions), len(predictions)
    if confusion.trace() > 2 * row_count / 3:
        return []
    from scipy import optimize  # Deferred: the import takes 0.3 s.

    best_correct = confusion[optimize.linear_sum_assignment(confusion, maximize=True)].sum()
    if best_correct - confusion.trace() < max(row_count / 3, 3 * row_count**0.5):
        return []
    text = (
        f"With the classes in another order, accuracy would be {best_correct / row_count:.2%}. Check that the "
        "probability is of the positive class, or that labels index the probability columns from 0."
    )
    return [Notice("classes_swapped", "warning", "The classes may be swapped", text)]


def _check_subject_genders(predictions: Predictions) -> list[Notice]:
    if (subjects := predictions.columns.get("subject")) is None:
        return []
    men, women = (subjects.codes[predictions.find_rows("gender", gender)] for gender in COMPARED_GENDERS)
    names = format_truncated_list(filter(None, (subjects.values[code] for code in np.intersect1d(men, women))))
    text = f"Rows of {names} have both. Each counts as one person; if they are two, give them different ids."
    return [Notice("two_genders", "note", "A subject has two genders", text)] if names else []


def _check_fairness_groups(fairness: Fairness) -> list[Notice]:
    notices, attribute, groups = [], fairness.attribute, fairness.groups.items()
    names = format_truncated_list(name for name, result in groups if result.estimates["tpr"].value is None)
    if names and fairness.gaps["eod"].value is not None:
        text = f"{attribute} = {names}: no example is positive, so there is no TPR."
        notices.append(Notice("groups_left_out", "note", "EOD leaves out some groups", text))
    names = format_truncated_list(repr(name) for name, result in groups if result.example_count < MIN_GROUP_EXAMPLES)
    if names and attribute != GENDER and fairness.gaps["dpd"].value is not None:
        text = (
            f"{attribute} = {names}: with fewer than {MIN_GROUP_EXAMPLES} examples, a group may set the fairness gaps "
            "by chance. Check its spelling, or merge it with another."
        )
        notices.append(Notice("small_groups", "note", "Small groups", text))
    return notices


def _select_group_columns(columns: dict[str, Column], sensitive: str) -> list[str]:
    defaults = [name for name in dict.fromkeys((sensitive, *DEFAULT_GROUP_COLUMNS)) if name in columns]
    others = sorted(set(columns) - {*defaults, *ID_COLUMNS, *["time"] * has_timestamps(columns)})
    defaults = [name for name in defaults if columns[name].values not in ([""], ["unknown"])]
    return defaults + [name for name in others if 1 < len(columns[name].values) <= MAX_GROUPS_WITH_INTERVALS]


def _evaluate_classes(class_names: tuple[str, ...], counts: metrics.Counts) -> dict[str, GroupResult]:
    results = {name: GroupResult(int(counts["support"][0, index]), None, {}) for index, name in enumerate(class_names)}
    for metric, values in metrics.compute_class_metrics(counts).items():
        for name, value in zip(class_names, values[0].tolist(), strict=True):
            reason = f"no example {'was predicted' if metric == 'precision' else 'is'} {name}"
            results[name].estimates[metric] = Estimate(None, reason=reason) if math.isnan(value) else Estimate(value)
    return results


def _evaluate_groups(predictions: Predictions, column_name: str) -> dict[str, GroupResult]:
    values, codes = predictions.columns[column_name].values, predictions.columns[column_name].codes
    if column_name != "subject" and len(values) <= MAX_GROUPS_WITH_INTERVALS:
        subsets = (predictions.select_rows(predictions.find_rows(column_name, value)) for value in values)
        return dict(zip(values, map(estimate_metrics, subsets), strict=True))
    group_metrics = metrics.compute_group_metrics(predictions, codes, len(values))
    support, results = metrics.count_outcomes(predictions, codes, len(values))["support"], {}
    for group in np.sort(np.argsort(group_metrics["accuracy"], kind="stable")[:MAX_GROUPS]):
        point_values = {name: float(by_group[group]) for name, by_group in group_metrics.items()}
        estimates = intervals.build_point_estimates(point_values, predictions.class_names, support[group])
        results[values[group]] = GroupResult(int(support[group].sum()), None, estimates)
    return results
