"""The model bundle: a directory with model.safetensors and model.json."""

import json
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from swin_flax.core.errors import UserError
from swin_flax.core.files import write_atomically, write_json
from swin_flax.models.classifier import Classifier
from swin_flax.weights.checksums import encode_tensors, verify_tensors
from swin_flax.weights.metadata import INFO_FILE, ModelInfo, find_bundle, read_info
from swin_flax.weights.tensors import load_state_dict

WEIGHTS_FILE = "model.safetensors"


def save_bundle(directory: epath.PathLike, info: ModelInfo, tensors: Mapping[str, ArrayLike]) -> None:
    # model.json is written last, because it marks the directory as a bundle.
    write_atomically(epath.Path(directory) / WEIGHTS_FILE, encode_tensors(tensors))
    write_json(epath.Path(directory) / INFO_FILE, info.to_json())


def read_tensors(model: epath.PathLike) -> dict[str, np.ndarray]:
    path = find_bundle(model) / WEIGHTS_FILE
    content = path.read_bytes()
    try:
        tensors = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError) as error:  # KeyError: a dtype that NumPy lacks.
        raise UserError(f"{path} is damaged ({error}). Copy the model again.") from error
    # safetensors reads metadata only from a local file. The header is JSON, after its length in eight bytes.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    verify_tensors(tensors, header.get("__metadata__"), path)
    return tensors


def load_bundle(model: epath.PathLike, dtype: DTypeLike = jnp.float32) -> tuple[Classifier, ModelInfo]:
    """Returns the classifier, in evaluation mode, and its metadata."""
    info = read_info(model)
    classifier = Classifier(info.architecture, rngs=None, dtype=dtype)
    load_state_dict(classifier, read_tensors(model))
    classifier.eval()
    return classifier, info
