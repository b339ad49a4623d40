"""The class of each frame of an annotated video."""

import bisect
import dataclasses
import functools
import operator
from collections.abc import Collection, Mapping, Sequence

from input_pipeline.annotations.model import TIME_RESOLUTION, Interval, Recording, merge_intervals


@dataclasses.dataclass(frozen=True)
class IntervalLabels:
    """A value of `Item.label`.

    Attributes:
        recording: Normalized annotations, as `match_recordings` returns them.
        default_label: The class of the frames outside every interval. None leaves them out.
        excluded_labels: The labels that are not classes. They may overlap classes, which take precedence.
    """

    recording: Recording
    default_label: str | None = None
    excluded_labels: frozenset[str] = frozenset()

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        labels = {interval.label for interval in self.recording.intervals}
        return tuple(sorted(labels | {self.default_label} if self.default_label else labels))

    def select_classes(self, class_names: Collection[str]) -> "IntervalLabels":
        """Excludes the other labels. Raises UserError if a frame would have two of `class_names`."""
        advice = "A frame has one class: correct one of them, or select labels with --tier or --classes."
        self.recording.validate_disjoint((x for x in self.recording.intervals if x.label in class_names), advice)
        return dataclasses.replace(self, excluded_labels=frozenset(self.names).difference(class_names))

    @functools.cached_property
    def _layers(self) -> list[Sequence[Interval]]:
        """The disjoint intervals of the classes, and then those of the excluded labels."""
        return [
            list(
                merge_intervals(x for x in self.recording.intervals if (x.label in self.excluded_labels) == is_excluded)
            )
            for is_excluded in (False, True)
        ]

    def find_label(self, frame: int, time: float | None) -> tuple[str | None, Mapping[str, str]]:
        """Returns the label and the attributes of the frame that has the index `frame` and starts at `time`."""
        position: float = frame
        if self.recording.unit == "seconds":
            assert time is not None
            position = time + 0.999 * TIME_RESOLUTION
        for intervals in self._layers:
            index = bisect.bisect_right(intervals, position, key=operator.attrgetter("start")) - 1
            if index >= 0 and position < intervals[index].end:
                return intervals[index].label, intervals[index].attributes
        return self.default_label, self.recording.attributes
