"""Atomic writes and versioned JSON, on local disks and object storage."""

import contextlib
import glob
import json
import operator
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from etils import epath

from swin_flax.core.errors import UserError


class NewerFormatError(UserError):
    """The file is intact, and a later release wrote it."""


def is_local(path: epath.PathLike) -> bool:
    return "://" not in os.fspath(path)


def write_atomically(path: epath.PathLike, content: bytes | str) -> None:
    """Writes a file so that readers see the old content or the new, never a part. An OSError names `path`."""
    data = content.encode() if isinstance(content, str) else content
    if _supports_rename(path):
        with open_atomically(path) as file:
            file.write(data)
    else:
        epath.Path(path).parent.mkdir(parents=True, exist_ok=True)
        epath.Path(path).write_bytes(data)


@contextlib.contextmanager
def open_atomically(path: epath.PathLike) -> Iterator[IO[bytes]]:
    """Yields a binary file whose content replaces `path` only if the block succeeds."""
    epath.Path(path).parent.mkdir(parents=True, exist_ok=True)
    if not _supports_rename(path):
        with tempfile.TemporaryFile() as spooled:
            yield spooled
            spooled.seek(0)
            with epath.Path(path).open("wb") as destination:
                shutil.copyfileobj(spooled, destination)  # type: ignore[misc]
        return
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _supports_rename(path: epath.PathLike) -> bool:
    """An object appears only once its upload ends. A rename would replace a device or a pipe with a regular file."""
    return is_local(path) and (Path(path).is_file() or not Path(path).exists())


def remove_partial_files(directory: epath.PathLike, name: str | None = None) -> None:
    """Removes what killed writers of `name`, or of any file, left in `directory`. The caller must hold the lock."""
    if is_local(directory):
        for file in Path(directory).glob(f".{glob.escape(name) if name else '*'}.{'?' * 8}.partial"):
            file.unlink()


def write_json(path: epath.PathLike, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_versioned_json(path: epath.PathLike, newest_version: int) -> dict[str, Any]:
    return parse_versioned_json(epath.Path(path).read_bytes(), newest_version, path)


def parse_versioned_json(content: bytes | str, newest_version: int, source: object) -> dict[str, Any]:
    """Parses a JSON object with a `format_version`.

    Raises:
        NewerFormatError: The version is above `newest_version`.
        UserError: `content` is not such an object. The message names `source`.
    """
    try:
        value = json.loads(content)
        version = operator.index(value["format_version"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{source} is damaged, or swin_flax did not write it ({error!r:.200}).") from error
    if version > newest_version:
        raise NewerFormatError(
            f"{source} has format version {version}, and this release reads up to {newest_version}. Upgrade swin_flax."
        )
    return value
