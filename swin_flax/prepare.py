"""Converts a data set, as it was downloaded, to shards of labelled crops or feature rows."""

import argparse
import dataclasses
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from input_pipeline.datasets.registry import BUILT_IN_DATASETS, FEATURE_DATASET, read_dataset
from input_pipeline.preparation.options import PrepareOptions, SplitOptions
from swin_flax import cli
from swin_flax.core.errors import UserError
from swin_flax.core.labels import CROP_TYPES, FACE_CROP_TYPES, SEATS, parse_class
from swin_flax.detectors import DETECTORS, create_detector

if TYPE_CHECKING:
    from input_pipeline.shards import Shards

_SPLIT_UNITS = ("subject", "frame")


def prepare_dataset(
    dataset: str,
    source: str | os.PathLike[str] | None = None,
    *,
    output: str | os.PathLike[str],
    overwrite: bool = False,
    workers: int | None = None,
    max_skipped: float = PrepareOptions.max_skipped_fraction,
    annotations: str | os.PathLike[str] | None = None,
    tier: str | Iterable[str] = (),
    default_label: str | None = None,
    ordinal: bool = False,
    positive: str | None = None,
    classes: str | Iterable[str] = (),
    subjects: str | os.PathLike[str] | None = None,
    subject_pattern: str | re.Pattern[str] | None = None,
    detector: str = DETECTORS[0],
    driver: str | None = None,
    cropped: str | None = None,
    crops: str | Iterable[str] = (),
    every: int | None = None,
    train_every: Mapping[str, int] | None = None,
    split_by: str = SplitOptions.by,
    resplit: bool = False,
    test_share: float = SplitOptions.test_fraction,
    validation_share: float = SplitOptions.validation_fraction,
    folds: int | None = None,
    fold: int | None = None,
    seed: int = 0,
    examples: int | None = None,
    features: str | Iterable[str] = (),
) -> "Shards | list[Shards]":
    """Writes a data set as shards. Continues an interrupted run, and does nothing if `output` is up to date.

    Each argument is the flag of `swin-flax prepare` that has its name. The work runs in threads of this process.

    Args:
        dataset: A built-in name, or one given to `register_dataset`.
        source: The data's directory, zip file, manifest or feature table.
        output: The directory of the shards.
        tier: One tier of `annotations`, or several.
        classes: The classes to keep, as names or as one comma-separated string. So are `crops` and `features`.
        train_every: `every` for the training split, by class.

    Returns:
        The shards. With `folds` and no `fold`, a list of each fold's.

    Raises:
        UserError: An argument or the data is invalid, or `output` holds other data. Finished work is kept.
    """
    has_sequences, feature_names = dataset.lower() == FEATURE_DATASET, _split_names(features)
    every = (1 if has_sequences else PrepareOptions.stride) if every is None else every
    image_flags: dict[str, object] = {"crops": crops, "cropped": cropped, "driver": driver, "train-every": train_every}
    image_flags |= {"examples": examples, "split-by frame": split_by == "frame"}
    for flag in (flag for flag, value in image_flags.items() if value and has_sequences):
        raise UserError(f"--{flag} applies to images, and not to --dataset {FEATURE_DATASET}. Leave it out.")
    crop_types = {name.strip() for name in _split_names(crops)}
    for crop_type in crop_types:
        _validate_choice("crops", crop_type, FACE_CROP_TYPES)
    _validate_choice("cropped", cropped, (None, *CROP_TYPES))
    _validate_choice("detector", detector, DETECTORS)
    _validate_choice("driver", driver, (None, *SEATS))
    _validate_choice("split-by", split_by, _SPLIT_UNITS)
    split = SplitOptions(
        split_by,
        bool(resplit),
        _convert_fraction("test-share", test_share),
        _convert_fraction("validation-share", validation_share),
        None if folds is None else _convert_integer("folds", folds, 2),
        None if fold is None else _convert_integer("fold", fold, 0),
        _convert_integer("seed", seed, 0),
    )
    options = PrepareOptions(
        split=split,
        positive_class=None if positive is None else str(positive),
        classes=tuple(map(parse_class, _split_names(classes))),
        stride=_convert_integer("every", every, 1),
        train_strides={
            parse_class(str(name)): _convert_integer("train-every", stride, 1)
            for name, stride in (train_every or {}).items()
        },
        seat=driver,
        crop_types=tuple(name for name in FACE_CROP_TYPES if name in crop_types),
        max_skipped_fraction=_convert_fraction("max-skipped", max_skipped),
        worker_count=None if workers is None else _convert_integer("workers", workers, 1),
        overwrite=overwrite,
        ordinal=ordinal,
    )
    conflicts = {
        "--fold counts from 0, and must be below --folds.": fold is not None and fold >= (folds or 0),
        "--folds are by subject; leave out --split-by frame.": folds and split_by == "frame",
        "--validation-share 1 leaves nothing for training.": validation_share == 1,
        "--crops chooses among crops of faces; leave it out with --cropped.": crop_types and cropped,
        "--dataset synthetic draws whole faces; leave out --cropped.": dataset == "synthetic" and cropped,
        "--features applies only to --dataset features.": feature_names and not has_sequences,
        "--dataset features needs --source: a table, or the output of `monitor`.": has_sequences and not source,
        "--tier and --default-label need --annotations.": has_sequences and (tier or default_label) and not annotations,
    }
    for message in filter(conflicts.get, conflicts):
        raise UserError(message)
    try:
        pattern = None if subject_pattern is None else re.compile(subject_pattern)
    except re.error as error:
        raise UserError(f"--subject-pattern {subject_pattern} is not a regular expression: {error}.") from error

    tiers = (tier,) if isinstance(tier, str) else tuple(tier)
    default_label = None if default_label is None else parse_class(str(default_label))
    if has_sequences and source:
        from input_pipeline.annotations.reader import read_annotations
        from input_pipeline.preparation.sequences import prepare_sequences

        shards = prepare_sequences(
            source,
            output,
            options,
            features=feature_names,
            annotations=read_annotations(annotations, tiers) if annotations else (),
            default_label=default_label,
            subject_pattern=pattern,
            subject_table=subjects,
        )
        return shards if folds and fold is None else shards[0]

    from input_pipeline.datasets.subjects import resolve_subjects
    from input_pipeline.preparation.pipeline import prepare_shards

    files, container = read_dataset(
        dataset,
        source,
        [*options.classes, *([parse_class(options.positive_class)] if options.positive_class else [])],
        split.seed,
        annotations=annotations,
        tiers=tiers,
        default_label=default_label,
        example_count=None if examples is None else _convert_integer("examples", examples, 1),
    )
    files = resolve_subjects(dataclasses.replace(files, cropped=cropped or files.cropped), pattern, subjects)
    face_detector = None if files.cropped or files.draw else create_detector(detector)
    shards = prepare_shards(dataset.lower(), files, container, output, face_detector, options)
    return shards if folds and fold is None else shards[0]


def _split_names(names: str | Iterable[str]) -> list[str]:
    return names.split(",") if isinstance(names, str) else list(map(str, names))


def _validate_choice(flag: str, value: str | None, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise UserError(f"--{flag} {value!r} is not one of {', '.join(filter(None, choices))}.")


def _convert_integer(flag: str, value: Any, minimum: int) -> int:
    if not (isinstance(value, numbers.Integral) and int(value) >= minimum):
        raise UserError(f"--{flag} {value!r} is not an integer of {minimum} or more.")
    return int(value)


def _convert_fraction(flag: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise UserError(f"--{flag} {value!r} is not a fraction from 0 to 1, such as 0.2.")
    return float(value)


def _parse_strides(text: str) -> dict[str, int]:
    matches = [re.fullmatch(r"(.+)=\s*([1-9]\d*)", part.strip()) for part in text.split(",")]
    if not all(matches):
        raise argparse.ArgumentTypeError(f"{text!r} does not have the form drowsy=3,alert=5")
    return {match[1]: int(match[2]) for match in matches if match}


def _build_parser() -> argparse.ArgumentParser:
    parser = cli.create_parser("prepare", __doc__)
    count: dict[str, Any] = {"type": int, "metavar": "N"}
    fraction: dict[str, Any] = {"type": float, "metavar": "FRACTION"}
    default = "(default: %(default)s)"
    add = parser.add_argument
    add("--dataset", required=True, metavar="NAME", help=f"{', '.join(BUILT_IN_DATASETS)}, features, or a plugin's")
    add(
        "--source",
        metavar="DIR_OR_ZIP",
        help="the data, a manifest or a feature table; mrl downloads itself without it",
    )
    add("--output", required=True, metavar="DIR", help="a new directory for the shards")
    add("--overwrite", action="store_true", help="replace prepared data at --output")
    add("--workers", **count, help="default: one for each core")
    add("--max-skipped", **fraction, default=PrepareOptions.max_skipped_fraction, help=f"of unreadable files {default}")

    add = parser.add_argument_group("labels and subjects").add_argument
    add("--annotations", metavar="FILE_OR_DIR", help="labelled intervals: CSV, BORIS, ELAN, Label Studio or OpenLABEL")
    add("--tier", action="append", default=[], metavar="NAME", help="the tier that holds the classes; may be repeated")
    add("--default-label", metavar="CLASS", help="the class of frames outside every interval (default: leave them out)")
    add("--ordinal", action="store_true", help="order the classes by their numbers, or as --classes lists them")
    add("--positive", metavar="CLASS", help="the class to detect, unless it is drowsy, closed or yawn")
    add("--classes", default=(), metavar="A,B", help="keep only these classes")
    add("--subjects", metavar="CSV", help="a table with the columns subject, gender, and optionally split and others")
    add("--subject-pattern", metavar="REGEX", help="its first group is the subject in each path")

    add = parser.add_argument_group("frames and crops").add_argument
    add("--detector", choices=DETECTORS, default=DETECTORS[0], help=default)
    add("--driver", choices=SEATS, help="which face in the image is the driver's; needed if two are of similar size")
    add("--cropped", choices=CROP_TYPES, help="the images are crops of this type already; skips face detection")
    add("--crops", default=(), metavar="A,B", help=f"keep only some of {', '.join(FACE_CROP_TYPES)}")
    add("--every", **count, help=f"keep every Nth frame (default: {PrepareOptions.stride}; 1 for features)")
    add("--train-every", type=_parse_strides, default={}, metavar="CLASS=N,...", help="--every for the training split")

    add = parser.add_argument_group("splits").add_argument
    add("--split-by", choices=_SPLIT_UNITS, default="subject", help="frame, as in the papers, leaks subjects")
    add("--resplit", action="store_true", help="ignore the source's own splits")
    add("--test-share", **fraction, default=SplitOptions.test_fraction, help=f"of the subjects {default}")
    add("--validation-share", **fraction, default=SplitOptions.validation_fraction, help=f"of the rest {default}")
    add("--folds", type=int, metavar="K", help="write K folds by subject, in fold0, fold1, ...")
    add("--fold", type=int, metavar="I", help="write only this fold, straight into --output")
    add("--seed", type=int, default=0, help="of the split and of the synthetic set")
    add = parser.add_argument_group("feature tables").add_argument
    add("--features", default=(), metavar="A,B", help="the feature columns (default: embedding, or every numeric one)")
    add = parser.add_argument_group("synthetic set").add_argument
    add("--examples", **count, help="its size (default: 6000)")
    return parser


def main(argv: list[str]) -> None:
    prepared = prepare_dataset(**vars(_build_parser().parse_args(argv)))

    from input_pipeline.preparation.contact_sheet import CONTACT_SHEET_FILE
    from input_pipeline.preparation.summary import format_summary

    for shards in prepared if isinstance(prepared, list) else [prepared]:
        print(format_summary(shards.summary))
        print(f"\nShards: {shards.directory}")
        if not shards.has_sequences:
            print(f"Look at the crops: {shards.directory / CONTACT_SHEET_FILE}")


if __name__ == "__main__":
    cli.run_command(main)
