"""Head pose and mouth opening, from MediaPipe's 468-point face mesh (Kartynnik et al., 2019), through LiteRT."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from input_pipeline.faces.face import Face
from input_pipeline.faces.search import estimate_roll
from input_pipeline.media.pixels import Image
from swin_flax.core.downloads import Download, fetch_detector_weights

WEIGHTS = Download(
    "face_landmark.tflite",
    "https://storage.googleapis.com/mediapipe-assets/face_landmark.tflite?generation=1676316347980492",
    "1055cb9d4a9ca8b8c688902a3a5194311138ba256bcc94e336d8373a5f30c814",
)
_INPUT_SIDE = 192
# The network's input region, in face sizes. Its center lies below the box's, since a yawn lowers the chin.
_REGION_SCALE, _REGION_DROP = 1.35, 0.04
# Mesh indices. The pairs are symmetric points that no expression moves: eye corners, temples, cheeks and nostrils.
_RIGHT_POINTS = [33, 133, 127, 234, 93, 70, 54, 129, 116]
_LEFT_POINTS = [263, 362, 356, 454, 323, 300, 284, 358, 345]
_FOREHEAD, _CHIN, _UPPER_LIP, _LOWER_LIP, _RIGHT_CORNER, _LEFT_CORNER = 10, 152, 13, 14, 78, 308
# The mesh underestimates rotations, so each angle is corrected by a piecewise linear function: the knot in degrees, the
# slope, and the additional slope beyond the knot. The `head_pose` benchmark fits the slopes on Pointing'04.
YAW_CALIBRATION, PITCH_CALIBRATION = (40.0, 1.19, 0.85), (20.0, 1.87, -0.5)

Landmarks = Float[np.ndarray, "468 3"]  # x, y and depth along the image's axes, at an arbitrary scale and origin.


class FaceSignals(NamedTuple):
    """See `Measurement` for the units."""

    yaw: float | None = None
    pitch: float | None = None
    roll: float | None = None
    mouth_opening: float | None = None


class FaceMesh:
    """Raises UserError if the weights are neither on disk nor downloadable."""

    def __init__(self) -> None:
        from ai_edge_litert.interpreter import Interpreter  # It takes 18 MB, which `eyes_only` saves.

        alternative = (
            "`--eyes-only` (in Python, `eyes_only=True`) needs no file, but finds no yawn, nod or distraction."
        )
        path = fetch_detector_weights(WEIGHTS, alternative)
        self._interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1)
        self._interpreter.allocate_tensors()
        self._input_index = self._interpreter.get_input_details()[0]["index"]
        self._output_indices = [output["index"] for output in self._interpreter.get_output_details()]

    def predict_landmarks(self, image: Image, face: Face) -> Landmarks | None:
        """Returns None if the network sees no face in the region."""
        matrix = np.asarray(cv2.getRotationMatrix2D(face.center.tolist(), estimate_roll(face), 1), float)
        rotation, scale = matrix[:, :2].copy(), _INPUT_SIDE / (_REGION_SCALE * face.size)
        matrix[:, 2] -= face.center + np.array([0, _REGION_DROP * face.size])
        matrix *= scale
        matrix[:, 2] += _INPUT_SIDE / 2
        region = cv2.warpAffine(image, matrix, (_INPUT_SIDE, _INPUT_SIDE), borderMode=cv2.BORDER_REPLICATE)
        self._interpreter.set_tensor(self._input_index, region[None] * np.float32(1 / 255))
        self._interpreter.invoke()
        coordinates, face_logit = map(self._interpreter.get_tensor, self._output_indices)
        landmarks = coordinates.reshape(-1, 3)
        landmarks[:, :2] = landmarks[:, :2] @ rotation
        return landmarks if face_logit.item() >= 0 else None

    def measure_face(self, image: Image, face: Face) -> FaceSignals:
        if (landmarks := self.predict_landmarks(image, face)) is None:
            return FaceSignals()
        yaw, pitch, roll = compute_mesh_angles(landmarks)
        gap = math.dist(landmarks[_UPPER_LIP], landmarks[_LOWER_LIP])
        mouth_opening = gap / math.dist(landmarks[_RIGHT_CORNER], landmarks[_LEFT_CORNER])
        yaw, pitch = calibrate_angle(yaw, *YAW_CALIBRATION), calibrate_angle(pitch, *PITCH_CALIBRATION)
        return FaceSignals(round(yaw, 1), round(pitch, 1), round(roll, 1), round(mouth_opening, 3))


def compute_mesh_angles(landmarks: Landmarks) -> tuple[float, float, float]:
    """Returns the uncalibrated yaw, pitch and roll in degrees."""
    across = (landmarks[_LEFT_POINTS] - landmarks[_RIGHT_POINTS]).sum(axis=0)
    x, y, z = np.cross(across, landmarks[_CHIN] - landmarks[_FOREHEAD]).tolist()  # Points from the face to the nape.
    yaw, pitch, roll = math.atan2(x, z), math.atan2(y, math.hypot(x, z)), math.atan2(across[1], across[0])
    return math.degrees(yaw), math.degrees(pitch), math.degrees(roll)


def calibrate_angle(degrees: float, knot: float, slope: float, extra_slope: float) -> float:
    magnitude = slope * abs(degrees) + extra_slope * max(abs(degrees) - knot, 0)
    return math.copysign(min(magnitude, 90.0), degrees)
