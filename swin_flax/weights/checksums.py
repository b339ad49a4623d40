"""Checksums inside tensor files and exports. A file without one, as earlier releases wrote, is not verified.

Each checksum is stored in the file that it covers, so that one atomic write updates both.
"""

import zlib
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike

from swin_flax.core.errors import UserError

CHECKSUM_KEY = "swin_flax_checksum"
# An export ends with this text, and `fill_checksum` replaces the zeros with the CRC of all bytes before them.
CHECKSUM_PLACEHOLDER = "crc32:00000000"
_PREFIX, _DIGIT_COUNT = "crc32:", 8


def encode_tensors(tensors: Mapping[str, ArrayLike]) -> bytes:
    """Returns a safetensors file with a checksum in its metadata."""
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}  # safetensors ignores strides.
    return safetensors.numpy.save(arrays, {CHECKSUM_KEY: _compute_tensor_checksum(arrays)})


def verify_tensors(tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None, source: object) -> None:
    """Raises `UserError` if the `metadata` of the safetensors file `source` has a checksum of other tensors."""
    if expected := (metadata or {}).get(CHECKSUM_KEY):
        _compare_checksums(expected, _compute_tensor_checksum(tensors), source)


def fill_checksum(content: bytes) -> bytes:
    assert content.endswith(CHECKSUM_PLACEHOLDER.encode())
    covered = memoryview(content)[:-_DIGIT_COUNT]
    return b"".join([covered, b"%08x" % zlib.crc32(covered)])


def verify_export(content: bytes, source: object) -> None:
    """Raises `UserError` if `content` ends with a checksum of other bytes."""
    expected = content[-len(CHECKSUM_PLACEHOLDER) :].decode("ascii", "replace")
    if expected.startswith(_PREFIX):
        _compare_checksums(expected, f"{_PREFIX}{zlib.crc32(memoryview(content)[:-_DIGIT_COUNT]):08x}", source)


def _compute_tensor_checksum(tensors: Mapping[str, np.ndarray]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype.name} {tensor.shape}".encode(), crc)
        crc = zlib.crc32(tensor.ravel().view(np.uint8).data, crc)
    return f"{_PREFIX}{crc:08x}"


def _compare_checksums(expected: str, actual: str, source: object) -> None:
    if actual != expected:
        raise UserError(
            f"{source} is damaged or was edited: its checksum is {actual!r}, and {expected!r} was stored. "
            "Copy the file again, or repeat the command that wrote it."
        )
