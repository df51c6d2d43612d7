"""Applies `judge` to the cases of a report."""

from lockstep._schema.report import Case, Report
from lockstep._schema.verdicts import judge, most_serious


def case_code(case: Case) -> int:
    return judge(case.every_diagnostic, strict=case.strict).exit_code


def exit_code(report: Report) -> int:
    return most_serious(map(case_code, report.cases))


def recorded_exit_code(report: Report) -> int:
    return exit_code(report) if report.exit_code is None else report.exit_code
