"""Reads the directory that `monitor --output` wrote as a `Study`."""

import collections
import dataclasses
import statistics
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from input_pipeline.annotations.matching import match_recordings
from input_pipeline.annotations.model import Recording
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.labels import parse_class
from swin_flax.core.paths import normalize_path
from swin_flax.core.tables import read_table
from swin_flax.evaluation.analysis import Notice
from swin_flax.events.matching import TOLERANCE, Spans, make_spans
from swin_flax.events.study import CLOSURE_TYPES, Study, StudyRecording, ThresholdRange
from swin_flax.realtime.batch import directory as layout
from swin_flax.realtime.policy.alert_policy import LANDMARK_EVENT_TYPES, AlertPolicy
from swin_flax.realtime.records import SOURCE_FAULTS, Event
from swin_flax.realtime.settings import MonitorSettings

_CURVE_SECONDS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0, 6.0)
_INSTANT_TYPES = ("alarm", "warning", "alert")
_UNOBSERVED_TYPES = ("face_lost", "eyes_hidden", *SOURCE_FAULTS)


class MonitorDetector:
    """A `Detector` over stored events. Its threshold is the minimum duration of a closure, in seconds."""

    latency = 0.0

    def __init__(self, events: Iterable[Event], microsleep_seconds: float) -> None:
        self.microsleep_seconds = microsleep_seconds
        intervals, self._alarm_times = collections.defaultdict(list), collections.defaultdict(list)
        for event in events:
            if event.end is not None:
                intervals[event.type].append((event.start, event.end))
                continue
            cause = parse_class(str(event.details.get("cause")))
            for event_type in CLOSURE_TYPES if event.type == "alarm" else [cause]:
                self._alarm_times[event_type].append(event.raised_at)
        self.spans = {parse_class(event_type): make_spans(values) for event_type, values in intervals.items()}

    def find_spans(self, types: Collection[str], threshold: float | None = None) -> Spans:
        is_regraded = threshold not in (None, self.microsleep_seconds)
        selected = [make_spans([])]
        for event_type, spans in self.spans.items():
            is_promoted = event_type == "blink" and threshold is not None and threshold < self.microsleep_seconds
            if is_regraded and (is_promoted or (event_type in types and event_type in CLOSURE_TYPES)):
                selected.append(spans[spans[:, 1] - spans[:, 0] >= (threshold or 0) - TOLERANCE])
            elif event_type in types:
                selected.append(spans)
        spans = np.concatenate(selected)
        return spans[np.argsort(spans[:, 0], kind="stable")]

    def find_alarm_times(self, types: Collection[str]) -> np.ndarray:
        return np.unique([time for event_type in types for time in self._alarm_times.get(event_type, ())])


def read_monitor_study(root: Path, annotations: Sequence[Recording]) -> Study:
    """Raises UserError if an annotated video has no result in `root`, or an interval is past its video's end."""
    directories = {normalize_path(path): directory for path, directory in layout.find_recordings(root).items()}
    by_path = match_recordings(annotations, directories, root)
    recordings, summaries, thresholds = [], [], []
    policy_types = AlertPolicy(MonitorSettings()).event_types
    known_types = dict.fromkeys(event_type for event_type in policy_types if event_type not in LANDMARK_EVENT_TYPES)
    for path, annotation in sorted(by_path.items()):
        if failure := layout.get_failure(directories[path]):
            raise UserError(
                f"{annotation.origin}: {path} has no result in {root}. {failure} "
                "Run `monitor --output` again, or remove the video's annotations."
            )
        summaries.append(summary := layout.read_summary(directories[path]))
        thresholds.append(summary.get("settings", {}).get("microsleep_seconds", MonitorSettings.microsleep_seconds))
        detector = MonitorDetector(layout.read_events(directories[path] / layout.EVENTS_FILE), thresholds[-1])
        recordings.append(_build_recording(annotation, directories[path], summary, detector))
        landmark_types = () if summary.get("input", {}).get("eyes_only") else LANDMARK_EVENT_TYPES
        auxiliary_types = map(parse_class, summary.get("auxiliary_names", ()))
        known_types |= dict.fromkeys([*landmark_types, *auxiliary_types, *detector.spans])
    threshold = statistics.mode(thresholds)
    values = sorted({*_CURVE_SECONDS, threshold})
    return Study(
        recordings,
        unannotated_paths=[path for path in directories if path not in by_path],
        known_types=[event_type for event_type in known_types if event_type not in _INSTANT_TYPES],
        thresholds=ThresholdRange("Minimum closure duration (s)", CLOSURE_TYPES[:1], values, threshold),
        rule=f"The detections are the monitor's events. It detects a closure from {threshold:g} s.",
        settings=summaries[0].get("settings", {}),
        notices=_check_equal_settings(summaries),
    )


def _build_recording(
    annotation: Recording, directory: Path, summary: layout.Summary, detector: MonitorDetector
) -> StudyRecording:
    seconds = summary.get("seconds", {}).get("total")
    if not isinstance(seconds, int | float):
        raise UserError(f"{directory / layout.SUMMARY_FILE} has no seconds.total. Run `monitor --output` again.")
    if annotation.unit == "frames" and annotation.intervals:
        table = read_table(directory / layout.FRAMES_FILE, ("frame", "time"))
        intervals = annotation.to_seconds(table.parse_numbers("frame"), table.parse_numbers("time"))
        annotation = dataclasses.replace(annotation, intervals=intervals, unit="seconds")
    else:
        frame_count = summary.get("frames", 0)  # `seconds` ends at the start of the last frame.
        annotation.validate_end(frame_count, seconds * frame_count / (frame_count - 1) if frame_count > 1 else seconds)
    unobserved = {name: spans for name, spans in detector.spans.items() if name in _UNOBSERVED_TYPES}
    return StudyRecording(annotation, detector, seconds, seconds, unobserved, detector.spans)


def _check_equal_settings(summaries: Sequence[layout.Summary]) -> list[Notice]:
    first, *others = (summary.get("input", {}) | summary.get("settings", {}) for summary in summaries)
    names = {name for other in others for name in first | other if first.get(name) != other.get(name)}
    # The other inputs describe one video or its driver.
    if not (names := names - {"fingerprint", "gender", "attributes", "driver"}):
        return []
    text = f"The recordings were monitored with different values of {format_truncated_list(sorted(names))}."
    return [Notice("mixed_settings", "warning", "Mixed settings", text)]
