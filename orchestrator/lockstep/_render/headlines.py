"""Sums a report up in a title and in one line."""

from collections import Counter

from lockstep._base.diagnostics import Caution, Finding, Undecided, of_kind
from lockstep._base.errors import FINDING, OK
from lockstep._render import stages, wording
from lockstep._render.sentences import sentence
from lockstep._schema.outcome import exit_code
from lockstep._schema.report import Case, Report


def _gaps(report: Report) -> str:
    """Says how many backends and cases did not run, or nothing if all did."""
    results, parts = [result for case in report.cases for result in case.results], []
    if missing := sum(result.status != "ok" for result in results):
        over = " over all cases" if len(report.cases) > 1 else ""
        parts.append(f"{missing} of {len(results)} backends{over}")
    if empty := sum(not case.results for case in report.cases):
        parts.append(f"{empty} of {len(report.cases)} cases")
    return f"{' and '.join(parts)} did not run" if parts else ""


def _with_gaps(text: str, report: Report, joint: str = ", but ") -> str:
    return joint.join(filter(None, [text, _gaps(report)]))


def _is_invalid(case: Case) -> bool:
    return bool(case.invalid_model) and all(result.status != "ok" for result in case.results)


def overall(report: Report) -> str:
    verdicts = {case.verdict for case in report.cases}
    if report.title:
        return report.title
    if "mismatch" in verdicts:
        return "The outputs differ"
    found = [one for case in report.cases for one in case.diagnostics]
    if of_kind(found, Finding.REWRITE_ON_ONE_BUILD, Finding.FALLBACK_ON_ONE_BUILD):
        return "Two builds do not run the same program"
    if of_kind(found, Finding.LEAK):
        return "Memory grows with every call"
    if any(one.severity == "finding" for one in found):
        return "A gate failed"
    if exit_code(report) == FINDING:
        return "A warning fails --strict"
    if not report.error and report.cases and all(map(_is_invalid, report.cases)):
        return "The model is invalid"
    if report.error or exit_code(report) != OK:
        is_missing = report.error or of_kind(found, Undecided.NO_RESULT) or not all(x.results for x in report.cases)
        return "Results are missing" if is_missing else "Lockstep could not tell"
    if report.compression:
        return _with_gaps("The model is compressed", report)
    if verdicts == {"agree"}:
        return _with_gaps("The outputs agree", report)
    if any(pair.agrees for case in report.cases for pair in case.agreement):
        return _with_gaps("No difference was found", report)
    return "The outputs were not checked"


def _beyond_the_verdict(case: Case) -> list[str]:
    lines = [*case.findings, *wording.undecided(case), *wording.failing_warnings(case)]
    return [*dict.fromkeys([*lines, *map(sentence, of_kind(case.diagnostics, Caution.FIXED_SIZE))])]


def headline(report: Report) -> str:
    if report.summary or report.error:
        return report.summary or f"the run ended early: {report.error}"
    if record := report.compression:
        found = [f"{x.name}: {stages.in_a_line(record, x, report.cases)}" for x in record.stages if x.backend]
        problems = [case.summary for case in report.cases if case.verdict != "agree"]
        return "; ".join([*problems, *(line for case in report.cases for line in _beyond_the_verdict(case))] or found)
    if len(report.cases) == 1:
        [case] = report.cases
        gaps = _gaps(report) if case.results else ""
        return "; ".join(filter(None, [case.summary, *_beyond_the_verdict(case), gaps]))
    counts = Counter(case.verdict for case in report.cases)
    parts = [f"{count} {verdict}" for verdict, count in counts.most_common()]
    qualifiers = Counter(words for case in report.cases for words in wording.qualifiers(case))
    parts += [f"{count} with a {x}" if x == "failed gate" else f"{x} in {count}" for x, count in qualifiers.items()]
    return _with_gaps(f"{len(report.cases)} cases: {', '.join(parts)}", report, "; ")
