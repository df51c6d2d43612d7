"""Gives the times that are shown, which always divide into the ratios that are shown.

Ratios come from paired rounds, in which the machine's drift cancels. It does not cancel between two medians over the
whole run. So one backend's time is its own, and every other time follows from a ratio.
"""

from lockstep._schema.measurements import Ratio
from lockstep._schema.report import Case, Result

CAPTION = "The first backend's time is its median, or its mean for a mix. The others follow from paired turns with it."


def has_baselines(case: Case) -> bool:
    return any(result.baseline for result in case.results)


def shown_ratio(case: Case, result: Result) -> Ratio | None:
    """Returns the ratio that stands beside its time. With --against, that is the one to its baseline."""
    return result.vs_baseline if has_baselines(case) else result.vs_reference


def anchor(case: Case, result: Result) -> tuple[Result, float]:
    """Returns the result that its time follows from, and its time divided by that one's."""
    baseline = next((one for one in case.results if one.label == result.baseline), None)
    if baseline and result.vs_baseline:
        found, ratio = anchor(case, baseline)
        return found, ratio * result.vs_baseline.ratio
    if not (first := next((one for one in case.results if one.time_ms), None)):
        return result, 1
    to_first = result.vs_reference if first is case.results[0] else result.vs_others.get(first.label)
    return (first, to_first.ratio) if to_first else (result, 1)


def shown_ms(case: Case, result: Result) -> float | None:
    found, ratio = anchor(case, result)
    return found.time_ms and found.time_ms * ratio


def own_rate(result: Result) -> float | None:
    if result.throughput:
        return result.throughput.samples_per_s
    return result.generation.tokens_per_s if result.generation else None


def shown_rate(case: Case, result: Result) -> float | None:
    """Returns its samples or tokens a second. A rate under a limit was searched for, and is shown as it was found."""
    if result.throughput and result.throughput.max_latency_ms:
        return result.throughput.samples_per_s
    found, ratio = anchor(case, result)
    rate = own_rate(found)
    return rate and rate / ratio


def shown_gflops(case: Case, result: Result) -> float | None:
    time_ms = shown_ms(case, result)
    return result.gflops * result.time_ms / time_ms if result.gflops and result.time_ms and time_ms else None


def shown_first_token_ms(case: Case, result: Result) -> float | None:
    first, own = case.results[0].generation, result.generation
    if first and own and own.first_token_vs_reference:
        return first.first_token_ms * own.first_token_vs_reference.ratio
    return own.first_token_ms if own else None
