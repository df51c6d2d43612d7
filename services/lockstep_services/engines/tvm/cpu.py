"""Describes a CPU for the kernels, and derives tile sizes from it."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

# The rules count on a second-level cache of this size for each core.
CACHE_BYTES = 1 << 19
# This is a multiply-add's latency times the two units that run them. Fewer accumulators leave the units waiting.
_ACCUMULATORS_TO_HIDE_LATENCY = 8
# Each row of a tile may need an address register.
_MAX_ROWS = 8
_MAX_VECTORS = 8


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if number % divisor == 0)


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


@dataclass(frozen=True)
class Cpu:
    """Holds what the kernels need to know about a CPU."""

    target: Any
    # A vector register holds this many float32 elements.
    lanes: int
    registers: int
    threads: int
    # This is `vnni`, `pairs` for the older instructions that multiply bytes, or empty if it has neither.
    byte_products: str = ""

    @classmethod
    def from_features(cls, features: Collection[str], target: Any, threads: int) -> "Cpu":
        """Takes the features by the names that Linux gives them."""
        if "avx512f" in features:
            products = "vnni" if "avx512_vnni" in features else "pairs" if "avx512bw" in features else ""
            return cls(target, 16, 32, threads, products)
        if "avx" in features:
            return cls(target, 8, 16, threads, "vnni" if "avx_vnni" in features else "pairs" * ("avx2" in features))
        return cls(target, 4, 32 if "asimd" in features else 16, threads)

    def lanes_within(self, extent: int) -> int:
        """Returns the widest vector that fits in an axis. LLVM keeps any width but a power of two in memory."""
        return min(self.lanes, 1 << (extent.bit_length() - 1))

    def lanes_covering(self, extent: int) -> int:
        return min(self.lanes, max(1 << (extent - 1).bit_length(), 4))

    def tile_costs(self, rows: int, columns: int) -> dict[Tile, float]:
        """Returns each tile for a rows × columns product, with the time of one step of the sum, in multiply-adds."""
        lanes, costs = self.lanes_covering(columns), {}
        for vectors in range(1, min(math.ceil(columns / lanes), _MAX_VECTORS) + 1):
            for height in range(1, min(rows, _MAX_ROWS, (self.registers - vectors - 1) // vectors) + 1):
                # Loads overlap the arithmetic only in part, and the weights' come from the second cache.
                step = max(height * vectors, _ACCUMULATORS_TO_HIDE_LATENCY) + 0.25 * height + 0.75 * vectors
                count = math.ceil(rows / height) * math.ceil(columns / (vectors * lanes))
                costs[Tile(height, vectors * lanes)] = count * step
        return costs
