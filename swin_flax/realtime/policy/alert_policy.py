"""Computes closures, the alarm, PERCLOS and all other events from a sequence of measurements."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from swin_flax.core.errors import UserError
from swin_flax.realtime.policy.closures import ClosureDetector
from swin_flax.realtime.policy.escalation import AlertEscalator
from swin_flax.realtime.policy.filters import ConditionTimer, EyeStateFilter, PerclosWindow, ProbabilitySmoother
from swin_flax.realtime.policy.head import HeadPolicy
from swin_flax.realtime.records import CLOSURE_GRADES, TIME_EPSILON, Event, EyeState, FrameResult, Measurement
from swin_flax.realtime.settings import MonitorSettings

SUMMARY_VERSION = 1
LANDMARK_EVENT_TYPES = ("yawn", "nod", "distraction")  # An auxiliary model of the same name replaces each.
_MAX_FRAME_GAP_SECONDS = 1.0  # A longer gap between two frames is a source_lost event.
_MAX_FRAMES_PER_TIMESTAMP = 100
_DEBOUNCE_SECONDS = 0.2
_PERCLOS_RELEASE_FRACTION = 0.8  # Of `perclos_limit`.
_AUXILIARY_ONSET, _AUXILIARY_RELEASE = 0.6, 0.4  # Smoothed probabilities.
# Fractions of `yawn_opening`. The mesh underestimates a wide opening in grayscale and in shadow, so a brief dip to the
# first does not restart the timer, and a confirmed yawn continues down to the second.
_YAWN_DIP_FRACTION, _YAWN_RELEASE_FRACTION = 0.8, 0.6
_MAX_MOUTH_GAP_SECONDS = 0.5  # The maximum duration of such a dip, or of a mouth that is not measured.


class AlertPolicy:
    """A deterministic state machine: it reads no pixels and no clock, so equal measurements give equal results.

    Args:
        settings: Thresholds.
        auxiliary_names: The keys of `Measurement.others`. Each is also an event type.
    """

    def __init__(self, settings: MonitorSettings, auxiliary_names: Sequence[str] = ()) -> None:
        self._settings = settings
        self._eye_filter, self._closures = EyeStateFilter(settings), ClosureDetector(settings)
        self._perclos = PerclosWindow(settings.perclos_seconds)
        self._smoothers = {name: ProbabilitySmoother(settings.smoothing_seconds) for name in auxiliary_names}
        self._head, self._mouth_time = HeadPolicy(settings), -math.inf
        # Each event type that is a debounced condition is one row of this table.
        timers = [
            ConditionTimer("source_frozen", lambda frame: frame.is_repeat, settings.frozen_seconds),
            ConditionTimer("source_lost", lambda frame: not frame.has_frame),
            ConditionTimer("driver_ambiguous", lambda frame: frame.is_driver_ambiguous),
            ConditionTimer(
                "face_lost", lambda frame: not frame.has_face, settings.face_lost_seconds, _DEBOUNCE_SECONDS
            ),
            ConditionTimer("eyes_hidden", self._are_eyes_hidden, settings.eyes_hidden_seconds, _DEBOUNCE_SECONDS),
            ConditionTimer("perclos", self._is_perclos_high, release_seconds=1),
            ConditionTimer("yawn", self._is_mouth_wide_open, settings.yawn_seconds),
            *(ConditionTimer(name, functools.partial(self._is_positive, name)) for name in auxiliary_names),
        ]
        self._timers = {timer.event_type: timer for timer in timers}
        self.event_types = tuple(
            dict.fromkeys((*CLOSURE_GRADES, "alarm", "warning", *self._timers, *LANDMARK_EVENT_TYPES, "alert"))
        )
        # The first timer is updated before the eye state, which depends on it, and the others after.
        self._frozen_timer, *self._state_timers = self._timers.values()
        # It emits no events: the table's rows already report each cause.
        self._unobserved_timer = ConditionTimer(
            "unobserved", lambda _: self._state == "unknown", settings.unobserved_seconds, _DEBOUNCE_SECONDS
        )
        self._lost_timer = ConditionTimer("lost", self._is_driver_lost, settings.unobserved_seconds, _DEBOUNCE_SECONDS)
        level_thresholds = (  # In order of priority.
            [settings.microsleep_seconds, settings.sleep_seconds, settings.unresponsive_seconds],
            [settings.distraction_seconds + step * settings.distraction_step_seconds for step in range(3)],
            [settings.unobserved_seconds + step * settings.unobserved_step_seconds for step in range(3)],
        )
        self._escalators = [AlertEscalator(thresholds, settings.recovery_seconds) for thresholds in level_thresholds]
        self._alert_level = self._max_alert_level = 0
        self._alert_cause: str | None = None
        self._previous: Measurement | None = None
        self._state: EyeState = "unknown"
        self._is_alarm_raised = self._is_alarm_held = False
        self._score, self._score_start, self._alarm_start = 0, 0.0, 0.0
        self._state_seconds = {"open": 0.0, "closed": 0.0, "unknown": 0.0}
        self._before_repeat = dict(self._state_seconds), False  # The state durations, and whether the alarm was on.
        self._event_counts = collections.Counter(dict.fromkeys((*CLOSURE_GRADES, "alarm", "face_lost", "alert"), 0))
        self._frame_count = self._face_count = self._pose_count = self._equal_time_count = 0
        self._longest_closure = 0.0

    @property
    def _is_alarm_on(self) -> bool:
        return self._is_alarm_raised or self._is_alarm_held

    @property
    def _is_perclos_ready(self) -> bool:
        """False until half of the window has a known state, since one early blink would exceed the limit."""
        return self._perclos.known_seconds >= self._settings.perclos_seconds / 2

    def validate_time(self, time: float) -> None:
        """Raises UserError if `time` decreases or has stopped advancing, since no closure could then be timed."""
        previous_time = self._previous.time if self._previous else -math.inf
        if not (math.isfinite(time) and time >= previous_time):
            raise UserError(f"time={time} does not follow time={previous_time}. Give seconds from a monotonic clock.")
        if time == previous_time and self._equal_time_count >= _MAX_FRAMES_PER_TIMESTAMP:
            raise UserError(f"{self._equal_time_count} frames have time={time}. Give seconds from a running clock.")

    def update(self, measurement: Measurement) -> FrameResult:
        time, previous, events = measurement.time, self._previous, []
        self.validate_time(time)
        self._equal_time_count = self._equal_time_count + 1 if previous and time == previous.time else 1
        if previous and time - previous.time > _MAX_FRAME_GAP_SECONDS + TIME_EPSILON:
            gap = dataclasses.replace(previous, has_frame=False, is_repeat=False, eyes=(None, None))
            events += self._advance_state(gap)
        events += self._advance_state(measurement)
        self._frame_count += measurement.has_frame
        self._face_count += measurement.has_face
        self._pose_count += measurement.yaw is not None
        conditions = [name for name, timer in self._timers.items() if timer.is_active]
        if self._head.distractions.start is not None and "distraction" not in self._smoothers:
            conditions.append("distraction")
        return FrameResult(
            measurement,
            state=self._state,
            closure=self._closures.grade,
            closure_seconds=0.0 if self._closures.start is None else time - self._closures.start,
            alarm=self._is_alarm_on,
            is_unobserved=self._unobserved_timer.is_active or self._frozen_timer.is_active,
            conditions=conditions,
            perclos=self._perclos.value,
            is_perclos_ready=self._is_perclos_ready,
            score=self._score,
            others={name: smoother.value for name, smoother in self._smoothers.items()},
            events=self._count_events(events),
            neutral_yaw=self._head.neutral.yaw,
            neutral_pitch=self._head.neutral.pitch,
            is_looking_away=self._head.is_looking_away,
            alert_level=self._alert_level,
            alert_cause=self._alert_cause,
        )

    def finish(self) -> list[Event]:
        """Ends the events that are in progress at the last frame, and returns them."""
        time = self._previous.time if self._previous else 0.0
        self._is_alarm_raised = self._is_alarm_held = False
        events = [event for timer in self._timers.values() for event in timer.finish(time)]
        events += self._drop_replaced_events(self._head.distractions.finish())
        return self._count_events(self._closures.finish() + events)

    def build_summary(self) -> dict[str, Any]:
        seconds = {"total": sum(self._state_seconds.values()), **self._state_seconds}
        known_seconds = seconds["open"] + seconds["closed"]
        # A count of 0 would claim that there was no such event, so it needs a measured pose.
        landmark_counts = dict.fromkeys(LANDMARK_EVENT_TYPES if self._pose_count else (), 0)
        return {
            "format_version": SUMMARY_VERSION,
            "frames": self._frame_count,
            "frames_with_face": self._face_count,
            "frames_with_pose": self._pose_count,
            "seconds": {name: round(value, 3) for name, value in seconds.items()},
            "perclos": round(seconds["closed"] / known_seconds, 4) if known_seconds else None,
            "longest_closure": round(self._longest_closure, 3),
            "looking_away_seconds": round(self._head.away_seconds, 3) if self._pose_count else None,
            "neutral_yaw": self._head.neutral.yaw,
            "neutral_pitch": self._head.neutral.pitch,
            "highest_alert_level": self._max_alert_level,
            "events": {**self._event_counts, **landmark_counts, **self._event_counts},
            "settings": dataclasses.asdict(self._settings),
        }

    def _advance_state(self, measurement: Measurement) -> list[Event]:
        time = measurement.time
        elapsed = time - self._previous.time if self._previous else 0.0
        self._state_seconds[self._state] += elapsed
        self._perclos.add_interval(time, elapsed, self._state)
        events = self._update_frozen_source(measurement)
        is_live = not self._frozen_timer.is_active
        self._previous = measurement
        self._state = self._eye_filter.update(measurement.eyes if is_live else (None, None), time)
        for name, smoother in self._smoothers.items():
            smoother.update(time, measurement.others[name] if is_live else None, measurement.has_face and is_live)
        yawn_timer = self._timers["yawn"]
        events += self._closures.update(time, elapsed, self._state, measurement.has_face, yawn_timer.start is not None)
        events += self._update_alarm(time)
        self._unobserved_timer.update(measurement)
        for timer in self._state_timers:
            events += timer.update(measurement)
        if head_events := self._head.update(
            measurement,
            elapsed,
            self._state,
            is_live=is_live and measurement.has_frame,
            is_yawning=yawn_timer.start is not None,
            has_alarm=self._is_alarm_on,
        ):
            events += self._drop_replaced_events(head_events)
        return events + self._update_alerts(measurement, elapsed)

    def _drop_replaced_events(self, events: list[Event]) -> list[Event]:
        return [event for event in events if event.details.get("cause", event.type) not in self._smoothers]

    def _update_alerts(self, measurement: Measurement, elapsed: float) -> list[Event]:
        self._lost_timer.update(measurement)
        distraction_start = self._head.distractions.start
        is_distracted = distraction_start is not None and self._head.is_looking_away
        is_lost = self._lost_timer.is_active or self._frozen_timer.is_active
        if not (self._alert_level or self._is_alarm_on or is_distracted or is_lost):
            return []
        time, (closure, distraction, lost) = measurement.time, self._escalators
        lost_cause = lost.cause if is_lost else None  # While the face returns, the cause stays the same.
        if is_lost and self._is_driver_lost(measurement):
            lost_cause = "face_lost" if measurement.has_frame else "source_lost"
            lost_cause = "source_frozen" if self._frozen_timer.is_active else lost_cause
        lost_timer = self._lost_timer if self._lost_timer.is_active else self._frozen_timer
        closure_cause = "closure" if self._is_alarm_on else None
        events = [
            *closure.update(time, elapsed, closure_cause, self._alarm_start, is_paused=self._state == "open"),
            *distraction.update(time, elapsed, "distraction" if is_distracted else None, distraction_start or 0.0),
            *lost.update(time, elapsed, lost_cause, lost_timer.start or 0.0),
        ]
        highest = max(self._escalators, key=lambda escalator: escalator.level)
        current = next((escalator for escalator in self._escalators if escalator.cause), highest)
        self._alert_level, self._alert_cause = current.level, current.cause
        self._max_alert_level = max(self._max_alert_level, highest.level)
        return events

    def _is_driver_lost(self, measurement: Measurement) -> bool:
        return not (measurement.has_face and measurement.has_frame) or self._frozen_timer.is_active

    def _is_mouth_wide_open(self, measurement: Measurement) -> bool:
        """Speech and laughter close the mouth several times a second, so they restart the timer."""
        timer, limit = self._timers["yawn"], self._settings.yawn_opening
        opening = measurement.mouth_opening if measurement.has_frame and not self._frozen_timer.is_active else None
        if opening is not None and opening >= limit * (_YAWN_RELEASE_FRACTION if timer.is_active else 1):
            self._mouth_time = measurement.time
            return True
        is_recent = timer.start is not None and measurement.time - self._mouth_time <= _MAX_MOUTH_GAP_SECONDS
        return is_recent and (opening is None or opening >= _YAWN_DIP_FRACTION * limit)

    def _update_frozen_source(self, measurement: Measurement) -> list[Event]:
        """Once a picture counts as frozen, reverts what its repetitions changed in the durations and the alarm."""
        timer = self._frozen_timer
        if measurement.is_repeat and timer.start is None:
            self._before_repeat = dict(self._state_seconds), self._is_alarm_on
        events = timer.update(measurement)
        if events and timer.start is not None:
            self._state_seconds, self._is_alarm_held = self._before_repeat
            self._state_seconds["unknown"] += measurement.time - timer.start
            self._perclos.discard_after(timer.start)
        return events

    def _update_alarm(self, time: float) -> list[Event]:
        if not self._score:
            self._score_start = time
        self._score = max(0, self._score + (self._state == "closed") - (self._state == "open"))
        if self._settings.rule == "paper":
            onset = self._score_start if self._score >= self._settings.score_limit else None
        else:
            onset = self._closures.start if self._closures.grade in CLOSURE_GRADES[1:] else None
        was_raised, self._is_alarm_raised = self._is_alarm_raised, onset is not None
        self._is_alarm_held &= self._state != "open"
        self._alarm_start = self._alarm_start if onset is None else onset
        return [Event("alarm", onset, raised_at=time)] if onset is not None and not was_raised else []

    def _are_eyes_hidden(self, measurement: Measurement) -> bool:
        """Continues through a loss of the face that is too short for face_lost, so that one of the two is reported."""
        if self._state != "unknown" or not measurement.has_frame or self._frozen_timer.is_active:
            return False
        is_running = self._timers["eyes_hidden"].start is not None
        return measurement.has_face or (is_running and not self._timers["face_lost"].is_active)

    def _is_perclos_high(self, _: Measurement) -> bool:
        limit = self._settings.perclos_limit * (_PERCLOS_RELEASE_FRACTION if self._timers["perclos"].is_active else 1)
        return self._is_perclos_ready and (self._perclos.value or 0) >= limit

    def _is_positive(self, name: str, _: Measurement) -> bool:
        threshold = _AUXILIARY_RELEASE if self._timers[name].is_active else _AUXILIARY_ONSET
        return (self._smoothers[name].value or 0.0) >= threshold

    def _count_events(self, events: list[Event]) -> list[Event]:
        for event in events:
            self._event_counts[event.type] += 1
            if event.type in CLOSURE_GRADES and event.end is not None:
                self._longest_closure = max(self._longest_closure, event.end - event.start)
        return events
