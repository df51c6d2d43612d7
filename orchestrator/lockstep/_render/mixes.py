"""Words how the backends serve requests of several sizes, and at which size the winner changes."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from lockstep._render.wording import figure, table
from lockstep._schema.measurements import MixSpec
from lockstep._schema.report import Case, Result

_TABLED_GROUPS, _JUDGED_GROUPS, PLOTTED_GROUPS = 4, 8, 24
# A smaller lead in a few requests may be chance.
_LEAST_LEAD = 1.05


@dataclass(frozen=True)
class Group:
    """Holds requests of about one size."""

    title: str
    # These are means.
    size: float
    times_ms: Mapping[str, float]


def dimension(mix: MixSpec) -> str:
    return " × ".join(mix.dimensions) or "size"


def _span(sizes: Collection[int]) -> str:
    return "..".join(map(str, dict.fromkeys([min(sizes), max(sizes)])))


def setting(mix: MixSpec) -> str:
    count = f"{len(mix.sizes)} of {mix.total:,}" if mix.total > len(mix.sizes) else len(mix.sizes)
    return f"{count} requests, {dimension(mix)} {_span(mix.sizes)}"


def groups(case: Case, most: int) -> list[Group]:
    """Splits the sizes evenly on a logarithmic scale, and leaves out the parts that hold no request."""
    times = {result.label: result.mix.request_ms for result in case.results if result.mix and result.mix.request_ms}
    if not (case.mix and times):
        return []
    sizes = case.mix.sizes
    logs = [math.log(max(size, 1)) for size in sizes]
    parts = defaultdict(list)
    for index, log in enumerate(logs):
        place = int(most * (log - min(logs)) / (max(logs) - min(logs) or 1))
        parts[sizes[index] if len({*sizes}) <= most else min(place, most - 1)].append(index)
    return [
        Group(
            _span([sizes[index] for index in part]),
            statistics.fmean(sizes[index] for index in part),
            {label: statistics.fmean(each[index] for index in part) for label, each in times.items()},
        )
        for _, part in sorted(parts.items())
    ]


def _serving(result: Result) -> str:
    assert result.mix
    buckets = result.mix.buckets
    if not buckets:
        return "any size"
    return f"padded to {' '.join(map(str, buckets))}" if result.mix.is_padded else f"{len(buckets)} builds"


def tables(case: Case) -> dict[str, list[list[str]]]:
    served = [result for result in case.results if result.mix]
    timed = [result.latency_ms if result.mix and result.mix.request_ms else None for result in served]
    columns = {
        "serves": [*map(_serving, served)],
        "p50 ms": [figure(one.median if one else None) for one in timed],
        "p99 ms": [figure(one.p99 if one else None) for one in timed],
        "new size, +ms": [figure(result.mix.first_call_extra_ms if result.mix else None) for result in served],
    }
    labels = [result.label for result in served]
    found = {"How the mix is served": table("backend", labels, columns)} if served else {}
    if parts := groups(case, _TABLED_GROUPS):
        by_size = {part.title: [figure(part.times_ms.get(label)) for label in labels] for part in parts}
        found["Mean ms by size"] = table("mean ms by size", labels, by_size)
    return found


def _crossing(before: Group, after: Group, old: str, new: str) -> int:
    """Returns the size at which two backends take equally long, on straight lines between two groups."""
    behind, ahead = (abs(group.times_ms[new] - group.times_ms[old]) for group in (before, after))
    return round(before.size + (after.size - before.size) * behind / (behind + ahead))


def change_of_winner(case: Case, labels: Collection[str]) -> str:
    """Says which of these backends is the fastest at which sizes."""
    winners = []
    for group in groups(case, _JUDGED_GROUPS):
        ranked = sorted((time_ms, label) for label, time_ms in group.times_ms.items() if label in labels)
        if len(ranked) > 1 and ranked[0][0] * _LEAST_LEAD < ranked[1][0]:
            winners.append((ranked[0][1], group))
    if not (case.mix and winners):
        return ""
    changes = [
        f"{new} from about {_crossing(before, after, old, new)}"
        for (old, before), (new, after) in itertools.pairwise(winners)
        if old != new
    ]
    if not changes:
        return f"No other backend clearly beats {winners[0][0]} at any size."
    first = f"{winners[0][0]} is the fastest on the smallest requests"
    return f"By {dimension(case.mix)}, {', then '.join([first, *changes])}."
