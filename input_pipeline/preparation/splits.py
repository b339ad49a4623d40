"""Assigns each example to a split."""

import collections
import dataclasses
import unicodedata
from collections.abc import Iterable, Mapping

from input_pipeline.datasets.dataset import INTEGER_ID, Dataset, Item
from input_pipeline.preparation.fingerprints import hash_to_unit_interval
from input_pipeline.preparation.options import SplitOptions
from swin_flax.core.errors import UserError

Group = tuple[str, str]  # The unit of a draw: ("subject", id), or ("file", path) where the subject is unknown.


@dataclasses.dataclass(frozen=True)
class SplitPlan:
    file_splits: Mapping[str, str]
    frame_fractions: Mapping[str, float]  # The splits that are drawn frame by frame from the training files.
    options: SplitOptions
    originals: Mapping[str, str]  # The result of `group_copies`.

    def get_split(self, item: Item, frame: int) -> str:
        split = self.file_splits[item.path]
        if split == "train":
            for name, fraction in self.frame_fractions.items():
                path = item.path if item.is_video else self.originals.get(item.path, item.path)
                if hash_to_unit_interval(self.options.seed, name, path, frame) < fraction:
                    return name
        return split


def plan_splits(dataset: Dataset, options: SplitOptions, originals: Mapping[str, str]) -> SplitPlan:
    """Keeps the source's own splits, and draws the missing ones from its training data.

    Args:
        dataset: The files, with one spelling for each subject.
        options: The fractions, folds and seed.
        originals: The result of `group_copies`. Copies without a subject are drawn together.

    Raises:
        UserError: A subject is in two splits, there are too few subjects, or an option conflicts with a given split.
    """
    items = dataset.items
    if options.test_fraction == 1 and not options.fold_count:
        return SplitPlan({item.path: "test" for item in items}, {}, options, originals)
    subject_groups = {subject: _get_subject_group(subject) for subject in {item.subject for item in items} if subject}
    groups = {
        item.path: subject_groups.get(item.subject) or ("file", originals.get(item.path, item.path)) for item in items
    }
    splits = _select_fold(dataset, groups, options) if options.fold_count else _get_given_splits(dataset, options)
    fractions = {"test": options.test_fraction, "validation": options.validation_fraction}
    for name in sorted(fractions.keys() & splits.values()):
        if (fraction := fractions.pop(name)) != SplitOptions.test_fraction:
            raise UserError(
                f"--{name}-share has no effect, as the {name} split is already given. "
                f"Leave out --{name}-share {fraction}, or use --resplit without --folds."
            )
    fractions = {name: fraction for name, fraction in fractions.items() if fraction}
    if options.by == "frame":
        return SplitPlan(splits, fractions, options, originals)
    _validate_disjoint_subjects(items, splits)
    train_items = [item for item in items if splits[item.path] == "train"]
    if train_items and fractions:
        drawn = _draw_groups(_shuffle_groups(train_items, groups, options.seed), fractions)
        splits |= {item.path: drawn.get(groups[item.path], "train") for item in train_items}
    return SplitPlan(splits, {}, options, originals)


def _get_given_splits(dataset: Dataset, options: SplitOptions) -> dict[str, str]:
    """A split of `subject_splits` applies unless the items name that split, or its own fraction is changed."""
    if options.resplit:
        return {item.path: "train" for item in dataset.items}
    fixed = set()
    if options.by == "subject" and options.test_fraction == SplitOptions.test_fraction:
        fixed = {"test", "validation"} if options.validation_fraction == SplitOptions.validation_fraction else {"test"}
    fixed.difference_update(item.split for item in dataset.items)
    defaults = {subject: split for subject, split in dataset.subject_splits.items() if split in fixed}
    return {item.path: item.split or defaults.get(item.subject, "train") for item in dataset.items}


def _select_fold(dataset: Dataset, groups: Mapping[str, Group], options: SplitOptions) -> dict[str, str]:
    """Tests on the source's own fold if it has `fold_count` folds, else on a fold stratified by gender."""
    assert options.fold_count
    folds, items = dataset.subject_folds, dataset.items
    if not options.resplit and set(folds.values()) == set(range(options.fold_count)):
        test_groups = {groups[item.path] for item in items if folds.get(item.subject) == options.fold_index}
    else:
        shuffled = list(_shuffle_groups(items, groups, options.seed))
        if len(shuffled) < options.fold_count:
            raise UserError(f"--folds {options.fold_count} needs as many subjects, and the data has {len(shuffled)}.")
        test_groups = set(shuffled[options.fold_index :: options.fold_count])
    return {path: "test" if group in test_groups else "train" for path, group in groups.items()}


def _validate_disjoint_subjects(items: Iterable[Item], splits: Mapping[str, str]) -> None:
    first_items: dict[str, Item] = {}
    for item in items:
        other = first_items.setdefault(item.subject, item)
        if item.subject and splits[other.path] != splits[item.path]:
            raise UserError(
                f"Subject {item.subject} is in both {splits[other.path]} ({other.path}) and {splits[item.path]} "
                f"({item.path}), which inflates scores. Give each subject one split, or use --resplit for a new "
                "split by subject, or --split-by frame to keep this one and have it labelled as leaking."
            )


def _get_subject_group(subject: str) -> Group:
    """The id is hashed into the draw, so another normalization of it would change every drawn split."""
    number = INTEGER_ID.fullmatch(subject)
    return "subject", number[1] if number else unicodedata.normalize("NFC", subject).casefold()


def _shuffle_groups(items: Iterable[Item], groups: Mapping[str, Group], seed: int) -> dict[Group, str]:
    """Returns each group's gender, shuffled within gender and classes, so that evenly spaced picks stratify both."""
    genders: dict[Group, str] = {}
    classes: dict[Group, set[str]] = collections.defaultdict(set)
    for item in items:
        group = groups[item.path]
        genders[group] = item.gender
        classes[group].update(item.classes)
    keys = {group: (genders[group], sorted(classes[group]), hash_to_unit_interval(seed, *group)) for group in genders}
    return {group: genders[group] for group in sorted(keys, key=keys.__getitem__)}


def _draw_groups(genders: Mapping[Group, str], fractions: Mapping[str, float]) -> dict[Group, str]:
    split_count = len(fractions) + 1
    if len(genders) < split_count:
        raise UserError(
            f"Splitting into train and {' and '.join(fractions)} needs {split_count} subjects (or distinct files, "
            f"where subjects are unknown), and there is only {', '.join(name for _, name in genders)} to draw from. "
            "Add more, use --test-share 1 to keep all for testing, --resplit to ignore given splits, or --split-by "
            "frame, which leaks."
        )
    # A gender with enough subjects appears in every split. The other genders form one stratum.
    gender_counts = collections.Counter(genders.values())
    strata = collections.defaultdict(list)
    for group, gender in genders.items():
        strata[gender if gender_counts[gender] >= split_count else None].append(group)
    drawn: dict[Group, str] = {}
    for remaining in (stratum for stratum in strata.values() if len(stratum) >= split_count):
        for index, (name, fraction) in enumerate(fractions.items()):
            count = min(max(1, round(fraction * len(remaining))), len(remaining) - (len(fractions) - index))
            drawn |= {remaining[int((pick + 0.5) * len(remaining) / count)]: name for pick in range(count)}
            remaining = [group for group in remaining if group not in drawn]
    return drawn
