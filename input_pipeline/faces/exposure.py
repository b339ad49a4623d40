"""Brightens and denoises underexposed frames. A normally exposed frame is returned unchanged, as the same array.

Without this, low light hides dark faces from the detector and the eye model long before it hides light ones.
"""

import math

import cv2
import numpy as np

from input_pipeline.media.pixels import Image

_METER_SIZE = (32, 24)
_HIGHLIGHT_QUANTILE = 0.98
# Highlights up to the first gray level are raised to the second. From there the gain falls to 1 at the third, without
# a step, so that a recording near the limit does not flicker.
_DARK_LEVEL, _TARGET_LEVEL, _NORMAL_LEVEL = 64, 200, 96
_FACE_LEVEL_FACTOR = 2  # The limits for a face are half of those for a frame, since skin can be dark.
_SHADOW_LEVEL = 24  # A frame with a lower median can hide a face, whatever its highlights.
_MAX_GAIN = 16.0
_NOISE_KERNEL = np.array([[1, -2, 1], [-2, 4, -2], [1, -2, 1]], np.float32)  # Immerkaer, 1996. Its norm is 6.
_NOISE_PATCH_SIDE = 128
_MAX_CLEAN_NOISE = 4.0  # The standard deviation after the gain, in gray levels, up to which no filter runs.
_AVERAGE_SECONDS = 0.2  # The time constant of the temporal filter where nothing moves.
_MOTION_BLOCK_SIDE = 8
# The squared change of a block's mean, in noise variances, at which it counts as static and as moving.
_STATIC_CHANGE, _MOVING_CHANGE = 2.0, 10.0
_BLUR_PER_NOISE, _MAX_BLUR = 0.05, 2.0  # The Gaussian's sigma in pixels, for each gray level of remaining noise.


class ExposureNormalizer:
    """Applies a gain, then a recursive average where the picture is static, then a blur for the remaining noise."""

    def __init__(self) -> None:
        self._average: np.ndarray | None = None
        self._frame_count, self._time = 0, -math.inf

    def normalize_frame(self, image: Image, time: float = 0.0, face_pixels: Image | None = None) -> Image:
        """Returns `image` with a normal exposure.

        Args:
            image: The next frame. A still image is the first frame of a new normalizer.
            time: Seconds.
            face_pixels: The part of `image` that shows the face, which can be dark against a bright background.
        """
        previous, self._average = self._average, None
        elapsed, self._time = time - self._time, time
        gain = _compute_gain(image, face_pixels)
        if gain == 1:
            return image
        noise = _estimate_noise(image)
        if noise * gain <= _MAX_CLEAN_NOISE:
            return cv2.convertScaleAbs(image, alpha=gain)
        self._average, weight = image.astype(np.float32), 1.0
        if previous is None or previous.shape != image.shape:
            self._frame_count = 1
        else:
            self._frame_count += 1
            weight = max(1 - math.exp(-elapsed / _AVERAGE_SECONDS), 1 / self._frame_count)
            self._average = _blend_static_regions(self._average, previous, weight, noise)
        sigma = min(_BLUR_PER_NOISE * gain * noise * math.sqrt(weight), _MAX_BLUR)
        return cv2.GaussianBlur(cv2.convertScaleAbs(self._average, alpha=gain), (0, 0), sigma)


def brighten_shadows(image: Image) -> Image | None:
    """Returns a copy that is exposed for the shadows, or None unless most of `image` is dark, as around a lamp."""
    level = _measure_level(image, 0.5)
    if not 0 < level < _SHADOW_LEVEL:
        return None
    return cv2.convertScaleAbs(cv2.blur(image, (2, 2)), alpha=min(_NORMAL_LEVEL / level, _MAX_GAIN))


def _compute_gain(image: Image, face_pixels: Image | None) -> float:
    level = _measure_level(image, _HIGHLIGHT_QUANTILE)
    if face_pixels is not None and face_pixels.size:
        level = min(level, _FACE_LEVEL_FACTOR * _measure_level(face_pixels, _HIGHLIGHT_QUANTILE))
    if not 0 < level < _NORMAL_LEVEL:
        return 1.0
    target = float(np.interp(level, (_DARK_LEVEL, _NORMAL_LEVEL), (_TARGET_LEVEL, _NORMAL_LEVEL)))
    return min(target / level, _MAX_GAIN)


def _measure_level(image: Image, quantile: float) -> int:
    """Returns a quantile of the gray levels on a sparse grid."""
    samples = cv2.cvtColor(cv2.resize(image, _METER_SIZE, interpolation=cv2.INTER_NEAREST), cv2.COLOR_RGB2GRAY).ravel()
    rank = int(quantile * samples.size)
    samples.partition(rank)
    return int(samples[rank])


def _estimate_noise(image: Image) -> float:
    """Returns the noise's standard deviation in gray levels, from the center of the green channel."""
    top, left = (max(0, side - _NOISE_PATCH_SIDE) // 2 for side in image.shape[:2])
    patch = image[top : top + _NOISE_PATCH_SIDE, left : left + _NOISE_PATCH_SIDE, 1]
    return math.sqrt(math.pi / 2) * float(np.abs(cv2.filter2D(patch, cv2.CV_32F, _NOISE_KERNEL)).mean()) / 6


def _blend_static_regions(frame: np.ndarray, average: np.ndarray, min_weight: float, noise: float) -> np.ndarray:
    """Gives `frame` a weight of `min_weight` where it differs from `average` by noise alone, and 1 where it moved."""
    size = frame.shape[1::-1]
    block_grid = [max(1, side // _MOTION_BLOCK_SIDE) for side in size]
    difference = cv2.resize(frame[..., 1] - average[..., 1], block_grid, interpolation=cv2.INTER_AREA)
    change = cv2.blur(difference**2, (3, 3)) / (noise / _MOTION_BLOCK_SIDE) ** 2
    motion = (change - _STATIC_CHANGE) / (_MOVING_CHANGE - _STATIC_CHANGE)
    weights = cv2.resize(motion.clip(min_weight, 1), size)
    return cv2.blendLinear(frame, average, weights, 1 - weights)
