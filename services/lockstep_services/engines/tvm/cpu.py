"""Describes a CPU for the schedules, and derives tile sizes from it."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

# This is a multiply-add's latency times the two units that run them. Fewer accumulators leave the units waiting.
_ACCUMULATORS_TO_HIDE_LATENCY = 8
# Each row of a tile needs an address register.
_MAX_ROWS = 8
# The tuner tries the tiles that cost at most this many times the best, by the rules' reckoning.
_MAX_COST_RATIO = 1.6
_BANDS_KB = (0, 1, 64, 256, 4096)
_UNROLLS = (1, 2, 4)


@dataclass(frozen=True)
class Tile:
    """Describes the block of a product's result that is accumulated in registers."""

    rows: int
    columns: int
    # This much of the left operand is used with one panel of the right before the next. 0 leaves it to the rules.
    band_kb: int = 0
    # One pass of the inner loop does this many steps of the sum.
    unroll: int = 1


@dataclass(frozen=True)
class Cpu:
    """Holds what the schedules need to know about a CPU."""

    target: Any
    # A vector register holds this many float32 elements.
    lanes: int
    registers: int
    threads: int

    @classmethod
    def from_features(cls, features: Collection[str], target: Any, threads: int) -> "Cpu":
        if "avx512f" in features:
            return cls(target, lanes=16, registers=32, threads=threads)
        if "avx" in features:
            return cls(target, lanes=8, registers=16, threads=threads)
        return cls(target, lanes=4, registers=32 if "asimd" in features else 16, threads=threads)

    def vector_width(self, extent: int) -> int:
        """Returns the widest native vector that divides a loop. LLVM keeps any other width in memory."""
        return math.gcd(extent, self.lanes)

    def tiles(self, rows: int, columns: int, *, must_divide: bool) -> list[Tile]:
        """Returns the register tiles for a rows × columns product, with those that take the fewest cycles first."""
        widths = [
            width
            for width in range(1, 5 * self.lanes + 1)
            if columns % width == 0 or (width % self.lanes == 0 and not must_divide)
        ]
        heights = range(1, min(rows, _MAX_ROWS) + 1)
        costs = {Tile(h, w): self._cost(Tile(h, w), rows, columns) for w in widths for h in heights}
        limit = _MAX_COST_RATIO * min(costs.values())
        return sorted((tile for tile, cost in costs.items() if cost <= limit), key=costs.__getitem__)

    def _cost(self, tile: Tile, rows: int, columns: int) -> float:
        vectors = tile.columns // self.vector_width(tile.columns)
        accumulators = tile.rows * vectors
        if accumulators + vectors + 1 > self.registers:
            return math.inf
        # Loads overlap the arithmetic only in part, and the weights' come from the second cache.
        step = max(accumulators, _ACCUMULATORS_TO_HIDE_LATENCY) + 0.25 * tile.rows + 0.75 * vectors
        # A partial last tile makes the epilogue scalar.
        penalty = 1.3 if columns % tile.columns else 1.0
        return math.ceil(rows / tile.rows) * math.ceil(columns / tile.columns) * step * penalty


def variations(tiles: list[Tile]) -> list[Tile]:
    """Returns the tiles that a tuner may try. Every size comes before any other band or unrolling."""
    settings = itertools.product(_BANDS_KB, _UNROLLS, tiles)
    return [replace(tile, band_kb=band_kb, unroll=unroll) for band_kb, unroll, tile in settings]
