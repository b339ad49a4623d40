"""The records that pass from perception to the policy, and from the policy to the sinks. Times are seconds."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image

EyeState = Literal["open", "closed", "unknown"]
EyeProbabilities = tuple[float | None, float | None]  # P(closed) of each of EYE_TYPES; None if it is not visible.
EYE_TYPES = ("right_eye", "left_eye")  # In the order of a face's landmarks.
CLOSURE_GRADES = ("blink", "microsleep", "sleep", "unresponsive")
SOURCE_FAULTS = ("source_lost", "source_frozen")  # The eye state is unknown from the start of these events.
# The frame table has these columns, each group followed by one column for each auxiliary model.
RESULT_COLUMNS = [
    *("frame", "time", "face", "state", *EYE_TYPES, "closure", "closure_seconds", "alarm", "perclos", "score"),
    *("neutral_yaw", "neutral_pitch", "is_looking_away", "alert_level", "alert_cause"),
]
MEASUREMENT_COLUMNS = ["has_frame", "is_repeat", "is_driver_ambiguous", "yaw", "pitch", "roll", "mouth_opening"]
STORED_DECIMALS = 4  # Perception rounds probabilities to this, so that the stored table holds the policy's exact input.
# Timestamps are sums of floats: 30 frames at 30 fps must compare equal to 1 s.
TIME_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The policy's only input for one frame. It holds no pixels and depends on no `MonitorSettings`."""

    time: float
    has_frame: bool = True
    has_face: bool = True
    is_repeat: bool = False  # Whether the picture is unchanged since an earlier frame.
    is_driver_ambiguous: bool = False
    eyes: EyeProbabilities = (None, None)
    # Each auxiliary model's raw probability, by its positive class. None in a frame without a new prediction.
    others: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    # Degrees relative to the camera, or None while unknown.
    yaw: float | None = None  # Positive toward the picture's left.
    pitch: float | None = None  # Positive up.
    roll: float | None = None  # Positive clockwise in the picture.
    mouth_opening: float | None = None  # The gap between the lips, divided by the distance between their corners.


@dataclasses.dataclass(frozen=True)
class Event:
    """An interval with `start` and `end`, or an alarm, alert or warning, which has `raised_at` and no `end`."""

    type: str
    start: float
    end: float | None = None
    raised_at: float | None = None
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        raised_at = {} if self.raised_at is None else {"raised_at": self.raised_at}
        fields = {"type": self.type, "start": self.start, "end": self.end, **raised_at, **self.details}
        return {name: round(value, 3) if isinstance(value, float) else value for name, value in fields.items()}


@dataclasses.dataclass(frozen=True)
class FrameResult:
    """The policy's output for one frame. `Monitor` adds `image` and `face`."""

    measurement: Measurement
    state: EyeState
    closure: str | None  # The current grade of the closure in progress.
    closure_seconds: float
    alarm: bool
    is_unobserved: bool  # Whether the eye state has been unknown for `MonitorSettings.unobserved_seconds`.
    conditions: list[str]  # The types of the events whose warning has been emitted and that have not ended.
    perclos: float | None
    is_perclos_ready: bool  # False while less than half of the window has a known eye state.
    score: int  # The frame counter of `MonitorSettings.rule="paper"`.
    others: dict[str, float | None]  # Each auxiliary model's smoothed probability, by its positive class.
    events: list[Event]  # Emitted in this frame.
    neutral_yaw: float | None = None  # The learned pose of a driver who faces the road.
    neutral_pitch: float | None = None
    is_looking_away: bool = False
    alert_level: int = 0  # From 0 to 3. It falls gradually after its cause has ended.
    alert_cause: str | None = None  # None without an alert, and while its level falls.
    image: Image | None = None  # Upright; `face` is in its pixel coordinates.
    face: Face | None = None

    @property
    def time(self) -> float:
        return self.measurement.time

    @property
    def eyes(self) -> EyeProbabilities:
        return self.measurement.eyes

    @property
    def yaw(self) -> float | None:
        return self.measurement.yaw

    @property
    def pitch(self) -> float | None:
        return self.measurement.pitch

    @property
    def roll(self) -> float | None:
        return self.measurement.roll

    @property
    def mouth_opening(self) -> float | None:
        return self.measurement.mouth_opening
