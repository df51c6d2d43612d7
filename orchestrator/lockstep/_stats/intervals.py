"""Turns samples into figures with intervals, with pure functions. docs/internals/timing.md gives the method."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep._schema.measurements import Latency, Round

# Two processes of one engine differ for as long as they live: in where their memory lies, for one. A few
# processes cannot measure that spread well, so it is taken to be this until more of them show otherwise.
_PROCESS_SPREAD = 0.03
_PROCESS_SPREAD_WEIGHT = 3
_TRIMMED = 0.2


@dataclass(frozen=True)
class Estimate:
    """Holds a 95% interval on a logarithmic scale."""

    centre: float
    half_width: float
    # This share of its variance is assumed, and not measured.
    assumed: float = 0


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


def round_ms(one: Round) -> float:
    """Returns a round's median. Passes through a mix go by their mean, since each request counts for its time."""
    return statistics.fmean(one.samples_ms) if one.passes else statistics.median(one.samples_ms)


def log_time(one: Round) -> float:
    return math.log(round_ms(one))


def t_quantile(freedom: float, comparisons: int = 1) -> float:
    """Returns the factor for intervals of which all `comparisons` hold together with a chance of 95% (Bonferroni)."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - 0.025 / comparisons))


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


def estimate(
    by_process: Sequence[Sequence[float]], *, across_processes: bool = True, comparisons: int = 1
) -> Estimate | None:
    """Returns the mean with its interval, or None when the rounds are too few to show any spread."""
    means, variances, freedoms = zip(*map(_trimmed_mean, by_process), strict=True)
    count, within, centre = len(means), float(np.mean(variances)), float(np.mean(means))
    if not (freedom := sum(freedoms) + count - 1):
        return None
    if not across_processes:
        return Estimate(centre, t_quantile(freedom, comparisons) * math.sqrt(within / count))
    observed, weight = float(np.square(np.subtract(means, centre)).sum()), _PROCESS_SPREAD_WEIGHT + count - 1
    assumed = _PROCESS_SPREAD_WEIGHT * _PROCESS_SPREAD**2 / weight
    pooled = max(assumed + (_PROCESS_SPREAD_WEIGHT * within + observed) / weight, within)
    widened = t_quantile(min(freedom, weight), comparisons) * math.sqrt(pooled / count)
    # The assumed spread may widen the interval, but never narrow it.
    plain = t_quantile(max(count - 1, 2), comparisons) * math.sqrt(observed / max(count - 1, 1) / count)
    return Estimate(centre, plain) if plain > widened else Estimate(centre, widened, assumed / pooled)


def paired(rounds: Sequence[Round], reference: Sequence[Round]) -> list[tuple[Round, Round]]:
    """Pairs the rounds that two backends took together. Either may have sat out some sets of processes."""
    shared = {one.process for one in rounds} & {one.process for one in reference}
    return [*zip(*([one for one in side if one.process in shared] for side in (rounds, reference)), strict=False)]


def log_ratios(rounds: Sequence[Round], reference: Sequence[Round]) -> list[list[float]]:
    """Returns the logarithm of each round's ratio, grouped by the pair of processes that ran."""
    groups = defaultdict(list)
    for ours, theirs in paired(rounds, reference):
        groups[ours.process].append(log_time(ours) - log_time(theirs))
    return list(groups.values())
