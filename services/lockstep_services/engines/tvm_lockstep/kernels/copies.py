"""Writes kernels that compute nothing: a transposing copy, and the filling of a padding."""

import math
from dataclasses import dataclass

from lockstep_services.engines.tvm_lockstep.graph.views import Shape, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code, Vector, start_of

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
    for axis in reversed([axis for axis in order if view.shape[axis] > 1]):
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
        return found if min(found._extents) >= SMALLEST_BLOCK else None

    @property
    def _extents(self) -> list[int]:
        return [math.prod(self.source.shape[axis] for axis in axes) for axes in (self.read_axes, self.written_axes)]

    def write(self, code: Code) -> None:
        read, written = self.read_axes, self.written_axes
        others = [axis for axis in self.result.order if axis not in (*read, *written)]
        size, extents = code.cpu.lanes_within(min(self._extents)), self._extents
        # The longer side is the outer loop, so that each thread has the pixels that it has in the kernels around.
        is_read_outer, work = extents[0] >= extents[1], math.prod(self.source.shape)
        blocks = math.ceil(max(extents) / size)
        for task in code.tasks(work // math.prod(extents) * blocks, work):
            outer = code.let(start_of(task % blocks, size, max(extents)))
            for number in code.loop(math.ceil(min(extents) / size)):
                inner, rest = code.let(start_of(number, size, min(extents))), (others, task // blocks)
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
            for outer in code.tasks(math.prod(view.shape) // length, math.prod(view.shape) // 4):
                for start, lanes in code.vectors(length):
                    code.store(view, [(others, outer), (along, start)], code.constant(self.value, lanes), along)
