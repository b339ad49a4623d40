"""Reads the tensors of a file from `torch.save`, without PyTorch and without running the file's code.

The unpickler imports nothing. A few of PyTorch's constructors map to functions that only describe a tensor, and every
other global maps to `_Placeholder`. So the configs, metrics and callbacks beside the weights are skipped.
"""

import collections
import functools
import math
import os
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

TensorLoaders = dict[str, Callable[[], np.ndarray]]

_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class _Storage(NamedTuple):
    type_name: str
    key: str


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int  # Like `strides`, in elements.
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Placeholder(dict):
    """Replaces any other class, function or instance. It keeps only the items of a `dict` subclass."""

    __hash__ = object.__hash__  # type: ignore[assignment]  # An enum member may be a key.

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __call__(self, *_: Any) -> "_Placeholder":
        return self

    __setstate__ = append = extend = add = __call__


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storage_types: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch", _ if name in _STORAGE_DTYPES:
                return name
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _Tensor(*arguments[:4]) if type(arguments[0]) is _Storage else None
            case "torch._utils", _ if name.startswith(("_rebuild_parameter", "_rebuild_device_tensor_from_cpu")):
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":  # A subclass of Tensor, or a tensor with attributes.
                return lambda rebuild, _type, arguments, _state: rebuild(*arguments)
        return type("Placeholder", (_Placeholder,), {})  # A new class, because a pickle can set its attributes.

    def persistent_load(self, identifier: Any) -> Any:
        category, type_name, key, *_ = identifier
        if category != "storage":  # The legacy format stores the classes of modules in this way.
            return type_name
        if not isinstance(type_name, str):  # A quantized, complex or 8-bit float dtype.
            return None
        self.storage_types[key] = type_name
        return _Storage(type_name, key)


def is_torch_file(file: IO[bytes]) -> bool:
    """Tests the content, since training scripts use any suffix. The file's position is 0 before and after."""
    header = file.read(9)
    file.seek(0)
    # A safetensors file starts with the length of its JSON header, in eight bytes that may look like a pickle.
    return header.startswith((_ZIP_SIGNATURE, pickle.PROTO)) and header[8:] != b"{"


def index_torch_file(file: IO[bytes]) -> TensorLoaders:
    """Returns a function that reads each tensor while `file` is open, under its nested keys joined with dots.

    Raises:
        Exception: The file is damaged. As with `pickle.load`, the exception may be of any type.
    """
    is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    file.seek(0)
    content, read_storage = _open_zip_file(file) if is_zip else _open_legacy_file(file)
    read_storage = functools.lru_cache(1)(read_storage)  # Consecutive tensors may be views of one flat buffer.
    return {name: functools.partial(_read_tensor, tensor, read_storage) for name, tensor in _find_tensors(content)}


def _open_zip_file(file: IO[bytes]) -> tuple[Any, Callable[[str], bytes]]:
    archive = zipfile.ZipFile(file)
    names = archive.namelist()
    root = names[0].partition("/")[0]
    if f"{root}/byteorder" in names and archive.read(f"{root}/byteorder") != b"little":
        raise ValueError("its byte order is not little-endian")
    with archive.open(f"{root}/data.pkl") as pickled:
        return _TensorUnpickler(pickled).load(), lambda key: archive.read(f"{root}/data/{key}")


def _open_legacy_file(file: IO[bytes]) -> tuple[Any, Callable[[str], bytes]]:
    """Before PyTorch 1.6: three pickles of header, the content, the storages' keys, then each length and storage."""
    if _TensorUnpickler(file).load() != _LEGACY_MAGIC_NUMBER:
        raise ValueError("it is a pickle that torch.save did not write")
    for _ in range(2):
        _TensorUnpickler(file).load()
    unpickler = _TensorUnpickler(file)
    content, extents = unpickler.load(), {}
    for key in _TensorUnpickler(file).load():
        item_size = np.dtype(_STORAGE_DTYPES[unpickler.storage_types[key]]).itemsize
        byte_count = int.from_bytes(file.read(8), "little") * item_size
        extents[key] = file.tell(), byte_count
        file.seek(byte_count, os.SEEK_CUR)
    if file.tell() > file.seek(0, os.SEEK_END):
        raise ValueError("it is truncated")

    def read_storage(key: str) -> bytes:
        offset, byte_count = extents[key]
        file.seek(offset)
        return file.read(byte_count)

    return content, read_storage


def _find_tensors(content: Any) -> Iterator[tuple[str, _Tensor]]:
    pending, visited = collections.deque([((), content)]), set()
    while pending:
        path, value = pending.popleft()
        if isinstance(value, _Tensor):
            yield ".".join(path), value
        elif isinstance(value, Mapping | list | tuple) and id(value) not in visited:
            visited.add(id(value))
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            pending.extend(((*path, str(key)), item) for key, item in items)  # type: ignore[misc]


def _read_tensor(tensor: _Tensor, read_storage: Callable[[str], bytes]) -> np.ndarray:
    dtype, buffer = np.dtype(_STORAGE_DTYPES[tensor.storage.type_name]), read_storage(tensor.storage.key)
    if math.prod(tensor.shape) * dtype.itemsize > len(buffer):
        raise ValueError(f"a tensor of shape {tensor.shape} is larger than its storage of {len(buffer)} bytes")
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, dtype, buffer, tensor.offset * dtype.itemsize, strides)  # It checks the bounds.
