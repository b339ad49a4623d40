"""A config's batches and its initial model, for a training loop of the user's own."""

from collections.abc import Iterator

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from input_pipeline.batches import Batch
from input_pipeline.shards import Shards
from swin_flax.config.settings import resolve_config
from swin_flax.core.downloads import get_cache_directory
from swin_flax.core.errors import UserError
from swin_flax.core.labels import SPLITS
from swin_flax.models.classifier import Classifier
from swin_flax.models.layers import set_ops
from swin_flax.models.registry import is_transformer
from swin_flax.ops.selection import select_ops
from swin_flax.training.data import RunData, resolve_data_directory
from swin_flax.training.initial_weights import create_initial_weights
from swin_flax.weights.tensors import load_state_dict


class Loader:
    """The NumPy batches of one split. Each iteration is one epoch.

    A batch has `images` (uint8 NHWC, by stream), `condition` and `label` (int32). For a temporal model,
    `images["features"]` has float32 windows of shape (batch, window, features), in which NaN is unknown.

    Attributes:
        class_names: The name of each label.
        epoch: The epoch that the next iteration serves. Set it to resume.
    """

    def __init__(self, data: RunData, split: str) -> None:
        self.class_names, self.epoch = data.shards.class_names, 0
        self._data, self._split = data, split

    def __len__(self) -> int:
        if self._split == "train":
            return self._data.steps_per_epoch
        return -(-self._data.count_examples(self._split) // self._data.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        start, self.epoch = self.epoch * len(self), self.epoch + 1
        if self._split == "train":
            with self._data.open_training_batches(range(start, start + len(self))) as batches:
                yield from batches
        else:
            with self._data.open_evaluation_batches(self._split) as batches:
                yield from map(_flatten_views, batches)


def _flatten_views(batch: Batch) -> Batch:
    """Removes the padding, and gives each view a row of its own."""
    mask, view_count = batch["mask"], next(iter(batch["images"].values())).shape[1]
    images = {stream: views[mask].reshape(-1, *views.shape[2:]) for stream, views in batch["images"].items()}
    return {"images": images} | {name: np.repeat(batch[name][mask], view_count) for name in ("condition", "label")}


def create_loader(config: ConfigDict, split: str = "train") -> Loader:
    """Returns the batches that `train_model` would read.

    Args:
        config: Its `seed`, its `data` settings, and its streams and their sizes apply.
        split: "train" is shuffled and augmented, in full batches. "validation" and "test" serve each example once, in
            order. For an `eye` stream on faces, such an example has one row for each eye.

    Raises:
        UserError: `config` is invalid, the data cannot serve it, or `split` is empty.
    """
    data = _open_data(resolve_config(config))
    if not data.count_examples(split):
        splits = ", ".join(filter(data.count_examples, SPLITS))
        raise UserError(f"{data.shards.directory} has no examples of split={split!r}. Choose one of {splits}.")
    return Loader(data, split)


def create_model(config: ConfigDict) -> Classifier:
    """Returns the NNX model that `train_model` would start from, in training mode.

    `model(batch["images"], batch["condition"], key)` gives logits. Only dropout and stochastic depth need `key`.
    The classes and the attribute's values come from the config's data. `compute.dtype=auto` is float32 here.

    Raises:
        UserError: `config` is invalid, or the data cannot serve it.
    """
    config = resolve_config(config)
    data, compute = _open_data(config), config.compute
    dtype = "float32" if compute.dtype == "auto" else compute.dtype
    model = Classifier(data.architecture, rngs=None, dtype=dtype, remat=compute.remat)
    load_state_dict(
        model, create_initial_weights(config, data.architecture, data.shards.class_names, data.get_buffers())
    )
    set_ops(model, select_ops(compute.kernels, dtype, is_transformer=is_transformer(config.model.backbone)))
    model.train()
    return model


def _open_data(config: ConfigDict) -> RunData:
    return RunData(config, Shards(resolve_data_directory(config, epath.Path(get_cache_directory()))), strategy=None)
