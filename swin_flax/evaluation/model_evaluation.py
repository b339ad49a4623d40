"""The evaluation pass over a split of prepared data, shared by `train` and `evaluate`."""

import collections
import dataclasses
import functools
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath
from jaxtyping import Float

from input_pipeline.preprocess import get_crop_views, preprocess_crop
from input_pipeline.shards import Record, Shards, decode_crop
from swin_flax.core.conditions import GENDER
from swin_flax.core.errors import UserError
from swin_flax.core.labels import parse_class
from swin_flax.evaluation import outputs
from swin_flax.evaluation.aggregation import aggregate_predictions
from swin_flax.evaluation.analysis import AnalysisOptions, Evaluation, evaluate_predictions, prepare_predictions
from swin_flax.evaluation.predictions import Column, Predictions, is_reserved_column, normalize_columns
from swin_flax.evaluation.provenance import build_provenance, is_training_example
from swin_flax.evaluation.tables import format_evaluation
from swin_flax.inference.drawing import draw_heat_map_panel, encode_image, format_caption
from swin_flax.inference.examples import NAN_OUTPUT_MESSAGE, Example, predict_batch, resolve_attributes
from swin_flax.inference.loading import open_model
from swin_flax.inference.model import Model
from swin_flax.inference.records import (
    RECORD_COLUMNS,
    build_batches,
    get_attribute_column,
    map_batches,
    resolve_fixed_condition,
    select_examples,
)
from swin_flax.weights.metadata import LOG_FILE, ModelInfo, read_info

if TYPE_CHECKING:
    from swin_flax.inference.heat_maps import Explainer

Probabilities = Float[np.ndarray, "examples classes"]


def evaluate_model(
    model: epath.PathLike,
    data: epath.PathLike | Shards,
    *,
    output: epath.PathLike | None = None,
    split: str = "test",
    sensitive: str = GENDER,
    ordinal: bool = False,
    classes: Sequence[str] | None = None,
    positive_from: str | float | None = None,
    aggregate: str | None = None,
    attributes: Mapping[str, object] | None = None,
    batch_size: int | None = None,
    kernels: str = "auto",
    faces: bool = True,
) -> dict[str, Any]:
    """Evaluates a trained model on one split of prepared data.

    Args:
        model: A workdir, a bundle or an exported model.
        data: The shards, or their directory.
        output: The directory for metrics.json, predictions.csv, the tables and the report. With None, nothing is
            written.
        split: "train", "validation" or "test".
        sensitive: The attribute whose groups the fairness metrics compare.
        ordinal: Whether to order the classes by the number in their names. Automatic for ordinal data or models.
        classes: The class names from lowest to highest, if they hold no numbers. Implies `ordinal`.
        positive_from: The lowest positive class of an additional binary view, or its value. Implies `ordinal`.
        aggregate: With "source", the examples are the recordings, each with the mean of its predictions.
        attributes: Replaces each record's value of the attribute that the model is conditioned on, as the model's
            input only.
        batch_size: Rows per model call. The default depends on the input size and the device.
        kernels: "auto", "reference" or "triton".
        faces: Whether the report may show crops of people.

    Returns:
        The measurements of metrics.json, and the terminal text under `summary`.

    Raises:
        UserError: The model or the data is missing or damaged, they do not match, or an argument is invalid.
    """
    shards, opened_model = data if isinstance(data, Shards) else Shards(data), open_model(model, kernels)
    shards = select_examples(shards, opened_model.info)
    info, options = opened_model.info, AnalysisOptions(sensitive, ordinal, classes, positive_from, aggregate)
    batches, fixed_condition = (
        build_batches(opened_model, shards, split, batch_size),
        resolve_fixed_condition(info, attributes),
    )
    unscored, is_seen = _read_examples(info, shards, split)
    unscored = prepare_predictions(unscored, options)[0]  # Invalid options fail before the model runs.
    aggregate_predictions(unscored, aggregate)
    directory = None if output is None else epath.Path(output)
    names = [outputs.PREDICTIONS_FILE, outputs.REPORT_FILE, outputs.TABLES_DIRECTORY]
    with outputs.open_output_directory(directory, outputs.METRICS_FILE, names) if directory else nullcontext():
        scores = map_batches(functools.partial(predict_batch, opened_model), batches, fixed_condition)
        predictions = _attach_probabilities(info, unscored, np.concatenate(list(scores)))
        provenance = build_provenance(
            _get_model_name(model), info, shards, split, predictions, is_seen, fixed_condition
        )
        evaluation = evaluate_predictions(predictions, provenance, options)
        if directory is None:
            summary = format_evaluation(evaluation)
        else:
            html = _render_model_report(evaluation, model, info, shards.records(split), opened_model, faces, attributes)
            summary = outputs.write_results(directory, evaluation, html)
    return json.loads(json.dumps(outputs.serialize_evaluation(evaluation))) | {"summary": summary}


def write_evaluation(
    model_path: epath.PathLike,
    shards: Shards,
    split: str,
    probabilities: Probabilities,
    output_directory: epath.PathLike,
    *,
    faces: bool = True,
    report: bool = True,
) -> str:
    """Evaluates the probabilities that training computed, writes the output directory, and returns the summary.

    Args:
        model_path: A workdir or a bundle.
        shards: The evaluated data.
        split: The evaluated split of `shards`.
        probabilities: In record order, and in the model's class order.
        output_directory: The caller holds its lock. An earlier result in it is replaced.
        faces: Whether the report may show crops of people.
        report: Whether to write report.html.
    """
    info = read_info(model_path)
    unscored, is_seen = _read_examples(info, shards, split)
    predictions = _attach_probabilities(info, unscored, probabilities)
    provenance = build_provenance(_get_model_name(model_path), info, shards, split, predictions, is_seen)
    evaluation = evaluate_predictions(predictions, provenance)
    html = _render_model_report(evaluation, model_path, info, shards.records(split), None, faces) if report else None
    return outputs.write_results(epath.Path(output_directory), evaluation, html)


def _render_model_report(
    evaluation: Evaluation,
    model_path: epath.PathLike,
    info: ModelInfo,
    records: Sequence[Record],
    model: Model | None,
    faces: bool,
    attributes: Mapping[str, object] | None = None,
) -> str:
    """Renders the report with heat maps and training curves. `model` is the one at `model_path`, if it is open."""
    from swin_flax.evaluation.report import render_report, select_misclassifications

    predictions = evaluation.predictions
    has_crops = not info.architecture.sequence and "frame" in predictions.columns  # Aggregation removes that column.
    read_thumbnail = functools.cache(lambda row: _compute_thumbnail(info, records[row])) if has_crops else None
    errors = select_misclassifications(predictions, read_thumbnail)
    if faces and has_crops and errors and (explainer := _create_explainer(model or open_model(model_path))):
        output_indices = _find_class_indices(info.class_names, predictions.class_names)
        _, fixed_values = resolve_attributes([info], attributes=attributes)
        for error in errors:
            class_index = output_indices[predictions.predicted_labels[error.row]]
            example = _decode_example(records[error.row], fixed_values)
            for name, heat_map in explainer.explain(example, class_index).maps.items():
                error.images[format_caption(name, heat_map)] = encode_image(draw_heat_map_panel(heat_map), ".jpg")
    return render_report(evaluation, errors, _read_training_log(epath.Path(model_path)))


def _create_explainer(model: Model) -> "Explainer | None":
    """Returns None for a model without heat maps. JAX is not imported for an exported one."""
    if not hasattr(model, "classifier"):
        return None
    from swin_flax.inference.heat_maps import Explainer, supports_heat_maps

    return Explainer(model) if supports_heat_maps(model) else None


def _find_class_indices(class_names: Sequence[str], selected_names: Sequence[str]) -> list[int]:
    """Returns the index in `class_names` of each of `selected_names`, in any spelling."""
    return list(map([parse_class(name) for name in class_names].index, map(parse_class, selected_names)))


def _resolve_classes(info: ModelInfo, shards: Shards) -> tuple[tuple[str, ...], tuple[float, ...] | None]:
    """Returns the evaluated classes, and their values if they are ordinal. Data may lack levels of a model's scale."""
    model_classes, data_classes = (list(map(parse_class, names)) for names in (info.class_names, shards.class_names))
    if info.class_values and set(data_classes) <= set(model_classes):
        return info.class_names, info.class_values
    if sorted(model_classes) != sorted(data_classes):
        raise UserError(
            f"The model's classes are {', '.join(info.class_names)}, and those of --data {shards.directory} are "
            f"{', '.join(shards.class_names)}. Use data with the model's classes. If the classes are equivalent, "
            "give them the model's names in a manifest."
        )
    return shards.class_names, shards.class_values


def _read_examples(info: ModelInfo, shards: Shards, split: str) -> tuple[Predictions, list[bool]]:
    """Returns the labels and columns of `split` with zero probabilities, and `is_training_example` of each record."""
    records, (class_names, class_values) = shards.records(split), _resolve_classes(info, shards)
    label_indices = _find_class_indices(class_names, shards.class_names)
    cells: dict[str, list[str]] = collections.defaultdict(lambda: [""] * len(records))
    labels, is_seen = [], []
    for row, record in enumerate(records):
        for name in RECORD_COLUMNS:
            cells[name][row] = str(getattr(record, name))
        cells["time"][row] = "" if record.time is None else f"{record.time:.6f}"
        for attribute, value in record.attributes.items():
            cells[get_attribute_column(attribute, is_reserved_column)][row] = value
        labels.append(label_indices[record.label])
        is_seen.append(is_training_example(info, record))
    columns = normalize_columns({name: Column.encode(values) for name, values in cells.items()})
    probabilities = np.zeros((len(records), len(class_names)))
    return Predictions(class_names, np.array(labels), probabilities, columns, class_values), is_seen


def _attach_probabilities(info: ModelInfo, unscored: Predictions, probabilities: Probabilities) -> Predictions:
    """`probabilities` is in the model's class order."""
    if len(probabilities) != len(unscored):
        raise ValueError(f"probabilities has {len(probabilities)} rows, and the split has {len(unscored)} records.")
    if not np.isfinite(probabilities).all():
        raise UserError(NAN_OUTPUT_MESSAGE)
    probabilities = probabilities[:, _find_class_indices(info.class_names, unscored.class_names)]
    # The metrics use the decimal digits that predictions.csv holds, so evaluating that file reproduces them.
    probabilities = probabilities.astype(np.float32).astype(str).astype(np.float64)
    if unscored.is_binary:
        probabilities[:, 0] = 1 - probabilities[:, 1]
    return dataclasses.replace(unscored, probabilities=probabilities)


def _get_model_name(model_path: epath.PathLike) -> str:
    """Omits the parent directories, since reports are shared."""
    path = epath.Path(os.path.abspath(model_path))  # noqa: PTH100 (resolve() would follow a link to another name)
    return path.parent.name if path.name == "model" else path.name


def _read_training_log(model_path: epath.Path) -> list[dict[str, Any]]:
    path = (model_path.parent if model_path.name == "model" else model_path) / LOG_FILE
    if not model_path.is_dir() or not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]


def _decode_example(record: Record, fixed_values: dict[str, str]) -> Example:
    crops = {name: decode_crop(crop) for name, crop in record.crops.items()}
    return Example(crops, fixed_values.get(GENDER, record.gender), fixed_values or record.attributes)


def _compute_thumbnail(info: ModelInfo, record: Record) -> np.ndarray:
    """Returns the crops that the model reads, at 16x16 pixels, as one vector of zero mean and unit norm."""
    crop_types = get_crop_views(info.architecture.streams, record.crops)[0].values()
    pixels = np.array([preprocess_crop(decode_crop(record.crops[name]), (16, 16), True) for name in crop_types])
    centered = (pixels - pixels.mean(axis=(1, 2), keepdims=True)).ravel()
    return centered / (np.linalg.norm(centered) or 1)
