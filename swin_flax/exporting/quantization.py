"""Static int8 quantization, calibrated on real crops."""

import logging
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

_MATMUL_OPS = ["MatMul", "Gemm"]
_MIN_WEIGHT_COUNT = 256  # Fewer, as in a small model's logits, would lose precision and save no time.


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[dict[str, np.ndarray]]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def quantize_model(model: onnx.ModelProto, batches: Iterable[dict[str, np.ndarray]]) -> onnx.ModelProto:
    """Convolutions and matmuls with weights become int8. Attention and normalization stay float32."""
    inputs = [node.name for node in model.graph.input]
    weights = {tensor.name for tensor in model.graph.initializer if math.prod(tensor.dims) >= _MIN_WEIGHT_COUNT}
    node_names = [n.name for n in model.graph.node if n.op_type in ("Conv", *_MATMUL_OPS) and n.input[1] in weights]
    node_names += [n.name for n in model.graph.node if n.op_type == "Relu"]
    logging.root.addFilter(_filter_quantizer_log)
    try:
        with tempfile.TemporaryDirectory() as directory:
            source, target = Path(directory) / "float.onnx", Path(directory) / "int8.onnx"
            onnx.save(model, source)
            quantization.quantize_static(
                source,
                target,
                _CalibrationReader({name: batch[name] for name in inputs} for batch in batches),
                nodes_to_quantize=node_names,
                op_types_to_quantize=["Conv", "Relu", *_MATMUL_OPS],
                per_channel=True,
                reduce_range=True,  # x86 without VNNI overflows on full 8-bit weights, and would give other outputs.
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"OpTypesToExcludeOutputQuantization": _MATMUL_OPS, "CalibMovingAverage": True},
            )
            return onnx.load(target)
    finally:
        logging.root.removeFilter(_filter_quantizer_log)


def _filter_quantizer_log(record: logging.LogRecord) -> bool:
    """The quantizer tells the root logger to pre-process the graph, which `convert_to_onnx` has done."""
    return "quantization" not in record.pathname
