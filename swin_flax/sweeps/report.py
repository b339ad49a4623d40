"""A sweep's results as CSV and Markdown, with the gain from conditioning (paper 1, Figure 7)."""

import collections
import io
import re
import statistics
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath
from matplotlib.figure import Figure
from tabulate import tabulate

from swin_flax.core.files import write_atomically
from swin_flax.core.table_writing import write_table
from swin_flax.sweeps.candidates import serialize_identity
from swin_flax.sweeps.pooling import POOLED_DIRECTORY, write_pooled_evaluations
from swin_flax.sweeps.runner import CandidateResult

MAX_PLOT_INCHES = 200
# CSV column -> its Markdown title, its path in a run's result, and the scale and decimals that Markdown shows.
_COLUMNS = {
    "parameters": ("Parameters (M)", ("parameters",), 1e-6, 2),
    "size_mb": ("Size (MB)", ("size_mb",), 1, 1),
    "latency_ms": ("Latency (ms)", ("latency_ms",), 1, 2),
    "validation_accuracy": ("Validation accuracy", ("validation", "accuracy"), 100, 2),
    **{name: (name.title(), ("metrics", name), 100, 2) for name in ("precision", "recall", "f1", "accuracy")},
}
_CONSTANT_COLUMNS = ("parameters", "size_mb")  # They have no standard deviation.
_WITHOUT_CONDITIONING = {"model.conditioning": "none", "data.shuffle_gender": False}


class ConditioningGain(NamedTuple):
    label: str
    points: list[float]  # Percentage points of test accuracy, for each seed and fold.
    is_shuffled: bool


def write_sweep_report(workdir: epath.Path, results: Sequence[CandidateResult], best: CandidateResult | None) -> str:
    """Writes results.csv, results.md, ATTRIBUTE_gain.png and pooled/, and returns the Markdown."""
    csv_rows, markdown_rows, failures = [], [], []
    for result in results:
        is_best = best is not None and result.candidate.identity == best.candidate.identity
        errors = [f"{run.label}: {cause}" for run in result.runs if (cause := run.read_failure())]
        failures += errors
        aggregates = {name: _aggregate_column(result, name) for name in _COLUMNS}
        csv_rows.append(
            {"configuration": result.candidate.label, "selected": "yes" if is_best else "no"}
            | {"runs": result.finished_count, "failed": len(errors)}
            | {key: value for values in aggregates.values() for key, value in values.items()}
            | {"workdirs": " ".join(f"runs/{run.workdir.name}" for run in result.runs)}
        )
        label, cells = _escape_markdown(result.candidate.label), map(_format_cell, _COLUMNS, aggregates.values())
        progress = f"{result.finished_count}/{len(result.runs)}"
        markdown_rows.append([f"**{label}**" if is_best else label, progress, *cells])
    write_table(workdir / "results.csv", list(csv_rows[0]), (row.values() for row in csv_rows))

    header = ["Configuration", "Runs", *(title for title, *_ in _COLUMNS.values())]
    paragraphs = [
        _format_table(markdown_rows, header),
        "Scores are percentages, as mean ± standard deviation over seeds and folds. The last four are on the test "
        "split. The bold row was selected on validation accuracy alone.",
    ]
    metrics = [run_result["metrics"] for result in results for run_result in result.results if run_result]
    if titles := {f"{notice['title']}." for stored in metrics for notice in stored.get("notices", ())}:
        paragraphs.append(_format_list(sorted(titles)))
    if write_pooled_evaluations(workdir, results):
        paragraphs.append(f"`{POOLED_DIRECTORY}/` evaluates each configuration over all folds, for `compare`.")
    for attribute, gains in _compute_gains(results).items():
        file_name = re.sub(r"\W", "_", attribute)[:100] + "_gain.png"
        write_atomically(workdir / file_name, _plot_gains(attribute, gains))
        image = f"![Gain from {_escape_markdown(attribute)} for each configuration]({file_name})"
        paragraphs += [_format_gains(attribute, gains), image]
    if failures:
        paragraphs += ["Failed runs, which `--retry-failed` trains again:", _format_list(failures)]
    markdown = "\n\n".join(paragraphs)
    write_atomically(workdir / "results.md", markdown + "\n")
    return markdown


def _aggregate_column(result: CandidateResult, name: str) -> dict[str, float | None]:
    """Returns the CSV cells of one column: its mean and, unless it is constant, its standard deviation."""
    values = result.get_values(*_COLUMNS[name][1])
    if len(values) < result.finished_count:  # A mean over only the defined scores would hide collapsed runs.
        values = []
    std = {f"{name}_std": statistics.stdev(values) if len(values) > 1 else None}
    return {name: statistics.mean(values) if values else None} | ({} if name in _CONSTANT_COLUMNS else std)


def _format_cell(name: str, aggregates: dict[str, float | None]) -> str:
    *_, scale, decimals = _COLUMNS[name]
    return " ± ".join(f"{value * scale:.{decimals}f}" for value in aggregates.values() if value is not None) or "n/a"


def _format_table(rows: Sequence[Sequence[object]], header: Sequence[str]) -> str:
    return tabulate(rows, header, "pipe", disable_numparse=True, stralign="right", colalign=["left"])


def _format_list(items: Sequence[str]) -> str:
    return "\n".join(f"- {_escape_markdown(item)}" for item in items)


def _escape_markdown(text: str) -> str:
    """An underscore inside a word is not markup, and stays unescaped."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _compute_gains(results: Sequence[CandidateResult]) -> dict[str, list[ConditioningGain]]:
    """Pairs the configurations that differ only in conditioning, and groups the gains by `model.condition_on`."""
    by_identity, gains = {result.candidate.identity: result for result in results}, collections.defaultdict(list)
    for aware in by_identity.values():
        agnostic = by_identity.get(serialize_identity(aware.candidate.build_config(_WITHOUT_CONDITIONING)))
        if agnostic is None or agnostic is aware:
            continue
        pairs, config = zip(aware.results, agnostic.results, strict=True), aware.candidate.build_config()
        if points := [100 * (a["test"]["accuracy"] - b["test"]["accuracy"]) for a, b in pairs if a and b and a["test"]]:
            gain = ConditioningGain(aware.candidate.label, points, config.data.shuffle_gender)
            gains[config.model.condition_on].append(gain)
    return gains


def _format_gains(attribute: str, gains: Sequence[ConditioningGain]) -> str:
    """Formats a Markdown table of `gains`, and a summary of them."""
    name, rows, sentences = _escape_markdown(attribute), [], []
    for gain in gains:
        spread = f" ± {statistics.stdev(gain.points):.2f}" if len(gain.points) > 1 else ""
        mean = f"{statistics.fmean(gain.points):+.2f}{spread}"
        rows.append([_escape_markdown(gain.label), "shuffled" if gain.is_shuffled else "true", len(gain.points), mean])
    for is_shuffled, title in ((False, name.capitalize()), (True, f"Shuffled {name}")):
        if means := [statistics.fmean(gain.points) for gain in gains if gain.is_shuffled == is_shuffled]:
            sentences.append(
                f"{title} raised test accuracy in {sum(mean > 0 for mean in means)} of {len(means)} matched "
                f"configurations; the median change is {statistics.median(means):+.2f} points."
            )
    table = _format_table(rows, ["Configuration", name.capitalize(), "Pairs of runs", "Gain in test accuracy (points)"])
    return f"{table}\n\n{' '.join(sentences)} `swin-flax compare` gives an interval over subjects."


def _plot_gains(attribute: str, gains: Sequence[ConditioningGain]) -> bytes:
    labels = [textwrap.fill(gain.label, 70) for gain in gains]
    row_inches = 0.2 + 0.14 * max(label.count("\n") + 1 for label in labels)
    figure = Figure((10, min(MAX_PLOT_INCHES, 1 + row_inches * len(gains))), layout="constrained")
    axes = figure.add_subplot()
    axes.set_xlabel(f"Test accuracy with {attribute} minus without (points). Dots are single runs.", parse_math=False)
    colors = ["0.6" if gain.is_shuffled else "C0" for gain in gains]
    axes.barh(range(len(gains)), [statistics.fmean(gain.points) for gain in gains], 0.6, color=colors)
    for row, gain in enumerate(gains):
        axes.plot(gain.points, [row] * len(gain.points), "k.")
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(gains)), labels, fontsize=8, parse_math=False)
    axes.invert_yaxis()
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()
