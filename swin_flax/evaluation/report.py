"""The self-contained HTML report. Importing it loads Matplotlib, which takes half a second."""

import base64
import collections
import dataclasses
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from swin_flax.evaluation import metrics, tables
from swin_flax.evaluation.analysis import Evaluation
from swin_flax.evaluation.fairness import Fairness
from swin_flax.evaluation.predictions import ID_COLUMNS, Predictions

CARD_METRICS = ("accuracy", "precision", "recall", "f1", "roc_auc", "average_precision")
ORDINAL_CARD_METRICS = (*metrics.ORDINAL_METRICS, "accuracy", "f1", "roc_auc")
MAX_CURVE_POINTS = 500
MAX_CURVES = 10
MAX_MISCLASSIFICATIONS = 12
_MAX_RANKED_ERRORS = 5000
# Two errors of one subject and label are near-duplicates within this many frames, or from this pixel correlation on.
_MIN_FRAME_DISTANCE = 90
_MAX_CORRELATION = 0.85
_PLOT_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "swin_flax",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
Curves = dict[str, Any]  # Legend label -> (x values, y values).


@dataclasses.dataclass(frozen=True)
class Misclassification:
    row: int
    label: str
    predicted_label: str
    confidence: float
    location: str
    images: dict[str, bytes] = dataclasses.field(default_factory=dict)  # Caption -> JPEG.


def select_misclassifications(
    predictions: Predictions, read_thumbnail: Callable[[int], np.ndarray] | None = None
) -> list[Misclassification]:
    """Selects the most confident errors, round-robin over subjects, and skips near-duplicates.

    Of ordinal errors, those that miss by the most classes come first.

    Args:
        predictions: The evaluated rows.
        read_thumbnail: Returns a row's pixels as a vector of zero mean and unit norm, if the images are available.
    """

    def is_duplicate(row: int, other: int) -> bool:
        if predictions.labels[row] != predictions.labels[other]:
            return False
        (source, other_source), frames = ([predictions.get_cell(name, i) for i in (row, other)] for name in ID_COLUMNS)
        numbers = [int(match[0]) for frame in frames if (match := re.match(r"[0-9]{1,18}", frame))]
        if source == other_source and len(numbers) == 2 and abs(numbers[0] - numbers[1]) < _MIN_FRAME_DISTANCE:
            return True
        return read_thumbnail is not None and read_thumbnail(row) @ read_thumbnail(other) >= _MAX_CORRELATION

    def skip_duplicates(rows: list[int]) -> Iterator[int]:
        selected: list[int] = []
        for row in rows:
            if not any(is_duplicate(row, other) for other in selected):
                selected.append(row)
                yield row

    severity = predictions.probabilities.max(axis=1)
    if predictions.class_values:
        severity += np.abs(predictions.predicted_labels - predictions.labels)
    error_rows = np.flatnonzero(predictions.predicted_labels != predictions.labels)
    rows_by_subject = collections.defaultdict(list)
    for row in error_rows[np.argsort(-severity[error_rows], kind="stable")[:_MAX_RANKED_ERRORS]].tolist():
        rows_by_subject[predictions.get_cell("subject", row)].append(row)
    rounds = itertools.zip_longest(*map(skip_duplicates, rows_by_subject.values()))
    interleaved = (row for row in itertools.chain.from_iterable(rounds) if row is not None)
    rows = sorted(itertools.islice(interleaved, MAX_MISCLASSIFICATIONS), key=lambda row: -severity[row])
    return [_describe_misclassification(predictions, row) for row in rows]


def render_report(
    evaluation: Evaluation,
    misclassifications: Sequence[Misclassification] | None = None,
    history: Sequence[dict[str, Any]] = (),
) -> str:
    """Renders the report.

    Args:
        evaluation: The results to show.
        misclassifications: The errors to list. By default, those of `select_misclassifications`, without images.
        history: The rows of the training log, for the training curves.
    """
    predictions, binary = evaluation.predictions, evaluation.binary
    return render_template(
        "evaluation/report.html.jinja",
        provenance=evaluation.provenance,
        description=tables.format_description(evaluation),
        overview=_build_overview(evaluation),
        binary=binary and _build_overview(binary),
        is_ordinal=predictions.class_values is not None,
        training={name: svg for name in ("loss", "accuracy") if (svg := _plot_history(history, name))},
        fairness=(tables.build_binary_tables(evaluation) or tables.build_tables(evaluation))[1],
        no_fairness_reason=tables.explain_missing_fairness(binary or evaluation),
        group_tables=tables.build_tables(evaluation)[4:],
        misclassifications=misclassifications or select_misclassifications(predictions),
    )


def render_template(name: str, **context: Any) -> str:
    """Renders the template at `name`, a path in the package `swin_flax`, with all text escaped."""
    loader = jinja2.PackageLoader("swin_flax", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template(name).render(context)


def _build_overview(evaluation: Evaluation) -> dict[str, Any]:
    """Returns the template's headline metrics, confusion matrix and plots."""
    headline, _, confusion, *_ = tables.build_tables(evaluation)
    cells = dict(zip(evaluation.overall.estimates, headline.rows, strict=True))
    card_metrics = ORDINAL_CARD_METRICS if evaluation.predictions.class_values else CARD_METRICS
    return {
        "class_names": evaluation.predictions.class_names,
        "cards": [cells[name] for name in card_metrics],
        "other_metrics": [row for name, row in cells.items() if name not in card_metrics],
        "notes": headline.notes,
        "confusion": confusion,
        "roc": _plot_roc(evaluation.predictions, evaluation.fairness),
        "reliability": _plot_reliability(evaluation),
    }


def _describe_misclassification(predictions: Predictions, row: int) -> Misclassification:
    source, frame, subject = (predictions.get_cell(name, row) for name in ("source", "frame", "subject"))
    parts = [source or f"example {row + 1:,}", frame.strip("0") and f"frame {frame}", subject and f"subject {subject}"]
    label, predicted = predictions.labels[row], predictions.predicted_labels[row]
    names, confidence = predictions.class_names, float(predictions.probabilities[row, predicted])
    return Misclassification(row, names[label], names[predicted], confidence, ", ".join(filter(None, parts)))


def _plot_roc(predictions: Predictions, fairness: Fairness) -> bytes | None:
    """Plots one curve for each sensitive group if there are two classes, and one-vs-rest curves otherwise."""
    labels, probabilities = predictions.labels, predictions.probabilities
    if predictions.is_binary:
        names = list(fairness.groups)[: MAX_CURVES - 1]
        groups = {name: predictions.find_rows(fairness.attribute, name) for name in names}
        tasks = {"(all)" if "all" in names else "all": (labels == 1, probabilities[:, 1])}
        tasks |= {name: (labels[rows] == 1, probabilities[rows, 1]) for name, rows in groups.items()}
    else:
        class_names = predictions.class_names[:MAX_CURVES]
        tasks = {name: (labels == index, probabilities[:, index]) for index, name in enumerate(class_names)}
    curves: Curves = {}
    for name, (targets, scores) in tasks.items():
        if targets.any() and not targets.all():
            rates = metrics.compute_roc_curve(targets, scores)
            curves[name] = rates[:, np.unique(np.searchsorted(rates.sum(axis=0), np.linspace(0, 2, MAX_CURVE_POINTS)))]
    return _plot_curves(curves, "False positive rate", "True positive rate", unit_square=True) if curves else None


def _plot_reliability(evaluation: Evaluation) -> bytes:
    sizes, *curve = np.array(evaluation.calibration).T
    is_binary = evaluation.predictions.is_binary
    labels = ("Predicted probability", "Fraction of positives") if is_binary else ("Confidence", "Accuracy")
    return _plot_curves({"": curve}, *labels, unit_square=True, marker_sizes=12 + 160 * sizes / sizes.max())


def _plot_history(history: Sequence[dict[str, Any]], metric: str) -> bytes | None:
    curves: Curves = {}
    for split in ("train", "validation"):
        key = f"{split}/{metric}"
        if points := [(row["step"], row[key]) for row in history if row.get(key) is not None]:
            curves[split] = np.array(points[:: 1 + len(points) // MAX_CURVE_POINTS]).T
    return _plot_curves(curves, "Step", metric.capitalize()) if curves else None


def _plot_curves(
    curves: Curves, x_label: str, y_label: str, unit_square: bool = False, marker_sizes: np.ndarray | None = None
) -> bytes:
    """Returns an SVG image."""

    def draw_curves(axes: Axes) -> None:
        if unit_square:
            axes.plot([0, 1], [0, 1], color="0.6", linestyle=":", linewidth=1)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        # ROC curves often overlap, and dashes keep the lower one visible.
        line_styles = itertools.cycle(("-", "--", "-.") if unit_square else ("-",))
        lines = [
            axes.plot(xs, ys, linestyle=next(line_styles), marker="." if len(xs) < 30 and not unit_square else "")[0]
            for xs, ys in curves.values()
        ]
        if marker_sizes is not None:
            axes.scatter(curves[""][0], curves[""][1], s=marker_sizes)
        else:
            names = ["".join(filter(str.isprintable, name))[:24] for name in curves]
            axes.legend(lines, names, loc="lower right" if unit_square else "best")

    return render_svg(draw_curves, x_label, y_label)


def render_svg(draw: Callable[[Axes], None], x_label: str, y_label: str) -> bytes:
    """Returns the SVG image of what `draw` plots, in the reports' style."""
    with matplotlib.rc_context(_PLOT_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser renders the text with its own fonts.
        figure = Figure((4.2, 3.3), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        draw(axes)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return svg.getvalue()
