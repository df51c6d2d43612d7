"""Derives the exit code from a report."""

from lockstep._base.errors import FINDING, NO_RESULT, OK
from lockstep._schema.report import Case, Report


def lacks_a_result(case: Case) -> bool:
    if case.verdict == "skipped":
        return False
    # A build for another machine has done what was asked of it once it is exported.
    statuses = ["ok" if result.export else result.status for result in case.results]
    excused = ("ok",) if case.backends_named or statuses.count("ok") < 2 else ("ok", "unsupported", "unavailable")
    return not statuses or any(status not in excused for status in statuses)


def has_finding(case: Case) -> bool:
    return case.verdict == "mismatch" or bool(case.findings)


def exit_code(report: Report) -> int:
    if codes := [case.exit_code for case in report.cases if case.exit_code]:
        return max(codes)
    if any(map(has_finding, report.cases)):
        return FINDING
    if any(map(lacks_a_result, report.cases)) or all(case.verdict == "skipped" for case in report.cases):
        return NO_RESULT
    return OK


def recorded_exit_code(report: Report) -> int:
    return exit_code(report) if report.exit_code is None else report.exit_code
