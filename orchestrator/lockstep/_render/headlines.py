"""Sums a report up in a title and in one line."""

from collections import Counter

from lockstep._base.errors import FINDING, OK
from lockstep._render import stages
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
    if any(case.findings for case in report.cases):
        return "A gate failed"
    if not report.error and report.cases and all(map(_is_invalid, report.cases)):
        return "The model is invalid"
    if report.error or exit_code(report) not in (OK, FINDING):
        return "Results are missing"
    if report.compression:
        return _with_gaps("The model is compressed", report)
    if verdicts == {"agree"}:
        return _with_gaps("The outputs agree", report)
    if any(pair.agrees for case in report.cases for pair in case.agreement):
        return _with_gaps("No difference was found", report)
    return "The outputs were not checked"


def headline(report: Report) -> str:
    if report.summary or report.error:
        return report.summary or f"the run ended early: {report.error}"
    if record := report.compression:
        found = [f"{x.name}: {stages.in_a_line(record, x, report.cases)}" for x in record.stages if x.backend]
        problems = [case.summary for case in report.cases if case.verdict in ("mismatch", "incomplete")]
        return "; ".join([*problems, *(line for case in report.cases for line in case.findings)] or found)
    if len(report.cases) == 1:
        [case] = report.cases
        return "; ".join(filter(None, [case.summary, *case.findings, _gaps(report) if case.results else ""]))
    counts = Counter(case.verdict for case in report.cases)
    parts = [f"{count} {verdict}" for verdict, count in counts.most_common()]
    if gates := sum(bool(case.findings) for case in report.cases):
        parts.append(f"{gates} with a failed gate")
    return _with_gaps(f"{len(report.cases)} cases: {', '.join(parts)}", report, "; ")
