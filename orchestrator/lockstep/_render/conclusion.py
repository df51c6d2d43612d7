"""Says which backend to deploy: the fastest of those that agree, with its lead and its costs."""

from collections import Counter
from collections.abc import Sequence

from lockstep._base.diagnostics import Note, of_kind
from lockstep._base.text import listed
from lockstep._render import costs, layers, mixes, ranking, ratios, times
from lockstep._render.scenarios import with_unit, words
from lockstep._render.wording import figure
from lockstep._schema.report import Case, Report, Result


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
        else f"takes {figure(times.shown_ms(case, result))} ms a {words(case).call}"
    )
    return f"{speed}{_with(_cost(result))}"


def _without_a_rival(case: Case, group: Sequence[Result]) -> str:
    timed = ranking.timed_results(case)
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
    group = ranking.ranked(case)
    found = mixes.change_of_winner(case, [result.label for result in group]) if case.mix else ""
    return [found] if found and not ranking.comparability_caveats(group) else []


def _in_order(case: Case, group: Sequence[Result]) -> list[str]:
    """Lists the labels as the table does, so that their order suggests no ranking."""
    labels = {result.label for result in group}
    return [result.label for result in case.results if result.label in labels]


def _among(case: Case, group: Sequence[Result]) -> str:
    if len(group) == len(ranking.timed_results(case)):
        return f"the {len(group)} backends that agree"
    lacks_simulations = any(one.simulates_int8 and one not in group for one in ranking.agreeing(case))
    return f"those that agree{' and do not simulate int8' * lacks_simulations} ({listed(_in_order(case, group))})"


def _without_a_leader(case: Case, best: Result, others: Sequence[Result]) -> str:
    if on_average := ranking.with_a_lower_mean(case, best, others):
        return (
            f"none is clearly the fastest: {best.label} has the lower median, and {on_average[0].label} the lower mean"
        )
    leads = [(other, ranking.lead(case, best, other).verdict) for other in others]
    labels = _in_order(case, [best, *(other for other, verdict in leads if verdict != "faster")])
    if all(verdict != "unclear" for _, verdict in leads):
        return f"{listed(labels)} are equally fast, to within 5%"
    in_doubt = {label for one in of_kind(case.diagnostics, Note.UNCLEAR_SPEED) for label in one.backends}
    remedy = "; a higher --max-time or --iterations may tell" if in_doubt & {*labels} else ""
    return f"none is clearly the fastest: {listed(labels)} are too close to call{remedy}"


def sentence(case: Case) -> str:
    if not ranking.timed_results(case):
        return ""
    if len(group := ranking.ranked(case)) < 2:
        return _without_a_rival(case, group)
    best, *others = group
    if caveats := ranking.comparability_caveats(group):
        finding = f"{best.label} takes the least time, but that does not rank the engines: {listed(caveats)}"
    elif ranking.fastest(case):
        lead = ratios.speed(ranking.lead(case, best, others[0])).replace("faster", f"faster than {others[0].label}")
        finding = f"{best.label} is the fastest: {lead}{_with(_cost(best, others[0]))}"
    else:
        finding = _without_a_leader(case, best, others)
    return f"Of {_among(case, group)}, {finding}."


def _cases(count: int) -> str:
    return f"{count} case{'s' if count > 1 else ''}"


def of_suite(cases: Sequence[Case]) -> str:
    """Says how often each backend is clearly the fastest of those that agree, and which is never beaten."""
    unbeaten = [labels for case in cases if (labels := _in_order(case, ranking.unbeaten(case)))]
    if not unbeaten:
        return ""
    wins = Counter(best.label for case in cases if (best := ranking.fastest(case))).most_common()
    parts = [f"{label} in {count}" for label, count in wins[1:]]
    parts[:0] = [f"{label} is the fastest in {count} of {_cases(len(cases))}" for label, count in wins[:1]]
    lines = [f"Among the backends that agree, {listed(parts)}."] if parts else []
    if close := len(unbeaten) - sum(count for _, count in wins):
        lines.append(f"In {_cases(close)}, no backend is clearly the fastest.")
    never_beaten = [label for label in unbeaten[0] if all(label in labels for labels in unbeaten)]
    if never_beaten and close and len(unbeaten) == len(cases):
        lines.append(f"In no case is another clearly faster than {' or '.join(never_beaten)}.")
    return " ".join(lines)


def is_a_comparison(report: Report) -> bool:
    """Says whether the report compares backends. Other commands run cases as steps on the way."""
    return not (report.summary or report.title or report.location or report.compression or report.layers)


def of_run(report: Report) -> str:
    if report.layers:
        return layers.explanation(report)
    if not is_a_comparison(report):
        return ""
    return sentence(report.cases[0]) if len(report.cases) == 1 else of_suite(report.cases)
