"""Annotated recordings with their detections, whether the monitor or a model's predictions gave them."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from input_pipeline.annotations.model import Interval, Recording, merge_intervals
from input_pipeline.datasets.dataset import Dataset, Item, normalize_subject_id
from input_pipeline.datasets.subjects import resolve_subjects
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.labels import COLUMN_ALIASES
from swin_flax.core.tables import read_table
from swin_flax.evaluation.analysis import Notice
from swin_flax.evaluation.predictions import Column, normalize_columns
from swin_flax.events.matching import Spans, make_spans

CLOSURE_LABELS = ("closure", "closed")
CLOSURE_TYPES = ("microsleep", "sleep", "unresponsive")


class Detector(Protocol):
    """The detections in one recording. `types` are event types of the monitor, or classes of a model."""

    latency: float  # The seconds by which an alarm may follow the end of its detection.

    def find_spans(self, types: Collection[str], threshold: float | None = None) -> Spans:
        """Returns the detections sorted by start, at the operating threshold unless `threshold` is given."""

    def find_alarm_times(self, types: Collection[str]) -> np.ndarray:
        """Returns the sorted times at which the detections were announced."""


@dataclasses.dataclass(frozen=True)
class StudyRecording:
    """One annotated recording.

    Attributes:
        annotation: Its path is the recording's, and its intervals are in seconds.
        scored_seconds: The time in which a false alarm could occur.
        end_time: The time of the last frame.
        unobserved: The intervals in which the detector could not see the driver, by cause.
        context: Other intervals that may explain an error, by event type.
    """

    annotation: Recording
    detector: Detector
    scored_seconds: float
    end_time: float
    unobserved: Mapping[str, Spans]
    context: Mapping[str, Spans] = dataclasses.field(default_factory=dict)

    def find_annotated_spans(self, label: str) -> Spans:
        """Overlapping intervals of `label` in different tiers are one event."""
        intervals: Iterable[Interval] = (interval for interval in self.annotation.intervals if interval.label == label)
        return make_spans((interval.start, interval.end) for interval in merge_intervals(intervals))


class ThresholdRange(NamedTuple):
    """A threshold that the detections can be recomputed for."""

    title: str
    types: Collection[str]  # It applies to the labels that one of these detects.
    values: Sequence[float]
    operating_value: float


@dataclasses.dataclass(frozen=True)
class Study:
    """The input of the scoring.

    Attributes:
        unannotated_paths: The recordings that were left out.
        known_types: The event types or classes that could have been detected.
        rule: How the detections were made, as sentences.
        settings: The same, for metrics.json.
    """

    recordings: Sequence[StudyRecording]
    unannotated_paths: Sequence[str]
    known_types: Collection[str]
    thresholds: ThresholdRange
    rule: str
    settings: Mapping[str, Any]
    notices: Sequence[Notice] = ()


def resolve_label_types(study: Study, matches: Iterable[tuple[str, Sequence[str]]]) -> dict[str, list[str]]:
    """Returns each annotated label with the known types that detect it, which may be none.

    Args:
        study: If it has no annotated interval, the label is `closure` or a model's class, for its false alarms.
        matches: The values of `--match`, each of which replaces the default of a label.

    Raises:
        UserError: `matches` has an unknown label or type.
    """

    def expand_name(name: str) -> list[str]:
        return [*CLOSURE_LABELS, *CLOSURE_TYPES] if name in CLOSURE_LABELS else [name]

    def select_types(names: Iterable[str]) -> list[str]:
        expanded = {event_type for name in names for event_type in expand_name(name)}
        return [event_type for event_type in study.known_types if event_type in expanded]

    labels = sorted({interval.label for recording in study.recordings for interval in recording.annotation.intervals})
    labels = labels or ["closure" if select_types(["closure"]) else list(study.known_types)[-1]]
    matched_names: dict[str, list[str]] = {}
    for label, names in matches:
        if label not in labels:
            raise UserError(
                f"--match names {label!r}, and the annotations' labels are {format_truncated_list(labels)}."
            )
        for name in (name for name in names if not select_types([name])):
            raise UserError(f"--match names {name!r}, and the detected types are {', '.join(study.known_types)}.")
        matched_names.setdefault(label, []).extend(names)
    return {label: select_types(matched_names.get(label, [label])) for label in labels}


def build_group_columns(
    recordings: Sequence[Recording], pattern: re.Pattern[str] | None, table_path: str | None
) -> tuple[dict[str, Column], list[Notice]]:
    """Returns the subject, the gender and the attributes of each recording, with `--subjects` applied."""
    items = [Item(recording.path, "", recording.subject, recording.gender) for recording in recordings]
    if table_path and not pattern:
        items = _infer_subjects(items, table_path)
    dataset = resolve_subjects(Dataset(items), pattern, table_path)
    rows = [
        {**recording.attributes, **dataset.subject_attributes.get(item.subject, {})}
        | {"subject": item.subject, "gender": item.gender}
        for recording, item in zip(recordings, dataset.items, strict=True)
    ]
    names = sorted({name for row in rows for name in row})
    columns = normalize_columns({name: Column.encode(row.get(name, "") for row in rows) for name in names})
    warnings = list(dataset.warnings)
    if 0 < len(paths := [item.path for item in dataset.items if not item.subject]) < len(items):
        warnings.append(f"These have no subject, and count as one person: {format_truncated_list(paths, 5)}.")
    return columns, [Notice("subjects", "note", "Subjects", text) for text in warnings]


def _infer_subjects(items: Iterable[Item], table_path: str) -> list[Item]:
    """A recording without a subject takes the listed id that names one of its directories, or starts its file name."""
    table = read_table(table_path, ("subject", "gender"), COLUMN_ALIASES | {"id": "subject"})
    subjects = {normalize_subject_id(subject): subject for subject in table.columns["subject"] if subject}

    def infer_subject(item: Item) -> Item:
        *directories, file_name = item.path.split("/")
        prefixes = [file_name[: separator.start()] for separator in re.finditer(r"[\s_.-]", file_name)]
        keys = map(normalize_subject_id, [*directories, *reversed(prefixes)])
        subject = next((subjects[key] for key in keys if key in subjects), "")
        return dataclasses.replace(item, subject=subject, is_subject_inferred=True)

    return [item if item.subject else infer_subject(item) for item in items]
