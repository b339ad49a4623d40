"""Detects frames that repeat an earlier picture, as a stalled camera or recorder delivers them."""

import math

import cv2
import numpy as np

from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image

_SAMPLE_SIZE, _BLOCK_GRID = (48, 48), (12, 12)
# A re-encoded picture changes at each keyframe, by up to 7 gray levels in a block mean at a standard deviation of 60.
_MIN_BLOCK_TOLERANCE, _BLOCK_TOLERANCE_PER_STD = 3.0, 0.15
# Between keyframes it is decoded identically, whereas sensor noise changes every frame.
_MAX_MEAN_DIFFERENCE = 0.02
_DUPLICATE_TIMEOUT_SECONDS = 1.0

_Region = tuple[slice, slice]


class RepeatDetector:
    """Compares each frame with a reference frame, which is replaced whenever the picture changes.

    Only the reference's face box is compared, if it has one, so a clock drawn on a frozen picture does not count.
    """

    def __init__(self) -> None:
        self._region: _Region | None = None
        self._shape: tuple[int, ...] = ()
        self._samples: np.ndarray = np.empty(0)
        self._blocks: np.ndarray = self._samples
        self._reference_blocks = self._blocks
        self._duplicate_time = -math.inf

    def update(self, image: Image, face: Face | None, time: float) -> bool:
        """Returns whether `image` shows the same picture as the reference frame."""
        if image.shape != self._shape:
            self._shape, self._region = image.shape, None
        if self._region and self._matches_reference(image, self._region, time):
            return True
        region = _get_region(image, face)
        if region != self._region:
            self._region = region
            self._sample_region(image, region)
        self._reference_blocks, self._duplicate_time = self._blocks, time
        return False

    def _matches_reference(self, image: Image, region: _Region, time: float) -> bool:
        previous_samples = self._samples
        self._sample_region(image, region)
        if cv2.norm(self._samples, previous_samples, cv2.NORM_L1) <= _MAX_MEAN_DIFFERENCE * previous_samples.size:
            self._duplicate_time = time
        green_std = cv2.meanStdDev(self._blocks)[1][1, 0]
        tolerance = max(_MIN_BLOCK_TOLERANCE, _BLOCK_TOLERANCE_PER_STD * green_std)
        has_recent_duplicate = time - self._duplicate_time <= _DUPLICATE_TIMEOUT_SECONDS
        return bool(has_recent_duplicate and cv2.norm(self._blocks, self._reference_blocks, cv2.NORM_INF) <= tolerance)

    def _sample_region(self, image: Image, region: _Region) -> None:
        """Stores a grid of single pixels, which keeps the sensor noise, and its block means, which remove it."""
        self._samples = cv2.resize(image[region], _SAMPLE_SIZE, interpolation=cv2.INTER_NEAREST)
        self._blocks = cv2.resize(self._samples, _BLOCK_GRID, interpolation=cv2.INTER_AREA)


def _get_region(image: Image, face: Face | None) -> _Region:
    return face.region if face and image[face.region].size else np.s_[:, :]
