"""Goes through arrays a block at a time, so that comparing large ones takes little memory."""

import math
from collections.abc import Iterator

import numpy as np

from lockstep_proto._spill import forget
from lockstep_proto._tensors import Array

ELEMENTS = 1 << 20
# This is a block's place in the whole. It keeps every axis.
Where = tuple[slice, ...]


def blocks(*arrays: Array) -> Iterator[tuple[Where, list[Array]]]:
    """Yields the blocks in row-major order. The arrays have one shape, with at least one axis."""
    shape = arrays[0].shape
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= ELEMENTS)
    step, rest = ELEMENTS // max(math.prod(shape[axis + 1 :]), 1), [slice(0, None)] * (len(shape) - axis - 1)
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            where = (*(slice(index, index + 1) for index in outer), slice(start, start + step), *rest)
            yield where, [array[where] for array in arrays]
            for array in arrays:
                forget(array)


def place_of_largest(where: Where, values: Array) -> tuple[int, ...]:
    """Returns where a block's largest value lies in the whole array. The first of equals wins."""
    within = np.unravel_index(int(np.argmax(values)), values.shape)
    return tuple(part.start + int(index) for part, index in zip(where, within, strict=True))
