"""Finds the files that are copies of one image or video, by name and by content, and keeps them in one split."""

import collections
import dataclasses
import posixpath
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from input_pipeline.datasets.dataset import Dataset, Item
from input_pipeline.preparation.splits import SplitPlan, plan_splits
from swin_flax.core.errors import UserError

_TRANSFORM = (
    r"(?:aug(?:mented|mentation)?|[hv]?flip(?:ped)?|rot(?:ated?)?|mirror(?:ed)?|noise|noisy|blur(?:red)?"
    r"|bright(?:ness)?|contrast|zoom(?:ed)?|copy)"
)
_ROBOFLOW_SUFFIX = re.compile(r"(?:(?:_(?:jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-z]{8,})+$")
_AUGMENTOR_NAME = re.compile(r".*_original_(.+)\.\w+_[0-9a-f-]{36}")
_TRANSFORM_AFFIX = re.compile(
    rf"^(?:{_TRANSFORM}(?:[ _-]?\d{{1,3}}(?=[ _-]))?[ _-]+)+"
    rf"|(?:[ _-]+{_TRANSFORM}(?:[ _-]{{0,2}}\d{{1,3}}| \(\d+\))?)+$"
)
_COPY_MARKER = re.compile(r"\.rf\.|_original_|aug|flip|rot|mirror|nois|blur|bright|contrast|zoom|copy")


def group_copies(items: Sequence[Item], content_hashes: Mapping[str, int]) -> dict[str, str]:
    """Groups the files that share an original's name or a content hash, transitively.

    Args:
        items: The files.
        content_hashes: A hash of each file's crops, by path. Paths may be absent.

    Returns:
        For each file that has a copy, the first path of its group in sorted order.
    """
    parents: dict[str, str] = {}

    def find_root(path: str) -> str:
        while (parent := parents.setdefault(path, path)) != path:
            parents[path] = path = parents[parent]
        return path

    first_paths: dict[Hashable, str] = {}
    for path, key in (*_list_name_keys(items), *content_hashes.items()):
        if (other := first_paths.setdefault(key, path)) != path:
            first_root, last_root = sorted((find_root(other), find_root(path)))
            parents[last_root] = first_root
    return {path: find_root(path) for path in parents}


def redraw_splits(dataset: Dataset, plan: SplitPlan, originals: Mapping[str, str], keep_videos: bool) -> SplitPlan:
    """Draws the files without a subject again, with the groups of `originals`. `keep_videos` leaves videos as drawn."""
    if originals == plan.originals:
        return plan
    kept = {
        item.path: plan.file_splits[item.path]
        for item in dataset.items
        if item.subject or (keep_videos and item.is_video)
    }
    plan = plan_splits(dataset, plan.options, originals)
    return dataclasses.replace(plan, file_splits={**plan.file_splits, **kept})


def find_leaking_copies(plan: SplitPlan) -> dict[str, str]:
    """Maps each file with a copy in a higher-ranking split (test, any other, validation, train) to that copy."""
    ranks, splits = {"test": 0, "validation": 2, "train": 3}, plan.file_splits
    kept: dict[str, str] = {}
    for path in sorted(plan.originals, key=lambda path: (ranks.get(splits[path], 1), path)):
        kept.setdefault(plan.originals[path], path)
    copies = {path: kept[original] for path, original in sorted(plan.originals.items())}
    return {path: other for path, other in copies.items() if splits[path] != splits[other]}


def exclude_leaking_copies(dataset: Dataset, plan: SplitPlan) -> tuple[dict[str, str], list[tuple[str, str]]]:
    """Leaves out the copies that given splits or subject ids have separated.

    Nothing is left out under `--split-by frame`, or where a whole split repeats the files of other known subjects:
    these are placeholder files, for which no split exists.

    Returns:
        The reason for each file that is left out, and the code and text of each warning.

    Raises:
        UserError: A whole split consists of copies, and their subjects are unknown.
    """
    copies, splits = find_leaking_copies(plan), plan.file_splits
    if not copies:
        return {}, []
    emptied = sorted(set(splits.values()) - {split for path, split in splits.items() if path not in copies})
    example = "{} of {}".format(*next(iter(copies.items())))
    if not emptied and plan.options.by == "subject":
        reasons = {path: f"it is a copy of {other}, in the {splits[other]} split" for path, other in copies.items()}
        return reasons, [
            ("preparation", f"{len(copies):,} files were left out, each as a copy of a file in another split.")
        ]
    if plan.options.by == "subject" and any(item.path in copies and not item.subject for item in dataset.items):
        raise UserError(
            f"Every file of the {emptied[0]} split is a copy of a file in another split, such as {example}. "
            "Use --resplit, or --split-by frame to keep these splits and have them labelled as leaking."
        )
    return {}, [("possible_leak", f"{len(copies):,} files are copies of a file in another split, such as {example}.")]


def _list_name_keys(items: Iterable[Item]) -> Iterator[tuple[str, Hashable]]:
    """Yields a path and a key for each file whose name marks it as an augmented copy, and for its original."""
    stems = [(item, item.path.rpartition("/")[2].rpartition(".")[0].lower()) for item in items]
    original_stems = {item.path: _get_original_stem(stem) for item, stem in stems if _COPY_MARKER.search(stem)}
    if not original_stems:
        return
    unmarked = [(item, stem) for item, stem in stems if original_stems.get(item.path, stem) == stem]
    original_counts = collections.Counter((item.subject, item.classes, item.is_video, stem) for item, stem in unmarked)
    for item, stem in stems:
        original_stem = original_stems.get(item.path, stem)
        key = (item.subject, item.classes, item.is_video, original_stem)
        # Without an original or a number, the stem may be a word that unrelated files share, as in cabin_mirror_7.
        if original_counts[key] or ".rf." in stem or re.search(r"\d", original_stem):
            # Several originals with one name, such as 001.jpg, differ by their directories.
            yield item.path, (key, posixpath.dirname(item.path) if original_counts[key] > 1 else None)


def _get_original_stem(stem: str) -> str:
    if match := _AUGMENTOR_NAME.fullmatch(stem):
        return match[1]
    return _TRANSFORM_AFFIX.sub("", _ROBOFLOW_SUFFIX.sub("", stem))
