"""The accuracy of the monitor's signals: head pose against MediaPipe's, mouth opening, and eye state in low light."""

import collections
import csv
import json
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np
import scipy.stats

from input_pipeline.faces.face import Face
from input_pipeline.faces.search import ImageDriverFinder
from input_pipeline.media.images import read_image
from input_pipeline.media.pixels import Image
from swin_flax.core.downloads import Download, fetch_detector_weights
from swin_flax.detectors import create_detector
from swin_flax.realtime.monitor import Monitor
from swin_flax.realtime.perception import face_mesh
from tools.benchmarks.harness import Row, build_row, get_test_data_path
from tools.benchmarks.monitor import run_mediapipe

PEER_WEIGHTS = Download(
    "face_landmarker.task",
    "https://raw.githubusercontent.com/google-ai-edge/mediapipe-samples/ece8a1f99726a364509be9d07835a69ef65d3e35/"
    "examples/face_landmarker/ios/FaceLandmarker/face_landmarker.task",
    "64184e229b263107bc2b804c6625db1341ff2bb731874b0bcc2fe6544e0bc9ff",
)
DRIVING_LIMITS = (45, 30)  # Degrees of yaw and pitch.
EXTREME_POSE_WEIGHT = 0.2  # In the calibration, for poses beyond those limits.
LOW_LIGHT_GAINS, NOISE_SIGMA, FRAME_COUNT, FRAME_RATE = (1.0, 0.2, 0.1), 4, 20, 10


def _read_images(archive_name: str, table_name: str) -> Iterator[tuple[dict[str, str], Image]]:
    with zipfile.ZipFile(get_test_data_path(archive_name)) as archive:
        for row in csv.DictReader(archive.read(table_name).decode().splitlines()):
            yield row, read_image(archive.read(str(PurePosixPath(table_name).parent / row["path"])))


def _find_faces(archive_name: str, table_name: str) -> Iterator[tuple[dict[str, str], Image, Face | None]]:
    finder = ImageDriverFinder(create_detector("yunet"), "largest")
    for row, image in _read_images(archive_name, table_name):
        yield row, *finder.find_drivers([image], [row["path"]])[0]


def _cross_validate(
    angles: np.ndarray, labels: np.ndarray, subjects: np.ndarray, weights: np.ndarray, knot: float, has_offset: bool
) -> tuple[np.ndarray, list[float]]:
    """Returns each image's error with a calibration fitted on the other subjects, and the slopes fitted on all."""
    beyond_knot = np.sign(angles) * (np.abs(angles) - knot).clip(0)
    features = np.column_stack([angles, beyond_knot, np.full(len(angles), has_offset)])

    def fit_calibration(mask: np.ndarray) -> np.ndarray:
        scale = np.sqrt(weights[mask])
        return np.linalg.lstsq(features[mask] * scale[:, None], labels[mask] * scale)[0]

    predictions = np.zeros(len(angles))
    for subject in set(subjects):
        predictions[subjects == subject] = features[subjects == subject] @ fit_calibration(subjects != subject)
    return np.abs(predictions.clip(-90, 90) - labels), fit_calibration(weights > 0)[:2].round(2).tolist()


def benchmark_head_pose() -> list[Row]:
    """Mean absolute errors on the images of Pointing'04 in which both systems find a face."""
    weights_path = fetch_detector_weights(PEER_WEIGHTS, "The `head_pose` row needs it.")
    peer_poses = json.loads(run_mediapipe(get_test_data_path("head_pose.zip"), weights_path).stdout.splitlines()[-1])
    mesh, poses, rows = face_mesh.FaceMesh(), {}, []
    for row, image, face in _find_faces("head_pose.zip", "poses.csv"):
        if face and (landmarks := mesh.predict_landmarks(image, face)) is not None:
            poses[row["path"]] = face_mesh.compute_mesh_angles(landmarks)
            rows += [row] if row["path"] in peer_poses else []
    labels = np.array([[row["yaw"], row["pitch"]] for row in rows], float)
    ours, peer = (np.array([system[row["path"]] for row in rows]) for system in (poses, peer_poses))
    subjects, is_driving = np.array([row["subject"] for row in rows]), (np.abs(labels) <= DRIVING_LIMITS).all(axis=1)
    weights, results = np.where(is_driving, 1, EXTREME_POSE_WEIGHT), []
    calibrations = {"yaw": face_mesh.YAW_CALIBRATION, "pitch": face_mesh.PITCH_CALIBRATION}
    for axis, (name, (knot, *_)) in enumerate(calibrations.items()):
        errors, slopes = _cross_validate(ours[:, axis], labels[:, axis], subjects, weights, knot, has_offset=False)
        peer_errors, _ = _cross_validate(peer[:, axis], labels[:, axis], subjects, weights, knot, has_offset=True)
        for case, mask in (("driving range", is_driving), ("all poses", weights > 0)):
            results.append(
                build_row(
                    "head_pose",
                    [errors[mask].mean()],
                    [np.abs(peer[mask, axis] - labels[mask, axis]).mean()],
                    "degrees",
                    case=f"{name}, {case}",
                    peer_calibrated=peer_errors[mask].mean(),
                    images=int(mask.sum()),
                    slopes=slopes,
                    faces_found={"ours": len(poses), "peer": len(peer_poses)},
                )
                | {"speedup": None}
            )
    return results


def benchmark_mouth_opening() -> list[Row]:
    """The AUC of `mouth_opening` on the yawn frames. A frame without a measurement counts as a closed mouth."""
    mesh, openings = face_mesh.FaceMesh(), collections.defaultdict(list)
    for row, image, face in _find_faces("yawn_frames.zip", "yawn_frames/manifest.csv"):
        openings[row["label"]].append((face and mesh.measure_face(image, face).mouth_opening) or 0.0)
    yawns, others = np.array(openings["yawn"]), np.array(openings["no_yawn"])
    auc = scipy.stats.mannwhitneyu(yawns, others).statistic / (len(yawns) * len(others))
    rates = {"recall_at_0.3": (yawns >= 0.3).mean(), "false_positive_rate_at_0.3": (others >= 0.3).mean()}
    return [{"name": "mouth_opening", "ours": auc, "peer": None, "speedup": None, "unit": "AUC", **rates}]


def benchmark_low_light() -> list[Row]:
    """The fraction of frames in which a darkened portrait's open eyes are read as open, by self-reported ethnicity."""
    rng = np.random.default_rng(0)
    states: dict[tuple[str, float], list[str]] = collections.defaultdict(list)
    for row, image in _read_images("portraits.zip", "portraits.csv"):
        noise = NOISE_SIGMA * rng.standard_normal((FRAME_COUNT, *image.shape[:2], 1), np.float32)
        for gain in LOW_LIGHT_GAINS:
            monitor, frames = Monitor(eyes_only=True), (np.float32(gain) * image + noise).clip(0, 255).astype(np.uint8)
            results = (monitor.update(frame, index / FRAME_RATE) for index, frame in enumerate(frames))
            states[row["ethnicity"], gain] += [result.state for result in results]
    return [
        {"name": "low_light", "case": f"{group}, gain {gain}", "ours": values.count("open") / len(values), "peer": None}
        | {"speedup": None, "unit": "open", "portraits": len(values) // FRAME_COUNT}
        for (group, gain), values in sorted(states.items())
    ]


ROWS = {"head_pose": benchmark_head_pose, "mouth_opening": benchmark_mouth_opening, "low_light": benchmark_low_light}
