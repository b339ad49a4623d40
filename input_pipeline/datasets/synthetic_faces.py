"""Draws cartoon drivers with exact landmarks, for the synthetic set and for tests."""

import dataclasses
import math

import cv2
import numpy as np

from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image

LIGHTING_GAINS = {"bright": 1.0, "dim": 0.65}
_FRACTION_BITS = 4  # OpenCV draws at fixed-point coordinates.

Color = tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Appearance:
    """Lengths are in face widths."""

    skin: Color = (205, 160, 130)
    hair: Color = (60, 45, 35)
    iris: Color = (50, 40, 30)
    background: Color = (90, 100, 110)
    height: float = 1.3
    eye_distance: float = 0.44
    eye_width: float = 0.24
    mouth_width: float = 0.36
    glasses: bool = False

    @classmethod
    def sample(cls, rng: np.random.Generator) -> "Appearance":
        return cls(
            skin=tuple(rng.uniform(0.6, 1.0) * np.array([225, 180, 150]) + rng.uniform(-8, 8, 3)),
            hair=tuple(rng.uniform(0.15, 1.0) * np.array([150, 115, 80])),
            iris=tuple(rng.uniform(20, 70, 3)),
            background=tuple(rng.uniform(50, 150) + rng.uniform(-25, 25, 3)),
            height=rng.uniform(1.22, 1.38),
            eye_distance=rng.uniform(0.42, 0.47),
            eye_width=rng.uniform(0.23, 0.26),
            mouth_width=rng.uniform(0.32, 0.4),
            glasses=bool(rng.random() < 0.3),
        )


DEFAULT_APPEARANCE = Appearance()


def draw_face(
    rng: np.random.Generator,
    eye_opening: float = 1.0,
    mouth_opening: float = 0.0,
    appearance: Appearance = DEFAULT_APPEARANCE,
    lighting: str = "bright",
    side: int = 96,
) -> tuple[Image, Face]:
    """Returns a square RGB image and its face. Openings are from 0 (closed) to 1. `rng` samples pose and noise."""
    width, roll, yaw_offset = side * rng.uniform(0.52, 0.62), rng.uniform(-15, 15), rng.uniform(-0.04, 0.04)
    center = side * rng.uniform(0.45, 0.55, 2)
    cos, sin = math.cos(math.radians(roll)), math.sin(math.radians(roll))
    frame = np.empty((side, side, 3), np.uint8)
    cv2.rectangle(frame, (0, 0), (side, side), appearance.background, cv2.FILLED)

    def to_image_point(x: float, y: float) -> tuple[float, float]:
        return center[0] + width * (cos * x - sin * y), center[1] + width * (sin * x + cos * y)

    def draw_ellipse(
        x: float, y: float, ellipse_width: float, ellipse_height: float, color: Color, thickness: int = cv2.FILLED
    ) -> None:
        fixed_center = [round(value * 2**_FRACTION_BITS) for value in to_image_point(x, y)]
        radii = [round(length * width * 2 ** (_FRACTION_BITS - 1)) for length in (ellipse_width, ellipse_height)]
        cv2.ellipse(frame, fixed_center, radii, roll, 0, 360, color, thickness, cv2.LINE_AA, _FRACTION_BITS)

    eye_y, nose_y, mouth_y = -0.13, 0.12, 0.33
    eye_xs = (yaw_offset - appearance.eye_distance / 2, yaw_offset + appearance.eye_distance / 2)
    shadow = tuple(0.6 * channel for channel in appearance.skin)
    draw_ellipse(0, -0.14, 1.12, appearance.height - 0.1, appearance.hair)
    draw_ellipse(0, 0, 1, appearance.height, appearance.skin)
    draw_ellipse(1.5 * yaw_offset, nose_y, 0.13, 0.06, shadow)
    gaze, eye_height = rng.uniform(-0.02, 0.02), 0.19 * eye_opening
    for x in eye_xs:
        draw_ellipse(x, eye_y - 0.19, 0.25, 0.025, appearance.hair)
        draw_ellipse(x, eye_y, appearance.eye_width + 0.02, eye_height + 0.02, (45, 30, 30))
        if eye_height > 0.03:
            draw_ellipse(x, eye_y, appearance.eye_width, eye_height - 0.02, (250, 250, 250))
            draw_ellipse(x + gaze, eye_y, 0.08, min(0.1, eye_height - 0.02), appearance.iris)
        if appearance.glasses:
            draw_ellipse(x, eye_y, 0.38, 0.32, shadow, max(1, side // 128))
    mouth_height = 0.34 * mouth_opening
    draw_ellipse(yaw_offset, mouth_y + mouth_height / 4, appearance.mouth_width, mouth_height + 0.06, (150, 70, 70))
    draw_ellipse(yaw_offset, mouth_y + mouth_height / 4, appearance.mouth_width - 0.07, mouth_height, (35, 15, 20))

    gain = LIGHTING_GAINS[lighting] * rng.uniform(0.9, 1.05) * (1 + rng.uniform(-0.1, 0.1) * np.linspace(-1, 1, side))
    noise = (rng.random((side, side, 1), np.float32) - 0.5) * rng.uniform(4, 16)
    pixels = (frame * gain.astype(np.float32)[:, None] + noise).clip(0, 255).astype(np.uint8)

    corners = [to_image_point(yaw_offset + sign * appearance.mouth_width / 2, mouth_y) for sign in (-1, 1)]
    landmarks = np.array(
        [*(to_image_point(x, eye_y) for x in eye_xs), to_image_point(1.5 * yaw_offset, nose_y), *corners]
    )
    half_size = width * np.array([1, appearance.height]) / 2
    return pixels, Face(np.concatenate([center - half_size, center + half_size]), landmarks)
