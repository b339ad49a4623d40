"""Augments infrared eye crops to resemble those of other cameras.

In MRL the iris is pale, an open eye has a glint, and noise and glasses correlate with the closed class. None of that
holds in daylight, so each transform removes one such cue or adds it to both classes.
"""

import math
from collections.abc import Callable

import cv2
import numpy as np
from jaxtyping import Float32, UInt8

FloatImage = Float32[np.ndarray, "height width *channels"]  # From 0 to 1.
Rng = np.random.Generator


def apply_camera_augmentation(
    pixels: UInt8[np.ndarray, "height width *channels"], rng: Rng
) -> UInt8[np.ndarray, "h w *channels"]:
    image = pixels.astype(np.float32) / 255
    for (probability, transform), sample in zip(_TRANSFORMS, rng.random(len(_TRANSFORMS)).tolist(), strict=True):
        if sample < probability:
            image = transform(image, rng)
    return _to_uint8(image)


def _to_uint8(image: FloatImage) -> UInt8[np.ndarray, "height width *channels"]:
    return cv2.convertScaleAbs(np.maximum(image, 0), alpha=255)


def _sample_uniform(rng: Rng, low: float, high: float) -> float:
    return low + (high - low) * rng.random()


def _make_disk_kernel(image: FloatImage, fraction: float) -> np.ndarray:
    side = max(3, round(fraction * min(image.shape[:2])) | 1)
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))


def _sample_smooth_field(image: FloatImage, rng: Rng, grid_size: int) -> FloatImage:
    """Returns a smooth random field with a standard deviation of about 1."""
    field = cv2.resize(
        rng.standard_normal((grid_size, grid_size), np.float32), image.shape[1::-1], interpolation=cv2.INTER_CUBIC
    )
    return field if image.ndim == 2 else field[..., None]


def _draw_ellipse_mask(
    image: FloatImage, center: tuple[float, float], radii: tuple[float, float], degrees: float, line_width: float = 0
) -> FloatImage:
    """Returns a blurred mask, filled unless `line_width` is set. Lengths are fractions of the image size."""
    height, width = image.shape[:2]
    mask = np.zeros((height, width), np.uint8)
    box = ((center[0] * width, center[1] * height), (2 * radii[0] * width, 2 * radii[1] * height), degrees)
    cv2.ellipse(mask, box, (255,), max(1, round(line_width * width)) if line_width else cv2.FILLED)
    blurred = cv2.GaussianBlur(mask, (3, 3), 0).astype(np.float32) / 255
    return blurred if image.ndim == 2 else blurred[..., None]


def _blend_masked(image: FloatImage, mask: FloatImage, value: FloatImage | float) -> FloatImage:
    return image + mask * (value - image)


def _remove_glints(image: FloatImage, rng: Rng) -> FloatImage:
    skin = float(np.partition(image.ravel(), percentile_index := int(0.95 * image.size))[percentile_index])
    return np.minimum(cv2.morphologyEx(image, cv2.MORPH_OPEN, _make_disk_kernel(image, 0.05)), skin)


def _randomize_exposure(image: FloatImage, rng: Rng) -> FloatImage:
    """Clipped shadows merge the pupil with the iris, as in a brown eye."""
    mean, std = (float(value.mean()) for value in cv2.meanStdDev(image))
    return ((image - mean) * (_sample_uniform(rng, 0.1, 0.3) / (std + 0.004)) + _sample_uniform(rng, 0.35, 0.65)).clip(
        0, 1
    )


def _darken_details(image: FloatImage, rng: Rng) -> FloatImage:
    """Dark lashes, brows and irises."""
    details = cv2.morphologyEx(image, cv2.MORPH_BLACKHAT, _make_disk_kernel(image, _sample_uniform(rng, 0.1, 0.3)))
    return np.maximum(image - _sample_uniform(rng, 0.3, 2) * details, _sample_uniform(rng, 0, 0.15))


def _thicken_details(image: FloatImage, rng: Rng) -> FloatImage:
    """Eyeliner."""
    return image + _sample_uniform(rng, 0.4, 1) * (cv2.erode(image, _make_disk_kernel(image, 0.05)) - image)


def _brighten_details(image: FloatImage, rng: Rng) -> FloatImage:
    """The white of the eye, which is no brighter than skin in infrared, and a shiny lid."""
    details = cv2.morphologyEx(image, cv2.MORPH_TOPHAT, _make_disk_kernel(image, _sample_uniform(rng, 0.1, 0.2)))
    return image + _sample_uniform(rng, 0.3, 1.5) * details


def _darken_eye_socket(image: FloatImage, rng: Rng) -> FloatImage:
    """Deep-set eyes, or eye shadow."""
    center = _sample_uniform(rng, 0.35, 0.65), _sample_uniform(rng, 0.3, 0.6)
    socket = _draw_ellipse_mask(
        image, center, (_sample_uniform(rng, 0.25, 0.5), _sample_uniform(rng, 0.12, 0.3)), _sample_uniform(rng, -20, 20)
    )
    blurred = cv2.GaussianBlur(socket, (0, 0), 0.06 * image.shape[1]).reshape(socket.shape)
    return image * (1 - _sample_uniform(rng, 0.2, 0.6) * blurred)


def _occlude_eye(image: FloatImage, rng: Rng) -> FloatImage:
    """Sunglasses, glare or a hand. The label is kept, so the model learns low confidence on an occluded eye."""
    occluder = _sample_uniform(rng, 0, 1) ** 2 + _sample_uniform(rng, 0.01, 0.15) * _sample_smooth_field(
        image, rng, int(_sample_uniform(rng, 2, 9))
    )
    radius = _sample_uniform(rng, 0.42, 0.8)
    center = _sample_uniform(rng, 0.45, 0.55), _sample_uniform(rng, 0.45, 0.6)
    return _blend_masked(
        image, _draw_ellipse_mask(image, center, (radius, 0.85 * radius), _sample_uniform(rng, -20, 20)), occluder
    )


def _add_glasses(image: FloatImage, rng: Rng) -> FloatImage:
    lens = (
        (_sample_uniform(rng, 0.35, 0.65), _sample_uniform(rng, 0.45, 0.7)),
        (_sample_uniform(rng, 0.45, 0.8), _sample_uniform(rng, 0.25, 0.5)),
        _sample_uniform(rng, -15, 15),
    )
    reflection = 0.7 + 0.3 * _sample_smooth_field(image, rng, 5)
    reflected = _blend_masked(image, _sample_uniform(rng, 0, 0.3) * _draw_ellipse_mask(image, *lens), reflection)
    return _blend_masked(
        reflected, _draw_ellipse_mask(image, *lens, line_width=_sample_uniform(rng, 0.01, 0.08)), rng.random() ** 3
    )


def _add_background(image: FloatImage, rng: Rng) -> FloatImage:
    """Hair or a window, beside the far eye of a turned head."""
    side = 0.5 + math.copysign(_sample_uniform(rng, 0.7, 0.9), rng.random() - 0.5)
    return _blend_masked(
        image, _draw_ellipse_mask(image, (side, rng.random()), (0.5, 1.2), _sample_uniform(rng, -20, 20)), rng.random()
    )


def _add_glint(image: FloatImage, rng: Rng) -> FloatImage:
    radii = _sample_uniform(rng, 0.01, 0.05), _sample_uniform(rng, 0.01, 0.04)
    return _blend_masked(
        image,
        _draw_ellipse_mask(image, (_sample_uniform(rng, 0.2, 0.8), _sample_uniform(rng, 0.2, 0.8)), radii, 0),
        1.0,
    )


def _add_uneven_illumination(image: FloatImage, rng: Rng) -> FloatImage:
    return image * np.exp(
        _sample_uniform(rng, 0.1, 0.45) * _sample_smooth_field(image, rng, int(_sample_uniform(rng, 2, 5)))
    )


def _randomize_gamma(image: FloatImage, rng: Rng) -> FloatImage:
    return image.clip(0, 1) ** math.exp(_sample_uniform(rng, -0.6, 0.7))


def _add_motion_blur(image: FloatImage, rng: Rng) -> FloatImage:
    """Motion blur, as the head turns."""
    return cv2.blur(image, (max(1, round(_sample_uniform(rng, 0.06, 0.25) * image.shape[1])), 1))


def _apply_denoising(image: FloatImage, rng: Rng) -> FloatImage:
    """A camera's noise reduction."""
    return cv2.bilateralFilter(image, 5, _sample_uniform(rng, 0.03, 0.15), 2)


def _reduce_resolution(image: FloatImage, rng: Rng) -> FloatImage:
    """A small face: downsampling, then sharpening, noise and JPEG compression at that resolution."""
    height, width = image.shape[:2]
    scale = min(1, _sample_uniform(rng, 16, 36) / min(height, width))
    downsampled = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    downsampled = downsampled + _sample_uniform(rng, -0.8, 1) * (downsampled - cv2.GaussianBlur(downsampled, (3, 3), 0))
    if rng.random() < 0.3:
        downsampled = _add_noise(downsampled, rng)
    if rng.random() < 0.4:
        _, encoded = cv2.imencode(
            ".jpg", _to_uint8(downsampled), (cv2.IMWRITE_JPEG_QUALITY, int(_sample_uniform(rng, 35, 90)))
        )
        downsampled = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED), np.float32) / 255
    return cv2.resize(downsampled, (width, height))


def _add_noise(image: FloatImage, rng: Rng) -> FloatImage:
    return image + _sample_uniform(rng, 0.05, 0.25) * float(image.std()) * rng.standard_normal(image.shape, np.float32)


# In the order of the light's path: the eye, what is in front of it, the lighting, the camera.
_TRANSFORMS: tuple[tuple[float, Callable[[FloatImage, Rng], FloatImage]], ...] = (
    (0.35, _remove_glints),
    (0.7, _randomize_exposure),
    (0.35, _darken_details),
    (0.25, _thicken_details),
    (0.25, _brighten_details),
    (0.25, _darken_eye_socket),
    (0.02, _occlude_eye),
    (0.15, _add_glasses),
    (0.15, _add_background),
    (0.15, _add_glint),
    (0.5, _add_uneven_illumination),
    (0.5, _randomize_gamma),
    (0.1, _add_motion_blur),
    (0.2, _apply_denoising),
    (0.5, _reduce_resolution),
    (0.15, _add_noise),
)
