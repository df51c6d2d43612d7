"""Finds the highest rate of random arrivals at which one set-up is shown to meet a limit on p99."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from lockstep._runner.scenarios.throughput.instances import Instances
from lockstep._stats.intervals import estimate
from lockstep._stats.queueing import FEWEST_REQUESTS, MOST_LOAD, Server, arrivals_ms, most_late

_MOST_ATTEMPTS, _MOST_REQUESTS, _TURNS = 8, 30_000, 8
# After this many attempts in which the calls alone were too slow, no rate will do.
_MOST_HOPELESS = 3
_STEP_DOWN, _LEAST_GAIN = 0.85, 1.1
# These bound the half-width of the rate's interval, on a logarithmic scale.
_LEAST_UNCERTAINTY, _MOST_UNCERTAINTY = 0.05, math.log(3)


def _requests_for(rate: float, max_time_s: float) -> int:
    """Returns the fewest requests of an attempt. One that has a few late ones may go on to twice as many."""
    return min(max(round(rate * max_time_s / 2), FEWEST_REQUESTS), _MOST_REQUESTS)


def predicted_rate(server: Server, limit_ms: float, max_time_s: float) -> float:
    """Returns the highest rate at which an attempt is likely to succeed."""
    most = 2 * _requests_for(server.capacity / 2, max_time_s)
    return server.highest_rate(limit_ms, 0.6 * most_late(most) / most)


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
        self._spent_s = 0.0

    @property
    def best(self) -> Attempt | None:
        return max((one for one in self.attempts if one.is_met), key=lambda one: one.rate, default=None)

    def _server(self, attempt: Attempt) -> Server:
        return self._instances.as_server([ms for turn in attempt.calls_ms for ms in turn])

    def _predicted(self, server: Server) -> float:
        return predicted_rate(server, self._limit_ms, self._max_time_s)

    def turns(self, rate: float) -> Iterator[str]:
        """Tries rates from this one on. It yields after each turn, so that other backends can take theirs."""
        hopeless = 0
        while rate and len(self.attempts) < _MOST_ATTEMPTS and hopeless < _MOST_HOPELESS:
            self.attempts.append(attempt := Attempt(rate))
            yield from self._attempt(attempt)
            predicted = self._predicted(self._server(attempt))
            hopeless += not (predicted or attempt.is_met)
            rate = self._next_rate(rate, predicted)

    def _next_rate(self, last: float, predicted: float) -> float:
        """Returns 0 where no further attempt is worth its time."""
        if not (best := self.best):
            return min(predicted or last / 2, _STEP_DOWN * last)
        missed = min((one.rate for one in self.attempts if not one.is_met and one.rate > best.rate), default=math.inf)
        rate = min(predicted, math.sqrt(best.rate * missed))
        return rate if rate > _LEAST_GAIN * best.rate and self._spent_s < 3 * self._max_time_s else 0

    def _attempt(self, attempt: Attempt) -> Iterator[str]:
        """The clock stands still between turns, so the queue goes on as if there had been no pause."""
        least, late = _requests_for(attempt.rate, self._max_time_s), 0
        arrivals = arrivals_ms(attempt.rate, 2 * least, self._limit_ms, self._seed + len(self.attempts))
        free_ms, done, size = np.zeros(self._instances.count), 0, math.ceil(least / _TURNS)
        while done < len(arrivals) and late <= most_late(len(arrivals)) and not attempt.is_met:
            now_ms, taken = free_ms.min(), arrivals[done : done + size]
            found = self._instances.turn(arrivals_ms=(taken - now_ms).tolist(), busy_ms=(free_ms - now_ms).tolist())
            free_ms, done = np.maximum(free_ms, [now_ms + one.end_ms for one in found]), done + len(taken)
            attempt.latencies_ms.append([round(ms, 4) for one in found for ms in one.latencies_ms])
            attempt.calls_ms.append([ms for one in found for ms in one.calls_ms])
            late += sum(ms > self._limit_ms for ms in attempt.latencies_ms[-1])
            self._spent_s += (free_ms.max() - now_ms) / 1000
            # Under a generous limit, a queue that grows without end would not be late yet.
            is_stable = attempt.rate <= MOST_LOAD * self._server(attempt).capacity
            attempt.is_met = done >= least and late <= most_late(done) and is_stable
            yield f"{done} requests at {attempt.rate:.3g} a second"

    def uncertainty(self, attempt: Attempt) -> float:
        """Returns how far the rate lies from those that faster and slower calls predict, on a logarithmic scale."""
        server, medians = self._server(attempt), [math.log(statistics.median(turn)) for turn in attempt.calls_ms]
        drift = found.half_width if (found := estimate([medians], across_processes=False)) else 0
        scaled = (replace(server, calls_ms=[ms * math.exp(x) for ms in server.calls_ms]) for x in (-drift, drift))
        gaps = [abs(math.log(rate / attempt.rate)) if (rate := self._predicted(one)) else math.inf for one in scaled]
        return min(max(*gaps, _LEAST_UNCERTAINTY), _MOST_UNCERTAINTY)
