"""Writes matrix products. A convolution is one too, whose left operand is a view of the image's windows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lockstep_services.engines.tvm.cpu import CACHE_BYTES, Cpu, largest_divisor
from lockstep_services.engines.tvm_lockstep.graph.nodes import Contraction
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, View, compact
from lockstep_services.engines.tvm_lockstep.kernels import byte_products
from lockstep_services.engines.tvm_lockstep.kernels.code import Code, Memory, Vector, start_of
from lockstep_services.engines.tvm_lockstep.kernels.pointwise import Epilogue
from lockstep_services.engines.tvm_lockstep.kernels.tiles import Panels, Place, Prefetch, TileProduct
from lockstep_services.engines.tvm_lockstep.tiling import Tile

Loops = list[tuple[int, int]]

# One block of a panel takes at most this much of the cache, while the rows stream past it.
_BLOCK_BYTES = 1 << 17
# With few weights, a band is so short that its rows stay in the first cache for every panel.
_SHORT_BAND_BYTES = 1 << 14
_MOST_ROWS_IN_A_BAND = 256
# The square of this must fit in an index.
_MOST_BANDS = 1 << 14


@dataclass(frozen=True)
class Bytes:
    """Describes a product of unsigned codes and signed weights."""

    method: str
    # The codes' zero point is taken off afterwards, times the sum of each column's weights.
    zero: View
    column_sums: View


def _blocks(loops: Loops, most_steps: int) -> tuple[Loops, Loops]:
    """Splits the loops over the depth into those over its blocks and those within a block."""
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
    # Constants are packed as [*batch, panel, depth, width]. Anything else is [*batch, *depth, columns].
    right: View
    batch_axes: int
    tile: Tile
    panels: Panels
    is_packed: bool
    epilogue: Epilogue
    bytes: Bytes | None = None

    @classmethod
    def of(cls, what: Contraction, operands: list[View], epilogue: Epilogue, cpu: Cpu) -> "Product":
        left, right, *zero = operands
        *outer, columns = epilogue.result.shape
        batch, depth = tuple(outer[: what.batch_axes]), left.shape[len(left.shape) - what.depth_axes :]
        left, right = left.broadcast((*outer, *depth)), right.broadcast((*batch, *depth, columns))
        # The depth is walked in the order in which the left operand has it in memory.
        order = sorted(range(len(depth)), key=lambda axis: -abs(left.strides[len(outer) + axis]))
        left = left.permuted([*range(len(outer)), *(len(outer) + axis for axis in order)])
        right = right.permuted([*range(len(batch)), *(len(batch) + axis for axis in order), len(right.shape) - 1])
        tile, panels = what.tile, Panels.of(columns, what.tile, cpu)
        found = cls(left, right, len(batch), tile, panels, right.storage.values is not None, epilogue)
        if not found.is_packed:
            return found
        weights = right.numpy()[tuple(slice(None) if stride else slice(1) for stride in right.strides[: len(batch)])]
        weights = weights.reshape(*weights.shape[: len(batch)], -1, columns)
        if zero:
            sums = View.of(compact(weights.sum(-2, dtype=np.int32))).broadcast((*batch, columns))
            weights = byte_products.in_words(weights, found._depth_loops(in_words=False)[-1][0])
            found = replace(found, bytes=Bytes(byte_products.method_for(cpu, weights), zero[0], sums))
        packed = View.of(panels.packed(weights))
        return replace(found, right=packed.broadcast((*batch, *packed.shape[-3:])))

    @property
    def _row_axes(self) -> range:
        return range(self.batch_axes, len(self.epilogue.result.shape) - 1)

    @property
    def _is_interleaved(self) -> bool:
        """Says whether the batch lies within each row, as a convolution's groups do. A band then meets all of it."""
        strides = self.left.strides
        of_rows = [abs(strides[axis]) for axis in self._row_axes if self.left.shape[axis] > 1]
        return self.is_packed and 0 < max(map(abs, strides[: self.batch_axes]), default=0) < min(of_rows, default=0)

    def _depth_loops(self, *, in_words: bool) -> Loops:
        loops = self.left.runs(range(self._row_axes.stop, len(self.left.shape)))
        if not loops or (self.left.storage.dtype == "uint8" and loops[-1][1] != 1):
            loops.append((1, 1))
        return [*loops[:-1], (math.ceil(loops[-1][0] / 4), 4)] if in_words else loops

    def _bands(self, tiles: int, height: int, depth: int, others: int, threads: int) -> int:
        """Returns the number of bands of rows. A band meets every panel before the next band begins."""
        has_few_weights = self.is_packed and 4 * depth * self.panels.columns <= CACHE_BYTES // 2
        size = self.tile.band_kb << 10 or (_SHORT_BAND_BYTES if has_few_weights else 2 * CACHE_BYTES)
        rows = min(size // (4 * min(depth, 1024)), _MOST_ROWS_IN_A_BAND)
        fewest = min(math.ceil(tiles / max(rows // height, 1)), _MOST_BANDS)

        def time(bands: int) -> float:
            return math.ceil(bands * others / threads) * (tiles / bands + 0.5)

        return min(range(fewest, min(fewest + threads, tiles + 1)), key=time)

    def write(self, code: Code) -> None:
        panels, shape, loops = self.panels, self.epilogue.result.shape, self._depth_loops(in_words=bool(self.bytes))
        batches, rows = math.prod(shape[: self.batch_axes]), math.prod(shape[self.batch_axes : -1])
        height, depth = min(self.tile.rows, rows), math.prod(extent for extent, _ in loops)
        tiles = math.ceil(rows / height)
        bands = self._bands(tiles, height, depth, batches * panels.count, code.cpu.threads)
        over_blocks, within = _blocks(loops, _BLOCK_BYTES // (4 * panels.width))
        steps, most_tiles = math.prod(extent for extent, _ in within), math.ceil(tiles / bands)
        blocks, size = depth // steps, height * panels.width
        product = TileProduct(panels, within, self.tile.unroll, self.bytes.method if self.bytes else "")
        is_streamed = self.is_packed and 4 * depth * panels.columns > CACHE_BYTES // 2
        starts = View(self.left.storage, *map(tuple, zip((1, 0), *over_blocks, strict=True)))  # type: ignore[arg-type]

        for task in code.tasks(batches * bands * panels.count, math.prod(shape) * (depth + 8) // 8):
            panel, rest = code.let(task % panels.count), task // panels.count
            item, band = (rest % batches, rest // batches) if self._is_interleaved else (rest // bands, rest % bands)
            batch, band = [(range(self.batch_axes), code.let(item))], code.let(band)
            right, first = self._panel(code, batch, panel, depth), code.let(_share(band, tiles, bands))
            sums = code.scratch(size * (most_tiles if blocks > 1 else 1), "int32" if self.bytes else "float32")
            for block in code.loop(blocks):
                offset = code.let(starts.at([(range(len(starts.shape)), block)]))
                for tile in code.loop(_share(band + 1, tiles, bands) - first if tiles % bands else most_tiles):
                    row, place = code.let(start_of(first + tile, height, rows)), tile * size if blocks > 1 else 0
                    product.write(
                        code[self.left.storage],
                        [self.left.at([*batch, (self._row_axes, row + n)]) + offset for n in range(height)],
                        Place(right.memory, right.at + block * steps * panels.width),
                        Place(sums, place),
                        panels.width,
                        resumes=block > 0,
                        prefetch=Prefetch(steps * panels.width, tiles // bands, tile) if is_streamed else None,
                    )
                    for _ in code.when(block > blocks - 2):
                        self._finish(code, Place(sums, place), batch, row, height, code.let(panels.start(panel)))

    def _panel(self, code: Code, batch: Position, panel: Index, depth: int) -> Place:
        if self.is_packed:
            return Place(code[self.right.storage], self.right.at([*batch, ((self.batch_axes,), panel)]))
        place = Place(code.scratch(depth * self.panels.width))
        self.panels.pack(code, self.right, batch, range(self.batch_axes, len(self.right.shape) - 1), panel, place)
        return place

    def _finish(self, code: Code, sums: Place, batch: Position, row: Index, height: int, first: Index) -> None:
        for number in code.loop(height):
            for column, lanes in code.vectors(self.panels.used):
                place = [*batch, ((-1,), first + column)]
                value = sums.memory.load(sums.at + number * self.panels.width + column, lanes)
                self.epilogue.store(code, [*place, (self._row_axes, row + number)], self._in_float(value, place))

    def _in_float(self, value: Vector, place: Position) -> Vector:
        if not self.bytes:
            return value
        code, sums = value.code, self.bytes.column_sums
        totals: Memory = code[sums.storage]
        zero = code.load(self.bytes.zero, [], along=()).cast("int32")
        return (value - totals.load(sums.at(place), value.lanes, sums.step((-1,))) * zero).cast("float32")


def _share(band: Index, tiles: int, bands: int) -> Index:
    """Returns the first tile of a band. The tiles that are left over are spread evenly."""
    return band * (tiles // bands) + band * (tiles % bands) // bands
