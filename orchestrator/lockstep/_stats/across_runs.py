"""Compares speed across two separate runs, which drift apart far more than paired rounds do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep._schema.report import Ratio, Result
from lockstep._stats.intervals import Estimate, estimate, log_median, log_ratios

# Drifts are half-widths of 95% intervals, on a logarithmic scale. This one is between two runs on one machine.
_DRIFT = math.log(1.25)
# A control leaves this much, since the machine's state affects two engines differently. It grows with the drift.
_DRIFT_LEFT = 0.03
_DRIFT_LEFT_SHARE = 0.5
_SAME = (0.9, 1.1)


@dataclass(frozen=True)
class Runs:
    """Holds one backend's results in the two reports."""

    old: Result
    new: Result


def _level(result: Result) -> Estimate:
    assert result.latency_ms
    found = estimate([list(map(log_median, result.rounds))], across_processes=False) if result.rounds else None
    return Estimate(math.log(result.latency_ms.median), found.half_width if found else _DRIFT)


def movement(runs: Runs) -> float:
    return _level(runs.new).centre - _level(runs.old).centre


def _against(result: Result, control: Result) -> Estimate | None:
    return estimate(log_ratios(result.rounds, control.rounds)) if result.rounds and control.rounds else None


def _ratio(centre: float, half_widths: Sequence[float]) -> Ratio:
    half_width = math.hypot(*half_widths)
    low, high = math.exp(centre - half_width), math.exp(centre + half_width)
    found = Ratio(ratio=math.exp(centre), low=low, high=high, verdict="unclear")
    if high < 0.98 or low > 1.02:
        found.verdict = "slower" if low > 1 else "faster"
    elif _SAME[0] <= low and high <= _SAME[1]:
        found.verdict = "same"
    return found


def incomparable(runs: Runs) -> Ratio:
    return Ratio(ratio=math.exp(movement(runs)), low=None, high=None, verdict="unclear")


def speed_change(runs: Runs, control: Runs | None) -> Ratio:
    """Returns the new time ÷ the old time."""
    involved = [runs, *filter(None, [control])]
    if all(one.old.rounds and one.old.rounds == one.new.rounds and not movement(one) for one in involved):
        return _ratio(0, ())  # These are one and the same run.
    if control:
        old, new = _against(runs.old, control.old), _against(runs.new, control.new)
        if old and new:
            drift_left = _DRIFT_LEFT + _DRIFT_LEFT_SHARE * abs(movement(control))
            return _ratio(new.centre - old.centre, (old.half_width, new.half_width, drift_left))
        return _ratio(movement(runs) - movement(control), (_DRIFT, _DRIFT))
    return _ratio(movement(runs), (_level(runs.old).half_width, _level(runs.new).half_width, _DRIFT))
