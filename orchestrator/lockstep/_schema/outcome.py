"""What a report comes to: gates, the exit code, and one line that says why."""

import math
from collections import Counter

from lockstep._base.errors import FINDING, NO_RESULT, OK
from lockstep._render import stages
from lockstep._schema.report import Case, Ratio, Report


def gate_slowdown(case: Case, percent: float) -> None:
    """A finding needs the whole interval above the limit. One that straddles it is a warning."""
    limit = 1 + percent / 100
    if case.results and case.results[0].status != "ok":
        case.backends_named = True  # the gate names the first, so its absence is not excused
    for result in case.results[1:]:
        if not (speed := result.vs_reference):
            continue
        slowdown = f"{result.label} takes {speed.ratio:.3f} times as long as {case.results[0].label}"
        if speed.low is not None and speed.low > limit:
            case.findings.append(f"{slowdown}, beyond --max-slowdown {percent:g}")
        elif speed.high is None or speed.high > limit:
            case.warnings.append(f"{slowdown}, which may be beyond --max-slowdown {percent:g}: measure for longer")


def gate_speed_up(case: Case, found: Ratio, least: float) -> None:
    """A gain has to be shown, so here the estimate decides. An interval that straddles the limit is a warning."""
    speed_up = f"the speed-up is {found.ratio:.3f}"
    if found.ratio < least:
        case.findings.append(f"{speed_up}, below --min-speedup {least:g}")
    if (found.low or 0) < least <= (found.high or math.inf):
        case.warnings.append(f"{speed_up}, too near --min-speedup {least:g} to be sure: measure for longer")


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
