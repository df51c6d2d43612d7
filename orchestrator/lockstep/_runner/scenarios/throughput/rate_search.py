"""Brackets the highest rate of random arrivals at which one set-up meets a limit on p99."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from lockstep._runner.scenarios.throughput.instances import Instances
from lockstep._stats.queueing import FEWEST_REQUESTS, LATE_SHARE, MOST_LOAD, Server, arrivals_ms, most_late

_MOST_ATTEMPTS, _MOST_REQUESTS, _TURNS = 14, 30_000, 8
# After this many attempts in which the calls alone were too slow, no rate will do.
_MOST_HOPELESS = 3
# The search ends when the bracket's ends are this share apart, and it steps by a little less.
BRACKET, _STEP = 0.15, 1.14
# After this many attempts, the simulation has shown itself to be a poor guide.
_MOST_GUIDED = 4


def _requests_for(rate: float, max_time_s: float) -> int:
    """Returns the fewest requests of an attempt. One that has a few late ones may go on to twice as many."""
    return min(max(round(rate * max_time_s / 2), FEWEST_REQUESTS), _MOST_REQUESTS)


@dataclass
class Attempt:
    rate: float
    # Each of these has a list for each turn.
    latencies_ms: list[list[float]] = field(default_factory=list)
    calls_ms: list[list[float]] = field(default_factory=list)
    is_met: bool = False


class RateSearch:
    def __init__(self, instances: Instances, limit_ms: float, max_time_s: float, seed: int) -> None:
        self._instances, self._limit_ms, self._max_time_s, self._seed = instances, limit_ms, max_time_s, seed
        self.attempts: list[Attempt] = []

    @property
    def best(self) -> Attempt | None:
        return max((one for one in self.attempts if one.is_met), key=lambda one: one.rate, default=None)

    @property
    def upper(self) -> float:
        """Returns the lowest rate above the best that is known to be too high, as the capacity always is."""
        met = self.best.rate if self.best else 0
        capacity = max(self._server(one).capacity for one in self.attempts)
        return min([capacity, *(one.rate for one in self.attempts if one.rate > met)])

    @property
    def is_bracketed(self) -> bool:
        return self.best is not None and self.upper <= (1 + BRACKET) * self.best.rate

    def _server(self, attempt: Attempt) -> Server:
        return self._instances.as_server([ms for turn in attempt.calls_ms for ms in turn])

    def turns(self, predicted: float) -> Iterator[str]:
        """Tries rates from just below this one on. It yields after each turn, so that other backends get theirs."""
        hopeless, rate = 0, predicted / math.sqrt(_STEP)
        while rate and len(self.attempts) < _MOST_ATTEMPTS and hopeless < _MOST_HOPELESS:
            self.attempts.append(attempt := Attempt(rate))
            yield from self._attempt(attempt)
            predicted = self._server(attempt).highest_rate(self._limit_ms)
            hopeless += not (predicted or self.best)
            rate = self._next_rate(predicted)

    def _next_rate(self, predicted: float) -> float:
        """Returns 0 once the rate is bracketed."""
        upper = self.upper
        if not (best := self.best):
            return min(predicted / math.sqrt(_STEP) or upper / 2, upper / _STEP)
        if self.is_bracketed:
            # One stall of the machine can fail an attempt, so a miss that the good calls contradict is tried again.
            is_odd = self._server(best).highest_rate(self._limit_ms) > _STEP * upper
            return upper if is_odd and sum(one.rate == upper for one in self.attempts) == 1 else 0
        if len(self.attempts) >= _MOST_GUIDED or upper <= _STEP**2 * best.rate:
            return math.sqrt(best.rate * upper)
        return min(max(predicted / math.sqrt(_STEP), _STEP * best.rate), upper / _STEP)

    def _attempt(self, attempt: Attempt) -> Iterator[str]:
        """The clock stands still between turns, so the queue goes on as if there had been no pause."""
        least, late = _requests_for(attempt.rate, self._max_time_s), 0
        # All attempts share one pattern of arrivals, so that chance does not make a higher rate the easier one.
        arrivals = arrivals_ms(attempt.rate, 2 * least, self._limit_ms, self._seed)
        free_ms, done, size = np.zeros(self._instances.count), 0, math.ceil(least / _TURNS)
        while done < len(arrivals) and late <= LATE_SHARE * len(arrivals) and not attempt.is_met:
            now_ms, taken = free_ms.min(), arrivals[done : done + size]
            found = self._instances.turn(arrivals_ms=(taken - now_ms).tolist(), busy_ms=(free_ms - now_ms).tolist())
            free_ms, done = np.maximum(free_ms, [now_ms + one.end_ms for one in found]), done + len(taken)
            attempt.latencies_ms.append([round(ms, 4) for one in found for ms in one.latencies_ms])
            attempt.calls_ms.append([ms for one in found for ms in one.calls_ms])
            late += sum(ms > self._limit_ms for ms in attempt.latencies_ms[-1])
            # Under a generous limit, a queue that grows without end would not be late yet.
            is_stable = attempt.rate <= MOST_LOAD * self._server(attempt).capacity
            # An attempt ends early only where its requests prove the p99. A whole one goes by the p99 that it has.
            allowed = LATE_SHARE * done if done == len(arrivals) else most_late(done)
            attempt.is_met = done >= least and late <= allowed and is_stable
            yield f"{done} requests at {attempt.rate:.3g} a second"
