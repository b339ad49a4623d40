"""A detected face, and the detector interface."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float

from input_pipeline.media.pixels import Image


@dataclasses.dataclass(frozen=True, eq=False)
class Face:
    """In pixels. Left and right are the person's own, so the right eye is on the image's left."""

    box: Float[np.ndarray, "4"]  # Left, top, right, bottom.
    landmarks: Float[np.ndarray, "5 2"]  # (x, y) of right eye, left eye, nose, right and left mouth corner.
    score: float = 1.0

    @property
    def width(self) -> float:
        return float(self.box[2] - self.box[0])

    @property
    def height(self) -> float:
        return float(self.box[3] - self.box[1])

    @property
    def size(self) -> float:
        """The longer side of the box, which changes little when the head turns."""
        return max(self.width, self.height)

    @property
    def center(self) -> Float[np.ndarray, "2"]:
        return (self.box[:2] + self.box[2:]) / 2

    @property
    def region(self) -> tuple[slice, slice]:
        """The box's rows and columns, as an index into the image."""
        left, top, right, bottom = (max(0, int(value)) for value in self.box.tolist())
        return np.s_[top:bottom, left:right]

    def transform(self, scale: float, offset: Sequence[float] = (0.0, 0.0)) -> "Face":
        """Returns the face scaled by `scale`, then translated by `offset`."""
        box = (self.box.reshape(2, 2) * scale + offset).ravel()
        return Face(box, self.landmarks * scale + offset, self.score)

    def rotate(self, matrix: Float[np.ndarray, "2 3"]) -> "Face":
        """Applies an affine rotation to the landmarks and to the center of the box, which stays axis-aligned."""
        offset = matrix[:, :2] @ self.center + matrix[:, 2] - self.center
        return Face(self.box + np.tile(offset, 2), self.landmarks @ matrix[:, :2].T + matrix[:, 2], self.score)

    def compute_distance(self, other: "Face") -> float:
        return float(np.linalg.norm(self.center - other.center))

    def compute_iou(self, other: "Face") -> float:
        """Returns the intersection over union of the boxes."""
        sides = np.minimum(self.box[2:], other.box[2:]) - np.maximum(self.box[:2], other.box[:2])
        intersection = float(sides.clip(0).prod())
        return intersection / (self.width * self.height + other.width * other.height - intersection)


class Detector(Protocol):
    """Detects faces in images at their given size. Thread-safe."""

    name: str
    region_side: int  # The input size, in pixels, for the region around a known face.
    upright_score: float  # Most upright faces score more, and most inverted faces less. 0 if it gives no scores.

    def detect(self, images: Sequence[Image]) -> list[list[Face]]: ...
