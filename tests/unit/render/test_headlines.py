import pytest
from rich.console import Console

from lockstep._base.diagnostics import Caution, Finding, Undecided
from lockstep._render.comparison import show_comparison
from lockstep._render.headlines import headline, overall
from lockstep._render.html import to_html
from lockstep._render.markdown import to_markdown
from lockstep._render.sentences import add, sentence
from lockstep._schema.comparison import Comparison, Entry
from lockstep._schema.outputs import Pair
from lockstep._schema.report import Case, Report
from support import result_of
from unit.render.cases import in_one_line


def case_of(*statuses):
    results = [result_of(str(index), status=status) for index, status in enumerate(statuses)]
    verdict, pairs = "agree" if {*statuses} == {"ok"} else "incomplete", [Pair(labels=("0", "1"), agrees=True)]
    return Case(name="case", verdict=verdict, results=results, agreement=pairs, backends_named=False)


def test_the_title_counts_the_backends_that_did_not_run():
    report = Report(format=1, cases=[case_of("ok", "ok", "unsupported", "unavailable")])
    assert overall(report) == "No difference was found, but 2 of 4 backends did not run"


def test_a_skipped_case_is_a_missing_result():
    report = Report(format=1, cases=[case_of("ok", "ok"), Case(name="other", verdict="skipped")])
    assert overall(report) == "Results are missing"
    assert headline(report).endswith("1 of 2 cases did not run")


def test_a_suites_line_counts_the_backends_that_did_not_run():
    report = Report(format=1, cases=[case_of("ok", "ok"), case_of("ok", "ok", "unsupported")])
    assert headline(report) == "2 cases: 1 agree, 1 incomplete; 1 of 5 backends over all cases did not run"


def test_nothing_is_added_where_all_ran():
    assert overall(Report(format=1, cases=[case_of("ok", "ok")])) == "The outputs agree"


def test_no_regression_counts_the_backends_that_did_not_run():
    entries = [Entry(case="c", label=status, old_status=status, new_status=status) for status in ("ok", "unsupported")]
    with (console := Console(width=200)).capture() as printed:
        show_comparison(Comparison(verdict="no regression", exit_code=0, entries=entries), console)
    assert "NO REGRESSION (1 of 2 backends did not run in one report or in both)" in printed.get()


@pytest.mark.parametrize(
    ("diagnostic", "strict", "title", "beside"),
    [
        (Caution.FIXED_SIZE.of(sizes={"seq": 20}, reason="no"), False, "The outputs agree", "seq fixed at 20"),
        (Caution.OTHER_LOAD.of(cpus=1), True, "A warning fails --strict", "fails --strict"),
        (Undecided.OPEN_SPEED_UP.of(ratio=1, least=1), False, "Lockstep could not tell", "undecided"),
        (Finding.LOW_SPEED_UP.of(ratio=1, least=2), False, "A gate failed", "failed gate"),
    ],
)
def test_agree_never_stands_alone_where_it_is_not_the_whole_result(diagnostic, strict, title, beside):
    case = case_of("ok", "ok")
    case.strict = strict
    add(case, diagnostic)
    report = Report(format=1, cases=[case])
    assert overall(report) == title
    assert sentence(diagnostic) in headline(report)
    assert f"case AGREE, {beside}" in in_one_line(report)
    assert all(f"agree, {beside}" in form(report) for form in (to_html, to_markdown))
