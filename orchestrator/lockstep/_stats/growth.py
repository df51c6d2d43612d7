"""Tells memory that grows with every call from memory that settles."""

from collections.abc import Sequence
from dataclasses import dataclass

# Resident memory moves by less than this for no reason of the engine's.
LEAST_GROWTH_MB = 0.125
# A leak shows in this many stretches in a row.
STRETCHES = 4
# A cache that fills up grows ever more slowly, but a leak keeps this share of its rate.
_STEADY_SHARE = 0.5


@dataclass(frozen=True)
class Stretch:
    calls: int
    growth_mb: float

    @property
    def mb_per_call(self) -> float:
        return self.growth_mb / self.calls


def is_steady(stretches: Sequence[Stretch]) -> bool:
    """Says whether memory grew in each stretch, and after the first at about one rate."""
    if any(one.growth_mb < LEAST_GROWTH_MB for one in stretches):
        return False
    # The first may hold the end of the warm-up.
    rates = [one.mb_per_call for one in stretches[1:]]
    return not rates or min(rates) >= _STEADY_SHARE * max(rates)
