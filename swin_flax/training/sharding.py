"""The sharding of batches and training state over the device mesh."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from swin_flax.core.errors import UserError

AXIS = "devices"
# Sharding biases and scales too would save little, and makes XLA move several times the bytes.
MIN_SHARDED_SIZE = 4096


class ShardingStrategy:
    """Batches are sharded over all devices. State is replicated ("data") or also sharded ("fsdp")."""

    def __init__(self, layout: str, devices: Sequence[jax.Device] | None = None) -> None:
        # Ordered by host, so that host h holds block h of the global batch.
        ordered = sorted(devices or jax.devices(), key=lambda device: (device.process_index, device.id))
        self.layout = layout
        self.mesh = Mesh(np.array(ordered), (AXIS,))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.batch = NamedSharding(self.mesh, PartitionSpec(AXIS))

    def validate_batch_size(self, batch_size: int, microbatch_count: int) -> None:
        if batch_size % (multiple := self.mesh.size * microbatch_count):
            raise UserError(
                f"data.batch_size ({batch_size}) is global, and must be a multiple of {multiple}: "
                f"{self.mesh.size} device(s) times compute.accumulate ({microbatch_count})."
            )

    def get_shardings(self, tree: Any) -> Any:
        """The sharding of each array of training state."""
        return jax.tree.map(lambda array: self._get_sharding(array.shape), tree)

    def make_abstract(self, tree: Any) -> Any:
        """Shapes with their shardings, and no values."""
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=self._get_sharding(a.shape)), tree
        )

    def _get_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        if self.layout == "data" or math.prod(shape) < MIN_SHARDED_SIZE:
            return self.replicated
        # Shards the best axis as far as it divides, then the next: 64 devices split 96 x 288 as 2 x 32.
        shard_counts, remaining = [1] * len(shape), self.mesh.size
        for axis in sorted(range(len(shape)), key=lambda axis: (math.gcd(shape[axis], remaining), shape[axis]))[::-1]:
            shard_counts[axis] = math.gcd(shape[axis], remaining)
            remaining //= shard_counts[axis]
        if self.mesh.size in shard_counts:
            return NamedSharding(self.mesh, PartitionSpec(*[None] * shard_counts.index(self.mesh.size), AXIS))
        axis_names = tuple(f"axis{axis}" for axis in range(len(shape)))
        return NamedSharding(
            Mesh(self.mesh.devices.reshape(*shard_counts, remaining), (*axis_names, "replicas")),
            PartitionSpec(*axis_names),
        )

    def all_gather(self, tree: Any) -> Any:
        """Inside a jitted function: replicates the weights, so that only the batch stays sharded."""
        return jax.lax.with_sharding_constraint(tree, self.replicated)

    def shard_state(self, tree: Any) -> Any:
        """Puts arrays that every host holds in full into their shardings."""
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, self._get_sharding(a.shape), a.__getitem__), tree
        )

    def fetch_to_host(self, tree: Any) -> Any:
        """Complete NumPy arrays on every host. Every host must call it."""
        return jax.device_get(
            tree if self.layout == "data" else jax.jit(_return_input, out_shardings=self.replicated)(tree)
        )

    def make_global_batch(self, host_batch: Any) -> Any:
        return jax.make_array_from_process_local_data(self.batch, host_batch)


def _return_input(tree: Any) -> Any:
    return tree
