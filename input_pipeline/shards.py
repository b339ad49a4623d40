"""Prepared data: a TFDS data set in ArrayRecord files, with summary.json beside it."""

import collections
import dataclasses
import functools
import hashlib
import json
import math
import os
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from array_record.python.array_record_data_source import ArrayRecordDataSource
from etils import epath
from jaxtyping import UInt8

from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.files import NewerFormatError, read_versioned_json

FORMAT_VERSION = 2  # Version 2 holds feature rows (see windows.py), and only such data has it.
IMAGE_FORMAT_VERSION = 1
SUMMARY_FILE = "summary.json"
TFDS_METADATA_FILES = ("dataset_info.json", "features.json", "label.labels.txt")
_REPAIR_ADVICE = "Copy the data again, or repeat its `prepare` command, which rebuilds it."
_CROP_PREFIX = "crops/"  # How TFDS flattens a nested feature.
_TIME_FORMAT = struct.Struct("<d")  # Stored as bytes, because a tf.train.Example has no float64.
UNKNOWN_CATEGORY = "unknown"

CategoryCounts = dict[str, dict[str, int]]  # Subject ("" if unknown) -> category -> example count.


@dataclasses.dataclass(frozen=True)
class Record:
    """One example. `serialize` and `parse` define its stored form, a tf.train.Example."""

    crops: dict[str, bytes]
    label: int
    subject: str  # Empty when unknown.
    gender: str
    source: str
    frame: int
    attributes: dict[str, str]
    time: float | None = None  # Seconds from the video's first frame. None for an image, and in older shards.

    def get_category(self, attribute: str) -> str:
        """Returns the gender or an attribute. An absent or empty value is UNKNOWN_CATEGORY."""
        return self.gender if attribute == "gender" else self.attributes.get(attribute) or UNKNOWN_CATEGORY

    def serialize(self, include_time: bool = False) -> bytes:
        """TFDS needs the same features in every record, so `include_time` stores an unknown time as NaN."""
        example = _import_example_class()()
        feature = example.features.feature
        attributes = json.dumps(self.attributes, sort_keys=True)
        texts = {"subject": self.subject, "gender": self.gender, "source": self.source, "attributes": attributes}
        for name, text in texts.items():
            feature[name].bytes_list.value.append(text.encode())
        for crop_type, crop in self.crops.items():
            feature[_CROP_PREFIX + crop_type].bytes_list.value.append(crop)
        feature["label"].int64_list.value.append(self.label)
        feature["frame"].int64_list.value.append(self.frame)
        if include_time:
            feature["time"].bytes_list.value.append(_TIME_FORMAT.pack(math.nan if self.time is None else self.time))
        return example.SerializeToString(deterministic=True)

    @classmethod
    def parse(cls, serialized: bytes) -> "Record":
        feature = _import_example_class().FromString(serialized).features.feature
        subject, gender, source, attributes = (
            feature[name].bytes_list.value[0].decode() for name in ("subject", "gender", "source", "attributes")
        )
        crops = {
            name.removeprefix(_CROP_PREFIX): feature[name].bytes_list.value[0]
            for name in sorted(feature)
            if name.startswith(_CROP_PREFIX)
        }
        label, frame = (feature[name].int64_list.value[0] for name in ("label", "frame"))
        time = _TIME_FORMAT.unpack(feature["time"].bytes_list.value[0])[0] if "time" in feature else math.nan
        return cls(
            crops, label, subject, gender, source, frame, json.loads(attributes), None if math.isnan(time) else time
        )


@functools.cache
def _import_example_class() -> Any:
    from tensorflow_datasets.proto import tf_example_pb2  # Takes 0.3 s, and the summary does not need it.

    return tf_example_pb2.Example


def encode_crop(crop: UInt8[np.ndarray, "h w 3"], lossless: bool = False) -> bytes:
    """Encodes RGB pixels as JPEG, or as PNG if `lossless`."""
    if not lossless:
        return cv2.imencode(".jpg", cv2.cvtColor(crop, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes()
    red, green, blue = cv2.split(crop)
    is_gray = np.array_equal(red, green) and np.array_equal(red, blue)
    return cv2.imencode(".png", red if is_gray else cv2.merge([blue, green, red]))[1].tobytes()


def decode_crop(encoded: bytes) -> UInt8[np.ndarray, "h w 3"]:
    """Decodes a value of `Record.crops` to RGB pixels."""
    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)
    if pixels is None:
        raise UserError(f"A stored crop is damaged. {_REPAIR_ADVICE}")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def compute_fingerprint(class_names: Sequence[str], split_digests: Mapping[str, str]) -> str:
    """Returns `fingerprint` of summary.json, from the SHA-256 of each non-empty split's serialized records."""
    return hashlib.sha256(repr((tuple(class_names), sorted(split_digests.items()))).encode()).hexdigest()[:16]


def compute_file_checksum(path: epath.PathLike) -> str:
    with epath.Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]  # type: ignore[arg-type]


class Records(Sequence[Record]):
    """Random access to one split. Picklable, for worker processes."""

    def __init__(self, record_counts: dict[str, int]) -> None:
        self._paths, self._indices = list(record_counts), range(sum(record_counts.values()))

    @functools.cached_property
    def _source(self) -> ArrayRecordDataSource:
        source = ArrayRecordDataSource(self._paths, {"max_parallelism": "0"})
        if len(source) != len(self):
            raise ValueError(f"it has {len(source):,} records, and {SUMMARY_FILE} says {len(self):,}")
        return source

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        selected = self._indices[index]
        if isinstance(selected, range):
            return [self[position] for position in selected]
        return Record.parse(self.read_serialized(selected))

    def read_serialized(self, index: int) -> bytes:
        """ArrayRecord checks the checksum of each record that it reads."""
        try:
            return self._source[index]
        except (RuntimeError, IndexError, ValueError) as error:
            pattern = f"{self._paths[0].rpartition('.')[0]}.array_record-*"
            raise UserError(f"{pattern} is missing or damaged ({error}). {_REPAIR_ADVICE}") from error

    def __repr__(self) -> str:
        return f"Records({len(self)} in {self._paths})"


class Shards:
    """A directory that `prepare` wrote.

    Attributes:
        class_names: The names that `Record.label` indexes.
        class_values: The increasing numeric value of each class after `prepare --ordinal`, else None.
        fingerprint: Identifies the classes and the records. It omits their times, which older shards lack.

    Raises:
        UserError: `directory` has no summary.json, or a damaged or newer one.
    """

    def __init__(self, directory: epath.PathLike) -> None:
        self.directory = epath.Path(directory)
        if not (self.directory / SUMMARY_FILE).exists():
            if (self.directory / "fold0" / SUMMARY_FILE).exists():
                raise UserError(f"{directory} holds several folds. Name one, such as {self.directory / 'fold0'}.")
            raise UserError(
                f"No prepared data at {directory}: it has no {SUMMARY_FILE}. "
                f"Make it with `python -m swin_flax.prepare --dataset NAME --source SOURCE --output {directory}`."
            )
        path = self.directory / SUMMARY_FILE
        try:
            self.summary = summary = read_versioned_json(path, FORMAT_VERSION)
            self.dataset: str = summary["dataset"]
            self.class_names: tuple[str, ...] = tuple(summary["class_names"])
            self.class_values: tuple[float, ...] | None = tuple(summary.get("class_values") or ()) or None
            self.positive_class: str | None = summary["positive_class"]
            self.crop_types: tuple[str, ...] = tuple(summary["crop_kinds"])
            self.detector: str | None = summary["detector"]
            self.crop_settings: dict[str, Any] = summary["crop_settings"]
            self.fingerprint: str = summary["fingerprint"]
            self._files = {name: dict(split["files"]) for name, split in summary["splits"].items()}
        except NewerFormatError:
            raise
        except (UserError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{path} is damaged, or `prepare` did not write it. Copy the data again, or repeat its `prepare` "
                "command with --overwrite."
            ) from error

    @property
    def ordinal(self) -> bool:
        return self.class_values is not None

    @property
    def has_sequences(self) -> bool:
        """Whether the directory holds feature rows, whose examples `WindowedShards` defines, instead of crops."""
        return "sequences" in self.summary

    @property
    def warnings(self) -> list[tuple[str, str]]:
        """The code (split_by_frame, no_face, possible_leak or preparation) and the text of each warning."""
        texts = self.summary["warnings"]
        return list(zip(self.summary.get("warning_codes") or map(_infer_warning_code, texts), texts, strict=False))

    def validate_checksums(self) -> None:
        """Reads every record and the TFDS metadata. Raises UserError if any differs from what `prepare` wrote."""
        if self.has_sequences:
            self._validate_files(self.summary["row_checksums"])
            return
        digests = {}
        for split in filter(self._files.get, self._files):
            records, digest = self.records(split), hashlib.sha256()
            for index in range(len(records)):
                digest.update(records.read_serialized(index))
            digests[split] = digest.hexdigest()
        if compute_fingerprint(self.class_names, digests) != self.summary.get("records_checksum", self.fingerprint):
            raise UserError(f"The records in {self.directory} do not match their fingerprint. {_REPAIR_ADVICE}")
        self._validate_files(dict.fromkeys(TFDS_METADATA_FILES) | self.summary.get("metadata_checksums", {}))

    def _validate_files(self, checksums: Mapping[str, str | None]) -> None:
        for name, expected in checksums.items():
            if not (path := self.directory / name).exists() or expected not in (None, compute_file_checksum(path)):
                raise UserError(f"{path} is missing or damaged. {_REPAIR_ADVICE}")

    def count_categories(self, attribute: str) -> dict[str, CategoryCounts]:
        """Counts the examples by split, subject and `Record.get_category(attribute)`.

        Reads the records only where the summary lacks the counts: in older shards, or for very many categories.

        Raises:
            UserError: No record has `attribute`.
        """
        counts, names = {}, {"gender"}
        for name, split in self.summary["splits"].items():
            stored = split.get("attributes")
            names.update(stored or ())
            if attribute == "gender":
                counts[name] = _count_genders(split)
            elif stored is not None and stored.get(attribute, {}) is not None:
                totals = {subject: sum(genders.values()) for subject, genders in _count_genders(split).items()}
                counts[name] = {
                    subject: _fill_counts(stored.get(attribute, {}).get(subject, {}), total)
                    for subject, total in totals.items()
                }
            else:
                counters: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
                for record in self.records(name):
                    counters[record.subject][record.get_category(attribute)] += 1
                    names.update(record.attributes)
                counts[name] = {subject: dict(counter) for subject, counter in counters.items()}
        if attribute not in names:
            raise UserError(
                f"{self.directory} has no attribute {attribute!r}. It has {format_truncated_list(sorted(names), 30)}. "
                "A column of the manifest or of --subjects adds one."
            )
        return counts

    def list_categories(self, attribute: str, split: str = "train") -> tuple[str, ...]:
        """Returns the sorted categories of `attribute` in `split`, without UNKNOWN_CATEGORY."""
        counts = self.count_categories(attribute).get(split, {})
        return tuple(sorted({category for subject in counts.values() for category in subject} - {UNKNOWN_CATEGORY}))

    def validate_has_images(self) -> None:
        if self.has_sequences:
            raise UserError(
                f"{self.directory} holds feature rows, and no images. They need a temporal model: "
                "`train --config temporal` makes one."
            )

    def records(self, split: str) -> Records:
        """Returns the records of `split`, which are empty if there is no such split."""
        self.validate_has_images()
        return Records({os.fspath(self.directory / name): count for name, count in self._files.get(split, {}).items()})


def _count_genders(split: Mapping[str, Any]) -> CategoryCounts:
    """`split` is `splits.NAME` of summary.json, which lists known subjects only."""
    counts, remaining = {}, collections.Counter(split["genders"])
    for subject, example_count in split["subject_examples"].items():
        counts[subject] = {split["subject_genders"][subject]: example_count}
        remaining.subtract(counts[subject])
    return counts | ({"": dict(+remaining)} if +remaining else {})


def _fill_counts(counts: Mapping[str, int], total: int) -> dict[str, int]:
    """Adds the examples that `counts` omits to UNKNOWN_CATEGORY."""
    return dict(collections.Counter(counts) + collections.Counter({UNKNOWN_CATEGORY: total - sum(counts.values())}))


def _infer_warning_code(text: str) -> str:
    """For a summary without `warning_codes`. Such summaries are no longer written, so their texts are fixed."""
    if text.startswith("The split is by frame"):
        return "split_by_frame"
    if text.startswith("No face was found"):
        return "no_face"
    return "possible_leak" if "leak" in text or "copies" in text else "preparation"
