import pytest

from lockstep._base.diagnostics import Caution, Note
from lockstep._render import remarks
from lockstep._render.html import to_html
from lockstep._render.markdown import to_markdown
from lockstep._render.sentences import add
from lockstep._schema.outputs import Output
from lockstep._stats.noise import noise_warnings
from support import result_of
from unit.render.cases import case_of, in_one_line, printed, report_of


def said(*warnings, field="warnings"):
    cases = [case_of({"a": 1}, name=name, **{field: lines}) for name, lines in zip("vwxyz", warnings, strict=False)]
    return [*map(str, remarks.of_cases(cases, verbose=True))]


@pytest.mark.parametrize(
    ("pattern", "where"),
    [("11111", "in all cases"), ("11011", "in all cases but x"), ("10100", "in v and x"), ("01000", "in w")],
)
def test_a_remark_keeps_its_cases(pattern, where):
    assert said(*(["hot"] * int(digit) for digit in pattern)) == [f"hot ({where})"]


@pytest.mark.parametrize("field", ["other_load", "stolen_load"])
def test_warnings_that_differ_in_a_figure_are_merged(field):
    [line] = said(*(noise_warnings([result_of("a", **{field: load})]) for load in (0.4, 0.9)), field="diagnostics")
    assert line.endswith("(v: 0.4 CPUs; w: 0.9 CPUs)")


def test_warnings_that_differ_in_a_backend_are_merged():
    results = [case_of({"a": 1, label: 1}, spread=2).results for label in "bc"]
    [line] = said(*map(noise_warnings, results), field="diagnostics")
    assert line.endswith("(v: b; w: c)")


def test_an_old_reports_warning_on_p99_is_dropped():
    assert said(["too few samples for p99: it needs --iterations 100 or more"], []) == []


@pytest.mark.parametrize("form", [in_one_line, to_markdown, to_html])
@pytest.mark.parametrize("text", ["of both cases", "of one case"])
def test_every_form_says_a_note_once(form, text):
    first = case_of({"a": 1}, name="x", notes=["of both cases", "of one case"])
    assert form(report_of(first, case_of({"a": 1}, name="y", notes=["of both cases"]))).count(text) == 1


def with_rounding():
    case = case_of({"a": 1, "b": 1, "c": 1})
    for result, error in zip(case.results[1:], (0.001, 0.003), strict=True):
        add(result, Note.ROUNDING.of(result.label, output="y", rel_rms=error, noise=0.002))
        result.outputs = [Output(name="y", shape=[1], dtype="float32", rel_rms=error, noise=0.002)]
    return case


def test_notes_on_one_output_share_a_line():
    [line] = map(str, remarks.of_case(with_rounding()))
    assert line == "b and c: output 'y': rounding explains its difference (rel_rms 0.003; the noise is 0.002)"


def test_the_page_shows_an_outputs_noise():
    assert ">2.0e-03<" in to_html(report_of(with_rounding()))


@pytest.mark.parametrize(
    ("diagnostic", "strict", "is_shown"),
    [
        (Note.ASSUMED_SIZES.of(sizes={"batch": 1}), True, False),
        (Caution.DRIFT.of("b", share=0.2), False, False),
        (Caution.DRIFT.of("b", share=0.2), True, True),
        (Caution.OTHER_LOAD.of(cpus=0.5), False, True),
        (Note.SAMPLES.of(summary="9 texts", is_whole=True), False, False),
        (Note.SAMPLES.of(summary="9 texts, 4 cut short", is_whole=False), False, True),
    ],
)
def test_only_what_can_change_a_decision_comes_first(diagnostic, strict, is_shown):
    add(case := case_of({"a": 1, "b": 2}, strict=strict), diagnostic)
    text, report = case.diagnostics[0].text[-7:], report_of(case)
    header, rest = to_html(report).split("</header>")
    assert (text in " ".join(printed(report).split())) == (text in header) == is_shown
    assert (text in rest) != is_shown
    assert text in in_one_line(report)
