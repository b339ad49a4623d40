"""A typical preparation script: OpenCV decodes, YuNet sees each kept frame whole, and each crop is a JPEG file.

python -m tools.peers.reference_prepare YUNET.onnx OUTPUT VIDEO...     prints the number of frames with a face
"""

import sys
from pathlib import Path

import cv2
import numpy as np

FRAME_STRIDE = 5


def crop_face(frame: np.ndarray, face: np.ndarray) -> dict[str, np.ndarray]:
    left, top, width, height = face[:4]
    right_eye, left_eye, _, right_corner, left_corner = face[4:14].reshape(5, 2)
    center = (left + width / 2, top + height / 2)
    boxes = {
        "face": (center, width, height),
        "face_margin": (center, 1.4 * width, 1.4 * height),
        "eyes": ((right_eye + left_eye) / 2, 0.85 * width, 0.35 * width),
        "left_eye": (left_eye, 0.3 * width, 0.3 * width),
        "right_eye": (right_eye, 0.3 * width, 0.3 * width),
        "mouth": ((right_corner + left_corner) / 2, 0.6 * width, 0.6 * width),
    }
    return {
        crop_type: frame[max(0, int(y - h / 2)) : int(y + h / 2), max(0, int(x - w / 2)) : int(x + w / 2)]
        for crop_type, ((x, y), w, h) in boxes.items()
    }


def main(weights: str, output: str, *videos: str) -> None:
    detector = cv2.FaceDetectorYN.create(weights, "", (640, 480), 0.6)
    face_count = 0
    for video in videos:
        directory = Path(output) / Path(video).stem
        directory.mkdir(parents=True)
        capture, index = cv2.VideoCapture(video), 0
        while (frame := capture.read()[1]) is not None:
            if index % FRAME_STRIDE == 0:
                detector.setInputSize(frame.shape[1::-1])
                faces = detector.detect(frame)[1]
                if faces is not None:
                    face_count += 1
                    for crop_type, crop in crop_face(frame, max(faces, key=lambda face: face[2] * face[3])).items():
                        cv2.imwrite(str(directory / f"{index}_{crop_type}.jpg"), crop)
            index += 1
    print(face_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
