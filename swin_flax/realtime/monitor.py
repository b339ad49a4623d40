"""`swin_flax.Monitor`: perception and policy, for a caller's own capture loop."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.media.pixels import convert_to_rgb
from input_pipeline.media.video import Video
from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_seat
from swin_flax.inference.examples import resolve_attributes
from swin_flax.inference.loading import open_model
from swin_flax.inference.model import Model
from swin_flax.realtime.perception.eye_model_check import validate_eye_model
from swin_flax.realtime.perception.face_analyzer import FaceAnalyzer, is_eye_model
from swin_flax.realtime.perception.temporal_classifier import LEVEL_NAME, TemporalClassifier, find_encoder
from swin_flax.realtime.policy.alert_policy import LANDMARK_EVENT_TYPES, AlertPolicy
from swin_flax.realtime.records import MEASUREMENT_COLUMNS, RESULT_COLUMNS, Event, FrameResult
from swin_flax.realtime.settings import MonitorSettings

ModelOrPath = str | os.PathLike[str] | Model


class Monitor:
    """Computes face signals, alarms and events from timed frames. A research tool, not a certified safety device.

    Args:
        model: One model or several. The one with the classes `open` and `closed` replaces the packaged eye model; the
            others are auxiliary models. A temporal model over embeddings needs its frame model among them, which then
            serves only as its encoder.
        settings: The policy's thresholds.
        detector: A face detector's name. By default, the one that cropped the models' training data, or `yunet`.
        gender: The driver's gender, for gender-conditioned models.
        attributes: The driver's other attributes, for models that are conditioned on one.
        seat: Which face is the driver's: `largest`, `left` or `right`. By default the largest, with a
            `driver_ambiguous` warning if a second face has a similar size.
        live: Whether auxiliary models run in a background thread, so that they delay no frame.
        check_model: Whether to reject an eye model that fails `validate_eye_model`.
        eyes_only: Whether to run without the face mesh and its weights, and so without head pose and mouth opening.
            The `haar` detector implies it.

    Raises:
        UserError: Weights cannot be downloaded, the eye model is rejected, or two models detect the same class.
    """

    def __init__(
        self,
        model: ModelOrPath | Sequence[ModelOrPath] = (),
        settings: MonitorSettings | None = None,
        *,
        detector: str | None = None,
        gender: str = "unknown",
        attributes: Mapping[str, object] | None = None,
        seat: str | None = None,
        live: bool = False,
        check_model: bool = True,
        eyes_only: bool = False,
    ) -> None:
        entries: Sequence[Any] = model if isinstance(model, list | tuple) else [model] if model else []
        models = [open_model(entry) if isinstance(entry, str | os.PathLike) else entry for entry in entries]
        self.settings = settings or MonitorSettings()
        gender, values = resolve_attributes([model.info for model in models], gender, attributes)
        encoders = {id(model): find_encoder(model, models) for model in models if model.info.architecture.sequence}
        models = [model for model in models if model not in encoders.values()]
        eye_models = [model for model in models if is_eye_model(model) and id(model) not in encoders]
        if len(eye_models) > 1:
            raise UserError(f"{len(eye_models)} models have the classes open and closed. Give one of each type.")
        if eye_models and check_model:
            validate_eye_model(eye_models[0])
        eye_model = eye_models[0] if eye_models else open_model(None)
        others = _name_auxiliary_models([model for model in models if model not in eye_models])
        frame_models = {name: model for name, model in others.items() if id(model) not in encoders}
        detector = detector or next((encoder.info.detector for encoder in encoders.values() if encoder), None)
        self.analyzer = FaceAnalyzer(
            eye_model, frame_models, detector, gender, values, parse_seat(seat), live, eyes_only
        )
        self._temporal_classifiers = {
            name: TemporalClassifier(model, encoders[id(model)], gender, values, live)
            for name, model in others.items()
            if id(model) in encoders
        }
        self.auxiliary_names = [*frame_models, *self._temporal_classifiers]  # The keys of `FrameResult.others`.
        self._policy = AlertPolicy(self.settings, self.auxiliary_names)

    def preview(self, video: Video) -> None:
        """Selects the driver from frames across a recording, in case its start shows only a passenger."""
        self.analyzer.tracker.scan_recording(video)

    def update(self, frame: np.ndarray | None, time: float) -> FrameResult:
        """Processes one frame.

        Args:
            frame: RGB or grayscale uint8 pixels, or None while the source delivers no frame.
            time: Seconds on a monotonic clock.

        Raises:
            UserError: `frame` has another dtype or shape, or `time` has decreased or stopped advancing.
        """
        self._policy.validate_time(time := float(time))
        measurement, image, face = self.analyzer.measure_frame(None if frame is None else convert_to_rgb(frame), time)
        if self._temporal_classifiers:
            levels = {name: each.poll(measurement, image, face) for name, each in self._temporal_classifiers.items()}
            measurement = dataclasses.replace(measurement, others={**measurement.others, **levels})
        return dataclasses.replace(self._policy.update(measurement), image=image, face=face)

    def finish(self) -> list[Event]:
        """Ends the events that are in progress at the last frame, and returns them."""
        return self._policy.finish()

    def summary(self) -> dict[str, Any]:
        """Returns the frame and event counts, the time in each eye state, and the settings."""
        return self._policy.build_summary()


def _name_auxiliary_models(models: Sequence[Model]) -> dict[str, Model]:
    """Names each model after its positive class, with `_model` appended if an event type or column has that name."""
    reserved_names = {*AlertPolicy(MonitorSettings()).event_types, *RESULT_COLUMNS, *MEASUREMENT_COLUMNS}
    reserved_names -= set(LANDMARK_EVENT_TYPES)
    named_models = {}
    for model in models:
        is_scale = model.info.architecture.sequence and model.info.class_values
        if (name := model.info.positive_class or (LEVEL_NAME if is_scale else None)) is None:
            raise UserError(f"The model of {model.info.class_names} has no positive class. Prepare with --positive.")
        name = f"{name}_model" if name in reserved_names else name
        if name in named_models:
            raise UserError(f"Two models have positive_class={name!r}. Give one of each type.")
        named_models[name] = model
    return named_models
