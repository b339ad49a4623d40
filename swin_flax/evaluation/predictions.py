"""Predictions on labeled examples: the columnar representation, and its CSV serializer."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from input_pipeline.datasets.dataset import normalize_subject_id
from swin_flax.core.errors import UserError
from swin_flax.core.labels import CLASS_PAIRS, COLUMN_ALIASES, order_classes, parse_class, parse_gender
from swin_flax.core.table_writing import write_table
from swin_flax.core.tables import Table, normalize_column_name, parse_number, read_table
from swin_flax.inference.model import predict_classes

PREDICTIONS_FILE = "predictions.csv"
ID_COLUMNS = ("source", "frame")  # They identify an example, and are never grouped by.
UNNAMED_CLASSES = ("negative", "positive")
MAX_CLASSES = 200
_PREFIX = "probability_"
_ALIASES = COLUMN_ALIASES | {"y_true": "label", "y_prob": "probability", "prob": "probability"}
# Other usual names of a column. A table that has both must agree in them.
_SYNONYMS = {
    "label": ("y_true", "true_label", "ground_truth", "gt", "truth", "target", "actual"),
    "subject": ("subject_id",),
    "gender": ("sex",),
}
_CLASS_NAME_COLUMN = "label_class"  # Written only where a class index could be read as the name of another class.
_BOOLEAN_LABELS = {"false": "0", "no": "0", "negative": "0", "true": "1", "yes": "1", "positive": "1"}

RowIndices = Int[np.ndarray, " selected"]


@dataclasses.dataclass(frozen=True)
class Column:
    """A dictionary-encoded text column: row i holds `values[codes[i]]`. An empty string is a missing value."""

    values: Sequence[str]
    codes: Int[np.ndarray, " rows"]

    @classmethod
    def encode(cls, texts: Iterable[str], indices: RowIndices | slice = slice(None)) -> "Column":
        """Encodes the rows `texts[indices]`, with `values` distinct and sorted."""
        texts = list(texts)
        first_rows: dict[str, int] = {}
        rows = np.fromiter(map(first_rows.setdefault, texts, range(len(texts))), np.int64, len(texts))
        values = sorted(first_rows)
        ranks = np.empty(len(texts), np.int64)
        ranks[list(map(first_rows.__getitem__, values))] = np.arange(len(values))
        return cls(values, ranks[rows][indices])

    def map_values(self, function: Callable[[str], str]) -> "Column":
        """Applies `function` to each value, and merges equal results."""
        return Column.encode(map(function, self.values), self.codes)

    def to_list(self) -> list[str]:
        return np.array(list(self.values), object)[self.codes].tolist()


@dataclasses.dataclass(frozen=True)
class Predictions:
    """Labels and class probabilities, stored by column so that millions of rows stay small.

    Attributes:
        class_names: In label order. Of two classes, the second is positive.
        columns: Any of source, frame, time, subject, gender and other attributes.
        class_values: The increasing numeric value of each class if the classes are ordinal, else None.
    """

    class_names: tuple[str, ...]
    labels: Int[np.ndarray, " rows"]
    probabilities: Float[np.ndarray, "rows classes"]
    columns: dict[str, Column] = dataclasses.field(default_factory=dict)
    class_values: tuple[float, ...] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_binary(self) -> bool:
        return len(self.class_names) == 2

    @functools.cached_property
    def predicted_labels(self) -> Int[np.ndarray, " rows"]:
        return predict_classes(self.probabilities)

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.predicted_labels == self.labels))

    def select_rows(self, rows: RowIndices) -> "Predictions":
        columns = {name: Column(column.values, column.codes[rows]) for name, column in self.columns.items()}
        return Predictions(self.class_names, self.labels[rows], self.probabilities[rows], columns, self.class_values)

    def find_rows(self, column_name: str, value: str) -> RowIndices:
        """Returns the indices of the rows that hold `value`; none if the column is absent."""
        column = self.columns.get(column_name)
        if column is None or value not in column.values:
            return np.empty(0, np.int64)
        return np.flatnonzero(column.codes == column.values.index(value))

    def get_cell(self, column_name: str, row: int) -> str:
        column = self.columns.get(column_name)
        return column.values[column.codes[row]] if column else ""


def concatenate_predictions(parts: Sequence[Predictions]) -> Predictions:
    """Concatenates the rows of `parts`, which must have the same classes."""
    columns = {
        name: Column.encode(
            text
            for part in parts
            for text in (part.columns[name].to_list() if name in part.columns else [""] * len(part))
        )
        for name in dict.fromkeys(name for part in parts for name in part.columns)
    }
    labels, probabilities = zip(*((part.labels, part.probabilities) for part in parts), strict=True)
    return dataclasses.replace(
        parts[0],
        labels=np.concatenate(labels),
        probabilities=np.concatenate(probabilities),
        columns=normalize_columns(columns),
    )


def has_timestamps(columns: dict[str, Column]) -> bool:
    """Returns whether `time` is each frame's time. Otherwise it is an attribute, such as day or night."""
    if "frame" not in columns or "time" not in columns:
        return False
    values = columns["time"].values[:100]
    return sum(bool(re.fullmatch(r"[\d.,eE+-]*", value)) for value in values) > len(values) / 2


def normalize_columns(columns: dict[str, Column]) -> dict[str, Column]:
    """Merges the spellings of one value: `Dim` and `dim` are one group, and `007` and `7` one subject."""

    def merge_spellings(column: Column, normalize: Callable[[str], str]) -> Column:
        spellings = {
            normalize(value): value
            for value in sorted(column.values, key=lambda value: (not value.endswith("."), len(value)))
        }
        return column.map_values(lambda value: spellings[normalize(value)])

    def normalize_attribute(value: str) -> str:
        is_number = value.replace(",", ".").replace(".", "", 1).isdigit()
        return normalize_subject_id(value) if is_number else unicodedata.normalize("NFKC", value).casefold().rstrip(".")

    verbatim_columns = ("source", "time") if has_timestamps(columns) else ("source",)
    return columns | {
        name: merge_spellings(column, normalize_subject_id if name == "subject" else normalize_attribute)
        for name, column in columns.items()
        if name == "subject" or (name not in verbatim_columns and len(column.values) < 1000)
    }


def is_reserved_column(name: str) -> bool:
    return name in ("label", _CLASS_NAME_COLUMN, "predicted", "probability") or name.startswith(_PREFIX)


def write_predictions(path: epath.PathLike, predictions: Predictions) -> None:
    if predictions.is_binary:
        header, probabilities = ["probability"], predictions.probabilities[:, 1:]
    else:
        header, probabilities = [_PREFIX + name for name in predictions.class_names], predictions.probabilities
    columns, names = dict(predictions.columns), predictions.class_names
    if any(name != str(index) and name in map(str, range(len(names))) for index, name in enumerate(names)):
        columns[_CLASS_NAME_COLUMN] = Column(names, predictions.labels)
    texts = [column.to_list() for column in columns.values()]
    rows = zip(*texts, predictions.labels.tolist(), *probabilities.T.tolist(), strict=True)
    write_table(path, [*columns, "label", *header], rows)


def read_predictions(
    path: epath.PathLike, positive: str | None = None, class_names: Sequence[str] | None = None
) -> Predictions:
    """Reads a predictions table, in any of the forms that docs/evaluation.md lists.

    Args:
        path: The CSV file.
        positive: The label of the positive class, where the labels do not imply it.
        class_names: Given if `write_predictions` is known to have written the file. Its labels index them.

    Raises:
        UserError: The table is invalid or ambiguous.
    """
    table = read_table(path, ("label",), None if class_names else _ALIASES)
    class_columns = [name for name in table.columns if name.startswith(_PREFIX)]
    if class_names:
        scores = [table.parse_numbers(name) for name in class_columns or ["probability"]]
        probabilities = np.stack(scores if class_columns else [1 - scores[0], scores[0]], axis=1)
        predictions = Predictions(tuple(class_names), table.parse_numbers("label").astype(np.int64), probabilities)
    else:
        _validate_synonyms(table)
        labels = Column.encode(*table.parse_distinct("label", _parse_label))
        parse = _parse_class_columns if len(class_columns) > 1 else _parse_single_column
        predictions = parse(table, labels, class_columns, positive and _normalize_label(positive))
    # ID columns stay unencoded, because sorting a million file names takes seconds.
    columns = {
        name: Column(cells, np.arange(len(cells)))
        if name in ID_COLUMNS
        else Column.encode(*table.parse_distinct(name, parse_gender if name == "gender" else str))
        for name, cells in table.columns.items()
        if not is_reserved_column(name)
    }
    return dataclasses.replace(predictions, columns=normalize_columns(columns))


def _normalize_label(text: str) -> str:
    try:
        return f"{parse_number(text) + 0.0:.15g}"  # A spreadsheet may format 1 as 1.00. Adding 0.0 turns -0 into 0.
    except UserError:
        return parse_class(text)


def _normalize_boolean(label: str) -> str:
    return _BOOLEAN_LABELS.get(label, label)


def _parse_label(cell: str) -> str:
    if not cell:
        raise UserError("the label is missing. Fill it in, or remove the row.")
    return _normalize_label(cell)


def _make_conflict_error(table: Table, name: str, synonym: str) -> UserError:
    return UserError(
        f"{table.name} is ambiguous: it has both the columns {name} and {synonym}, and they differ. "
        f"Call the one to use `{name}`, and remove or rename the other."
    )


def _validate_synonyms(table: Table) -> None:
    """Accepts a synonym beside its column only if it is equal, or a one-to-one recoding such as names for numbers."""
    for name, synonyms in _SYNONYMS.items():
        for synonym in table.columns.keys() & synonyms if name in table.columns else ():
            # Codes count in order of first occurrence, so they are equal exactly if the recoding is one-to-one.
            (values, codes), (other_values, other_codes) = (
                table.parse_distinct(column_name, lambda cell: _normalize_boolean(_normalize_label(cell)))
                for column_name in (name, synonym)
            )
            is_permuted = name != "subject" and values != other_values and not set(values).isdisjoint(other_values)
            if is_permuted or not np.array_equal(codes, other_codes):
                raise _make_conflict_error(table, name, synonym)


def parse_probabilities(table: Table, column_name: str) -> np.ndarray:
    values = table.parse_numbers(column_name)
    for row in np.flatnonzero((values < 0) | (values > 1))[:1]:
        raise table.make_error(
            row,
            f"in column {column_name}, {table.columns[column_name][row]!r} is not between 0 and 1. "
            "Give probabilities, not logits; write 87% as 0.87 or 87%.",
        )
    return values


def _parse_score_column(table: Table, class_columns: list[str]) -> tuple[str, np.ndarray]:
    """Returns the name and the values of a two-class table's probability column."""
    names = [name for name in ("probability", *class_columns, "y_prob", "prob") if name in table.columns]
    if not names:
        raise UserError(
            f"{table.name} has no probability column. Add `probability` (of the positive class), or one "
            "`probability_CLASS` for each class."
        )
    scores = parse_probabilities(table, names[0])
    for synonym in names[1:]:
        if not np.allclose(scores, table.parse_numbers(synonym)):
            raise _make_conflict_error(table, names[0], synonym)
    for name in table.columns.keys() & {"predicted", "prediction", "y_pred"} if scores.min() >= 0.5 else ():
        values, codes = table.parse_distinct(name, str)
        # A threshold on the positive class's probability would separate the two predicted classes.
        if len(values) == 2 and all(scores[codes == code].max() > scores[codes != code].min() for code in (0, 1)):
            raise UserError(
                f"{table.name}: `{names[0]}` is at least 0.5 for both classes in `{name}`, so it seems to be the "
                "confidence in the predicted class. Give the positive class's probability: 1 - p for the other rows."
            )
    return class_columns[0] if class_columns else names[0], scores


def _parse_single_column(table: Table, labels: Column, class_columns: list[str], positive: str | None) -> Predictions:
    """Parses a two-class table that has one probability column."""
    column_name, scores = _parse_score_column(table, class_columns)
    score_class = _normalize_label(column_name.removeprefix(_PREFIX)) if class_columns else None
    names, label_list = list(labels.values), ", ".join(labels.values[:10])
    if is_boolean := set(map(_normalize_boolean, names)) <= {"0", "1"}:
        names, positive = list(map(_normalize_boolean, names)), positive and _normalize_boolean(positive)
        score_class = score_class and _normalize_boolean(score_class)
        if score_class not in (None, "0", "1"):
            if not positive and (score_class.isdigit() or score_class in dict(CLASS_PAIRS)):
                raise UserError(
                    f"{table.name} is ambiguous: its labels are 0 and 1, and either could be the class of "
                    f"{column_name}. Say which with --positive 0 or --positive 1."
                )
            score_class = None
        order, _ = order_classes(("0", "1"), positive or score_class or "1")
    elif len(names) > 2:
        raise table.make_error(
            int(np.argmax(labels.codes == np.bincount(labels.codes).argmin())),
            f"this row has the rarest of {len(names):,} labels ({label_list}), and one probability column implies "
            "two classes. Correct the labels, or give one `probability_CLASS` column for each class.",
        )
    elif len({name.lstrip("-").isdigit() for name in names}) > 1:
        raise UserError(f"{table.name} mixes numbers and names as labels ({label_list}). Use one or the other.")
    else:
        absent_class = next((name for name in (positive, score_class) if name and name not in names), None)
        classes = [*names, absent_class] if absent_class and len(names) == 1 else names
        if score_class and score_class not in classes and not positive:
            raise UserError(f"{table.name}: the column {column_name} names none of the labels ({label_list}).")
        order, _ = order_classes(classes, positive or score_class)
    if score_class == order[0]:
        scores = 1 - scores
    indices = np.array([order.index(name) for name in names])[labels.codes]
    return Predictions(UNNAMED_CLASSES if is_boolean else order, indices, np.stack([1 - scores, scores], axis=1))


def _parse_class_columns(table: Table, labels: Column, class_columns: list[str], positive: str | None) -> Predictions:
    """Parses a table that has one probability column for each class."""
    if len(class_columns) > MAX_CLASSES:
        raise UserError(f"{table.name} has {len(class_columns):,} classes, and the limit is {MAX_CLASSES}.")
    names = [_normalize_label(name.removeprefix(_PREFIX)) for name in class_columns]
    if len(set(names)) < len(names):
        raise UserError(f"{table.name} has two columns for one class among {', '.join(class_columns)}. Remove one.")
    indices = _resolve_class_indices(table, labels, names)
    probabilities = np.stack([parse_probabilities(table, name) for name in class_columns], axis=1)
    # The tolerance allows for each probability being rounded to two decimals.
    for row in np.flatnonzero(np.abs(probabilities.sum(axis=1) - 1) > 0.0051 * len(names))[:1]:
        raise table.make_error(row, f"the probabilities sum to {probabilities[row].sum():g}, and must sum to 1.")
    if len(names) > 2:
        return Predictions(tuple(names), indices, probabilities)
    by_boolean = {_normalize_boolean(name): name for name in names}
    if by_boolean.keys() == {"0", "1"}:
        positive = by_boolean.get(_normalize_boolean(positive or "1"), positive)
    order, _ = order_classes(names, positive)
    positive_index = names.index(order[1])
    scores = probabilities[:, positive_index]
    return Predictions(order, (indices == positive_index).astype(np.int64), np.stack([1 - scores, scores], axis=1))


def _resolve_class_indices(table: Table, labels: Column, class_names: Sequence[str]) -> np.ndarray:
    """Returns each row's index into `class_names`. Labels are names if all of them match one, and else indices."""
    by_position = {str(index): index for index in range(len(class_names))}
    by_name = {name: index for index, name in enumerate(class_names)}
    if _CLASS_NAME_COLUMN in table.columns:
        labels = Column.encode(*table.parse_distinct(_CLASS_NAME_COLUMN, _parse_label))
    names = [_normalize_label(normalize_column_name(value)) for value in labels.values]
    if set(map(_normalize_boolean, class_names)) == {"0", "1"}:
        by_name = {_normalize_boolean(name): index for name, index in by_name.items()}
        names = list(map(_normalize_boolean, names))
    for mapping in (by_name, by_position):
        if set(names) <= mapping.keys():
            return np.array([mapping[name] for name in names])[labels.codes]
    invalid_code = min(range(len(names)), key=lambda code: (names[code] in by_position, names[code] in by_name))
    raise table.make_error(
        int(np.argmax(labels.codes == invalid_code)),
        f"the label {labels.values[invalid_code]!r} is invalid. Number all labels from 0 to {len(class_names) - 1} in "
        f"the order of the probability columns, or name them all: {', '.join(class_names)}.",
    )
