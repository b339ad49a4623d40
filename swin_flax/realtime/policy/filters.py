"""Temporal filters on single signals: the eye state, PERCLOS, auxiliary probabilities and Boolean conditions."""

import collections
import dataclasses
import math
from collections.abc import Callable

from swin_flax.realtime.records import TIME_EPSILON, Event, EyeProbabilities, EyeState, Measurement
from swin_flax.realtime.settings import MonitorSettings

# An eye counts as occluded after this much unknown time, and as visible again after this much known time.
_OCCLUSION_ONSET_SECONDS, _OCCLUSION_RELEASE_SECONDS = 1.0, 0.25


def classify_probability(probability: float | None, settings: MonitorSettings) -> EyeState:
    """Thresholds one eye's P(closed). The packaged model predicts about 0.5 for an occluded eye."""
    if probability is not None and probability >= settings.closed_above:
        return "closed"
    return "open" if probability is not None and probability <= settings.open_below else "unknown"


class EyeStateFilter:
    """Combines two eyes into one state: open if a visible eye is open, closed if every visible eye is closed.

    Predictions for an occluded eye cross the thresholds now and then, so occlusion is tracked with hysteresis.
    """

    def __init__(self, settings: MonitorSettings) -> None:
        self._settings = settings
        self._state: EyeState = "unknown"
        self._time: float | None = None
        self._occlusion_levels, self._is_occluded = [0.0, 0.0], [False, False]  # Levels are from 0 to 1.

    def update(self, eyes: EyeProbabilities, time: float) -> EyeState:
        elapsed, self._time = 0.0 if self._time is None else time - self._time, time
        states = [classify_probability(probability, self._settings) for probability in eyes]
        visible = []
        for index, (probability, state) in enumerate(zip(eyes, states, strict=True)):
            if probability is not None and not self._update_occlusion(index, state, elapsed):
                visible.append(probability)
        self._state = states[0] if states[0] == states[1] else self._combine_visible_eyes(visible)
        return self._state

    def _update_occlusion(self, index: int, state: EyeState, elapsed: float) -> bool:
        step = elapsed / (_OCCLUSION_ONSET_SECONDS if state == "unknown" else -_OCCLUSION_RELEASE_SECONDS)
        level = self._occlusion_levels[index] = min(max(self._occlusion_levels[index] + step, 0.0), 1.0)
        self._is_occluded[index] = level >= 1 or (self._is_occluded[index] and level > 0)
        return self._is_occluded[index]

    def _combine_visible_eyes(self, probabilities: list[float]) -> EyeState:
        settings, lowest = self._settings, min(probabilities, default=None)
        state = classify_probability(lowest, settings)
        if state != "unknown" or lowest is None or lowest < (settings.open_below + settings.closed_above) / 2:
            return state
        # One eye is nearer to closed than to open. The other must be closed to continue a closure, and confidently
        # closed to start one.
        threshold = settings.closed_above if self._state == "closed" else (1 + settings.closed_above) / 2
        return "closed" if max(probabilities) >= threshold else "unknown"


class PerclosWindow:
    """Closed time divided by the time with a known eye state, over a sliding window."""

    def __init__(self, window_seconds: float) -> None:
        self._window_seconds = window_seconds
        self._intervals: collections.deque[tuple[float, float, bool]] = collections.deque()  # End, duration, closed.
        self.known_seconds = self._closed_seconds = 0.0

    def add_interval(self, end: float, duration: float, state: EyeState) -> None:
        if state != "unknown":
            self._intervals.append((end, duration, state == "closed"))
            self._accumulate(duration, state == "closed")
        while self._intervals and self._intervals[0][0] <= end - self._window_seconds:
            _, duration, is_closed = self._intervals.popleft()
            self._accumulate(-duration, is_closed)

    def discard_after(self, time: float) -> None:
        while self._intervals and self._intervals[-1][0] > time:
            _, duration, is_closed = self._intervals.pop()
            self._accumulate(-duration, is_closed)

    def _accumulate(self, duration: float, is_closed: bool) -> None:
        self.known_seconds += duration
        self._closed_seconds += duration * is_closed

    @property
    def value(self) -> float | None:
        if self.known_seconds <= TIME_EPSILON:
            return None
        return min(max(self._closed_seconds / self.known_seconds, 0.0), 1.0)


class ProbabilitySmoother:
    """An exponential moving average of an auxiliary model's latest probability. It resets while there is no face."""

    def __init__(self, time_constant: float) -> None:
        self._time_constant = time_constant
        self.value: float | None = None
        self._latest: float | None = None
        self._time = self._face_time = -math.inf

    def update(self, time: float, probability: float | None, has_face: bool) -> None:
        if probability is not None:
            self._latest = probability
        if has_face:
            self._face_time = time
        elif time - self._face_time > self._time_constant:
            self._latest = self.value = None
        if self._latest is not None:
            # The average starts at 0, so that a single prediction cannot trigger an event.
            decay = 1.0 if self.value is None else math.exp((self._time - time) / self._time_constant)
            self.value = decay * (self.value or 0.0) + (1 - decay) * self._latest
        self._time = time


@dataclasses.dataclass
class ConditionTimer:
    """Debounces a condition into a `warning` when it begins and an `event_type` interval when it ends.

    Attributes:
        predicate: Evaluates the condition for a frame.
        onset_seconds: Duration of the condition before the warning. A shorter one emits nothing.
        release_seconds: Duration without the condition that ends the interval.
    """

    event_type: str
    predicate: Callable[[Measurement], bool]
    onset_seconds: float = 0.0
    release_seconds: float = 0.0
    is_active: bool = dataclasses.field(default=False, init=False)
    start: float | None = dataclasses.field(default=None, init=False)
    _end: float | None = dataclasses.field(default=None, init=False)

    def update(self, measurement: Measurement) -> list[Event]:
        time = measurement.time
        if self.predicate(measurement):
            self.start, self._end = time if self.start is None else self.start, None
            if not self.is_active and time - self.start >= self.onset_seconds - TIME_EPSILON:
                self.is_active = True
                return [Event("warning", self.start, raised_at=time, details={"cause": self.event_type})]
        elif self.start is not None:
            self._end = time if self._end is None else self._end
            if time - self._end >= self.release_seconds - TIME_EPSILON:
                return self.finish(time)
        return []

    def finish(self, time: float) -> list[Event]:
        start, end, was_active = self.start, time if self._end is None else self._end, self.is_active
        self.start, self._end, self.is_active = None, None, False
        return [Event(self.event_type, start, end)] if was_active and start is not None else []
