"""A classifier as StableHLO, for any batch size, on CPU, GPU and TPU."""

import io
import json
import zipfile

import jax
import jax.numpy as jnp

from swin_flax.models.classifier import Classifier
from swin_flax.weights.checksums import CHECKSUM_PLACEHOLDER, fill_checksum
from swin_flax.weights.metadata import INFO_FILE, ModelInfo

PLATFORMS = ("cpu", "cuda", "tpu")


def convert_to_stablehlo(classifier: Classifier, info: ModelInfo) -> bytes:
    (batch,) = jax.export.symbolic_shape("batch")
    images = {
        stream: jax.ShapeDtypeStruct((batch, *info.architecture.get_input_shape(stream)), info.architecture.input_dtype)
        for stream in info.architecture.streams
    }
    forward = jax.jit(lambda images, condition: jax.nn.softmax(classifier(images, condition)))
    exported = jax.export.export(forward, platforms=PLATFORMS)(images, jax.ShapeDtypeStruct((batch,), jnp.int32))
    file = io.BytesIO(exported.serialize())
    # JAX reads from the start of the file and zip from its end, so each ignores the other's part.
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(zipfile.ZipInfo(INFO_FILE), json.dumps(info.to_json(), indent=2))
        archive.comment = CHECKSUM_PLACEHOLDER.encode()
    return fill_checksum(file.getvalue())
