"""Checks a model against the data that it is evaluated on: leakage, face coverage and mismatched preprocessing.

A subject id is meaningful only within one data set, so ids are compared only where the data is known to be the same: a
public data set by its name, and any other by its fingerprint or by the crop hashes in the model's bundle.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from input_pipeline.datasets.dataset import normalize_subject_id
from input_pipeline.shards import Record, Shards
from swin_flax.core.conditions import GENDER, Condition, normalize_attribute_value
from swin_flax.core.errors import format_truncated_list
from swin_flax.evaluation.analysis import Notice, NoticeLevel, Provenance
from swin_flax.evaluation.predictions import Predictions
from swin_flax.weights.metadata import ModelInfo

MAX_HASHED_EXAMPLES = 512
_GENERIC_READERS = ("folder", "manifest", "features")
_DATASET_ALIASES = {"nthu_frames": "nthu"}  # The same subjects.


def hash_training_examples(shards: Shards) -> str:
    """Serializes, for the bundle, the hash of the source's file list and the hashes of evenly spaced training crops."""
    crop_types = itertools.cycle(shards.crop_types)
    hashes = (_hash_crop(record.crops[next(crop_types)]) for record in _sample_records(shards, "train"))
    return " ".join([shards.summary["source_fingerprint"], *hashes])


def is_training_example(info: ModelInfo, record: Record) -> bool:
    """Recognizes only the examples that `hash_training_examples` sampled."""
    return not _parse_hashes(info.example_hashes).isdisjoint(map(_hash_crop, record.crops.values()))


def build_provenance(
    model_name: str,
    info: ModelInfo,
    shards: Shards,
    split: str,
    predictions: Predictions,
    is_seen: Sequence[bool],
    fixed_condition: int | None = None,
) -> Provenance:
    """Collects the notices of one evaluation.

    `is_seen` holds `is_training_example` for each record of `split`, and `fixed_condition` is the result of
    `resolve_fixed_condition`.
    """
    leaked_subjects, notices = _check_leakage(info, shards, predictions.columns["subject"].to_list(), is_seen)
    # A leak between splits inflates the metrics only of a model that trained on that data.
    level: NoticeLevel = "warning" if leaked_subjects or info.data_fingerprint == shards.fingerprint else "note"
    if shards.summary["subjects_leak"]:
        text = "The same subjects, and adjacent frames, are in several splits. Split by subject for a fair test."
        notices.append(Notice("split_by_frame", level, "The split is by frame, so subjects leak", text))
    for code, text in shards.warnings:
        if code == "possible_leak":
            notices.append(Notice(code, level, "The split may leak", text))
        elif code not in ("split_by_frame", "no_face"):  # These two have their own notices.
            notices.append(Notice("preparation", "note", "From prepare", text))
    if "synthetic" in (shards.dataset, info.dataset):
        text = "These faces are" if shards.dataset == "synthetic" else "The model trained on faces that are"
        text += " drawn by code, with a planted gender effect. The metrics say nothing about real drivers."
        notices.append(Notice("synthetic", "warning", "Synthetic data", text))
    no_face_counts = shards.summary["splits"][split]["no_face"]
    coverage = len(predictions) / (len(predictions) + sum(no_face_counts.values())) if shards.detector else None
    if coverage is not None and coverage < 1:
        counts = ", ".join(f"{count:,} {name}" for name, count in no_face_counts.items() if count)
        text = (
            f"No face was found in {counts} frames, and the metrics exclude them. Counted as errors, they bring "
            f"accuracy to {predictions.accuracy * coverage:.2%}."
        )
        notices.append(Notice("face_coverage", "note", f"Face coverage is {coverage:.1%}", text))
    if info.detector and shards.detector and not _has_same_crops(info, shards):
        text = (
            f"The model trained on crops from {info.detector}. These come from {shards.detector}"
            f"{', with other settings' * (info.crop_settings != shards.crop_settings)}, so `predict` will differ."
        )
        notices.append(Notice("other_crops", "note", "Other crops than in training", text))
    if info.architecture.conditioning != "none":
        notices += _check_condition(info.architecture.condition, predictions, fixed_condition)
    return Provenance(model_name, shards.dataset, split, coverage, leaked_subjects, tuple(notices))


def _check_condition(condition: Condition, predictions: Predictions, fixed_condition: int | None) -> list[Notice]:
    """Reports the examples for which a conditioned model did not get their own value of its attribute."""
    name = condition.attribute
    if fixed_condition is not None:
        text = f"The model got {name} = {condition.values[fixed_condition]} for every example, whatever the data says."
        return [Notice("fixed_attribute", "note", f"{name.capitalize()} is fixed", text)]
    column = predictions.columns.get(f"attribute_{name}") or predictions.columns.get(name)
    known_count = 0
    if column:
        is_known = np.array([normalize_attribute_value(value) in condition.values[:-1] for value in column.values])
        known_count = is_known[column.codes].sum()
    text = (
        f"The model uses {name}, and {len(predictions) - known_count:,} of the {len(predictions):,} examples have none"
    )
    text += "." if name == GENDER else ", or a value that training did not see."
    code = "unknown_gender" if name == GENDER else "unknown_attribute"
    return [Notice(code, "note", f"{name.capitalize()} is missing", text)] if known_count < len(predictions) else []


def _check_leakage(
    info: ModelInfo, shards: Shards, row_subjects: Sequence[str], is_seen: Sequence[bool]
) -> tuple[list[str], list[Notice]]:
    """Returns the evaluated subjects that the model trained on, and the notices about leakage."""
    subjects, hash_matches = set(row_subjects) - {""}, set(itertools.compress(row_subjects, is_seen))
    train_matches = _intersect_subjects(subjects, info.train_subjects)
    validation_matches = _intersect_subjects(subjects, info.validation_subjects)
    is_same_data = bool(
        train_matches & hash_matches or ((train_matches or validation_matches) and _is_same_data(info, shards))
    )
    leaked = subjects & hash_matches | (train_matches if is_same_data else set())
    notices = []
    if leaked:
        text = (
            f"The model trained on {len(leaked):,} of the {len(subjects):,} subjects evaluated here "
            f"({format_truncated_list(sorted(leaked))}). These metrics overstate its accuracy on unseen subjects."
        )
        notices.append(Notice("seen_subjects", "warning", "Training subjects leak into this evaluation", text))
    elif hash_matches:
        text = "Some of these images were in the training data. These metrics overstate accuracy on unseen images."
        notices.append(Notice("seen_images", "warning", "Training images leak into this evaluation", text))
    if is_same_data and (names := format_truncated_list(sorted(validation_matches - leaked))):
        text = f"The checkpoint was selected on {names}, so their metrics are slightly optimistic."
        notices.append(Notice("validation_subjects", "note", "Validation subjects", text))
    datasets = {info.dataset, shards.dataset}
    may_be_same_data = "synthetic" not in datasets and not datasets.isdisjoint(_GENERIC_READERS)
    if may_be_same_data and (names := format_truncated_list(sorted(train_matches - leaked))):
        text = f"The training data also had subjects named {names}. It looks like another data set, so they count as "
        notices.append(Notice("shared_names", "note", "Shared names", text + "other people."))
    return sorted(leaked), notices


def _intersect_subjects(subjects: set[str], others: Sequence[str]) -> set[str]:
    keys = set(map(normalize_subject_id, others))
    return {subject for subject in subjects if normalize_subject_id(subject) in keys}


def _has_same_crops(info: ModelInfo, shards: Shards) -> bool:
    return (info.detector, info.crop_settings) == (shards.detector, shards.crop_settings)


def _is_same_data(info: ModelInfo, shards: Shards) -> bool:
    train_dataset, test_dataset = (_DATASET_ALIASES.get(name, name) for name in (info.dataset, shards.dataset))
    is_same_public_dataset = train_dataset == test_dataset and train_dataset not in (*_GENERIC_READERS, "synthetic")
    if is_same_public_dataset or info.data_fingerprint == shards.fingerprint:
        return True
    if not _has_same_crops(info, shards):  # No crop hash can match, which leaves the hash of the file list.
        return shards.summary["source_fingerprint"] in _parse_hashes(info.example_hashes)
    records = (record for split in shards.summary["splits"] for record in _sample_records(shards, split))
    return any(is_training_example(info, record) for record in records)


def _sample_records(shards: Shards, split: str) -> Iterator[Record]:
    records = shards.records(split)
    return (records[index] for index in range(0, len(records), 1 + len(records) // MAX_HASHED_EXAMPLES))


def _hash_crop(crop: bytes) -> str:
    return hashlib.blake2b(crop, digest_size=6).hexdigest()


@functools.lru_cache(maxsize=1)
def _parse_hashes(serialized: str) -> frozenset[str]:
    return frozenset(serialized.split())
