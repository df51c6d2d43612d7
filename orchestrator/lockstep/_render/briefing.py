"""Says what someone who gets only the page needs first: what was compared, on what, and how sure the result is."""

from collections.abc import Iterable, Sequence

from lockstep._base.text import listed
from lockstep._render import conclusion, ranking, scenarios, times, wording
from lockstep._schema.report import Case, Report, Result

REL_RMS = (
    "A rel_rms is the size of the difference between two outputs relative to the size of an output, both as root mean "
    "squares. It is 0 for identical outputs, and rounding in float32 gives about 1e-7 to 1e-5."
)
_INTERVALS = (
    "Brackets hold 95% confidence intervals. A backend is called faster or slower only if its whole interval shows a "
    "difference of more than 2%."
)
_MOST_NAMED = 10


def _span(counts: Iterable[int], unit: str, units: str = "") -> str:
    low, *rest = sorted({*counts})
    high = rest[-1] if rest else low
    return f"{f'{low:,} to ' if rest else ''}{high:,} {unit if high == 1 else units or f'{unit}s'}"


def _backend(result: Result) -> str:
    if result.engine and result.engine not in result.label:
        return f"{result.label} ({' '.join(filter(None, (result.engine, result.version)))})"
    return f"{result.label} {result.version}" if result.version and result.version not in result.label else result.label


def _compared(cases: Sequence[Case], results: Sequence[Result]) -> str:
    names = [case.name for case in cases]
    if len(cases) == 1:
        setting = scenarios.setting(cases[0])
        subject = f"{names[0]} ({setting})" if setting else names[0]
    else:
        more = [f"{len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED + 1 else names[_MOST_NAMED:]
        subject = f"{len(names)} cases ({listed(names[:_MOST_NAMED] + more)})"
    return f"{subject}, on {listed([*dict.fromkeys(map(_backend, results))])}."


def _machine(report: Report, results: Sequence[Result]) -> str:
    places = (one.device or (one.host.cpu if one.host else report.host.cpu) for one in results if one.status == "ok")
    parts = [listed([*filter(None, dict.fromkeys(places))]) or report.host.cpu]
    if threads := [result.threads for result in results if result.threads]:
        parts.append(f"with {_span(threads, 'thread')}")
    if report.created:
        parts.append(f"on {report.created[:10]}")
    return f"{', '.join(filter(None, parts))}." if any(parts) else ""


def _outputs(cases: Sequence[Case]) -> str:
    if not (compared := [case for case in cases if any(pair.agrees is not None for pair in case.agreement)]):
        return "No outputs were compared."
    found = f"The outputs were compared on {_span((case.input_sets or 1 for case in compared), 'set')} of inputs"
    checks = [result.layer_check for case in compared for result in case.results if result.layer_check]
    if counts := [check.checked for check in checks if check.checked]:
        found += f", and {_span(counts, 'inner layer')} of a model one by one"
    errors = [pair.rel_rms for case in compared for pair in case.agreement if pair.rel_rms is not None]
    largest = f" The largest rel_rms between two backends is {wording.error_figure(max(errors))}." if errors else ""
    return f"{found}.{largest} {REL_RMS}"


def _speed(cases: Sequence[Case]) -> str:
    groups = [group for case in cases if len(group := ranking.timed_results(case)) > 1]
    if not (timed := [result.rounds for group in groups for result in group if result.rounds]):
        return ""
    processes = _span((len({one.process for one in rounds}) for rounds in timed), "process", "processes")
    return f"Each backend took {_span(map(len, timed), 'turn')} in {processes}. {times.CAPTION} {_INTERVALS}"


def briefing(report: Report) -> dict[str, str]:
    """Returns a few sentences under each title. A title that has none is left out."""
    if not (results := [result for case in report.cases for result in case.results]):
        return {}
    is_comparison = conclusion.is_a_comparison(report)
    # The later cases of these commands are pieces of the first.
    whole = report.cases[:1] if report.location or report.layers else report.cases
    found = {
        "What to deploy" if is_comparison else "Speed": conclusion.of_run(report),
        "What was compared": _compared(whole, results) if is_comparison or len(whole) == 1 else "",
        "Measured on": _machine(report, results),
        "How sure the outputs are": _outputs(report.cases),
        "How sure the speeds are": "" if report.location else _speed(report.cases),
    }
    return {title: text for title, text in found.items() if text}
