"""A model bundle, run with JAX."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Array, Float, Int32

from swin_flax.inference.model import Images
from swin_flax.models.architecture import Architecture
from swin_flax.models.classifier import Classifier
from swin_flax.models.layers import set_ops
from swin_flax.models.registry import is_transformer
from swin_flax.models.stacking import stack_tensors
from swin_flax.ops.selection import get_compiler_options, select_inference_ops
from swin_flax.weights.bundle import load_bundle
from swin_flax.weights.tensors import get_state_dict, load_state_dict


class JaxModel:
    """Runs a bundle with the ops that `kernels` selects. `classifier` is the model in float32, on the reference ops."""

    def __init__(self, bundle: epath.PathLike, kernels: str = "auto") -> None:
        self.classifier, self.info = load_bundle(bundle)
        self._forward = CompiledClassifier(self.info.architecture, get_state_dict(self.classifier), kernels)
        self.ops, self.on_accelerator = self._forward.ops, jax.default_backend() != "cpu"

    def trace_probabilities(self, images: Images, condition: Int32[np.ndarray, " batch"]) -> Callable[[], np.ndarray]:
        """Traces `predict_probabilities` now. The result compiles and runs it, on any thread."""
        lowered = self._forward.function.lower(self._forward.arrays, images, condition)
        return lambda: np.asarray(lowered.compile()(self._forward.arrays, images, condition))

    def predict_probabilities(
        self, images: Images, condition: Int32[np.ndarray, " batch"]
    ) -> Float[np.ndarray, "batch classes"]:
        return np.asarray(self._forward(images, condition))

    def compute_embeddings(
        self, images: Images, condition: Int32[np.ndarray, " batch"]
    ) -> Float[np.ndarray, "batch features"]:
        """Returns the streams' pooled features after FiLM and fusion, in float32."""
        return np.asarray(self._forward.embedding_function(self._forward.arrays, images, condition))


class CompiledClassifier:
    """A jitted classifier for inference. It maps images and condition indices to probabilities."""

    def __init__(self, architecture: Architecture, tensors: Mapping[str, Any], kernels: str) -> None:
        self.ops, dtype = select_inference_ops(kernels, is_transformer(architecture.backbone))
        model = Classifier(architecture, rngs=None, dtype=dtype)
        if self.ops.prefers_stacking:
            model.stack_encoders()
            tensors = stack_tensors(jax.device_get(tensors), get_state_dict(model))
        load_state_dict(model, tensors)
        set_ops(model, self.ops)
        model.eval()
        for path, variable in nnx.to_flat_state(nnx.state(model.encoders)) if dtype != jnp.float32 else ():
            if path[-1] == "kernel":  # Cast once, instead of in every call.
                variable.set_value(jax.device_put(np.asarray(variable.get_value()).astype(dtype)))
        # A flat list, because flattening an NNX state takes longer than a small batch on a GPU.
        self.arrays, structure = jax.tree.flatten(model)

        def compute_probabilities(arrays: list[Array], images: dict[str, Array], condition: Array) -> Array:
            return jax.nn.softmax(jax.tree.unflatten(structure, arrays)(images, condition))

        def compute_embeddings(arrays: list[Array], images: dict[str, Array], condition: Array) -> Array:
            classifier = jax.tree.unflatten(structure, arrays)
            return classifier.fuse_features(classifier.encode(images), condition)

        compiler_options = get_compiler_options(jax.default_backend())
        self.function = jax.jit(compute_probabilities, compiler_options=compiler_options)
        self.embedding_function = jax.jit(compute_embeddings, compiler_options=compiler_options)

    def __call__(self, images: Images, condition: Any) -> Float[Array, "batch classes"]:
        return self.function(self.arrays, images, condition)
