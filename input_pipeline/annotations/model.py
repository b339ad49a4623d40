"""The labelled intervals of one video, whichever tool wrote them."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from swin_flax.core.errors import UserError
from swin_flax.core.labels import CLASS_PAIRS

TIME_RESOLUTION = 1e-3  # Seconds. Annotation tools round a frame's time to milliseconds, up or down.
END_TOLERANCE = 0.5  # Seconds. A player's duration includes the audio, which may outlast the video.
END_TOLERANCE_FRAMES = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Interval:
    """`start` and `end` are in `Recording.unit` and count from 0. `end` is exclusive, and NaN is a missing time."""

    start: float
    end: float
    label: str
    tier: str = ""
    origin: str = ""  # The file and the row, for messages.
    attributes: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Recording:
    """The annotations of one video. Without intervals, the video was reviewed and holds no event.

    Attributes:
        path: The video's path as the annotation file has it, with forward slashes.
        origin: The file and the row that name the video, for messages.
        path_hints: Other paths that the video may have. `match_recordings` compares their ends.
        is_path_exact: False if `path` is from another machine or a server, so that its directories may differ here.
        attributes: The attributes of the frames outside every interval.
        tier_choices: The tiers that are not yet selected among. Empty for a table, whose tiers share one column.
    """

    path: str
    origin: str
    intervals: tuple[Interval, ...] = ()
    unit: Literal["seconds", "frames"] = "seconds"
    path_hints: tuple[str, ...] = ()
    is_path_exact: bool = False
    subject: str = ""
    gender: str = "unknown"
    split: str | None = None
    attributes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tier_choices: frozenset[str] = frozenset()

    def validate_end(self, frame_count: int, duration: float) -> None:
        """Raises UserError for an interval past the end of a video of `frame_count` frames and `duration` seconds."""
        if self.unit == "frames":
            length, tolerance, size = float(frame_count), float(END_TOLERANCE_FRAMES), f"{frame_count:,} frames"
            advice = "In Label Studio, the Video tag's frameRate must be the video's."
        else:
            length, tolerance, size = duration, END_TOLERANCE, f"{duration:.3f} s"
            advice = "Times are seconds or [hh:]mm:ss.fff, and a spreadsheet may have turned 1:30 into 01:30:00."
        for interval in self.intervals:
            if interval.start >= length or interval.end > length + tolerance:
                raise UserError(
                    f"{interval.origin}: the interval {self.describe(interval)} is past the end of {self.path}, which "
                    f"has {size}. Correct it, or check that this is the annotated video. {advice}"
                )

    def to_seconds(self, frame_indices: ArrayLike, frame_times: ArrayLike) -> tuple[Interval, ...]:
        """Returns the intervals in seconds, by the video's own timestamps.

        Args:
            frame_indices: Increasing frame indices, up to the video's last. Those in between are interpolated.
            frame_times: The time of each of those frames. The last frame lasts as long as the one before it.

        Raises:
            UserError: An interval is past the video's end.
        """
        indices, times = np.asarray(frame_indices, float), np.asarray(frame_times, float)
        period = (times[-1] - times[-2]) / (indices[-1] - indices[-2]) if len(times) > 1 else TIME_RESOLUTION
        indices, times = np.append(indices, indices[-1] + 1), np.append(times, times[-1] + period)
        self.validate_end(int(indices[-1]), float(times[-1]))
        if self.unit == "seconds":
            return self.intervals
        bounds = np.interp([(interval.start, interval.end) for interval in self.intervals], indices, times).tolist()
        return tuple(
            dataclasses.replace(interval, start=start, end=end)
            for interval, (start, end) in zip(self.intervals, bounds, strict=True)
        )

    def describe(self, interval: Interval) -> str:
        unit = "s" if self.unit == "seconds" else "frames from the start"
        return f"{interval.label!r} from {interval.start:.10g} to {interval.end:.10g} {unit}"

    def validate_disjoint(self, intervals: Iterable[Interval], advice: str = "Correct one of them.") -> None:
        """Raises UserError if two of `intervals`, which are sorted by start, overlap and have different labels."""
        latest = None
        for interval in intervals:
            if latest and _overlaps(latest, interval) and interval.label != latest.label:
                raise UserError(
                    f"{interval.origin}: in {self.path}, {self.describe(interval)} contradicts {self.describe(latest)} "
                    f"({latest.origin}). {advice}"
                )
            latest = latest if latest and latest.end > interval.end else interval


def normalize_recording(recording: Recording) -> Recording:
    """Validates the intervals, merges the overlapping ones of one tier and label, and sorts them by start.

    Raises:
        UserError: An interval is incomplete, reversed or empty, or overlaps its opposite class in its tier.
    """
    groups: dict[tuple[str, str], list[Interval]] = {}
    for interval in recording.intervals:
        _validate_interval(recording, interval)
        groups.setdefault((interval.tier, interval.label), []).append(interval)
    merged = {key: list(merge_intervals(intervals)) for key, intervals in groups.items()}
    for tier in dict.fromkeys(tier for tier, _ in merged):
        for pair in CLASS_PAIRS:
            recording.validate_disjoint(_sort_intervals(x for label in pair for x in merged.get((tier, label), ())))
    return dataclasses.replace(recording, intervals=_sort_intervals(x for group in merged.values() for x in group))


def merge_recordings(recordings: Sequence[Recording]) -> Recording:
    """Joins the rows or the files that annotate one video. Any of them may supply its subject, gender and split."""
    first, *_ = annotated = [recording for recording in recordings if recording.intervals] or recordings
    values: dict[str, Any] = {}
    for field, empty in (("unit", None), ("subject", ""), ("gender", "unknown"), ("split", None)):
        known = [x for x in (annotated if field == "unit" else recordings) if getattr(x, field) != empty]
        for other in known:
            if values.setdefault(field, getattr(other, field)) != getattr(other, field):
                raise UserError(
                    f"{other.origin}: the {field} of {other.path} is {getattr(other, field)}, and {values[field]} in "
                    f"{known[0].origin}. A video has one {field}; correct or remove one of them."
                )
    return dataclasses.replace(
        first,
        intervals=tuple(interval for recording in recordings for interval in recording.intervals),
        attributes={
            name: value if all(other.attributes.get(name, value) == value for other in recordings) else ""
            for name, value in first.attributes.items()
        },
        tier_choices=frozenset().union(*(recording.tier_choices for recording in recordings)),
        **values,
    )


def merge_intervals(intervals: Iterable[Interval]) -> Iterator[Interval]:
    """Yields the union of each run of overlapping intervals, by start. Intervals that only touch stay apart."""
    current = None
    for interval in _sort_intervals(intervals):
        if current and _overlaps(current, interval):
            current = dataclasses.replace(current, end=max(current.end, interval.end))
            continue
        if current:
            yield current
        current = interval
    if current:
        yield current


def _sort_intervals(intervals: Iterable[Interval]) -> tuple[Interval, ...]:
    return tuple(sorted(intervals, key=lambda interval: (interval.start, interval.end, interval.label)))


def _overlaps(earlier: Interval, later: Interval) -> bool:
    return later.start < earlier.end - 1e-6  # A sum such as start + duration is inexact.


def _validate_interval(recording: Recording, interval: Interval) -> None:
    if not math.isfinite(interval.start + interval.end):
        problem = f"{interval.label!r} needs both a start and an end."
    elif not interval.label:
        problem = f"the interval {recording.describe(interval)[3:]} has no label."
    elif "\0" in interval.label:
        problem = f"the label {interval.label!r} is damaged."
    elif interval.end < interval.start:
        problem = f"the interval {recording.describe(interval)} ends before it starts."
    elif interval.start < 0:
        problem = f"the interval {recording.describe(interval)} starts before the video."
    elif interval.end - interval.start < 0.999 * TIME_RESOLUTION:
        problem = f"the interval {recording.describe(interval)} is empty: its end is exclusive."
        if interval.end > interval.start:
            problem += " A spreadsheet may have saved times as fractions of a day: format the cells as hh:mm:ss.000."
    else:
        return
    advice = (
        "Correct it, or select another tier with --tier." if recording.tier_choices else "Correct it, or remove it."
    )
    raise UserError(f"{interval.origin}: {problem} {advice}")
