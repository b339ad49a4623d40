from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_flax.events.matching import make_spans, match_spans

# Tenths of a second, so that the reference is exact and many pairs lie on the threshold.
INTERVALS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 12)).map(lambda x: (x[0], sum(x))), max_size=6)


def compute_iou(first, second):
    intersection = min(first[1], second[1]) - max(first[0], second[0])
    return Fraction(intersection, max(first[1], second[1]) - min(first[0], second[0])) if intersection > 0 else 0


def match_by_brute_force(annotated, detected, min_iou):
    """Returns the largest pair count and total IoU over every one-to-one matching."""
    if not annotated:
        return 0, 0
    best = match_by_brute_force(annotated[1:], detected, min_iou)
    for index, interval in enumerate(detected):
        if (iou := compute_iou(annotated[0], interval)) and iou >= min_iou:
            count, total = match_by_brute_force(annotated[1:], detected[:index] + detected[index + 1 :], min_iou)
            best = max(best, (count + 1, total + iou))
    return best


@settings(max_examples=250, derandomize=True, deadline=None)
@given(INTERVALS.map(sorted), INTERVALS.map(sorted), st.sampled_from([0, Fraction(1, 5), Fraction(1, 2), 1]))
def test_match_spans_equals_brute_force(annotated, detected, min_iou):
    rows, columns = match_spans(make_spans(annotated) / 10, make_spans(detected) / 10, float(min_iou))
    ious = [compute_iou(annotated[row], detected[column]) for row, column in zip(rows, columns, strict=True)]
    count, total = match_by_brute_force(annotated, detected, min_iou)
    assert len(set(rows)) == len(set(columns)) == len(rows) == count
    assert all(iou > 0 and iou >= min_iou for iou in ious)
    assert float(sum(ious)) == pytest.approx(float(total), abs=1e-5)


def test_match_spans_prefers_more_pairs_to_best_overlap():
    starts = np.arange(5000) * 10.0
    annotated = np.stack([starts, starts + 10], axis=1)
    # Each detection overlaps its own annotation by 4 s, and the next one by 6 s.
    rows, columns = match_spans(annotated, annotated + 6, 0.2)
    assert rows.tolist() == columns.tolist() == list(range(5000))
