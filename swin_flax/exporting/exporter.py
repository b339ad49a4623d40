"""Converts a model, verifies the result against JAX, and only then writes it."""

import dataclasses
import logging
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
from etils import epath

from input_pipeline.preprocess import combine_views, get_crop_views
from input_pipeline.shards import Shards, decode_crop
from swin_flax.core.errors import UserError
from swin_flax.core.files import write_atomically
from swin_flax.core.labels import FEATURE_STREAM
from swin_flax.inference.examples import Example, build_model_input
from swin_flax.inference.jax_model import JaxModel
from swin_flax.inference.model import Images, Model, predict_classes
from swin_flax.inference.onnx_model import OnnxModel
from swin_flax.inference.stablehlo_model import StableHloModel
from swin_flax.models.architecture import Architecture
from swin_flax.weights.metadata import ModelInfo, find_bundle

logger = logging.getLogger(__name__)

_BATCH_SIZE = 8
_CALIBRATION_EXAMPLE_COUNT = 256
_VERIFICATION_EXAMPLE_COUNT = 512
# On log-probabilities, which still show an error where the probabilities are saturated.
FLOAT_TOLERANCE = 2e-3
INT8_TOLERANCE = 0.05  # On the mean error of a probability.
# Each builds sample networks when it is imported, which takes longer than converting Swin-T.
UNUSED_PLUGINS = ("jax2onnx.plugins.equinox", "jax2onnx.plugins.examples")


@dataclasses.dataclass(frozen=True)
class _Batch:
    images: Images
    condition: np.ndarray
    labels: list[int]


def disable_unused_plugins() -> None:
    """Keeps jax2onnx from importing `UNUSED_PLUGINS`. This affects the whole process, so only the command calls it."""
    for name in UNUSED_PLUGINS:
        # Python refuses to import a module whose entry is None. jax2onnx logs that, and continues.
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    plugin_logger = logging.getLogger("jax2onnx.plugins.plugin_system")
    plugin_logger.addFilter(lambda record: not any(name in record.getMessage() for name in UNUSED_PLUGINS))


def export_model(
    model: epath.PathLike, export_format: str, output: epath.PathLike, int8_data: epath.PathLike | None = None
) -> str:
    """Exports a workdir or bundle, and returns a report of the verification.

    Args:
        model: A workdir or a bundle.
        export_format: "onnx" or "stablehlo".
        output: The file to write.
        int8_data: Shards on which to calibrate int8 quantization, or None for float32.

    Raises:
        UserError: The export's probabilities differ from the JAX model's. No file is written.
    """
    reference = JaxModel(find_bundle(model), kernels="reference")  # In full float32 on every platform.
    info, name = reference.info, str(output)
    if int8_data is not None and info.architecture.sequence:
        raise UserError(f"--int8 applies to image models, and {model} is a temporal model. Export it in float32.")
    shards = None if int8_data is None else _open_calibration_data(int8_data, info)
    exported: Model
    test_inputs = _make_test_inputs(info.architecture)
    with ThreadPoolExecutor(1) as executor:
        # The reference compiles during the conversion. It is traced first, because jax2onnx patches JAX.
        expected = executor.submit(reference.trace_probabilities(*test_inputs))
        if export_format == "stablehlo":
            from swin_flax.exporting.stablehlo import convert_to_stablehlo

            content = convert_to_stablehlo(reference.classifier, info)
            exported = StableHloModel(content, name)
        else:
            from swin_flax.exporting.onnx_graph import convert_to_onnx, serialize_onnx

            graph = convert_to_onnx(reference.classifier, info)
            content = serialize_onnx(graph)
            exported = OnnxModel(content, name)
    report = _verify_float32(exported, *test_inputs, expected.result())
    if shards:
        from swin_flax.exporting.quantization import quantize_model

        logger.info("Calibrating on the training split of %s.", shards.directory)
        batches = _iterate_batches(shards, "train", info.architecture, _CALIBRATION_EXAMPLE_COUNT)
        inputs = ({**batch.images, info.architecture.condition_input: batch.condition} for batch in batches)
        content = serialize_onnx(quantize_model(graph, inputs))
        report += "\n" + _verify_int8(exported, OnnxModel(content, name), shards)
    write_atomically(output, content)
    return f"{report}\nWrote {output} ({len(content) / 1e6:.2f} MB)."


def _verify_float32(exported: Model, images: Images, condition: np.ndarray, expected: np.ndarray) -> str:
    batched = exported.predict_probabilities(images, condition)
    single = exported.predict_probabilities({stream: pixels[:1] for stream, pixels in images.items()}, condition[:1])
    expected, actual = np.concatenate([expected, expected[:1]]), np.concatenate([batched, single])
    error = float(np.abs(np.log(actual + 1e-30) - np.log(expected + 1e-30)).max())
    if not error <= FLOAT_TOLERANCE:
        raise UserError(
            f"The exported model differs from the JAX model by {error:.2g} in a log-probability, so nothing was "
            "written. Check that the weights are finite, or try the other --format."
        )
    return f"Checked against JAX: the largest difference in a probability is {np.abs(actual - expected).max():.1e}."


def _verify_int8(reference: Model, quantized: Model, shards: Shards) -> str:
    split = "validation" if len(shards.records("validation")) else "train"
    batches = list(_iterate_batches(shards, split, reference.info.architecture, _VERIFICATION_EXAMPLE_COUNT))
    float_probabilities, int8_probabilities = (
        np.concatenate([_predict_examples(model, batch) for batch in batches]) for model in (reference, quantized)
    )
    error = float(np.abs(int8_probabilities - float_probabilities).max(axis=1).mean())
    if not error <= INT8_TOLERANCE:
        raise UserError(
            f"int8 moves this model's probabilities by {error:.2f} on average, so nothing was written. "
            "Export it without --int8."
        )
    labels = np.concatenate([batch.labels for batch in batches])
    expected, actual = predict_classes(float_probabilities), predict_classes(int8_probabilities)
    return (
        f"int8 on {len(labels)} {split} examples: accuracy {(actual == labels).mean():.2%} against "
        f"{(expected == labels).mean():.2%} in float32; the same class for {(actual == expected).mean():.2%}."
    )


def _predict_examples(model: Model, batch: _Batch) -> np.ndarray:
    view_probabilities = model.predict_probabilities(batch.images, batch.condition)
    return combine_views(view_probabilities.reshape(len(batch.labels), -1, view_probabilities.shape[1]))


def _open_calibration_data(directory: epath.PathLike, info: ModelInfo) -> Shards:
    shards = Shards(directory)
    get_crop_views(info.architecture.streams, shards.crop_types)
    if shards.class_names != info.class_names:
        raise UserError(
            f"The model's classes are {', '.join(info.class_names)}, and {directory} has "
            f"{', '.join(shards.class_names)}. Calibrate on the data that the model was trained on."
        )
    if not len(shards.records("train")):
        raise UserError(f"{directory} has no training split. Calibrate on the data that the model was trained on.")
    return shards


def _iterate_batches(shards: Shards, split: str, architecture: Architecture, count: int) -> Iterator[_Batch]:
    records = shards.records(split)
    indices = np.random.default_rng(0).permutation(len(records))[:count].tolist()
    for start in range(0, len(indices), _BATCH_SIZE):
        selected = [records[index] for index in indices[start : start + _BATCH_SIZE]]
        examples = [
            Example({key: decode_crop(crop) for key, crop in r.crops.items()}, r.gender, r.attributes) for r in selected
        ]
        yield _Batch(*build_model_input(architecture, examples), [record.label for record in selected])


def _make_test_inputs(architecture: Architecture) -> tuple[Images, np.ndarray]:
    """Returns random images from low to high spatial frequency, with different conditions."""
    rng = np.random.default_rng(0)

    def make_image(resolution: int, height: int, width: int) -> np.ndarray:
        coarse = rng.integers(256, size=(resolution, resolution, architecture.channels), dtype=np.uint8)
        return cv2.resize(coarse, (width, height)).reshape(height, width, -1)

    resolutions, sizes = (3, 6, 16, 64), architecture.streams
    if architecture.sequence:  # Rows of several magnitudes, with unknown values.
        rows = np.stack([r * rng.standard_normal(sizes[FEATURE_STREAM], np.float32) for r in resolutions])
        images = {FEATURE_STREAM: np.where(rng.random(rows.shape) < 0.1, np.nan, rows)}
    else:
        images = {name: np.stack([make_image(r, *size) for r in resolutions]) for name, size in sizes.items()}
    return images, np.arange(len(resolutions), dtype=np.int32) % len(architecture.condition.values)
