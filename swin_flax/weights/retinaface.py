"""RetinaFace's published PyTorch weights, converted once and cached."""

from collections.abc import Iterator, Mapping

import numpy as np

from swin_flax.core.downloads import Download, fetch_detector_weights, get_cache_directory
from swin_flax.core.errors import UserError
from swin_flax.core.files import write_atomically
from swin_flax.models.initializer import Initializer
from swin_flax.models.retinaface import STAGE_WIDTHS, RetinaFace, RetinaFaceDetector
from swin_flax.weights.checkpoint import read_tensor_file
from swin_flax.weights.checksums import encode_tensors
from swin_flax.weights.tensors import load_state_dict

WEIGHTS = Download(
    "mobilenet0.25_Final.pth",
    "https://raw.githubusercontent.com/biubug6/Face-Detector-1MB-with-landmark/"
    "2b075657aef954b9426f938ac7fce100b6910fe6/weights/mobilenet0.25_Final.pth",
    "ed6fa7d45a5179f03cb5ce82c73b0c6711372968e53782e88395acee88d319e1",
)
CONVERTED_FILE = "retinaface_mobilenet025.v1.safetensors"
_BATCH_NORM_EPSILON = 1e-5
_SSH_KEYS = {"near": "conv3X3", "shared": "conv5X5_1", "middle": "conv5X5_2", "widen": "conv7X7_2", "far": "conv7x7_3"}
_HEAD_KEYS = {"classes": "ClassHead", "box": "BboxHead", "landmarks": "LandmarkHead"}


def load_detector() -> RetinaFaceDetector:
    path = get_cache_directory() / CONVERTED_FILE
    model = RetinaFace(Initializer())
    try:
        load_state_dict(model, read_tensor_file(path))
    except (FileNotFoundError, UserError):  # A damaged cache entry is replaced.
        state_dict = _convert_checkpoint(read_tensor_file(fetch_detector_weights(WEIGHTS)))
        write_atomically(path, encode_tensors(state_dict))
        load_state_dict(model, state_dict)
    return RetinaFaceDetector(model)


def _iterate_layer_names() -> Iterator[tuple[str, str, str | None]]:
    """Yields the name of each of our convolutions, of the checkpoint's convolution, and of the BatchNorm after it."""
    yield "stem", "body.stage1.0.0", "body.stage1.0.1"
    blocks = [
        f"body.stage{stage + 1}.{index + (stage == 0)}"
        for stage, widths in enumerate(STAGE_WIDTHS)
        for index in range(len(widths))
    ]
    for index, block in enumerate(blocks):
        yield f"blocks/{index}/depthwise", f"{block}.0", f"{block}.1"
        yield f"blocks/{index}/pointwise", f"{block}.3", f"{block}.4"
    for level in range(len(STAGE_WIDTHS)):
        names = {"lateral": f"fpn.output{level + 1}"} | {k: f"ssh{level + 1}.{v}" for k, v in _SSH_KEYS.items()}
        if level < len(STAGE_WIDTHS) - 1:
            names["merge"] = f"fpn.merge{level + 1}"
        yield from ((f"levels/{level}/{name}", f"{key}.0", f"{key}.1") for name, key in names.items())
        yield from ((f"levels/{level}/{name}", f"{key}.{level}.conv1x1", None) for name, key in _HEAD_KEYS.items())


def _convert_checkpoint(checkpoint: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Folds BatchNorm into the convolutions. The download's checksum guarantees that every tensor exists."""
    state_dict: dict[str, np.ndarray] = {}
    for name, conv, norm in _iterate_layer_names():
        kernel = checkpoint[f"{conv}.weight"].transpose(2, 3, 1, 0)
        if norm is None:
            bias = checkpoint[f"{conv}.bias"]
        else:
            scale = checkpoint[f"{norm}.weight"] / np.sqrt(checkpoint[f"{norm}.running_var"] + _BATCH_NORM_EPSILON)
            kernel, bias = kernel * scale, checkpoint[f"{norm}.bias"] - scale * checkpoint[f"{norm}.running_mean"]
        state_dict |= {f"{name}/kernel": np.ascontiguousarray(kernel), f"{name}/bias": bias}
    return state_dict
