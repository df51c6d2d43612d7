"""Renders the report as the JSON that Bencher and github-action-benchmark read."""

import json
from collections.abc import Iterator

from lockstep._base.text import one_line
from lockstep._render import ratios, scenarios, wording
from lockstep._render.times import own_rate
from lockstep._schema.measurements import Latency
from lockstep._schema.report import Case, Report, Result

_NS_IN_A_MS = 1e6


def _timed(report: Report) -> Iterator[tuple[str, Case, Result, Latency]]:
    for case in report.cases:
        for result in case.results:
            if result.latency_ms:
                yield one_line(f"{scenarios.series_title(case)} / {result.label}"), case, result, result.latency_ms


def to_bencher(report: Report) -> str:
    """Returns version 0 of the Bencher Metric Format, whose latency is in nanoseconds."""
    found: dict[str, dict[str, dict[str, float]]] = {}
    for name, _, result, latency in _timed(report):
        times = {"value": result.time_ms or 0, "lower_value": latency.min, "upper_value": latency.max}
        found[name] = {"latency": {key: _NS_IN_A_MS * ms for key, ms in times.items()}}
        if (rate := own_rate(result)) is not None:
            found[name]["throughput"] = {"value": rate}
        if result.generation:
            found[name]["first-token"] = {"value": _NS_IN_A_MS * result.generation.first_token_ms}
        if speed := result.vs_reference:
            ends = {"value": speed.ratio, "lower_value": speed.low, "upper_value": speed.high}
            found[name]["ratio-to-reference"] = {key: end for key, end in ends.items() if end}
    return json.dumps(found, indent=1) + "\n"


def to_github_action_benchmark(report: Report) -> str:
    """Returns the input of its tool customSmallerIsBetter."""
    found = []
    for name, case, result, latency in _timed(report):
        ran = " ".join(filter(None, [result.engine, result.version])) or result.label
        extra = one_line(f"Lockstep: {ran}, outputs: {wording.check(case, result)}")
        found.append(
            {"extra": extra, "name": name, "unit": "ms", "value": result.time_ms, "range": f"± {latency.std:.3g}"}
        )
        if result.generation:
            first_ms = result.generation.first_token_ms
            found.append({"extra": extra, "name": f"{name}, first token", "unit": "ms", "value": first_ms})
        if speed := result.vs_reference:
            title = one_line(f"{name} ÷ {case.results[0].label}")
            words = f"{extra}, {ratios.with_caveats(case, result, speed)}"
            found.append({"extra": words, "name": title, "unit": "×", "value": speed.ratio})
    return json.dumps(found, indent=1) + "\n"
