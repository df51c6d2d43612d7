"""Sums one tile of a matrix product in registers. Products, Winograd convolutions and attention all use it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.graph.sizes import (
    Extent,
    ceil_div,
    is_fixed,
    is_surely_within,
)
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.copies import transposed
from lockstep_services.engines.tvm_lockstep.kernels.dot_products import IN_A_WORD, add_products
from lockstep_services.engines.tvm_lockstep.kernels.indices import (
    between,
    is_below,
    least,
    share,
    start_of,
)
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Memory, Place, Variable, Vector
from lockstep_services.engines.tvm_lockstep.tiling import Tile

_FLOATS_IN_A_LINE = 16


@dataclass(frozen=True)
class RowTiles:
    """Cuts rows into tiles whose heights differ by one at most, so that no row is computed twice."""

    rows: Index
    tallest: int

    @property
    def count(self) -> Index:
        return ceil_div(self.rows, self.tallest)

    def span(self, code: Code, tile: Index) -> tuple[Index, Index]:
        """Returns a tile's first row and its height."""
        if is_fixed(self.rows) and not self.rows % self.count:
            return code.let(tile * (self.rows // self.count)), self.rows // self.count
        first = code.let(share(tile, self.rows, self.count))
        return first, code.let(share(tile + 1, self.rows, self.count) - first)

    def variants(self, code: Code, height: Index) -> Iterator[Sequence[Index]]:
        """Branches on a tile's height, and gives its rows, counted from the first. The lowest may repeat its last."""
        if is_fixed(self.rows):
            heights = range(self.rows // self.count, ceil_div(self.rows, self.count) + 1)
        else:
            heights = range(ceil_div(self.tallest, 2), self.tallest + 1)
        for one in heights:
            may_be_lower = one == heights[0] and not is_fixed(self.rows)
            for _ in code.when(between(height, 0 if may_be_lower else one, one)):
                yield [least(number, height - 1) for number in range(one)] if may_be_lower else range(one)


@dataclass(frozen=True)
class Panels:
    """Cuts the right operand's columns into panels, each of which is stored as [depth, width]."""

    columns: Extent
    lanes: int
    vectors: int

    @classmethod
    def of(cls, columns: Extent, tile: Tile, cpu: Cpu) -> "Panels":
        if not is_fixed(columns):
            return cls(columns, cpu.lanes, ceil_div(tile.columns, cpu.lanes))
        lanes = cpu.lanes_covering(columns)
        return cls(columns, lanes, ceil_div(min(tile.columns, columns), lanes))

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def count(self) -> Extent:
        return ceil_div(self.columns, self.width)

    def used(self, panel: Index) -> Index:
        """Returns the columns that a panel has. The rest of its width gives sums that nothing reads."""
        return least(self.width, self.columns - (0 if is_fixed(self.columns) else panel * self.width))

    def start(self, panel: Index) -> Index:
        return start_of(panel, self.used(0), self.columns) if is_fixed(self.columns) else panel * self.width

    def packed(self, matrix: Array) -> Array:
        """Rearranges [..., depth, columns] into [..., panel, depth, width]."""
        result = np.zeros((*matrix.shape[:-2], self.count, matrix.shape[-2], self.width), matrix.dtype)
        for panel in range(self.count):
            start, used = self.start(panel), self.used(panel)
            result[..., panel, :, :used] = matrix[..., start : start + used]
        return result

    def pack(self, code: Code, matrix: View, position: Position, axes: range, panel: Index, into: Place) -> None:
        """Does that for one panel of an operand that is only known at run time. `axes` are those of the depth."""
        depth, first = math.prod(matrix.shape[axis] for axis in axes), code.let(self.start(panel))
        if matrix.runs(axes) == [(depth, 1)] and is_surely_within(self.lanes, depth):
            lanes, last = self.lanes, self.columns - 1
            for vector in code.loop(self.vectors):
                columns = [code.let(least(first + vector * lanes + n, last)) for n in range(lanes)]
                for number in code.loop(ceil_div(depth, lanes)):
                    step = code.let(start_of(number, lanes, depth))
                    places = ([*position, (axes, step), ((-1,), column)] for column in columns)
                    for n, row in enumerate(transposed([code.load(matrix, at, lanes, axes) for at in places])):
                        into.memory.store(into.at + (step + n) * self.width + vector * lanes, row)
            return
        used = code.let(self.used(panel))
        for step in code.loop(depth):
            for _ in code.when(is_below(used, self.width)):
                for column in range(0, self.width, self.lanes):
                    into.memory.store(into.at + step * self.width + column, code.constant(0, self.lanes))
            for column, lanes in code.vectors(used):
                value = code.load(matrix, [*position, (axes, step), ((-1,), first + column)], lanes)
                into.memory.store(into.at + step * self.width + column, value)


@dataclass(frozen=True)
class Prefetch:
    """Spreads the fetching of the next block of weights over the tiles that use the present one."""

    block: int
    tiles: Index
    tile: Index
    usual_tiles: int


@dataclass(frozen=True)
class TileProduct:
    panels: Panels
    # These are the extent and the left operand's stride of each loop over the depth.
    depth: Sequence[tuple[Extent, Extent]]
    unroll: int = 1

    def write(
        self,
        left: Memory,
        rows: Sequence[Index],
        right: Place,
        sums: Place,
        row_stride: Extent,
        *,
        resumes: Index = 0,
        prefetch: Prefetch | None = None,
    ) -> None:
        """Stores the tile's sums, or adds to them if `resumes` is above 0. `rows` are offsets into `left`."""
        code, width, (*outer, (run, stride)) = left.code, self.panels.width, self.depth or [(1, 0)]
        lines, pace, ahead = 0, 0, right.at
        if prefetch and prefetch.usual_tiles > 1:
            lines = ceil_div(width, prefetch.usual_tiles * _FLOATS_IN_A_LINE)
            pace = code.let((prefetch.tiles + width - 1) // prefetch.tiles)
            ahead = right.at + prefetch.block + prefetch.tile * (prefetch.block // width) * pace
        together = math.gcd(run, self.unroll) if is_fixed(run) else 1
        kinds = left.kind, right.memory.kind, sums.memory.kind
        shape = len(rows), self.panels.lanes, self.panels.vectors
        subroutine = _TileSums(kinds, *shape, len(outer), together, stride if is_fixed(stride) else None, lines)
        pointers = [right, sums, Place(right.memory, ahead), *(Place(left, code.let(row)) for row in rows)]
        numbers = [run // together, stride, row_stride, pace, resumes, *(one for loop in outer for one in loop)]
        code.call(subroutine, pointers, numbers)


@dataclass(frozen=True)
class _TileSums:
    """As a function of its own, it has all registers to itself. Inside a large kernel, LLVM may spill its sums."""

    # These are the types of the left operand, the right one and the sums.
    kinds: tuple[str, str, str]
    height: int
    lanes: int
    vectors: int
    outer_loops: int
    # A pass of the innermost loop takes this many steps, which lie that far apart in a row if that is fixed.
    together: int
    stride: int | None
    prefetched_lines: int

    @property
    def parameters(self) -> tuple[Sequence[str], int]:
        left, right, sums = self.kinds
        return [right, sums, right, *[left] * self.height], 5 + 2 * self.outer_loops

    def write(self, code: Code, pointers: Sequence[Place], numbers: Sequence[Index]) -> None:
        (right, sums, ahead, *rows), (passes, stride, row_stride, pace, resumes, *outer) = pointers, numbers
        lanes, width, kind = self.lanes, self.lanes * self.vectors, self.kinds[0]
        places = [
            sums.at + row * row_stride + column for row in range(self.height) for column in range(0, width, lanes)
        ]
        totals = [Variable(code.constant(0, lanes, sums.memory.kind)) for _ in places]
        for _ in code.when(is_below(0, resumes)):
            for total, place in zip(totals, places, strict=True):
                total.value = sums.memory.load(place, lanes)
        stride = stride if self.stride is None else self.stride
        loops = [
            *zip(outer[::2], outer[1::2], strict=True),
            (passes, stride * self.together),
        ]
        for start, number in _passes(code, loops):
            for offset, step in ((start + n * stride, number * self.together + n) for n in range(self.together)):
                for line in range(self.prefetched_lines):
                    ahead.memory.prefetch(ahead.at + step * pace + line * _FLOATS_IN_A_LINE)
                weights = [right.memory.load(right.at + step * width + at, lanes) for at in range(0, width, lanes)]
                for first, row in zip(range(0, len(totals), self.vectors), rows, strict=True):
                    factor = row.memory.load(row.at + offset, IN_A_WORD[kind])
                    factor = (factor.bits_as("int32", 1) if factor.lanes > 1 else factor).widened(lanes)
                    for total, weight in zip(totals[first:], weights, strict=False):
                        total.value = _added(kind, total.value, factor, weight)
        for total, place in zip(totals, places, strict=True):
            sums.memory.store(place, total.value)


def _passes(
    code: Code, loops: Sequence[tuple[Index, Index]], offset: Index = 0, number: Index = 0
) -> Iterator[tuple[Index, Index]]:
    """Nests the loops, and gives the offset into a row of the left operand and the number of the pass."""
    if not loops:
        yield offset, number
        return
    extent, stride = loops[0]
    for index in code.loop(extent):
        yield from _passes(code, loops[1:], offset + index * stride, number * extent + index)


def _added(kind: str, total: Vector, factor: Vector, weight: Vector) -> Vector:
    return factor.times_plus(weight, total) if kind == "float32" else add_products(kind, total, factor, weight)
