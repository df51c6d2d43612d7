"""Writes two products with a softmax between them, a few rows at a time, so that the scores stay in the cache."""

import functools
import math
from dataclasses import dataclass

from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.graph.formulas import Formula
from lockstep_services.engines.tvm_lockstep.graph.sizes import (
    is_fixed,
    usual,
    usual_shape,
)
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.indices import (
    share,
)
from lockstep_services.engines.tvm_lockstep.kernels.pointwise import Epilogue
from lockstep_services.engines.tvm_lockstep.kernels.rows import Row
from lockstep_services.engines.tvm_lockstep.kernels.tiles import Panels, RowTiles, TileProduct
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Memory, Place, Vector
from lockstep_services.engines.tvm_lockstep.tiling import Tile, tile_costs


@dataclass(frozen=True)
class Attention:
    # These are [*heads, queries, depth], [*heads, depth, keys] and [*heads, keys, columns].
    queries: View
    keys: View
    values: View
    # This turns a row of scores into its weights.
    formula: Formula
    epilogue: Epilogue

    def _tiles(self, cpu: Cpu) -> tuple[Tile, Tile]:
        """Returns the tile of each product. Both have the same rows."""
        rows, depth, keys, columns = usual_shape((*self.queries.shape[-2:], *self.values.shape[-2:]))
        first, second = tile_costs(cpu, rows, keys), tile_costs(cpu, rows, columns)
        pairs = [(one, other) for one in first for other in second if one.rows == other.rows]
        return min(pairs, key=lambda pair: first[pair[0]] * depth + second[pair[1]] * keys)

    def write(self, code: Code) -> None:
        *heads, rows, depth = self.queries.shape
        (keys, columns), (tile, other_tile) = self.values.shape[-2:], self._tiles(code.cpu)
        by_key, by_column = Panels.of(keys, tile, code.cpu), Panels.of(columns, other_tile, code.cpu)
        tiles, row_axis, count = RowTiles(rows, tile.rows), (len(heads),), math.prod(heads)
        bands = min(
            code.cpu.threads // math.gcd(math.prod(filter(is_fixed, heads)), code.cpu.threads), usual(tiles.count)
        )
        length = by_key.count * by_key.width

        for task in code.tasks(count * bands, count * rows * keys * (depth + columns) // 8):
            head, band = [(range(len(heads)), code.let(task // bands))], task % bands if bands > 1 else 0
            packed_keys = _packed(code, self.keys, head, by_key)
            packed_values = _packed(code, self.values, head, by_column)
            scores, weights = code.scratch(tile.rows * length), code.scratch(tile.rows * length)
            sums, first = code.scratch(tile.rows * by_column.width), code.let(share(band, tiles.count, bands))
            for number in code.loop(share(band + 1, tiles.count, bands) - first):
                row, height = tiles.span(code, first + number)
                for numbers in tiles.variants(code, height):
                    for panel in code.loop(by_key.count):
                        TileProduct(by_key, [(depth, self.queries.strides[-1])]).write(
                            code[self.queries.storage],
                            [self.queries.at([*head, (row_axis, row + n)]) for n in numbers],
                            Place(packed_keys, panel * depth * by_key.width),
                            Place(scores, code.let(by_key.start(panel))),
                            length,
                        )
                for n in code.loop(height):
                    self._weigh(code, [*head, (row_axis, row + n)], Place(scores, n * length), weights)
                for panel in code.loop(by_column.count):
                    right = Place(packed_values, panel * keys * by_column.width)
                    for numbers in tiles.variants(code, height):
                        starts = [n * length for n in numbers]
                        TileProduct(by_column, [(keys, 1)]).write(weights, starts, right, Place(sums), by_column.width)
                    for n in code.loop(height):
                        for column, lanes in code.vectors(by_column.used(panel)):
                            place = [*head, (row_axis, row + n), ((-1,), by_column.start(panel) + column)]
                            self.epilogue.store(code, place, sums.load(n * by_column.width + column, lanes))

    def _weigh(self, code: Code, position: Position, scores: Place, weights: Memory) -> None:
        shape = (*self.queries.shape[:-1], self.keys.shape[-1])
        for lanes in code.widths(shape[-1]):
            last = (len(shape) - 1,)
            row = Row(code, self.formula, shape, position, last, last, lanes, functools.partial(_read, scores))
            for _, key, value in row.results():
                weights.store(scores.at + key, value)


def _read(row: Place, column: Index, lanes: int) -> Vector:
    return row.memory.load(row.at + column, lanes)


def _packed(code: Code, matrix: View, head: Position, panels: Panels) -> Memory:
    size, axis = matrix.shape[-2] * panels.width, len(matrix.shape) - 2
    memory = code.scratch(panels.count * size)
    for panel in code.loop(panels.count):
        panels.pack(code, matrix, head, range(axis, axis + 1), panel, Place(memory, panel * size))
    return memory
