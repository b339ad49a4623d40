"""The tables of an event-level evaluation."""

import math
from collections.abc import Iterator, Mapping

from swin_flax.evaluation.intervals import Estimate
from swin_flax.evaluation.tables import Cell, EstimateCell, ResultTable
from swin_flax.events.matching import Spans, find_overlaps
from swin_flax.events.scoring import EventEvaluation, GroupScore, LabelScore, Outcome

COUNT_TITLES = ("Matched", "False alarms", "Missed")  # In the order of `scoring.COUNT_NAMES`.
# The title and the format of each displayed metric.
METRICS = {
    "recall": ("Recall", ".1%"),
    "precision": ("Precision", ".1%"),
    "f1": ("F1", ".1%"),
    "false_alarms_per_hour": ("False alarms per hour", ".2f"),
    "median_onset_error": ("Median onset error (s)", "+.2f"),
    "median_alarm_delay": ("Median alarm delay (s)", ".2f"),
}
_SCORE_TITLES = (*COUNT_TITLES, *(title for title, _ in METRICS.values()))
_EVENT_TITLES = ("Recording", "Label", "Time", "Start (s)", "End (s)")


def format_time(seconds: float) -> str:
    """Returns h:mm:ss.f, for seeking in a player."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes // 60}:{minutes % 60:02d}:{tenths / 10:04.1f}"


def format_description(evaluation: EventEvaluation) -> str:
    count, subject_count, hours, _ = evaluation.overall
    subjects = f" of {subject_count:,} subject{'s' * (subject_count > 1)}" if subject_count else ""
    duration = f"{hours:,.1f} hours" if hours >= 1 else f"{hours * 60:.1f} minutes"
    return (
        f"{count:,} recording{'s' * (count > 1)}{subjects}, {duration}. {evaluation.study.rule} A detection matches "
        f"one annotation, at an intersection over union of {evaluation.min_iou:g} or more."
    )


def build_metric_cells(score: LabelScore) -> dict[str, EstimateCell]:
    return {title: EstimateCell(score.estimates[name], spec) for name, (title, spec) in METRICS.items()}


def build_label_table(evaluation: EventEvaluation) -> ResultTable:
    rows = [[label, *_build_score_cells(score)] for label, score in evaluation.overall.labels.items()]
    return ResultTable("headline", "Events, with 95% intervals over subjects", ("Label", *_SCORE_TITLES), rows)


def build_group_tables(evaluation: EventEvaluation) -> list[ResultTable]:
    def build_rows(scores: Mapping[str, GroupScore]) -> Iterator[list[Cell]]:
        for label in filter(evaluation.label_types.get, evaluation.label_types):
            for value, (_, subject_count, hours, labels) in scores.items():
                size: list[Cell] = [subject_count or "", _build_number_cell(hours)]
                yield [value or "(not given)", label, *size, *_build_score_cells(labels[label])]

    header = ("Label", "Subjects", "Hours", *_SCORE_TITLES)
    return [
        ResultTable(f"by_{name}", f"By {name}", (name.capitalize(), *header), list(build_rows(scores)))
        for name, scores in evaluation.groups.items()
    ]


def build_curve_table(evaluation: EventEvaluation) -> ResultTable:
    titles, specs = zip(METRICS["recall"], METRICS["false_alarms_per_hour"], strict=True)
    rows: list[list[Cell]] = [
        [label, _build_number_cell(threshold), *map(EstimateCell, estimates, specs)]
        for label, points in evaluation.curves.items()
        for threshold, *estimates in points
    ]
    return ResultTable("thresholds", "By threshold", ("Label", evaluation.study.thresholds.title, *titles), rows)


def build_event_tables(evaluation: EventEvaluation) -> list[ResultTable]:
    """Builds the lists of misses, false alarms and matches, and the counts of each recording."""
    misses, false_alarms, matches, totals = (list[list[Cell]]() for _ in range(4))
    labels = filter(evaluation.label_types.get, evaluation.label_types)
    # The rarest label comes first, so that thousands of blinks do not fill the rows that the report shows.
    for label in sorted(labels, key=lambda label: sum(evaluation.overall.labels[label].counts.values())):
        for row, recording in enumerate(evaluation.study.recordings):
            outcome, prefix = evaluation.outcomes[label][row], [recording.annotation.path, label]
            types = evaluation.label_types[label]
            others = {name: spans for name, spans in recording.context.items() if name not in types}
            detections = {"a detection": outcome.detected, **others, **recording.unobserved}
            misses += ([*prefix, *cells] for cells in _build_error_rows(outcome.misses, detections))
            annotations = _get_annotations(evaluation, row)
            false_alarms += ([*prefix, *cells] for cells in _build_error_rows(outcome.false_alarms, annotations))
            matches += ([*prefix, *cells] for cells in _build_match_rows(outcome))
            subject = evaluation.columns["subject"].values[evaluation.columns["subject"].codes[row]]
            totals.append([*prefix, subject, _build_number_cell(recording.scored_seconds), *outcome.counts])
    return [
        ResultTable("misses", "Misses", (*_EVENT_TITLES, "Overlaps"), misses),
        ResultTable("false_alarms", "False alarms", (*_EVENT_TITLES, "Overlaps"), false_alarms),
        ResultTable("matches", "Matches", (*_EVENT_TITLES, "Onset error (s)", "Alarm delay (s)"), matches),
        ResultTable(
            "by_recording", "By recording", ("Recording", "Label", "Subject", "Seconds", *COUNT_TITLES), totals
        ),
    ]


def _get_annotations(evaluation: EventEvaluation, row: int) -> dict[str, Spans]:
    return {f"annotated {label}": outcomes[row].annotated for label, outcomes in evaluation.outcomes.items()}


def _build_score_cells(score: LabelScore) -> list[Cell]:
    return [*score.counts.values(), *build_metric_cells(score).values()]


def _build_number_cell(value: float, format_spec: str = ".2f") -> EstimateCell:
    return EstimateCell(Estimate(None if math.isnan(value) else round(value, 6)), format_spec)


def _build_span_cells(start: float, end: float) -> list[Cell]:
    return [format_time(start), _build_number_cell(start), _build_number_cell(end)]


def _build_error_rows(errors: Spans, others: Mapping[str, Spans]) -> Iterator[list[Cell]]:
    """Yields each error with the names of the `others` that overlap it, and the largest IoU of each."""
    overlaps: list[dict[str, float]] = [{} for _ in errors]
    for name, spans in others.items() if len(errors) else ():
        rows, _, ious = find_overlaps(errors, spans)
        for row, iou in zip(rows.tolist(), ious.tolist(), strict=True):
            overlaps[row][name] = max(iou, overlaps[row].get(name, 0))
    for span, by_name in zip(errors.tolist(), overlaps, strict=True):
        yield [*_build_span_cells(*span), ", ".join(f"{name} (IoU {iou:.2f})" for name, iou in by_name.items())]


def _build_match_rows(outcome: Outcome) -> Iterator[list[Cell]]:
    columns = outcome.annotated[outcome.annotated_indices], outcome.onset_errors, outcome.alarm_delays
    for span, onset_error, delay in zip(*(column.tolist() for column in columns), strict=True):
        yield [*_build_span_cells(*span), _build_number_cell(onset_error, "+.2f"), _build_number_cell(delay)]
