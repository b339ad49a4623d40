"""Segments the sequence of eye states into closures, and grades them by duration."""

import dataclasses

from swin_flax.realtime.records import CLOSURE_GRADES, TIME_EPSILON, Event, EyeState
from swin_flax.realtime.settings import MonitorSettings

# A series of blinks, or an unstable prediction on occluded eyes, is not a microsleep.
_MIN_CLOSED_FRACTION = 0.7
# A blink ends after a gap of this fraction of its closed time, which separates rapid blinks.
_MAX_GAP_FRACTION = 0.4
# Unknown frames are no evidence of opening, so a gap of them up to this duration never splits a blink.
_MAX_UNKNOWN_GAP_SECONDS = 0.12
# Losing the face after this fraction of `microsleep_seconds` with closed eyes counts as a head drop.
_HEAD_DROP_FRACTION = 0.5
_MIN_BLINK_SECONDS = 0.04
_MIN_YAWN_FRACTION = 0.5  # Of a closure that counts as inside a yawn.


@dataclasses.dataclass
class _Closure:
    start: float
    end: float  # The latest confirmed time.
    last_closed_time: float
    closed_seconds: float = 0.0
    open_seconds: float = 0.0  # Since the last closed frame.
    is_interrupted: bool = False  # Whether a frame since `end` was open or unknown.
    reclosed_seconds: float = 0.0  # Closed time since that frame.
    grade_index: int = 0  # Into CLOSURE_GRADES.
    yawn_seconds: float = 0.0

    @property
    def is_in_yawn(self) -> bool:
        return self.yawn_seconds >= _MIN_YAWN_FRACTION * (self.end - self.start)


class ClosureDetector:
    """Emits one event for each closure, with its highest grade. From a microsleep on, only open eyes end a closure."""

    def __init__(self, settings: MonitorSettings) -> None:
        self._settings = settings
        self._grade_thresholds = settings.microsleep_seconds, settings.sleep_seconds, settings.unresponsive_seconds
        self._closure: _Closure | None = None
        self._previous_state: EyeState = "unknown"

    @property
    def start(self) -> float | None:
        return self._closure.start if self._closure else None

    @property
    def grade(self) -> str | None:
        return CLOSURE_GRADES[self._closure.grade_index] if self._closure else None

    def update(
        self, time: float, elapsed: float, state: EyeState, has_face: bool, was_yawning: bool = False
    ) -> list[Event]:
        """The previous frame's state, and `was_yawning`, apply to the `elapsed` seconds before `time`."""
        events, closure = [], self._closure
        if closure:
            closure.yawn_seconds += elapsed * (was_yawning and self._previous_state != "open")
            self._accumulate_time(closure, time, elapsed, has_face)
            closure.is_interrupted |= state != "closed"
            min_closed_seconds = _HEAD_DROP_FRACTION * self._settings.microsleep_seconds - TIME_EPSILON
            is_head_drop = closure.closed_seconds >= min_closed_seconds and not has_face and not closure.open_seconds
            if self._has_ended(closure, time, is_head_drop):
                events = self.finish()
            else:
                self._extend_closure(closure, time, state == "closed", is_head_drop)
        if state == "closed" and not self._closure:
            self._closure = _Closure(start=time, end=time, last_closed_time=time)
        self._previous_state = state
        return events

    def finish(self) -> list[Event]:
        closure, self._closure = self._closure, None
        if closure is None or (not closure.grade_index and closure.closed_seconds < _MIN_BLINK_SECONDS):
            return []
        details = {"seen_closed": closure.closed_seconds} if closure.grade_index else {}
        if closure.grade_index and closure.is_in_yawn:
            details["during_yawn"] = True
        return [Event(CLOSURE_GRADES[closure.grade_index], closure.start, closure.end, details=details)]

    def _accumulate_time(self, closure: _Closure, time: float, elapsed: float, has_face: bool) -> None:
        settings = self._settings
        timeout = settings.eyes_hidden_seconds if has_face else settings.microsleep_seconds
        if self._previous_state == "open":
            closure.open_seconds += elapsed
        elif self._previous_state == "closed":
            closure.closed_seconds, closure.last_closed_time = closure.closed_seconds + elapsed, time
            closure.reclosed_seconds += elapsed * closure.is_interrupted
            # Blinks that follow a microsleep do not extend it.
            gap = min(time - closure.end - closure.reclosed_seconds, settings.microsleep_seconds)
            if not closure.grade_index or closure.reclosed_seconds >= max(settings.reopen_seconds, gap) - TIME_EPSILON:
                closure.is_interrupted, closure.reclosed_seconds = False, 0.0
            if not closure.is_interrupted:
                closure.end = time
        elif closure.grade_index and not closure.open_seconds and time - closure.last_closed_time >= timeout:
            # Unknown time extends the closure only past `timeout`: opening lids and head turns are briefly unknown.
            closure.end = time

    def _has_ended(self, closure: _Closure, time: float, is_head_drop: bool) -> bool:
        settings = self._settings
        if closure.grade_index:
            return closure.open_seconds >= settings.reopen_seconds - TIME_EPSILON
        duration = time - closure.start
        max_total_gap = (1 - _MIN_CLOSED_FRACTION) * max(duration, settings.microsleep_seconds)
        unknown_gap = 0.0 if closure.open_seconds else _MAX_UNKNOWN_GAP_SECONDS
        max_gap = min(settings.reopen_seconds, max(_MAX_GAP_FRACTION * closure.closed_seconds, unknown_gap))
        exceeds_gap = time - closure.last_closed_time > max_gap + TIME_EPSILON
        return (exceeds_gap or duration - closure.closed_seconds > max_total_gap) and not is_head_drop

    def _extend_closure(self, closure: _Closure, time: float, is_closed: bool, is_head_drop: bool) -> None:
        if is_closed:
            closure.open_seconds, closure.last_closed_time = 0.0, time
        if not closure.grade_index:
            if not ((is_closed or is_head_drop) and self._compute_grade_index(time - closure.start)):
                return
            closure.end, closure.is_interrupted = time, False
        closure.grade_index = self._compute_grade_index(closure.end - closure.start)
        # `unresponsive` still applies, since a sleeper's mouth can be open too.
        if CLOSURE_GRADES[closure.grade_index] == "sleep" and closure.is_in_yawn:
            closure.grade_index -= 1

    def _compute_grade_index(self, duration: float) -> int:
        return sum(duration >= threshold - TIME_EPSILON for threshold in self._grade_thresholds)
