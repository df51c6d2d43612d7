"""Derives the tile sizes of a product from the CPU."""

import math
from dataclasses import dataclass

from lockstep_services.engines.tvm.cpu import Cpu

# This is a multiply-add's latency times the two units that run them. Fewer accumulators leave the units waiting.
_ACCUMULATORS_TO_HIDE_LATENCY = 8
# Each row of a tile may need an address register.
_MAX_ROWS = 8
_MAX_VECTORS = 8


@dataclass(frozen=True, order=True)
class Tile:
    """Describes the block of a product's result that is accumulated in registers, and how the blocks are walked."""

    rows: int
    columns: int
    # This much of the left operand is used with one panel of the right before the next. 0 leaves it to the rules.
    band_kb: int = 0
    # One pass of the inner loop does this many steps of the sum.
    unroll: int = 1
    # This is `winograd2` or `winograd4`, or empty for the usual sum.
    algorithm: str = ""


def tile_costs(cpu: Cpu, rows: int, columns: int) -> dict[Tile, float]:
    """Returns each tile for a rows × columns product, with the time of one step of the sum, in multiply-adds."""
    lanes = cpu.lanes_covering(columns)
    costs = {}
    for vectors in range(1, min(math.ceil(columns / lanes), _MAX_VECTORS) + 1):
        for height in range(1, min(rows, _MAX_ROWS, (cpu.registers - vectors - 1) // vectors) + 1):
            # Loads overlap the arithmetic only in part, and the weights' come from the second cache.
            tiles = math.ceil(rows / height)
            step = max(rows / tiles * vectors, _ACCUMULATORS_TO_HIDE_LATENCY) + 0.25 * rows / tiles + 0.75 * vectors
            costs[Tile(height, vectors * lanes)] = tiles * math.ceil(columns / (vectors * lanes)) * step
    return costs
