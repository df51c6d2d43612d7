"""Gives warnings about a measurement, each with its likely cause and the fix."""

from collections.abc import Iterator, Sequence

import numpy as np

from lockstep._base.diagnostics import Caution, Diagnostic, Note
from lockstep._schema.report import Result
from lockstep._stats.intervals import round_ms
from lockstep._stats.needs import WORKERS
from lockstep._stats.ratios import TAIL_PERCENTILE, differs_in_slow_calls

_TICK_S = 0.01
# This is counted in CPUs.
_NOTABLE_LOAD = 0.15
# This is the spread between the quartiles of the rounds' medians.
_NOTABLE_DRIFT = 0.15
_FEWEST_ROUNDS_FOR_DRIFT = 8


def cpus_taken(seconds: float, wall_s: float, rounds: int, cpus: int) -> float | None:
    """Turns the CPU time that something else took into CPUs, or into None if the turns were too short to tell."""
    if wall_s <= _TICK_S * 20 * rounds**0.5:
        return None
    # Each CPU's counters are rounded to ticks at both ends of each round, and those errors add up as their square root.
    error_s = _TICK_S * (rounds * cpus / 3) ** 0.5
    return seconds / wall_s if seconds > 3 * error_s else 0.0


def _drift(result: Result) -> float:
    if len(result.rounds) < _FEWEST_ROUNDS_FOR_DRIFT:
        return 0.0
    low, middle, high = np.percentile([*map(round_ms, result.rounds)], [25, 50, 75])
    return float((high - low) / middle)


def disturbances(results: Sequence[Result]) -> Iterator[Diagnostic]:
    """Says what else took CPU time while these were timed."""
    if (load := max((result.other_load or 0 for result in results), default=0)) > _NOTABLE_LOAD:
        yield Caution.OTHER_LOAD.of(cpus=load)
    if (stolen := max((result.stolen_load or 0 for result in results), default=0)) > _NOTABLE_LOAD:
        yield Caution.STOLEN_LOAD.of(cpus=stolen)


def _throttling(timed: Sequence[Result]) -> Iterator[Diagnostic]:
    for result in timed:
        host = result.host
        if host and result.threads and 0 < host.cpu_quota < min(result.threads + 0.5, len(host.cpuset)):
            yield Caution.CPU_QUOTA.of(quota=host.cpu_quota)
            break


def _figure_ms(name: str, result: Result) -> float:
    samples = [ms for one in result.rounds for ms in one.samples_ms]
    return float(np.mean(samples) if name == "mean" else np.percentile(samples, TAIL_PERCENTILE))


def _unclear_speeds(timed: Sequence[Result]) -> Iterator[Diagnostic]:
    unclear = []
    for result in timed:
        if not (median := result.vs_reference):
            continue
        if found := differs_in_slow_calls(median, result.mean_vs_reference, result.tail_vs_reference):
            name, ratio = found
            own_ms, first_ms = (_figure_ms(name, one) for one in (result, timed[0]))
            yield Caution.SLOW_CALLS.of(result.label, figure=name, ratio=ratio.ratio, own_ms=own_ms, first_ms=first_ms)
        elif median.verdict == "unclear":
            # More time cannot narrow an allowance for the spread between runs.
            is_close = median.assumed and len({one.process for one in result.rounds}) >= WORKERS
            unclear += [] if is_close else [result.label]
    if unclear:
        yield Note.UNCLEAR_SPEED.of(*unclear)


def noise_warnings(results: Sequence[Result]) -> list[Diagnostic]:
    timed = [result for result in results if result.latency_ms]
    if not timed:
        return []
    warnings = [*_throttling(timed), *disturbances(timed)]
    worst = max(timed, key=_drift)
    if not warnings and _drift(worst) > _NOTABLE_DRIFT:
        warnings.append(Caution.DRIFT.of(worst.label, share=_drift(worst)))
    return [*warnings, *_unclear_speeds(timed)]


def unlike_hardware(results: Sequence[Result]) -> list[Diagnostic]:
    timed = [(result, result.vs_reference) for result in results if result.vs_reference]
    apart = {
        "device": [result.label for result, _ in timed if result.device != results[0].device],
        "host": [result.label for result, ratio in timed if ratio.across_hosts],
    }
    found = [Caution.OTHER_HARDWARE.of(*labels, what=what) for what, labels in apart.items() if labels]
    for result, _ in timed:
        if result.threads != results[0].threads and not (result.device or results[0].device):
            found.append(Caution.OTHER_THREADS.of(result.label, threads=result.threads, first=results[0].threads))
    return found
