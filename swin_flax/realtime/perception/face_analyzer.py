"""Reduces a frame to a `Measurement`: tracks the driver's face, and runs the eye model and any auxiliary models."""

import concurrent.futures
import logging
import math
from collections.abc import Mapping

import cv2
import numpy as np

from input_pipeline.faces.face import Face
from input_pipeline.faces.tracking import DriverTracker
from input_pipeline.media.pixels import Image
from input_pipeline.preprocess import combine_views, get_crop_views
from swin_flax.core.errors import UserError
from swin_flax.core.labels import FACE_CROP_TYPES
from swin_flax.detectors import create_detector
from swin_flax.inference.examples import NAN_OUTPUT_MESSAGE, Example, build_model_input, crop_example
from swin_flax.inference.model import Model
from swin_flax.realtime.perception.face_mesh import FaceMesh, FaceSignals
from swin_flax.realtime.perception.repeat_detector import RepeatDetector
from swin_flax.realtime.records import EYE_TYPES, STORED_DECIMALS, TIME_EPSILON, EyeProbabilities, Measurement

_MIN_FACE_WIDTH = 32  # Pixels. An eye is then 6 pixels wide.
_MIN_CROP_STD = 1.0  # Gray levels.
_AUXILIARY_INTERVAL_SECONDS = 0.2
_MESH_INTERVAL_SECONDS = 0.125

logger = logging.getLogger(__name__)


class FaceAnalyzer:
    """See `Monitor` for the arguments."""

    def __init__(
        self,
        eye_model: Model,
        others: Mapping[str, Model],
        detector: str | None,
        gender: str,
        attributes: Mapping[str, str],
        seat: str | None,
        live: bool,
        eyes_only: bool,
    ) -> None:
        self.eye_classifier = EyeClassifier(eye_model, gender, attributes)
        self.auxiliary_classifiers = {
            name: AuxiliaryClassifier(model, gender, attributes, live) for name, model in others.items()
        }
        training_detectors = filter(None, (model.info.detector for model in (eye_model, *others.values())))
        detector_name = detector or next(training_detectors, "yunet")
        self.tracker = DriverTracker(create_detector(detector_name), seat, reuse_landmarks=True)
        self._repeat_detector = RepeatDetector()
        if detector_name == "haar" and not eyes_only:
            logger.info("The haar detector loses a turned head, so only the eyes are monitored.")
        self._mesh = None if eyes_only or detector_name == "haar" else FaceMesh()
        self._signals, self._mesh_time = FaceSignals(), -math.inf
        self._mesh_face: Face | None = None

    def measure_frame(self, frame: Image | None, time: float) -> tuple[Measurement, Image | None, Face | None]:
        """Returns the measurement, the upright frame, and the driver's face in it."""
        image, face = (None, None) if frame is None else self.tracker.update(frame, time)
        signals = self._measure_signals(image, face, time)
        measurement = Measurement(
            time,
            has_frame=image is not None,
            has_face=face is not None,
            is_repeat=image is not None and self._repeat_detector.update(image, face, time),
            is_driver_ambiguous=self.tracker.is_ambiguous,
            eyes=self.eye_classifier.classify_eyes(image, face) if image is not None and face else (None, None),
            others={name: other.poll(image, face, time) for name, other in self.auxiliary_classifiers.items()},
            **signals._asdict(),
        )
        return measurement, image, face

    def _measure_signals(self, image: Image | None, face: Face | None, time: float) -> FaceSignals:
        """Holds the last signals until the tracker has a new detection: after a movement, or four times a second."""
        if self._mesh is None or image is None or face is None or face.width < _MIN_FACE_WIDTH:
            self._signals, self._mesh_time, self._mesh_face = FaceSignals(), -math.inf, None
        elif face is not self._mesh_face and time - self._mesh_time >= _MESH_INTERVAL_SECONDS:
            self._signals, self._mesh_time, self._mesh_face = self._mesh.measure_face(image, face), time, face
        return self._signals


def is_eye_model(model: Model) -> bool:
    return set(model.info.class_names) == {"open", "closed"}


class FaceClassifier:
    """A model with the crop geometry that it was trained on."""

    def __init__(self, model: Model, gender: str, attributes: Mapping[str, str]) -> None:
        self.model, self._gender, self._attributes = model, gender, attributes
        self._views = get_crop_views(model.info.architecture.streams, FACE_CROP_TYPES)
        crop_types = {crop_type for view in self._views for crop_type in view.values()}
        self.warmup_example = Example(dict.fromkeys(crop_types, np.zeros((8, 8, 3), np.uint8)), gender, attributes)
        self._predict_views(self.warmup_example)  # A JAX model compiles here, before the first frame.

    def crop_example(self, image: Image, face: Face) -> Example:
        return crop_example(self.model.info, image, face, self._gender, self._attributes)

    def _predict_views(self, example: Example) -> np.ndarray:
        probabilities = self.model.predict_probabilities(*build_model_input(self.model.info.architecture, [example]))
        if not np.isfinite(probabilities).all():
            raise UserError(NAN_OUTPUT_MESSAGE)
        return probabilities


class EyeClassifier(FaceClassifier):
    def classify_eyes(self, image: Image, face: Face) -> EyeProbabilities:
        """A model of both eyes, or of the whole face, gives both eyes the same probability."""
        if face.width < _MIN_FACE_WIDTH:
            return None, None
        example = self.crop_example(image, face)
        closed = self._predict_views(example)[:, self.model.info.class_names.index("closed")].tolist()
        by_type = {name: value for view, value in zip(self._views, closed, strict=True) for name in view.values()}
        right, left = (
            round(by_type.get(name, closed[0]), STORED_DECIMALS)
            if _is_eye_visible(image, point, example.crops.get(name))
            else None
            for name, point in zip(EYE_TYPES, face.landmarks[:2].tolist(), strict=True)
        )
        return right, left


def _is_eye_visible(image: Image, point: list[float], crop: Image | None) -> bool:
    is_inside = 0 <= point[0] < image.shape[1] and 0 <= point[1] < image.shape[0]
    return is_inside and (crop is None or cv2.meanStdDev(crop)[1].max() >= _MIN_CROP_STD)


class AuxiliaryClassifier(FaceClassifier):
    """A yawn or drowsiness model, run five times a second."""

    def __init__(self, model: Model, gender: str, attributes: Mapping[str, str], in_background: bool) -> None:
        super().__init__(model, gender, attributes)
        self._positive_index = model.info.class_names.index(str(model.info.positive_class))
        self._executor = concurrent.futures.ThreadPoolExecutor(1) if in_background else None
        self._pending: concurrent.futures.Future[float] | None = None
        self._submit_time = -math.inf

    def poll(self, image: Image | None, face: Face | None, time: float) -> float | None:
        """Returns the positive class's probability if a prediction has completed since the last call."""
        probability = None
        if self._pending and self._pending.done():
            probability, self._pending = self._pending.result(), None
        is_due = not self._pending and time - self._submit_time >= _AUXILIARY_INTERVAL_SECONDS - TIME_EPSILON
        if is_due and image is not None and face:
            self._submit_time, example = time, self.crop_example(image, face)
            if not self._executor:
                return self._predict_positive(example)
            self._pending = self._executor.submit(self._predict_positive, example)
        return probability

    def _predict_positive(self, example: Example) -> float:
        return round(float(combine_views(self._predict_views(example)[None])[0, self._positive_index]), STORED_DECIMALS)
