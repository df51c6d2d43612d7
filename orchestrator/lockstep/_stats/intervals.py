"""Turns samples into figures and verdicts, with pure functions. docs/internals/timing.md gives the method."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lockstep._schema.report import Latency, Ratio, Round

# Two processes of one engine differ for as long as they live: in where their memory lies, for one. A few
# processes cannot measure that spread well, so it is taken to be this until more of them show otherwise.
_PROCESS_SPREAD = 0.015
_PROCESS_SPREAD_WEIGHT = 4
_TRIMMED = 0.2


@dataclass(frozen=True)
class Estimate:
    """Holds a 95% interval on a logarithmic scale."""

    centre: float
    half_width: float


def latency(rounds: Sequence[Round]) -> Latency:
    samples = np.concatenate([one.samples_ms for one in rounds])
    # A batch's mean hides its slow calls.
    has_tails = all(one.calls_per_sample == 1 for one in rounds)
    return Latency(
        median=float(np.median(samples)),
        mean=float(samples.mean()),
        std=float(samples.std(ddof=1)) if samples.size > 1 else 0.0,
        min=float(samples.min()),
        max=float(samples.max()),
        p90=float(np.percentile(samples, 90)) if has_tails else None,
        p99=float(np.percentile(samples, 99)) if has_tails else None,
    )


def log_median(one: Round) -> float:
    return math.log(float(np.median(one.samples_ms)))


def _t_quantile(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def _trimmed_mean(values: Sequence[float]) -> tuple[float, float, int]:
    """Returns the trimmed mean, its variance (Yuen's), and the degrees of freedom of that.

    A burst of other load cannot move a trimmed mean.
    """
    ordered = np.sort(values)
    cut = int(_TRIMMED * len(ordered))
    kept = ordered[cut : len(ordered) - cut]
    winsorised = np.clip(ordered, kept[0], kept[-1])
    spread = float(np.square(winsorised - winsorised.mean()).sum())
    return float(kept.mean()), spread / max(len(kept) * (len(kept) - 1), 1), len(kept) - 1


def estimate(by_process: Sequence[Sequence[float]], *, across_processes: bool = True) -> Estimate | None:
    """Returns the mean with its interval, or None when the rounds are too few to show any spread."""
    means, variances, freedoms = zip(*map(_trimmed_mean, by_process), strict=True)
    count, within = len(means), float(np.mean(variances))
    freedom = sum(freedoms) + count - 1
    if not freedom:
        return None
    variance = within
    if across_processes:
        observed = float(np.square(np.subtract(means, np.mean(means))).sum())
        weight = _PROCESS_SPREAD_WEIGHT + count - 1
        pooled = (_PROCESS_SPREAD_WEIGHT * (_PROCESS_SPREAD**2 + within) + observed) / weight
        # The assumed spread may widen the interval, but never narrow it.
        variance = max(pooled, within, observed / max(count - 1, 1))
        freedom = min(freedom, weight)
    return Estimate(float(np.mean(means)), _t_quantile(freedom) * math.sqrt(variance / count))


def log_ratios(rounds: Sequence[Round], reference: Sequence[Round]) -> list[list[float]]:
    """Returns the logarithm of each round's ratio, grouped by the pair of processes that ran."""
    groups = defaultdict(list)
    for ours, theirs in zip(rounds, reference, strict=False):
        groups[ours.process].append(log_median(ours) - log_median(theirs))
    return list(groups.values())


def speed_verdict(low: float, high: float) -> Literal["faster", "slower", "same", "unclear"]:
    if high < 0.98:
        return "faster"
    if low > 1.02:
        return "slower"
    return "same" if low >= 0.95 and high <= 1.05 else "unclear"


def ratio(rounds: Sequence[Round], reference: Sequence[Round]) -> Ratio:
    groups = log_ratios(rounds, reference)
    found = estimate(groups)
    if found is None:
        return Ratio(ratio=math.exp(groups[0][0]), low=None, high=None, verdict="unclear")
    low, high = math.exp(found.centre - found.half_width), math.exp(found.centre + found.half_width)
    return Ratio(ratio=math.exp(found.centre), low=low, high=high, verdict=speed_verdict(low, high))
