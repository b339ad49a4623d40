"""A classifier as an ONNX graph, in the forms that ONNX Runtime fuses and quantizes."""

import contextlib
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx
import onnxruntime
from flax import nnx
from flax.linen import pooling
from jaxtyping import Array
from onnx import numpy_helper

from swin_flax.core.errors import UserError
from swin_flax.inference.onnx_model import INFO_KEY
from swin_flax.models.adapters import ModuleAdapter
from swin_flax.models.baselines.convolution import AveragePool, BatchNorm, MaxPool
from swin_flax.models.classifier import Classifier
from swin_flax.models.layers import set_ops
from swin_flax.ops.packing import PackedWindowOps
from swin_flax.weights.checksums import CHECKSUM_KEY, CHECKSUM_PLACEHOLDER, fill_checksum
from swin_flax.weights.metadata import ModelInfo

OPSET = 21
OUTPUT = "probabilities"
_FLAX_POOLING: dict[str, Any] = {"avg_pool": nnx.avg_pool, "max_pool": nnx.max_pool}


def convert_to_onnx(classifier: Classifier, info: ModelInfo) -> onnx.ModelProto:
    """Inputs are named after the streams, with `Architecture.condition_input` if the model is conditioned."""
    architecture = info.architecture
    inputs = {
        stream: jax.ShapeDtypeStruct(("batch", *architecture.get_input_shape(stream)), architecture.input_dtype)
        for stream in architecture.streams
    }
    if architecture.conditioning != "none":
        inputs[architecture.condition_input] = jax.ShapeDtypeStruct(("batch",), jnp.int32)
    exportable = _replace_layers(classifier)
    has_plugin = any(isinstance(module, ModuleAdapter) for _, module in nnx.iter_modules(classifier))

    def compute_probabilities(*arrays: Array) -> Array:
        images: dict[str, Any] = dict(zip(inputs, arrays, strict=True))
        with _restore_pooling_interface() if has_plugin else contextlib.nullcontext():
            return jax.nn.softmax(exportable(images, images.pop(architecture.condition_input, np.zeros(1, np.int32))))

    try:
        model = jax2onnx.to_onnx(
            compute_probabilities,
            list(inputs.values()),
            model_name="swin_flax",
            opset=OPSET,
            normalization_mode="prefer_native",
            input_names=list(inputs),
            output_names=[OUTPUT],
        )
    except NotImplementedError as error:
        raise UserError(
            f"The model has an operation that ONNX export lacks ({error}). Use --format stablehlo."
        ) from error
    assert isinstance(model, onnx.ModelProto)
    _rewrite_operators(model.graph)
    model = _fold_constants(model)
    _flatten_biases(model.graph)
    onnx.helper.set_model_props(model, {INFO_KEY: json.dumps(info.to_json())})
    return model


def serialize_onnx(model: onnx.ModelProto) -> bytes:
    """Protobuf merges concatenated messages, so the checksum's metadata entry can end the file."""
    trailer = onnx.ModelProto(metadata_props=[{"key": CHECKSUM_KEY, "value": CHECKSUM_PLACEHOLDER}])
    return fill_checksum(model.SerializeToString() + trailer.SerializeToString())


class _OnnxOps(PackedWindowOps):
    """Windows by gathers, with GELU and LayerNorm in the forms that convert to one operator each."""

    def apply_gelu(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=False)

    def apply_layer_norm(self, x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
        initializers: Any = {"scale_init": lambda *_: scale, "bias_init": lambda *_: bias}
        rngs: Any = SimpleNamespace(params=lambda: None)  # Real keys would be traced into the graph.
        return nnx.LayerNorm(len(scale), epsilon=epsilon, use_fast_variance=False, rngs=rngs, **initializers)(x)


@contextlib.contextmanager
def _restore_pooling_interface() -> Iterator[None]:
    """During a conversion, jax2onnx's versions of Flax's pooling refuse positional arguments and explicit padding."""
    convert_pool = pooling.pool

    def apply_pool(x: Array, init: float, reduce_fn: Any, window_shape: Any, strides: Any, padding: Any) -> Array:
        if not isinstance(padding, str):
            x = jnp.pad(x, ((0, 0), *padding, (0, 0)), constant_values=max(init, float(np.finfo(np.float32).min)))
        return convert_pool(x, init, reduce_fn, window_shape, strides, padding if isinstance(padding, str) else "VALID")

    with mock.patch.multiple(nnx, **_FLAX_POOLING), mock.patch.object(pooling, "pool", apply_pool):
        yield


def _replace_layers(classifier: Classifier) -> Classifier:
    """Returns a copy without dropout, whose BatchNorm and pooling layers convert to one operator each."""
    copy = nnx.clone(classifier)
    set_ops(copy, _OnnxOps())
    for _, module in list(nnx.iter_modules(copy)):
        for name, layer in list(vars(module).items()):
            if exportable := _make_exportable_layer(layer):
                setattr(module, name, nnx.data(exportable))
    return copy


def _make_exportable_layer(layer: Any) -> Callable[..., Array] | None:
    if isinstance(layer, nnx.Dropout):
        return lambda x, **_: x
    if isinstance(layer, MaxPool):  # jax2onnx takes the window by keyword only, and padding by name only.
        window = {"window_shape": (layer.size,) * 2, "strides": (layer.stride,) * 2}
        if isinstance(layer, AveragePool):
            return lambda x: _apply_average_pool(x, layer, window)
        return lambda x: nnx.max_pool(_pad_spatial(x, layer.padding, np.finfo(np.float32).min), **window)
    if isinstance(layer, BatchNorm):
        scale = np.asarray(layer.scale[...]) / np.sqrt(np.asarray(layer.var[...]) + layer.epsilon)
        offset = np.asarray(layer.bias[...]) - np.asarray(layer.mean[...]) * scale
        return lambda x: x * scale + offset
    return None


def _pad_spatial(x: Array, width: int, value: Any = 0.0) -> Array:
    return jnp.pad(x, ((0, 0), (width, width), (width, width), (0, 0)), constant_values=value) if width else x


def _apply_average_pool(x: Array, layer: AveragePool, window: dict[str, Any]) -> Array:
    def compute_mean(maps: Array) -> Array:
        return nnx.avg_pool(_pad_spatial(maps, layer.padding), **window)

    return compute_mean(x) if layer.count_padding else compute_mean(x) / compute_mean(jnp.ones((1, *x.shape[1:3], 1)))


def _rewrite_operators(graph: onnx.GraphProto) -> None:
    """Replaces operators with equivalent ones that ONNX Runtime has fast paths for."""
    scalars = (tensor for tensor in graph.initializer if math.prod(tensor.dims) == 1)
    zeros = {x.name for x in scalars if x.data_type == onnx.TensorProto.FLOAT and numpy_helper.to_array(x).item() == 0}
    for node in graph.node:
        if node.op_type == "Max" and len(operands := [name for name in node.input if name not in zeros]) == 1:
            _replace_node(node, "Relu", operands)
        elif node.op_type == "Gemm" and _is_equivalent_to_matmul(node):
            _replace_node(node, "MatMul", list(node.input[:2]))


def _replace_node(node: onnx.NodeProto, operator: str, inputs: list[str]) -> None:
    node.op_type, node.input[:] = operator, inputs
    del node.attribute[:]


def _is_equivalent_to_matmul(gemm: onnx.NodeProto) -> bool:
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in gemm.attribute}
    return attributes.pop("alpha", 1) == 1 and attributes.pop("beta", 1) == 0 and not any(attributes.values())


def _flatten_biases(graph: onnx.GraphProto) -> None:
    """The quantizer takes a bias as a vector, and not as a row."""
    biases = {name for node in graph.node if node.op_type == "Gemm" for name in node.input[2:]}
    for tensor in graph.initializer:
        if tensor.name in biases and len(tensor.dims) == 2 and tensor.dims[0] == 1:
            del tensor.dims[0]
    graph.ClearField("value_info")


def _fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's basic level writes only standard operators. It also folds BatchNorm into convolutions."""
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors arrive as exceptions.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.disable_prepacking", "1")  # This session never runs.
        options.optimized_model_filepath = str(Path(directory) / "folded.onnx")
        try:
            onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower base, and a failed write has no errno.
            raise UserError(
                f"ONNX Runtime could not write the optimized model to {directory} ({error}). "
                "If that disk is full, free some space or set TMPDIR."
            ) from error
        folded = onnx.load(options.optimized_model_filepath)
    del folded.opset_import[:]  # It lists every domain that it knows.
    folded.opset_import.extend(model.opset_import)
    return folded
