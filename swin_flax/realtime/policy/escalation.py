"""Raises an alert's level while its cause lasts, and lowers it step by step afterward."""

from collections.abc import Sequence

from swin_flax.realtime.records import TIME_EPSILON, Event


class AlertEscalator:
    """The level, from 0 to 3, of one group of causes. A cause that returns during the recovery resumes at that level.

    Args:
        thresholds: The accumulated seconds at which each level begins. The caller detects the first.
        recovery_seconds: The duration without a cause that lowers the level by one.
    """

    def __init__(self, thresholds: Sequence[float], recovery_seconds: float) -> None:
        self.level = 0
        self.cause: str | None = None  # None during the recovery.
        self._thresholds, self._recovery_seconds = thresholds, recovery_seconds
        self._cause_seconds = self._recovered_seconds = 0.0

    def update(
        self, time: float, elapsed: float, cause: str | None, start: float, is_paused: bool = False
    ) -> list[Event]:
        """Returns an `alert` when a cause begins, changes or reaches a higher level.

        Args:
            time: The frame's time.
            elapsed: Seconds since the previous frame.
            cause: The cause that is present, if any.
            start: The cause's onset.
            is_paused: Whether the cause is ending, so that `elapsed` does not count toward the next level.
        """
        previous_cause, previous_level, self.cause = self.cause, self.level, cause
        if cause is None:
            self._recovered_seconds += 0.0 if previous_cause else elapsed
            while self.level and self._recovered_seconds >= self._recovery_seconds - TIME_EPSILON:
                self.level, self._recovered_seconds = self.level - 1, self._recovered_seconds - self._recovery_seconds
                self._cause_seconds = self._thresholds[self.level - 1] if self.level else 0.0
            return []
        added_seconds = elapsed if previous_cause and not is_paused else 0.0
        self._cause_seconds = max(self._cause_seconds + added_seconds, self._thresholds[0])
        self._recovered_seconds = 0.0
        self.level = sum(self._cause_seconds >= threshold - TIME_EPSILON for threshold in self._thresholds)
        if cause == previous_cause and self.level == previous_level:
            return []
        return [Event("alert", start, raised_at=time, details={"cause": cause, "level": self.level})]
