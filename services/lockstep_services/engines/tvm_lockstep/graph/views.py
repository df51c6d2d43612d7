"""Describes where a tensor's elements lie, so that a reshape, a transpose or a slice need not move them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, exact_quotient, magnitude

Shape = tuple[Extent, ...]
# An index is a number, or an expression that a kernel evaluates.
Index = Any
# Each entry gives some axes and one row-major index over them. The other axes are at zero.
Position = Sequence[tuple[Iterable[int], Index]]


def inverse(axes: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def compact(values: Array) -> Array:
    """Cuts each axis that only repeats its values to size 1."""
    return values[(*(slice(None) if stride else slice(1) for stride in values.strides), ...)]


@dataclass(frozen=True)
class Span:
    """Lists evenly spaced places along an axis."""

    start: Extent
    count: Extent
    step: int = 1

    @property
    def stop(self) -> Extent:
        return self.start + self.count * self.step


@dataclass(eq=False, repr=False)
class Storage:
    """Stands for one block of memory. That of a constant has its values."""

    shape: Shape
    dtype: str = "float32"
    values: Array | None = None

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class View:
    """Lays a shape over a storage. Strides and the offset count elements."""

    storage: Storage
    shape: Shape
    strides: Shape
    offset: Extent = 0

    @classmethod
    def row_major(cls, storage: Storage, shape: Shape | None = None) -> "View":
        shape = storage.shape if shape is None else shape
        return cls(storage, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @classmethod
    def of(cls, values: Array) -> "View":
        once = compact(values)
        return cls.row_major(Storage(once.shape, once.dtype.name, np.asarray(once, order="C"))).broadcast(values.shape)

    def numpy(self) -> Array:
        values = self.storage.values
        assert values is not None, "only a constant has values"
        strides = [stride * values.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(values.reshape(-1)[self.offset :], self.shape, strides, writeable=False)

    @property
    def is_whole(self) -> bool:
        """Tells whether it is all of its storage, in the storage's order."""
        size = math.prod(self.storage.shape)
        return self.runs(range(len(self.shape))) == ([(size, 1)] if size != 1 else [])

    def coincides(self, other: "View") -> bool:
        axes = range(len(self.shape))
        return (self.storage, self.offset, self.runs(axes)) == (other.storage, other.offset, other.runs(axes))

    @property
    def order(self) -> Shape:
        """Returns the axes from the outermost to the innermost. Those of size 1 stay in their places."""
        real = [axis for axis, size in enumerate(self.shape) if size != 1]
        ordered = iter(sorted(real, key=lambda axis: magnitude(self.strides[axis] or math.inf), reverse=True))
        return tuple(next(ordered) if size != 1 else axis for axis, size in enumerate(self.shape))

    def permuted(self, axes: Sequence[int]) -> "View":
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def broadcast(self, shape: Shape) -> "View":
        kept = (stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *kept))

    def sliced(self, axis: int, taken: Span) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = taken.count, strides[axis] * taken.step
        return View(self.storage, tuple(shape), tuple(strides), self.offset + taken.start * self.strides[axis])

    def reshaped(self, shape: Shape) -> "View | None":
        """Returns None if no strides give that shape."""
        runs, strides, stride = self.runs(range(len(self.shape))), [], 1
        left: Extent = 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, stride = runs.pop() if runs else (1, 1)
            if (left := exact_quotient(left, size)) is None:
                return None
            strides.append(stride)
            stride = stride * size
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def runs(self, axes: Iterable[int]) -> list[tuple[Extent, Extent]]:
        """Returns the extent and stride of the fewest nested loops that walk these axes."""
        found: list[tuple[Extent, Extent]] = []
        for size, stride in ((self.shape[axis], self.strides[axis]) for axis in axes if self.shape[axis] != 1):
            found.append((size * found.pop()[0] if found and found[-1][1] == size * stride else size, stride))
        return found

    def step(self, axes: Iterable[int]) -> Extent:
        """Returns the distance between neighbours along the innermost of these axes."""
        return runs[-1][1] if (runs := self.runs(axes)) else 0

    def at(self, position: Position) -> Index:
        total: Index = self.offset
        for axes, index in position:
            runs, inner = self.runs(axes), 1
            for depth, (extent, stride) in reversed(list(enumerate(runs))):
                if stride:
                    total = total + (index // inner % extent if depth else index // inner) * stride
                inner *= extent
        return total
