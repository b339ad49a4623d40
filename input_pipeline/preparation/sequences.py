"""Converts a feature table to prepared rows: labels and splits its recordings, and writes each fold's directory."""

import collections
import dataclasses
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from input_pipeline.annotations.labeling import IntervalLabels
from input_pipeline.annotations.matching import match_recordings
from input_pipeline.annotations.model import Recording
from input_pipeline.datasets.dataset import Dataset, Item, PerFrame, normalize_subject_id
from input_pipeline.datasets.feature_tables import EMBEDDING, FeatureTable
from input_pipeline.datasets.subjects import resolve_subjects
from input_pipeline.preparation.options import PrepareOptions, SplitOptions
from input_pipeline.preparation.output import OutputDirectory
from input_pipeline.preparation.pipeline import list_folds, resolve_classes, select_classes
from input_pipeline.preparation.row_spool import MAX_CATEGORIES, RowSpool
from input_pipeline.preparation.row_writer import RowWriter
from input_pipeline.preparation.splits import plan_splits
from input_pipeline.preparation.summary import collect_warnings
from input_pipeline.shards import FORMAT_VERSION, SUMMARY_FILE, Shards
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.files import write_json
from swin_flax.core.labels import FEATURE_STREAM, SPLITS
from swin_flax.core.locks import lock_path

logger = logging.getLogger(__name__)

_MAX_GAP_RATE_DIFFERENCE = 0.25


def prepare_sequences(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    options: PrepareOptions,
    *,
    features: Sequence[str] = (),
    annotations: Sequence[Recording] = (),
    default_label: str | None = None,
    subject_pattern: re.Pattern[str] | None = None,
    subject_table: str | os.PathLike[str] | None = None,
) -> list[Shards]:
    """Writes a feature table to `output`, unless that is up to date. Returns one `Shards`, or one for each fold.

    `annotations` is the result of `read_annotations`, and replaces the `label` column. `prepare_dataset` describes
    the other arguments.
    """
    table, target = FeatureTable(Path(source).expanduser(), not annotations), OutputDirectory(output, options.overwrite)
    folds = list_folds(options.split)
    target.path.parent.mkdir(parents=True, exist_ok=True)
    with (
        lock_path(target.path),
        tempfile.TemporaryFile(dir=target.path.parent) as key_file,
        tempfile.TemporaryFile(dir=target.path.parent) as value_file,
    ):
        spool = RowSpool(table, features, options.stride, (key_file, value_file))
        dataset = resolve_subjects(
            _list_items(table, spool, annotations, default_label), subject_pattern, subject_table
        )
        class_names, class_values, positive_class = _resolve_table_classes(dataset, table.metadata, options)
        dataset = select_classes(dataset, class_names)
        splits = {name: _assign_splits(dataset, spool, fold) for name, fold in folds.items()}
        summary = {
            "format_version": FORMAT_VERSION,
            "dataset": "features",
            "class_names": class_names,
            "class_values": class_values,
            "positive_class": positive_class,
            "crop_kinds": [FEATURE_STREAM],
            "detector": None,
            "crop_settings": {},
            "subjects_leak": False,
            "skipped": [],
            "ignored": [{"path": path, "reason": reason} for path, reason in dataset.ignored.items()],
        }
        encoder = table.metadata.get("model_fingerprint", "") if spool.feature_columns == [EMBEDDING] else ""
        contents = spool.digest.hexdigest(), spool.feature_names, spool.categories, spool.recordings, dataset, encoder
        identity = {"request": _hash_json([summary, splits, *contents])}
        if target.is_up_to_date(identity, folds):
            logger.info("%s is already prepared from this source, with these settings.", output)
        else:
            with target.stage(identity) as staging:
                directories = {name: staging / name for name in folds}
                for directory in directories.values():
                    directory.mkdir(exist_ok=True)
                writer = RowWriter(next(iter(directories.values())), spool, dataset, class_names)
                notes = list(_collect_table_warnings(dataset, spool, writer))
                if encoder and (options.split.fold_count or options.split.resplit):
                    text = "The embeddings were split anew, so their frame model may have trained on test subjects."
                    notes.append(("possible_leak", f"{text} Leave out --folds and --resplit to keep its split."))
                for name, directory in directories.items():
                    fields = summary | identity | {"split": folds[name].to_json()}
                    _write_fold(directory, writer, splits[name], fields, encoder, notes)
    return [Shards(target.path / name) for name in folds]


def _hash_json(value: Any) -> str:
    def serialize(item: Any) -> Any:
        if dataclasses.is_dataclass(item):
            return [getattr(item, field.name) for field in dataclasses.fields(item)]
        return sorted(item) if isinstance(item, frozenset) else str(item)

    return hashlib.sha256(json.dumps(value, default=serialize).encode()).hexdigest()[:16]


def _list_items(
    table: FeatureTable, spool: RowSpool, annotations: Sequence[Recording], default_label: str | None
) -> Dataset:
    sources = sorted(source for source, recording in spool.recordings.items() if recording.runs)
    annotated = match_recordings(annotations, sources, table.location)
    label_names, items, ignored, max_row_count = list(spool.categories["label"]), [], {}, 0
    for source in sources:
        keys, fields = spool.read_keys(source), spool.recordings[source].fields
        max_row_count = max(max_row_count, len(keys))
        if recording := annotated.get(source):
            if recording.unit == "seconds" and np.isnan(keys["time"]).any():
                raise UserError(f"--annotations are in seconds, so every row of {source} needs a `time`.")
            if table.is_monitor_output:  # Its rows reach the end of the video.
                step = np.diff(keys[-2:]["frame"]).sum(), np.diff(keys[-2:]["time"]).sum()
                recording.validate_end(keys["frame"][-1] + step[0], keys["time"][-1] + step[1])
            label: Any = IntervalLabels(recording, default_label)
        elif annotations:
            ignored[source] = "--annotations do not mention it"
            continue
        elif names := sorted(filter(None, (label_names[code] for code in np.unique(keys["codes"][:, 0])))):
            label, recording = PerFrame(b"", tuple(names), ""), Recording(source, "")
        else:
            ignored[source] = "none of its rows has a label"
            continue
        subject, gender = fields.get("subject", recording.subject), fields.get("gender", recording.gender)
        items.append(Item(source, label, subject, gender, fields.get("split", recording.split), recording.attributes))
    if not items or max_row_count < 2:
        raise UserError(
            f"{table.location} has no labeled recording of two rows or more. Rows of one recording share a `source`."
        )
    return Dataset(items, ignored=ignored)


def _resolve_table_classes(
    dataset: Dataset, metadata: Mapping[str, Any], options: PrepareOptions
) -> tuple[tuple[str, ...], tuple[float, ...] | None, str | None]:
    """Embeddings keep the class order and the positive class of their shards, unless a flag or a label differs."""
    labels, names = {label for item in dataset.items for label in item.classes}, metadata.get("class_names", ())
    values = metadata.get("class_values")
    if labels <= set(names) and not (options.classes or options.positive_class or (options.ordinal and not values)):
        return tuple(names), values and tuple(values), metadata["positive_class"]
    return resolve_classes(dataset, options)


def _assign_splits(dataset: Dataset, spool: RowSpool, options: SplitOptions) -> dict[str, str]:
    """Returns each recording's split. Without `--folds` and given splits, a `fold` column's first fold is the test."""
    folds = {
        item.path: normalize_subject_id(spool.recordings[item.path].fields.get("fold", "")) for item in dataset.items
    }
    names = sorted(set(folds.values()), key=lambda name: (len(name), name))
    has_default_split = options.test_fraction == SplitOptions.test_fraction and not any(i.split for i in dataset.items)
    if any(names) and not options.resplit and (options.fold_count or has_default_split):
        if missing := format_truncated_list(path for path, fold in folds.items() if not fold):
            raise UserError(f"The `fold` column is empty for {missing}. Fill it in, or ignore it with --resplit.")
        if options.fold_count not in (None, len(names)):
            raise UserError(
                f"--folds {options.fold_count} does not match the {len(names)} folds of the `fold` column. "
                f"Use --folds {len(names)}, or draw new folds with --resplit."
            )
        test_fold = names[options.fold_index or 0]
        items = [dataclasses.replace(i, split="test" if folds[i.path] == test_fold else "train") for i in dataset.items]
        dataset, options = Dataset(items), dataclasses.replace(options, fold_count=None, fold_index=None)
    return dict(plan_splits(dataset, options, {}).file_splits)


def _collect_table_warnings(dataset: Dataset, spool: RowSpool, writer: RowWriter) -> Iterator[tuple[str, str]]:
    yield from (("preparation", text) for text in dataset.warnings)
    if names := format_truncated_list(sorted(spool.dropped_columns)):
        yield "preparation", f"Ignored columns, which are no features and have over {MAX_CATEGORIES} values: {names}."
    row_counts = np.zeros_like(writer.gap_counts)
    for label, _, count in (entry for recording in writer.recordings for entry in recording.counts):
        row_counts[label] += count
    if not row_counts.any():
        raise UserError("No row has one of the classes. Check --annotations, or add --default-label.")
    if np.ptp(writer.gap_counts[row_counts > 0] / row_counts[row_counts > 0]) > _MAX_GAP_RATE_DIFFERENCE:
        text = "Gaps between rows are much more common in one class, so they may leak the label."
        yield "possible_leak", f"{text} Embed shards that were prepared without --train-every."


def _write_fold(
    directory: Path,
    writer: RowWriter,
    splits: Mapping[str, str],
    summary: Mapping[str, Any],
    encoder_fingerprint: str,
    table_warnings: Sequence[tuple[str, str]],
) -> None:
    for path in (path for path in writer.paths if path.parent != directory):
        try:
            (directory / path.name).hardlink_to(path)  # The folds share one copy of the rows.
        except OSError:  # The file system has no hard links.
            shutil.copyfile(path, directory / path.name)
    counts = writer.summarize_splits(splits)
    counts = {name: counts[name] for name in SPLITS if name in counts}
    sequences = writer.describe_sequences(splits) | {"encoder_fingerprint": encoder_fingerprint}
    warnings = [*collect_warnings(counts, is_split_by_frame=False), *table_warnings]
    copies = collections.defaultdict(list)
    for recording in writer.recordings:
        copies[recording.checksum].append(recording.item.path)
    leaks = (" = ".join(paths[:3]) for paths in copies.values() if len(set(map(splits.get, paths))) > 1)
    if names := format_truncated_list(leaks, 3):
        warnings.append(("possible_leak", f"Recordings in different splits have identical features: {names}."))
    results = {
        "source_fingerprint": _hash_json(writer.checksums),
        "fingerprint": _hash_json([summary["class_names"], writer.checksums, sequences]),
        "row_checksums": writer.checksums,
        "splits": counts,
        "sequences": sequences,
        "warnings": [text for _, text in warnings],
        "warning_codes": [code for code, _ in warnings],
    }
    write_json(directory / SUMMARY_FILE, {**summary, **results})
