"""Reads a table of per-frame predictions, from `predict`, `evaluate` or another program, as a `Study`."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow.compute as pc
from etils import epath

from input_pipeline.annotations.matching import match_recordings
from input_pipeline.annotations.model import Recording
from swin_flax.core.errors import UserError
from swin_flax.core.labels import CLASS_PAIRS, COLUMN_ALIASES, parse_class, parse_gender
from swin_flax.core.paths import normalize_path
from swin_flax.core.tables import Table, read_table
from swin_flax.evaluation import outputs
from swin_flax.evaluation.analysis import Notice
from swin_flax.evaluation.predictions import PREDICTIONS_FILE, Column, parse_probabilities
from swin_flax.events import smoothing
from swin_flax.events.smoothing import PredictionDetector, Series, SmoothingRule
from swin_flax.events.study import Study, StudyRecording, ThresholdRange

_CURVE_PROBABILITIES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_MIN_COVERAGE = 0.9
_PREFIX = "probability_"


def read_prediction_study(
    path: epath.Path, annotations: Sequence[Recording], rule: SmoothingRule, positive: str | None
) -> Study:
    """Reads the columns `source` or `path`, `time`, and `probability` or one `probability_CLASS` for each class.

    Args:
        path: The CSV file. It may cover only some of the annotated videos, such as a test split.
        annotations: The result of `read_annotations`.
        rule: Turns the probabilities into events.
        positive: The class of the column `probability`, where nothing else names it.

    Raises:
        UserError: The table is invalid, has no annotated video, or has one that could not be read.
    """
    table = read_table(path, ("source", "time"), COLUMN_ALIASES | {"path": "source"})
    index = outputs.read_index(path.parent / outputs.METRICS_FILE) if path.name == PREDICTIONS_FILE else {}
    index = index if PREDICTIONS_FILE in index.get("files", ()) else {}
    sources = Column.encode(*table.parse_distinct("source", normalize_path))
    by_path = match_recordings(annotations, sources.values, path, allow_missing=True)
    # Paths from another machine match only in part, which is unambiguous only if every annotated video is present.
    by_path = by_path or match_recordings(annotations, sources.values, path)
    _validate_statuses(table, sources, by_path)
    labels = {interval.label for annotation in by_path.values() for interval in annotation.intervals}
    probabilities = _parse_class_probabilities(table, positive, index.get("class_names", ()), labels)
    times, recordings = _parse_optional_numbers(table, "time"), []
    order = np.lexsort((times, sources.codes))
    for source, rows in zip(sources.values, np.split(order, np.cumsum(np.bincount(sources.codes))), strict=False):
        if source in by_path:
            recordings.append(_build_recording(by_path[source], table, rows, times[rows], probabilities, rule))
    values = sorted({*_CURVE_PROBABILITIES, rule.threshold})
    notices = [*outputs.deserialize_provenance(index).notices] if index else []
    return Study(
        recordings,
        unannotated_paths=[source for source in sources.values if source not in by_path],
        known_types=list(probabilities),
        thresholds=ThresholdRange("Minimum probability", list(probabilities), values, rule.threshold),
        rule=rule.describe(),
        settings=dataclasses.asdict(rule),
        notices=notices + _check_coverage(recordings, len({annotation.path for annotation in annotations})),
    )


def _validate_statuses(table: Table, sources: Column, annotated_paths: Collection[str]) -> None:
    is_unreadable, codes = table.parse_distinct("status", "unreadable".__eq__)
    for row in np.flatnonzero(np.array(is_unreadable)[codes]).tolist():
        if (source := sources.values[sources.codes[row]]) in annotated_paths:
            raise table.make_error(row, f"{source} could not be read. Repair it, or remove its annotations.")


def _parse_optional_numbers(table: Table, column: str, are_probabilities: bool = False) -> Series:
    """Returns NaN for an empty cell."""
    rows = pc.indices_nonzero(pc.not_equal(table.columns[column].array, "")).to_numpy()
    filled = table if len(rows) == len(table) else table.select_rows(rows)
    numbers = np.full(len(table), np.nan)
    if len(rows):
        numbers[rows] = parse_probabilities(filled, column) if are_probabilities else filled.parse_numbers(column)
    return numbers


def _parse_class_probabilities(
    table: Table, positive: str | None, class_names: Sequence[str], labels: Collection[str]
) -> dict[str, Series]:
    """Returns each class's probabilities, with the positive class last. `class_names` are from metrics.json."""
    if columns := {parse_class(name.removeprefix(_PREFIX)): name for name in table.columns if name.startswith(_PREFIX)}:
        return {name: _parse_optional_numbers(table, column, True) for name, column in columns.items()}
    if "probability" not in table.columns:
        raise UserError(f"{table.name} needs the column probability, or one probability_CLASS for each class.")
    scores = _parse_optional_numbers(table, "probability", True)
    predicted, codes = table.parse_distinct("predicted", parse_class)
    negatives, positives = (
        {predicted[code] for code in np.unique(codes[rows])} for rows in (scores < 0.5, scores > 0.5)
    )
    positives = (positives - {""}) or {second for first, second in CLASS_PAIRS if first in negatives}
    stated = set(class_names[1:]) or positives
    if positive and stated and stated != {parse_class(positive)} and not all(map(str.isdigit, stated)):
        raise UserError(f"--positive {positive} does not apply: {table.name} has the probability of {min(stated)}.")
    candidates = {parse_class(positive)} if positive else stated or set(labels) - dict(CLASS_PAIRS).keys()
    if len(candidates) != 1:
        raise UserError(f"{table.name} does not say which class `probability` is of. Name it with --positive CLASS.")
    (positive,) = candidates
    negative_names = class_names[:1] or [first for first, second in CLASS_PAIRS if second == positive]
    return dict.fromkeys(negative_names, 1 - scores) | {positive: scores}


def _build_recording(
    annotation: Recording,
    table: Table,
    rows: np.ndarray,
    times: Series,
    probabilities: Mapping[str, Series],
    rule: SmoothingRule,
) -> StudyRecording:
    """`rows` are the recording's rows of `table`, in the order of their `times`."""
    for row in rows[~(times >= 0)][:1]:
        raise table.make_error(row, "the time is empty or negative. Events need the seconds of a video's frames.")
    for row in rows[1:][np.diff(times) == 0][:1]:
        raise table.make_error(row, f"{annotation.path} has two rows for one time. Score one model at a time.")
    if annotation.unit == "frames" and annotation.intervals:
        annotation = _convert_to_seconds(annotation, table.select_rows(rows.tolist()), times)
    if "subject" in table.columns and not annotation.subject:
        annotation = dataclasses.replace(annotation, subject=table.columns["subject"][rows[0]])
    if "gender" in table.columns and annotation.gender == "unknown":
        (gender,) = table.select_rows([rows[0]]).parse("gender", parse_gender)
        annotation = dataclasses.replace(annotation, gender=gender)
    period = smoothing.estimate_frame_period(times)
    all_ends = smoothing.compute_frame_ends(times, period)
    has_prediction = np.isfinite(sum(values[rows] for values in probabilities.values()))
    starts, rows = times[has_prediction], rows[has_prediction]
    ends = smoothing.compute_frame_ends(starts, period)
    detector = PredictionDetector(starts, ends, {name: values[rows] for name, values in probabilities.items()}, rule)
    # The table may stop before the video does, so the end of an interval cannot be validated.
    end_time = max([all_ends[-1], *(interval.end for interval in annotation.intervals)])
    gaps = np.concatenate([[0], smoothing.join_frames(starts, ends).ravel(), [end_time]]).reshape(-1, 2)
    unobserved = {"no prediction": gaps[gaps[:, 1] - gaps[:, 0] > period]}
    return StudyRecording(annotation, detector, float((all_ends - times).sum()), float(end_time), unobserved)


def _convert_to_seconds(annotation: Recording, table: Table, times: Series) -> Recording:
    """Interpolates between the table's frames, and extends their mean rate to frame 0 and to the last interval."""
    if "frame" not in table.columns:
        raise UserError(f"{annotation.origin} counts frames, so {table.name} needs the column frame.")
    frames = table.parse_numbers("frame")
    for row in np.flatnonzero(np.diff(frames) <= 0)[:1]:
        raise table.make_error(row + 1, "the frame does not increase with the time.")
    last_frame = math.ceil(max(frames[-1] + 1, *(interval.end for interval in annotation.intervals)))
    last_time = times[-1] * last_frame / max(frames[-1], 1)
    intervals = annotation.to_seconds([0, *frames[frames > 0], last_frame], [0, *times[frames > 0], last_time])
    return dataclasses.replace(annotation, intervals=intervals, unit="seconds")


def _check_coverage(recordings: Sequence[StudyRecording], annotated_count: int) -> list[Notice]:
    notices = []
    if annotated_count > len(recordings):
        text = f"{annotated_count - len(recordings):,} annotated videos have no predictions, and were left out."
        notices.append(Notice("unpredicted", "note", "Videos without predictions", text))
    coverage = sum(item.scored_seconds for item in recordings) / (sum(item.end_time for item in recordings) or 1)
    if coverage < _MIN_COVERAGE:
        text = (
            f"The table has rows for {coverage:.0%} of the videos' time, and false alarms can occur only there. Use "
            "`predict` on the videos, or `prepare --default-label`, to cover all of it."
        )
        notices.append(Notice("low_coverage", "warning", "Frames are missing", text))
    return notices
