"""Streams a model's features of prepared data to a Parquet file, one row group at a time."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath
from jaxtyping import Float

from input_pipeline.datasets.feature_tables import METADATA_KEY
from input_pipeline.shards import Shards
from swin_flax.core.errors import UserError
from swin_flax.core.files import open_atomically
from swin_flax.core.locks import lock_path
from swin_flax.inference.examples import ViewImages, run_on_views, validate_image_model
from swin_flax.inference.jax_model import JaxModel
from swin_flax.inference.loading import open_model
from swin_flax.inference.records import (
    build_batches,
    get_attribute_column,
    list_splits,
    map_batches,
    resolve_fixed_condition,
)
from swin_flax.weights.tensors import get_state_dict

FORMAT_VERSION = 1
# A row group is the most that is held in memory. It ends at the first of these limits.
ROW_GROUP_BYTES = 2**23
ROW_GROUP_ROWS = 2**14
_RECORD_TYPES = {
    "source": pa.string(),
    "frame": pa.int64(),
    "time": pa.float64(),
    "split": pa.string(),
    "subject": pa.string(),
    "gender": pa.string(),
    "label": pa.string(),
}

Embeddings = Float[np.ndarray, "examples features"]


def embed_dataset(
    model: epath.PathLike,
    data: epath.PathLike | Shards,
    *,
    output: epath.PathLike,
    splits: str | Sequence[str] | None = None,
    attributes: Mapping[str, object] | None = None,
    batch_size: int | None = None,
    kernels: str = "auto",
    overwrite: bool = False,
) -> int:
    """Writes a Parquet table with each record's metadata and embedding, and returns its row count.

    Args:
        model: A workdir or a bundle. Its classes need not be those of `data`.
        data: The shards, or their directory.
        output: The Parquet file. It appears only once it is complete.
        splits: The splits to embed. The default is all.
        attributes: Replaces each record's value of the attribute that the model is conditioned on, as the model's
            input only.
        batch_size: Rows per model call. The default depends on the input size and the device.
        kernels: "auto", "reference" or "triton".
        overwrite: Whether to replace an existing `output`.

    Raises:
        UserError: The model or the data is missing or damaged, `output` exists, or an argument is invalid.
    """
    shards, path = data if isinstance(data, Shards) else Shards(data), epath.Path(output)
    shards.validate_has_images()
    if path.is_dir():
        raise UserError(f"--output {path} is a directory. Give a file name, such as {path / 'embeddings.parquet'}.")
    if not isinstance(opened_model := open_model(model, kernels), JaxModel):
        raise UserError(f"{model} is an exported model, which outputs only probabilities. Give its workdir or bundle.")
    validate_image_model(opened_model.info)
    fixed_condition = resolve_fixed_condition(opened_model.info, attributes)
    split_names = [splits] if isinstance(splits, str) else splits or list_splits(shards)
    batches = {split: build_batches(opened_model, shards, split, batch_size) for split in split_names}
    embed_batch = functools.partial(_embed_batch, opened_model)
    with lock_path(path):
        if path.exists() and not overwrite:
            raise UserError(f"{path} exists. Choose another --output, or add --overwrite.")
        schema = _build_schema(shards, list(batches), opened_model)
        text_columns = [field.name for field in schema if field.type == pa.string()]
        with open_atomically(path) as file, pq.ParquetWriter(file, schema, use_dictionary=text_columns) as writer:
            for split, split_batches in batches.items():
                rows = _read_rows(shards, split)
                for embeddings in _group_rows(map_batches(embed_batch, split_batches, fixed_condition)):
                    writer.write_table(_build_table(schema, list(itertools.islice(rows, len(embeddings))), embeddings))
    return sum(len(shards.records(split)) for split in batches)


def compute_encoder_fingerprint(model: JaxModel) -> str:
    """Identifies the weights, so that a temporal model can require the frame model whose embeddings it trained on."""
    digest = hashlib.sha256()
    for _, tensor in sorted(get_state_dict(model.classifier).items()):
        digest.update(np.ascontiguousarray(tensor).data)
    return digest.hexdigest()[:16]


def _embed_batch(model: JaxModel, images: ViewImages, condition: np.ndarray) -> Embeddings:
    """Averages the two eyes of a face, so that a one-eye model embeds faces and eye images in one space."""
    return run_on_views(model.compute_embeddings, images, condition).mean(axis=1)


def _get_column_name(attribute: str) -> str:
    return get_attribute_column(attribute, lambda name: name in (*_RECORD_TYPES, "embedding"))


def _list_attributes(shards: Shards, split: str) -> set[str]:
    """Reads the records only if the summary, as in older shards, does not list their attributes."""
    if (stored := shards.summary["splits"][split].get("attributes")) is not None:
        return set(stored)
    return {name for record in shards.records(split) for name in record.attributes}


def _build_schema(shards: Shards, splits: Sequence[str], model: JaxModel) -> pa.Schema:
    attribute_columns = sorted({_get_column_name(name) for split in splits for name in _list_attributes(shards, split)})
    types = _RECORD_TYPES | dict.fromkeys(attribute_columns, pa.string())
    metadata = {
        "format_version": FORMAT_VERSION,
        "dataset": shards.dataset,
        "class_names": shards.class_names,
        "class_values": shards.class_values,
        "positive_class": shards.positive_class,
        "model_fingerprint": compute_encoder_fingerprint(model),
    }
    num_features = model.classifier.fusion.num_features
    return pa.schema(types | {"embedding": pa.list_(pa.float32(), num_features)}, {METADATA_KEY: json.dumps(metadata)})


def _read_rows(shards: Shards, split: str) -> Iterator[dict[str, Any]]:
    for record in shards.records(split):
        yield {
            "source": record.source,
            "frame": record.frame,
            "time": record.time,
            "split": split,
            "subject": record.subject or None,
            "gender": record.gender,
            "label": shards.class_names[record.label],
        } | {_get_column_name(name): value or None for name, value in record.attributes.items()}


def _group_rows(batches: Iterator[Embeddings]) -> Iterator[Embeddings]:
    """Concatenates consecutive batches into row groups."""
    for first in batches:
        row_count = min(ROW_GROUP_ROWS, ROW_GROUP_BYTES // first[0].nbytes)
        yield np.concatenate([first, *itertools.islice(batches, max(0, row_count // len(first) - 1))])


def _build_table(schema: pa.Schema, rows: list[dict[str, Any]], embeddings: Embeddings) -> pa.Table:
    columns = {name: [row.get(name) for row in rows] for name in schema.names[:-1]}
    vectors = pa.FixedSizeListArray.from_arrays(embeddings.ravel(), embeddings.shape[1])
    return pa.table(columns | {"embedding": vectors}, schema)
