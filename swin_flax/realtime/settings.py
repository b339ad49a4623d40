"""The policy's thresholds. Each field is also a flag of `swin-flax monitor` and a key of its summary."""

import dataclasses
import math
from typing import Any

from swin_flax.core.errors import UserError

ALARM_RULES = ("seconds", "paper")


def _make_field(default: Any, help_text: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": help_text})


@dataclasses.dataclass(frozen=True)
class MonitorSettings:
    microsleep_seconds: float = _make_field(1.0, "minimum duration of a microsleep, which raises the alarm")
    sleep_seconds: float = _make_field(3.0, "minimum duration of a closure graded sleep")
    unresponsive_seconds: float = _make_field(6.0, "minimum duration of a closure graded unresponsive")
    closed_above: float = _make_field(0.75, "minimum P(closed) of a closed eye")
    open_below: float = _make_field(0.3, "maximum P(closed) of an open eye; between the two, the eye is unknown")
    reopen_seconds: float = _make_field(0.25, "duration of open eyes that ends a closure")
    face_lost_seconds: float = _make_field(0.5, "minimum duration of a face_lost event")
    eyes_hidden_seconds: float = _make_field(2.0, "minimum duration of an eyes_hidden event")
    perclos_seconds: float = _make_field(60.0, "window of PERCLOS, the fraction of time with closed eyes")
    perclos_limit: float = _make_field(0.15, "minimum PERCLOS of a perclos event")
    smoothing_seconds: float = _make_field(0.5, "time constant that smooths yawn and drowsiness models")
    rule: str = _make_field(ALARM_RULES[0], "alarm rule: seconds, or paper for a score that counts frames")
    score_limit: int = _make_field(15, "score at which the paper rule raises the alarm")
    frozen_seconds: float = _make_field(5.0, "minimum duration of one repeated picture in a source_frozen event")
    unobserved_seconds: float = _make_field(3.0, "duration of an unknown eye state, from any cause, before the chime")
    yawn_opening: float = _make_field(0.3, "minimum gap between the lips in a yawn, in mouth widths")
    yawn_seconds: float = _make_field(2.0, "minimum duration of that gap in a yawn")
    calibration_seconds: float = _make_field(3.0, "duration of head poses before the first nod or distraction")
    neutral_seconds: float = _make_field(90.0, "window over which the neutral head pose is learned")
    yaw_limit_degrees: float = _make_field(25.0, "minimum yaw of a glance away, from the neutral pose")
    pitch_limit_degrees: float = _make_field(20.0, "minimum pitch of a glance away, from the neutral pose")
    distraction_seconds: float = _make_field(3.0, "minimum duration of one glance that is a distraction")
    glance_total_seconds: float = _make_field(10.0, "minimum total of short glances that are a distraction")
    glance_window_seconds: float = _make_field(30.0, "window of that total")
    refocus_seconds: float = _make_field(2.0, "duration of facing the road that ends a distraction")
    nod_degrees: float = _make_field(20.0, "minimum drop of the head in a nod")
    nod_seconds: float = _make_field(4.0, "maximum duration of a nod with closed eyes")
    open_nod_degrees: float = _make_field(30.0, "minimum drop of the head in a nod with open eyes")
    open_nod_seconds: float = _make_field(0.8, "maximum duration of a nod with open eyes; a longer one is a glance")
    distraction_step_seconds: float = _make_field(5.0, "duration of each alert level of a distraction")
    unobserved_step_seconds: float = _make_field(10.0, "duration of each alert level of a lost face or source")
    recovery_seconds: float = _make_field(5.0, "duration without its cause that lowers an alert by one level")

    def __post_init__(self) -> None:
        if self.rule not in ALARM_RULES:
            raise UserError(f"rule={self.rule!r} must be {' or '.join(ALARM_RULES)}.")
        for name, value in vars(self).items():
            if name != "rule" and not 0 < value < math.inf:
                raise UserError(f"{name}={value} must be positive and finite.")
        if not self.microsleep_seconds < self.sleep_seconds < self.unresponsive_seconds:
            raise UserError(
                f"microsleep_seconds={self.microsleep_seconds}, sleep_seconds={self.sleep_seconds} and "
                f"unresponsive_seconds={self.unresponsive_seconds} must increase in that order."
            )
        if not self.open_below <= self.closed_above < 1:
            raise UserError(f"Expected open_below={self.open_below} <= closed_above={self.closed_above} < 1.")
        if self.glance_total_seconds > self.glance_window_seconds:
            raise UserError(
                f"glance_total_seconds={self.glance_total_seconds} must not exceed "
                f"glance_window_seconds={self.glance_window_seconds}."
            )
        if self.perclos_limit >= 1:
            raise UserError(f"perclos_limit={self.perclos_limit} must be a fraction below 1, such as 0.15.")
