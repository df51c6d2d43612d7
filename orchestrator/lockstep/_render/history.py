"""Words a history's steps, and computes the geometry of its charts. Positions are percentages."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep._render.charts import LogAxis
from lockstep._schema.differences import changes_text
from lockstep._schema.history import History, Series, Step

_DATES_SHOWN = 5
_UNITS = {"memory": "peak MB", "load": "seconds to compile with no cache and make the first call"}


def steps_in_order(history: History) -> list[tuple[Series, Step]]:
    """Returns every step with its series, the latest first."""
    return sorted(((one, step) for one in history.all_series for step in one.steps), key=lambda pair: -pair[1].report)


def headline(history: History) -> str:
    count = len(steps_in_order(history))
    reports = len(history.reports)
    first, last = (history.reports[index].created[:10] for index in (0, -1))
    steps = f"{count or 'No'} step{'' if count == 1 else 's'}"
    return f"{steps} in {reports:,} report{'s' if reports > 1 else ''}, from {first} to {last}"


def date(history: History, report: int) -> str:
    return history.reports[report].created[:16].replace("T", " ")


def what_happened(series: Series, step: Step) -> str:
    against = f" against {series.reference}" if step.kind == "speed" and series.reference else ""
    return f"{step.text}{against}"


def what_changed(series: Series, step: Step) -> str:
    of_reference = changes_text(step.reference_changes)
    parts = [changes_text(step.changes), of_reference and f"for {series.reference}: {of_reference}"]
    return "; ".join(filter(None, parts)) or "nothing that the reports record"


@dataclass(frozen=True)
class Timeline:
    """Holds the series of one case that share an axis. Reports are evenly spaced, whatever their dates."""

    history: History
    case: str
    unit: str
    series: Sequence[Series]
    axis: LogAxis

    def x(self, report: int) -> float:
        return round(1 + 98 * report / max(len(self.history.reports) - 1, 1), 2)

    def y(self, value: float) -> float:
        return round(100 - self.axis.at(value), 2)

    def path(self, series: Series) -> str:
        points = zip(series.reports, series.values, strict=True)
        return " ".join(f"{self.x(report)},{self.y(value)}" for report, value in points)

    def levels(self, series: Series) -> Iterator[tuple[int, int, float]]:
        """Yields the first report, the last report and the median of each stretch between lasting steps."""
        starts = [series.reports.index(step.report) for step in series.steps if step.factor]
        for start, end in itertools.pairwise([0, *starts, len(series.values)] if series.values else []):
            yield series.reports[start], series.reports[end - 1], float(np.median(series.values[start:end]))

    def shows(self, series: Series) -> bool:
        """Says whether the steps of a series are marked in this chart."""
        return (series.case, series.figure) == (self.case, self.series[0].figure)

    def dated(self) -> list[int]:
        return sorted({*np.linspace(0, len(self.history.reports) - 1, _DATES_SHOWN).round().astype(int).tolist()})


def timelines(history: History) -> list[Timeline]:
    groups = defaultdict(list)
    for one in (one for one in history.all_series if one.values):
        groups[one.case, _UNITS.get(one.figure) or (f"time ÷ {one.reference}'s" if one.reference else "ms")].append(one)
    cases = [*dict.fromkeys(case for case, _ in groups)]
    return [
        Timeline(history, case, unit, series, LogAxis.around([value for one in series for value in one.values], 1.06))
        for (case, unit), series in sorted(groups.items(), key=lambda item: cases.index(item[0][0]))
    ]
