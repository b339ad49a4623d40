"""Reads a file or a directory of interval annotations, in any supported format."""

import dataclasses
import json
import logging
import os
import posixpath
from collections.abc import Collection
from pathlib import Path

from input_pipeline.annotations.boris import parse_boris_table
from input_pipeline.annotations.elan import read_elan_file
from input_pipeline.annotations.label_studio import is_label_studio_export, parse_label_studio_export
from input_pipeline.annotations.model import Recording, normalize_recording
from input_pipeline.annotations.openlabel import is_openlabel_document, parse_openlabel_document
from input_pipeline.annotations.table import parse_interval_table
from input_pipeline.media.file_types import is_system_file
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.paths import normalize_path
from swin_flax.core.tables import MissingHeaderError

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**28
ANNOTATION_SUFFIXES = (".csv", ".tsv", ".eaf", ".json")
_FORMATS = "an interval table or a BORIS export (.csv, .tsv), ELAN (.eaf), Label Studio or OpenLABEL (.json)"


class _UnknownFormatError(UserError):
    """The file holds something other than interval annotations."""


def read_annotations(location: str | os.PathLike[str], tiers: Collection[str] = ()) -> list[Recording]:
    """Reads a file, or every annotation file under a directory. `match_recordings` then finds the videos.

    Args:
        location: The file or the directory.
        tiers: The tiers to read, in any case. Empty: all.

    Raises:
        UserError: There are no annotations, a tier does not exist, or an interval is invalid. The message names the
            file and the row.
    """
    root = Path(location).expanduser()
    if not root.exists():
        raise UserError(f"There is nothing at {location}. Give --annotations a file or a directory.")
    recordings, other_files = [], []
    for file in _list_files(root) if root.is_dir() else [root]:
        try:
            directory = normalize_path(file.absolute().parent.as_posix())
            recordings += [_add_path_hints(recording, directory) for recording in _read_file(file, tiers)]
        except (MissingHeaderError, _UnknownFormatError):
            if file == root:
                raise
            other_files.append(file.relative_to(root).as_posix())
    if other_files:
        logger.warning("These files of %s hold no interval annotations: %s.", root, format_truncated_list(other_files))
    if not recordings:
        raise UserError(f"{location} annotates no video. Annotations are {_FORMATS}.")
    return select_tiers(recordings, tiers, location)


def select_tiers(recordings: list[Recording], tiers: Collection[str], location: object) -> list[Recording]:
    """Keeps the intervals of `tiers`, or of all if it is empty, and validates them. `location` is for messages.

    A recording without tiers keeps its intervals, so that a table can stand beside the files of another tool.
    """
    available = {tier for recording in recordings for tier in recording.tier_choices}
    _validate_tiers(tiers, available | {x.tier for recording in recordings for x in recording.intervals}, location)
    if selected := {tier.casefold() for tier in tiers}:
        recordings = [
            dataclasses.replace(
                recording,
                intervals=tuple(x for x in recording.intervals if x.tier.casefold() in selected),
                tier_choices=frozenset(),
            )
            if any(interval.tier for interval in recording.intervals)
            else dataclasses.replace(recording, tier_choices=frozenset())
            for recording in recordings
        ]
    return list(map(normalize_recording, recordings))


def _validate_tiers(tiers: Collection[str], available: Collection[str], location: object) -> None:
    for tier in tiers:
        if tier.casefold() not in map(str.casefold, available):
            names = format_truncated_list(sorted(filter(None, available)), 30)
            raise UserError(
                f"{location} has no tier {tier!r}. " + (f"Its tiers are {names}." if names else "Leave out --tier.")
            )


def _list_files(root: Path) -> list[Path]:
    files = (file for file in root.rglob("*") if file.suffix.lower() in ANNOTATION_SUFFIXES and file.is_file())
    return sorted(file for file in files if not any(map(is_system_file, file.relative_to(root).parts)))


def _add_path_hints(recording: Recording, directory: str) -> Recording:
    """Adds the paths as seen from the annotation file, which tell p01/drive.mp4 from p02/drive.mp4."""
    paths = dict.fromkeys((recording.path, *recording.path_hints))
    return dataclasses.replace(
        recording, path_hints=(*paths, *(posixpath.normpath(posixpath.join(directory, path)) for path in paths))
    )


def _read_file(file: Path, tiers: Collection[str]) -> list[Recording]:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{file} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for annotations. Split it.")
    suffix = file.suffix.lower()
    if suffix == ".eaf":
        recording, file_tiers = read_elan_file(file)
        # A file without the tier was not reviewed for it. The other formats omit a tier that has no interval.
        if not {tier.casefold() for tier in tiers} & set(map(str.casefold, file_tiers)):
            _validate_tiers(tiers, file_tiers, file)
        return [_set_tier_choices(recording, file_tiers if tiers else ())]
    if suffix == ".json":
        return list(map(_set_tier_choices, _read_json_file(file)))
    if suffix not in (".csv", ".tsv", ".txt"):
        raise UserError(f"{file} is not {_FORMATS}. Export it as one of these; from BORIS, as aggregated events.")
    content = file.read_bytes()
    try:
        return parse_boris_table(content, str(file))
    except MissingHeaderError:
        return parse_interval_table(content, str(file))


def _set_tier_choices(recording: Recording, empty_tiers: Collection[str] = ()) -> Recording:
    tiers = frozenset([*empty_tiers, *(interval.tier for interval in recording.intervals)])
    return dataclasses.replace(recording, tier_choices=tiers)


def _read_json_file(file: Path) -> list[Recording]:
    try:
        document = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON ({error}). Export it again.") from error
    try:
        if is_openlabel_document(document):
            return [parse_openlabel_document(document, file)]
        if is_label_studio_export(document):
            return parse_label_studio_export(document, str(file))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"{file} has a missing or malformed field ({error!r:.200}). Export it again.") from error
    raise _UnknownFormatError(f"{file} is neither a Label Studio export nor an OpenLABEL file.")
