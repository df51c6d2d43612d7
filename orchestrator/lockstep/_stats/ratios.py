"""Compares two backends' speed in one run: their medians, their means and their slow calls."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lockstep._schema.measurements import Ratio, Round
from lockstep._stats.intervals import Estimate, estimate, log_ratios, paired, round_ms, t_quantile
from lockstep_proto._tensors import Array

# A difference counts only if its whole interval is beyond this.
LEAST_CHANGE = 0.02
_SAME = 0.05
# The host's state changes over minutes and hits unlike code unequally, which one run cannot see. These give that
# standard deviation: the least, and what it gains with the logarithm of the ratio, up to the most.
_BETWEEN_ENGINES, _WITHIN_AN_ENGINE, _MOST_BETWEEN_RUNS = (0.025, 0.02), (0.003, 0.05), 0.06
# An interval ends at most this factor beyond the most extreme round, or the wider one if the rounds are few.
_BEYOND_ROUNDS, _BEYOND_FEW_ROUNDS, _FEW_ROUNDS = 1.25, 3, 6
# Means and percentiles come from this many stretches of the run, each with at least so many samples.
_FEWEST_BLOCKS, _MOST_BLOCKS, _SAMPLES_FOR_A_MEAN, _SAMPLES_FOR_A_TAIL = 4, 8, 5, 20
TAIL_PERCENTILE = 95
# Once the hypervisor takes this share of the CPUs, a call may spend most of its time waiting for an absent one.
_DISTORTING_STEAL = 0.25


def speed_verdict(low: float, high: float, same: float = _SAME) -> Literal["faster", "slower", "same", "unclear"]:
    """Judges the interval of a ratio. Two times are the same if all of it lies within `same` of 1."""
    if high < 1 - LEAST_CHANGE:
        return "faster"
    if low > 1 + LEAST_CHANGE:
        return "slower"
    return "same" if low >= 1 - same and high <= 1 + same else "unclear"


def spread_between_runs(log_ratio: float, *, is_one_engine: bool) -> float:
    least, growth = _WITHIN_AN_ENGINE if is_one_engine else _BETWEEN_ENGINES
    return min(least + growth * abs(log_ratio), _MOST_BETWEEN_RUNS)


def first_tokens(rounds: Sequence[Round]) -> list[Round]:
    """Returns a generation's rounds with the times to the first token as their samples."""
    return [one.model_copy(update={"samples_ms": one.latencies_ms}) for one in rounds]


def uncertainty_of(*sides: Sequence[Round]) -> float:
    """Returns the half-width that these sides leave open together. Each is a bound, so they add up in full."""
    return sum(rounds[0].uncertainty for rounds in sides if rounds)


def time_percentile(rounds: Sequence[Round], percentile: float) -> float:
    """Returns a percentile of all calls' times. A pass through a mix counts as one call, since its sizes differ."""
    samples = np.concatenate([[round_ms(one)] if one.passes else one.samples_ms for one in rounds])
    return float(np.percentile(samples, percentile))


def allowing_for_steal(rounds: Sequence[Round], stolen_share: float) -> list[Round]:
    """Returns the rounds with an uncertainty that reaches their fastest call, if the hypervisor took much of the CPUs.

    Paired rounds do not cancel that loss, since it costs each engine a wait at every barrier between its threads.
    """
    if stolen_share < _DISTORTING_STEAL or not rounds:
        return [*rounds]
    width = math.log(time_percentile(rounds, 50) / time_percentile(rounds, 0))
    return [one.model_copy(update={"uncertainty": width}) for one in rounds]


def _ratio(centre: float, low: float, high: float, *, assumed: bool) -> Ratio:
    low, high = math.exp(low), math.exp(high)
    return Ratio(ratio=math.exp(centre), low=low, high=high, verdict=speed_verdict(low, high), assumed=assumed)


@dataclass(frozen=True)
class Pairing:
    """Holds the rounds of a backend and of its reference, which took turns."""

    rounds: Sequence[Round]
    reference: Sequence[Round]
    is_one_engine: bool = True
    # The intervals are wide enough for this many of them to hold together.
    comparisons: int = 1

    @functools.cached_property
    def _log_ratios(self) -> list[list[float]]:
        return log_ratios(self.rounds, self.reference)

    @functools.cached_property
    def measured(self) -> Estimate | None:
        """Returns what this run's own rounds and processes say of the ratio of medians."""
        return estimate(self._log_ratios, comparisons=self.comparisons)

    @property
    def processes(self) -> int:
        return len(self._log_ratios)

    def allowance(self, centre: float) -> float:
        """Returns the half-width that is added for the spread between runs."""
        return t_quantile(math.inf, self.comparisons) * spread_between_runs(centre, is_one_engine=self.is_one_engine)

    def median(self) -> Ratio:
        """Returns the main ratio. For a mix it is that of the means."""
        each = [value for group in self._log_ratios for value in group]
        if not (found := self.measured):
            return Ratio(ratio=math.exp(each[0]), low=None, high=None, verdict="unclear")
        centre, allowance = found.centre, self.allowance(found.centre)
        left_open = uncertainty_of(self.rounds, self.reference)
        half_width = math.hypot(found.half_width, allowance, left_open)
        is_assumed = found.assumed * found.half_width**2 + allowance**2 > half_width**2 / 2
        low, high = centre - half_width, centre + half_width
        if not left_open:
            # Rounds that vary wildly, and yet all lie far to one side, do show which side is slower.
            reach = math.log(_BEYOND_FEW_ROUNDS if len(each) < _FEW_ROUNDS else _BEYOND_ROUNDS)
            low, high = max(low, min(each) - reach), min(high, max(each) + reach)
        return _ratio(centre, low, high, assumed=is_assumed)

    def mean(self) -> Ratio | None:
        if any(one.passes for one in self.rounds):
            return None  # The main ratio is that of the means.
        return self._by_blocks(lambda samples: float(samples.mean()), _SAMPLES_FOR_A_MEAN)

    def tail(self) -> Ratio | None:
        if any(one.calls_per_sample > 1 for one in (*self.rounds, *self.reference)):
            return None  # A batch's mean hides its slow calls.
        return self._by_blocks(lambda samples: float(np.percentile(samples, TAIL_PERCENTILE)), _SAMPLES_FOR_A_TAIL)

    def _by_blocks(self, figure: Callable[[Array], float], fewest_samples: int) -> Ratio | None:
        """Compares a figure in each of a few stretches of the run, which are long enough to hold its slow calls."""
        pairs = paired(self.rounds, self.reference)
        sides = [*zip(*pairs, strict=True)]
        samples = min((sum(len(one.samples_ms) for one in side) for side in sides), default=0)
        count = min(samples // fewest_samples, len(pairs), _MOST_BLOCKS)
        if count < _FEWEST_BLOCKS or uncertainty_of(*sides) or not (median := self.measured):
            return None
        values = []
        for block in np.array_split(np.arange(len(pairs)), count):
            ours, theirs = (figure(np.concatenate([side[index].samples_ms for index in block])) for side in sides)
            values.append(math.log(ours / theirs))
        centre, own = float(np.mean(values)), t_quantile(count - 1, self.comparisons) * np.std(values, ddof=1)
        # Whatever moves the median from one process or run to the next moves this too.
        half_width = math.hypot(own / math.sqrt(count), median.half_width, self.allowance(centre))
        return _ratio(centre, centre - half_width, centre + half_width, assumed=False)


def differs_in_slow_calls(median: Ratio, mean: Ratio | None, tail: Ratio | None) -> tuple[str, Ratio] | None:
    """Names a figure that clearly differs in a way that the median does not show, and returns it too."""
    for name, found in (("mean", mean), (f"p{TAIL_PERCENTILE}", tail)):
        if found and found.low and found.high:
            is_worse = found.low > (1 + _SAME) * max(median.ratio, 1) and median.verdict != "slower"
            if is_worse or (found.high < (1 - _SAME) * min(median.ratio, 1) and median.verdict != "faster"):
                return name, found
    return None
