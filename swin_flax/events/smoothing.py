"""The rule that turns a model's per-frame probabilities into events."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np
from jaxtyping import Float

from swin_flax.events.matching import Spans, make_spans
from swin_flax.realtime.records import TIME_EPSILON

Series = Float[np.ndarray, " frames"]

# A frame lasts until the next one, unless the gap exceeds both this duration and this many frame periods.
_MAX_GAP_SECONDS, _MAX_GAP_PERIODS = 0.5, 1.5


@dataclasses.dataclass(frozen=True)
class SmoothingRule:
    threshold: float
    smoothing_seconds: float
    min_seconds: float

    def describe(self) -> str:
        return (
            f"Each frame's probability is averaged over a centered window of {self.smoothing_seconds:g} s. A detection "
            f"is a run of frames at {self.threshold:g} or more that lasts at least {self.min_seconds:g} s. Its alarm "
            f"is {self.alarm_seconds:g} s after its start, when a live system could confirm it."
        )

    @property
    def alarm_seconds(self) -> float:
        return self.min_seconds + self.smoothing_seconds / 2


def estimate_frame_period(times: Series) -> float:
    return float(np.median(np.diff(times))) if len(times) > 1 else 0.0


def compute_frame_ends(times: Series, period: float) -> Series:
    """Returns the end of each frame. The last frame, and one before a gap, last one `period`."""
    next_times = np.append(times[1:], np.inf)[: len(times)]
    return np.where(next_times - times <= max(_MAX_GAP_SECONDS, _MAX_GAP_PERIODS * period), next_times, times + period)


def join_frames(starts: Series, ends: Series) -> Spans:
    """Joins each run of frames that touch."""
    if not len(starts):
        return make_spans([])
    has_gap = starts[1:] > ends[:-1]
    return np.stack([starts[np.append(True, has_gap)], ends[np.append(has_gap, True)]], axis=1)


class PredictionDetector:
    """A `Detector` over per-frame probabilities by class. Its threshold is the minimum smoothed probability."""

    def __init__(self, times: Series, ends: Series, probabilities: Mapping[str, Series], rule: SmoothingRule) -> None:
        self._times, self._ends, self._rule = times, ends, rule
        self.latency = rule.smoothing_seconds / 2 + TIME_EPSILON
        radius = rule.smoothing_seconds / 2 + TIME_EPSILON
        lower, upper = np.searchsorted(times, times - radius), np.searchsorted(times, times + radius, side="right")
        sums = {name: np.append(0, np.cumsum(values)) for name, values in probabilities.items()}
        self._smoothed = {name: (values[upper] - values[lower]) / (upper - lower) for name, values in sums.items()}

    def find_spans(self, types: Collection[str], threshold: float | None = None) -> Spans:
        probability = sum((self._smoothed[name] for name in types), np.zeros(len(self._times)))
        is_positive = probability >= (threshold or self._rule.threshold) - TIME_EPSILON
        spans = join_frames(self._times[is_positive], self._ends[is_positive])
        return spans[spans[:, 1] - spans[:, 0] >= self._rule.min_seconds - TIME_EPSILON]

    def find_alarm_times(self, types: Collection[str]) -> np.ndarray:
        return self.find_spans(types)[:, 0] + self._rule.alarm_seconds
