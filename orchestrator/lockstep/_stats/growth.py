"""Tells memory that grows with every call from memory that settles."""

import statistics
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
    calls_per_turn: int
    turns_mb: Sequence[float]

    @property
    def _usual_turn_mb(self) -> float:
        """A leak grows in every turn. A heap that is only fragmented takes a step now and then."""
        return statistics.median_low(self.turns_mb)

    @property
    def growth_mb(self) -> float:
        return self._usual_turn_mb * len(self.turns_mb)

    @property
    def mb_per_call(self) -> float:
        return self._usual_turn_mb / self.calls_per_turn


def is_steady(stretches: Sequence[Stretch]) -> bool:
    """Says whether memory grew in each stretch, and after the first at about one rate."""
    if any(one.growth_mb < LEAST_GROWTH_MB for one in stretches):
        return False
    # The first may hold the end of the warm-up.
    rates = [one.mb_per_call for one in stretches[1:]]
    return not rates or min(rates) >= _STEADY_SHARE * max(rates)
