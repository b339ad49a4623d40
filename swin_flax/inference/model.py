"""The interface that JAX bundles and exported models share, and the decision rule."""

from pathlib import Path
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int, Int32, UInt8

from swin_flax.weights.metadata import ModelInfo

Images = dict[str, UInt8[np.ndarray, "batch height width channels"]]

# The eye-state model in the package: its bundle, and its ONNX export, which is the default model.
PACKAGED_BUNDLE = Path(__file__).parents[1] / "packaged"
PACKAGED_ONNX = PACKAGED_BUNDLE / "eye_state.onnx"


class Model(Protocol):
    info: ModelInfo

    def predict_probabilities(
        self, images: Images, condition: Int32[np.ndarray, " batch"]
    ) -> Float[np.ndarray, "batch classes"]:
        """Takes each stream's preprocessed crops, and indices into `Condition.values`. A new size may recompile."""


def predict_classes(probabilities: Float[np.ndarray, "... classes"]) -> Int[np.ndarray, "..."]:
    """Returns the argmax. With two classes, the positive class is predicted from a probability of 0.5."""
    if probabilities.shape[-1] == 2:
        return (probabilities[..., 1] >= 0.5).astype(np.int64)
    return probabilities.argmax(axis=-1)
