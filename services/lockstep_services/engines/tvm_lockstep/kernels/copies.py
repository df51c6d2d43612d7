"""Writes kernels that only move values: a transposing copy, a lookup, and the filling of a padding."""

import math
from dataclasses import dataclass

from lockstep_services.engines.tvm_lockstep.graph.sizes import (
    Extent,
    ceil_div,
    usual,
    usual_shape,
)
from lockstep_services.engines.tvm_lockstep.graph.views import Shape, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.indices import (
    start_of,
)
from lockstep_services.engines.tvm_lockstep.kernels.pointwise import Epilogue
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Vector

# A smaller block is copied element by element.
SMALLEST_BLOCK = 4


def transposed(rows: list[Vector]) -> list[Vector]:
    """Transposes a square of vectors. Each stage swaps one bit of the row's number with that of the lane's."""
    size, rows = len(rows), list(rows)
    for bit in (1 << stage for stage in range(size.bit_length() - 1)):
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        for number in (number for number in range(size) if not number & bit):
            one, other = rows[number], rows[number + bit]
            rows[number], rows[number + bit] = one.shuffled(low, other), one.shuffled([at + bit for at in low], other)
    return rows


def _dense_axes(view: View, other: View, order: Shape, avoided: Shape = ()) -> Shape:
    """Returns the innermost axes of a view, as many as both views walk evenly."""
    axes: Shape = ()
    for axis in reversed([axis for axis in order if view.shape[axis] != 1]):
        if axis in avoided or any(len(one.runs((axis, *axes))) > 1 for one in (view, other)):
            break
        axes = (axis, *axes)
    return axes if view.step(axes) == 1 else ()


@dataclass(frozen=True)
class Transpose:
    source: View
    result: View
    # The source is dense along the first of these, and the result along the second.
    read_axes: Shape
    written_axes: Shape

    @classmethod
    def of(cls, source: View, result: View) -> "Transpose | None":
        """Returns None unless the two are dense along different axes that are long enough."""
        written = _dense_axes(result, source, result.order)
        found = cls(source, result, _dense_axes(source, result, source.order, written), written)
        return found if min(usual_shape(found._extents)) >= SMALLEST_BLOCK else None

    @property
    def _extents(self) -> list[Extent]:
        return [math.prod(self.source.shape[axis] for axis in axes) for axes in (self.read_axes, self.written_axes)]

    def write(self, code: Code) -> None:
        for size in code.widths(*self._extents):
            self._write_blocks(code, size)

    def _write_blocks(self, code: Code, size: int) -> None:
        read, written, extents = self.read_axes, self.written_axes, self._extents
        others = [axis for axis in self.result.order if axis not in (*read, *written)]
        # The longer side is the outer loop, so that each thread has the pixels that it has in the kernels around.
        is_read_outer = usual(extents[0]) >= usual(extents[1])
        longer, shorter = extents if is_read_outer else extents[::-1]
        blocks, count = ceil_div(longer, size), math.prod(self.source.shape[axis] for axis in others)
        for task in code.tasks(count * blocks, math.prod(self.source.shape)):
            outer = code.let(start_of(task % blocks, size, longer))
            for number in code.loop(ceil_div(shorter, size)):
                inner, rest = code.let(start_of(number, size, shorter)), (others, task // blocks)
                x, y = (outer, inner) if is_read_outer else (inner, outer)
                rows = [code.load(self.source, [rest, (read, x), (written, y + n)], size, read) for n in range(size)]
                for n, row in enumerate(transposed(rows)):
                    code.store(self.result, [rest, (read, x + n), (written, y)], row, written)


@dataclass(frozen=True)
class Fill:
    views: tuple[View, ...]
    value: float

    def write(self, code: Code) -> None:
        for view in self.views:
            along = _dense_axes(view, view, view.order)
            others, length = [a for a in view.order if a not in along], math.prod(view.shape[a] for a in along)
            for outer in code.tasks(math.prod(view.shape[a] for a in others), math.prod(view.shape) // 4):
                for start, lanes in code.vectors(length):
                    code.store(view, [(others, outer), (along, start)], code.constant(self.value, lanes), along)


@dataclass(frozen=True)
class Lookup:
    """Reads rows of a table, as an embedding does. Their numbers have been checked."""

    table: View
    rows: View
    epilogue: Epilogue

    def write(self, code: Code) -> None:
        axes, count = range(len(self.rows.shape)), math.prod(self.rows.shape)
        for task in code.tasks(count, count * self.table.shape[1]):
            row = code.let(code[self.rows.storage].load(self.rows.at([(axes, task)])).expr)
            for column, lanes in code.vectors(self.table.shape[1]):
                value = code.load(self.table, [((0,), row), ((1,), column)], lanes)
                self.epilogue.store(code, [(axes, task), ((-1,), column)], value)
