"""Says what requests that arrive at random prove about p99, and predicts the rate that a set-up can take."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# At most this share of the requests may be over the limit, and a run must show that with this risk of error.
LATE_SHARE, _RISK = 0.01, 0.01
_SIMULATED_REQUESTS, _BISECTIONS = 8000, 9
# A queue that is any fuller grows for longer than a run can show.
MOST_LOAD = 0.98


def most_late(requests: int) -> int:
    """Returns how many of so many requests may be late in a run that proves its p99, or -1 if they are too few."""
    from scipy.special import bdtr

    chances = bdtr(np.arange(math.ceil(LATE_SHARE * requests) + 1), requests, LATE_SHARE)
    return int((chances <= _RISK).sum()) - 1


FEWEST_REQUESTS = math.ceil(math.log(_RISK) / math.log1p(-LATE_SHARE))


def arrivals_ms(rate: float, count: int, limit_ms: float, seed: int) -> np.ndarray:
    """Returns the times of a Poisson process with `rate` requests a second.

    A gap is cut to the limit. By then every earlier request is answered or late, so waiting longer would show nothing.
    """
    return np.minimum(np.random.default_rng(seed).exponential(1000 / rate, count), limit_ms).cumsum()


@dataclass(frozen=True)
class Server:
    """Models instances that share one queue, and whose calls take the measured times in turn."""

    calls_ms: Sequence[float]
    instances: int
    batch_size: int

    @property
    def capacity(self) -> float:
        """Returns the samples a second with a queue that is always full."""
        return 1000 * self.instances * self.batch_size / float(np.mean(self.calls_ms))

    def latencies_ms(self, arrivals: Sequence[float]) -> list[float]:
        free, found = [0.0] * self.instances, list[float]()
        calls = itertools.cycle(np.random.default_rng(0).permutation(self.calls_ms).tolist())
        while (first := len(found)) < len(arrivals):
            start = max(free[0], arrivals[first])
            heapq.heapreplace(free, end := start + next(calls))
            found += [end - one for one in arrivals[first : first + self.batch_size] if one <= start]
        return found

    def highest_rate(self, limit_ms: float, late_share: float = LATE_SHARE) -> float:
        """Returns the highest rate at which at most that share of requests is late, or 0 if there is none."""
        low, high = 0.0, MOST_LOAD * self.capacity
        for _ in range(_BISECTIONS):
            rate = (low + high) / 2
            latencies = self.latencies_ms(arrivals_ms(rate, _SIMULATED_REQUESTS, limit_ms, 0).tolist())
            low, high = (rate, high) if np.mean(np.greater(latencies, limit_ms)) <= late_share else (low, rate)
        return low
