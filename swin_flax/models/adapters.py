"""Adapts a plugin's plain NNX module to a training step whose only state is a dictionary of tensors."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from swin_flax.core.errors import UserError
from swin_flax.core.registry import Registration, select_arguments
from swin_flax.models.backbone import Backbone, BackboneOptions, Images
from swin_flax.models.layers import apply_module

_TRACED_BATCH_SIZE = 5


class Buffer(nnx.Variable):
    """A plain array attribute of a plugin's module. It is stored with the weights, and never trained."""


class ModuleAdapter(nnx.Module):
    """Holds a plugin's module without its random state, which each call derives from `key` instead.

    So checkpoints and bundles hold no keys, and a resumed run draws the same dropout masks.

    Args:
        registration: Its component is the module's constructor.
        arguments: The constructor's positional arguments.
        rngs: With None, the tensors are abstract.
        options: Keyword arguments, each passed only if the constructor has that parameter.
    """

    def __init__(self, registration: Registration[Any], *arguments: Any, rngs: nnx.Rngs | None, **options: Any) -> None:
        def create_module(key: PRNGKeyArray) -> nnx.Module:
            constructor = registration.component
            module = constructor(*arguments, rngs=nnx.Rngs(key), **select_arguments(constructor, **options))
            if not isinstance(module, nnx.Module):
                raise UserError(f"it returned a {type(module).__name__}, which is not an nnx.Module")
            _remove_random_state(module)
            for parent, name, array in _find_attributes(module, jax.Array | np.ndarray):
                setattr(parent, name, nnx.data(Buffer(jnp.asarray(array))))
            return module

        self.registration = registration
        self.deterministic = self.use_running_average = False  # `train()` and `eval()` set both.
        with registration.translate_errors():
            if rngs is None:
                self.module = nnx.eval_shape(lambda: create_module(jax.random.key(0)))
            else:
                self.module = create_module(rngs.params())
            self.module.train()

    def __call__(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        module: Any = nnx.clone(self.module, variables=False)  # Shared variables receive BatchNorm's updates.
        for parent, name, buffer in _find_attributes(module, Buffer):
            setattr(parent, name, nnx.data(buffer.get_value()))
        streams = _list_streams(module)
        if streams and key is None and not self.deterministic:
            raise ValueError("Dropout needs a key in training mode. Pass `key`, or call eval() on the model.")
        for index, stream in enumerate(streams):
            keys = _derive_keys(key, index, stream.key)
            counts: Any = np.zeros(keys.shape, np.uint32)
            stream.key = nnx.data(nnx.RngKey(keys, tag=stream.tag))
            stream.count = nnx.data(nnx.RngCount(counts, tag=stream.tag))
        is_training = not self.use_running_average
        with self.registration.translate_errors():
            modes = select_arguments(module, train=is_training, training=is_training, deterministic=self.deterministic)
            return module(x, **modes)

    def trace_output(self, *input_shape: int, dtype: Any = jnp.float32) -> tuple[int, ...]:
        """Returns the shape of one example's output, without computing it."""
        graph, state = nnx.split(self)
        inputs = jax.ShapeDtypeStruct((_TRACED_BATCH_SIZE, *input_shape), dtype)
        output = jax.eval_shape(lambda s, x: nnx.merge(graph, s, copy=True)(x, jax.random.key(0)), state, inputs)
        return get_example_shape(self.registration, inputs, output)


class PluginBackbone(Backbone):
    """A registered NNX module, behind the interface of the built-in backbones."""

    def __init__(self, registration: Registration[Any], options: BackboneOptions, rngs: nnx.Rngs | None) -> None:
        super().__init__(options, min_side=1)
        optional = {"dtype": options.dtype, "drop_path_rate": options.drop_path_rate}
        self.adapter = ModuleAdapter(registration, options.image_size, rngs=rngs, **optional)
        # A module that takes no dtype computes in float32, so rounding its input would only lose precision.
        self.input_dtype = select_arguments(registration.component, **optional).get("dtype", jnp.float32)
        module: Any = self.adapter.module
        shape = self.adapter.trace_output(*options.image_size, 3, dtype=self.input_dtype)
        self.num_features, self.has_feature_map = shape[-1], len(shape) == 3
        with registration.translate_errors():
            if len(shape) not in (1, 3) or 0 in shape or module.num_features != shape[-1]:
                raise UserError(f"its output has the shape {('batch', *shape)}, and num_features={module.num_features}")
            for name in ("mean", "std"):
                if isinstance(statistic := getattr(module, name, None), float | tuple | list):
                    setattr(self, name, tuple(np.broadcast_to(statistic, 3).tolist()))

    def get_stage_modules(self) -> list[list[nnx.Module]]:
        module: Any = self.adapter.module
        return module.get_stage_modules() if hasattr(module, "get_stage_modules") else [[self.adapter]]

    def forward_features(self, images: Images, key: PRNGKeyArray | None = None) -> Array:
        self.validate_input(images)
        return apply_module(self.adapter, images.astype(self.input_dtype), key, remat=self.options.remat)

    def pool_features(self, activations: Array, key: PRNGKeyArray | None = None) -> Float[Array, "batch features"]:
        return super().pool_features(activations) if self.has_feature_map else activations


def get_example_shape(registration: Registration[Any], inputs: Any, output: Any) -> tuple[int, ...]:
    """Returns the shape of a component's `output` without its batch axis, or raises `UserError` if it has none."""
    with registration.translate_errors():
        if not hasattr(output, "shape"):
            raise UserError(f"it returned a {type(output).__name__}, which is not an array")
        if output.ndim < 2 or output.shape[0] != inputs.shape[0]:
            raise UserError(f"it maps the shape {inputs.shape} to {output.shape}")
    return output.shape[1:]


def _derive_keys(key: PRNGKeyArray | None, index: int, shape: Any) -> PRNGKeyArray:
    if key is None:
        with jax.ensure_compile_time_eval():  # A constant, so that an exported graph has no random operations.
            return jax.random.wrap_key_data(jnp.asarray(np.full((*shape, 2), index, np.uint32)), impl="threefry2x32")
    key = jax.random.fold_in(key, index)
    return jax.random.split(key, shape) if shape else key


def _remove_random_state(module: nnx.Module) -> None:
    """Replaces each stream's key by its shape, which is not () in layers stacked with `nnx.split_rngs`."""
    for _, node in list(nnx.iter_graph(module)):
        if isinstance(node, nnx.Dropout) and node.rngs is None:
            node.rngs = nnx.data(nnx.RngStream(0, tag=node.rng_collection))
    for stream in _list_streams(module):
        stream.key, stream.count = nnx.static(stream.key.shape), nnx.static(None)


def _list_streams(module: nnx.Module) -> list[Any]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]


def _find_attributes(module: nnx.Module, value_type: Any) -> Iterator[tuple[nnx.Pytree, str, Any]]:
    parents = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Pytree)]
    for parent in parents:
        yield from [(parent, name, value) for name, value in vars(parent).items() if isinstance(value, value_type)]
