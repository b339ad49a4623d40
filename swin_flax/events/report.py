"""The HTML report of an event-level evaluation."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from swin_flax.evaluation.report import render_svg, render_template
from swin_flax.evaluation.tables import ResultTable
from swin_flax.events import tables
from swin_flax.events.matching import Spans
from swin_flax.events.scoring import CurvePoint, EventEvaluation

_LANE_WIDTH = 1000  # The units of a lane's SVG. Bars are rounded to them, which bounds the page's size.
_MIN_BAR_WIDTH = 2
_MAX_TOOLTIPS = 100  # Of the bars of one outcome in one lane.
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400)
_MAX_TICKS = 6
_MIN_LABEL_DISTANCE = 0.09  # Between labeled points of a curve, as a fraction of the axes.


class Bar(NamedTuple):
    outcome: str  # The CSS class.
    path: str  # SVG path data.
    tooltip: str


class Lane(NamedTuple):
    title: str
    bars: list[Bar]


class RecordingPlot(NamedTuple):
    path: str
    caption: str
    lane_pairs: list[tuple[Lane, Lane]]  # The annotations and the detections of each label.
    ticks: list[tuple[float, str]]  # Percent of the width, and text.


def render_event_report(
    evaluation: EventEvaluation, group_tables: Sequence[ResultTable], event_tables: Sequence[ResultTable]
) -> str:
    thresholds = evaluation.study.thresholds
    curves = {
        label: render_svg(
            functools.partial(_draw_curve, points, thresholds.operating_value), "False alarms per hour", "Recall"
        )
        for label, points in evaluation.curves.items()
        if None not in (points[0].recall.value, points[0].false_alarms_per_hour.value)
    }
    return render_template(
        "events/report.html.jinja",
        evaluation=evaluation,
        description=tables.format_description(evaluation),
        cards={label: tables.build_metric_cells(score) for label, score in evaluation.overall.labels.items()},
        headline=tables.build_label_table(evaluation),
        curves=curves,
        curve_table=tables.build_curve_table(evaluation),
        group_tables=group_tables,
        event_tables=event_tables,
        recordings=[_plot_recording(evaluation, row) for row in range(len(evaluation.study.recordings))],
        lane_width=_LANE_WIDTH,
    )


def _draw_curve(points: Sequence[CurvePoint], operating_threshold: float, axes: Axes) -> None:
    xs = np.array([point.false_alarms_per_hour.value for point in points], float)
    ys = np.array([point.recall.value for point in points], float)
    operating_index = [point.threshold for point in points].index(operating_threshold)
    axes.plot(xs, ys, marker=".", clip_on=False)
    axes.plot(xs[operating_index], ys[operating_index], "o", color="#b3261e", clip_on=False)
    if xs.max() > 10:  # Low thresholds give hundreds of false alarms an hour, and useful ones a few.
        axes.set_xscale("symlog", linthresh=1, linscale=0.5)
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlim=(0, 1.5 * xs.max() or 1), ylim=(0, 1.08))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    positions = (axes.transData + axes.transAxes.inverted()).transform(np.stack([xs, ys], axis=1))
    labeled: list[int] = []
    for index in (operating_index, *range(len(points))):
        if all(np.hypot(*(positions[index] - positions[other])) >= _MIN_LABEL_DISTANCE for other in labeled):
            labeled.append(index)
            axes.annotate(f"{points[index].threshold:g}", (xs[index], ys[index]), (3, 5), textcoords="offset points")


def _plot_recording(evaluation: EventEvaluation, row: int) -> RecordingPlot:
    recording = evaluation.study.recordings[row]
    duration = max(recording.end_time, 0.1)
    build_bars = functools.partial(_build_bars, duration=duration)
    unobserved = [bar for name, spans in recording.unobserved.items() for bar in build_bars("unobserved", name, spans)]
    lane_pairs, totals = list[tuple[Lane, Lane]](), np.zeros(3, int)
    for label in filter(evaluation.label_types.get, evaluation.label_types):
        outcome = evaluation.outcomes[label][row]
        totals += outcome.counts
        annotated = itertools.chain(
            build_bars("matched", "annotated", outcome.annotated[outcome.annotated_indices]),
            build_bars("missed", "missed", outcome.misses),
        )
        detected = itertools.chain(
            unobserved,
            build_bars("matched", "detected", outcome.detected[outcome.detected_indices]),
            build_bars("false-alarm", "false alarm", outcome.false_alarms),
        )
        if any(outcome.counts) or not lane_pairs:
            lane_pairs.append((Lane(f"{label}: annotated", list(annotated)), Lane("detected", list(detected))))
    counts = ", ".join(f"{title.lower()} {count:,}" for title, count in zip(tables.COUNT_TITLES, totals, strict=True))
    step = next((step for step in _TICK_SECONDS if duration / step <= _MAX_TICKS), int(duration))
    ticks = [
        (100 * time / duration, tables.format_time(time)[:-2].removeprefix("0:"))
        for time in range(0, int(0.93 * duration) + 1, step)
    ]
    return RecordingPlot(recording.annotation.path, f"{tables.format_time(duration)}; {counts}", lane_pairs, ticks)


def _build_bars(outcome: str, name: str, spans: Spans, duration: float) -> Iterator[Bar]:
    """Yields a bar with a tooltip for each of a few `spans`, and one bar for all of many."""
    bounds = np.round(spans * _LANE_WIDTH / duration).astype(int).tolist()
    paths = [
        f"M{min(left, _LANE_WIDTH - _MIN_BAR_WIDTH)} .5h{max(right - left, _MIN_BAR_WIDTH)}" for left, right in bounds
    ]
    if len(paths) > _MAX_TOOLTIPS:
        yield Bar(outcome, "".join(dict.fromkeys(paths)), name)
        return
    for path, (start, end) in zip(paths, spans.tolist(), strict=True):
        yield Bar(outcome, path, f"{name}, {tables.format_time(start)} to {tables.format_time(end)}")
