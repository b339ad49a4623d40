"""Random access to batches of uint8 crops. Imports neither grain nor JAX, so exported models can use it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from input_pipeline.augmentation import (
    Augmentation,
    AugmentationStrength,
    apply_augmentation_function,
    augment_image,
    sample_device_params,
)
from input_pipeline.preprocess import StreamSizes, get_crop_views, preprocess_crop, preprocess_views
from input_pipeline.shards import Record, Shards, decode_crop
from swin_flax.core.conditions import UNKNOWN, Condition
from swin_flax.core.labels import SINGLE_EYES
from swin_flax.core.registry import Registration

Batch = dict[str, Any]
_MIRRORED_CROP_TYPES = dict(zip(SINGLE_EYES, reversed(SINGLE_EYES), strict=True))


@dataclasses.dataclass(frozen=True)
class BatchOptions:
    """The format of a run's batches, and the slice of each global batch that this host reads."""

    streams: StreamSizes
    batch_size: int  # Over all hosts.
    grayscale: bool = False
    # Values of the condition, by subject or by `get_example_key`.
    condition_overrides: Mapping[str, str] = dataclasses.field(default_factory=dict)
    host_index: int = 0
    host_count: int = 1
    condition: Condition = dataclasses.field(default_factory=Condition)

    def get_row_indices(self, step: int) -> range:
        row_count = self.batch_size // self.host_count
        start = step * self.batch_size + self.host_index * row_count
        return range(start, start + row_count)

    def get_targets(self, record: Record) -> Batch:
        override = self.condition_overrides.get(record.subject) or self.condition_overrides.get(get_example_key(record))
        value = override or self.condition.read_value(record.gender, record.attributes)
        return {"condition": np.int32(self.condition.encode_value(value)), "label": np.int32(record.label)}


def get_example_key(record: Record) -> str:
    return f"{record.source}\0{record.frame}"


class EvaluationBatches(Sequence[Batch]):
    """Every record of a split once, in order.

    A batch has `images` (by stream, of shape (batch, views, height, width, channels)), `condition`, `label`, and
    `mask`, which is false on the rows that pad the last batch.
    """

    def __init__(self, shards: Shards, split: str, options: BatchOptions) -> None:
        self._records, self._options = shards.records(split), options
        self._crop_types = {
            name for view in get_crop_views(options.streams, shards.crop_types) for name in view.values()
        }

    def __len__(self) -> int:
        return -(-len(self._records) // self._options.batch_size)

    def __getitem__(self, step: Any) -> Any:
        return stack_examples(
            [self._read_example(row) for row in self._options.get_row_indices(range(len(self))[step])]
        )

    def _read_example(self, row: int) -> Batch:
        record, options = self._records[min(row, len(self._records) - 1)], self._options
        crops = {crop_type: decode_crop(record.crops[crop_type]) for crop_type in self._crop_types}
        images = preprocess_views(crops, options.streams, options.grayscale)
        return {"images": images, "mask": row < len(self._records)} | options.get_targets(record)


def build_training_example(
    record: Record,
    rng: np.random.Generator,
    *,
    options: BatchOptions,
    augmentation: Registration[Augmentation],
    hide_probability: float,
    augment_on_device: bool,
) -> Batch:
    """Returns one random view of `record`: augmented, or with its parameters under `augmentation`."""
    hide_sample, view_sample, flip_sample = rng.random(3).tolist()
    strength = augmentation.component if isinstance(augmentation.component, AugmentationStrength) else None
    views = get_crop_views(options.streams, record.crops)
    view = views[int(view_sample * len(views))]
    # A flipped left eye is the right eye's input, so the two swap. Data that has only one of them is not flipped.
    mirrored_view = {stream: _MIRRORED_CROP_TYPES.get(crop_type, crop_type) for stream, crop_type in view.items()}
    flip = strength is not None and flip_sample < 0.5 and all(name in record.crops for name in mirrored_view.values())
    images = {
        stream: preprocess_crop(decode_crop(record.crops[crop_type]), options.streams[stream], options.grayscale)
        for stream, crop_type in (mirrored_view if flip else view).items()
    }
    example = {"images": images} | options.get_targets(record)
    if hide_sample < hide_probability:
        example["condition"] = np.int32(options.condition.encode_value(UNKNOWN))
    if strength is None:
        return example | {"images": {s: apply_augmentation_function(augmentation, images[s], rng) for s in images}}
    # Camera augmentation follows the warp and needs OpenCV (morphology, JPEG), so that strength stays on the host.
    if augment_on_device and not strength.camera_probability:
        params = {stream: sample_device_params(image.shape, strength, flip, rng) for stream, image in images.items()}
        return example | {"augmentation": params}
    return example | {"images": {stream: augment_image(image, strength, flip, rng) for stream, image in images.items()}}


def stack_examples(examples: Sequence[Batch]) -> Batch:
    return {
        name: (stack_examples if isinstance(value, dict) else np.array)([example[name] for example in examples])
        for name, value in examples[0].items()
    }
