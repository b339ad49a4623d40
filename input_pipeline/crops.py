"""The one crop function, which gives a model the same pixels in training and in the car."""

import dataclasses
import math
from collections.abc import Iterable

import cv2
import numpy as np
from jaxtyping import Float

from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image, downscale_image
from swin_flax.core.labels import FACE_CROP_TYPES


@dataclasses.dataclass(frozen=True)
class CropSettings:
    """Lengths are in face widths. The field names are the keys of `crop_settings` in summary.json and model.json."""

    margin: float = 0.2
    eyes_width: float = 0.85
    eyes_height: float = 0.35
    eye_side: float = 0.3  # Matches the framing of MRL's images.
    mouth_side: float = 0.6
    mouth_drop: float = 0.06  # A yawn opens downward from the mouth corners.
    max_pixels: int = 256  # The longer side of a crop.


DEFAULT_CROP_SETTINGS = CropSettings()


def compute_crop_geometry(
    face: Face, crop_type: str, settings: CropSettings = DEFAULT_CROP_SETTINGS
) -> tuple[Float[np.ndarray, "2 3"], tuple[int, int]]:
    """Returns the affine map from crop to image coordinates, and the crop's (width, height) before `max_pixels`."""
    right_eye, left_eye, _, right_corner, left_corner = face.landmarks
    eye_line = left_eye - right_eye
    angle = math.atan2(eye_line[1], eye_line[0])
    cos, sin, aspect_ratio = math.cos(angle), math.sin(angle), face.height / face.width
    match crop_type:
        case "face" | "face_margin":
            scale = 1 if crop_type == "face" else 1 + 2 * settings.margin
            center, lengths = face.center, (scale, scale * aspect_ratio)
        case "eyes":
            center, lengths = (right_eye + left_eye) / 2, (settings.eyes_width, settings.eyes_height)
        case "left_eye" | "right_eye":
            center, lengths = left_eye if crop_type == "left_eye" else right_eye, (settings.eye_side, settings.eye_side)
        case "mouth":
            offset = np.array([-sin, cos]) * settings.mouth_drop * face.width
            center, lengths = (right_corner + left_corner) / 2 + offset, (settings.mouth_side, settings.mouth_side)
        case _:
            raise ValueError(f"crop_type={crop_type!r} is not one of {FACE_CROP_TYPES}.")
    width, height = (max(1, round(length * face.width)) for length in lengths)
    (x, y), u, v = center, (width - 1) / 2, (height - 1) / 2
    return np.array([[cos, -sin, x - cos * u + sin * v], [sin, cos, y - sin * u - cos * v]]), (width, height)


def crop_face(
    image: Image,
    face: Face,
    crop_types: Iterable[str] = FACE_CROP_TYPES,
    settings: CropSettings = DEFAULT_CROP_SETTINGS,
) -> dict[str, Image]:
    """Extracts crops aligned to the eye line, at the image's resolution up to `max_pixels`. Borders are replicated."""
    crops = {}
    for crop_type in crop_types:
        to_image, size = compute_crop_geometry(face, crop_type, settings)
        # The warp itself downscales by up to half, which saves a pass over the pixels.
        scale = min(1, max(0.5, settings.max_pixels / max(size)))
        to_image = to_image @ [[1 / scale, 0, (1 / scale - 1) / 2], [0, 1 / scale, (1 / scale - 1) / 2], [0, 0, 1]]
        size = (max(1, round(size[0] * scale)), max(1, round(size[1] * scale)))
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        aligned = cv2.warpAffine(image, to_image, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        crops[crop_type] = downscale_image(aligned, settings.max_pixels)
    return crops
