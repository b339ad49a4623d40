"""Finds the video that each annotation names. Tools store paths of other machines and servers, so only ends match."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping

from input_pipeline.annotations.model import Recording, merge_recordings, normalize_recording
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.paths import normalize_path

Components = tuple[str, ...]


def match_recordings(
    recordings: Iterable[Recording], video_paths: Iterable[str], location: object, allow_missing: bool = False
) -> dict[str, Recording]:
    """Assigns each recording to the video whose path has the longest end in common with it.

    Args:
        recordings: The result of `read_annotations`.
        video_paths: The videos' relative paths.
        location: Where the videos are, for messages.
        allow_missing: `video_paths` are a part of the annotated videos. Skips a recording that fits none of them, only
            some components of one, or one that another recording fits better.

    Returns:
        The annotations of each annotated video, by its entry of `video_paths`. Several files for one video are merged.

    Raises:
        UserError: A video is missing, a path fits several, or two different paths fit one.
    """
    by_suffix: dict[Components, list[str]] = {}
    for path in dict.fromkeys(video_paths):
        components = _split_path(path)
        for index in range(len(components)):
            by_suffix.setdefault(components[index:], []).append(path)
    matches = [(recording, *_find_videos(recording, by_suffix)) for recording in recordings]
    groups: dict[str, list[Recording]] = {}
    match_lengths: dict[str, int] = {}
    best_lengths = {paths[0]: length for _, paths, length in sorted(matches, key=lambda x: x[2]) if len(paths) == 1}
    for recording, paths, length in matches:
        if allow_missing and not (
            len(paths) == 1
            and length == best_lengths[paths[0]]
            and (length == len(_split_path(paths[0])) or _have_same_end(paths[0], recording.path))
        ):
            continue
        if not paths:
            raise UserError(
                f"{recording.origin}: there is no video {recording.path} in {location}. Add it, correct the path, or "
                "remove its annotations."
            )
        if len(paths) > 1:
            raise UserError(
                f"{recording.origin}: {recording.path} fits {format_truncated_list(paths, 3)} of {location}. "
                "Write more of its path, or move the annotation file beside its video."
            )
        path, group = paths[0], groups.setdefault(paths[0], [])
        if group and (match_lengths[path] != length or not _have_same_end(group[0].path, recording.path)):
            raise UserError(
                f"{recording.origin} names {recording.path}, and {group[0].origin} names {group[0].path}. Both fit "
                f"only {path} of {location}, so one video is missing. Add it, or write one path in both."
            )
        group.append(recording)
        match_lengths[path] = length
    return {
        path: dataclasses.replace(normalize_recording(merge_recordings(group)) if group[1:] else group[0], path=path)
        for path, group in groups.items()
    }


@functools.lru_cache(maxsize=2**16)
def _split_path(path: str) -> Components:
    """Ignores case, and the punctuation that uploads and Windows remove or replace."""
    names = (name for name in normalize_path(path).casefold().split("/") if name not in ("", ".", ".."))
    return tuple(re.sub(r"[^\w.-]", "", name.replace(" ", "_")) for name in names)


def _have_same_end(first: str, second: str) -> bool:
    return all(a == b for a, b in zip(reversed(_split_path(first)), reversed(_split_path(second)), strict=False))


def _find_videos(recording: Recording, by_suffix: Mapping[Components, list[str]]) -> tuple[list[str], int]:
    """Returns the videos that fit best, and the count of path components that match."""
    hints = [_split_path(hint) for hint in (recording.path, *recording.path_hints)]
    for length in range(max(map(len, hints)), 0, -1):
        paths = {path for hint in hints if len(hint) >= length for path in by_suffix.get(hint[-length:], ())}
        paths = {path for path in paths if not recording.is_path_exact or _have_same_end(path, recording.path)}
        # Among equal matches, the exact path comes first, and then a path that matches whole.
        whole_paths = {path for path in paths if len(_split_path(path)) == length}
        if paths:
            return sorted((paths & {recording.path}) or whole_paths or paths), length
    return [], 0
