"""What a config would cost on a number of devices, from the compiled step and without any data."""

import collections
import math
import re
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from input_pipeline.shards import Shards
from input_pipeline.windows import WindowedShards
from swin_flax.config.settings import build_architecture, is_temporal, resolve_config
from swin_flax.training.optimizer import Rates
from swin_flax.training.sharding import ShardingStrategy
from swin_flax.training.steps import StepFunctions
from swin_flax.weights.metadata import read_info

_COLLECTIVE = re.compile(r" = (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\(")
_ARRAY = re.compile(r"\b[a-z]+(\d+)\[([\d,]*)\]")


def build_abstract_steps(
    config: ConfigDict, strategy: ShardingStrategy, num_classes: int = 2, device: Any = None
) -> StepFunctions:
    strategy.validate_batch_size(config.data.batch_size, config.compute.accumulate)
    teacher = read_info(config.loss.teacher).architecture if config.loss.teacher else None
    architecture = build_architecture(config, num_classes)
    if is_temporal(config) and config.data.dir:
        features = WindowedShards(Shards(config.data.dir), config.data.window, config.data.stride).feature_names
        architecture = build_architecture(config, num_classes, features=features)
    return StepFunctions(config, architecture, strategy, np.ones(num_classes, np.float32), teacher, device)


def trace_step(steps: StepFunctions) -> Any:
    """The training step, traced on shapes alone."""
    strategy, model, batch_size = steps.strategy, steps.network.architecture, steps.config.data.batch_size

    def describe_batch(*shape: int, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=strategy.batch)

    images = {
        stream: describe_batch(batch_size, *model.get_input_shape(stream), dtype=model.input_dtype)
        for stream in model.streams
    }
    batch = {"images": images, "condition": describe_batch(batch_size), "label": describe_batch(batch_size)}
    teacher = strategy.make_abstract(steps.teacher.shapes) if steps.teacher else {}
    seed_and_step, rates = (np.uint32(0), np.uint32(0)), Rates(*np.zeros(3, np.float32))
    return steps.train_step.trace(
        steps.abstract_state, batch, seed_and_step, rates, describe_batch(strategy.mesh.size), teacher
    )


def estimate_cost(config: ConfigDict, strategy: ShardingStrategy) -> dict[str, Any]:
    if config.compute.kernels == "triton":  # The simulated devices are CPUs.
        config = resolve_config(config, {"compute.kernels": "auto"})
    steps = build_abstract_steps(config, strategy)
    lowered = trace_step(steps).lower()
    compiled = lowered.compile()
    state = jax.tree.leaves(steps.abstract_state)
    parameters, trainable = steps.network.count_parameters()
    return {
        "devices": strategy.mesh.size,
        "layout": strategy.layout,
        "dtype": steps.dtype,
        "batch_size": config.data.batch_size,
        "parameters": parameters,
        "trainable_parameters": trainable,
        # XLA counts a loop's body once.
        "flops": lowered.cost_analysis()["flops"] * config.compute.accumulate,
        "state_bytes": sum(array.size * array.dtype.itemsize for array in state),
        "state_bytes_per_device": sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in state),
        "working_bytes_per_device": compiled.memory_analysis().temp_size_in_bytes,
        "arrays": len(state),
        "split_arrays": sum(not array.sharding.is_fully_replicated for array in state),
        "collective_bytes": count_collective_bytes(compiled.as_text()),
    }


def format_cost(cost: dict[str, Any]) -> str:
    def format_mib(count: float) -> str:
        return f"{count / 2**20:,.1f} MiB"

    collectives = ", ".join(
        f"{operation} {format_mib(count)}" for operation, count in sorted(cost["collective_bytes"].items())
    )
    total, per_device = cost["state_bytes"], cost["state_bytes_per_device"]
    fields = {
        "Devices": f"{cost['devices']}, {cost['layout']} layout, {cost['dtype']}, global batch {cost['batch_size']}",
        "Parameters": f"{cost['parameters']:,} ({cost['trainable_parameters']:,} trainable), with two classes",
        "FLOPs": f"{cost['flops'] / 1e9:,.2f} G a step, {cost['flops'] / cost['batch_size'] / 1e9:,.3f} G an example",
        "Sharding": f"{cost['split_arrays']} of {cost['arrays']} state arrays are split; the others are copied",
        "State per device": f"{format_mib(per_device)}, 1/{total / per_device:.1f} of {format_mib(total)}",
        "Working memory per device": f"{format_mib(cost['working_bytes_per_device'])}, as the CPU compiler plans it",
        "Collective results per device": collectives or "none",
    }
    return "\n".join(f"{name + ':':31}{value}" for name, value in fields.items())


def count_collective_bytes(hlo: str) -> dict[str, int]:
    totals: dict[str, int] = collections.defaultdict(int)
    for results, operation in _COLLECTIVE.findall(hlo):
        for bits, shape in _ARRAY.findall(results):
            totals[operation] += int(bits) // 8 * math.prod(int(size) for size in shape.split(",") if size)
    return dict(totals)
