"""Face search in single images: in the downscaled image, or in the region around a known face."""

import dataclasses
import math
from collections.abc import Sequence

import cv2
import numpy as np

from input_pipeline.faces.exposure import ExposureNormalizer, brighten_shadows
from input_pipeline.faces.face import Detector, Face
from input_pipeline.media.pixels import Image, downscale_image, rotate_image
from swin_flax.core.errors import UserError

SEARCH_SIDES = (320, 640)  # Pixels. The second is tried only when the first finds no face.
REGION_SCALE = 1.7  # The side of the region around a known face, in face sizes.
_FRONT_SEAT_SIZE_RATIO = 0.55  # A face below this fraction of the largest face's size is in a back seat.
_MAX_AMBIGUOUS_IMAGE_COUNT = 4  # A longer run of images with two faces shows a passenger, and not a bystander.
_TILT_DEGREES, _MAX_ROLL_DEGREES = 30, 60
# Detectors find most inverted faces too, with lower scores and with the eye landmarks on the mouth. To rotate an image,
# 1 - score must fall below these multiples of its value before the rotation, and of 1 - `Detector.upright_score`.
_ROTATION_MARGIN, _ROTATION_TOLERANCE = 0.85, 1.7


class AmbiguousDriverError(UserError):
    def __init__(self, name: object) -> None:
        super().__init__(
            f"{name} shows two faces of similar size, and either could be the driver's. Choose with --driver left, "
            "--driver right (as seen in the image) or --driver largest; in Python, with `seat`."
        )


def detect_faces(detector: Detector, images: Sequence[Image], sides: Sequence[int] = SEARCH_SIDES) -> list[list[Face]]:
    """Returns every face in each image. A mostly dark image with none is searched again, exposed for its shadows."""
    detections = _detect_at_sides(detector, images, sides)
    for index, image in enumerate(images):
        if not detections[index] and (brightened := brighten_shadows(image)) is not None:
            (detections[index],) = _detect_at_sides(detector, [brightened], sides[:1])
    return detections


def _detect_at_sides(detector: Detector, images: Sequence[Image], sides: Sequence[int]) -> list[list[Face]]:
    detections: list[list[Face]] = [[] for _ in images]
    pending = list(range(len(images)))
    for side in sides:
        downscaled = [downscale_image(images[index], side) for index in pending]
        for index, image, faces in zip(pending, downscaled, detector.detect(downscaled), strict=True):
            scale = max(images[index].shape[:2]) / max(image.shape[:2])
            detections[index] = [face.transform(scale) for face in faces if min(face.width, face.height) > 1]
        pending = [index for index in pending if not detections[index] and max(images[index].shape[:2]) > side]
    return detections


def correct_orientation(detector: Detector, image: Image, faces: list[Face]) -> tuple[int, list[Face]]:
    """Finds the rotation of an image that is sideways or upside down without metadata that says so.

    Args:
        detector: The detector. One without scores never rotates an image.
        image: The image.
        faces: The faces that `detect_faces` found in it.

    Returns:
        The counterclockwise quarter turns that make the image upright, and the faces in the rotated image.
    """

    def compute_uncertainty(faces: list[Face]) -> float:
        return 1 - max((face.score for face in faces), default=0.0)

    uncertainty, upright_uncertainty = compute_uncertainty(faces), 1 - detector.upright_score
    if uncertainty <= upright_uncertainty:
        return 0, faces
    downscaled = downscale_image(image, SEARCH_SIDES[0])
    rotated = detect_faces(detector, [rotate_image(downscaled, quarter_turns) for quarter_turns in (1, 2, 3)])
    best = min(rotated, key=compute_uncertainty)
    if compute_uncertainty(best) >= min(_ROTATION_MARGIN * uncertainty, _ROTATION_TOLERANCE * upright_uncertainty):
        return 0, faces
    return rotated.index(best) + 1, [face.transform(max(image.shape[:2]) / max(downscaled.shape[:2])) for face in best]


def detect_in_region(
    detector: Detector, images: Sequence[Image], known_faces: Sequence[Face], rolls: Sequence[float] = ()
) -> list[Face | None]:
    """Detects each known face again, at one input size, which keeps the landmarks stable.

    Args:
        detector: The detector.
        images: One image for each known face.
        known_faces: Where to search.
        rolls: The degrees of each face's roll to undo before detection. By default, none.
    """
    side = detector.region_side
    regions = [_extract_region(image, face, side) for image, face in zip(images, known_faces, strict=True)]
    rolls = rolls or [0] * len(images)
    rotations = [cv2.getRotationMatrix2D((side / 2, side / 2), roll, 1) for roll in rolls]
    inputs = [
        cv2.warpAffine(region[0], matrix, (side, side)) for region, matrix in zip(regions, rotations, strict=True)
    ]
    results = []
    for index, faces in enumerate(detector.detect(inputs)):
        inverse, (_, scale, corner) = cv2.invertAffineTransform(rotations[index]), regions[index]
        candidates = [face.rotate(inverse).transform(scale, corner) for face in faces]
        results.append(find_nearest_face(candidates, known_faces[index], max_distance=0.6))
    return results


def correct_tilt(detector: Detector, image: Image, face: Face) -> Face:
    """Returns a better detection if the face scores clearly higher with a roll undone, and else `face` itself.

    YuNet puts the eyes of a tilted face almost level, so the landmarks do not reveal the tilt.
    """
    if not detector.upright_score:
        return face
    candidates = detect_in_region(detector, [image] * 2, [face] * 2, (-_TILT_DEGREES, _TILT_DEGREES))
    best = max(filter(None, candidates), key=lambda candidate: candidate.score, default=face)
    is_better = best.score >= detector.upright_score and 1 - best.score < _ROTATION_MARGIN * (1 - face.score)
    return best if is_better else face


def estimate_roll(face: Face) -> float:
    """Returns degrees. The line from the eyes to the mouth gives the roll even in profile."""
    x, y = face.landmarks[3:].mean(axis=0) - face.landmarks[:2].mean(axis=0)
    return min(max(-math.degrees(math.atan2(x, y)), -_MAX_ROLL_DEGREES), _MAX_ROLL_DEGREES)


def _extract_region(image: Image, face: Face, side: int) -> tuple[Image, float, Sequence[float]]:
    """Returns the region's pixels, and the scale and offset that map them back to the image."""
    length = max(8, round(REGION_SCALE * face.size))
    corner = np.round(face.center - length / 2).astype(int)
    left, top = corner.clip(0)
    inside = image[top : max(0, corner[1] + length), left : max(0, corner[0] + length)]
    square = np.zeros((length, length, 3), np.uint8)
    square[top - corner[1] :, left - corner[0] :][: inside.shape[0], : inside.shape[1]] = inside
    return cv2.resize(downscale_image(square, 2 * side), (side, side)), length / side, corner.tolist()


def find_nearest_face(faces: Sequence[Face], known: Face, max_distance: float) -> Face | None:
    """Returns the nearest face of similar size within `max_distance` face sizes of `known`."""
    limit = max_distance * known.size
    candidates = [face for face in faces if 0.6 < face.size / known.size < 1.7 and face.compute_distance(known) < limit]
    return min(candidates, key=known.compute_distance, default=None)


def select_front_seat_faces(faces: Sequence[Face]) -> list[Face]:
    min_size = _FRONT_SEAT_SIZE_RATIO * max((face.size for face in faces), default=0)
    return [face for face in faces if face.size >= min_size]


def is_driver_ambiguous(faces: Sequence[Face], seat: str | None) -> bool:
    return seat is None and len(select_front_seat_faces(faces)) > 1


def select_driver(faces: Sequence[Face], seat: str | None, image_width: int) -> Face | None:
    """Returns the leftmost or rightmost front-seat face if `seat` is "left" or "right", and else the largest face.

    A lone front-seat face that lies entirely in the other half of the image is a passenger's, so the result is None.
    """
    if seat not in ("left", "right"):
        return max(faces, key=lambda face: face.size, default=None)
    direction, faces = 1 if seat == "right" else -1, select_front_seat_faces(faces)
    if len(faces) == 1 and direction * (image_width / 2 - faces[0].center[0]) > faces[0].width / 2:
        return None
    return max(faces, key=lambda face: direction * face.center[0], default=None)


@dataclasses.dataclass
class ImageDriverFinder:
    """Finds the driver in a sequence of still images, without tracking.

    Attributes:
        detector: The face detector.
        seat: Which face is the driver's: "largest", "left" or "right", or None if the user has not said.
        ambiguous_count: With no `seat`, the consecutive images so far that have two faces of similar size.
    """

    detector: Detector
    seat: str | None = None
    ambiguous_count: int = 0

    def find_drivers(self, images: Sequence[Image], names: Sequence[object]) -> list[tuple[Image, Face | None]]:
        """Returns each image upright and normally exposed, with the driver's face in it.

        Raises:
            AmbiguousDriverError: Too many consecutive images are ambiguous. It names the last one, from `names`.
        """
        results, images = [], [ExposureNormalizer().normalize_frame(image) for image in images]
        for image, name, faces in zip(images, names, detect_faces(self.detector, images), strict=True):
            quarter_turns, faces = correct_orientation(self.detector, image, faces)
            image = rotate_image(image, quarter_turns)
            if driver := select_driver(faces, self.seat, image.shape[1]):
                image = ExposureNormalizer().normalize_frame(image, face_pixels=image[driver.region])
            results.append((image, driver))
            self.ambiguous_count = self.ambiguous_count + 1 if is_driver_ambiguous(faces, self.seat) else 0
            if self.ambiguous_count > _MAX_AMBIGUOUS_IMAGE_COUNT:
                raise AmbiguousDriverError(f"{name}, like the {_MAX_AMBIGUOUS_IMAGE_COUNT} images before it,")
        detected = [(image, face) for image, face in results if face]
        refined = iter(
            detect_in_region(self.detector, [image for image, _ in detected], [face for _, face in detected])
        )
        for index, (image, face) in enumerate(results):
            if face:
                face = next(refined) or face
                is_upright = face.score >= self.detector.upright_score
                results[index] = image, face if is_upright else correct_tilt(self.detector, image, face)
        return results
