"""Lists and reads the files of a directory or a zip archive. Member names are never used as paths on disk."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from input_pipeline.media.file_types import UnreadableError, is_image, is_system_file, is_video
from input_pipeline.shards import SUMMARY_FILE
from swin_flax.core.errors import UserError
from swin_flax.core.paths import normalize_path

MAX_FILES = 2_000_000
MAX_ARCHIVE_BYTES = 2**40  # Unpacked.
MAX_COMPRESSION_RATIO = 200  # For an archive that unpacks to more than MAX_READ_BYTES; media barely compress.
MAX_READ_BYTES = 2**28  # Of anything but a video.


class Source:
    """The files of a data set. `open_source` creates one."""

    def __init__(self, location: Path, named_file: str | None = None) -> None:
        self.location = location
        self.named_file = named_file  # Set when the user named one file, such as a manifest, in this directory.
        self.metadata_paths: set[str] = set()  # The files other than images that `read` has returned.
        self.shadowed_names: list[str] = []  # Names that normalize to the path of another file.

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """Maps each normalized path, in sorted order, to its name on disk or in the archive."""
        files: dict[str, str] = {}
        for name in self._list_names():
            path = normalize_path(name)
            if not any(map(is_system_file, path.split("/"))):
                if path in files:
                    self.shadowed_names.append(files[path])
                files[path] = name
            if len(files) > MAX_FILES:
                raise UserError(f"{self.location} has over {MAX_FILES:,} files, the limit. Prepare a part of it.")
        return dict(sorted(files.items()))

    @functools.cached_property
    def _names_by_lower_case(self) -> dict[str, str]:
        return {path.lower(): name for path, name in self.files.items()}

    def _find_name(self, path: str) -> str:
        """Manifests written on Windows and macOS need not match a name's case."""
        name = self.files.get(path) or self._names_by_lower_case.get(path.lower())
        if name is None:
            raise FileNotFoundError(2, "there is no such file")
        return name

    def images(self) -> list[str]:
        return [path for path in self.files if is_image(path)]

    def videos(self) -> list[str]:
        return [path for path in self.files if is_video(path)]

    def read(self, path: str) -> bytes:
        if self.stat(path)[0] > MAX_READ_BYTES:
            raise UnreadableError(path, f"it is larger than the limit of {MAX_READ_BYTES >> 20} MiB")
        if not is_image(path):
            self.metadata_paths.add(path)
        with _translate_read_errors(path), self._open(path) as file:
            return file.read(MAX_READ_BYTES)

    def stat(self, path: str) -> tuple[int, int]:
        """Returns the size and a number that changes with the content, or zeros for a missing file."""
        try:
            return self._stat(path)
        except OSError:
            return 0, 0

    def open_local_file(self, path: str, temporary_directory: Path) -> contextlib.AbstractContextManager[Path]:
        """Yields the file's path on disk, for a decoder that seeks. An archive member is a temporary copy."""
        raise NotImplementedError

    def _list_names(self) -> Iterator[str]:
        raise NotImplementedError

    def _open(self, path: str) -> IO[bytes]:
        raise NotImplementedError

    def _stat(self, path: str) -> tuple[int, int]:
        raise NotImplementedError


class _DirectorySource(Source):
    def _list_names(self) -> Iterator[str]:
        def raise_error(error: OSError) -> None:
            raise error

        for directory, subdirectories, files in os.walk(self.location, onerror=raise_error, followlinks=True):
            path = Path(directory)
            is_output = {SUMMARY_FILE, "dataset_info.json"} <= set(files) or path.suffix == ".preparing"
            is_skipped = is_output or (path.is_symlink() and any(map(path.samefile, path.parents)))  # Or a cycle.
            subdirectories[:] = [name for name in subdirectories if not (is_skipped or is_system_file(name))]
            prefix = path.relative_to(self.location).as_posix()
            yield from (f"{prefix}/{name}" for name in files if not is_skipped)

    def _find_file(self, path: str) -> Path:
        exact_path = self.location / path
        file = exact_path if exact_path.is_file() else self.location / self._find_name(path)
        if not file.is_file():  # Opening a pipe would block.
            raise FileNotFoundError(2, "it is a broken link or not a plain file")
        return file

    def _open(self, path: str) -> IO[bytes]:
        return self._find_file(path).open("rb")

    def _stat(self, path: str) -> tuple[int, int]:
        status = self._find_file(path).stat()
        return status.st_size, status.st_mtime_ns ^ status.st_mode  # The mode, so that a file made readable is retried.

    @contextlib.contextmanager
    def open_local_file(self, path: str, temporary_directory: Path) -> Iterator[Path]:
        with _translate_read_errors(path):
            file = self._find_file(path)
        yield file


class _ZipSource(Source):
    def __init__(self, location: Path) -> None:
        super().__init__(location)
        try:
            self._zip = zipfile.ZipFile(location)
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
            raise UserError(
                f"{location} is damaged or only partly downloaded ({error}). Delete it and download it again."
            ) from error
        self._members = {_decode_member_name(member): member for member in self._zip.infolist() if not member.is_dir()}
        unpacked_bytes = sum(member.file_size for member in self._members.values())
        ratio_limit = max(MAX_READ_BYTES, MAX_COMPRESSION_RATIO * location.stat().st_size)
        if unpacked_bytes > min(MAX_ARCHIVE_BYTES, ratio_limit):
            raise UserError(
                f"{location} unpacks to {unpacked_bytes / 2**30:,.1f} GiB. The limit is {MAX_COMPRESSION_RATIO} times "
                f"an archive's size, and {MAX_ARCHIVE_BYTES >> 30:,} GiB. Unpack it and give the directory."
            )
        for name, member in self._members.items():
            if re.match(r"/|\.\.(/|$)|[A-Za-z]:/", normalize_path(name)):
                raise UserError(f"{location} holds {name!r}, which points outside the archive. Use another copy.")
            if member.flag_bits & 0x1:
                raise UserError(f"{location} is protected by a password. Unpack it and give the directory.")

    def _list_names(self) -> Iterator[str]:
        return iter(self._members)

    def _open(self, path: str) -> IO[bytes]:
        return self._zip.open(self._members[self._find_name(path)])

    def _stat(self, path: str) -> tuple[int, int]:
        member = self._members[self._find_name(path)]
        return member.file_size, member.CRC

    @contextlib.contextmanager
    def open_local_file(self, path: str, temporary_directory: Path) -> Iterator[Path]:
        with tempfile.NamedTemporaryFile(dir=temporary_directory) as copy:
            with _translate_read_errors(path):
                member = self._open(path)
            with member, _translate_read_errors(path, include_os_errors=False):
                shutil.copyfileobj(member, copy)
            copy.flush()
            yield Path(copy.name)


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so."""
    if not member.flag_bits & 0x800:
        with contextlib.suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


@contextlib.contextmanager
def _translate_read_errors(path: str, include_os_errors: bool = True) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not include_os_errors:  # A full disk is not an error of this file.
            raise
        raise UnreadableError(path, error.strerror or str(error)) from error
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UnreadableError(path, f"it is damaged inside the archive ({error})") from error
    except NotImplementedError as error:
        raise UserError(f"{path} is compressed in a way that Python cannot read. Unpack the archive first.") from error


def open_source(location: str | os.PathLike[str]) -> Source:
    """Opens a directory, a zip archive, or the directory of a manifest file."""
    path = Path(location).expanduser()
    if path.is_dir():
        return _DirectorySource(path)
    if not path.is_file():
        raise UserError(f"There is nothing at {location}. Give --source the data set's directory or zip file.")
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return _DirectorySource(path.parent, named_file=path.name)
    if path.suffix.lower() == ".zip" or (zipfile.is_zipfile(path) and path.suffix.lower() != ".xlsx"):
        return _ZipSource(path)
    raise UserError(f"{location} is not a directory, a zip file or a CSV manifest. Unpack it, or save it as CSV.")
