"""Reads a checkpoint from the Hugging Face hub, a file or a directory."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.errors
import ml_dtypes  # noqa: F401  Registers bfloat16 with NumPy, which some checkpoints use.
import numpy as np
import safetensors

from swin_flax.core.errors import UserError
from swin_flax.weights.checksums import verify_tensors
from swin_flax.weights.schema import is_list, is_number
from swin_flax.weights.selection import select_backbone_tensors
from swin_flax.weights.torch_files import TensorLoaders, index_torch_file, is_torch_file

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
_PREPROCESSOR_FILE = "preprocessor_config.json"
_DIRECTORY_FILES = (WEIGHTS_FILE, "pytorch_model.bin")
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Float32 tensors, with the image size and normalization from their config file, if there is one."""

    tensors: dict[str, np.ndarray]
    image_size: tuple[int, int] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


def read_checkpoint(source: str) -> Checkpoint:
    """Reads one backbone from a hub name or a path. `PATH:KEY` chooses among the backbones of one file."""
    path, key = Path(source).expanduser(), None
    if not path.exists() and ":" in source:
        location, _, key = source.rpartition(":")
        path = Path(location).expanduser()
    if not path.exists():
        if path.suffix in _FILE_SUFFIXES or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
            raise UserError(
                f"No weights at {source}. Give a file, a directory, or a hub name such as timm/resnet50.a1_in1k."
            )
        return _read_from_hub(source)
    if path.is_dir():
        files = [path / name for name in _DIRECTORY_FILES if (path / name).exists()]
        if not files:
            raise UserError(f"The directory {source} has no {WEIGHTS_FILE}. Give the checkpoint file itself.")
        path = files[0]
    return _read_with_config(path, key)


def read_tensor_file(
    path: Path, select_names: Callable[[Collection[str]], dict[str, str]] | None = None
) -> dict[str, np.ndarray]:
    """Reads a file of safetensors or of `torch.save` as float32.

    Args:
        path: The file. Its suffix does not matter.
        select_names: Given the stored names, maps each name to return to its stored name. By default, all are returned.
    """
    with path.open("rb") as file:
        try:
            loaders = index_torch_file(file) if is_torch_file(file) else _index_safetensors_file(path)
            if not loaders:
                raise UserError(
                    f"{path} is not a file of tensors. If it is a pickled model or TorchScript, which are code, save "
                    "`model.state_dict()` instead."
                )
            names = select_names(loaders) if select_names else {name: name for name in loaders}
            return {name: loaders[stored]().astype(np.float32, copy=False) for name, stored in names.items()}
        except UserError:
            raise
        except Exception as error:  # A damaged pickle can raise any exception.
            reason = str(error).partition("\n")[0][:200] or type(error).__name__
            raise UserError(f"{path} is damaged, or is not a file of tensors ({reason}). Get a fresh copy.") from error


def _index_safetensors_file(path: Path) -> TensorLoaders:
    with safetensors.safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  It is not iterable.
        verify_tensors(tensors, file.metadata(), path)
    return {name: partial(tensors.__getitem__, name) for name in tensors}


def _read_with_config(path: Path, key: str | None = None) -> Checkpoint:
    tensors = read_tensor_file(path, partial(select_backbone_tensors, source=str(path), key=key))
    if path.name not in _DIRECTORY_FILES:  # A config.json beside a file of any other name may describe something else.
        return Checkpoint(tensors)
    directory = path.parent
    timm = _read_config(directory / CONFIG_FILE, section="pretrained_cfg")
    transformers = _read_config(directory / _PREPROCESSOR_FILE)
    mean, std = (timm.get(name, transformers.get(f"image_{name}")) for name in ("mean", "std"))
    size, is_triple = timm.get("input_size"), is_list(is_number(0, 8192), length=3)
    if not all(value is None or is_triple(value) for value in (size, mean, std)):
        raise UserError(f"{directory} has input_size={size}, mean={mean} and std={std}. Each must be three numbers.")
    return Checkpoint(tensors, size and (int(size[1]), int(size[2])), mean and tuple(mean), std and tuple(std))


def _read_config(path: Path, section: str | None = None) -> dict[str, Any]:
    try:
        config = {**json.loads(path.read_bytes())} if path.exists() else {}
        return {**(config.get(section) or {})} if section else config
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a valid JSON config ({error}). Get a fresh copy.") from error


def _read_from_hub(repository: str) -> Checkpoint:
    """Checks the hub's cache first, so that an offline machine never waits for a timeout."""
    cached = huggingface_hub.try_to_load_from_cache(repository, WEIGHTS_FILE)
    if isinstance(cached, str):
        try:
            return _read_with_config(Path(cached))
        except UserError:
            logger.warning("The cached copy of %s is damaged.", repository)
    logger.info("Downloading %s", repository)
    download = partial(huggingface_hub.hf_hub_download, repository, force_download=isinstance(cached, str))
    try:
        if "pretrained_cfg" not in _read_config(Path(download(CONFIG_FILE))):
            with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
                download(_PREPROCESSOR_FILE)
        path = Path(download(WEIGHTS_FILE))
    except Exception as error:  # The hub's client and its HTTP library share no narrower base class.
        raise UserError(
            f"{repository} is not a local path, and could not be downloaded from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and the network, or give the path of its {WEIGHTS_FILE}."
        ) from error
    return _read_with_config(path)
