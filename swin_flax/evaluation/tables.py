"""An evaluation's tables, and their rendering as terminal text, CSV and LaTeX."""

import dataclasses
import re
import textwrap
from collections.abc import Sequence

from etils import epath
from tabulate import tabulate

from swin_flax.core.conditions import GENDER
from swin_flax.core.errors import format_truncated_list
from swin_flax.core.files import write_atomically
from swin_flax.core.table_writing import write_table
from swin_flax.evaluation.analysis import Evaluation, Notice
from swin_flax.evaluation.intervals import Estimate, GroupResult
from swin_flax.evaluation.metrics import ORDINAL_METRICS, compute_confusion_matrix
from swin_flax.evaluation.predictions import UNNAMED_CLASSES

TEXT_WIDTH = 100
_TITLES = {
    "mae": "MAE",
    "roc_auc": "ROC-AUC",
    "positive_rate": "PPR",
    "brier": "Brier score",
    "ece": "Calibration error",
}
PERCENTAGE_METRICS = ("accuracy", "balanced_accuracy", "precision", "recall", "f1", "positive_rate")
GROUP_METRICS = ("accuracy", "precision", "recall", "f1", "roc_auc", "average_precision", "positive_rate", "brier")
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # At the start of a row, the preceding \\ would parse [ and * as its own arguments.
    | {character: "{" + character + "}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


@dataclasses.dataclass(frozen=True)
class EstimateCell:
    """An estimate with its display format. CSV files get the unformatted value."""

    estimate: Estimate
    format_spec: str = ".3f"

    @property
    def value(self) -> str:
        return "n/a" if self.estimate.value is None else format(self.estimate.value, self.format_spec)

    @property
    def interval(self) -> str:
        bounds, spec = self.estimate.interval, self.format_spec
        return f"[{bounds[0]:{spec}}, {bounds[1]:{spec}}]".replace("%", "") if bounds else ""

    def __str__(self) -> str:
        return f"{self.value} {self.interval}".strip()


Cell = str | int | EstimateCell


@dataclasses.dataclass(frozen=True)
class ResultTable:
    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    @property
    def notes(self) -> list[str]:
        """The distinct reasons for missing values and intervals."""
        estimates = [cell.estimate for row in self.rows for cell in row if isinstance(cell, EstimateCell)]
        notes = (
            f"{'n/a' if estimate.value is None else 'No interval'}: {reason}."
            for estimate in estimates
            if estimate.reason
            for reason in estimate.reason.split("; ")
        )
        return list(dict.fromkeys(notes))

    def to_text(self) -> str:
        header, *rows = (list(map(_sanitize_text, row)) for row in (self.header, *self.rows))
        lines = tabulate(rows, header, tablefmt="plain", disable_numparse=True).splitlines()
        return "\n  ".join(map(_sanitize_text, [self.title, *lines, *self.notes]))

    def to_latex(self, notices: Sequence[Notice]) -> str:
        """Renders a booktabs table, with the warnings among `notices` as footnotes."""

        def escape_cell(cell: Cell) -> str:
            return _sanitize_text(cell).translate(_LATEX_ESCAPES)

        header, *rows = (" & ".join(map(escape_cell, row)) + r" \\" for row in (self.header, *self.rows))
        notes = [f"{notice.title}." for notice in notices if notice.level == "warning"] + self.notes
        lines = [
            f"% {escape_cell(self.title)}. Needs \\usepackage{{booktabs}}.",
            rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            *(rf"\multicolumn{{{len(self.header)}}}{{l}}{{\footnotesize {escape_cell(note)}}} \\" for note in notes),
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"

    def write_csv(self, path: epath.Path) -> None:
        columns: dict[str, Sequence[str | float | None]] = {}
        for index, title in enumerate(self.header):
            cells = [row[index] for row in self.rows]
            while title in columns:  # A class or a user's column can have any name.
                title += "_"
            estimates = [cell.estimate if isinstance(cell, EstimateCell) else Estimate(None) for cell in cells]
            columns[title] = [cell.estimate.value if isinstance(cell, EstimateCell) else cell for cell in cells]
            if any(estimate.interval for estimate in estimates):
                bounds = (estimate.interval or (None, None) for estimate in estimates)
                columns[f"{title} low"], columns[f"{title} high"] = zip(*bounds, strict=True)
            if any(estimate.reason for estimate in estimates):
                columns[f"{title} note"] = [estimate.reason for estimate in estimates]
        write_table(path, list(columns), zip(*columns.values(), strict=True))


def write_tables(directory: epath.Path, tables: Sequence[ResultTable], notices: Sequence[Notice]) -> list[str]:
    """Writes each table as CSV and LaTeX, and returns the file names."""
    file_names: list[str] = []
    for table in tables:
        stem = re.sub(r"\W+", "_", table.name.lower())[:60]
        while f"{stem}.csv" in file_names:
            stem += "_"
        table.write_csv(directory / f"{stem}.csv")
        write_atomically(directory / f"{stem}.tex", table.to_latex(notices))
        file_names += [f"{stem}.csv", f"{stem}.tex"]
    return file_names


def format_metric_name(metric: str) -> str:
    return _TITLES.get(metric) or metric.replace("_", " ").capitalize()


def build_metric_cell(metric: str, estimate: Estimate) -> EstimateCell:
    return EstimateCell(estimate, ".2%" if metric in PERCENTAGE_METRICS else ".3f")


def build_tables(evaluation: Evaluation) -> list[ResultTable]:
    """Builds the headline, fairness, confusion and calibration tables, then those by group and by class."""
    class_names = evaluation.predictions.class_names
    estimates, matrix = evaluation.overall.estimates, compute_confusion_matrix(evaluation.predictions).tolist()
    headline = [(format_metric_name(name), build_metric_cell(name, estimate)) for name, estimate in estimates.items()]
    confusion = [(name, *row) for name, row in zip(class_names, matrix, strict=True)]
    bins = [(EstimateCell(Estimate(x)), EstimateCell(Estimate(y)), size) for size, x, y in evaluation.calibration]
    confusion_header = ("Label", *(f"Predicted {name}" for name in class_names))
    tables = [
        ResultTable("headline", "Metrics, with 95% intervals over subjects", ("Metric", "Value"), headline),
        _build_fairness_table(evaluation),
        ResultTable("confusion_matrix", "Confusion matrix", confusion_header, confusion),
        ResultTable("calibration", "Calibration", ("Mean probability", "Observed share", "Examples"), bins),
    ]
    for name, results in evaluation.groups.items():
        total = len(evaluation.predictions.columns[name].values)
        suffix = f" (the {len(results):,} least accurate of {total:,})" if len(results) < total else ""
        tables.append(_build_group_table(name, results, suffix))
    return [*tables, _build_group_table("class", evaluation.classes)]


def build_binary_tables(evaluation: Evaluation) -> list[ResultTable]:
    """Builds the tables of the binary view, if there is one, in the order of `build_tables`."""
    if evaluation.binary is None:
        return []
    suffix = f" (positive: {evaluation.binary.predictions.class_names[1]})"
    return [
        dataclasses.replace(table, name=f"binary_{table.name}", title=table.title + suffix)
        for table in build_tables(evaluation.binary)
    ]


def explain_missing_fairness(evaluation: Evaluation) -> str | None:
    attribute = evaluation.fairness.attribute
    if not evaluation.predictions.is_binary:
        advice = " Add --positive-from for a binary view." if evaluation.predictions.class_values else ""
        return f"Fairness by {attribute} is defined for two classes.{advice}"
    if not any(result.example_count for result in evaluation.fairness.groups.values()):
        return (
            f"Fairness by {attribute} is not measured: no example has a {'gender' if attribute == GENDER else 'value'}."
        )
    return None


def format_evaluation(evaluation: Evaluation, *last_paragraphs: str) -> str:
    """Formats the terminal summary: notices, metrics, the confusion matrix, any binary view, and fairness."""
    headline, fairness, confusion, *_ = build_tables(evaluation)
    paragraphs = [format_description(evaluation), headline.to_text(), confusion.to_text()]
    if evaluation.binary:
        headline, fairness, confusion, *_ = build_binary_tables(evaluation)
        paragraphs += [headline.to_text(), confusion.to_text()]
    paragraphs.append(
        _sanitize_text(explain_missing_fairness(evaluation.binary or evaluation) or "") or fairness.to_text()
    )
    return format_summary(evaluation.provenance.notices, *paragraphs, *last_paragraphs)


def format_description(evaluation: Evaluation) -> str:
    provenance, overall, class_names = evaluation.provenance, evaluation.overall, evaluation.predictions.class_names
    text = f"{provenance.dataset}, {provenance.split} split: " if provenance.dataset else ""
    text += f"{overall.example_count:,} example{'s' * (overall.example_count > 1)}"
    subject_count = overall.subject_count
    text += f" of {subject_count:,} subject{'s' * (subject_count > 1)}." if subject_count else "."
    if values := evaluation.predictions.class_values:
        listed_values = format_truncated_list((f"{value:g}" for value in values), 12)
        text += f" The classes are ordinal, with the values {listed_values}."
    if len(class_names) > 2:
        text += f" Precision, recall, F1 and the areas are means over {len(class_names)} classes."
    elif class_names != UNNAMED_CLASSES:
        text += f" The positive class is {class_names[1]}."
    if provenance.face_coverage is not None:
        text += f" Face coverage {provenance.face_coverage:.1%}."
    return text


def format_summary(notices: Sequence[Notice], *paragraphs: str) -> str:
    """Formats a command's terminal output: the notices, then the paragraphs."""
    lines = (_sanitize_text(f"{notice.level.upper()}: {notice.title}. {notice.text}") for notice in notices)
    notice_text = "\n".join(textwrap.fill(line, TEXT_WIDTH, subsequent_indent="  ") for line in lines)
    return "\n\n".join(filter(None, [notice_text, *paragraphs]))


def _build_fairness_table(evaluation: Evaluation) -> ResultTable:
    predictions, attribute = evaluation.predictions, evaluation.fairness.attribute
    names, groups = list(evaluation.fairness.groups), evaluation.fairness.groups.values()
    gaps = {name: EstimateCell(gap) for name, gap in evaluation.fairness.gaps.items()}
    tpr, ppr, brier = ([EstimateCell(result.estimates[rate]) for result in groups] for rate in ("tpr", "ppr", "brier"))
    base_rates: list[Cell] = [
        EstimateCell(Estimate(float(labels.mean()))) if len(labels) and predictions.is_binary else ""
        for labels in (predictions.labels[predictions.find_rows(attribute, name)] for name in names)
    ]
    ratio_title = "DIR (female / male)" if attribute == GENDER else "DIR (min / max)"
    rows: list[list[Cell]] = [
        ["Subjects", *(result.subject_count or "" for result in groups), ""],
        ["Examples", *(result.example_count for result in groups), ""],
        ["Share labelled positive", *base_rates, ""],
        ["TPR, and EOD", *tpr, gaps["eod"]],
        ["PPR, and DPD", *ppr, gaps["dpd"]],
        [ratio_title, *[""] * len(names), gaps["dir"]],
        ["Brier score", *brier, ""],
    ]
    title = f"Fairness by {attribute}"
    if attribute == GENDER:
        return ResultTable("fairness", title, ("Metric", "Male", "Female", "Gap or ratio"), rows)
    # There may be many groups, so each is a row.
    header, *group_rows = zip([attribute.capitalize(), *names, "Gap or ratio"], *rows, strict=True)
    return ResultTable("fairness", title, header, group_rows)


def _build_group_table(column_name: str, results: dict[str, GroupResult], title_suffix: str = "") -> ResultTable:
    estimates = next(iter(results.values())).estimates
    candidates = (*ORDINAL_METRICS, "accuracy", "f1", "roc_auc", "brier") if "mae" in estimates else GROUP_METRICS
    metrics = [metric for metric in candidates if metric in estimates]
    has_subjects = any(result.subject_count for result in results.values())
    header = [column_name.capitalize(), *["Subjects"] * has_subjects, "Examples"]
    header += map(format_metric_name, metrics)
    rows: list[list[Cell]] = [
        [value or "(not given)", *[result.subject_count or ""] * has_subjects, result.example_count]
        + [build_metric_cell(metric, result.estimates[metric]) for metric in metrics]
        for value, result in results.items()
    ]
    return ResultTable(f"by_{column_name}", f"By {column_name}{title_suffix}", header, rows)


def _sanitize_text(cell: Cell) -> str:
    """Replaces line breaks and terminal escapes with spaces."""
    return "".join(character if character.isprintable() else " " for character in str(cell))
