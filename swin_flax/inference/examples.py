"""From crops to probabilities, in batches of one size, so that a model compiles once."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Float, Int32, UInt8

from input_pipeline.crops import CropSettings, crop_face
from input_pipeline.faces.face import Face
from input_pipeline.media.pixels import Image
from input_pipeline.preprocess import combine_views, get_crop_views, preprocess_views
from swin_flax.core.conditions import GENDER, UNKNOWN, normalize_attribute_name
from swin_flax.core.errors import UserError
from swin_flax.core.labels import FACE_CROP_TYPES, parse_gender
from swin_flax.inference.model import Images, Model
from swin_flax.models.architecture import Architecture
from swin_flax.weights.metadata import ModelInfo

# About four crops of 224 px. On a CPU larger batches are no faster, and a single image is padded to a whole batch.
PIXELS_PER_BATCH = 200_000
MAX_DEFAULT_BATCH_SIZE = 32
ACCELERATOR_BATCH_FACTOR = 32
MAX_BATCH_SIZE = 4096
NAN_OUTPUT_MESSAGE = "The model's output is not a number: its training diverged. Train with a lower learning rate."

Tag = TypeVar("Tag")
ViewImages = Mapping[str, UInt8[np.ndarray, "batch views height width channels"]]


@dataclasses.dataclass(frozen=True)
class Example:
    crops: Mapping[str, Image]  # By crop type.
    gender: str = UNKNOWN
    attributes: Mapping[str, str] = dataclasses.field(default_factory=dict)


def resolve_attributes(
    infos: Sequence[ModelInfo], gender: str = UNKNOWN, attributes: Mapping[str, object] | None = None
) -> tuple[str, dict[str, str]]:
    """Validates what the user states about the driver against the models that will read it.

    Returns:
        The normalized gender, and the normalized `attributes`. Gender may be given in either argument.

    Raises:
        UserError: No model is conditioned on an attribute, training did not see its value, or it has two values.
    """
    conditions = [info.architecture.condition for info in infos if info.architecture.conditioning != "none"]
    resolved = {} if parse_gender(gender) == UNKNOWN else {GENDER: parse_gender(gender)}
    for given_name, given_value in (attributes or {}).items():
        name = normalize_attribute_name(given_name)
        values = [condition.parse_value(given_value) for condition in conditions if condition.attribute == name]
        if not values and name != GENDER:
            names = ", ".join(sorted({condition.attribute for condition in conditions})) or "no attribute"
            raise UserError(
                f"--attribute {given_name}={given_value} has no effect: the model is conditioned on {names}."
            )
        value = values[0] if values else parse_gender(str(given_value))
        if resolved.setdefault(name, value) != value:
            raise UserError(f"{name} is given as both {resolved[name]} and {value}. Give one value.")
    return resolved.get(GENDER, UNKNOWN), resolved


def validate_image_model(info: ModelInfo) -> None:
    if info.architecture.sequence:
        raise UserError(
            f"The {info.architecture.backbone} model is a temporal model, which reads feature rows and not images. "
            "Run it with `evaluate` or `monitor`, or in Python with swin_flax.SequenceStream."
        )


def crop_example(
    info: ModelInfo, image: Image, face: Face, gender: str = UNKNOWN, attributes: Mapping[str, str] | None = None
) -> Example:
    """Extracts the crops that a model reads, with the crop settings of its training data."""
    views = get_crop_views(info.architecture.streams, FACE_CROP_TYPES)
    crop_types = {crop_type for view in views for crop_type in view.values()}
    return Example(crop_face(image, face, crop_types, CropSettings(**info.crop_settings)), gender, attributes or {})


def build_model_input(architecture: Architecture, examples: Sequence[Example]) -> tuple[Images, np.ndarray]:
    """Returns images and condition indices, with a row for each view: two for a face if the model reads one eye."""
    views = [preprocess_views(example.crops, architecture.streams, architecture.grey) for example in examples]
    images = {stream: np.concatenate([each[stream] for each in views]) for stream in architecture.streams}
    indices = [architecture.condition.encode_example(example.gender, example.attributes) for example in examples]
    return images, np.array(indices, np.int32).repeat([len(next(iter(each.values()))) for each in views])


def resolve_batch_size(model: Model, batch_size: int | None) -> int:
    """Returns the model's rows per batch. It is even, because the two eyes of a face share a batch."""
    if batch_size is None:
        factor = ACCELERATOR_BATCH_FACTOR if getattr(model, "on_accelerator", False) else 1
        batch_size = factor * _compute_cpu_batch_size(model)
    if not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise UserError(f"The batch size must be from 1 to {MAX_BATCH_SIZE}, not {batch_size}.")
    return batch_size + batch_size % 2


def _compute_cpu_batch_size(model: Model) -> int:
    pixel_count = sum(height * width for height, width in model.info.architecture.streams.values())
    batch_size = max(2, min(PIXELS_PER_BATCH // pixel_count, MAX_DEFAULT_BATCH_SIZE))
    return batch_size + batch_size % 2


def run_on_views(
    function: Callable[[Images, np.ndarray], np.ndarray], images: ViewImages, condition: Int32[np.ndarray, " batch"]
) -> Float[np.ndarray, "batch views outputs"]:
    """Calls a model's `function` with a row for each view. Raises UserError if an output is not finite."""
    rows = {stream: views.reshape(-1, *views.shape[2:]) for stream, views in images.items()}
    view_count = next(iter(images.values())).shape[1]
    outputs = function(rows, condition.repeat(view_count))
    if not np.isfinite(outputs).all():
        raise UserError(NAN_OUTPUT_MESSAGE)
    return outputs.reshape(len(condition), view_count, -1)


def predict_batch(
    model: Model, images: ViewImages, condition: Int32[np.ndarray, " batch"]
) -> Float[np.ndarray, "batch classes"]:
    """Runs the model on every view, and combines the views of each example."""
    return combine_views(run_on_views(model.predict_probabilities, images, condition))


def classify_examples(
    model: Model, tagged_examples: Iterable[tuple[Tag, Example | None]], batch_size: int | None = None
) -> Iterator[tuple[Tag, np.ndarray | None]]:
    """Yields each tag, in order, with its example's probabilities, or with None if it has no example."""
    architecture, row_count = model.info.architecture, resolve_batch_size(model, batch_size)
    # An input that fits one small batch is not padded to an accelerator's default size.
    padded_count = row_count if batch_size else _compute_cpu_batch_size(model)
    pending: list[tuple[Tag, bool]] = []
    examples: list[Example] = []

    def flush_batch() -> Iterator[tuple[Tag, np.ndarray | None]]:
        nonlocal padded_count
        images, condition = build_model_input(architecture, examples)
        padded_count = padded_count if len(condition) <= padded_count else row_count
        view_count = len(condition) // len(examples)
        padded = np.minimum(np.arange(padded_count), len(condition) - 1).reshape(-1, view_count)
        results = iter(
            predict_batch(model, {name: rows[padded] for name, rows in images.items()}, condition[padded[:, 0]])
        )
        yield from ((tag, next(results) if has_example else None) for tag, has_example in pending)
        pending.clear()
        examples.clear()

    for tag, example in tagged_examples:
        if example is None and not examples:
            yield tag, None
            continue
        pending.append((tag, example is not None))
        if example is not None:
            examples.append(example)
            if len(examples) * len(get_crop_views(architecture.streams, example.crops)) >= row_count:
                yield from flush_batch()
    if examples:
        yield from flush_batch()
