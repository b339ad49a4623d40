"""YuNet (Wu, Peng and Yu, 2023), through OpenCV."""

import threading
from collections.abc import Sequence

import cv2
import numpy as np

from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image
from swin_flax.core.downloads import Download, fetch_detector_weights

WEIGHTS = Download(
    "face_detection_yunet_2023mar.onnx",
    "https://huggingface.co/opencv/face_detection_yunet/resolve/3cc26e7f1014a5ee5d74a42acee58bafc9d0a310/"
    "face_detection_yunet_2023mar.onnx",
    "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
)
MIN_SCORE = 0.6
_MIN_INPUT_SIDE = 64  # At 32 pixels or fewer OpenCV returns random false positives.


class YuNet:
    name = "yunet"
    region_side = 128
    upright_score = 0.9

    def __init__(self) -> None:
        self._weights = np.fromfile(fetch_detector_weights(WEIGHTS), np.uint8)
        self._thread_local = threading.local()

    def detect(self, images: Sequence[Image]) -> list[list[Face]]:
        return [self._detect_faces(image) for image in images]

    def _detect_faces(self, image: Image) -> list[Face]:
        if min(image.shape[:2]) < _MIN_INPUT_SIDE:
            image = np.pad(image, [(0, max(0, _MIN_INPUT_SIDE - side)) for side in image.shape[:2]] + [(0, 0)])
        size = image.shape[1::-1]
        # A change of input size makes OpenCV reallocate the network, so regions use a separate one.
        networks, is_region = vars(self._thread_local), size == (self.region_side, self.region_side)
        key = "region" if is_region else "whole"
        if key not in networks:
            networks[key] = cv2.FaceDetectorYN.create("onnx", self._weights, np.empty(0, np.uint8), size, MIN_SCORE)
        networks[key].setInputSize(size)
        _, rows = networks[key].detect(cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
        return [
            Face(np.concatenate([row[:2], row[:2] + row[2:4]]), row[4:14].reshape(5, 2), float(row[14]))
            for row in ([] if rows is None else rows.astype(float))
        ]
