"""Assigns a subject id and a gender to each file, from the source, a path pattern and the user's subject table."""

import collections
import dataclasses
import os
import re
import unicodedata

from input_pipeline.datasets.dataset import Dataset, Item, normalize_subject_id
from swin_flax.core.errors import UserError, format_truncated_list
from swin_flax.core.labels import COLUMN_ALIASES, parse_gender, parse_split
from swin_flax.core.tables import read_table


def resolve_subjects(
    dataset: Dataset, pattern: re.Pattern[str] | None, table_path: str | os.PathLike[str] | None
) -> Dataset:
    """Applies `--subject-pattern` and `--subjects`, and gives each subject one spelling and one gender."""
    dataset = _apply_subject_pattern(dataset, pattern) if pattern else dataset
    dataset = _unify_subjects(_apply_subject_table(dataset, table_path) if table_path else dataset)
    warnings = dataset.warnings
    if inferred := next((item for item in dataset.items if item.is_subject_inferred and item.subject), None):
        warnings += (
            f"Subjects were inferred, as {inferred.subject} for {inferred.path}. --subject-pattern overrides them.",
        )
    by_key = dataset.subject_attributes
    subjects = sorted({item.subject for item in dataset.items}) if by_key else []
    attributes = {subject: by_key[key] for subject in subjects if (key := normalize_subject_id(subject)) in by_key}
    return dataclasses.replace(dataset, warnings=warnings, subject_attributes=attributes)


def _apply_subject_pattern(dataset: Dataset, pattern: re.Pattern[str]) -> Dataset:
    """The subject is the pattern's first group, or its whole match. A renamed subject keeps its split and fold."""
    items, old_ids = [], {}
    for item in dataset.items:
        match = pattern.search(item.path)
        subject = match and match[min(1, pattern.groups)]
        if not subject:
            raise UserError(f"--subject-pattern {pattern.pattern} finds no subject in {item.path}. Adjust it.")
        items.append(dataclasses.replace(item, subject=subject, is_subject_inferred=False))
        old_ids[subject] = item.subject
    splits = {new: dataset.subject_splits[old] for new, old in old_ids.items() if old in dataset.subject_splits}
    folds = {new: dataset.subject_folds[old] for new, old in old_ids.items() if old in dataset.subject_folds}
    return dataclasses.replace(dataset, items=items, subject_splits=splits, subject_folds=folds)


def _unify_subjects(dataset: Dataset) -> Dataset:
    """Any file of a subject may supply the gender. The longest spelling of the id is kept, in NFC if there is one."""
    spellings: dict[str, dict[str, None]] = collections.defaultdict(dict)
    items_with_gender: dict[str, Item] = {}
    for item in (item for item in dataset.items if item.subject):
        key = normalize_subject_id(item.subject)
        spellings[key][item.subject] = None
        if item.gender != "unknown" and (other := items_with_gender.setdefault(key, item)).gender != item.gender:
            raise UserError(
                f"Subject {item.subject} is {other.gender} in {other.path} and {item.gender} in {item.path}. "
                "Correct one, or give the two people different ids."
            )
    ids = {
        key: max(names, key=lambda name: (unicodedata.is_normalized("NFC", name), len(name)))
        for key, names in spellings.items()
    }

    def unify(item: Item) -> Item:
        key = normalize_subject_id(item.subject)
        subject, gender = ids.get(key, ""), items_with_gender.get(key, item).gender
        is_unchanged = (subject, gender) == (item.subject, item.gender)
        return item if is_unchanged else dataclasses.replace(item, subject=subject, gender=gender)

    merged = format_truncated_list(" = ".join(names) for names in spellings.values() if len(names) > 1)
    warnings = (f"Spellings of one id were read as one subject: {merged}.",) if merged else ()
    return dataclasses.replace(dataset, items=list(map(unify, dataset.items)), warnings=dataset.warnings + warnings)


def _apply_subject_table(dataset: Dataset, path: str | os.PathLike[str]) -> Dataset:
    """The table's genders and splits replace the source's. Its other columns become attributes, by normalized id."""
    table = read_table(path, ("subject", "gender"), COLUMN_ALIASES | {"id": "subject"})
    genders, splits = table.parse("gender", parse_gender), table.parse("split", parse_split)
    columns = {name: cells for name, cells in table.columns.items() if name not in ("subject", "gender", "split")}
    rows: dict[str, tuple[str, str | None, dict[str, str]]] = {}
    for row, subject in enumerate(table.columns["subject"]):
        values = genders[row], splits[row], {name: cells[row] for name, cells in columns.items() if cells[row]}
        if not normalize_subject_id(subject):
            raise table.make_error(row, "the subject is empty. Fill it in, or remove the row.")
        earlier = rows.setdefault(normalize_subject_id(subject), values)
        if earlier[:2] != values[:2]:
            raise table.make_error(row, f"subject {subject} is listed earlier with other values. Keep one of the rows.")
        for name in (name for name, value in values[2].items() if earlier[2].setdefault(name, value) != value):
            raise table.make_error(row, f"subject {subject} has another {name} in an earlier row. Remove that column.")

    subjects = sorted({item.subject for item in dataset.items if item.subject})
    unlisted = [subject for subject in subjects if normalize_subject_id(subject) not in rows]
    if len(unlisted) == len(subjects):
        actual = format_truncated_list(subjects) or "unknown; --subject-pattern can read them from the paths"
        listed = format_truncated_list(table.columns["subject"])
        raise UserError(f"{path} lists {listed}, and the data's subjects are {actual}.")

    def apply_row(item: Item) -> Item:
        gender, split, _ = rows.get(normalize_subject_id(item.subject), ("unknown", None, {}))
        gender = item.gender if gender == "unknown" else gender
        return dataclasses.replace(item, gender=gender, split=split or item.split)

    warnings = (f"The subject table has no row for {format_truncated_list(unlisted)}.",) if unlisted else ()
    return dataclasses.replace(
        dataset,
        items=list(map(apply_row, dataset.items)),
        warnings=dataset.warnings + warnings,
        subject_attributes={key: attributes for key, (_, _, attributes) in rows.items() if attributes},
    )
