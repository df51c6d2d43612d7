"""Applies the gates on speed, memory and load time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from lockstep._base.diagnostics import Diagnostic, Finding, Undecided
from lockstep._config.specs import TimingSpec
from lockstep._schema.measurements import Ratio
from lockstep._schema.report import Result
from lockstep._stats.costs import COSTS, Cost
from lockstep._stats.ratios import LEAST_CHANGE, TAIL_PERCENTILE, Pairing, first_tokens, time_percentile

Standing = Literal["within", "undecided", "beyond"]
# Once other processes take this share of the CPUs, most calls are interrupted, and chance decides by how much.
_HEAVY_LOAD = 0.25
# The calls up to this percentile are the least disturbed.
_QUIET_PERCENTILE = 25


def standing(found: Ratio, percent: float, *, is_last_look: bool = True) -> Standing:
    """Says where a ratio of medians stands to a limit on the slowdown.

    When there is no more to measure, a clear slowdown counts by its estimate. So a tighter limit never passes more.
    """
    limit, low = 1 + percent / 100, found.low or 0
    if low > limit or (is_last_look and low > 1 + LEAST_CHANGE and found.ratio > limit):
        return "beyond"
    return "within" if (found.high or math.inf) <= limit else "undecided"


def standing_of_slow_calls(found: Ratio, percent: float) -> Standing:
    """Does the same for a mean or a tail. Any load makes those vary, so only a likely excess is undecided."""
    limit, low = 1 + percent / 100, found.low or 0
    return "beyond" if low > limit else "undecided" if math.sqrt(low * found.ratio) > limit else "within"


def standings(pairing: Pairing, percent: float, *, is_last_look: bool = True) -> Iterator[tuple[str, Ratio, Standing]]:
    """Yields each figure that is gated: words that qualify it, its ratio and its standing."""
    yield "", (median := pairing.median()), standing(median, percent, is_last_look=is_last_look)
    for words, found in ((" on average", pairing.mean()), (f" at p{TAIL_PERCENTILE}", pairing.tail())):
        if found:
            yield words, found, standing_of_slow_calls(found, percent)


def gated(results: Sequence[Result]) -> list[tuple[Result, Result]]:
    """Pairs each result that the gates apply to with its baseline, or else with the first. Both have finished."""
    by_label = {result.label: result for result in results}
    pairs = [(one, by_label[one.baseline]) for one in results if one.baseline] or [(x, results[0]) for x in results[1:]]
    return [(result, other) for result, other in pairs if result.status == other.status == "ok"]


def _may_be_load(pairing: Pairing, results: Sequence[Result], limit: float) -> bool:
    """Says whether the machine was busy, and the least disturbed calls do not show a slowdown beyond the limit."""
    if all((one.other_load or 0) < _HEAVY_LOAD * (one.threads or 1) for one in results):
        return False
    ours, theirs = (time_percentile(rounds, _QUIET_PERCENTILE) for rounds in (pairing.rounds, pairing.reference))
    return ours / theirs <= limit


def slowdown_gate(results: Sequence[Result], percent: float | None, comparisons: int = 1) -> Iterator[Diagnostic]:
    """Says which backends are beyond the limit, and which may be. Against a baseline, any clear slowdown is beyond."""
    for result, first in gated(results):
        if not (result.vs_baseline if result.baseline else result.vs_reference):
            continue
        pairing = Pairing(result.rounds, first.rounds, result.engine == first.engine, comparisons)
        if percent is None:
            if result.baseline and (found := pairing.median()).verdict == "slower":
                is_in_doubt = _may_be_load(pairing, (result, first), 1 + LEAST_CHANGE)
                slower = Undecided.SLOWER_UNDER_LOAD if is_in_doubt else Finding.SLOWER_THAN_BASELINE
                yield slower.of(result.label, reference=first.label, ratio=found.ratio)
            continue
        each = [(*one, pairing) for one in standings(pairing, percent)]
        if result.generation:
            start = replace(pairing, rounds=first_tokens(result.rounds), reference=first_tokens(first.rounds))
            each.append((" to the first token", start.median(), standing(start.median(), percent), start))
        words, found, worst, judged = max(each, key=lambda one: (one[2] == "beyond", one[2] != "within"))
        if worst != "within":
            is_shown = worst == "beyond" and not _may_be_load(judged, (result, first), 1 + percent / 100)
            kind = Finding.SLOWDOWN if is_shown else Undecided.OPEN_SLOWDOWN
            yield kind.of(result.label, reference=first.label, ratio=found.ratio, figure=words, percent=percent)


def cost_gate(cost: Cost, found: Ratio | None, percent: float, label: str, reference: str) -> Iterator[Diagnostic]:
    facts = {"reference": reference, "cost": cost.title, "flag": cost.flag, "percent": percent}
    if not found:
        yield Undecided.COST_UNKNOWN.of(label, output=None, **facts)
    elif (state := standing(found, percent)) != "within":
        kind = Finding.COST_RISE if state == "beyond" else Undecided.OPEN_COST_RISE
        yield kind.of(label, output=None, ratio=found.ratio, **facts)


def cost_gates(results: Sequence[Result], timing: TimingSpec) -> Iterator[Diagnostic]:
    for (result, other), cost in itertools.product(gated(results), COSTS.values()):
        if (percent := cost.limit(timing)) is not None:
            found = cost.paired(cost.values(result), cost.values(other), timing.comparisons)
            yield from cost_gate(cost, found, percent, result.label, other.label)


def latency_gate(results: Sequence[Result]) -> Iterator[Diagnostic]:
    """Gives a finding for each backend that meets --max-latency at no rate."""
    for result in results:
        if (found := result.throughput) and not found.samples_per_s:
            kind = Finding.QUEUE_OVER_LIMIT if found.requests else Finding.CALL_OVER_LIMIT
            counts = {"late": found.late_requests, "requests": found.requests}
            yield kind.of(result.label, output=None, limit_ms=found.max_latency_ms, call_ms=found.p50_ms, **counts)


def speed_up_gate(found: Ratio, least: float) -> Iterator[Diagnostic]:
    if (found.low or 0) < least:
        kind = Finding.LOW_SPEED_UP if (found.high or math.inf) < least else Undecided.OPEN_SPEED_UP
        yield kind.of(ratio=found.ratio, least=least)
