"""Writes one directory of shards: a TFDS data set (without TensorFlow), its summary and its contact sheet."""

import collections
import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter

from input_pipeline.datasets.dataset import Item
from input_pipeline.preparation.contact_sheet import CONTACT_SHEET_FILE, ContactSheet
from input_pipeline.preparation.summary import collect_warnings
from input_pipeline.shards import (
    SUMMARY_FILE,
    TFDS_METADATA_FILES,
    UNKNOWN_CATEGORY,
    CategoryCounts,
    Record,
    compute_file_checksum,
    compute_fingerprint,
)
from swin_flax.core.errors import UserError
from swin_flax.core.files import write_json
from swin_flax.core.labels import SPLITS
from swin_flax.core.table_writing import TableWriter

NO_FACE_FILE = "no_face.csv"
SHARD_BYTES = 2**28
_MIN_FACE_COVERAGE = 0.05
_MAX_COUNTED_CATEGORIES = 64  # Of one attribute in summary.json.


class Example(NamedTuple):
    item: Item
    frame: int
    time: float | None
    label: str | None  # None outside every interval.
    split: str
    crops: dict[str, bytes]  # Empty without a face.


class SplitCounter:
    """Counts the examples of one split."""

    def __init__(self, class_names: Sequence[str]) -> None:
        self._class_names = class_names
        self._label_counts = dict.fromkeys(class_names, 0)
        self._subject_counts: collections.Counter[tuple[str, str]] = collections.Counter()  # By subject and gender.
        self._attribute_counts: collections.Counter[tuple[str, tuple[tuple[str, str], ...]]] = collections.Counter()
        self.no_face_counts = dict.fromkeys(class_names, 0)

    def add(self, label: int, subject: str, gender: str, attributes: Mapping[str, str], count: int = 1) -> None:
        self._attribute_counts[subject, tuple(attributes.items())] += count
        self._label_counts[self._class_names[label]] += count
        self._subject_counts[subject, gender] += count

    def _count_attributes(self) -> dict[str, CategoryCounts | None]:
        """Returns None for an attribute with over _MAX_COUNTED_CATEGORIES categories."""
        counts: dict[str, CategoryCounts] = {}
        for (subject, attributes), count in self._attribute_counts.items():
            for name, value in attributes:
                categories, category = counts.setdefault(name, {}).setdefault(subject, {}), value or UNKNOWN_CATEGORY
                categories[category] = categories.get(category, 0) + count
        return {
            name: subjects if len(set().union(*subjects.values())) <= _MAX_COUNTED_CATEGORIES else None
            for name, subjects in sorted(counts.items())
        }

    def summarize(self) -> dict[str, Any]:
        """Returns `splits.NAME` of summary.json, without `files`."""
        genders: collections.Counter[str] = collections.Counter()
        for (_, gender), count in self._subject_counts.items():
            genders[gender] += count
        subjects = sorted((*key, count) for key, count in self._subject_counts.items() if key[0])
        labels, no_face = self._label_counts, self.no_face_counts
        return {
            "examples": sum(labels.values()),
            "labels": labels,
            "genders": dict(sorted(genders.items())),
            "subjects": [subject for subject, _, _ in subjects],
            "subject_examples": {subject: count for subject, _, count in subjects},
            "subject_genders": {subject: gender for subject, gender, _ in subjects},
            "attributes": self._count_attributes(),
            "no_face": no_face,
            "face_coverage": {
                name: count / (count + no_face[name]) if count + no_face[name] else None
                for name, count in labels.items()
            },
        }


class _SplitWriter(SplitCounter):
    """Writes and counts the records of one split."""

    def __init__(self, prefix: str, class_names: Sequence[str], has_times: bool) -> None:
        super().__init__(class_names)
        self._prefix, self._has_times = prefix, has_times
        self._writer: ArrayRecordWriter | None = None
        self._record_counts: list[int] = []
        self._shard_bytes = 0
        self.digest, self.stored_digest = hashlib.sha256(), hashlib.sha256()  # Without and with the times.

    def write(self, record: Record) -> None:
        if self._writer is None:
            # Crops are compressed already, and random access needs one record per group.
            options = "group_size:1,uncompressed,max_parallelism:1"
            self._writer = ArrayRecordWriter(f"{self._prefix}-{len(self._record_counts)}", options)
            self._record_counts.append(0)
        serialized = record.serialize()
        self.digest.update(serialized)
        if self._has_times:
            serialized = record.serialize(include_time=True)
            self.stored_digest.update(serialized)
        self._writer.write(serialized)
        self._record_counts[-1] += 1
        self.add(record.label, record.subject, record.gender, record.attributes)
        self._shard_bytes += len(serialized)
        if self._shard_bytes >= SHARD_BYTES:
            self._close_shard()

    def _close_shard(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer, self._shard_bytes = None, 0

    def close(self) -> dict[str, Any]:
        """Gives the files their TFDS names, and returns `splits.NAME` of summary.json."""
        self._close_shard()
        files, shard_count = {}, len(self._record_counts)
        for index, record_count in enumerate(self._record_counts):
            path = Path(f"{self._prefix}-{index}").rename(f"{self._prefix}-{index:05d}-of-{shard_count:05d}")
            with path.open("rb") as file:
                os.fsync(file.fileno())
            files[path.name] = record_count
        return self.summarize() | {"files": files}


def write_shards(
    directory: Path,
    examples: Iterable[Example],
    summary: Mapping[str, Any],
    warnings: Iterable[tuple[str, str]],
    has_times: bool,
) -> None:
    """Writes `examples` into `directory`.

    Args:
        directory: An existing, empty directory.
        examples: The examples, in the order of the records.
        summary: The fields of summary.json that do not depend on the records.
        warnings: The code and text of each warning that does not depend on the records.
        has_times: Whether any example is a frame of a video. Otherwise the records have no `time` feature.

    Raises:
        UserError: No frame has a label, or almost none has a face.
    """
    class_names, crop_types = summary["class_names"], summary["crop_kinds"]
    writers: dict[str, _SplitWriter] = {}
    sheet, unlabeled_count, untimed_count = ContactSheet(class_names, crop_types), 0, 0
    tfds_name = re.sub(r"^(?=[^a-z])", "dataset_", re.sub(r"[^a-z0-9]", "_", summary["dataset"]))
    with (directory / NO_FACE_FILE).open("w", encoding="utf-8", newline="") as file:
        no_face_table = TableWriter(file, ("source", "frame", "subject", "split", "label"))
        for item, frame, time, label, split, crops in examples:
            if label is None:
                unlabeled_count += 1
                continue
            if split not in writers:
                writers[split] = _SplitWriter(f"{directory / tfds_name}-{split}.array_record", class_names, has_times)
            if not crops:
                writers[split].no_face_counts[label] += 1
                no_face_table.write((item.path, frame, item.subject, split, label))
                continue
            attributes = item.get_attributes(frame, time) | summary["subject_attributes"].get(item.subject, {})
            record = Record(
                crops, class_names.index(label), item.subject, item.gender, item.path, frame, attributes, time
            )
            untimed_count += has_times and time is None and item.is_video
            writers[split].write(record)
            sheet.add(record)

    splits = {name: writers[name].close() for name in dict.fromkeys((*SPLITS, *writers)) if name in writers}
    face_count = sum(split["examples"] for split in splits.values())
    frame_count = face_count + sum(sum(split["no_face"].values()) for split in splits.values())
    if not frame_count:
        raise UserError(
            f"No kept frame has one of the classes {', '.join(class_names)}. Lower --every, which is "
            f"{summary['sampling']['every']}, or add --default-label."
        )
    if face_count <= _MIN_FACE_COVERAGE * frame_count:
        raise UserError(
            f"A face was found in only {face_count:,} of {frame_count:,} frames. If the images are crops already, "
            "give their type, as in --cropped eye. Otherwise try another --detector."
        )
    _write_tfds_metadata(directory, splits, class_names, crop_types, has_times)
    sheet.save(directory / CONTACT_SHEET_FILE)
    writers = {name: writer for name, writer in writers.items() if splits[name]["examples"]}
    digests = {name: writer.digest.hexdigest() for name, writer in writers.items()}
    stored_digests = {name: writer.stored_digest.hexdigest() for name, writer in writers.items()}
    is_split_by_frame = summary["split"]["by"] == "frame"
    warnings = [*collect_warnings(splits, is_split_by_frame), *warnings]
    if unlabeled_count:
        text = f"{unlabeled_count:,} frames are outside every interval, and were left out."
        warnings.append(("preparation", f"{text} --default-label gives them a class."))
    if untimed_count:
        text = f"{untimed_count:,} frames have no time, because an earlier release extracted them."
        warnings.append(("preparation", f"{text} --overwrite extracts them again."))
    results = {
        "fingerprint": compute_fingerprint(class_names, digests),
        "records_checksum": compute_fingerprint(class_names, stored_digests if has_times else digests),
        "unlabeled_frames": unlabeled_count,
        "subjects_leak": is_split_by_frame,
        "splits": splits,
        "warnings": [text for _, text in warnings],
        "warning_codes": [code for code, _ in warnings],
        "metadata_checksums": {name: compute_file_checksum(directory / name) for name in TFDS_METADATA_FILES},
    }
    write_json(directory / SUMMARY_FILE, {**summary, **results})


def _write_tfds_metadata(
    directory: Path, splits: Mapping[str, Any], class_names: Sequence[str], crop_types: Sequence[str], has_times: bool
) -> None:
    import tensorflow_datasets as tfds

    features = {
        "crops": {crop_type: tfds.features.Image(shape=(None, None, 3)) for crop_type in crop_types},
        "label": tfds.features.ClassLabel(names=class_names),
        "frame": np.int64,
    } | {name: tfds.features.Text() for name in ("subject", "gender", "source", "attributes")}
    if has_times:
        features["time"] = tfds.features.Tensor(shape=(), dtype=np.float64, encoding=tfds.features.Encoding.BYTES)
    split_infos = [
        tfds.core.SplitInfo(name, list(files.values()), sum((directory / file).stat().st_size for file in files))
        for name, split in splits.items()
        if (files := split["files"])
    ]
    tfds.folder_dataset.write_metadata(data_dir=directory, features=features, split_infos=split_infos, check_data=False)
