"""Prepared records as a model's batches, and as the columns of an output table."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from tqdm import tqdm

from input_pipeline.batches import Batch, BatchOptions, EvaluationBatches
from input_pipeline.preprocess import get_crop_views
from input_pipeline.shards import Shards
from input_pipeline.windows import EvaluationWindows, WindowedShards
from swin_flax.core.conditions import normalize_attribute_name
from swin_flax.core.errors import UserError
from swin_flax.inference.examples import ViewImages, resolve_attributes, resolve_batch_size
from swin_flax.inference.model import Model
from swin_flax.weights.metadata import ModelInfo

RECORD_COLUMNS = ("source", "frame", "subject", "gender", "time")


def select_examples(shards: Shards, info: ModelInfo) -> Shards:
    """Returns `shards` as the examples of a model: for a temporal model, windows like those that it trained on."""
    sequence = info.architecture.sequence
    if not (sequence and info.rows):
        return shards
    windowed = WindowedShards(shards, sequence.window, info.rows.stride)
    windowed.validate_features(sequence.features, info.rows.encoder_fingerprint, info.rows.frame_step)
    return windowed


def build_batches(model: Model, shards: Shards, split: str, batch_size: int | None) -> Sequence[Batch]:
    """Returns the batches that training evaluates on. `batch_size` counts model rows, of which a face may need two.

    Raises:
        UserError: `split` is empty, or `shards` lacks a crop that the model reads.
    """
    if not shards.records(split):
        splits = ", ".join(list_splits(shards))
        raise UserError(f"{shards.directory} has no {split} examples. Use --split with one of: {splits}.")
    architecture = model.info.architecture
    view_count = len(get_crop_views(architecture.streams, shards.crop_types))
    example_count = resolve_batch_size(model, batch_size) // view_count
    options = BatchOptions(architecture.streams, example_count, architecture.grey, condition=architecture.condition)
    if isinstance(shards, WindowedShards):
        return EvaluationWindows(shards.records(split), options, architecture.conditioning != "none")
    return EvaluationBatches(shards, split, options)


def list_splits(shards: Shards) -> list[str]:
    """Returns the splits that have examples."""
    return [name for name, counts in shards.summary["splits"].items() if counts["examples"]]


def resolve_fixed_condition(info: ModelInfo, attributes: Mapping[str, object] | None) -> int | None:
    """Returns the index of the value in `attributes` that replaces each record's own, or None if there is none."""
    condition, (_, values) = info.architecture.condition, resolve_attributes([info], attributes=attributes)
    if info.architecture.conditioning == "none" or condition.attribute not in values:
        return None
    return condition.encode_value(values[condition.attribute])


def map_batches(
    function: Callable[[ViewImages, np.ndarray], np.ndarray], batches: Sequence[Batch], fixed_condition: int | None
) -> Iterator[np.ndarray]:
    """Yields `function(images, condition)` for each batch, without the padding rows."""
    for batch in tqdm(batches, unit="batch", disable=None, leave=False):
        if fixed_condition is not None:
            batch["condition"][:] = fixed_condition
        yield function(batch["images"], batch["condition"])[batch["mask"]]


def get_attribute_column(attribute: str, is_reserved: Callable[[str], bool]) -> str:
    """Returns the column name of a record's attribute, with a prefix if the table has its own column of that name."""
    name = normalize_attribute_name(attribute)
    return f"attribute_{name}" if name in RECORD_COLUMNS or is_reserved(name) else name
