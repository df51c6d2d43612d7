"""Computes the geometry of the HTML report's charts. Positions are percentages of a chart's width or height."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep._render import times
from lockstep._render.scenarios import threads_of
from lockstep._schema.report import Case, Report, Result

_BINS = 160
_LEAST_TICK_GAP = 17
_STEPS = np.array([1, 2, 5, 10, 20, 50])
# Each pair says how many decades lie between ticks, and where in a decade the ticks are.
_LOG_STEPS = ((1, (1, 2, 5)), (1, (1, 3)), (1, (1,)), (2, (1,)), (4, (1,)))


@dataclass(frozen=True)
class LogAxis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float], least_margin: float = 1.04) -> "LogAxis":
        low, high = min(values, default=1), max(values, default=1)
        margin = max((high / low) ** 0.06, least_margin)
        return cls(low / margin, high * margin)

    def at(self, value: float) -> float:
        share = math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return round(100 * min(share, 1), 2)

    def has_room_for(self, ticks: Sequence[float]) -> bool:
        return all(self.at(b) - self.at(a) >= _LEAST_TICK_GAP for a, b in itertools.pairwise(ticks))

    def ticks(self) -> list[float]:
        """Returns the densest round numbers that do not crowd."""
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        power = 10.0 ** math.floor(math.log10(self.high - self.low) - 1)
        even = [np.arange(self.low // step + 1, self.high // step + 1) * step for step in power * _STEPS]
        spread = [[step * 10.0**d for d in decades[::n] for step in steps] for n, steps in _LOG_STEPS]
        for values in (*(even if self.high < 5 * self.low else []), *spread):
            inside = [float(f"{value:.6g}") for value in values if self.low <= value <= self.high]
            if self.has_room_for(inside):
                return inside
        return []


def _samples(result: Result) -> list[float]:
    return [sample for one in result.rounds for sample in one.samples_ms]


def latency_axis(case: Case) -> LogAxis:
    """Returns an axis that ends at p99, since a few very slow calls would squeeze everything else into a line."""
    timed = [_samples(result) or [result.latency_ms.median] for result in case.results if result.latency_ms]
    return LogAxis.around([float(end) for samples in timed for end in np.percentile(samples, [0, 99])])


def ratio_axis(case: Case) -> LogAxis:
    ratios = [found for result in case.results if (found := times.shown_ratio(case, result))]
    return LogAxis.around([0.95, 1.05, *(end for r in ratios for end in (r.low or r.ratio, r.high or r.ratio))])


def violin(result: Result, axis: LogAxis) -> str:
    """Returns the outline of the samples' density, as the points of a polygon."""
    places = 100 * np.log(np.divide(_samples(result), axis.low)) / math.log(axis.high / axis.low)
    counts, edges = np.histogram(places, _BINS, (0, 100))
    density = np.convolve(counts, [1, 3, 4, 3, 1], "same")
    filled = np.flatnonzero(density)
    if not filled.size:
        return ""
    span = slice(max(filled[0] - 1, 0), filled[-1] + 2)
    outline = list(zip((edges[:-1] + 50 / _BINS)[span], (46 * density / density.max())[span], strict=True))
    points = [(x, 50 - y) for x, y in outline] + [(x, 50 + y) for x, y in reversed(outline)]
    return " ".join(f"{x:.1f},{y:.0f}" for x, y in points)


@dataclass(frozen=True)
class Scaling:
    """Holds a chart of throughput against the batch size or the thread count."""

    title: str
    # This names what is swept.
    swept: str
    steps: list[int]
    # This gives, for each label, the items a second at each step.
    lines: dict[str, list[tuple[int, float]]]

    @property
    def top(self) -> float:
        return 1.08 * max(value for points in self.lines.values() for _, value in points)

    def x(self, step: int) -> float:
        return LogAxis.around(self.steps).at(step)

    def y(self, value: float) -> float:
        return round(100 - 100 * value / self.top, 2)


def _sweeps(report: Report, swept: str, step_of: Callable[[Case], int | None]) -> Iterator[Scaling]:
    groups: dict[object, dict[int, Case]] = defaultdict(dict)
    for case in report.cases:
        if (step := step_of(case)) and any(result.latency_ms for result in case.results):
            shapes = [spec.shape for spec in case.inputs]
            if swept == "batch":  # The first axis that has the batch's size is left out.
                shapes = [[*s[: s.index(step)], *s[s.index(step) + 1 :]] if step in s else s for s in shapes]
            others = threads_of(case) if swept == "batch" else None
            groups[case.model_sha256, case.measure, str(shapes), others].setdefault(step, case)
    for cases in (cases for cases in groups.values() if len(cases) > 1):
        lines = defaultdict(list)
        for step, case in sorted(cases.items()):
            for result in case.results:
                if time_ms := times.shown_ms(case, result):
                    items = times.shown_rate(case, result) or 1000 * (case.batch_size or 1) / time_ms
                    lines[result.label].append((step, items))
        title = " ".join(word for word in cases[min(cases)].name.split() if not word.startswith(f"{swept}="))
        yield Scaling(title, swept, sorted(cases), lines)


def scalings(report: Report) -> list[Scaling]:
    return [*_sweeps(report, "batch", lambda case: case.batch_size), *_sweeps(report, "threads", threads_of)]
