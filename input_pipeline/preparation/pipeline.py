"""Converts a data set to shards: plans the splits, extracts the crops, and writes the records."""

import dataclasses
import functools
import logging
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tqdm

from input_pipeline.annotations.labeling import IntervalLabels
from input_pipeline.crops import DEFAULT_CROP_SETTINGS
from input_pipeline.datasets import synthetic
from input_pipeline.datasets.dataset import Dataset, Item, PerFrame
from input_pipeline.datasets.source import Source
from input_pipeline.faces.face import Detector
from input_pipeline.preparation.copies import exclude_leaking_copies, find_leaking_copies, group_copies, redraw_splits
from input_pipeline.preparation.extraction import Extractor, Job, JobResult
from input_pipeline.preparation.fingerprints import hash_file_list, hash_request
from input_pipeline.preparation.options import PrepareOptions, SplitOptions, count_usable_cores
from input_pipeline.preparation.output import OutputDirectory
from input_pipeline.preparation.shard_writer import Example, write_shards
from input_pipeline.preparation.splits import SplitPlan, plan_splits
from input_pipeline.shards import IMAGE_FORMAT_VERSION, Shards
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.labels import (
    FACE_CROP_TYPES,
    find_class_value,
    order_classes,
    order_ordinal_classes,
    validate_class_spellings,
)
from swin_flax.core.locks import lock_path

logger = logging.getLogger(__name__)

MAX_LABEL_MISMATCH = 5  # Frames.
_MIN_SKIP_LIMIT = 3  # Files, so that one unreadable file does not stop a small data set.


def prepare_synthetic(
    output: str | os.PathLike[str],
    examples: int = synthetic.DEFAULT_EXAMPLE_COUNT,
    subjects: int = synthetic.DEFAULT_SUBJECT_COUNT,
    seed: int = 0,
) -> Shards:
    """Writes the synthetic data set unless `output` has it already. Concurrent calls wait for the first."""
    dataset = synthetic.generate_dataset(examples, subjects, seed)
    return prepare_shards("synthetic", dataset, None, output, None, PrepareOptions(), wait=True)[0]


def prepare_shards(
    dataset_name: str,
    dataset: Dataset,
    source: Source | None,
    output: str | os.PathLike[str],
    detector: Detector | None,
    options: PrepareOptions,
    *,
    wait: bool = False,
) -> list[Shards]:
    """Writes `dataset` to `output`. Continues an interrupted run, and does nothing if `output` is up to date.

    Args:
        dataset_name: The value of `--dataset`.
        dataset: The labelled files.
        source: The files' container. None if `dataset.draw` generates the images.
        output: The output directory.
        detector: None if the images are crops already, or generated.
        options: The command's options.
        wait: Wait for another process that is writing `output`, instead of raising an error.

    Returns:
        One `Shards`, or one for each fold.
    """
    target = OutputDirectory(output, options.overwrite)
    class_names, class_values, positive_class = resolve_classes(dataset, options)
    dataset = select_classes(_strip_common_directory(dataset), class_names)
    _validate_class_names("--train-every", options.train_strides, class_names)

    folds = list_folds(options.split)

    @functools.cache
    def plan_by_names() -> dict[str, SplitPlan]:
        originals = group_copies(dataset.items, {})
        return {name: plan_splits(dataset, fold, originals) for name, fold in folds.items()}

    strides = {}
    for item in (item for item in dataset.items if item.is_video):
        plans = plan_by_names().values() if options.train_strides else []
        is_train = any(plan.file_splits[item.path] == "train" for plan in plans)
        strides[item.path] = tuple(sorted({options.stride, *(options.train_strides.values() if is_train else ())}))
    crop_types = (dataset.cropped,) if dataset.cropped else options.crop_types or FACE_CROP_TYPES
    parts_directory = target.work_directory / "parts"
    extractor = Extractor(dataset, source, detector, options.seat, crop_types, DEFAULT_CROP_SETTINGS, parts_directory)
    jobs = extractor.plan_jobs(strides)
    identity = {
        "request": hash_request(dataset_name, options, class_values, (job.key for job in jobs), dataset.items),
        "subject_attributes": dataset.subject_attributes,
    }
    summary = {
        "format_version": IMAGE_FORMAT_VERSION,
        "dataset": dataset_name,
        "class_names": class_names,
        "class_values": class_values,
        "positive_class": positive_class,
        "crop_kinds": crop_types,
        "detector": detector and detector.name,
        "crop_settings": dataclasses.asdict(DEFAULT_CROP_SETTINGS),
        "sampling": {
            "every": options.stride,
            "train_every": dict(options.train_strides),
            "seat": options.seat or "largest",
        },
        "source_fingerprint": hash_file_list((job.size, job.items) for job in jobs),
    }
    if target.is_up_to_date(identity, folds):
        logger.info("%s is already prepared from this source, with these settings.", output)
        if source and any(_is_outdated(Shards(target.path / name), dataset, fold) for name, fold in folds.items()):
            logger.warning(
                "Warning: an earlier release prepared %s, with other splits or attributes than this release gives. "
                "Add --overwrite to correct them.",
                output,
            )
    else:
        name_plans = plan_by_names()  # Its errors come before any file is written.
        with lock_path(target.path, wait=wait):
            if not (wait and target.is_up_to_date(identity, folds)):
                with target.stage(identity) as staging_directory:
                    parts_directory.mkdir(exist_ok=True)
                    _write_folds(staging_directory, extractor, jobs, name_plans, options, summary | identity)
    return [Shards(target.path / name) for name in folds]


def list_folds(split: SplitOptions) -> dict[str, SplitOptions]:
    """Returns the options of each subdirectory of the output. "" is the output itself."""
    fold_indices = range(split.fold_count or 0) if split.fold_index is None else ()
    return {f"fold{index}": dataclasses.replace(split, fold_index=index) for index in fold_indices} or {"": split}


def _write_folds(
    directory: Path,
    extractor: Extractor,
    jobs: Sequence[Job],
    name_plans: Mapping[str, SplitPlan],
    options: PrepareOptions,
    summary: Mapping[str, Any],
) -> None:
    """Extracts the crops once, and writes the subdirectory of each plan. `name_plans` know copies by name only."""
    dataset, results = extractor.dataset, _extract_crops(extractor, jobs, options)
    skipped = {path: reason for job in jobs for path, reason in results[job.key].skipped.items()}
    warnings = [("possible_leak", text) for text in dataset.leak_warnings]
    warnings += [("preparation", text) for text in dataset.warnings]
    warnings += [("preparation", text) for job in jobs for text in results[job.key].warnings]
    if skipped:
        text = f"{len(skipped):,} unreadable files are in no split: {format_truncated_list(skipped, 3)}."
        warnings.append(("preparation", text))
    if dataset.subject_splits and options.split.test_fraction not in (SplitOptions.test_fraction, 1):
        warnings.append(("preparation", "--test-share replaced the data set's fixed test split with a drawn one."))

    def read_examples(plan: SplitPlan, excluded: Collection[str], description: str) -> Iterator[Example]:
        for job in tqdm.tqdm(jobs, description, unit="part", disable=None, leave=False):
            for index, frame, crops, time in extractor.read_extracted_crops(job, results[job.key]):
                item = job.items[index]
                label, split = item.get_label(frame, time), plan.get_split(item, frame)
                is_unlabeled = label is None and isinstance(item.label, IntervalLabels)
                if not (is_unlabeled or label in summary["class_names"]) or item.path in excluded:
                    continue
                if not (item.is_video and frame % options.get_stride(split, label or "")):
                    yield Example(item, frame, time, label, split, crops)

    content_hashes: dict[str, int] = {}
    for job in jobs if extractor.source and (options.split.test_fraction < 1 or options.split.fold_count) else ():
        for index, frame, crops, _ in extractor.read_extracted_crops(job, results[job.key]):
            if crops and not (job.strides and frame % options.stride):
                path = job.items[index].path
                content_hashes[path] = hash((content_hashes.get(path, 0), *crops.values()))
    originals = group_copies(dataset.items, content_hashes)
    has_times = any(job.strides for job in jobs)
    for name, name_plan in name_plans.items():
        # With --train-every, a video's split has already decided which of its frames were extracted.
        plan = redraw_splits(dataset, name_plan, originals, keep_videos=bool(options.train_strides))
        excluded, copy_warnings = exclude_leaking_copies(dataset, plan)
        fields = {
            "split": plan.options.to_json(),
            "skipped": _serialize_reasons(skipped),
            "ignored": _serialize_reasons({**dataset.ignored, **excluded}),
        }
        (directory / name).mkdir(exist_ok=True)
        examples = read_examples(plan, excluded, f"Writing {name}".strip())
        write_shards(directory / name, examples, {**summary, **fields}, copy_warnings + warnings, has_times)


def _is_outdated(shards: Shards, dataset: Dataset, options: SplitOptions) -> bool:
    """Whether an earlier release wrote `shards` with splits or attributes that the same request no longer gives."""
    if "subject_attributes" in shards.summary:
        return False
    try:
        plan = plan_splits(dataset, options, group_copies(dataset.items, {}))
    except UserError:
        return True
    has_copies = find_leaking_copies(plan) or any("exact copies" in text for _, text in shards.warnings)
    items = {item.path: item for item in dataset.items}
    return bool(dataset.subject_attributes or (has_copies and options.by == "subject")) or any(
        plan.get_split(items[record.source], record.frame) != split
        for split in shards.summary["splits"]
        for record in shards.records(split)
    )


def _serialize_reasons(reasons: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"path": path, "reason": reason} for path, reason in reasons.items()]


def _strip_common_directory(dataset: Dataset) -> Dataset:
    """Makes paths relative to their common directory, so that every copy of the data gives the same records."""
    if dataset.root is not None or dataset.draw:
        return dataset
    root = posixpath.commonpath({posixpath.dirname(item.path) for item in dataset.items})
    items = [dataclasses.replace(item, path=item.path.removeprefix(f"{root}/")) for item in dataset.items]
    return dataclasses.replace(dataset, items=items, root=root)


def resolve_classes(
    dataset: Dataset, options: PrepareOptions
) -> tuple[tuple[str, ...], tuple[float, ...] | None, str | None]:
    """Returns the class names in label order, their values if they are ordinal, and the positive class."""
    labels = sorted({label for item in dataset.items for label in item.classes})
    if not labels:
        raise UserError("The annotations have no interval. Add some, or name another --tier.")
    # A scale may have levels that this data lacks.
    _validate_class_names("--classes", options.classes if not options.ordinal else (), labels)
    if not options.classes:
        validate_class_spellings(labels)
    if not options.ordinal:
        class_names, positive_class = order_classes(
            options.classes or dataset.classes or labels, options.positive_class
        )
        return class_names, None, positive_class
    values = dataset.class_values
    if not all(name in values or find_class_value(name) is not None for name in options.classes):
        _validate_class_names("--classes", options.classes, labels)
        values = {name: float(index) for index, name in enumerate(dict.fromkeys(options.classes))}
    class_names, class_values = order_ordinal_classes(options.classes or labels, values)
    if options.positive_class not in (None, class_names[-1]):
        raise UserError(f"With --ordinal, only the highest class, {class_names[-1]}, can be --positive.")
    return class_names, class_values, class_names[-1] if len(class_names) == 2 else options.positive_class


def select_classes(dataset: Dataset, class_names: Sequence[str]) -> Dataset:
    items, ignored, selected = [], dict(dataset.ignored), set(class_names)
    for item in dataset.items:
        if selected.isdisjoint(item.classes):
            reason = f"its class, {' or '.join(item.classes)}, is not in --classes {','.join(class_names)}"
            ignored[item.path] = reason if item.classes else "it has no interval, and there is no --default-label"
        elif isinstance(item.label, IntervalLabels):
            items.append(dataclasses.replace(item, label=item.label.select_classes(selected)))
        else:
            items.append(item)
    if not items:
        raise UserError(f"The data has no example of {format_truncated_list(class_names)}. Name others in --classes.")
    return dataclasses.replace(dataset, items=items, ignored=ignored)


def _validate_class_names(flag: str, names: Iterable[str], class_names: Sequence[str]) -> None:
    if unknown := format_truncated_list(name for name in names if name not in class_names):
        raise UserError(f"{flag} names {unknown}, and the data's classes are {format_truncated_list(class_names)}.")


def _extract_crops(extractor: Extractor, jobs: Sequence[Job], options: PrepareOptions) -> dict[str, JobResult]:
    """Runs `jobs`, and returns their results by key. Stops once too many files are unreadable."""
    file_count = sum(len(job.items) for job in jobs)
    if done_count := sum(len(job.items) for job in jobs if extractor.read_job_result(job)):
        logger.info("Continuing an earlier run: %s of %s files are done.", f"{done_count:,}", f"{file_count:,}")
    skip_limit = max(int(options.max_skipped_fraction * file_count), min(_MIN_SKIP_LIMIT, file_count // 2))
    skip_limit = min(skip_limit, file_count - 1) if options.max_skipped_fraction else 0
    results = {}
    skipped: dict[str, str] = {}
    worker_count = options.worker_count or count_usable_cores()
    update_interval = 0.2 if os.isatty(2) else 30  # Seconds. A log file needs few lines.
    with (
        tqdm.tqdm(desc="Cropping", total=file_count, unit="file", miniters=0, mininterval=update_interval) as progress,
        extractor.run_jobs(jobs, worker_count, functools.partial(_show_position, progress)) as completed,
    ):
        for job, result in completed:
            results[job.key] = result
            skipped |= result.skipped
            if len(skipped) > skip_limit:
                # The cause may be transient, such as an unmounted network drive, so the next run reads these again.
                for key in (key for key in results if results[key].skipped):
                    extractor.delete_job_result(key)
                raise UserError(
                    f"Too many files are unreadable: {len(skipped):,} so far, of {file_count:,}. "
                    f"{format_truncated_list((f'{path} ({reason})' for path, reason in skipped.items()), 5)}. "
                    "Repair or remove them, or raise --max-skipped. The work done so far is kept."
                )
            if result.video_frames is not None:
                _validate_label_length(job.items[0], result.video_frames, result.video_duration)
            progress.update(len(job.items))
    return results


def _show_position(progress: tqdm.tqdm, item: Item, seconds: float) -> None:
    """Shows progress inside a video, which counts as one file."""
    progress.set_postfix_str(f"{posixpath.basename(item.path)} at {tqdm.tqdm.format_interval(seconds)}", refresh=False)
    progress.update(0)


def _validate_label_length(item: Item, frame_count: int, duration: float) -> None:
    if isinstance(item.label, IntervalLabels):
        item.label.recording.validate_end(frame_count, duration)
    if isinstance(item.label, PerFrame) and abs(len(item.label.digits) - frame_count) > MAX_LABEL_MISMATCH:
        raise UserError(
            f"{item.path} has {frame_count:,} frames, and {item.label.path} has {len(item.label.digits):,} labels. "
            f"They may differ by {MAX_LABEL_MISMATCH} at most. Get both files again, or remove the video."
        )
