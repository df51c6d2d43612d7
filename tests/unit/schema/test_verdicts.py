from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lockstep
from lockstep._base.diagnostics import Caution, Diagnostic, Finding, Note, Undecided
from lockstep._render.junit import to_junit
from lockstep._runner.result_checks import missing_results, one_sided_fallbacks
from lockstep._schema.files import read_report
from lockstep._schema.outcome import exit_code
from lockstep._schema.outputs import Pair
from lockstep._schema.report import Case, Report
from lockstep._schema.verdicts import judge, most_serious
from support import TESTS, result_of

# The kinds for a missing result go with a backend's status, which is tested below.
KINDS = [*Finding, *Undecided, *Caution, *Note]
KINDS = [kind for kind in KINDS if kind not in (Undecided.NO_RESULT, Note.EXCUSED, Note.ONLY_EXPORTED)]


def diagnostic(kind):
    return Diagnostic(kind.value, kind.of().severity, facts={"exit_code": 3}, text="words")


@given(st.lists(st.sampled_from(KINDS), max_size=3), st.booleans())
def test_the_exit_code_junit_and_assert_agree_all_follow_the_severities(kinds, strict):
    has = {group: any(isinstance(kind, group) for kind in kinds) for group in (Finding, Undecided, Caution)}
    code = 1 if has[Finding] or (strict and has[Caution]) else 3 if has[Undecided] else 0
    fields = {"results": [result_of("a"), result_of("b")], "agreement": [Pair(labels=("a", "b"), agrees=True)]}
    report = Report(format=1, cases=[Case(name="", diagnostics=[*map(diagnostic, kinds)], strict=strict, **fields)])
    assert exit_code(report) == code
    junit = ElementTree.fromstring(to_junit(report))
    assert (1 if int(junit.get("failures")) else 3 if int(junit.get("errors")) else 0) == code
    if code:
        with pytest.raises(AssertionError):
            lockstep.assert_agree(report)
    else:
        lockstep.assert_agree(report)


@pytest.mark.parametrize(("codes", "code"), [([0, 0], 0), ([0, 3], 3), ([3, 1], 1), ([1, 2], 2), ([2, 4], 4), ([], 3)])
def test_the_most_serious_case_gives_the_code(codes, code):
    assert most_serious(codes) == code


@pytest.mark.parametrize(
    ("fields", "by_default", "if_named"),
    [
        ({"status": "unsupported"}, 0, 3),
        ({"status": "unavailable", "cause": "platform"}, 0, 3),
        ({"status": "unavailable"}, 3, 3),
        ({"status": "unavailable", "export": "arm"}, 0, 0),
        ({"status": "error", "export": "x86"}, 3, 3),
    ],
)
def test_only_a_refusal_or_a_missing_build_excuses_a_default_backend(fields, by_default, if_named):
    results = [result_of("a"), result_of("b"), result_of("c", **fields)]
    codes = [judge(missing_results(results, are_named=named)).exit_code for named in (False, True)]
    assert codes == [by_default, if_named]


def test_one_backend_that_runs_excuses_no_other():
    assert (
        judge(missing_results([result_of("a"), result_of("b", status="unsupported")], are_named=False)).exit_code == 3
    )


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ({}, {"refusal": "no"}, 1),
        ({"refusal": "no"}, {}, 1),
        ({"refusal": "no"}, {"refusal": "no"}, 0),
        ({"engine": "other"}, {"refusal": "no"}, 0),
        ({"version": "2"}, {"refusal": "no"}, 0),
        ({"version": "2", "build": "wheel"}, {"refusal": "no"}, 1),
        ({"options": {"nchw88": "true"}}, {"fallbacks": ["nchw88"]}, 1),
        ({"options": {"nchw88": "false"}}, {"fallbacks": ["nchw88"]}, 0),
        ({}, {"fallbacks": ["schedules"]}, 1),
        ({"fallbacks": ["schedules"]}, {"fallbacks": ["schedules"]}, 0),
    ],
)
def test_a_fallback_that_only_one_build_needs_is_a_finding(old, new, code):
    alike = {"engine": "e", "fallbacks": []}
    results = [result_of("old", **alike | {"version": "1"} | old), result_of("new", **alike | {"version": "2"} | new)]
    assert judge(one_sided_fallbacks(results)).exit_code == code


@pytest.mark.parametrize("path", sorted(TESTS.glob("released/*/files/*/report.json")), ids=lambda x: str(x)[-36:])
def test_a_stored_report_keeps_its_exit_code_and_its_sentences(path):
    report = read_report(path)
    assert report.summary or exit_code(report) == report.exit_code
    for case in report.cases:
        assert {*case.notes, *case.findings} <= {one.text for one in case.diagnostics}
