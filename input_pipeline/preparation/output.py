"""Creates the output directory atomically. Replaces only prepared data, and only on request."""

import contextlib
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from input_pipeline.media.file_types import is_system_file
from input_pipeline.preparation.contact_sheet import CONTACT_SHEET_FILE
from input_pipeline.preparation.shard_writer import NO_FACE_FILE
from input_pipeline.shards import FORMAT_VERSION, SUMMARY_FILE, Shards
from swin_flax.core.errors import UserError
from swin_flax.core.files import NewerFormatError, is_local, read_versioned_json

logger = logging.getLogger(__name__)

Identity = Mapping[str, Any]  # The fields of summary.json that must match for two runs to have the same output.
_MARKER_FILE = "swin_flax.lock"  # Identifies a work directory.
_OUTPUT_FILE_NAME = re.compile(
    r"(summary|dataset_info|features)\.json|label\.labels\.txt|contact_sheet\.png|no_face\.csv|.+\.array_record-\d+-of-\d+"
    r"|(features|attributes|position|frame|time|label)\.rows"
)


class OutputDirectory:
    def __init__(self, location: str | os.PathLike[str], overwrite: bool) -> None:
        if not is_local(location):
            raise UserError(
                f"--output {location} is not on a local disk. Prepare into a directory, then copy it there."
            )
        self.path = Path(location).expanduser().resolve()
        if os.path.ismount(self.path) or self.path == Path.cwd():
            raise UserError(f"{self.path} cannot be replaced in one step. Name a new directory inside it as --output.")
        self.work_directory = self.path.with_name(f"{self.path.name}.preparing")
        self._overwrite = overwrite

    def _list_shard_directories(self) -> list[Path]:
        """Lists the output directory, or the folds in it. Empty if it is absent or empty."""
        if not self.path.exists():
            return []
        if not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Name a new directory as --output.")
        entries = _list_entries(self.path)
        has_folds = all(re.fullmatch(r"fold\d+", entry.name) and entry.is_dir() for entry in entries)
        return entries if has_folds else [self.path]

    def is_up_to_date(self, identity: Identity, subdirectories: Iterable[str]) -> bool:
        """Whether these subdirectories ("" is the output itself) have `identity`, and pass their checksums."""
        directories = [self.path / name for name in subdirectories]
        if self._overwrite or not all(_has_identity(_read_summary(path), identity) for path in directories):
            return False
        try:
            for directory in directories:
                Shards(directory).validate_checksums()
        except UserError:
            logger.warning("%s is damaged, so it is prepared again.", self.path)
            return False
        return True

    def _validate_replaceable(self, identity: Identity) -> None:
        for directory in self._list_shard_directories():
            summary, names = _read_summary(directory), [entry.name for entry in _list_entries(directory)]
            is_prepared = "request" in summary or {NO_FACE_FILE, CONTACT_SHEET_FILE} <= set(names)
            if foreign := [name for name in names if not (is_prepared and _OUTPUT_FILE_NAME.fullmatch(name))]:
                raise UserError(
                    f"{self.path} holds {foreign[0]}, which `prepare` did not write and will not replace. "
                    "Move it, or name a new or empty directory as --output."
                )
            if names and not (self._overwrite or _has_identity(summary, identity)):
                state = "from other files or with other settings" if summary else f"with a damaged {SUMMARY_FILE}"
                raise UserError(
                    f"{self.path} holds data prepared {state}. Name another --output, or add --overwrite to replace it."
                )

    @contextlib.contextmanager
    def stage(self, identity: Identity) -> Iterator[Path]:
        """Yields an empty directory that becomes the output. The caller holds the lock of `path`.

        A failure keeps `work_directory` for the next run.
        """
        self._validate_replaceable(identity)
        work = self.work_directory
        if work.exists() and not (work / _MARKER_FILE).exists() and _list_entries(work):
            raise UserError(f"`prepare` needs {work} for its work, and other files are there. Move them.")
        staging, replaced = work / "staging", work / "replaced"
        work.mkdir(exist_ok=True)
        (work / _MARKER_FILE).touch()
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        yield staging
        self._validate_replaceable(identity)  # Hours may have passed since the first check.
        if self.path.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            self.path.rename(replaced)
        staging.rename(self.path)
        for directory in filter(Path.is_dir, work.iterdir()):  # The marker file is deleted last.
            shutil.rmtree(directory)
        shutil.rmtree(work, ignore_errors=True)


def _has_identity(summary: Mapping[str, Any], identity: Identity) -> bool:
    """A field that the summary's release did not store counts as equal."""
    return "request" in summary and all(summary.get(name, value) == value for name, value in identity.items())


def _list_entries(directory: Path) -> list[Path]:
    """Omits the metadata files of file managers. Other hidden entries, such as .git, are listed."""
    return sorted(
        entry
        for entry in directory.iterdir()
        if not (entry.name.startswith((".DS_Store", "._")) or (is_system_file(entry.name) and entry.name[0] != "."))
    )


def _read_summary(directory: Path) -> dict[str, Any]:
    try:
        return read_versioned_json(directory / SUMMARY_FILE, FORMAT_VERSION)
    except NewerFormatError:
        raise
    except (OSError, UserError):
        return {}
