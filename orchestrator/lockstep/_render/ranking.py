"""Ranks the backends of a case that agree, and says whether one of them is clearly the fastest."""

import itertools
from collections.abc import Sequence

from lockstep._base.diagnostics import Note, of_kind
from lockstep._base.text import listed
from lockstep._engines.discovery import family_of
from lockstep._render import ratios, times
from lockstep._schema.measurements import Ratio
from lockstep._schema.report import Case, Result

# A smaller lead does not count, as in a ratio's verdict.
_LEAST_LEAD = 1.02


def timed_results(case: Case) -> list[Result]:
    return [result for result in case.results if result.status == "ok" and result.latency_ms]


def _time_ms(case: Case, result: Result) -> float:
    time_ms = times.shown_ms(case, result)
    assert time_ms
    return time_ms


def agreeing(case: Case) -> list[Result]:
    """Returns those that give the expected outputs, or else the group of the most engines. Ties go to the first."""
    timed = timed_results(case)
    if case.reference and all(result.label != case.reference for result in case.results):
        return [result for result in timed if result.agrees]
    pairs = {frozenset(pair.labels) for pair in case.agreement if pair.agrees}
    groups = []
    for one in (one for one in timed if case.verdict == "mismatch" or any(one.label in pair for pair in pairs)):
        group = [one]
        for other in timed:
            # Agreeing with the reference is enough. Any other group has to agree in every pair.
            judges = [one] if one.label == case.reference else group
            if all(frozenset((judge.label, other.label)) in pairs for judge in judges):
                group.append(other)
        groups.append([result for result in timed if any(result is member for member in group)])
    blamed = {label for one in of_kind(case.diagnostics, Note.PROBABLY_WRONG, Note.OWN_FAULT) for label in one.backends}
    trusted = (group for group in groups if blamed.isdisjoint(result.label for result in group))
    # Backends of one engine share its faults, and so have one vote.
    best = max(trusted, key=lambda group: len({family_of(one.engine or one.label) for one in group}), default=[])
    return best if len(best) > 1 else []


def ranked(case: Case) -> list[Result]:
    """Returns the backends that agree, the fastest first. A simulation of int8 is left out if two others remain."""
    group = [result for result in agreeing(case) if not result.is_baseline or len(case.results) == 2]
    real = [result for result in group if not result.simulates_int8]
    return sorted(real if len(real) >= 2 else group, key=lambda result: _time_ms(case, result))


def _stored_ratio(case: Case, result: Result, other: Result) -> Ratio | None:
    if other.label == result.baseline:
        return result.vs_baseline
    return result.vs_reference if other is case.results[0] else result.vs_others.get(other.label)


def lead(case: Case, best: Result, other: Result) -> Ratio:
    """Returns best's time ÷ other's, as the times that are shown give it."""
    ratio = _time_ms(case, best) / _time_ms(case, other)
    backwards = _stored_ratio(case, other, best)
    if found := _stored_ratio(case, best, other) or (backwards and ratios.inverted(backwards)):
        ends = {"low": found.low and min(found.low, ratio), "high": found.high and max(found.high, ratio)}
        is_doubtful = found.verdict == "slower" or (found.verdict == "faster" and ratio * _LEAST_LEAD > 1)
        return found.model_copy(update={"ratio": ratio, **ends, "verdict": "unclear" if is_doubtful else found.verdict})
    # A report that holds no ratio between the two has each one's interval against the first.
    ours, theirs = best.vs_reference, other.vs_reference
    is_clear = ours and theirs and ours.high and theirs.low and ours.high * _LEAST_LEAD < theirs.low
    return Ratio(ratio=ratio, low=None, high=None, verdict="faster" if is_clear else "unclear")


def _mean_ratio(case: Case, result: Result, other: Result) -> Ratio | None:
    return result.mean_vs_reference if other is case.results[0] else result.mean_vs_others.get(other.label)


def with_a_lower_mean(case: Case, best: Result, others: Sequence[Result]) -> list[Result]:
    """Returns those that clearly beat the best one on average, with the lowest mean first."""
    lower = []
    for other in others:
        backwards = _mean_ratio(case, best, other)
        found = _mean_ratio(case, other, best) or (backwards and ratios.inverted(backwards))
        if found and found.verdict == "faster":
            lower.append((found.ratio, other))
    return [other for _, other in sorted(lower, key=lambda pair: pair[0])]


def comparability_caveats(group: Sequence[Result]) -> list[str]:
    """Lists why these backends' times do not compare the engines."""
    found = []
    if labels := [result.label for result in group if result.simulates_int8]:
        found.append(f"int8 is only simulated on {listed(labels)}")
    machines = {result.host.machine_id for result in group if result.host}
    apart = {bool(result.vs_reference and result.vs_reference.across_hosts) for result in group}
    if len(machines) > 1 or len(apart) > 1:
        found.append("they ran on different hosts")
    if any(one.device != other.device for one, other in itertools.pairwise(group)):
        found.append("they ran on different devices")
    return found


def fastest(case: Case) -> Result | None:
    """Returns the backend that is clearly faster than all others that agree, unless a caveat voids that."""
    if len(group := ranked(case)) < 2 or comparability_caveats(group):
        return None
    best, *others = group
    is_clear = all(lead(case, best, other).verdict == "faster" for other in others)
    return best if is_clear and not with_a_lower_mean(case, best, others) else None


def unbeaten(case: Case) -> list[Result]:
    """Returns the backends that agree, and than which no other is clearly faster."""
    if len(group := ranked(case)) < 2 or comparability_caveats(group):
        return []
    excused = with_a_lower_mean(case, group[0], group[1:])
    return [
        one
        for place, one in enumerate(group)
        if one in excused or all(lead(case, other, one).verdict != "faster" for other in group[:place])
    ]
