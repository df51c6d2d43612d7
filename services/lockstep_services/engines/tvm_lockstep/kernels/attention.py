"""Writes two products with a softmax between them, a few rows at a time, so that the scores stay in the cache."""

import functools
import math
from dataclasses import dataclass

from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.graph.formulas import Formula
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code, Memory, Vector, least, start_of
from lockstep_services.engines.tvm_lockstep.kernels.pointwise import Epilogue
from lockstep_services.engines.tvm_lockstep.kernels.rows import Row
from lockstep_services.engines.tvm_lockstep.kernels.tiles import Panels, Place, TileProduct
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
        rows, (depth, keys), columns = self.queries.shape[-2], self.keys.shape[-2:], self.values.shape[-1]
        first, second = tile_costs(cpu, rows, keys), tile_costs(cpu, rows, columns)
        pairs = [(one, other) for one in first for other in second if one.rows == other.rows]
        return min(pairs, key=lambda pair: first[pair[0]] * depth + second[pair[1]] * keys)

    def write(self, code: Code) -> None:
        *heads, rows, depth = self.queries.shape
        (keys, columns), (tile, other_tile) = self.values.shape[-2:], self._tiles(code.cpu)
        by_key, by_column = Panels.of(keys, tile, code.cpu), Panels.of(columns, other_tile, code.cpu)
        height, tiles, row_axis = tile.rows, math.ceil(rows / tile.rows), (len(heads),)
        bands = min(code.cpu.threads // math.gcd(math.prod(heads), code.cpu.threads), tiles)
        each, length = math.ceil(tiles / bands), max(by_key.width, math.ceil(keys / by_key.lanes) * by_key.lanes)

        for task in code.tasks(math.prod(heads) * bands, math.prod(heads) * rows * keys * (depth + columns) // 8):
            head, first = [(range(len(heads)), code.let(task // bands))], code.let(task % bands * each)
            packed_keys = _packed(code, self.keys, head, by_key)
            packed_values = _packed(code, self.values, head, by_column)
            scores, weights = code.scratch(height * length), code.scratch(height * length)
            sums = code.scratch(height * by_column.width)
            for number in code.loop(least(each, tiles - first)):
                row = code.let(start_of(first + number, height, rows))
                for panel in code.loop(by_key.count):
                    TileProduct(by_key, [(depth, self.queries.strides[-1])]).write(
                        code[self.queries.storage],
                        [self.queries.at([*head, (row_axis, row + n)]) for n in range(height)],
                        Place(packed_keys, panel * depth * by_key.width),
                        Place(scores, code.let(by_key.start(panel))),
                        length,
                    )
                for n in code.loop(height):
                    self._weigh(code, [*head, (row_axis, row + n)], Place(scores, n * length), weights)
                for panel in code.loop(by_column.count):
                    right = Place(packed_values, panel * keys * by_column.width)
                    starts = range(0, height * length, length)
                    TileProduct(by_column, [(keys, 1)]).write(weights, starts, right, Place(sums), by_column.width)
                    for n in code.loop(height):
                        for column, lanes in code.vectors(by_column.used):
                            place = [*head, (row_axis, row + n), ((-1,), by_column.start(panel) + column)]
                            self.epilogue.store(code, place, sums.load(n * by_column.width + column, lanes))

    def _weigh(self, code: Code, position: Position, scores: Place, weights: Memory) -> None:
        shape = (*self.queries.shape[:-1], self.keys.shape[-1])
        last, lanes = (len(shape) - 1,), code.cpu.lanes_within(shape[-1])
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
