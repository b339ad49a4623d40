"""Ordered classes: assigns their values, and reduces them to two classes at a threshold."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.labels import find_class_value, order_ordinal_classes, parse_class
from swin_flax.evaluation.predictions import Predictions


def order_predictions(predictions: Predictions, classes: Sequence[str] | None = None) -> Predictions:
    """Returns `predictions` with ordinal classes, in increasing order.

    Args:
        predictions: Classes that already have values keep them, unless `classes` is given.
        classes: The class names from lowest to highest. Without it, the number in each name is its value.

    Raises:
        UserError: A class has no value, or `classes` omits or repeats one.
    """
    names = predictions.class_names
    if predictions.class_values and not classes:
        return predictions
    listed = [parse_class(name) for name in classes or ()]
    if classes and (len(set(listed)) < len(listed) or not {*map(parse_class, names)} <= {*listed}):
        raise UserError(f"--classes {','.join(classes)} must list each of {format_truncated_list(names, 20)} once.")
    known_values = {}
    if unnumbered := [name for name in listed or names if find_class_value(name) is None]:
        if not classes and not predictions.is_binary:
            raise UserError(
                f"--ordinal orders classes by the number in their names, and {unnumbered[0]!r} does not have exactly "
                f"one. List {format_truncated_list(names, 20)} from lowest to highest, as in --classes LOW,MID,HIGH."
            )
        order = listed or list(map(parse_class, names))
        known_values = {name: float(order.index(parse_class(name))) for name in names}
    ordered_names, values = order_ordinal_classes(names, known_values)
    indices = np.array([names.index(name) for name in ordered_names])
    labels, probabilities = np.argsort(indices)[predictions.labels], predictions.probabilities[:, indices]
    return Predictions(ordered_names, labels, probabilities, predictions.columns, values)


def find_first_positive(predictions: Predictions, positive_from: str | float) -> int:
    """Returns the index of the lowest class at or above `positive_from`, which is a class name or a value.

    Raises:
        UserError: `positive_from` is neither, or leaves no class on one side.
    """
    names, text = list(map(parse_class, predictions.class_names)), parse_class(str(positive_from))
    threshold = find_class_value(text)
    index = names.index(text) if text in names else 0
    if text not in names and threshold is not None:
        index = sum(value < threshold for value in predictions.class_values or ())
    if not 0 < index < len(names):
        raise UserError(
            f"--positive-from {positive_from} must be a class above the lowest, or its value. "
            f"The classes are {format_truncated_list(predictions.class_names, 20)}."
        )
    return index


def binarize_predictions(predictions: Predictions, first_positive: int) -> Predictions:
    """Merges the classes from the index `first_positive` on into one positive class, and sums their probabilities."""
    sides = predictions.class_names[:first_positive], predictions.class_names[first_positive:]
    # Rounded, so that probabilities which sum to exactly 0.5 in decimal reach the threshold.
    positive = predictions.probabilities[:, first_positive:].sum(axis=1).round(12).clip(0, 1)
    return dataclasses.replace(
        predictions,
        class_names=tuple(names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}" for names in sides),
        labels=(predictions.labels >= first_positive).astype(np.int64),
        probabilities=np.stack([1 - positive, positive], axis=1),
        class_values=None,
    )
