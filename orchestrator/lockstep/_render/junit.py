"""Renders the report as JUnit XML. `judge` says how each test ends, so the file fails where the command did."""

from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from lockstep._base.diagnostics import Diagnostic, Finding, Undecided, of_kind
from lockstep._base.errors import FINDING, OK
from lockstep._base.text import one_line, printable
from lockstep._render.sentences import sentence
from lockstep._render.summaries import MISSING
from lockstep._schema.report import Case, Report
from lockstep._schema.verdicts import VERDICTS, judge

# This holds a test's name, its kind of ending (None if it passed), and why.
_Test = tuple[str, str | None, str]
_OF_THE_RUN = (Undecided.CASE_ERROR, Undecided.SKIPPED, Undecided.UNFINISHED)


def _ending(exit_code: int) -> str | None:
    return {OK: None, FINDING: "failure"}.get(exit_code, "error")


def _test_name(diagnostic: Diagnostic) -> str:
    if diagnostic.kind in _OF_THE_RUN:
        return "run"
    if diagnostic.kind in VERDICTS:
        return "cross-check"
    return "warnings" if diagnostic.severity == "warning" else "gates"


def _tests(case: Case) -> Iterator[_Test]:
    missing = of_kind(case.diagnostics, *MISSING)
    shown: list[str] = [*MISSING]
    for result in case.results:
        if result.status != "ok":
            own = [one for one in missing if result.label in one.backends]
            ending = _ending(judge(own).exit_code) if own else "error"
            yield result.label, ending or "skipped", f"{result.status}: {result.message}"
        elif result.agrees is False:
            differences = [f"output {o.name!r}: {o.difference}" for o in result.outputs if o.difference]
            shown.append(Finding.MISMATCH)
            yield result.label, "failure", "\n".join([case.summary, *differences])
        else:
            yield result.label, None, ""
    rest = [one for one in case.every_diagnostic if one.kind not in shown]
    for name in dict.fromkeys(map(_test_name, rest)):
        failing = [x for x in rest if _test_name(x) == name and judge([x], strict=case.strict).exit_code]
        if failing:
            yield name, _ending(judge(failing, strict=case.strict).exit_code), "\n".join(map(sentence, failing))


def _counts(tests: Sequence[_Test]) -> dict[str, str]:
    kinds = [kind for _, kind, _ in tests]
    counted = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    return {"tests": str(len(tests)), **{title: str(kinds.count(kind)) for title, kind in counted.items()}}


def to_junit(report: Report) -> str:
    suites = [(case.name, list(_tests(case))) for case in report.cases]
    if report.error or not report.cases:
        suites.append(("lockstep", [("run", "error", report.error or "the report has no cases")]))
    if report.summary:  # Its cases were only steps on the way.
        suites = [("lockstep", [("conclusion", _ending(report.exit_code or OK), report.summary)])]
    totals = _counts([test for _, tests in suites for test in tests])
    del totals["skipped"]  # Jenkins's schema allows it on each suite, but not on the root.
    root = ElementTree.Element("testsuites", totals, name="lockstep")
    for title, tests in suites:
        suite = ElementTree.SubElement(root, "testsuite", _counts(tests), name=one_line(title))
        for name, kind, why in tests:
            test = ElementTree.SubElement(suite, "testcase", classname=one_line(title), name=one_line(name))
            if kind:
                ElementTree.SubElement(test, kind, message=printable(why).partition("\n")[0]).text = printable(why)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
