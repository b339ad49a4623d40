"""Synthetic grayscale eyes in daylight, with the features that infrared images lack.

Those are a white sclera beside a dark iris, a sideways or lowered gaze, make-up, a turned head and sunglasses.
Lengths are in half widths of the eye; u runs towards the outer corner and v down. Skin has intensity 1.
"""

import math

import cv2
import numpy as np
from jaxtyping import Float32, UInt8

CROP_SIZE = 64
# The eyelid aperture. The minimum for an open eye is that of a driver who looks down at the dashboard.
MIN_OPEN_GAP, OPEN_GAP_RANGE = 0.2, 0.75
CLOSED_GAP = 0.04

Field = Float32[np.ndarray, "side side"]


def render_eye(rng: np.random.Generator, is_closed: bool, is_occluded: bool = False) -> UInt8[np.ndarray, "side side"]:
    """Renders one random eye. The image of an occluded eye does not depend on `is_closed`."""
    canvas = _EyeCanvas(rng)
    gap = rng.uniform(0, CLOSED_GAP) if is_closed else MIN_OPEN_GAP + OPEN_GAP_RANGE * rng.random() ** 1.4
    canvas.draw_eye(gap)
    canvas.draw_surroundings()
    if is_occluded and canvas.sample_bool(0.3):
        canvas.draw_occluder()
    elif is_occluded or canvas.sample_bool(0.25):
        canvas.draw_glasses(is_opaque=is_occluded)
    return canvas.render_image()


class _EyeCanvas:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, uniform = rng, rng.uniform
        y, x = (np.indices((CROP_SIZE, CROP_SIZE), np.float32) - CROP_SIZE / 2) / (CROP_SIZE * uniform(0.25, 0.4))
        self.is_turned = self.sample_bool(0.3)
        max_offset = 0.6 if self.sample_bool(0.3) else 0.15  # The error of a detector's eye landmark.
        x, y = x + uniform(-max_offset, max_offset), y + uniform(-max_offset, max_offset)
        x = x * (uniform(1.15, 2) if self.is_turned else 1)
        self.u = x + 0.04 * self.make_noise(4)
        self.v = y + uniform(-0.3 if self.is_turned else -0.12, 0.2) * x - 0.05 + 0.025 * self.make_noise(5)
        self.softness = uniform(0.04, 0.1)
        self.pixels = np.exp(uniform(0.02, 0.1) * self.make_noise(6) + uniform(0, 0.04) * self.make_noise(24))

    def sample_bool(self, probability: float) -> bool:
        return self.rng.random() < probability

    def make_noise(self, columns: int, rows: int | None = None) -> Field:
        knots = self.rng.standard_normal((rows or columns, columns), np.float32)
        return cv2.resize(knots, (CROP_SIZE, CROP_SIZE), interpolation=cv2.INTER_CUBIC)

    def make_mask(self, depth: Field, softness: float | None = None) -> Field:
        """1 where `depth` is positive, with a soft edge."""
        return (depth / (softness or self.softness) + 0.5).clip(0, 1)

    def make_blob(self, u: float, v: float, width: float, height: float, curve: Field | float = 0.0) -> Field:
        return np.exp(-np.minimum(((self.u - u) / width) ** 2 + ((self.v - v - curve) / height) ** 2, 30))

    def fill_mask(self, mask: Field, intensity: Field | float) -> None:
        self.pixels += mask * (intensity - self.pixels)

    def apply_gain(self, mask: Field, low: float, high: float) -> None:
        self.pixels *= 1 + self.rng.uniform(low, high) * mask

    def draw_eye(self, gap: float) -> None:
        u, v, uniform = self.u, self.v, self.rng.uniform
        arch = np.maximum(1 - u * u, 0)
        # Lids meet low when they rest or look down, and high when the cheek pushes up in a squint.
        sag = uniform(-0.2, 0.35) if gap < 0.4 else uniform(0.1, 0.45) * gap
        lower = sag * arch * (1 + uniform(-0.2, 0.5) * u)
        upper = lower - gap * arch ** uniform(0.7, 1.1) * (1 + uniform(-0.45, 0.25) * u)
        self._draw_socket(top=sag - gap, bottom=sag)
        self._draw_eyeball(
            self.make_mask(np.minimum(v - upper, lower - v)) * self.make_mask(lower - upper - 0.05), upper, sag, gap
        )
        corner_mask = self.make_mask(1 + uniform(0, 0.25) * (u > 0) - np.abs(u), 0.3)
        weight = uniform(0.03, 0.12) if self.sample_bool(0.65) else uniform(0.1, 0.24)
        if gap <= CLOSED_GAP:
            weight += uniform(0, 0.12)  # Both rows of lashes.
        lashes = (
            weight * (0.35 + 0.65 * arch) * (1 + uniform(0, 0.6) * u) * (1 + uniform(0, 0.35) * self.make_noise(28, 4))
        )
        # Lashes stand above an open eye, and hang over the lower lid of a closed one.
        lash_offset = uniform(0.3, 0.9) if gap <= CLOSED_GAP else uniform(0, 0.2)
        line = self.make_mask(lashes / 2 + 0.015 - np.abs(v - upper - (lash_offset - 0.5) * lashes))
        self.apply_gain(corner_mask * line, -0.92, -0.45)
        self.apply_gain(self.make_blob(uniform(-0.2, 0.3), 0, uniform(0.6, 1), uniform(0.1, 0.25), upper), -0.55, 0.05)
        if self.sample_bool(0.3):
            self.apply_gain(
                self.make_blob(uniform(-0.4, 0.3), -weight - 0.08, 0.6, uniform(0.04, 0.1), upper), 0.1, 0.5
            )
        if gap > CLOSED_GAP:
            rim = self.make_blob(0.2, uniform(0.04, 0.12), 0.9, uniform(0.04, 0.1), lower)
            self.apply_gain(rim * corner_mask, -0.8 if self.sample_bool(0.3) else -0.3, 0.1)

    def _draw_socket(self, top: float, bottom: float) -> None:
        uniform, make_blob, curvature = self.rng.uniform, self.make_blob, self.u**2
        self.apply_gain(make_blob(uniform(-0.3, 0.2), uniform(-0.4, 0.1), uniform(1, 1.6), uniform(0.5, 1)), -0.6, 0)
        self.apply_gain(make_blob(uniform(-1.3, -0.9), uniform(-0.5, 0), 0.45, 0.7), -0.5, 0.05)
        self.apply_gain(make_blob(uniform(-0.3, 0.3), top - uniform(0.15, 0.4), 0.6, 0.22), -0.15, 0.5)
        self.apply_gain(make_blob(uniform(-0.5, 0.8), uniform(1, 1.5), 1.2, 0.5), -0.1, 0.4)
        crease = min(top - uniform(0.1, 0.3), uniform(-0.75, -0.2))
        self.apply_gain(
            make_blob(0, crease, 1.1, uniform(0.04, 0.2), -crease * uniform(0.4, 0.9) * curvature), -0.55, 0.05
        )
        for _ in range(2):
            fold_v = bottom + uniform(0.2, 0.75)
            self.apply_gain(
                make_blob(uniform(-0.4, 0.3), fold_v, 0.8, uniform(0.04, 0.16), -uniform(0.1, 0.5) * curvature),
                -0.3,
                0.1,
            )
        if self.sample_bool(0.35):
            for _ in range(3):
                slope = uniform(-0.7, 0.7) * (np.abs(self.u) - 0.7)
                self.apply_gain(
                    make_blob(1.3 if self.sample_bool(0.7) else -1.2, 0, 0.5, uniform(0.03, 0.07), slope), -0.4, -0.1
                )

    def _draw_eyeball(self, opening: Field, upper: Field, sag: float, gap: float) -> None:
        uniform = self.rng.uniform
        gaze = uniform(-0.7, 0.7) if self.sample_bool(0.5) else uniform(-0.2, 0.2)
        radius = uniform(0.36, 0.52)
        iris_v = sag - gap / 2 + uniform(-0.22, 0.08)
        distance = np.hypot(self.u - gaze, self.v - iris_v)
        eyeball = uniform(0.45, 1.7) * (
            1 - uniform(0.1, 0.7) * np.minimum(self.u**2, 1) + uniform(-0.25, 0.25) * self.u
        )
        iris = uniform(0.06, 0.3) if self.sample_bool(0.7) else uniform(0.3, 0.6)
        eyeball += self.make_mask(radius - distance) * (np.minimum(iris, 0.6 * eyeball) - eyeball)
        eyeball += self.make_mask(radius * uniform(0.3, 0.55) - distance) * (0.07 - eyeball)
        eyeball *= 1 - uniform(0.1, 0.7) * self.make_mask(upper + 0.1 - self.v, 0.25)
        if self.sample_bool(0.55):
            glint = self.make_blob(gaze + uniform(-0.25, 0.25), iris_v + uniform(-0.1, 0.15), uniform(0.04, 0.14), 0.06)
            eyeball += uniform(0.3, 1.5) * glint
        self.fill_mask(opening, eyeball)

    def draw_surroundings(self) -> None:
        u, v, uniform = self.u, self.v, self.rng.uniform
        brow = uniform(-1.7, -0.8) + uniform(0.03, 0.25) * (u - uniform(-0.2, 0.6)) ** 2
        brow_mask = self.make_mask(
            uniform(0.08, 0.38) - np.abs(v - brow) + uniform(0, 0.05) * self.make_noise(20), uniform(0.1, 0.5)
        )
        self.apply_gain(brow_mask * self.make_mask(1.6 - np.abs(u), 0.6), -0.85, -0.1)
        if self.is_turned or self.sample_bool(0.3):
            nose = (
                -uniform(0.85 if self.is_turned else 1.2, 1.6) + uniform(0, 0.6) * np.maximum(v, 0) - 0.15 * v * (v < 0)
            )
            self.fill_mask(self.make_mask(nose - u, uniform(0.08, 0.5)), uniform(0.4, 1.8))
        if self.sample_bool(0.8 if self.is_turned else 0.15):
            cheek = uniform(1.05, 1.6) + uniform(0, 0.2) * np.abs(v) + 0.08 * self.make_noise(2, 5)
            self.fill_mask(self.make_mask(u - cheek), self.sample_background())

    def sample_background(self) -> Field:
        """A window, a seat or a reflection: patches with hard edges."""
        uniform = self.rng.uniform
        columns, rows = self.rng.integers(2, 7, 2).tolist()
        edge = self.make_noise(columns, rows) + uniform(0, 0.4) * self.make_noise(16) - uniform(-0.5, 1.2)
        dark, bright = uniform(0.05, 1) ** 2, uniform(0.2, 2.2)
        intensities = dark + (bright - dark) * self.make_mask(edge, uniform(0.1, 1.5))
        return intensities * np.exp(uniform(0, 0.3) * self.make_noise(int(uniform(4, 20))))

    def draw_glasses(self, is_opaque: bool) -> None:
        uniform = self.rng.uniform
        width, height = (uniform(1.35, 2.2), uniform(0.8, 1.6) if is_opaque else uniform(0.65, 1.4))
        u, v = (self.u - uniform(-0.3, 0.4), self.v - uniform(-0.1, 0.4) + uniform(-0.15, 0.15) * self.u)
        squareness = uniform(2, 4.5)
        depth = (1 - (np.abs(u / width) ** squareness + np.abs(v / height) ** squareness) ** (1 / squareness)) * height
        if is_opaque:
            reflection = self.sample_background() if self.sample_bool(0.7) else uniform(0.03, 0.5)
            self.fill_mask(
                self.make_mask(depth), reflection * uniform(0.3, 1) + uniform(0, 0.8) * self.sample_bool(0.4)
            )
            if self.sample_bool(0.4):  # The reflected windshield, as a bright band.
                band = uniform(0.1, 0.4) - np.abs(v - uniform(-0.5, 0.3)) + uniform(0, 0.12) * self.make_noise(14, 3)
                self.fill_mask(
                    self.make_mask(np.minimum(band, depth - uniform(0, 0.4))),
                    uniform(0.5, 2) + 0.2 * self.make_noise(12),
                )
        else:
            self.fill_mask(self.make_mask(depth) * uniform(0, 0.35), self.sample_background())
        rim = self.make_mask(uniform(0.02, 0.14) - np.abs(depth))
        self.fill_mask(
            rim, (uniform(0.03, 0.4) if self.sample_bool(0.7) else uniform(0.6, 1.8)) * np.exp(0.3 * self.make_noise(6))
        )

    def draw_occluder(self) -> None:
        """Fingers, hair, or a crop that missed the eye."""
        uniform = self.rng.uniform
        angle = uniform(0, math.pi)
        projection = math.cos(angle) * self.u + math.sin(angle) * self.v + 0.1 * self.make_noise(3)
        ridges = np.abs(np.sin(projection * uniform(0.5, 4) + uniform(0, 3))) ** uniform(0.2, 1)
        occluder = (
            self.sample_background()
            if self.sample_bool(0.4)
            else uniform(0.2, 1.3) * (1 - uniform(0, 0.6) * (1 - ridges))
        )
        self.fill_mask(
            self.make_mask(uniform(1.2, 3) - np.hypot(self.u, 1.3 * self.v)),
            occluder * np.exp(0.05 * self.make_noise(8)),
        )

    def render_image(self) -> UInt8[np.ndarray, "side side"]:
        uniform = self.rng.uniform
        slope = 0.7 if self.is_turned else 0.3
        sunlight = np.exp(uniform(-slope, slope) * self.u.clip(-2, 2) + uniform(-0.1, 0.2) * self.v)
        if self.sample_bool(0.2):
            sunlight *= 1 + uniform(0.3, 1.2) * self.make_mask(self.make_noise(3), uniform(0.2, 1))
        exposed = cv2.GaussianBlur(self.pixels * sunlight * uniform(0.25, 0.8), (0, 0), uniform(0.4, 1.4))
        return (255 * (exposed + uniform(0, 0.012) * self.make_noise(40)).clip(0, 1)).astype(np.uint8)
