"""Predictions for images, directories, videos and arrays."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from etils import epath

from input_pipeline.crops import CropSettings
from input_pipeline.faces.face import Detector
from input_pipeline.media.pixels import downscale_image
from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_seat
from swin_flax.detectors import create_detector
from swin_flax.inference.examples import (
    Example,
    classify_examples,
    crop_example,
    resolve_attributes,
    validate_image_model,
)
from swin_flax.inference.inputs import Input, InputFrame, Status, list_inputs, read_input_frames
from swin_flax.inference.loading import open_model
from swin_flax.inference.model import Model, predict_classes


@dataclasses.dataclass(frozen=True)
class Prediction:
    path: str | None  # None for an array.
    frame: int | None
    status: Status
    predicted: str | None = None
    probability: float | None = None  # Of the positive class or, if there is none, of the predicted class.
    probabilities: dict[str, float] | None = None
    time: float | None = None  # Seconds from a video's first frame. None for an image.


class Predictor:
    """A model with the face detection and cropping of its training data. `load` describes the arguments."""

    def __init__(
        self, model: Model, *, detector: str | None = None, seat: str | None = None, batch_size: int | None = None
    ) -> None:
        validate_image_model(model.info)
        self.model, self.info, self.class_names = model, model.info, model.info.class_names
        self.crop_settings = CropSettings(**self.info.crop_settings)
        self._detector_name = detector or self.info.detector or "yunet"
        self._seat, self._batch_size = parse_seat(seat), batch_size
        self._column_classes = self.class_names if len(self.class_names) > 2 else ()

    def predict(
        self,
        inputs: Input | Iterable[Input],
        *,
        gender: str = "unknown",
        attributes: Mapping[str, object] | None = None,
        cropped: bool = False,
        every: int = 1,
    ) -> list[Prediction]:
        """Returns one prediction for each image, and for each selected frame of each video.

        Args:
            inputs: Paths of images, videos or directories, and uint8 RGB or gray arrays.
            gender: The driver's gender, for a gender-aware model.
            attributes: The value of the attribute that the model is conditioned on, such as `{"glasses": "yes"}`.
            cropped: Whether each image is already the model's crop.
            every: The stride between selected video frames.
        """
        return list(self.stream(inputs, gender=gender, attributes=attributes, cropped=cropped, every=every))

    __call__ = predict

    def stream(
        self,
        inputs: Input | Iterable[Input],
        *,
        gender: str = "unknown",
        attributes: Mapping[str, object] | None = None,
        cropped: bool = False,
        every: int = 1,
    ) -> Iterator[Prediction]:
        """Like `predict`, but yields each prediction when it is ready."""
        examples = self.read_examples(inputs, gender=gender, attributes=attributes, cropped=cropped, every=every)
        # The images are dropped, so that a pending batch holds only crops.
        tagged = ((dataclasses.replace(frame, image=None), example) for frame, example in examples)
        return (self.build_prediction(*result) for result in classify_examples(self.model, tagged, self._batch_size))

    def read_examples(
        self,
        inputs: Input | Iterable[Input],
        *,
        gender: str = "unknown",
        attributes: Mapping[str, object] | None = None,
        cropped: bool = False,
        every: int = 1,
    ) -> Iterator[tuple[InputFrame, Example | None]]:
        """Takes the arguments of `predict`, and yields each frame with its crops, or with None if it has no face."""
        streams = list(self.info.architecture.streams)
        gender, values = resolve_attributes([self.info], gender, attributes)
        if cropped and len(streams) > 1:
            raise UserError(
                f"--cropped takes each image as the model's one crop, and this model needs {', '.join(streams)}. "
                "Give whole frames, without --cropped."
            )
        if every < 1:
            raise UserError(f"--every must be 1 or more, not {every}.")

        def build_example(frame: InputFrame) -> Example | None:
            if frame.image is None or frame.status != "ok":
                return None
            if frame.face is None:
                crop = downscale_image(frame.image, self.crop_settings.max_pixels)
                return Example({streams[0]: crop}, gender, values)
            return crop_example(self.info, frame.image, frame.face, gender, values)

        frames = read_input_frames(list_inputs(inputs), None if cropped else self._detector, self._seat, every)
        return ((frame, build_example(frame)) for frame in frames)

    def build_prediction(self, frame: InputFrame, probabilities: np.ndarray | None) -> Prediction:
        if probabilities is None:
            return Prediction(frame.path, frame.index, frame.status, time=frame.time)
        by_class = dict(zip(self.class_names, probabilities.tolist(), strict=True))
        predicted = self.class_names[predict_classes(probabilities)]
        probability = by_class[self.info.positive_class or predicted]
        return Prediction(frame.path, frame.index, frame.status, predicted, probability, by_class, frame.time)

    @property
    def column_names(self) -> list[str]:
        by_class = [f"probability_{name}" for name in self._column_classes]
        return ["path", "frame", "status", "predicted", "probability", *by_class, "time"]

    def format_row(self, prediction: Prediction) -> list[str | int | None]:
        """Returns the CSV cells, in the order of `column_names`."""
        by_class = [(prediction.probabilities or {}).get(name) for name in self._column_classes]
        numbers = [None if number is None else f"{number:.6g}" for number in (prediction.probability, *by_class)]
        time = None if prediction.time is None else f"{prediction.time:.6f}"
        return [prediction.path, prediction.frame, prediction.status, prediction.predicted, *numbers, time]

    @functools.cached_property
    def _detector(self) -> Detector:
        return create_detector(self._detector_name)


def load(
    model: epath.PathLike | None = None,
    *,
    detector: str | None = None,
    seat: str | None = None,
    batch_size: int | None = None,
    kernels: str = "auto",
) -> Predictor:
    """Opens a trained model for prediction.

    Args:
        model: A workdir, a bundle or an exported model. The default is the packaged eye model.
        detector: "yunet", "retinaface" or "haar". The default is the detector of the model's training data.
        seat: Which face is the driver's: "largest", or "left" or "right" as seen in the image. Without it, a
            video with two lasting faces of similar size raises a UserError.
        batch_size: Rows per model call. The default depends on the input size and the device.
        kernels: "auto", "reference" or "triton". An exported model cannot use "triton".

    Raises:
        UserError: The model is missing or damaged, or an argument is invalid.
    """
    return Predictor(open_model(model, kernels), detector=detector, seat=seat, batch_size=batch_size)
