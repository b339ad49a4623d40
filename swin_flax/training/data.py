"""A run's data: validated against the config, then served as global batches on the devices."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from input_pipeline.batches import Batch, BatchOptions, EvaluationBatches
from input_pipeline.loader import compute_sampling_groups, create_training_batches, prefetch_batches
from input_pipeline.preparation.options import count_usable_cores
from input_pipeline.preparation.pipeline import prepare_synthetic
from input_pipeline.preprocess import get_crop_views
from input_pipeline.shards import Shards
from input_pipeline.windows import EvaluationWindows, TrainingWindows, WindowedShards
from swin_flax.config.settings import build_architecture, get_stream_sizes, is_temporal
from swin_flax.core.errors import UserError
from swin_flax.training import distributed
from swin_flax.training.conditioning import resolve_condition, shuffle_condition
from swin_flax.training.sharding import ShardingStrategy

WORKERS_PER_DEVICE = 12
MAX_AUTOMATIC_WORKERS = 32
# Processes take seconds to start, so a shorter pass over the data uses threads. OpenCV releases the GIL.
MIN_EXAMPLES_FOR_PROCESSES = 20_000
MAX_THREADS = 4

BatchStream = contextlib.AbstractContextManager[Iterator[Batch]]


def resolve_data_directory(config: ConfigDict, workdir: epath.Path) -> epath.Path:
    """Returns `data.dir`, or with `data.synthetic` generates the synthetic data set inside `workdir`."""
    if config.data.dir:
        return epath.Path(config.data.dir)
    if not config.data.synthetic:
        raise UserError("Name the prepared data with --config.data.dir=DIR. `python -m swin_flax.prepare` makes it.")
    directory = workdir / "synthetic"
    if distributed.is_primary_host():
        prepare_synthetic(directory)
    distributed.synchronize_hosts()
    return directory


class RunData:
    """The splits of one run.

    Args:
        config: The run's settings.
        shards: The prepared data.
        strategy: Places the batches on the devices. With None they are whole NumPy batches, augmented on the host.
        augment_on_device: Whether the training step augments. By default it does on an accelerator.

    Raises:
        UserError: If `shards` cannot serve `config`.
    """

    def __init__(
        self,
        config: ConfigDict,
        shards: Shards,
        strategy: ShardingStrategy | None,
        augment_on_device: bool | None = None,
    ) -> None:
        if is_temporal(config):
            shards = WindowedShards(shards, config.data.window, config.data.stride)
        self.shards, self._config, self._strategy = shards, config, strategy
        self._splits = shards.summary["splits"]
        self._validate_shards()
        self._condition = resolve_condition(config, shards)
        features = shards.feature_names if isinstance(shards, WindowedShards) else ()
        self.architecture = build_architecture(config, len(shards.class_names), self._condition, features)
        self._condition_overrides = {
            split: shuffle_condition(shards, split, self._condition, config.seed)
            for split in ("train", "validation")
            if config.data.shuffle_gender
        }
        data, devices = config.data, strategy.mesh.local_devices if strategy else jax.local_devices()
        self.batch_size = data.batch_size
        on_accelerator = devices[0].platform != "cpu"
        self._augment_on_device = bool(strategy and on_accelerator) if augment_on_device is None else augment_on_device
        self._worker_count = data.workers
        if data.workers == "auto":  # On a CPU the step needs every core.
            limit = min(WORKERS_PER_DEVICE * len(devices), MAX_AUTOMATIC_WORKERS, count_usable_cores() - 1)
            self._worker_count = limit if on_accelerator else 0
        cap = data.most_per_subject
        self._sampling_groups = compute_sampling_groups(shards.records("train"), cap) if cap else None
        examples_per_pass = len(self._sampling_groups) if self._sampling_groups else self.count_examples("train")
        self.steps_per_epoch = config.train.steps_per_epoch or -(-examples_per_pass // data.batch_size)
        self.class_counts = [self._splits["train"]["labels"].get(name, 0) for name in shards.class_names]

    def count_examples(self, split: str) -> int:
        return self._splits.get(split, {}).get("examples", 0)

    def get_buffers(self) -> dict[str, np.ndarray]:
        """Returns a temporal model's normalization tensors, which are the training split's statistics."""
        stored, (encoder, *_) = self.shards.summary.get("sequences"), self.architecture.encoder_sizes
        return {
            f"encoders/{encoder}/{name}": np.array(stored[name], np.float32) for name in ("center", "scale") if stored
        }

    def get_subjects(self, split: str) -> tuple[str, ...]:
        return tuple(self._splits[split]["subjects"])

    def open_training_batches(self, steps: range, *, augment: bool = True) -> BatchStream:
        if isinstance(self.shards, WindowedShards):
            windows = TrainingWindows(
                self.shards.records("train"),
                self._get_batch_options("train"),
                self.architecture.conditioning != "none",
                steps,
                seed=self._config.seed,
                hide_probability=self._config.data.hide_gender,
                sampling_groups=self._sampling_groups,
            )
            return self._prefetch(windows)
        batches = create_training_batches(
            self.shards,
            self._get_batch_options("train"),
            steps,
            seed=self._config.seed,
            augmentation=self._config.data.augmentation if augment else "none",
            augment_on_device=self._augment_on_device,
            hide_probability=self._config.data.hide_gender,
            sampling_groups=self._sampling_groups,
        )
        return self._prefetch(batches, always_use_processes=augment and self._strategy is not None)

    def open_evaluation_batches(self, split: str) -> BatchStream:
        options = self._get_batch_options(split)
        if isinstance(self.shards, WindowedShards):
            is_conditioned = self.architecture.conditioning != "none"
            return self._prefetch(EvaluationWindows(self.shards.records(split), options, is_conditioned))
        return self._prefetch(EvaluationBatches(self.shards, split, options))

    def _get_batch_options(self, split: str) -> BatchOptions:
        # In the config's order, and not the architecture's: it determines the order of the augmentation's draws.
        streams, overrides = get_stream_sizes(self._config), self._condition_overrides.get(split, {})
        host_index, host_count = (jax.process_index(), jax.process_count()) if self._strategy else (0, 1)
        grayscale = self._config.data.grey
        return BatchOptions(streams, self.batch_size, grayscale, overrides, host_index, host_count, self._condition)

    def _prefetch(self, batches: Any, always_use_processes: bool = False) -> BatchStream:
        transfer = self._strategy.make_global_batch if self._strategy else dict
        if self.architecture.sequence:  # One gather reads a batch, which is quicker than a handover between threads.
            return contextlib.closing(transfer(batch) for batch in batches)
        example_count = len(batches) * self._config.data.batch_size // jax.process_count()
        use_processes = always_use_processes or example_count >= MIN_EXAMPLES_FOR_PROCESSES
        stream = prefetch_batches(
            batches,
            transfer,
            process_count=self._worker_count if use_processes else 0,
            thread_count=min(max(self._worker_count, 1), MAX_THREADS),
        )
        return contextlib.closing(stream)

    def _validate_shards(self) -> None:
        config, directory = self._config, self.shards.directory
        if not is_temporal(config):
            self.shards.validate_has_images()
            get_crop_views(config.model.streams, self.shards.crop_types)
        for split in ("train", "validation"):
            if not self.count_examples(split):
                raise UserError(
                    f"{directory} has no {split} examples. Prepare it with more subjects, or another split."
                )
        train = self._splits["train"]
        if sum(count > 0 for count in train["labels"].values()) < 2:
            raise UserError(f"The training split of {directory} has only one class. Training needs at least two.")
