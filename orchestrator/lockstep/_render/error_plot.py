"""Computes the geometry of `locate`'s plot of error along the graph. Positions are percentages."""

import math
from dataclasses import dataclass

from lockstep._render import wording
from lockstep._render.charts import LogAxis
from lockstep._schema.location import ErrorPoint, Location

# Below the logarithmic scale lies a row for errors of exactly 0.
_SCALE_HEIGHT = 90
_SMALLEST, _LARGEST = 1e-16, 1e8
_MOST_LABELS = 8


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    title: str
    # This is False for a difference that rel_rms does not measure.
    has_figure: bool


class ErrorPlot:
    def __init__(self, found: Location) -> None:
        self._found = found
        indices = [node.index for node in found.errors] + [node.index for node in found.nodes]
        self._first, self._last = min(indices), max(indices)
        points = [point for node in found.errors for point in (node.carried, node.own, node.fused) if point]
        figures = [found.tolerance or 1e-4, *(point.rel_rms for point in points if point.rel_rms)]
        powers = [math.log10(min(max(figure, _SMALLEST), _LARGEST)) for figure in figures]
        self._powers = range(math.floor(min(powers)), math.floor(max(powers)) + 2)
        self._axis = LogAxis(10.0 ** self._powers[0], 10.0 ** self._powers[-1])

    def x(self, index: int) -> float:
        return round(2 + 96 * (index - self._first) / max(self._last - self._first, 1), 2)

    def y(self, error: float) -> float:
        return round(_SCALE_HEIGHT * (1 - self._axis.at(error) / 100), 2) if error else 100

    def levels(self) -> list[float]:
        return [0, *(10.0**power for power in self._powers[:: math.ceil(len(self._powers) / _MOST_LABELS)])]

    def indices(self) -> range:
        steps = (factor * 10**power for power in range(9) for factor in (1, 2, 5))
        step = next(step for step in steps if (self._last - self._first) / step < _MOST_LABELS)
        return range(math.ceil(self._first / step) * step, self._last + 1, step)

    def marks(self, series: str) -> list[Mark]:
        marks = []
        for node in self._found.errors:
            point: ErrorPoint | None = getattr(node, series)
            if point and (point.differs or point.rel_rms is not None):
                has_figure = not point.differs or (point.rel_rms or 0) > 0
                figure = wording.error_figure(point.rel_rms)
                title = f"{wording.node_title(node)}: {figure}{', differs' if point.differs else ''}"
                y = self.y(point.rel_rms or 0) if has_figure else 0.0
                marks.append(Mark(self.x(node.index), y, title, has_figure))
        return marks
