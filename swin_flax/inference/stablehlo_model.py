"""A model exported as StableHLO, run with JAX and without the model's code."""

import io
import zipfile

import jax
import numpy as np
from jaxtyping import Float, Int32

from swin_flax.core.errors import UserError
from swin_flax.inference.model import Images
from swin_flax.weights.checksums import verify_export
from swin_flax.weights.metadata import INFO_FILE, parse_info


class StableHloModel:
    """The file is what `jax.export` serializes, followed by a zip archive that holds the metadata."""

    def __init__(self, content: bytes, name: str) -> None:
        verify_export(content, name)
        try:
            metadata = zipfile.ZipFile(io.BytesIO(content)).read(INFO_FILE)
            self._forward = jax.jit(jax.export.deserialize(bytearray(content)).call)
        except Exception as error:  # A damaged flatbuffer can raise anything.
            raise UserError(f"{name} is damaged, or `swin-flax export` did not write it. Export it again.") from error
        self.info = parse_info(metadata, name)

    def predict_probabilities(
        self, images: Images, condition: Int32[np.ndarray, " batch"]
    ) -> Float[np.ndarray, "batch classes"]:
        return np.asarray(self._forward(images, condition))
