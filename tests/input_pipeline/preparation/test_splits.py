import collections

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from input_pipeline.datasets.dataset import Dataset, Item
from input_pipeline.preparation.options import SplitOptions
from input_pipeline.preparation.splits import plan_splits
from swin_flax.core.errors import UserError
from swin_flax.core.labels import SPLITS


def make_items(**counts):
    return [
        Item(f"{gender}{number}/{label}.avi", label, f"{gender}{number}", gender)
        for gender, count in counts.items()
        for number in range(count)
        for label in ("alert", "drowsy")
    ]


def split_subjects(items, **options):
    """Each split's subjects, with their genders."""
    plan, subjects = plan_splits(Dataset(items), SplitOptions(**options), {}), collections.defaultdict(dict)
    for item in items:
        subjects[plan.get_split(item, 0)][item.subject] = item.gender
    return subjects


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 25), st.integers(0, 25), st.integers(0, 4), st.integers(0, 9))
def test_plan_splits_keeps_subjects_disjoint_and_stratifies_gender(male, female, unknown, seed):
    counts = {"male": male, "female": female, "unknown": unknown}
    items = make_items(**counts)
    if not sum(counts.values()) >= 3:
        return
    subjects = split_subjects(items, seed=seed)
    assert set(subjects) == set(SPLITS)
    assert sum(map(len, subjects.values())) == sum(counts.values())
    assert subjects == split_subjects(items[::-1], seed=seed)
    for gender in (gender for gender, count in counts.items() if count >= 3):
        assert all(gender in split.values() for split in subjects.values())
        assert abs(list(subjects["test"].values()).count(gender) - 0.2 * counts[gender]) < 1


def test_plan_splits_depends_on_seed():
    assert split_subjects(make_items(male=20), seed=0)["test"] != split_subjects(make_items(male=20), seed=1)["test"]


def test_folds_test_each_subject_once():
    items = make_items(male=12, female=8)
    folds = [split_subjects(items, fold_count=4, fold_index=fold) for fold in range(4)]
    assert sorted(subject for fold in folds for subject in fold["test"]) == sorted({item.subject for item in items})
    for fold in folds:
        assert collections.Counter(fold["test"].values()) == {"male": 3, "female": 2}
        assert [len(fold[split]) for split in SPLITS] == [12, 3, 5]


def test_plan_splits_rejects_subject_in_two_splits():
    items = [
        Item(i.path, i.label, i.subject, split="test" if i.label == "alert" else "train") for i in make_items(male=5)
    ]
    with pytest.raises(UserError, match="Subject male0 is in both test"):
        split_subjects(items)
    assert len(split_subjects(items, by="frame")["test"]) == 5
    assert sum(map(len, split_subjects(items, resplit=True).values())) == 5


def test_plan_splits_keeps_given_splits_and_draws_missing_ones():
    items = [
        Item(i.path, i.label, i.subject, split="test" if i.subject == "male0" else "train") for i in make_items(male=6)
    ]
    subjects = split_subjects(items)
    assert (list(subjects["test"]), len(subjects["validation"]), len(subjects["train"])) == (["male0"], 1, 4)
    assert list(split_subjects(items, test_fraction=1)) == ["test"]
    with pytest.raises(UserError, match="--test-share has no effect"):
        split_subjects(items, test_fraction=0.5)


def test_split_by_frame_matches_fractions():
    (item, _), options = make_items(male=1), SplitOptions(by="frame", test_fraction=0.2, validation_fraction=0.25)
    plan = plan_splits(Dataset([item]), options, {})
    counts = collections.Counter(plan.get_split(item, frame) for frame in range(5000))
    assert [counts[split] / 5000 for split in SPLITS] == pytest.approx([0.6, 0.2, 0.2], abs=0.02)


def test_plan_splits_rejects_too_few_subjects():
    with pytest.raises(UserError, match="needs 3 subjects"):
        split_subjects(make_items(male=2))
    with pytest.raises(UserError, match="--folds 5 needs as many subjects"):
        split_subjects(make_items(male=4), fold_count=5, fold_index=0)


@pytest.mark.parametrize(
    ("options", "absent", "given", "expected_validation_count"),
    [
        ({"seed": 3}, (), {}, 1),
        ({"validation_fraction": 0.5}, (), {}, 4),
        ({"validation_fraction": 0}, (), {}, 0),
        ({}, ("male2",), {}, 1),
        ({}, (), {"male8": "validation", "male9": "validation"}, 2),
    ],
)
def test_plan_splits_keeps_fixed_test_split(options, absent, given, expected_validation_count):
    items = [Item(item.path, item.label, item.subject, split=given.get(item.subject)) for item in make_items(male=10)]
    items = [item for item in items if item.subject not in absent]
    dataset = Dataset(items, subject_splits={"male0": "test", "male1": "test", "male2": "validation"})
    splits = plan_splits(dataset, SplitOptions(**options), {}).file_splits
    assert {item.subject for item in items if splits[item.path] == "test"} == {"male0", "male1"}
    assert len({item.subject for item in items if splits[item.path] == "validation"}) == expected_validation_count


def test_plan_splits_draws_same_subjects_as_earlier_releases():
    items = [Item(f"{number}.png", "open", f"P{number:02d}") for number in range(10)]
    subjects = split_subjects(items)
    assert (list(subjects["test"]), list(subjects["validation"])) == (["P07", "P09"], ["P00", "P03"])
