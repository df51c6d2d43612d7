"""Applies the gates on speed. Each returns its findings and its warnings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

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


def slowdown_gate(
    results: Sequence[Result], percent: float | None, comparisons: int = 1, *, is_strict: bool = False
) -> tuple[list[str], list[str]]:
    """Gives a finding for a backend beyond the limit. An undecided one gets a warning, or a finding if it is strict."""
    findings, warnings, first = list[str](), list[str](), results[0]
    for result in results[1:]:
        if percent is not None and result.vs_reference:
            pairing = Pairing(result.rounds, first.rounds, result.engine == first.engine, comparisons)
            each = [*standings(pairing, percent)]
            if result.generation:
                start = replace(pairing, rounds=first_tokens(result.rounds), reference=first_tokens(first.rounds))
                each.append((" to the first token", start.median(), standing(start.median(), percent)))
            words, found, worst = max(each, key=lambda one: (one[2] == "beyond", one[2] != "within"))
            slowdown = f"{result.label} takes {found.ratio:.3f} times as long as {first.label}{words}"
            if worst == "beyond":
                findings.append(f"{slowdown}, beyond --max-slowdown {percent:g}")
            elif worst == "undecided":
                doubt = f"{slowdown}, which may be beyond --max-slowdown {percent:g}: measure for longer"
                (findings if is_strict else warnings).append(doubt)
    return findings, warnings


def latency_gate(results: Sequence[Result]) -> list[str]:
    """Gives a finding for each backend that meets --max-latency at no rate."""
    findings = []
    for result in results:
        if (found := result.throughput) and not found.samples_per_s:
            cause = f"a call takes {found.p50_ms:.3g} ms in its quickest one"
            if found.requests:
                cause = f"{found.late_requests} of {found.requests} requests were late even at the lowest rate tried"
            findings.append(f"{result.label} meets --max-latency {found.max_latency_ms:g} in no set-up: {cause}")
    return findings


def speed_up_gate(found: Ratio, least: float) -> tuple[list[str], list[str]]:
    """Judges by the estimate, since a gain has to be shown. An interval that straddles the limit gives a warning."""
    speed_up, is_near = f"the speed-up is {found.ratio:.3f}", (found.low or 0) < least <= (found.high or math.inf)
    findings = [f"{speed_up}, below --min-speedup {least:g}"] if found.ratio < least else []
    return findings, [f"{speed_up}, too near --min-speedup {least:g} to be sure: measure for longer"] if is_near else []
