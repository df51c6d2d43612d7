"""Applies the gates on speed. Each returns its findings and its warnings."""

import math
from collections.abc import Sequence

from lockstep._schema.report import Ratio, Result


def slowdown_gate(results: Sequence[Result], percent: float | None) -> tuple[list[str], list[str]]:
    """Gives a finding if the whole interval is above the limit, and a warning if the interval straddles it."""
    findings, warnings = [], []
    for result in results[1:]:
        if percent is not None and (speed := result.vs_reference):
            slowdown = f"{result.label} takes {speed.ratio:.3f} times as long as {results[0].label}"
            if speed.low is not None and speed.low > 1 + percent / 100:
                findings.append(f"{slowdown}, beyond --max-slowdown {percent:g}")
            elif speed.high is None or speed.high > 1 + percent / 100:
                warnings.append(f"{slowdown}, which may be beyond --max-slowdown {percent:g}: measure for longer")
    return findings, warnings


def speed_up_gate(found: Ratio, least: float) -> tuple[list[str], list[str]]:
    """Judges by the estimate, since a gain has to be shown. An interval that straddles the limit gives a warning."""
    speed_up, is_near = f"the speed-up is {found.ratio:.3f}", (found.low or 0) < least <= (found.high or math.inf)
    findings = [f"{speed_up}, below --min-speedup {least:g}"] if found.ratio < least else []
    return findings, [f"{speed_up}, too near --min-speedup {least:g} to be sure: measure for longer"] if is_near else []
