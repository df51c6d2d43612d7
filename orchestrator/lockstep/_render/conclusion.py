"""Says in one sentence which backend of a case is the fastest among those that agree, and what it costs."""

import itertools
from collections.abc import Sequence

from lockstep._base.diagnostics import Note, of_kind
from lockstep._base.text import listed
from lockstep._engines.discovery import family_of
from lockstep._render import costs, layers, mixes, ratios
from lockstep._render.scenarios import with_unit, words
from lockstep._render.wording import figure
from lockstep._schema.measurements import Ratio
from lockstep._schema.report import Case, Report, Result

# This stands for the first backend's ratio to itself.
_ITSELF = Ratio(ratio=1, low=1, high=1, verdict="same")
# A smaller lead does not count, as in a ratio's verdict.
_LEAST_LEAD = 1.02


def _timed(case: Case) -> list[Result]:
    return [result for result in case.results if result.status == "ok" and result.latency_ms]


def _time_ms(result: Result) -> float:
    assert result.time_ms
    return result.time_ms


def agreeing(case: Case) -> list[Result]:
    """Returns those that give the expected outputs, or else the group of the most engines. Ties go to the first."""
    timed = _timed(case)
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


def _to_first(case: Case, result: Result) -> Ratio | None:
    return _ITSELF if result is case.results[0] else result.vs_reference


def _ranked(case: Case) -> list[Result]:
    """Returns the backends that agree, the fastest first. Ratios decide, since they come from paired rounds."""
    group = [result for result in agreeing(case) if not result.is_baseline or len(case.results) == 2]
    found = {result.label: ratio.ratio for result in group if (ratio := _to_first(case, result))}
    return sorted(group, key=(lambda result: found[result.label]) if len(found) == len(group) else _time_ms)


def _lead(case: Case, best: Result, other: Result) -> Ratio:
    """Returns best's time ÷ other's. It has an interval only if one of the two is the first backend."""
    ours, theirs = _to_first(case, best), _to_first(case, other)
    if not (ours and theirs):
        return Ratio(ratio=_time_ms(best) / _time_ms(other), low=None, high=None, verdict="unclear")
    if ours is _ITSELF or theirs is _ITSELF:
        return ours if theirs is _ITSELF else ratios.inverted(theirs)
    is_clear = ours.high and theirs.low and ours.high * _LEAST_LEAD < theirs.low
    return Ratio(ratio=ours.ratio / theirs.ratio, low=None, high=None, verdict="faster" if is_clear else "unclear")


def _comparability_caveats(group: Sequence[Result]) -> list[str]:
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


def _cost(result: Result, rival: Result | None = None) -> list[str]:
    def memory(one: Result | None) -> str:
        return f"{figure(one.peak_rss_mb)} MB" if one and one.peak_rss_mb else ""

    def compiling(one: Result | None) -> str:
        if not one or one.compile_s is None:
            return ""
        return f"{costs.seconds(one.compile_s)} s{' from the cache' if one.compile_cached else ''}"

    return [
        f"{title} {shown(result)}" + (f" ({rival.label}: {shown(rival)})" if rival and shown(rival) else "")
        for title, shown in (("a peak memory of", memory), ("a compile time of", compiling))
        if shown(result)
    ]


def _with(parts: list[str]) -> str:
    return f", with {listed(parts)}" if parts else ""


def _alone(case: Case, result: Result) -> str:
    speed = (
        f"reaches {with_unit(case, result)}"
        if words(case).rate_unit
        else f"takes {figure(_time_ms(result))} ms a {words(case).call}"
    )
    return f"{speed}{_with(_cost(result))}"


def _without_a_rival(case: Case, group: Sequence[Result]) -> str:
    timed = _timed(case)
    if group or len(timed) == 1:
        [result] = group or timed
        caveat = "; its int8 is only simulated" if result.simulates_int8 else ""
        if group:
            only = "Only " if len(timed) > 1 else ""
            return f"{only}{result.label} gives the expected outputs, and it {_alone(case, result)}{caveat}."
        if result.agrees and case.verdict == "agree":  # The others have outputs, but meet no limit on latency.
            return f"Only {result.label} meets the limit, and it {_alone(case, result)}{caveat}."
        outputs = "differ" if result.agrees is False or case.verdict == "mismatch" else "were not checked"
        return f"{result.label} {_alone(case, result)}{caveat}; its outputs {outputs}."
    if case.verdict != "mismatch":
        return "No backend is named the fastest, since the outputs were not checked."
    has_expected = all(result.label != case.reference for result in case.results)
    reason = "those that agree may share a fault" if any(pair.agrees for pair in case.agreement) else "no two agree"
    reason = "none gives the expected outputs" if has_expected else reason
    return f"No backend is named the fastest, since {reason}."


def winner_by_size(case: Case) -> list[str]:
    """Says where the winner changes in a mix, among the backends that agree."""
    group = _ranked(case)
    found = mixes.change_of_winner(case, [result.label for result in group]) if case.mix else ""
    return [found] if found and not _comparability_caveats(group) else []


def fastest(case: Case) -> Result | None:
    """Returns the backend that is clearly faster than all others that agree, unless a caveat voids that."""
    group = _ranked(case)
    if len(group) < 2 or _comparability_caveats(group):
        return None
    return group[0] if all(_lead(case, group[0], other).verdict == "faster" for other in group[1:]) else None


def sentence(case: Case) -> str:
    if not _timed(case):
        return ""
    if len(group := _ranked(case)) < 2:
        return _without_a_rival(case, group)
    condition = "agree"
    if 2 <= len(real := [result for result in group if not result.simulates_int8]) < len(group):
        group, condition = real, "agree and do not simulate int8"
    best, second = group[:2]
    among = f"the {len(group)} backends that agree"
    if len(group) < len(_timed(case)):
        labels = [result.label for result in case.results if any(result is member for member in group)]
        among = f"those that {condition} ({listed(labels)})"
    if caveats := _comparability_caveats(group):
        finding = f"{best.label} leads{_with(_cost(best))}"
        return f"Of {among}, {finding}, but that does not rank the engines: {listed(caveats)}."
    leads = {other.label: _lead(case, best, other) for other in group[1:]}
    margin = ratios.factor(1 / leads[second.label].ratio)
    if not (close := [label for label, lead in leads.items() if lead.verdict != "faster"]):
        lead = f"{margin} faster than {second.label}"
        return f"Of {among}, {best.label} is the fastest: {lead}{_with(_cost(best, second))}."
    if all(leads[label].verdict == "same" for label in close):
        finding = f"{listed([best.label, *close])} share the lead"
    else:
        finding = f"{best.label} leads by {margin}, but is not clearly faster than {listed(close)}"
    cost = _cost(best, next(other for other in group if other.label == close[0]))
    return f"Of {among}, {finding}{f'; {best.label} has {listed(cost)}' if cost else ''}."


def is_a_comparison(report: Report) -> bool:
    """Says whether the report compares backends. Other commands run cases as steps on the way."""
    return not (report.summary or report.title or report.location or report.compression or report.layers)


def of_run(report: Report) -> str:
    if report.layers:
        return layers.explanation(report)
    return sentence(report.cases[0]) if len(report.cases) == 1 and is_a_comparison(report) else ""
