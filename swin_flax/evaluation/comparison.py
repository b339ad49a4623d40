"""A paired comparison of two groups of runs on the same examples, and its output files."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath
from scipy import special

from input_pipeline.datasets.dataset import normalize_subject_id
from input_pipeline.preparation.options import count_usable_cores
from swin_flax.core.conditions import GENDER
from swin_flax.core.errors import UserError
from swin_flax.core.files import write_json
from swin_flax.evaluation import analysis, fairness, intervals, outputs, tables
from swin_flax.evaluation.aggregation import aggregate_predictions
from swin_flax.evaluation.intervals import Estimate, Variance
from swin_flax.evaluation.metrics import ORDINAL_METRICS, compute_metrics
from swin_flax.evaluation.ordinal import binarize_predictions, order_predictions
from swin_flax.evaluation.predictions import PREDICTIONS_FILE, Column, Predictions

COMPARISON_FILE = "comparison.json"
METRICS = ("accuracy", "balanced_accuracy", "precision", "recall", "f1", "roc_auc", "average_precision", "brier")
_VERDICT_TEXTS = {
    "better": "The candidate is better",
    "worse": "The candidate is worse",
    "no_clear_difference": "No clear difference",
    "undecidable": "This data cannot tell which is better",
}


@dataclasses.dataclass(frozen=True)
class MetricChange:
    """A metric's mean over each side's runs, and candidate minus baseline."""

    baseline: float | None
    candidate: float | None
    difference: Estimate
    p_value: float | None = None


@dataclasses.dataclass(frozen=True)
class Comparison:
    overall: dict[str, MetricChange]
    by_group: dict[str, MetricChange]  # `primary_metric` in each group of the sensitive attribute.
    fairness: dict[str, MetricChange]
    primary_metric: str = "accuracy"

    @property
    def verdict(self) -> str:
        """Depends on `primary_metric` alone: choosing the best of many metrics would find gains by chance."""
        interval = self.overall[self.primary_metric].difference.interval
        if interval is None:
            return "undecidable"
        low, high = (-interval[1], -interval[0]) if self.primary_metric == "mae" else interval
        return "better" if low > 0 else "worse" if high < 0 else "no_clear_difference"


class _PairedMetrics:
    """The metrics and jackknife replicates of paired `runs`, of which the first `baseline_count` are the baseline."""

    def __init__(self, runs: Sequence[Predictions], baseline_count: int, *, include_areas: bool) -> None:
        self._runs, self._baseline_count = runs, baseline_count
        with ThreadPoolExecutor(count_usable_cores()) as pool:  # NumPy's sorts and sums release the GIL.
            metrics = pool.map(lambda run: compute_metrics(run, include_areas=include_areas), runs)
            self._jackknife = jackknife = intervals.build_jackknife(runs[0])
            replicates = pool.map(
                lambda run: jackknife.compute_replicates(run, include_areas=include_areas),
                [] if jackknife.no_interval_reason else runs,
            )
        self.metrics, self._replicates = list(metrics), list(replicates)

    def _split_sides(self, run_values: Sequence[Any]) -> list[np.ndarray]:
        return np.split(np.array(run_values), [self._baseline_count])

    def estimate_change(self, metric: str) -> MetricChange:
        sides = self._split_sides([run[metric] for run in self.metrics])
        change = _compare_means(*sides)
        if (difference := change.difference.value) is None:
            return change
        if reason := self._jackknife.no_interval_reason:
            return dataclasses.replace(change, difference=Estimate(difference, reason=reason))
        baseline, candidate = (side.mean(0) for side in self._split_sides([run[metric] for run in self._replicates]))
        if not np.isfinite(candidate - baseline).all():
            return dataclasses.replace(change, difference=Estimate(difference, reason=intervals.UNDEFINED_REPLICATE))
        variance = self._jackknife.compute_variance(candidate - baseline)
        if metric in ("accuracy", "mae"):
            # A few subjects can agree by chance, so the variance of independent examples is a lower bound.
            errors = self._split_sides([_compute_row_errors(run, metric) for run in self._runs])
            row_differences = errors[1].mean(0) - errors[0].mean(0)
            variance = variance._replace(value=max(variance.value, float(row_differences.var()) / len(row_differences)))
        seed_variances = [Variance(side.var(ddof=1) / len(side), len(side) - 1) for side in sides if len(side) > 1]
        variance = intervals.sum_variances([variance, *seed_variances])
        if variance.value == 0:
            difference = round(difference, 12)  # Means of the same values in another order differ by rounding error.
            margin, p_value = 0.0, float(difference == 0)
        else:
            standard_error = math.sqrt(variance.value)
            margin = variance.t_quantile * standard_error
            p_value = float(2 * special.stdtr(variance.degrees_of_freedom, -abs(difference) / standard_error))
        estimate = Estimate(difference, (difference - margin, difference + margin))
        return dataclasses.replace(change, difference=estimate, p_value=p_value)


def compare_runs(
    baseline: Sequence[Predictions], candidate: Sequence[Predictions], sensitive: str = GENDER
) -> Comparison:
    """Compares two sides, each with one run for each seed. The runs must come from `pair_runs`."""
    runs = [*baseline, *candidate]
    is_ordinal, group_names = runs[0].class_values is not None, fairness.list_compared_groups(runs[0], sensitive)
    primary_metric = "mae" if is_ordinal else "accuracy"
    overall = _PairedMetrics(runs, len(baseline), include_areas=True)
    by_group = {
        name: _PairedMetrics([run.select_rows(rows) for run in runs], len(baseline), include_areas=False)
        for name in group_names
        if len(rows := runs[0].find_rows(sensitive, name))
    }

    def get_rates(group_name: str, run_index: int) -> dict[str, Estimate]:
        metrics = by_group[group_name].metrics[run_index] if group_name in by_group else {}
        values = {rate: metrics.get(name, math.nan) for rate, name in fairness.GROUP_RATES.items()}
        return {rate: Estimate(None if math.isnan(value) else value) for rate, value in values.items()}

    gaps = [
        fairness.compute_fairness_gaps(sensitive, [get_rates(name, index) for name in group_names])
        for index in range(len(runs))
    ]
    return Comparison(
        overall={name: overall.estimate_change(name) for name in ORDINAL_METRICS * is_ordinal + METRICS},
        by_group={name: paired.estimate_change(primary_metric) for name, paired in by_group.items()},
        fairness={
            name: _compare_means(*np.split(np.array([run[name].value for run in gaps], float), [len(baseline)]))
            for name in gaps[0]
            if by_group and runs[0].is_binary
        },
        primary_metric=primary_metric,
    )


def pair_runs(runs: dict[str, Predictions]) -> dict[str, Predictions]:
    """Puts the rows of all `runs` in one order, and gives each run the union of their columns.

    Raises:
        UserError: The runs differ in their examples, classes or labels.
    """
    keys = [key for key in ("subject", "source", "frame") if all(key in run.columns for run in runs.values())]
    # Runs on the same shards are in one order already.
    if any(_find_mismatch(first, second, keys) for first, second in itertools.pairwise(runs.values())):
        runs = {name: _sort_rows(run, keys) for name, run in runs.items()}
    (first_name, first_run), *_ = runs.items()
    columns = dict[str, Column]()
    for name, run in runs.items():
        if mismatch := _find_mismatch(first_run, run, keys):
            raise UserError(
                f"{first_name} and {name} cannot be paired: {mismatch}. "
                "Evaluate every model on the same split of the same shards, and compare those results."
            )
        columns = run.columns | columns
    return {name: dataclasses.replace(run, columns=columns) for name, run in runs.items()}


def write_comparison(
    baseline: Sequence[str],
    candidate: Sequence[str],
    output_directory: epath.PathLike,
    positive: str | None = None,
    options: analysis.AnalysisOptions = analysis.DEFAULT_OPTIONS,
) -> str:
    """Compares two sides, writes comparison.json and its table, and returns the terminal summary.

    Args:
        baseline: A workdir, an output directory of `evaluate` or a predictions file, for each seed.
        candidate: The same, for the other side.
        output_directory: An earlier comparison in it is replaced.
        positive: As in `read_predictions`.
        options: The sensitive attribute, the class order, the binary view and the aggregation.
    """
    directory, names = epath.Path(output_directory), list(dict.fromkeys([*baseline, *candidate]))
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        results = list(pool.map(lambda name: outputs.read_results(_find_predictions(name), positive), names))
    runs = {name: aggregate_predictions(run, options.aggregate) for name, (run, _) in zip(names, results, strict=True)}
    runs = pair_runs(_share_class_order(runs, options))
    _, sensitive, first_positive = analysis.prepare_predictions(runs[names[0]], options)
    sides = _select_distinct_runs(baseline, runs), _select_distinct_runs(candidate, runs)
    comparison = compare_runs(*sides, sensitive)
    rows, measurements = _build_comparison_rows(comparison, sensitive), _serialize_comparison(comparison, sensitive)
    if first_positive is not None:
        binary_baseline, binary_candidate = (
            [binarize_predictions(run, first_positive) for run in side] for side in sides
        )
        binary = compare_runs(binary_baseline, binary_candidate, sensitive)
        rows += _build_comparison_rows(binary, sensitive, f"{binary_baseline[0].class_names[1]}: ")
        measurements["binary"] = _serialize_comparison(binary, sensitive)
    example_count, jackknife = len(runs[names[0]]), intervals.build_jackknife(runs[names[0]])
    inherited = {notice.title: notice for _, provenance in results for notice in provenance.notices}
    notices = list(inherited.values())
    for name, run in runs.items():
        notices += [dataclasses.replace(item, text=f"{name}: {item.text}") for item in analysis.check_class_order(run)]
    notices = [*analysis.sort_notices(notices), *analysis.check_subject_count(jackknife)]
    if min(len(baseline), len(candidate)) == 1:
        text = "The intervals exclude that side's variance over seeds. Give three or more runs a side."
        notices.append(analysis.Notice("one_seed", "note", "A side has one run", text))
    header, verdict = ("Metric", "Baseline", "Candidate", "Difference", "p"), _format_verdict(comparison)
    table = tables.ResultTable(
        "comparison", "Means over runs, with 95% intervals over subjects and seeds", header, rows
    )
    index = {
        "format_version": outputs.FORMAT_VERSION,
        "notices": outputs.serialize_notices(notices),
        "summary": verdict,
        "examples": example_count,
        "subjects": jackknife.subject_count or None,
        "interval_level": intervals.CONFIDENCE_LEVEL,
        "sensitive": sensitive,
        **measurements,
        "baseline": {name: runs[name].accuracy for name in baseline},
        "candidate": {name: runs[name].accuracy for name in candidate},
    }
    with outputs.open_output_directory(directory, COMPARISON_FILE, ("comparison.csv", "comparison.tex")):
        files = [COMPARISON_FILE, *tables.write_tables(directory, [table], notices)]
        write_json(directory / COMPARISON_FILE, index | {"files": files})
    scope = f"Runs: {len(baseline)} baseline, {len(candidate)} candidate, on {example_count:,} examples"
    scope += f" of {jackknife.subject_count:,} subjects." if jackknife.subject_count > 1 else "."
    return tables.format_summary(notices, f"{verdict}\n{scope}", table.to_text(), f"Results: {directory}")


def _find_predictions(run: str) -> epath.Path:
    """Returns the argument of `read_results` for a workdir, an output directory or a file."""
    path = epath.Path(run)
    if not path.is_dir():
        return path
    for directory in (path / "eval", path):
        if (directory / PREDICTIONS_FILE).exists():
            return directory
    if (path / outputs.METRICS_FILE).exists():
        raise UserError(f"No predictions at {run}. If `evaluate --predictions` wrote it, give that CSV file instead.")
    raise UserError(
        f"No predictions at {run}. Let its training finish, or run "
        f"`swin-flax evaluate --model {run} --data DIR --output {path / 'eval'}`."
    )


def _select_distinct_runs(names: Sequence[str], runs: dict[str, Predictions]) -> list[Predictions]:
    for first, second in itertools.combinations(names, 2):
        probabilities = runs[first].probabilities
        is_equal = np.array_equal(probabilities, runs[second].probabilities)
        # Runs whose probabilities are only 0 and 1 can agree by chance.
        if first == second or (is_equal and len(np.unique(probabilities)) > 2):
            raise UserError(
                f"{first} and {second} hold the same predictions, which would understate the variance over seeds. "
                "List each run once, and train each with its own seed."
            )
    return [runs[name] for name in names]


def _sort_rows(run: Predictions, keys: list[str]) -> Predictions:
    # A spreadsheet may have saved one of the files, and turned 007 into 7.
    normalized = {key: run.columns[key].map_values(str if key == "source" else normalize_subject_id) for key in keys}
    run = dataclasses.replace(run, columns=run.columns | normalized)
    return run.select_rows(np.lexsort([run.columns[key].codes for key in keys])) if keys else run


def _find_mismatch(first: Predictions, second: Predictions, keys: list[str]) -> str | None:
    if len(first) != len(second):
        return f"one has {len(first):,} examples and the other {len(second):,}"
    if first.class_names != second.class_names and not (first.is_binary and second.is_binary):
        return "their classes differ"
    if first.class_values != second.class_values:
        return "their classes have different values"
    for key in keys:
        column, other = first.columns[key], second.columns[key]
        if column.values != other.values or not np.array_equal(column.codes, other.codes):
            return f"their {key} columns name different examples"
    return None if np.array_equal(first.labels, second.labels) else "they give the same examples different labels"


def _compute_row_errors(run: Predictions, metric: str) -> np.ndarray:
    if metric == "accuracy":
        return run.predicted_labels != run.labels
    values = np.array(run.class_values)
    return np.abs(values[run.predicted_labels] - values[run.labels])


def _share_class_order(runs: dict[str, Predictions], options: analysis.AnalysisOptions) -> dict[str, Predictions]:
    """Makes every run ordinal if `options` asks for it or one run is, since an external file stores no order."""
    reference = next((run for run in runs.values() if run.class_values), None)
    if reference is None and not options.requires_order:
        return runs
    classes = options.classes or (reference.class_names if reference else None)
    ordered = {
        name: order_predictions(run, options.classes if run.class_values else classes) for name, run in runs.items()
    }
    if reference is None or options.classes:
        return ordered
    return {
        name: run if runs[name].class_values else dataclasses.replace(run, class_values=reference.class_values)
        for name, run in ordered.items()
    }


def _compare_means(baseline: np.ndarray, candidate: np.ndarray) -> MetricChange:
    before, after = (None if math.isnan(side.mean()) else float(side.mean()) for side in (baseline, candidate))
    if before is None or after is None:
        return MetricChange(before, after, Estimate(None, reason="the metric is undefined for at least one run"))
    return MetricChange(before, after, Estimate(after - before))


def _serialize_changes(changes: dict[str, MetricChange]) -> dict[str, Any]:
    return {
        name: {
            "baseline": change.baseline,
            "candidate": change.candidate,
            "difference": change.difference.value,
            "interval": change.difference.interval,
            "p_value": change.p_value,
            "reason": change.difference.reason,
        }
        for name, change in changes.items()
    }


def _serialize_comparison(comparison: Comparison, sensitive: str) -> dict[str, Any]:
    return {
        "verdict": comparison.verdict,
        "verdict_metric": comparison.primary_metric,
        "metrics": _serialize_changes(comparison.overall),
        f"{comparison.primary_metric}_by_{sensitive}": _serialize_changes(comparison.by_group),
        "fairness": _serialize_changes(comparison.fairness),
    }


def _format_verdict(comparison: Comparison) -> str:
    difference = comparison.overall[comparison.primary_metric].difference
    assert difference.value is not None
    name, scale, unit = ("MAE", 1, "") if comparison.primary_metric == "mae" else ("accuracy", 100, " points")
    text = f"{_VERDICT_TEXTS[comparison.verdict]}: {name} changes by {scale * difference.value:+.2f}{unit}"
    if difference.interval is None:
        return f"{text}; {difference.reason}."
    return f"{text} (95% interval {scale * difference.interval[0]:+.2f} to {scale * difference.interval[1]:+.2f})."


def _build_comparison_rows(comparison: Comparison, sensitive: str, prefix: str = "") -> list[list[tables.Cell]]:
    def build_row(title: str, metric: str, change: MetricChange) -> list[tables.Cell]:
        means = [tables.build_metric_cell(metric, Estimate(mean)) for mean in (change.baseline, change.candidate)]
        p_value = "" if change.p_value is None else tables.EstimateCell(Estimate(change.p_value), ".2g")
        return [prefix + title, *means, tables.EstimateCell(change.difference, f"+{means[0].format_spec}"), p_value]

    rows = [build_row(tables.format_metric_name(name), name, change) for name, change in comparison.overall.items()]
    metric = comparison.primary_metric
    group_title = f"{tables.format_metric_name(metric)}, " + f"{sensitive} = " * (sensitive != GENDER)
    rows += [build_row(group_title + name, metric, change) for name, change in comparison.by_group.items()]
    return rows + [build_row(name.upper(), name, change) for name, change in comparison.fairness.items()]
