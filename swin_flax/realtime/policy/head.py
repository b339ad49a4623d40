"""Compares the head pose with the driver's own neutral pose, and detects glances away from the road and nods."""

import collections
import dataclasses
import math

import numpy as np

from swin_flax.realtime.records import TIME_EPSILON, Event, EyeState, Measurement
from swin_flax.realtime.settings import MonitorSettings

_SAMPLE_SECONDS = 0.2  # Between samples of the neutral pose.
_SAMPLES_PER_ESTIMATE = 5  # After the calibration.
# A pose that counts as looking away has this weight. Above 0, so that a wrong estimate or a moved camera is corrected.
_AWAY_WEIGHT = 0.3
_RELEASE_FRACTION = 0.8  # Of the angle limits, for the end of a glance.
_MAX_GLANCE_GAP_SECONDS = 0.3
# A face that is lost while it turns away still counts as turned away, for this long.
_MAX_UNSEEN_GLANCE_SECONDS = 15.0
_NOD_RELEASE_FRACTION = 0.5  # Of `nod_degrees`.
_MIN_NOD_SECONDS = 0.2  # Longer than one pose measurement is held.
_MIN_NOD_CLOSED_SECONDS = 0.3  # Longer than the blink that accompanies a shift of gaze.


class NeutralPose:
    """The weighted median of yaw and pitch over `neutral_seconds`, since a driver mostly faces the road."""

    def __init__(self, settings: MonitorSettings) -> None:
        self.yaw: float | None = None
        self.pitch: float | None = None
        self.is_calibrated = False
        self._settings = settings
        self._samples: collections.deque[tuple[float, float, float]] = collections.deque()  # Yaw, pitch, weight.
        self._sample_count, self._sample_time = 0, -math.inf

    def add_sample(self, time: float, yaw: float, pitch: float, weight: float) -> None:
        if time - self._sample_time < _SAMPLE_SECONDS - TIME_EPSILON:
            return
        self._samples.append((yaw, pitch, weight))
        if (len(self._samples) - 1) * _SAMPLE_SECONDS > self._settings.neutral_seconds:
            self._samples.popleft()
        self._sample_count, self._sample_time = self._sample_count + 1, time
        if self.is_calibrated and self._sample_count % _SAMPLES_PER_ESTIMATE:
            return
        yaws, pitches, weights = np.array(list(zip(*self._samples, strict=True)))
        self.yaw, self.pitch = _compute_weighted_median(yaws, weights), _compute_weighted_median(pitches, weights)
        self.is_calibrated = self._sample_count * _SAMPLE_SECONDS >= self._settings.calibration_seconds - TIME_EPSILON


def _compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = values.argsort(kind="stable")
    totals = weights[order].cumsum()
    return float(values[order[totals.searchsorted(totals[-1] / 2)]])


class DistractionDetector:
    """Emits a `warning` for one long glance or many short ones, and a `distraction` once the head has returned."""

    def __init__(self, settings: MonitorSettings) -> None:
        self.start: float | None = None  # Of the distraction in progress.
        self._settings, self._kind, self._was_away = settings, "long", False
        self._glances: collections.deque[list[float]] = collections.deque()  # Start and end.

    def update(self, time: float, is_away: bool) -> list[Event]:
        settings, glances = self._settings, self._glances
        if self._was_away or (is_away and glances and time - glances[-1][1] <= _MAX_GLANCE_GAP_SECONDS):
            glances[-1][1] = time
        elif is_away:
            glances.append([time, time])
        self._was_away = is_away
        if not is_away:
            has_returned = self.start is not None and time - glances[-1][1] >= settings.refocus_seconds - TIME_EPSILON
            return self.finish() if has_returned else []
        window_start = time - settings.glance_window_seconds
        while glances[0][1] < window_start:
            glances.popleft()
        if self.start is not None:
            return []
        if time - glances[-1][0] >= settings.distraction_seconds - TIME_EPSILON:
            self.start, self._kind = glances[-1][0], "long"
        elif sum(end - max(start, window_start) for start, end in glances) >= settings.glance_total_seconds:
            self.start, self._kind = max(glances[0][0], window_start), "repeated"
        else:
            return []
        return [Event("warning", self.start, raised_at=time, details={"cause": "distraction"})]

    def finish(self) -> list[Event]:
        if self.start is None:
            return []
        event = Event("distraction", self.start, self._glances[-1][1], details={"kind": self._kind})
        self.start, self._was_away = None, False
        self._glances.clear()
        return [event]


@dataclasses.dataclass
class _Dip:
    start: float
    depth: float = 0.0  # Degrees below the neutral pitch.
    closed_seconds: float = 0.0  # With closed eyes, or with the face out of view.
    has_turned: bool = False


class NodDetector:
    """Emits a `nod` when the head drops and returns. A head that stays down with open eyes is reading something."""

    def __init__(self, settings: MonitorSettings) -> None:
        self._settings = settings
        self._dip: _Dip | None = None

    def update(self, time: float, closed_seconds: float, depth: float | None, is_turned: bool) -> list[Event]:
        """`depth` is in degrees below the neutral pitch. `closed_seconds` is the closed time since the last call."""
        settings, dip = self._settings, self._dip
        if dip is None:
            if depth is not None and depth >= settings.nod_degrees:
                self._dip = _Dip(time, depth, has_turned=is_turned)
            return []
        dip.closed_seconds += closed_seconds
        if depth is None or depth >= _NOD_RELEASE_FRACTION * settings.nod_degrees:
            dip.depth, dip.has_turned = max(dip.depth, depth or 0.0), dip.has_turned or is_turned
            return []
        self._dip, has_closed = None, dip.closed_seconds >= _MIN_NOD_CLOSED_SECONDS - TIME_EPSILON
        max_seconds = settings.nod_seconds if has_closed else settings.open_nod_seconds
        is_shallow = not has_closed and dip.depth < settings.open_nod_degrees
        if (
            dip.has_turned
            or is_shallow
            or not _MIN_NOD_SECONDS + TIME_EPSILON < time - dip.start <= max_seconds + TIME_EPSILON
        ):
            return []
        return [Event("nod", dip.start, time, details={"degrees": dip.depth, "seen_closed": dip.closed_seconds})]


class HeadPolicy:
    """Learns the neutral pose, and passes each frame's deviation from it to the two detectors."""

    def __init__(self, settings: MonitorSettings) -> None:
        self.neutral, self.distractions = NeutralPose(settings), DistractionDetector(settings)
        self.is_looking_away, self.away_seconds = False, 0.0
        self._settings, self._nods = settings, NodDetector(settings)
        self._pose_time = -math.inf

    def update(
        self, frame: Measurement, elapsed: float, state: EyeState, *, is_live: bool, is_yawning: bool, has_alarm: bool
    ) -> list[Event]:
        """Processes one frame.

        Args:
            frame: The frame's measurement.
            elapsed: Seconds since the previous frame.
            state: The eye state.
            is_live: False while the source is lost or frozen.
            is_yawning: A yawn tilts the head, so the pitch is then ignored.
            has_alarm: A head that drops during a closure is part of that event, so the pitch is then ignored too.
        """
        settings, neutral, time = self._settings, self.neutral, frame.time
        self.away_seconds += elapsed * self.is_looking_away
        depth, is_turned = None, False
        if not is_live or frame.yaw is None or frame.pitch is None:
            is_recent = time - self._pose_time <= _MAX_UNSEEN_GLANCE_SECONDS
            self.is_looking_away &= is_live and is_recent and not has_alarm
        else:
            self._pose_time = time
            if neutral.is_calibrated and neutral.yaw is not None and neutral.pitch is not None:
                scale = _RELEASE_FRACTION if self.is_looking_away else 1
                depth = 0.0 if is_yawning else neutral.pitch - frame.pitch
                is_turned = abs(frame.yaw - neutral.yaw) >= scale * settings.yaw_limit_degrees
                is_tilted = abs(depth) >= scale * settings.pitch_limit_degrees and not has_alarm
                self.is_looking_away = is_turned or is_tilted
            if state != "closed" and not is_yawning and not has_alarm:
                neutral.add_sample(time, frame.yaw, frame.pitch, _AWAY_WEIGHT if self.is_looking_away else 1.0)
        closed_seconds = elapsed * (is_live and (state == "closed" or not frame.has_face))
        events = self._nods.update(time, closed_seconds, depth, is_turned)
        return events + self.distractions.update(time, self.is_looking_away)
