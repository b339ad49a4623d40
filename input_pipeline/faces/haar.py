"""Haar cascades, as in the eye-state paper: the face, then the eyes inside it. OpenCV ships the files."""

import threading
from collections.abc import Sequence
from pathlib import Path

import cv2
import cv2.data
import numpy as np

from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image

# In units of the cascade's square. The box matches that of the other detectors, so crops are comparable.
_BOX = np.array([[0.095, -0.06], [0.905, 1.05]])
_DEFAULT_LANDMARKS = np.array([[0.325, 0.375], [0.675, 0.375], [0.5, 0.6], [0.36, 0.77], [0.64, 0.77]])
_EYE_SEARCH_SIDE = 96
_MAX_EYE_OFFSET = 0.1  # Farther from the default position, a detection is an eyebrow or a nostril.


class Haar:
    name = "haar"
    region_side = 192
    upright_score = 0.0

    def __init__(self) -> None:
        self._thread_local = threading.local()

    def detect(self, images: Sequence[Image]) -> list[list[Face]]:
        return [self._detect_faces(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)) for image in images]

    def _get_cascade(self, name: str) -> cv2.CascadeClassifier:
        cascades = vars(self._thread_local)
        if name not in cascades:
            cascades[name] = cv2.CascadeClassifier(str(Path(cv2.data.haarcascades) / f"haarcascade_{name}.xml"))
        return cascades[name]

    def _detect_faces(self, gray: np.ndarray) -> list[Face]:
        # OpenCV's default face cascade gives a false positive in about one cabin frame in ten.
        min_side = min(gray.shape) // 8
        squares = self._get_cascade("frontalface_alt2").detectMultiScale(gray, 1.1, 3, minSize=(min_side, min_side))
        faces = []
        for x, y, side, _ in sorted(map(tuple, squares)):  # OpenCV's order depends on its threads.
            landmarks = self._locate_landmarks(gray[y : y + side, x : x + side])
            faces.append(Face(_BOX.ravel(), landmarks).transform(side, (x, y)))
        return faces

    def _locate_landmarks(self, square: np.ndarray) -> np.ndarray:
        """The mouth, which has no cascade, and closed eyes, which the cascade misses, keep their default positions."""
        upper = cv2.resize(square, (_EYE_SEARCH_SIDE, _EYE_SEARCH_SIDE))[: round(0.6 * _EYE_SEARCH_SIDE)]
        boxes = np.reshape(self._get_cascade("eye").detectMultiScale(upper, 1.1, 3), (-1, 4))
        centers = (boxes[:, :2] + boxes[:, 2:] / 2) / _EYE_SEARCH_SIDE
        landmarks = _DEFAULT_LANDMARKS.copy()
        for eye in (0, 1):
            matches = centers[np.linalg.norm(centers - _DEFAULT_LANDMARKS[eye], axis=1) < _MAX_EYE_OFFSET]
            if len(matches):
                landmarks[eye] = matches.mean(axis=0)
        return landmarks
