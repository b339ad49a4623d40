"""One prediction for each recording, from those of its frames or windows."""

import dataclasses

import numpy as np

from swin_flax.core.errors import UserError
from swin_flax.evaluation.predictions import Column, Predictions, has_timestamps

AGGREGATION_UNITS = ("source",)


def aggregate_predictions(predictions: Predictions, unit: str | None) -> Predictions:
    """Averages the probabilities of the rows that share a `unit` and a subject. With None, returns `predictions`.

    A column whose value varies within a recording is empty in that recording's row.

    Raises:
        UserError: A row has no source, or the rows of one recording have different labels.
    """
    if unit is None:
        return predictions
    if unit not in AGGREGATION_UNITS:
        raise UserError(f"--aggregate {unit!r} is not one of {', '.join(AGGREGATION_UNITS)}.")
    columns = predictions.columns
    if unit not in columns or "" in (sources := Column.encode(columns[unit].values, columns[unit].codes)).values:
        raise UserError(f"--aggregate {unit} needs a `{unit}` column that names the recording of every row.")
    subject_codes = columns["subject"].codes if "subject" in columns else 0  # Two subjects may both have a drive.mp4.
    keys = sources.codes * (np.max(subject_codes) + 1) + subject_codes
    _, first_rows, groups, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    labels = predictions.labels
    for row in np.flatnonzero(labels != labels[first_rows][groups])[:1]:
        names = " and ".join(predictions.class_names[labels[index]] for index in (first_rows[groups[row]], row))
        raise UserError(
            f"--aggregate {unit} needs one label for each recording, and {predictions.get_cell(unit, row)} has both "
            f"{names}. Leave out --aggregate, or score intervals with --events."
        )

    def aggregate_column(column: Column) -> Column:
        codes = column.codes[first_rows]
        is_mixed = np.bincount(groups, column.codes != codes[groups]) > 0
        return Column.encode("" if mixed else column.values[code] for code, mixed in zip(codes, is_mixed, strict=True))

    row_columns = ("frame", "time") if has_timestamps(columns) else ("frame",)
    sums = np.stack([np.bincount(groups, values) for values in predictions.probabilities.T], axis=1)
    return dataclasses.replace(
        predictions,
        labels=labels[first_rows],
        probabilities=sums / counts[:, None],
        columns={
            name: aggregate_column(c) for name, c in (columns | {unit: sources}).items() if name not in row_columns
        },
    )
