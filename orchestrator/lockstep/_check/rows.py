"""Matches rows that come in another order, as detections do."""

import numpy as np

from lockstep_proto._tensors import Array

# Matching costs the square of this in memory. Beyond it, rows are sorted.
_MOST_MATCHED_ROWS = 3000


def _order(rows: Array, reference: Array) -> Array:
    order: Array = np.empty(len(rows), np.intp)
    if len(rows) > _MOST_MATCHED_ROWS:
        direction = np.random.default_rng(0).random(rows.shape[1])
        order[np.argsort(reference @ direction)] = np.argsort(rows @ direction)
        return order
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    order[:] = linear_sum_assignment(cdist(reference, rows, "sqeuclidean"))[1]
    return order


def reordered_like(output: Array, reference: Array) -> Array:
    """Returns `output` with each of its rows moved to the reference row that it is nearest to.

    Rows run along the last axis, and stay within their own item of the axes before the last two.
    """
    if output.shape != reference.shape or output.size < 2:
        return output
    matrix = (-1, *output.shape[-2:]) if output.ndim > 1 and output.shape[-2] > 1 else (-1, output.shape[-1], 1)
    finite = (np.clip(np.nan_to_num(x.astype(np.float64)), -1e30, 1e30) for x in (output, reference))
    ours, theirs = (x.reshape(matrix) for x in finite)
    moved = [item[_order(*pair)] for item, *pair in zip(output.reshape(matrix), ours, theirs, strict=True)]
    return np.stack(moved).reshape(output.shape)
