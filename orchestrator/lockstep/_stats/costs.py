"""Compares what two backends cost besides the time of a call: their peak memory, and their load time."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from lockstep._config.specs import TimingSpec
from lockstep._schema.measurements import Ratio
from lockstep._schema.report import Result
from lockstep._stats.across_runs import DRIFT
from lockstep._stats.intervals import estimate
from lockstep._stats.ratios import speed_verdict

CostName = Literal["memory", "load"]
# Fewer values than this say too little of their spread.
_FEWEST = 3


@dataclass(frozen=True)
class Cost:
    """Describes one cost. Its widths are halves of 95% intervals, on a logarithmic scale."""

    name: CostName
    title: str
    values: Callable[[Result], Sequence[float]]
    limit: Callable[[TimingSpec], float | None]
    # This is assumed for a ratio of too few values.
    assumed: float
    # These are added within one run, and between two runs.
    least: float
    drift: float

    @property
    def flag(self) -> str:
        return f"--max-{self.name}-rise"

    def is_wanted(self, timing: TimingSpec) -> bool:
        return self.limit(timing) is not None or timing.compared_cost == self.name

    def typical(self, result: Result) -> float | None:
        return statistics.median(values) if (values := self.values(result)) else None

    def _level(self, logs: Sequence[float], comparisons: int) -> tuple[float, float]:
        found = estimate([logs], across_processes=False, comparisons=comparisons) if len(logs) >= _FEWEST else None
        return (found.centre, found.half_width) if found else (statistics.fmean(logs), self.assumed)

    def paired(self, values: Sequence[float], reference: Sequence[float], comparisons: int = 1) -> Ratio | None:
        """Compares values that were measured in turns."""
        if not (logs := [math.log(ours / theirs) for ours, theirs in zip(values, reference, strict=False)]):
            return None
        centre, width = self._level(logs, comparisons)
        return _ratio(centre, math.hypot(width, self.least), is_assumed=len(logs) < _FEWEST)

    def across_runs(self, old: Result, new: Result, comparisons: int = 1) -> Ratio | None:
        sides = [[*map(math.log, self.values(result))] for result in (old, new)]
        if not all(sides):
            return None
        (was, old_width), (now, new_width) = (self._level(logs, comparisons) for logs in sides)
        # The assumed width is that of a ratio, so it counts once.
        width = self.assumed if old_width == new_width == self.assumed else math.hypot(old_width, new_width)
        return _ratio(
            now - was, math.hypot(width, self.drift), is_assumed=self.drift > width or min(map(len, sides)) < _FEWEST
        )


def _ratio(centre: float, half_width: float, *, is_assumed: bool) -> Ratio:
    low, high = math.exp(centre - half_width), math.exp(centre + half_width)
    return Ratio(ratio=math.exp(centre), low=low, high=high, verdict=speed_verdict(low, high), assumed=is_assumed)


MEMORY = Cost("memory", "peak memory", lambda x: x.peaks_mb, lambda x: x.max_memory_rise, 0.04, 0.005, 0.02)
LOAD = Cost("load", "load time", lambda x: x.loads_s, lambda x: x.max_load_rise, 0.7, 0.01, DRIFT)
COSTS = {cost.name: cost for cost in (MEMORY, LOAD)}
