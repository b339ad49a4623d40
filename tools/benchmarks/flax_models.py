"""Our side of the model rows. It saves its weights for the peer, and prints its measurements as JSON."""

import json
import sys
import zipfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from swin_flax import runtime
from swin_flax.inference.jax_model import CompiledClassifier
from swin_flax.models.architecture import Architecture
from swin_flax.models.classifier import Classifier
from swin_flax.models.stacking import stack_tensors
from swin_flax.ops.selection import get_compiler_options, select_ops
from swin_flax.training.optimizer import clip_by_global_norm
from swin_flax.training.state import Network
from swin_flax.weights.convert import convert_to_timm
from swin_flax.weights.tensors import get_state_dict
from tools.peers.parity_cases import make_noise
from tools.peers.workload import CLIP_NORM, HIDDEN_DIM, LEARNING_RATE, WEIGHT_DECAY, Workload

BACKBONE = "swin_tiny"


def build_seeded_model(workload: Workload, peer_file: str) -> tuple[Classifier, Architecture, dict[str, Any]]:
    """Returns an abstract classifier, its architecture and its weights, which are also written to `peer_file`."""
    head: dict[str, Any] = {"head": "mlp", "hidden": (HIDDEN_DIM,), "conditioning": "film"}
    streams = dict.fromkeys(workload.streams, workload.size)
    architecture = Architecture(BACKBONE, streams, **head if workload.three_streams else {})
    model, weights = Classifier(architecture, rngs=None, dtype=workload.dtype), {}
    model.eval()
    with zipfile.ZipFile(peer_file, "w") as archive:
        # One tensor at a time, so that the conversion does not count toward peak memory.
        for path, abstract in get_state_dict(model).items():
            value = 0.03 * make_noise(path, abstract.shape) + path.endswith("/scale")
            # The naming rules of the encoders also apply to the head.
            *prefix, suffix = path.split("/", 2) if path.startswith("encoders/") else [path]
            ((name, converted),) = convert_to_timm(BACKBONE, {suffix: value}).items()
            with archive.open(".".join([*prefix, name, "npy"]), "w") as file:
                np.save(file, converted)
            weights[path] = jax.device_put(value) if workload.device == "cpu" else value
    return model, architecture, weights


def build_inference(workload: Workload, peer_file: str) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Returns the call to time, and a call that lowers it."""
    classifier = CompiledClassifier(*build_seeded_model(workload, peer_file)[1:], workload.kernels)
    inputs = jax.device_put(workload.make_inputs()[:2])
    return lambda: np.log(np.asarray(classifier(*inputs))), lambda: classifier.function.lower(
        classifier.arrays, *inputs
    )


def build_training(workload: Workload, peer_file: str) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """As `build_inference`."""
    _, architecture, weights = build_seeded_model(workload, peer_file)
    ops = select_ops(workload.kernels, workload.dtype)
    network = Network(architecture, workload.dtype, stacked=ops.prefers_stacking)
    optimizer = optax.chain(clip_by_global_norm(CLIP_NORM), optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY))

    def compute_loss(weights: Any, batch: Any) -> tuple[jax.Array, jax.Array]:
        logits = network.bind(weights, training=True, ops=ops)(*batch[:2])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[2]).mean(), logits

    def update_state(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        weights, moments = state
        grads, logits = jax.grad(compute_loss, has_aux=True)(weights, batch)
        updates, moments = optimizer.update(grads, moments, weights)
        return (optax.apply_updates(weights, updates), moments), logits

    weights, batch = jax.device_put((stack_tensors(weights, network.shapes), workload.make_inputs()))
    step = jax.jit(update_state, donate_argnums=0, compiler_options=get_compiler_options(jax.default_backend()))
    state = weights, jax.jit(optimizer.init)(weights)

    def run_step() -> jax.Array:
        nonlocal state
        state, logits = step(state, batch)
        return logits

    return run_step, lambda: step.lower(state, batch)


def main(workload: Workload, peer_file: str) -> None:
    jax.config.update("jax_platforms", workload.device)
    runtime.configure_runtime()
    jax.config.update("jax_enable_compilation_cache", False)
    call, lower = (build_training if workload.training else build_inference)(workload, peer_file)
    result = workload.measure(call, np.asarray)
    if workload.device == "cpu":  # XLA cannot count the operations of a Triton kernel.
        result["gflop"] = lower().cost_analysis()["flops"] / 1e9
    else:
        result["peak_mb"] = jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**20

    def build_matmul(size: int) -> Callable[[], object]:
        matrix = jnp.asarray(make_noise("matrix", (size, size)))
        return lambda: (matrix @ matrix).block_until_ready()

    print(json.dumps(result | workload.measure_matmul_rate(build_matmul)))


if __name__ == "__main__":
    main(Workload.from_json(sys.argv[1]), sys.argv[2])
