"""Computes the plots that have two logarithmic axes: the roofline, and the curve of each swept size."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lockstep._render import costs, mixes, scenarios, times, wording
from lockstep._render.charts import LogAxis
from lockstep._schema.measurements import Roofline
from lockstep._schema.report import Case, Report

# These are in percent of the roofline's plot.
_LETTER_WIDTH, _LINE_HEIGHT = 0.7, 4


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    title: str = ""


@dataclass(frozen=True)
class Label:
    """Ends a line that runs down through its points. Its place is in percent of the plot, from the top left."""

    text: str
    x: float
    top: float
    y: float

    @property
    def is_left(self) -> bool:
        return self.x + _LETTER_WIDTH * len(self.text) > 100

    def covers(self, other: "Label") -> bool:
        """Says whether its text lies across the other's line or text."""
        width = _LETTER_WIDTH * (len(self.text) + 1)
        is_across = -width < other.x - self.x <= 0 if self.is_left else 0 <= other.x - self.x < width
        return is_across and other.top - _LINE_HEIGHT < self.y < other.y + _LINE_HEIGHT


@dataclass(frozen=True)
class Plot:
    title: str
    x_title: str
    y_title: str
    # These are keyed by the backend's label.
    points: dict[str, list[Point]]
    x: LogAxis
    y: LogAxis
    x_ticks: Sequence[float]
    # A curve joins each backend's points.
    is_curve: bool = False
    # These limits are keyed by the words that stand beside them.
    roofs: dict[str, list[Point]] = field(default_factory=dict)
    labels: Sequence[Label] = ()

    def path(self, points: Sequence[Point]) -> str:
        return " ".join(f"{self.x.at(point.x)},{100 - self.y.at(point.y):.2f}" for point in points)


def _placed(groups: Mapping[str, Sequence[Point]], x: LogAxis, y: LogAxis) -> list[Label]:
    """Puts each title below its points, which lie one above the other, and as far down as it needs to cover nothing."""
    labels = []
    for title, points in groups.items():
        heights = [100 - y.at(point.y) for point in points]
        labels.append(Label(title, x.at(points[0].x), min(heights), max(heights) + _LINE_HEIGHT))
    labels.sort(key=lambda label: (-label.x, label.y))
    for place, label in enumerate(labels):
        # A later title at the same place moves down itself.
        others = labels[:place] + [one for one in labels[place + 1 :] if one.x != label.x]
        while any(map(label.covers, others)):
            label = labels[place] = replace(label, y=label.y + 1)
    return labels


def _roofline(roofline: Roofline, cases: Sequence[Case]) -> Plot | None:
    points, named = defaultdict(list), defaultdict(list)
    for case in cases:
        for result in case.results:
            gflops, share = times.shown_gflops(case, result), costs.roofline_share(result)
            if result.intensity and gflops and share:
                rate = f"{wording.figure(gflops)} GFLOP/s, {share}"
                rate += "" if result.saves_arithmetic else " of the roofline"
                points[result.label].append(Point(result.intensity, gflops, f"{case.name}, {result.label}: {rate}"))
                named[result.label if len(cases) == 1 else case.name].append(points[result.label][-1])
    if not (shown := [point for some in points.values() for point in some]):
        return None
    peak, memory, cache = roofline.gflops, roofline.bandwidths[-1].gb_s, roofline.bandwidths[0].gb_s
    x = LogAxis.around([peak / cache / 4, 4 * peak / memory, *(point.x for point in shown)])
    y = LogAxis.around([1.5 * peak, x.low * memory, *(point.y for point in shown)])
    roofs = {
        f"{name}, {wording.figure(rate)} GB/s": [Point(x.low, x.low * rate), Point(peak / rate, peak)]
        for name, rate in (("fastest cache", cache), ("memory", memory))
    }
    roofs[f"float32 peak, {wording.figure(peak)} GFLOP/s"] = [Point(peak / cache, peak), Point(x.high, peak)]
    title = f"{roofline.threads} thread{'s' if roofline.threads > 1 else ''}"
    return Plot(
        title, "operations for each byte", "GFLOP/s", points, x, y, x.ticks(), roofs=roofs, labels=_placed(named, x, y)
    )


def rooflines(report: Report) -> list[Plot]:
    """Returns a plot for each set of limits, since those go with the machine and the thread count."""
    groups: dict[str, tuple[Roofline, list[Case]]] = {}
    for case in report.cases:
        if case.roofline:
            groups.setdefault(case.roofline.model_dump_json(), (case.roofline, []))[1].append(case)
    return [plot for roofline, cases in groups.values() if (plot := _roofline(roofline, cases))]


def _curve(swept: str, cases: dict[int, Case]) -> Plot:
    points = defaultdict(list)
    for size, case in sorted(cases.items()):
        for result in case.results:
            if time_ms := times.shown_ms(case, result):
                rate = f", {wording.figure(times.shown_gflops(case, result))} GFLOP/s" if result.gflops else ""
                title = f"{result.label} at {swept}={size}: {wording.figure(time_ms)} ms{rate}"
                points[result.label].append(Point(size, time_ms, title))
    names = [case.name.split() for case in cases.values()]
    shared = " ".join(word for word in names[0] if all(word in name for name in names))
    x, y = LogAxis.around([*cases]), LogAxis.around([point.y for some in points.values() for point in some])
    ticks = sorted(cases) if x.has_room_for(sorted(cases)) else x.ticks()
    title = f"{shared or cases[min(cases)].model}, by {swept}"
    return Plot(title, swept, scenarios.time_title(cases[min(cases)]), points, x, y, ticks, is_curve=True)


def size_curves(report: Report) -> Iterator[Plot]:
    """Yields a curve for each group of cases that differ in one size alone. The batch has a chart of its own."""
    groups: dict[tuple[str, object], dict[int, Case]] = defaultdict(dict)
    for case in (case for case in report.cases if any(result.latency_ms for result in case.results)):
        threads = max(result.threads or 0 for result in case.results)
        # A size such as `past + 1` follows from the others.
        sizes = {name: size for name, size in case.dims.items() if "+" not in name and size > 0}
        for swept, size in sizes.items():
            others = frozenset(sizes.items() - {(swept, size)})
            groups[swept, (case.model, case.measure, others, threads, case.batch_size)].setdefault(size, case)
    return (_curve(swept, cases) for (swept, _), cases in groups.items() if len(cases) > 1)


def mix_curve(case: Case) -> Plot | None:
    """Returns each backend's time against the size of a request."""
    points = defaultdict(list)
    for group in mixes.groups(case, mixes.PLOTTED_GROUPS):
        for label, time_ms in group.times_ms.items():
            title = f"{label} at {group.title}: {wording.figure(time_ms)} ms"
            points[label].append(Point(max(group.size, 1), time_ms, title))
    if not (case.mix and (shown := [point for some in points.values() for point in some])):
        return None
    x, y = LogAxis.around([point.x for point in shown]), LogAxis.around([point.y for point in shown])
    return Plot("Time by size", mixes.dimension(case.mix), "mean ms", points, x, y, x.ticks(), is_curve=True)


def frontier(case: Case) -> Plot | None:
    """Returns each backend's best trade-offs between throughput and latency, as the search measured them."""
    points = {
        result.label: [
            Point(one.p50_ms, one.samples_per_s, f"{one.instances} × {one.threads} threads at batch {one.batch_size}")
            for one in sorted(result.throughput.set_ups, key=lambda one: one.p50_ms)
            if one.on_frontier
        ]
        for result in case.results
        if result.throughput
    }
    if not (shown := [point for some in points.values() for point in some]):
        return None
    x, y = LogAxis.around([point.x for point in shown]), LogAxis.around([point.y for point in shown])
    return Plot("The frontier", "median ms of a call", "samples/s", points, x, y, x.ticks(), is_curve=True)
