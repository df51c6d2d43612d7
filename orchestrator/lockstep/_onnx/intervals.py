"""Describes a set of valid numbers, and finds the numbers that a simple function maps into it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Domain:
    """Holds a closed interval without some single points. An open end is such a point."""

    low: float = -math.inf
    high: float = math.inf
    poles: frozenset[float] = frozenset()

    def __and__(self, other: "Domain") -> "Domain":
        return Domain(max(self.low, other.low), min(self.high, other.high), self.poles | other.poles)

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and value not in self.poles

    @property
    def is_empty(self) -> bool:
        return not self.low < self.high

    def before(self, inverse: Callable[[float], float], least: float = -math.inf, most: float = math.inf) -> "Domain":
        """Returns what a strictly monotone function with values from `least` to `most` maps into this domain."""
        with np.errstate(all="ignore"):
            ends = [float(inverse(np.float64(min(max(end, least), most)))) for end in (self.low, self.high)]
            poles = [float(inverse(np.float64(pole))) for pole in self.poles if least <= pole <= most]
        if any(map(math.isnan, ends)):
            return Domain()
        return Domain(min(ends), max(ends), frozenset(filter(math.isfinite, poles)))

    def before_line(self, slope: float, offset: float) -> "Domain":
        """Returns the x for which slope * x + offset lies in this domain."""
        return self.before(lambda y: (y - offset) / slope) if slope else Domain()

    def before_clip(self, least: float, most: float) -> "Domain":
        low = -math.inf if least > -math.inf and least in self else max(self.low, least)
        high = math.inf if most < math.inf and most in self else min(self.high, most)
        return Domain(low, high, frozenset(pole for pole in self.poles if least <= pole <= most))

    def before_even_power(self, exponent: float) -> "Domain":
        """Returns the x for which |x| ** exponent lies in this domain. Of two separate parts, it is the positive."""
        size = self.before(lambda y: y ** (1 / exponent), 0)
        return size if size.low > 0 else Domain(-size.high, size.high, size.poles | {-pole for pole in size.poles})


ANY = Domain()
NOT_ZERO = Domain(poles=frozenset([0.0]))
NOT_NEGATIVE = Domain(0.0)
POSITIVE = NOT_NEGATIVE & NOT_ZERO
