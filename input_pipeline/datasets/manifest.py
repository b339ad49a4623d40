"""A CSV file that lists images or videos with their labels, and videos that annotations label by interval."""

import contextlib
import dataclasses
import os
import posixpath
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from input_pipeline.annotations import table as interval_table
from input_pipeline.annotations.boris import parse_boris_table
from input_pipeline.annotations.labeling import IntervalLabels
from input_pipeline.annotations.matching import match_recordings
from input_pipeline.annotations.model import Recording, merge_recordings, normalize_recording
from input_pipeline.annotations.reader import ANNOTATION_SUFFIXES, read_annotations, select_tiers
from input_pipeline.datasets.dataset import Dataset, Item
from input_pipeline.datasets.registry import register_dataset
from input_pipeline.datasets.source import Source
from input_pipeline.media.file_types import is_video
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.labels import parse_class, parse_gender, parse_split
from swin_flax.core.tables import MissingHeaderError, Table, parse_number, parse_table


@register_dataset("manifest", expects="a manifest.csv with the columns path and label, or videos and --annotations")
def read(
    source: Source,
    *,
    annotations: str | os.PathLike[str] | None = None,
    tiers: Collection[str] = (),
    default_label: str | None = None,
) -> Dataset:
    """Reads the manifest, which is optional with `annotations`. The arguments are `prepare`'s flags."""
    manifest = source.named_file or _find_manifest(source)
    if not (manifest or annotations):
        return Dataset([])
    dataset, own = _read_manifest(source, manifest, bool(annotations)) if manifest else (Dataset([], root=""), [])
    has_tiers = any(interval.tier for recording in own for interval in recording.intervals)
    if not (own or annotations):
        if tiers or default_label:
            raise UserError(
                f"--tier and --default-label need --annotations, or the columns start and end in {manifest}."
            )
        return dataset
    own = select_tiers(own, tiers if has_tiers or not annotations else (), manifest)
    recordings, items = {recording.path: recording for recording in own}, {item.path: item for item in dataset.items}
    ignored, root = {}, dataset.root or ""
    if annotations:
        listed = {path.lower(): path for path in (*items, *recordings) if is_video(path)}
        found = {posixpath.relpath(f"/{path}", f"/{root}"): path for path in source.videos()}
        videos = [*listed.values(), *(path for path in found if path.lower() not in listed)]
        for path, recording in _match_annotations(source, annotations, tiers, videos).items():
            if path in recordings:
                recordings[path] = normalize_recording(merge_recordings([recordings[path], recording]))
            elif path in items or not manifest:
                recordings[path] = recording
        unlabeled = [item.path for item in dataset.items if not item.label] if manifest else found
        reason = "the annotations do not mention it"
        ignored = {found.get(path, path): reason for path in unlabeled if path not in recordings}

    annotated_items = []
    for path, recording in sorted(recordings.items()):
        if source.stat(posixpath.normpath(posixpath.join(root, path))) == (0, 0):
            raise UserError(
                f"{recording.origin}: there is no video {path} in {source.location}. Add it, or correct the path."
            )
        annotated_items.append(_label_item(items.pop(path, None), recording, default_label))
    if not annotated_items:
        raise UserError(f"{annotations} annotates none of the videos that {manifest} lists.")
    _validate_splits(annotated_items, recordings, any(item.split for item in (*annotated_items, *items.values())))
    return dataclasses.replace(
        dataset, items=[item for item in items.values() if item.label] + annotated_items, ignored=ignored
    )


def _match_annotations(
    source: Source, location: str | os.PathLike[str], tiers: Collection[str], video_paths: Iterable[str]
) -> dict[str, Recording]:
    recordings = read_annotations(location, tiers)
    if len(choices := sorted({tier for recording in recordings for tier in recording.tier_choices})) > 1:
        raise UserError(
            f"{location} has the tiers {format_truncated_list(choices, 30)}, and a frame has one class. Name the tier "
            f"that holds the classes, as in --tier '{choices[0]}'. The flag may be repeated."
        )
    annotations_path = Path(location).expanduser().resolve()
    for path in (path for path in source.files if path.lower().endswith(ANNOTATION_SUFFIXES)):
        if (source.location / path).resolve().is_relative_to(annotations_path):
            source.metadata_paths.add(path)
    return match_recordings(recordings, video_paths, source.location)


def _label_item(listed: Item | None, recording: Recording, default_label: str | None) -> Item:
    """The subject, gender and split of the manifest's row, `listed`, take precedence over the annotations'."""
    item = listed or Item(recording.path, "")
    if item.label:
        raise UserError(
            f"{recording.origin} annotates {item.path} by interval, and the manifest labels all of it {item.label}. "
            "Clear that label. --default-label names the class of the frames outside every interval."
        )
    return dataclasses.replace(
        item,
        label=IntervalLabels(recording, default_label),
        subject=item.subject or recording.subject,
        gender=recording.gender if item.gender == "unknown" else item.gender,
        split=item.split or recording.split,
        is_subject_inferred=item.is_subject_inferred and bool(item.subject),
    )


def _validate_splits(items: Iterable[Item], recordings: Mapping[str, Recording], has_splits: bool) -> None:
    for item in (item for item in items if has_splits and not item.split):
        raise UserError(f"{recordings[item.path].origin}: {item.path} has no split, and other files have. Give it one.")


def _read_manifest(source: Source, manifest: str, has_annotations: bool) -> tuple[Dataset, list[Recording]]:
    """Returns the files that are listed whole, and the videos that the manifest itself annotates by interval."""
    content, root = source.read(manifest), posixpath.dirname(manifest)
    required = ("path",) if has_annotations else ("path", "label")
    try:
        table = parse_table(content, manifest, required, interval_table.MANIFEST_ALIASES)
    except MissingHeaderError:
        with contextlib.suppress(MissingHeaderError):
            recordings = parse_boris_table(content, manifest)
            videos = (posixpath.relpath(f"/{path}", f"/{root}") for path in source.videos())
            return Dataset([], root=root), list(match_recordings(recordings, videos, source.location).values())
        raise
    subject_column, time_columns = interval_table.find_subject_column(table), interval_table.find_time_columns(table)
    time_names, recordings = [name for names in time_columns.values() for name in names], []
    if time_names:
        paths, labels = table.parse("path", interval_table.parse_path), table.parse("label", str)
        times = zip(*(table.columns[name] for name in time_names), strict=True)
        is_interval = [
            is_video(path) and (any(cells) or not label)
            for path, label, cells in zip(paths, labels, times, strict=True)
        ]
        if rows := [row for row, flag in enumerate(is_interval) if flag]:
            recordings = interval_table.parse_interval_rows(table.select_rows(rows), time_columns, subject_column)
    attribute_names = [
        name for name, cells in table.columns.items() if name not in interval_table.FIELDS and any(cells)
    ]
    if recordings:
        attribute_names = [name for name in attribute_names if name not in (*time_names, "tier")]
        table = table.select_rows([row for row, flag in enumerate(is_interval) if not flag])
    items = _parse_items(table, subject_column, attribute_names, has_annotations)
    repeat_count = len(table) - len(items)
    warnings = (f"{repeat_count:,} repeated rows of the manifest were read once.",) if repeat_count else ()
    return Dataset(items, root=root, warnings=warnings), recordings


def _parse_items(
    table: Table, subject_column: str, attribute_names: Iterable[str], has_annotations: bool
) -> list[Item]:
    """With `has_annotations`, a video's label may be empty."""
    attributes = {name: list(table.columns[name]) for name in attribute_names}
    rows = zip(
        table.parse("path", interval_table.parse_path),
        table.parse("label", parse_class),
        table.parse(subject_column, str),
        table.parse("gender", parse_gender),
        table.parse("split", parse_split),
        table.parse("frame", _parse_frame),
        strict=True,
    )
    has_splits = any(table.columns.get("split", ()))
    items: dict[str, Item] = {}
    for row, (path, label, subject, gender, split, frame) in enumerate(rows):
        row_attributes = {name: cells[row] for name, cells in attributes.items()}
        item = Item(path, label, subject, gender, split, row_attributes, frame, subject_column != "subject")
        if "\0" in label or not (label or (has_annotations and item.is_video)):
            raise table.make_error(row, "in column label, the cell is empty or damaged. Fill it in, or remove the row.")
        if has_splits and not split:
            raise table.make_error(row, "this row has no split, and others have. Fill it in, or clear the column.")
        if item.is_video and frame:
            raise table.make_error(row, "a video has no frame. Clear it, or label an interval with start and end.")
        if items.setdefault(path, item) != item:
            raise table.make_error(row, f"{path} is listed earlier with other values. Keep one of the rows.")
    return list(items.values())


def _find_manifest(source: Source) -> str | None:
    manifests = [path for path in source.files if posixpath.basename(path).lower() == "manifest.csv"]
    shallowest = [path for path in manifests if path.count("/") == min(other.count("/") for other in manifests)]
    if len(shallowest) > 1:
        raise UserError(
            f"{source.location} holds both {shallowest[0]} and {shallowest[1]}. Give one of them as --source."
        )
    return shallowest[0] if shallowest else None


def _parse_frame(cell: str) -> int:
    frame = parse_number(cell or "0")
    if not (frame.is_integer() and 0 <= frame < 2**53):
        raise UserError(f"{cell!r} is not a frame number. Write an integer, or rename the column.")
    return int(frame)
