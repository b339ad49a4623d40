import numpy as np

from swin_flax.evaluation.report import select_misclassifications


def test_select_misclassifications_skips_adjacent_frames(make_binary_predictions):
    frames = [*range(40), 500, 3]
    predictions = make_binary_predictions(
        [0] * 42, np.linspace(0.99, 0.6, 42), source=["a.mp4"] * 41 + ["b.mp4"], frame=map(str, frames)
    )
    locations = [error.location for error in select_misclassifications(predictions)]
    assert locations == ["a.mp4", "a.mp4, frame 500", "b.mp4, frame 3"]


def test_select_misclassifications_alternates_between_subjects(make_binary_predictions):
    predictions = make_binary_predictions([0] * 42, np.linspace(0.99, 0.6, 42), subject="a" * 40 + "bb")
    assert [error.row for error in select_misclassifications(predictions)] == [*range(10), 40, 41]
