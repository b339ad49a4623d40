"""Classification metrics, vectorized over groups of rows. NaN marks an undefined value."""

import numpy as np
from jaxtyping import Bool, Float, Int

from swin_flax.evaluation.predictions import Predictions

CALIBRATION_BINS = 10
# Leave-one-out areas quantize the scores to this many thresholds. Only the width of an interval depends on it.
JACKKNIFE_THRESHOLDS = 1024
ORDINAL_METRICS = ("mae", "quadratic_kappa", "spearman")

Groups = Int[np.ndarray, " rows"]  # Each row's group index.
Targets = Bool[np.ndarray, " rows"]
Scores = Float[np.ndarray, " rows"]
GroupValues = Float[np.ndarray, " groups"]
Areas = tuple[GroupValues, GroupValues]  # ROC-AUC and average precision.
Counts = dict[str, Float[np.ndarray, "groups ..."]]  # Sums over rows, so groups can be added and subtracted.


def compute_metrics(predictions: Predictions, *, include_areas: bool = True) -> dict[str, float]:
    """Computes every metric over all rows. `include_areas` adds ROC-AUC and average precision, which need a sort."""
    metrics = compute_group_metrics(predictions, np.zeros(len(predictions), np.int64), 1, include_areas=include_areas)
    return {name: float(values[0]) for name, values in metrics.items()}


def compute_group_metrics(
    predictions: Predictions, groups: Groups, group_count: int, *, include_areas: bool = True
) -> dict[str, GroupValues]:
    """Computes every metric within each group."""
    areas = [_compute_group_areas(*task, groups, group_count) for task in _binarize(predictions) if include_areas]
    metrics = _derive_metrics(count_outcomes(predictions, groups, group_count), areas)
    if predictions.class_values is None:
        return metrics
    cells = groups, predictions.labels, predictions.predicted_labels
    return _compute_ordinal_metrics(predictions.class_values, cells, np.ones(len(groups)), group_count) | metrics


def compute_leave_one_out_metrics(
    predictions: Predictions, groups: Groups, group_count: int, *, include_areas: bool = True
) -> dict[str, GroupValues]:
    """Computes every metric with each group left out in turn."""
    areas = [_compute_left_out_areas(*task, groups, group_count) for task in _binarize(predictions) if include_areas]
    counts = count_outcomes(predictions, groups, group_count)
    metrics = _derive_metrics({name: sums.sum(0) - sums for name, sums in counts.items()}, areas)
    if predictions.class_values is None:
        return metrics
    size = len(predictions.class_names)
    bins = (groups * size + predictions.labels) * size + predictions.predicted_labels
    confusion = np.bincount(bins, minlength=group_count * size**2).reshape(-1, size, size)
    remaining = confusion.sum(axis=0) - confusion
    cells = np.nonzero(remaining)
    return _compute_ordinal_metrics(predictions.class_values, cells, remaining[cells], group_count) | metrics


def count_outcomes(predictions: Predictions, groups: Groups, group_count: int) -> Counts:
    """Computes each group's sufficient statistics for all metrics but the two areas."""
    labels, predicted, probabilities = predictions.labels, predictions.predicted_labels, predictions.probabilities
    class_count = len(predictions.class_names)

    def sum_bins(bins: np.ndarray, bin_count: int, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(groups * bin_count + bins, weights, group_count * bin_count).reshape(-1, bin_count)

    label_probability = probabilities[np.arange(len(labels)), labels]
    squared_error = (1 - label_probability) ** 2
    if predictions.is_binary:
        confidence, outcome = probabilities[:, 1], labels == 1
    else:
        confidence, outcome = probabilities.max(axis=1), predicted == labels
        squared_error += np.einsum("rc,rc->r", probabilities, probabilities) - label_probability**2
    bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], confidence)
    return {
        "support": sum_bins(labels, class_count),
        "predicted": sum_bins(predicted, class_count),
        "correct": sum_bins(labels, class_count, predicted == labels),
        "squared_error": np.bincount(groups, squared_error, group_count),
        "log_loss": np.bincount(groups, -np.log(np.maximum(label_probability, np.finfo(float).eps)), group_count),
        "bin_examples": sum_bins(bins, CALIBRATION_BINS),
        "bin_confidence": sum_bins(bins, CALIBRATION_BINS, confidence),
        "bin_outcome": sum_bins(bins, CALIBRATION_BINS, outcome),
    }


def compute_class_metrics(counts: Counts) -> dict[str, Float[np.ndarray, "groups classes"]]:
    support, predicted, correct = counts["support"], counts["predicted"], counts["correct"]
    return {
        "precision": _divide(correct, predicted),
        "recall": _divide(correct, support),
        "f1": _divide(2 * correct, support + predicted),
    }


def compute_confusion_matrix(predictions: Predictions) -> Int[np.ndarray, "label predicted"]:
    size = len(predictions.class_names)
    return np.bincount(predictions.labels * size + predictions.predicted_labels, minlength=size**2).reshape(size, -1)


def compute_roc_curve(targets: Targets, scores: Scores) -> Float[np.ndarray, "2 points"]:
    """Returns the false and the true positive rates. Both classes must occur in `targets`."""
    _, ranks = np.unique(-scores, return_inverse=True)
    return np.array([np.r_[0, np.bincount(ranks, mask).cumsum()] / mask.sum() for mask in (~targets, targets)])


def explain_undefined_metric(metric: str, class_names: tuple[str, ...], support: Int[np.ndarray, " classes"]) -> str:
    if not support.any():
        return "there are no examples"
    if metric == "spearman" and np.count_nonzero(support) > 1:
        return "every example was predicted as one class"
    if metric == "precision":
        return f"no example was predicted {class_names[1]}"
    return f"every example is {class_names[support.argmax()]}"


def _derive_metrics(counts: Counts, class_areas: list[Areas]) -> dict[str, GroupValues]:
    example_count, is_binary = counts["support"].sum(axis=1), counts["support"].shape[1] == 2
    by_class = compute_class_metrics(counts)
    is_present = counts["support"] + counts["predicted"] > 0
    has_several_classes = (counts["support"] > 0).sum(axis=1) > 1
    mean_areas = (_average_defined(np.stack(area, axis=1)) for area in zip(*class_areas, strict=True))
    return {
        "accuracy": _divide(counts["correct"].sum(axis=1), example_count),
        "balanced_accuracy": np.where(has_several_classes, _average_defined(by_class["recall"]), np.nan),
        **{
            name: values[:, 1] if is_binary else _average_macro(values, is_present) for name, values in by_class.items()
        },
        **dict(zip(("roc_auc", "average_precision"), mean_areas, strict=bool(class_areas))),
        **({"positive_rate": _divide(counts["predicted"][:, 1], example_count)} if is_binary else {}),
        "brier": _divide(counts["squared_error"], example_count),
        "log_loss": _divide(counts["log_loss"], example_count),
        "ece": _divide(np.abs(counts["bin_confidence"] - counts["bin_outcome"]).sum(axis=1), example_count),
    }


def _compute_ordinal_metrics(
    class_values: tuple[float, ...], cells: tuple[np.ndarray, ...], counts: np.ndarray, group_count: int
) -> dict[str, GroupValues]:
    """Takes sparse confusion matrices: `cells` holds the group, the label and the predicted label of each count."""
    (groups, labels, predicted), values, size = cells, np.array(class_values), len(class_values)

    def sum_groups(terms: np.ndarray) -> GroupValues:
        return np.bincount(groups, counts * terms, group_count)

    marginals = np.stack([np.bincount(groups * size + side, counts, group_count * size) for side in cells[1:]])
    marginals = marginals.reshape(2, group_count, size)
    total, errors = marginals[0].sum(axis=1), values[labels] - values[predicted]
    chance_error = _divide(((marginals[0] @ np.subtract.outer(values, values) ** 2) * marginals[1]).sum(axis=1), total)
    ranks = marginals.cumsum(axis=2) - (marginals + total[:, None]) / 2  # Centered, and averaged over ties.
    rank_norm = np.sqrt((marginals * ranks**2).sum(axis=2).prod(axis=0))
    return {
        "mae": _divide(sum_groups(np.abs(errors)), total),
        "quadratic_kappa": 1 - _divide(sum_groups(errors**2), chance_error),
        "spearman": _divide(sum_groups(ranks[0, groups, labels] * ranks[1, groups, predicted]), rank_norm).clip(-1, 1),
    }


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _average_defined(values: Float[np.ndarray, "groups classes"]) -> GroupValues:
    return _divide(np.nansum(values, axis=1), np.isfinite(values).sum(axis=1))


def _average_macro(values: Float[np.ndarray, "groups classes"], is_present: np.ndarray) -> GroupValues:
    """As in scikit-learn: the mean over the classes in the labels or the predictions, counting NaN as 0."""
    return _divide(np.nansum(values, axis=1), is_present.sum(axis=1))


def _binarize(predictions: Predictions) -> list[tuple[Targets, Scores]]:
    """Returns the one-vs-rest tasks: only that of the positive class if there are two classes."""
    classes = [1] if predictions.is_binary else range(len(predictions.class_names))
    return [(predictions.labels == index, predictions.probabilities[:, index]) for index in classes]


def _compute_group_areas(targets: Targets, scores: Scores, groups: Groups, group_count: int) -> Areas:
    thresholds, bins = np.unique(-scores, return_inverse=True)
    bin_groups = np.zeros(len(thresholds), np.int64)
    if group_count > 1:
        keys, bins = np.unique(groups * len(thresholds) + bins, return_inverse=True)
        bin_groups = keys // len(thresholds)
    return _integrate_areas(bin_groups, np.bincount(bins, targets), np.bincount(bins, ~targets), group_count)


def _compute_left_out_areas(targets: Targets, scores: Scores, groups: Groups, group_count: int) -> Areas:
    thresholds = np.sort(-scores)[:: 1 + len(scores) // JACKKNIFE_THRESHOLDS]
    bin_count = len(thresholds) + 1
    bins = groups * bin_count + np.searchsorted(thresholds, -scores)
    counts = (np.bincount(bins, mask, group_count * bin_count).reshape(-1, bin_count) for mask in (targets, ~targets))
    positives, negatives = ((count.sum(axis=0) - count).ravel() for count in counts)
    return _integrate_areas(np.repeat(np.arange(group_count), bin_count), positives, negatives, group_count)


def _integrate_areas(groups: np.ndarray, positives: np.ndarray, negatives: np.ndarray, group_count: int) -> Areas:
    """Takes the counts at each threshold, ordered by group and then by descending score."""
    positive_total, negative_total = (np.bincount(groups, counts, group_count) for counts in (positives, negatives))
    true_positives = positives.cumsum() - (positive_total.cumsum() - positive_total)[groups]
    false_positives = negatives.cumsum() - (negative_total.cumsum() - negative_total)[groups]
    concordant_pairs = np.bincount(groups, negatives * (true_positives - positives / 2), group_count)
    precisions = positives * true_positives / np.maximum(true_positives + false_positives, 1)
    divisor = np.where((positive_total > 0) & (negative_total > 0), positive_total, np.nan)
    return concordant_pairs / (divisor * negative_total), np.bincount(groups, precisions, group_count) / divisor
