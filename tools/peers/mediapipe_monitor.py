"""The reference driver monitor: MediaPipe's eye aspect ratio (EAR), mouth opening and head pose. Prints JSON.

Given a video, it runs Face Mesh on every frame. Given a zip file of images and `face_landmarker.task`, it prints each
image's yaw and pitch from Face Landmarker's transformation matrix, which is MediaPipe's own head pose.
"""

import json
import sys
import time
import zipfile
from typing import Any

import cv2
import mediapipe
import numpy as np

# Each outline: a corner, two points of the upper edge, the other corner, two points of the lower edge.
EYE_LANDMARK_INDICES = ((33, 160, 158, 133, 153, 144), (362, 385, 387, 263, 373, 380))
MOUTH_LANDMARK_INDICES = (78, 82, 312, 308, 317, 87)
POSE_LANDMARK_INDICES = (33, 263, 10, 152)  # The outer eye corners, the forehead and the chin.
THRESHOLDS = (0.25, 0.2)
ALARM_SECONDS = 1.0


def compute_aspect_ratio(points: np.ndarray) -> float:
    first, second, width = np.linalg.norm(points[[1, 2, 0], :2] - points[[5, 4, 3], :2], axis=1)
    return float((first + second) / (2 * width))


def compute_signals(landmarks: Any, width: int, height: int) -> tuple[float, ...]:
    """Returns the EAR, the mouth opening, and yaw, pitch and roll in radians."""
    right_eye, left_eye, mouth, (right, left, top, bottom) = (
        np.array([(landmarks[i].x * width, landmarks[i].y * height, landmarks[i].z * width) for i in indices])
        for indices in (*EYE_LANDMARK_INDICES, MOUTH_LANDMARK_INDICES, POSE_LANDMARK_INDICES)
    )
    across, down = left - right, bottom - top
    angles = np.arctan2([-across[2], -down[2], across[1]], [across[0], down[1], across[0]])
    return (compute_aspect_ratio(right_eye) + compute_aspect_ratio(left_eye)) / 2, compute_aspect_ratio(mouth), *angles


def find_closures(closed: np.ndarray, frame_rate: float) -> list[list[float]]:
    edges = np.flatnonzero(np.diff(closed, prepend=False, append=False)).reshape(-1, 2) / frame_rate
    return [[start, end] for start, end in edges.tolist() if end - start >= ALARM_SECONDS]


def monitor_video(path: str) -> dict[str, Any]:
    capture, ratios = cv2.VideoCapture(path), []
    with mediapipe.solutions.face_mesh.FaceMesh(refine_landmarks=True) as mesh:
        mesh.process(np.zeros((480, 640, 3), np.uint8))  # Loads the models.
        start = time.perf_counter()
        while (capture_result := capture.read())[0]:
            height, width = capture_result[1].shape[:2]
            faces = mesh.process(cv2.cvtColor(capture_result[1], cv2.COLOR_BGR2RGB)).multi_face_landmarks
            ratios.append(compute_signals(faces[0].landmark, width, height)[0] if faces else np.nan)
        seconds = time.perf_counter() - start
    frame_rate = capture.get(cv2.CAP_PROP_FPS)
    closures = {str(threshold): find_closures(np.array(ratios) < threshold, frame_rate) for threshold in THRESHOLDS}
    return {"frames": len(ratios), "seconds": seconds, "closures": closures}


def estimate_poses(archive_path: str, model_path: str) -> dict[str, list[float]]:
    """Returns yaw and pitch in degrees, with the monitor's signs, for each image in which a face is found."""
    poses = {}
    landmarker_type, tasks = mediapipe.tasks.vision.FaceLandmarker, mediapipe.tasks
    options = tasks.vision.FaceLandmarkerOptions(
        tasks.BaseOptions(model_path), output_facial_transformation_matrixes=True
    )
    with zipfile.ZipFile(archive_path) as archive, landmarker_type.create_from_options(options) as landmarker:
        for name in (name for name in archive.namelist() if name.endswith(".jpg")):
            pixels = cv2.imdecode(np.frombuffer(archive.read(name), np.uint8), cv2.IMREAD_COLOR_RGB)
            result = landmarker.detect(mediapipe.Image(mediapipe.ImageFormat.SRGB, pixels))
            for matrix in result.facial_transformation_matrixes:
                x, y, z = matrix[:3, 2]
                poses[name] = np.degrees([np.arctan2(-x, z), np.arctan2(y, np.hypot(x, z))]).tolist()
    return poses


if __name__ == "__main__":
    print(json.dumps(monitor_video(sys.argv[1]) if len(sys.argv) == 2 else estimate_poses(*sys.argv[1:])))
