"""Finds the lasting steps in a series of times or ratios."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from lockstep._stats.ratios import LEAST_CHANGE

# A level lasts for at least this many values, so that an outlier is none.
_SHORTEST_LEVEL = 3
# A series without any step is given one at most this often. One page can hold a hundred series.
_FALSE_ALARMS = 0.0002
# Equal values would otherwise make any difference certain.
_LEAST_SPREAD = 0.002
# Values further from their level than this many standard deviations count as if they were that far.
_OUTLIER = 3
# The fit adds a level where that lessens the squared errors by this many variances.
_LEVEL_COST = 10


def _spread(levels: Sequence[np.ndarray]) -> float:
    """Returns the standard deviation as the median distance between neighbours gives it."""
    return max(1.05 * float(np.median(np.abs(np.concatenate([*map(np.diff, levels)])))), _LEAST_SPREAD)


def _certainty(before: np.ndarray, after: np.ndarray, count: int) -> float:
    """Returns Student's t for two levels ÷ the value that it needs, or 0 if they are too short or too close."""
    from scipy.special import stdtrit

    if min(len(before), len(after)) < _SHORTEST_LEVEL or abs(np.median(after) - np.median(before)) < LEAST_CHANGE:
        return 0
    errors = [level - np.median(level) for level in (before, after)]
    limit = _OUTLIER * _spread(errors)
    first, second = (x - e + np.clip(e, -limit, limit) for x, e in zip((before, after), errors, strict=True))
    freedom = len(first) + len(second) - 2
    spread = max(math.sqrt((len(first) * first.var() + len(second) * second.var()) / freedom), _LEAST_SPREAD)
    t = abs(second.mean() - first.mean()) / spread / math.sqrt(1 / len(first) + 1 / len(second))
    # The step could have been at any of the places.
    places = max(count - 2 * _SHORTEST_LEVEL + 1, 1)
    return float(t / stdtrit(freedom, 1 - _FALSE_ALARMS / 2 / places))


def find_steps(values: Sequence[float]) -> list[tuple[int, float]]:
    """Returns the index of the first value after each step, with the new level ÷ the old."""
    import ruptures
    from scipy.ndimage import median_filter

    if len(logs := np.log(values)) < 2 * _SHORTEST_LEVEL:
        return []
    spread = _spread([logs])
    # The fit is by squared errors, which an outlier would dominate.
    nearby = median_filter(logs, 2 * _SHORTEST_LEVEL - 1, mode="mirror")
    clipped = np.clip(logs, nearby - _OUTLIER * spread, nearby + _OUTLIER * spread)
    ends = ruptures.KernelCPD("linear", min_size=_SHORTEST_LEVEL).fit(clipped).predict(pen=_LEVEL_COST * spread**2)
    starts = [0, *map(int, ends[:-1])]
    # The library fits levels well, but also gives some to noise. So the least certain step goes until all are certain.
    while True:
        pairs = [*itertools.pairwise(np.split(logs, starts[1:]))]
        certainties = [_certainty(before, after, len(logs)) for before, after in pairs]
        if min(certainties, default=1) >= 1:
            factors = (math.exp(np.median(after) - np.median(before)) for before, after in pairs)
            return [*zip(starts[1:], factors, strict=True)]
        gaps = [abs(np.median(after) - np.median(before)) for before, after in pairs]
        del starts[1 + min(range(len(pairs)), key=lambda index: (certainties[index], gaps[index]))]
