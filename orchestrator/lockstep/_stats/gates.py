"""Applies the gates on speed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from lockstep._base.diagnostics import Diagnostic, Finding, Undecided
from lockstep._schema.report import Ratio, Result
from lockstep._stats.ratios import LEAST_CHANGE, TAIL_PERCENTILE, Pairing, first_tokens

Standing = Literal["within", "undecided", "beyond"]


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


def slowdown_gate(results: Sequence[Result], percent: float | None, comparisons: int = 1) -> Iterator[Diagnostic]:
    """Says which backends are beyond the limit, and which may be."""
    first = results[0]
    for result in results[1:]:
        if percent is not None and result.vs_reference:
            pairing = Pairing(result.rounds, first.rounds, result.engine == first.engine, comparisons)
            each = [*standings(pairing, percent)]
            if result.generation:
                start = replace(pairing, rounds=first_tokens(result.rounds), reference=first_tokens(first.rounds))
                each.append((" to the first token", start.median(), standing(start.median(), percent)))
            words, found, worst = max(each, key=lambda one: (one[2] == "beyond", one[2] != "within"))
            if worst != "within":
                kind = Finding.SLOWDOWN if worst == "beyond" else Undecided.OPEN_SLOWDOWN
                yield kind.of(result.label, reference=first.label, ratio=found.ratio, figure=words, percent=percent)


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
