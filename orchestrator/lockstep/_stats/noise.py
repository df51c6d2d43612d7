"""Gives warnings about a measurement, each with its likely cause and the fix."""

from collections.abc import Iterator, Sequence

import numpy as np

from lockstep._base.text import listed
from lockstep._schema.report import Result
from lockstep._stats.ratios import differs_in_slow_calls

# This is counted in CPUs.
_NOTABLE_LOAD = 0.15
# This is the spread between the quartiles of the rounds' medians.
_NOTABLE_DRIFT = 0.15
_FEWEST_ROUNDS_FOR_DRIFT = 8
_ENOUGH_PROCESSES = 5


def _drift(result: Result) -> float:
    if len(result.rounds) < _FEWEST_ROUNDS_FOR_DRIFT:
        return 0.0
    low, middle, high = np.percentile([np.median(one.samples_ms) for one in result.rounds], [25, 50, 75])
    return float((high - low) / middle)


def _causes(timed: Sequence[Result]) -> Iterator[str]:
    for result in timed:
        host = result.host
        if host and result.threads and 0 < host.cpu_quota < min(result.threads + 0.5, len(host.cpuset)):
            remedy = "raise the quota, or use a cpuset in its place"
            yield f"a CPU quota of {host.cpu_quota:g} can throttle the engines' threads: {remedy}"
            break
    if (load := max(result.other_load or 0 for result in timed)) > _NOTABLE_LOAD:
        yield f"other load took {load:.1f} CPUs during the timing: stop it, or move the run to free CPUs with taskset"
    if (stolen := max(result.stolen_load or 0 for result in timed)) > _NOTABLE_LOAD:
        yield f"the hypervisor gave {stolen:.1f} CPUs to other load during the timing: use dedicated cores"


def _unclear_speeds(timed: Sequence[Result]) -> Iterator[str]:
    unclear = []
    for result in timed:
        if not (median := result.vs_reference):
            continue
        if found := differs_in_slow_calls(median, result.mean_vs_reference, result.tail_vs_reference):
            name, ratio = found[0], found[1].ratio
            yield f"{result.label}'s {name} is {ratio:.2f} times the first's, which its median hides"
        elif median.verdict == "unclear":
            # More time cannot narrow an allowance for the spread between runs.
            is_close = median.assumed and len({one.process for one in result.rounds}) >= _ENOUGH_PROCESSES
            unclear += [] if is_close else [result.label]
    if unclear:
        yield f"the speed of {listed(unclear)} is unclear: raise --max-time or --iterations"


def noise_warnings(results: Sequence[Result]) -> list[str]:
    timed = [result for result in results if result.latency_ms]
    if not timed:
        return []
    warnings = list(_causes(timed))
    worst = max(timed, key=_drift)
    if not warnings and _drift(worst) > _NOTABLE_DRIFT:
        warnings.append(
            f"{worst.label}'s time varies by {_drift(worst):.0%} between rounds, most likely from other load on the "
            "host or a changing clock speed: use a quiet machine with the performance governor"
        )
    warnings += _unclear_speeds(timed)
    return warnings


def unlike_hardware(results: Sequence[Result]) -> list[str]:
    timed = [(result, result.vs_reference) for result in results if result.vs_reference]
    apart = {
        "device": [result.label for result, _ in timed if result.device != results[0].device],
        "host": [result.label for result, ratio in timed if ratio.across_hosts],
    }
    return [
        f"{listed(labels)} ran on another {kind} than the first, so the ratio compares {kind}s too"
        for kind, labels in apart.items()
        if labels
    ]
