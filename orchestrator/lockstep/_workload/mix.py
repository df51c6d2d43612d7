"""Defines a mix, which is a case's timed requests where those differ in size."""

import functools
import math
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lockstep._base.cache import fingerprint
from lockstep._onnx.model import Model
from lockstep._onnx.shapes import axis_name
from lockstep_common.padding import Shapes, free_axes, shapes_of
from lockstep_proto._tensors import Tensors, set_sha256

# More requests than this are sampled, since each backend holds all that are timed.
MOST_REQUESTS, MOST_BYTES = 256, 256 << 20
_FEWEST_SAMPLED = 16


def elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def repeated_to(inputs: Tensors, shapes: Shapes) -> Tensors:
    """Returns valid inputs of other shapes, by cutting or repeating each axis."""
    found = dict(inputs)
    for name, shape in shapes.items():
        for axis, size in enumerate(shape) if found[name].shape != tuple(shape) else ():
            found[name] = found[name].take(np.arange(size), axis, mode="wrap")
    return found


@dataclass(frozen=True)
class Mix:
    # These are timed. They are all of the data, or a seeded sample of it.
    requests: Sequence[Tensors]
    # These are the shapes in all of the data, the smallest first, each with its number of requests.
    counts: Sequence[tuple[Shapes, int]]
    # This gives, for each dimension that varies, an input and the axis in which it has that.
    dimensions: Mapping[str, tuple[str, int]]
    # Padding fills an input with this, or else with zeros.
    fills: Mapping[str, int] = field(default_factory=dict)

    @functools.cached_property
    def axes(self) -> dict[str, list[int]]:
        return free_axes([shapes for shapes, _ in self.counts])

    @functools.cached_property
    def hashes(self) -> list[str]:
        return [*map(set_sha256, self.requests)]

    @property
    def sha256(self) -> str:
        return fingerprint(self.hashes)

    @property
    def total(self) -> int:
        return sum(count for _, count in self.counts)

    def size_of(self, shapes: Shapes) -> int:
        """Returns the product of the sizes that vary."""
        return math.prod(math.prod(shapes[name][axis : axis + 1]) for name, axis in self.dimensions.values())

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [self.size_of(shapes_of(inputs)) for inputs in self.requests]

    def nearest(self, size: float) -> Tensors:
        return self.requests[int(np.abs(np.subtract(self.sizes, size)).argmin())]

    def example(self, shapes: Shapes) -> Tensors:
        """Returns a request of these shapes, or one that is made from a request of about that size."""
        own = (inputs for inputs in self.requests if shapes_of(inputs) == shapes)
        return next(own, None) or repeated_to(self.nearest(self.size_of(shapes)), shapes)

    def unsampled_extremes(self) -> list[Shapes]:
        """Returns the shapes that no request has, at which a size or the gap between two is least or greatest."""
        places = [(name, axis) for name, axes in self.axes.items() for axis in axes]
        sampled = [*map(shapes_of, self.requests)]
        shapes = [*sampled, *(one for one, _ in self.counts)]
        sizes = np.array([[0, *(math.prod(one[name][axis : axis + 1]) for name, axis in places)] for one in shapes])
        # Each column is compared with all others, and with the first, which is 0. A tie goes to a sampled request.
        found = {int(row) for column in sizes.T for row in (sizes - column[:, None]).argmax(0)}
        return [shapes[row] for row in sorted(found) if row >= len(sampled)]

    def order(self, seed: int) -> list[int]:
        """Returns the order in which every backend gets the requests."""
        return random.Random(seed).sample(range(len(self.requests)), len(self.requests))


def _dimensions(model: Model, axes: Mapping[str, Sequence[int]]) -> dict[str, tuple[str, int]]:
    found: dict[str, tuple[str, int]] = {}
    for spec in model.inputs:
        for axis in axes.get(spec.name, ()):
            found.setdefault(axis_name(spec, axis) if spec.dims else f"{spec.name}[{axis}]", (spec.name, axis))
    return found


def mix_of(model: Model, input_sets: Iterable[Tensors], seed: int) -> Mix:
    """Goes through the sets once, and keeps those with the lowest random keys."""
    shuffler, counts = random.Random(seed), Counter[tuple[tuple[str, tuple[int, ...]], ...]]()
    kept: list[tuple[float, int, Tensors, int]] = []
    for index, inputs in enumerate(input_sets):
        counts[tuple(shapes_of(inputs).items())] += 1
        kept.append((shuffler.random(), index, inputs, sum(array.nbytes for array in inputs.values())))
        while len(kept) > MOST_REQUESTS or (len(kept) > _FEWEST_SAMPLED and sum(x[3] for x in kept) > MOST_BYTES):
            kept.pop(max(range(len(kept)), key=lambda place: kept[place][0]))
    ordered = sorted(((dict(shapes), count) for shapes, count in counts.items()), key=lambda one: elements(one[0]))
    axes = free_axes([shapes for shapes, _ in ordered])
    return Mix([inputs for _, _, inputs, _ in kept], ordered, _dimensions(model, axes))
