"""Writes matrix products. A convolution is one too, whose left operand is a view of the image's windows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lockstep_services.engines.tvm.cpu import CACHE_BYTES, Cpu, largest_divisor
from lockstep_services.engines.tvm_lockstep.graph.nodes import FEW_ROWS, Contraction
from lockstep_services.engines.tvm_lockstep.graph.sizes import (
    Extent,
    ceil_div,
    is_fixed,
    usual,
    usual_shape,
)
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, View, compact
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.dot_products import IN_A_WORD, in_words
from lockstep_services.engines.tvm_lockstep.kernels.indices import (
    share,
)
from lockstep_services.engines.tvm_lockstep.kernels.narrow_weights import NarrowWeights
from lockstep_services.engines.tvm_lockstep.kernels.pointwise import Epilogue
from lockstep_services.engines.tvm_lockstep.kernels.tiles import Panels, Prefetch, RowTiles, TileProduct
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Memory, Place, Vector
from lockstep_services.engines.tvm_lockstep.tiling import Tile

Loops = list[tuple[Extent, Extent]]

# One block of a panel takes at most this much of the cache, while the rows stream past it.
_BLOCK_BYTES = 1 << 17
# With few weights, a band is so short that its rows stay in the first cache for every panel.
_SHORT_BAND_BYTES = 1 << 14
_MOST_ROWS_IN_A_BAND = 256


@dataclass(frozen=True)
class ZeroPoint:
    """The zero point of a product's codes is taken off afterwards, times the sum of each column's weights."""

    value: View
    column_sums: View


def _blocks(loops: Loops, most_steps: int) -> tuple[Loops, Loops]:
    """Splits the loops over the depth into those over its blocks and those within a block."""
    if not is_fixed(*(extent for extent, _ in loops)):
        return [], loops
    for level, (extent, stride) in reversed(list(enumerate(loops))):
        if (inner := math.prod(size for size, _ in loops[level + 1 :])) * extent > most_steps:
            part = largest_divisor(extent, most_steps // inner)
            if part * inner < most_steps // 8:
                return loops[:level], loops[level:]
            return [*loops[:level], (extent // part, stride * part)], [(part, stride), *loops[level + 1 :]]
    return [], loops


@dataclass(frozen=True)
class Product:
    # This is [*batch, *rows, *depth].
    left: View
    # Constants are packed as [*batch, panel, depth, width]. Any other view is [*batch, *depth, columns].
    right: View | NarrowWeights
    batch_axes: int
    tile: Tile
    panels: Panels
    is_packed: bool
    epilogue: Epilogue
    zero: ZeroPoint | None = None

    @classmethod
    def of(cls, what: Contraction, operands: list[View], epilogue: Epilogue, cpu: Cpu) -> "Product":
        left, right, *others = operands
        *outer, columns = epilogue.result.shape
        tile, panels = what.tile, Panels.of(columns, what.tile, cpu)
        if what.kind == "narrow_matmul":
            return cls(left, NarrowWeights.of(panels, right, *others), 0, tile, panels, False, epilogue)
        batch, depth = tuple(outer[: what.batch_axes]), left.shape[len(left.shape) - what.depth_axes :]
        is_constant = right.storage.values is not None and is_fixed(right.offset, *right.shape)
        left, right = left.broadcast((*outer, *depth)), right.broadcast((*batch, *depth, columns))
        # The depth is walked in the order in which the left operand has it in memory.
        order = sorted(range(len(depth)), key=lambda axis: -abs(usual(left.strides[len(outer) + axis])))
        left = left.permuted([*range(len(outer)), *(len(outer) + axis for axis in order)])
        right = right.permuted([*range(len(batch)), *(len(batch) + axis for axis in order), len(right.shape) - 1])
        found = cls(left, right, len(batch), tile, panels, is_constant, epilogue)
        if not is_constant:
            return found
        once = tuple(size if stride else 1 for size, stride in zip(batch, right.strides, strict=False))
        weights = replace(right, shape=(*once, *right.shape[len(batch) :])).numpy().reshape(*once, -1, columns)
        if others:
            sums = View.of(compact(weights.sum(-2, dtype=np.int32))).broadcast((*batch, columns))
            found = replace(found, zero=ZeroPoint(others[0], sums))
        if left.storage.dtype != "float32":
            weights = in_words(weights, found._depth_runs[-1][0], left.storage.dtype)
        packed = View.of(panels.packed(weights))
        return replace(found, right=packed.broadcast((*batch, *packed.shape[-3:])))

    @property
    def _row_axes(self) -> range:
        return range(self.batch_axes, len(self.epilogue.result.shape) - 1)

    @property
    def _is_interleaved(self) -> bool:
        """Says whether the batch lies within each row, as a convolution's groups do. A band then meets all of it."""
        strides = usual_shape(self.left.strides)
        of_rows = [abs(strides[axis]) for axis in self._row_axes if self.left.shape[axis] != 1]
        return self.is_packed and 0 < max(map(abs, strides[: self.batch_axes]), default=0) < min(of_rows, default=0)

    @property
    def _depth_runs(self) -> Loops:
        runs = self.left.runs(range(self._row_axes.stop, len(self.left.shape)))
        is_scattered = not runs or (self.left.storage.dtype != "float32" and runs[-1][1] != 1)
        return [*runs, (1, 1)] if is_scattered else runs

    def _bands(self, tiles: RowTiles, depth: int, others: int, threads: int) -> tuple[Extent, int]:
        """Returns the number of bands of rows, and the most tiles in one. A band meets every panel before the next."""
        has_few_weights = self.is_packed and 4 * depth * self.panels.columns <= CACHE_BYTES // 2
        size = self.tile.band_kb << 10 or (_SHORT_BAND_BYTES if has_few_weights else 2 * CACHE_BYTES)
        most = max(min(size // (4 * min(depth, 1024)), _MOST_ROWS_IN_A_BAND) // tiles.tallest, 1)
        if not is_fixed(tiles.count):
            # Few panels would not divide evenly among the threads.
            together = threads // math.gcd(others, threads) if others < 8 * threads else 1
            return ceil_div(tiles.count, most * together) * together, most
        fewest = ceil_div(tiles.count, most)

        def time(bands: int) -> float:
            return float(math.ceil(bands * others / threads) * (tiles.count / bands + 0.5))

        bands = min(range(fewest, min(fewest + threads, tiles.count + 1)), key=time)
        return bands, ceil_div(tiles.count, bands)

    def write(self, code: Code) -> None:
        rows = math.prod(self.epilogue.result.shape[self.batch_axes : -1])
        if isinstance(self.right, NarrowWeights) and is_fixed(rows) and rows <= FEW_ROWS:
            self._write_few_rows(code, self.right, rows)
        else:
            self._write_tiles(code, rows)

    def _write_few_rows(self, code: Code, weights: NarrowWeights, rows: int) -> None:
        starts, sums = (
            [self.left.at([(self._row_axes, row)]) for row in range(rows)],
            code.scratch(rows * self.panels.width),
        )
        for panel in code.tasks(self.panels.count, self.left.shape[-1] * self.panels.columns // 4):
            weights.multiply(code[self.left.storage], starts, self.left.strides[-1], panel, sums)
            self._finish(code, Place(sums), [], 0, rows, panel)

    def _write_tiles(self, code: Code, rows: Extent) -> None:
        panels, shape, step = self.panels, self.epilogue.result.shape, IN_A_WORD[self.left.storage.dtype]
        *outer, (run, stride) = self._depth_runs
        loops, tiles = [*outer, (ceil_div(run, step), stride * step)], RowTiles(rows, self.tile.rows)
        batches, depth = math.prod(shape[: self.batch_axes]), math.prod(extent for extent, _ in loops)
        bands, most_tiles = self._bands(tiles, usual(depth), usual(batches * panels.count), code.cpu.threads)
        over_blocks, within = _blocks(loops, _BLOCK_BYTES // (4 * panels.width))
        steps, blocks = (math.prod(extent for extent, _ in part) for part in (within, over_blocks))
        size, product = tiles.tallest * panels.width, TileProduct(panels, within, self.tile.unroll)
        is_streamed = self.is_packed and 4 * depth * panels.columns > CACHE_BYTES // 2
        starts = View(self.left.storage, *map(tuple, zip((1, 0), *over_blocks, strict=True)))

        for task in code.tasks(batches * bands * panels.count, math.prod(shape) * (depth + 8) // 8):
            panel, rest = code.let(task % panels.count), task // panels.count
            item, band = (rest % batches, rest // batches) if self._is_interleaved else (rest // bands, rest % bands)
            batch, band = [(range(self.batch_axes), code.let(item))], code.let(band)
            right, first = self._panel(code, batch, panel, depth), code.let(share(band, tiles.count, bands))
            count = (
                code.let(share(band + 1, tiles.count, bands) - first)
                if tiles.count != bands * most_tiles
                else most_tiles
            )
            sums = code.scratch(size * (most_tiles if blocks > 1 else 1), "int32" if self.zero else "float32")
            for block in code.loop(blocks):
                offset = code.let(starts.at([(range(len(starts.shape)), block)]))
                for tile in code.loop(count):
                    (row, height), place = tiles.span(code, first + tile), tile * size if blocks > 1 else 0
                    ahead = Prefetch(steps * panels.width, count, tile, usual(tiles.count) // usual(bands))
                    for numbers in tiles.variants(code, height):
                        product.write(
                            code[self.left.storage],
                            [self.left.at([*batch, (self._row_axes, row + n)]) + offset for n in numbers],
                            Place(right.memory, right.at + block * steps * panels.width),
                            Place(sums, place),
                            panels.width,
                            resumes=block,
                            prefetch=ahead if is_streamed else None,
                        )
                    for _ in code.when(block > blocks - 2):
                        self._finish(code, Place(sums, place), batch, row, height, panel)

    def _panel(self, code: Code, batch: Position, panel: Index, depth: Extent) -> Place:
        if isinstance(self.right, View) and self.is_packed:
            return Place(code[self.right.storage], self.right.at([*batch, ((self.batch_axes,), panel)]))
        place = Place(code.scratch(depth * self.panels.width))
        if isinstance(self.right, NarrowWeights):
            self.right.unpack(code, panel, place)
        else:
            self.panels.pack(code, self.right, batch, range(self.batch_axes, len(self.right.shape) - 1), panel, place)
        return place

    def _finish(self, code: Code, sums: Place, batch: Position, row: Index, height: Index, panel: Index) -> None:
        first, used = code.let(self.panels.start(panel)), code.let(self.panels.used(panel))
        for columns, lanes in code.vector_pairs(used):

            def results(
                number: Index, columns: list[Index] = columns, lanes: int = lanes
            ) -> list[tuple[Position, Vector]]:
                places = [[*batch, ((-1,), first + x), (self._row_axes, row + number)] for x in columns]
                values = (sums.memory.load(sums.at + number * self.panels.width + x, lanes) for x in columns)
                return [(at, self._in_float(value, at[:-1])) for at, value in zip(places, values, strict=True)]

            self.epilogue.store_each(code, height, results)

    def _in_float(self, value: Vector, place: Position) -> Vector:
        if not self.zero:
            return value
        code, sums = value.code, self.zero.column_sums
        totals: Memory = code[sums.storage]
        zero: Vector = code.load(self.zero.value, [], along=()).cast("int32")
        return (value - totals.load(sums.at(place), value.lanes, sums.step((-1,))) * zero).cast("float32")
