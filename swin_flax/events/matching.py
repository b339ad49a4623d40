"""One-to-one matching of annotated and detected intervals."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int

Spans = Float[np.ndarray, "intervals 2"]  # Start and end, in seconds.
Indices = Int[np.ndarray, " pairs"]

TOLERANCE = 1e-9  # Of a comparison between sums of floats.
_IOU_STEPS = 10**6


def make_spans(intervals: Iterable[tuple[float, float | None]]) -> Spans:
    """Returns the intervals sorted by start."""
    return np.array(sorted(intervals), float).reshape(-1, 2)


def find_overlaps(first: Spans, second: Spans) -> tuple[Indices, Indices, Float[np.ndarray, " pairs"]]:
    """Returns the indices and the intersection over union of each overlapping pair. `second` is sorted by start."""
    lower = np.searchsorted(np.maximum.accumulate(second[:, 1]), first[:, 0], side="right")
    counts = np.maximum(np.searchsorted(second[:, 0], first[:, 1]) - lower, 0)
    rows = np.repeat(np.arange(len(first)), counts)
    columns = np.arange(len(rows)) + (lower - np.cumsum(counts) + counts)[rows]
    inner, outer = np.maximum(first[rows], second[columns]), np.minimum(first[rows], second[columns])
    intersections, unions = outer[:, 1] - inner[:, 0], inner[:, 1] - outer[:, 0]
    overlaps = intersections > 0
    return rows[overlaps], columns[overlaps], intersections[overlaps] / unions[overlaps]


def match_spans(annotated: Spans, detected: Spans, min_iou: float) -> tuple[Indices, Indices]:
    """Returns the indices of the pairs of a maximum matching and, among those, of one with the largest total IoU.

    Args:
        annotated: The reference intervals.
        detected: Sorted by start. Either set may overlap itself.
        min_iou: The minimum intersection over union of a pair. At 0, any overlap suffices.
    """
    rows, columns, ious = find_overlaps(annotated, detected)
    rows, columns, ious = (values[ious >= min_iou - TOLERANCE] for values in (rows, columns, ious))
    is_contested = (np.bincount(rows)[rows] > 1) | (np.bincount(columns)[columns] > 1)
    pairs = np.stack([rows[~is_contested], columns[~is_contested]])
    if is_contested.any():
        pairs = np.hstack([pairs, _solve_assignment(rows[is_contested], columns[is_contested], ious[is_contested])])
    rows, columns = pairs[:, np.argsort(pairs[0])]
    return rows, columns


def _solve_assignment(rows: Indices, columns: Indices, ious: np.ndarray) -> Int[np.ndarray, "2 pairs"]:
    from scipy import sparse  # Deferred: the import is slow, and most studies have no contested pair.

    (row_ids, rows), (column_ids, columns) = (np.unique(indices, return_inverse=True) for indices in (rows, columns))
    costs = sparse.csr_matrix((1 + np.round((1 - ious) * _IOU_STEPS), (rows, columns)))
    # Each row gets a column that leaves it unmatched, and costs more than all real pairs together.
    unmatched_costs = sparse.identity(len(row_ids)) * (len(row_ids) + 1.0) * (_IOU_STEPS + 1)
    rows, columns = sparse.csgraph.min_weight_full_bipartite_matching(sparse.hstack([costs, unmatched_costs], "csr"))
    is_matched = columns < len(column_ids)
    return np.stack([row_ids[rows[is_matched]], column_ids[columns[is_matched]]])
