"""Compares speed across two separate runs, which drift apart far more than paired rounds do."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep._schema.measurements import Ratio, Round
from lockstep._schema.report import Result
from lockstep._stats.intervals import Estimate, estimate, latency, log_time
from lockstep._stats.ratios import TAIL_PERCENTILE, Pairing, first_tokens, speed_verdict, uncertainty_of

# Drifts are half-widths of 95% intervals, on a logarithmic scale. This one is between two runs on one machine.
DRIFT = math.log(1.25)
# A control leaves this share of its own movement, since the machine's state affects two engines differently.
_DRIFT_LEFT_SHARE = 0.5
_SAME = 0.1
# A busy machine adds slow calls too, so a mean and a tail count only if they have grown by these factors.
_LEAST_SLOW_CALLS = {Pairing.mean: 1.2, Pairing.tail: 2}


@dataclass(frozen=True)
class Runs:
    """Holds one backend's results in the two reports."""

    old: Result
    new: Result


def of_first_tokens(runs: Runs) -> Runs:
    """Returns two generations' results as if only their first tokens had been timed."""
    sides = ((result, first_tokens(result.rounds)) for result in (runs.old, runs.new))
    return Runs(*(result.model_copy(update={"rounds": x, "latency_ms": latency(x)}) for result, x in sides))


def _level(result: Result, comparisons: int = 1) -> Estimate:
    assert result.time_ms
    medians = [log_time(one) for one in result.rounds]
    found = estimate([medians], across_processes=False, comparisons=comparisons) if medians else None
    return Estimate(math.log(result.time_ms), found.half_width if found else DRIFT)


def movement(runs: Runs) -> float:
    return _level(runs.new).centre - _level(runs.old).centre


def _ratio(centre: float, measured: Sequence[float], assumed: Sequence[float]) -> Ratio:
    half_width = math.hypot(*measured, *assumed)
    low, high = math.exp(centre - half_width), math.exp(centre + half_width)
    is_assumed = math.hypot(*assumed) > math.hypot(*measured)
    verdict = speed_verdict(low, high, _SAME)
    return Ratio(ratio=math.exp(centre), low=low, high=high, verdict=verdict, assumed=is_assumed)


def incomparable(runs: Runs) -> Ratio:
    return Ratio(ratio=math.exp(movement(runs)), low=None, high=None, verdict="unclear")


def speed_change(runs: Runs, control: Runs | None, comparisons: int = 1) -> Ratio:
    """Returns the new time ÷ the old time. All cases share the drift, so `comparisons` does not widen that."""
    involved = [runs, *filter(None, [control])]
    if all(one.old.rounds and one.old.rounds == one.new.rounds and not movement(one) for one in involved):
        return _ratio(0, (), ())  # These are one and the same run.
    left_open = uncertainty_of(*(result.rounds for one in involved for result in (one.old, one.new)))
    if not control:
        measured = [_level(result, comparisons).half_width for result in (runs.old, runs.new)]
        return _ratio(movement(runs), [*measured, left_open], [DRIFT])
    sides = ((runs.old, control.old), (runs.new, control.new))
    pairings = [
        Pairing(a.rounds, b.rounds, a.engine == b.engine, comparisons) for a, b in sides if a.rounds and b.rounds
    ]
    # The control's movement shows how far the host's state changed, so each run adds only the least allowance.
    found = [(one, pairing.allowance(0)) for pairing in pairings if (one := pairing.measured)]
    if len(found) < 2:
        return _ratio(movement(runs) - movement(control), (), (DRIFT, DRIFT))
    (old, old_allowance), (new, new_allowance) = found
    drift_left = _DRIFT_LEFT_SHARE * abs(movement(control))
    return _ratio(
        new.centre - old.centre, (old.half_width, new.half_width, left_open), (old_allowance, new_allowance, drift_left)
    )


def slow_calls_change(runs: Runs, median: Ratio, comparisons: int = 1) -> tuple[str, Ratio] | None:
    """Returns a mean or a tail that has clearly grown against the median, with words that qualify it.

    Drift moves a mean and its median alike, so their ratio needs no allowance for it.
    """
    old, new = (_against_own_medians(result.rounds) for result in (runs.old, runs.new))
    for words, figure in ((" on average", Pairing.mean), (f" at p{TAIL_PERCENTILE}", Pairing.tail)):
        found = figure(Pairing(new, old, comparisons=comparisons)) if old and new else None
        if found and found.low and found.high and found.low > _LEAST_SLOW_CALLS[figure]:
            scaled = {name: getattr(found, name) * median.ratio for name in ("ratio", "low", "high")}
            return words, found.model_copy(update=scaled)
    return None


def _against_own_medians(rounds: Sequence[Round]) -> list[Round]:
    """Returns the rounds with their samples as multiples of the run's median. Two runs share no processes."""
    middle = statistics.median(sample for one in rounds for sample in one.samples_ms) if rounds else 1
    scaled = ({"process": 0, "samples_ms": [sample / middle for sample in one.samples_ms]} for one in rounds)
    return [one.model_copy(update=changes) for one, changes in zip(rounds, scaled, strict=True)]
