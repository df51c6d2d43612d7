"""Describes a CPU for those who write or schedule loops for it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

# The rules count on a second-level cache of this size for each core.
CACHE_BYTES = 1 << 19
# Below this many operations, waking the other threads costs more than it saves.
MIN_PARALLEL_WORK = 1 << 14


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if number % divisor == 0)


@dataclass(frozen=True)
class Cpu:
    """Holds what the kernels need to know about a CPU."""

    target: Any
    # A vector register holds this many float32 elements.
    lanes: int
    registers: int
    threads: int
    # This is `vnni`, `pairs` if it multiplies pairs of 16-bit integers at least, or else empty.
    byte_products: str = ""
    has_bfloat_products: bool = False

    @classmethod
    def from_features(cls, features: Collection[str], target: Any, threads: int) -> "Cpu":
        """Takes the features by the names that Linux gives them."""
        if "avx512f" in features:
            products = "vnni" if "avx512_vnni" in features else "pairs" if "avx512bw" in features else ""
            return cls(target, 16, 32, threads, products, "avx512_bf16" in features)
        if "avx" in features:
            return cls(target, 8, 16, threads, "vnni" if "avx_vnni" in features else "pairs" * ("avx2" in features))
        return cls(target, 4, 32 if "asimd" in features else 16, threads)

    def lanes_within(self, extent: int) -> int:
        """Returns the widest vector that fits in an axis. LLVM keeps any width but a power of two in memory."""
        return min(self.lanes, 1 << (extent.bit_length() - 1))

    def lanes_covering(self, extent: int) -> int:
        return min(self.lanes, max(1 << (extent - 1).bit_length(), 4))
