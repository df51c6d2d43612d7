"""Sums a report up in a title and in one line."""

from collections import Counter

from lockstep._base.errors import FINDING, OK
from lockstep._render import stages
from lockstep._schema.outcome import exit_code
from lockstep._schema.report import Report


def overall(report: Report) -> str:
    verdicts = {case.verdict for case in report.cases}
    if report.title:
        return report.title
    if "mismatch" in verdicts:
        return "The outputs differ"
    if any(case.findings for case in report.cases):
        return "A gate failed"
    if report.error or exit_code(report) not in (OK, FINDING):
        return "Results are missing"
    if report.compression:
        return "The model is compressed"
    if verdicts == {"agree"}:
        return "The outputs agree"
    return "No difference was found" if any(case.agreement for case in report.cases) else "The outputs were not checked"


def headline(report: Report) -> str:
    if report.summary or report.error:
        return report.summary or f"the run ended early: {report.error}"
    if record := report.compression:
        found = [f"{stage.name}: {stages.in_a_line(record, stage)}" for stage in record.stages if stage.backend]
        problems = [case.summary for case in report.cases if case.verdict in ("mismatch", "incomplete")]
        return "; ".join([*problems, *(line for case in report.cases for line in case.findings)] or found)
    if len(report.cases) == 1:
        return "; ".join([report.cases[0].summary, *report.cases[0].findings])
    counts = Counter(case.verdict for case in report.cases)
    parts = [f"{count} {verdict}" for verdict, count in counts.most_common()]
    if gates := sum(bool(case.findings) for case in report.cases):
        parts.append(f"{gates} with a failed gate")
    return f"{len(report.cases)} cases: {', '.join(parts)}"
