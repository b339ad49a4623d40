"""The output directory that `evaluate` writes and `compare` reads, with the serializers of metrics.json."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from etils import epath

from swin_flax.core.errors import UserError
from swin_flax.core.files import read_versioned_json, write_atomically, write_json
from swin_flax.core.locks import claim_outputs, lock_directory
from swin_flax.evaluation import tables
from swin_flax.evaluation.analysis import DERIVED_NOTICE_CODES, Evaluation, Notice, Provenance
from swin_flax.evaluation.intervals import CONFIDENCE_LEVEL, Estimate, GroupResult
from swin_flax.evaluation.metrics import compute_confusion_matrix, compute_metrics
from swin_flax.evaluation.predictions import PREDICTIONS_FILE, Predictions, read_predictions, write_predictions

FORMAT_VERSION = 1
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
TABLES_DIRECTORY = "tables"


def serialize_evaluation(evaluation: Evaluation) -> dict[str, Any]:
    """Returns the content of metrics.json. Its keys are a released format."""
    provenance = evaluation.provenance
    return {
        "format_version": FORMAT_VERSION,
        "notices": serialize_notices(provenance.notices),
        "model": provenance.model,
        "dataset": provenance.dataset,
        "split": provenance.split,
        "face_coverage": provenance.face_coverage,
        "subjects_seen_in_training": provenance.leaked_subjects,
        **_serialize_measurements(evaluation),
        **({"binary": _serialize_measurements(evaluation.binary)} if evaluation.binary else {}),
    }


def _serialize_measurements(evaluation: Evaluation) -> dict[str, Any]:
    predictions, fairness = evaluation.predictions, serialize_estimates(evaluation.fairness.gaps)
    group_keys = []
    for key, result in evaluation.fairness.groups.items():
        while key in fairness:  # A group can have any name, such as `undefined`.
            key += "_"
        fairness[key] = _serialize_group(result)
        group_keys.append(key)
    return {
        "class_names": predictions.class_names,
        "class_values": predictions.class_values,
        "positive_class": predictions.class_names[1] if predictions.is_binary else None,
        "interval_level": CONFIDENCE_LEVEL,
        **_serialize_group(evaluation.overall),
        "confusion_matrix": compute_confusion_matrix(predictions).tolist(),
        "sensitive": evaluation.fairness.attribute,
        "sensitive_groups": group_keys,
        "fairness": fairness,
        "calibration": [{"examples": size, "confidence": x, "observed": y} for size, x, y in evaluation.calibration],
        "classes": _serialize_groups(evaluation.classes),
        "groups": {name: _serialize_groups(results) for name, results in evaluation.groups.items()},
    }


def serialize_notices(notices: Sequence[Notice]) -> list[dict[str, str]]:
    return [{"kind": item.code, "level": item.level, "title": item.title, "text": item.text} for item in notices]


def deserialize_provenance(stored: dict[str, Any]) -> Provenance:
    notices = (Notice(item["kind"], item["level"], item["title"], item["text"]) for item in stored["notices"])
    model, dataset, split, coverage = (stored[key] for key in ("model", "dataset", "split", "face_coverage"))
    inherited = tuple(notice for notice in notices if notice.code not in DERIVED_NOTICE_CODES)
    return Provenance(model, dataset, split, coverage, stored["subjects_seen_in_training"], inherited)


def serialize_estimates(estimates: dict[str, Estimate]) -> dict[str, Any]:
    incomplete = {name: estimate for name, estimate in estimates.items() if estimate.reason}
    return {name: estimate.value for name, estimate in estimates.items()} | {
        "intervals": {name: estimate.interval for name, estimate in estimates.items()},
        "undefined": {name: estimate.reason for name, estimate in incomplete.items() if estimate.value is None},
        "no_interval": {name: estimate.reason for name, estimate in incomplete.items() if estimate.value is not None},
    }


def _serialize_group(result: GroupResult) -> dict[str, Any]:
    return {"examples": result.example_count, "subjects": result.subject_count} | serialize_estimates(result.estimates)


def _serialize_groups(results: dict[str, GroupResult]) -> dict[str, Any]:
    return {name: _serialize_group(result) for name, result in results.items()}


def read_index(path: epath.Path) -> dict[str, Any]:
    """Reads a metrics.json or comparison.json, whose `files` lists its output. Returns {} for any other file."""
    try:
        stored = read_versioned_json(path, FORMAT_VERSION)
    except (UserError, OSError):
        return {}
    return stored if isinstance(stored.get("files"), list) else {}


@contextlib.contextmanager
def open_output_directory(directory: epath.Path, index_name: str, names: Sequence[str]) -> Iterator[None]:
    """Locks `directory` for a command that writes `names` and, last, the index file that lists them.

    Raises:
        UserError: Another process holds the lock, or a file of these names is not from an earlier run of the command.
    """
    with lock_directory(directory):
        replaceable = {str(name).split("/")[0] for name in read_index(directory / index_name).get("files", ())}
        with claim_outputs(directory, [index_name, *names], replaceable):
            yield


def write_results(
    directory: epath.Path, evaluation: Evaluation, report_html: str | None, input_file: epath.Path | None = None
) -> str:
    """Writes an evaluation's output directory, and returns the terminal summary.

    Args:
        directory: The output directory, whose lock the caller holds. An earlier result in it is replaced.
        evaluation: The results to write.
        report_html: The content of report.html, or None to write no report.
        input_file: The predictions file that was evaluated. If None, predictions.csv is written.
    """
    previous, predictions_file = read_index(directory / METRICS_FILE), directory / PREDICTIONS_FILE
    previous_files, files = set(map(str, previous.get("files", ()))), [METRICS_FILE]
    if input_file is None:
        write_predictions(predictions_file, evaluation.predictions)
    # A checksum states that the file's labels index `class_names`, which `--ordinal` may have reordered.
    file_classes = read_index(input_file.parent / METRICS_FILE).get("class_names") if input_file else None
    is_reordered = file_classes not in (None, list(evaluation.predictions.class_names))
    checksum = (
        _hash_file(input_file or predictions_file) if evaluation.provenance.dataset and not is_reordered else None
    )
    if input_file is None:
        files.append(PREDICTIONS_FILE)
    elif PREDICTIONS_FILE in previous_files and predictions_file.exists():
        if (file_checksum := _hash_file(predictions_file)) == checksum:
            files.append(PREDICTIONS_FILE)
        elif file_checksum != previous.get("predictions_sha256") or file_checksum == _hash_file(input_file):
            previous_files.remove(PREDICTIONS_FILE)  # It was edited, or is the input, so it must not be deleted.
    if report_html is not None:
        write_atomically(directory / REPORT_FILE, report_html)
        files.append(REPORT_FILE)
    all_tables = tables.build_tables(evaluation) + tables.build_binary_tables(evaluation)
    table_files = tables.write_tables(directory / TABLES_DIRECTORY, all_tables, evaluation.provenance.notices)
    files += [f"{TABLES_DIRECTORY}/{name}" for name in table_files]
    remove_stale_files(directory, previous_files - set(files))
    index = serialize_evaluation(evaluation) | {"files": files, "predictions_sha256": checksum}
    write_json(directory / METRICS_FILE, index)
    location = f"Results: {directory}" if report_html is None else f"Report: {directory / REPORT_FILE}"
    return tables.format_evaluation(evaluation, location)


def remove_stale_files(directory: epath.Path, names: Collection[str]) -> None:
    """Removes the predictions, the report and the tables among `names`, which an earlier index file lists."""
    for path in (directory / PREDICTIONS_FILE, directory / REPORT_FILE, *(directory / TABLES_DIRECTORY).iterdir()):
        if path.relative_to(directory).as_posix() in names:
            path.unlink(missing_ok=True)


def read_results(path: epath.Path, positive: str | None = None) -> tuple[Predictions, Provenance]:
    """Reads a predictions file, or the predictions.csv of an output directory.

    If the metrics.json beside the file has its checksum, that gives the classes and the provenance, and `positive` is
    not used.

    Raises:
        UserError: The file is invalid, or `path` is a directory whose metrics.json describes other predictions.
    """
    file = path / PREDICTIONS_FILE if path.is_dir() else path
    stored = read_index(file.parent / METRICS_FILE)
    if stored.get("predictions_sha256") and file.exists() and stored["predictions_sha256"] == _hash_file(file):
        predictions = read_predictions(file, class_names=stored["class_names"])
        class_values = tuple(stored.get("class_values") or ()) or None
        return dataclasses.replace(predictions, class_values=class_values), deserialize_provenance(stored)
    predictions = read_predictions(file, positive)
    if path.is_dir() and (path / METRICS_FILE).exists():
        # An external file, or one that a spreadsheet saved again, has no matching checksum but has the same metrics.
        brier = compute_metrics(predictions, include_areas=False)["brier"]
        if stored.get("examples") != len(predictions) or not math.isclose(stored["brier"], brier, abs_tol=1e-6):
            raise UserError(
                f"{file} does not match the {METRICS_FILE} beside it: one of them is stale or damaged. "
                "Evaluate again into a new directory, or give the path of the CSV file to use it as it is."
            )
    return predictions, Provenance()


def _hash_file(path: epath.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]
