"""A directory of images or videos for each class, optionally with directories for splits and subjects."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence

from input_pipeline.datasets import mrl, nthu_frames
from input_pipeline.datasets.dataset import Dataset, Item
from input_pipeline.datasets.registry import register_dataset
from input_pipeline.datasets.source import Source
from swin_flax.core.errors import UserError
from swin_flax.core.labels import CLASS_PAIRS, find_split, parse_class

_KNOWN_CLASSES = {name for pair in CLASS_PAIRS for name in pair}
_SUBJECT_ID = re.compile(r"(?:subject|subj|sub|person|participant|driver|user|volunteer|p|s)[ _-]?\d+", re.IGNORECASE)
_SUBJECT_PREFIX = re.compile(rf"({_SUBJECT_ID.pattern})[ _-]", re.IGNORECASE)
_MRL_WARNING = "These are MRL's file names. `--dataset mrl` also reads genders and attributes, and has a fixed split."
_ANNOTATION_FORMATS = {
    "YOLO": r"(^|/)(labels/.+\.txt|(data|dataset)\.ya?ml|obj\.names|classes\.txt|_darknet\.labels)$",
    "COCO": r"(coco|instances_\w+)\.json$",
    "Pascal VOC": r"\.xml$",
    "Roboflow CSV": r"(^|/)_(classes|annotations)\.csv$",
}

Labeling = dict[str, str]  # One reading of the layout: the class of each directory.


@register_dataset("folder", expects="a directory of images or videos for each class")
def read(source: Source, *, class_names: Collection[str] = ()) -> Dataset:
    """Labels each file by one of its directories.

    Args:
        source: The files.
        class_names: The classes that the user named. They select a labeling where several fit.

    Raises:
        UserError: Several labelings fit, the labels are in annotation files, or the split directories conflict.
    """
    paths = sorted([*source.images(), *source.videos()])
    components = _strip_common_parents({posixpath.dirname(path) for path in paths})
    splits = {directory: _find_directory_split(directory, names) for directory, names in components.items()}
    levels = {directory: [name for name in names if not find_split(name)] for directory, names in components.items()}
    levels = {directory: names for directory, names in levels.items() if names}
    labeling = _select_labeling(source, levels, class_names) if paths else {}
    ignored = {path: "it is in no class directory" for path in paths if posixpath.dirname(path) not in labeling}
    files = [(path, *posixpath.split(path)) for path in paths if path not in ignored]
    subjects = _infer_subjects(files, levels, labeling)
    items = [
        Item(path, labeling[directory], subject, split=splits[directory], is_subject_inferred=bool(subject))
        for (path, directory, _), subject in zip(files, subjects, strict=True)
    ]
    unsplit = [item for item in items if not item.split]
    if 0 < len(unsplit) < len(items):
        raise UserError(
            f"{unsplit[0].path} is in no train, val or test directory, and other files are. "
            "Move or rename its directory, or give a subdirectory as --source."
        )
    is_mrl = any(mrl.FILE_NAME.match(name) for _, _, name in files[:100])
    return Dataset(items, ignored=ignored, warnings=(_MRL_WARNING,) if is_mrl else ())


def _strip_common_parents(directories: set[str]) -> dict[str, list[str]]:
    """Returns each directory's path components below those that all share. A split directory is never stripped."""
    components = {directory: directory.split("/") for directory in sorted(directories) if directory}
    while len(first_names := {names[0] for names in components.values()}) == 1:
        deeper = {directory: names[1:] for directory, names in components.items() if names[1:]}
        if not deeper or find_split(first_names.pop()):
            break
        components = deeper
    return components


def _find_directory_split(directory: str, names: Sequence[str]) -> str | None:
    splits = sorted(set(filter(None, map(find_split, names))))
    if len(splits) > 1:
        raise UserError(
            f"{directory} names the splits {' and '.join(splits)}. Rename one, or give a subdirectory as --source."
        )
    return splits[0] if splits else None


def _select_labeling(source: Source, levels: Mapping[str, list[str]], class_names: Collection[str]) -> Labeling:
    """Returns the only labeling that fits: known classes first, then any level that does not name subjects."""
    classes = {directory: list(map(parse_class, names)) for directory, names in levels.items()}
    by_depth = [
        {directory: names[depth] for directory, names in classes.items() if names[depth:]}
        for depth in range(max(map(len, classes.values()), default=0))
    ]
    by_name = []  # Known classes may be at a different depth in each directory.
    for vocabulary in (*CLASS_PAIRS, _KNOWN_CLASSES):
        matches = {directory: set(names).intersection(vocabulary) for directory, names in classes.items()}
        if matches and all(len(names) == 1 for names in matches.values()):
            by_name.append({directory: names.pop() for directory, names in matches.items()})
    varying = [labeling for labeling in by_depth if len(set(labeling.values())) > 1]
    named = [labeling for labeling in varying + by_name if class_names and set(class_names) <= set(labeling.values())]
    known = [labeling for labeling in named or varying + by_name if _is_known(labeling, len(classes))]
    if not (known or named):
        _reject_annotation_formats(source, has_class_directories=bool(varying))
    unknown = [labeling for labeling in varying if not all(map(_SUBJECT_ID.fullmatch, labeling.values()))]
    # A deeper level whose names never recur, such as one directory for each recording, holds no classes.
    unknown = unknown[:1] + [labeling for labeling in unknown[1:] if _has_recurring_names(labeling, unknown[0])]
    candidates = known or named or unknown + by_name
    candidates = [labeling for index, labeling in enumerate(candidates) if labeling not in candidates[:index]]
    if len(candidates) > 1 or (varying and not candidates):
        readings = [
            f"  --classes {','.join(sorted(set(labeling.values()))[:10])} labels {directory}/ as {labeling[directory]}"
            for labeling in candidates or varying
            for directory in [min(labeling)]
        ]
        problem = "can be read in several ways" if candidates else "look like subjects, not classes"
        raise UserError(
            "\n".join([f"The directories of {source.location} {problem}:", *readings])
            + "\nName all the classes of one reading in --classes, or list the files in a manifest."
        )
    return (candidates or by_depth or [{}])[0]


def _is_known(labeling: Labeling, directory_count: int) -> bool:
    """Whether every directory has a class, and the classes are known ones or include a known pair."""
    names = set(labeling.values())
    has_known_names = names <= _KNOWN_CLASSES or any(names.issuperset(pair) for pair in CLASS_PAIRS)
    return len(labeling) == directory_count and len(names) > 1 and has_known_names


def _has_recurring_names(labeling: Labeling, parents: Labeling) -> bool:
    pairs = {(parents[directory], name) for directory, name in labeling.items()}
    return len(pairs) > len(set(labeling.values())) or _is_known(labeling, len(labeling))


def _reject_annotation_formats(source: Source, has_class_directories: bool) -> None:
    """Beside directories that could be classes, only YOLO's labels/ directories are evidence enough."""
    patterns = {"YOLO": r"(^|/)labels/.+\.txt$"} if has_class_directories else _ANNOTATION_FORMATS
    for name, pattern in patterns.items():
        if path := next(filter(re.compile(pattern, re.IGNORECASE).search, source.files), None):
            raise UserError(
                f"{source.location} is a {name} export: its labels are in files such as {path}, not in directory "
                "names. Export it with a directory for each class (in Roboflow, the format Folder Structure), or list "
                "each image's path and label in a manifest.csv and use --dataset manifest."
            )


def _infer_subjects(
    files: Sequence[tuple[str, str, str]], levels: Mapping[str, list[str]], labeling: Labeling
) -> list[str]:
    """Returns a subject for each (path, directory, name), if one convention gives all of them. Else empty strings."""
    directory_subjects = {}
    for directory, label in labeling.items():
        names = levels[directory]
        depth = list(map(parse_class, names)).index(label)
        ids = [name for name in names[:depth] + names[depth + 1 :] if _SUBJECT_ID.fullmatch(name)]
        numbers = [name for name in names[:depth] if re.fullmatch(r"\d{1,3}", name)]
        directory_subjects[directory] = next(iter(ids + numbers), "")
    if all(directory_subjects.values()):
        return [directory_subjects[directory] for _, directory, _ in files]
    for pattern in (_SUBJECT_PREFIX, nthu_frames.FILE_NAME):
        if all(pattern.match(name) for _, _, name in files):
            return [match[1] for _, _, name in files if (match := pattern.match(name))]
    return [""] * len(files)
