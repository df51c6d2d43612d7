"""Chooses the shapes of a few buckets, so that the requests need the least padding."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from lockstep._workload.mix import elements
from lockstep_common.padding import Shapes

# Kernels work in blocks, and are slower on what remains.
_BLOCK = 8
_MOST_PLACES = 128


def _covering(some: Sequence[Shapes], axes: Mapping[str, Sequence[int]], block: int) -> Shapes:
    def sizes(name: str) -> tuple[int, ...]:
        largest = map(int, np.max([shapes[name] for shapes in some], 0)) if some[0][name] else ()
        # A batch of two is not worth filling up to eight.
        return tuple(
            math.ceil(size / block) * block if axis in axes.get(name, ()) and size > block / 2 else size
            for axis, size in enumerate(largest)
        )

    return {name: sizes(name) for name in some[0]}


def bucket_shapes(
    counts: Sequence[tuple[Shapes, int]], axes: Mapping[str, Sequence[int]], most: int, *, rounds_up: bool
) -> list[Shapes]:
    """Splits the shapes, which come the smallest first with their numbers of requests, into up to `most` runs."""
    if len(counts) <= most:
        return [shapes for shapes, _ in counts]
    parts = np.array_split(np.arange(len(counts)), min(len(counts), _MOST_PLACES))
    steps = [_covering([counts[index][0] for index in part], axes, _BLOCK if rounds_up else 1) for part in parts]
    weights = [sum(counts[index][1] for index in part) for part in parts]

    @functools.cache
    def covering(start: int, end: int) -> Shapes:
        return steps[start] if end == start + 1 else _covering([covering(start, end - 1), steps[end - 1]], axes, 1)

    @functools.cache
    def best(start: int, left: int) -> tuple[int, tuple[Shapes, ...]]:
        if start == len(steps):
            return 0, ()
        found = []
        for end in range(start + 1, len(steps) + 1) if left > 1 else [len(steps)]:
            cost, rest = best(end, left - 1)
            bucket = covering(start, end)
            found.append((cost + elements(bucket) * sum(weights[start:end]), (bucket, *rest)))
        return min(found, key=lambda one: (one[0], len(one[1])))

    return sorted(best(0, most)[1], key=elements)
