"""Finds the scales in an output that errors are measured against: those of its channels, masks and offsets."""

import math
from collections.abc import Sequence

import numpy as np

from lockstep._check.blocks import Where, blocks
from lockstep_proto._tensors import Array

# Masks are filled with values near float32's limit, and one of those would drown every norm.
HUGE = 1e30
# A slice with fewer elements has no scale to speak of.
_SMALLEST_CHANNEL = 4
# Smaller mask values stand out by a gap: they are at least 2 ** 6, and 2 ** 5 times all values below them.
_LEAST_MASK_EXPONENT, _LEAST_GAP = 7, 6
_EXPONENTS = 1100
# A mean is an offset if it is this many times the standard deviation, in a slice that is large enough to tell.
_OFFSET_RATIO, _SMALLEST_OFFSET_CHANNEL = 8, 16


class ChannelScales:
    """Gives each element the smallest RMS among the slices that it lies in, since any axis may be the channels."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._rank, size = len(shape), math.prod(shape)
        axes = [axis for axis, length in enumerate(shape) if length > 1 and size // length >= _SMALLEST_CHANNEL]
        # This holds, for each axis, each slice's sum of squares and its count of ordinary values.
        self._sums = {axis: np.zeros((2, shape[axis])) for axis in axes}

    def add(self, where: Where, values: Array, ordinary: Array) -> None:
        squares = np.square(values)
        for axis, sums in self._sums.items():
            others = tuple(other for other in range(self._rank) if other != axis)
            sums[:, where[axis]] += squares.sum(others), ordinary.sum(others)

    def _along(self, axis: int, indices: slice | Array) -> Array:
        squares, counts = self._sums[axis][:, indices]
        scales: Array = np.sqrt(squares / np.maximum(counts, 1))
        return scales

    def of_block(self, where: Where, overall: float) -> Array:
        scales = np.full((1,) * self._rank, overall)
        for axis in self._sums:
            shape = [-1 if other == axis else 1 for other in range(self._rank)]
            scales = np.minimum(scales, self._along(axis, where[axis]).reshape(shape))
        return scales

    def at(self, indices: Sequence[Array], overall: float) -> Array:
        """Returns the scales of single elements. `indices` has an array for each axis."""
        each = [np.full(len(indices[0]), overall), *(self._along(axis, indices[axis]) for axis in self._sums)]
        scales: Array = np.min(each, 0)
        return scales


def gaps(array: Array) -> list[float]:
    """Returns, in rising order, the magnitudes that part the values from far larger ones such as masks."""
    counts = np.zeros(2 * _EXPONENTS, np.int64)
    for _, [block] in blocks(array):
        sizes = np.abs(block, dtype=np.float64)
        if sizes.max() < 2.0 ** (_LEAST_MASK_EXPONENT - 1) and block.size == array.size:
            return []
        counts += np.bincount(np.frexp(sizes[(sizes > 0) & (sizes <= HUGE)])[1] + _EXPONENTS, minlength=len(counts))
    used = np.flatnonzero(counts) - _EXPONENTS
    is_gap = (np.diff(used) >= _LEAST_GAP) & (used[1:] >= _LEAST_MASK_EXPONENT)
    return [2.0 ** int(exponent - 2) for exponent in used[1:][is_gap]]


def offsets(array: Array, largest: float) -> Array | None:
    """Returns the constant offset of the whole or of each channel, which broadcasts to the array, or else None.

    Only values up to `largest` count. Of all axes, the one whose offsets leave the least is taken.
    """
    rank = array.ndim
    axes = [axis for axis, length in enumerate(array.shape) if 1 < length <= array.size // _SMALLEST_OFFSET_CHANNEL]
    # This holds the count, the sum and the sum of squares of each slice. The axis None stands for the whole.
    moments = {axis: np.zeros((3, 1 if axis is None else array.shape[axis])) for axis in (None, *axes)}
    for where, [block] in blocks(array):
        is_kept = np.abs(block, dtype=np.float64) <= largest
        values = np.where(is_kept, block, 0).astype(np.float64)
        for axis, sums in moments.items():
            others = tuple(other for other in range(rank) if other != axis)
            part = [one.sum(others) for one in (is_kept, values, np.square(values))]
            sums[:, slice(None) if axis is None else where[axis]] += np.reshape(part, (3, -1))
    best, most_removed = None, 0.0
    for axis, (counts, totals, squares) in moments.items():
        means = totals / np.maximum(counts, 1)
        variances = squares / np.maximum(counts, 1) - means**2
        means[(counts < _SMALLEST_CHANNEL) | (means**2 <= _OFFSET_RATIO**2 * variances)] = 0
        if (removed := float((counts * means**2).sum())) > most_removed:
            best, most_removed = means.reshape([-1 if other == axis else 1 for other in range(rank)]), removed
    return best
