"""Sums one tile of a matrix product in registers. Products, Winograd convolutions and attention all use it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, View
from lockstep_services.engines.tvm_lockstep.kernels.byte_products import add_products
from lockstep_services.engines.tvm_lockstep.kernels.code import Code, Memory, Variable, Vector, start_of
from lockstep_services.engines.tvm_lockstep.kernels.copies import transposed
from lockstep_services.engines.tvm_lockstep.tiling import Tile

_FLOATS_IN_A_LINE = 16
# An inner loop with no more steps than this is unrolled.
_SHORT_LOOP = 7


@dataclass(frozen=True)
class Panels:
    """Cuts the right operand's columns into panels, each of which is stored as [depth, width]."""

    columns: int
    lanes: int
    vectors: int

    @classmethod
    def of(cls, columns: int, tile: Tile, cpu: Cpu) -> "Panels":
        lanes = cpu.lanes_covering(columns)
        return cls(columns, lanes, math.ceil(min(tile.columns, columns) / lanes))

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def count(self) -> int:
        return math.ceil(self.columns / self.width)

    @property
    def used(self) -> int:
        """Returns the columns that a panel has. The rest of its width is zero."""
        return min(self.width, self.columns)

    def start(self, panel: Index) -> Index:
        return start_of(panel, self.used, self.columns)

    def packed(self, matrix: Array) -> Array:
        """Rearranges [..., depth, columns] into [..., panel, depth, width]."""
        result = np.zeros((*matrix.shape[:-2], self.count, matrix.shape[-2], self.width), matrix.dtype)
        for panel in range(self.count):
            result[..., panel, :, : self.used] = matrix[..., self.start(panel) : self.start(panel) + self.used]
        return result

    def pack(self, code: Code, matrix: View, position: Position, axes: range, panel: Index, into: "Place") -> None:
        """Does that for one panel of an operand that is only known at run time. `axes` are those of the depth."""
        depth, first = math.prod(matrix.shape[axis] for axis in axes), code.let(self.start(panel))
        if matrix.runs(axes) == [(depth, 1)] and min(depth, self.used) >= self.lanes and self.used == self.width:
            for column, lanes in code.vectors(self.used):
                for number in code.loop(math.ceil(depth / lanes)):
                    step = code.let(start_of(number, lanes, depth))
                    places = ([*position, (axes, step), ((-1,), first + column + n)] for n in range(lanes))
                    for n, row in enumerate(transposed([code.load(matrix, at, lanes, axes) for at in places])):
                        into.memory.store(into.at + (step + n) * self.width + column, row)
            return
        for step in code.loop(depth):
            if self.used < self.width:
                into.memory.store(into.at + (step + 1) * self.width - self.lanes, code.constant(0, self.lanes))
            for column, lanes in code.vectors(self.used):
                value = code.load(matrix, [*position, (axes, step), ((-1,), first + column)], lanes)
                into.memory.store(into.at + step * self.width + column, value)


@dataclass(frozen=True)
class Place:
    memory: Memory
    at: Index = 0


@dataclass(frozen=True)
class Prefetch:
    """Spreads the fetching of the next block of weights over the tiles that use the present one."""

    block: int
    tiles: int
    tile: Index


@dataclass(frozen=True)
class TileProduct:
    panels: Panels
    # These are the extent and the left operand's stride of each loop over the depth.
    depth: Sequence[tuple[int, int]]
    unroll: int = 1
    # This names the way to multiply bytes. It is empty for floats.
    method: str = ""

    def write(
        self,
        left: Memory,
        rows: Sequence[Index],
        right: Place,
        sums: Place,
        row_stride: int,
        *,
        resumes: Index = False,
        prefetch: Prefetch | None = None,
    ) -> None:
        """Stores the tile's sums. `rows` are offsets into `left`. If it `resumes`, it adds to those that are there."""
        code, lanes, width = left.code, self.panels.lanes, self.panels.width
        rows, first = [code.let(row) for row in rows], code.let(right.at)
        places = [row * row_stride + column for row in range(len(rows)) for column in range(0, width, lanes)]
        totals = [Variable(code.constant(0, lanes, sums.memory.kind)) for _ in places]
        for _ in code.when(resumes):
            for total, place in zip(totals, places, strict=True):
                total.value = sums.memory.load(sums.at + place, lanes)
        for offset, step in self._steps(code, self.depth):
            if prefetch and prefetch.tiles > 1:
                share = math.ceil(width / prefetch.tiles)
                ahead = first + prefetch.block + (prefetch.tile * (prefetch.block // width) + step) * share
                for line in range(0, share, _FLOATS_IN_A_LINE):
                    right.memory.prefetch(ahead + line)
            weights = [right.memory.load(first + step * width + column, lanes) for column in range(0, width, lanes)]
            for number, row in enumerate(rows):
                factor = left.load(row + offset, 4).bits_as("int32", 1) if self.method else left.load(row + offset)
                for total, weight in zip(totals[number * len(weights) :], weights, strict=False):
                    total.value = self._added(total.value, factor.widened(lanes), weight)
        for total, place in zip(totals, places, strict=True):
            sums.memory.store(sums.at + place, total.value)

    def _added(self, total: Vector, factor: Vector, weight: Vector) -> Vector:
        return add_products(self.method, total, factor, weight) if self.method else factor.times_plus(weight, total)

    def _steps(self, code: Code, loops: Sequence[tuple[int, int]]) -> Iterator[tuple[Index, Index]]:
        """Loops over the depth, and gives the offset into a row of the left operand and the number of the step."""
        (extent, stride), *inner = loops or [(1, 0)]
        together = 1 if inner else extent if extent <= _SHORT_LOOP else math.gcd(extent, self.unroll)
        for group in code.loop(extent // together):
            for index in (group * together + number for number in range(together)):
                for offset, step in self._steps(code, inner) if inner else [(0, 0)]:
                    yield index * stride + offset, index * math.prod(size for size, _ in inner) + step
