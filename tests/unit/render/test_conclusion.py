import pytest

from lockstep._base.diagnostics import Note
from lockstep._render import conclusion
from lockstep._render.conclusion import of_run, sentence
from lockstep._render.html import to_html
from lockstep._render.markdown import to_markdown
from lockstep._render.ranking import fastest
from lockstep._render.sentences import add
from lockstep._schema.report import Host
from unit.render.cases import case_of, in_one_line, ratio_of, report_of


def test_it_names_the_fastest_with_its_lead_and_its_costs():
    case = case_of({"a": 4, "b": 1, "c": 2})
    for result, memory, compile_s in zip(case.results, (50, 300, 200), (1, 0.2, 12), strict=True):
        result.peak_rss_mb, result.compile_s, result.compile_cached = memory, compile_s, result.label == "b"
    assert sentence(case) == (
        "Of the 3 backends that agree, b is the fastest: 2.0× faster than c, with a peak memory of 300 MB (c: 200 MB) "
        "and a compile time of 0.20 s from the cache (c: 12.0 s)."
    )


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (case_of({"a": 2, "b": 1, "c": 4}, differing=["b"]), "those that agree (a and c), a is the fastest"),
        (case_of({"a": 1, "b": 2, "c": 4}, differing=["a"]), "those that agree (b and c), b is the fastest"),
        (case_of({"a": 3, "b": 4, "c": 1, "d": 2}, differing=["c", "d"]), "(a and b), a is the fastest"),
        (case_of({"a": 2, "b": 1}, differing=["b"]), "No backend is named the fastest, since no two agree"),
        (case_of({"a": 2, "b": 1}, verdict="unchecked", agreement=[]), "since the outputs were not checked"),
        (case_of({"a": 4, "b": 1, "c": 1.1}, spread=1.1), "none is clearly the fastest: b and c are too close to call"),
        (case_of({"a": 1, "b": 1.2}, spread=1.3), "none is clearly the fastest: a and b are too close"),
        (case_of({"a": 1, "b": 1.01, "c": 2}), "a and b are equally fast"),
        (case_of({"a": 1}, verdict="unchecked"), "a call; its outputs were not checked"),
        (case_of({"a": 2, "b": 1}, differing=["b"], reference="expected"), "Only a gives the expected outputs"),
    ],
)
def test_it_claims_no_more_than_was_shown(case, words):
    assert words in sentence(case)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"simulates_int8": True}, "int8 is only simulated on b"),
        ({"device": "H100"}, "they ran on different devices"),
        ({"host": Host(machine_id="other")}, "they ran on different hosts"),
    ],
)
def test_a_caveat_voids_the_lead(fields, words):
    case = case_of({"a": 2, "b": 1})
    case.results[0].host, case.results[1] = Host(), case.results[1].model_copy(update=fields)
    assert sentence(case).endswith(f"does not rank the engines: {words}.")
    assert fastest(case) is None


def test_real_int8_is_ranked_without_the_simulations():
    case = case_of({"a": 4, "b": 1, "c": 2})
    case.results[1].simulates_int8 = True
    assert "do not simulate int8 (a and c), c is the fastest" in sentence(case)


def test_no_lead_is_clear_once_the_first_backend_has_failed():
    case = case_of({"a": 1, "b": 2, "c": 4})
    case.results[0].status = "crashed"
    for result in case.results:
        result.vs_reference = None
    assert "none is clearly the fastest" in sentence(case)


@pytest.mark.parametrize("form", [in_one_line, to_markdown, to_html])
def test_every_form_has_it_once(form):
    assert form(report_of(case_of({"a": 2, "b": 1}))).count("b is the fastest") == 1


def test_a_step_of_another_command_has_none():
    assert of_run(report_of(case_of({"a": 2, "b": 1})).model_copy(update={"summary": "b changed"})) == ""


def test_two_backends_of_one_engine_do_not_outvote_the_reference():
    case = case_of({"a": 3, "b": 1, "c": 2}, differing="bc")
    for result, engine in zip(case.results, "xyy", strict=True):
        result.engine = engine
    assert conclusion.sentence(case) == "No backend is named the fastest, since those that agree may share a fault."
    add(case, Note.PROBABLY_WRONG.of("a", importers=[], evidence="the truth", others=["b", "c"]))
    assert fastest(case).label == "b"


def test_a_majority_that_is_shown_to_be_wrong_is_not_ranked():
    case = case_of({"a": 3, "b": 1, "c": 2}, differing="bc")
    add(case, Note.PROBABLY_WRONG.of("b", "c", importers=[], evidence="the truth", others=["a"]))
    assert fastest(case) is None


def test_the_ratio_between_two_later_backends_can_show_a_lead():
    case = case_of({"a": 4, "b": 1, "c": 1.1}, spread=1.1)
    case.results[2].vs_others = {"b": ratio_of(1.1, 1.03)}
    assert "b is the fastest: 1.10× faster than c (1.07–1.13)" in sentence(case)


@pytest.mark.parametrize(("times", "mean"), [({"a": 1, "b": 1.2}, 0.7), ({"a": 1.2, "b": 1}, 1.4)])
def test_no_leader_is_named_that_clearly_loses_by_its_mean(times, mean):
    case = case_of(times)
    case.results[1].mean_vs_reference = ratio_of(mean)
    best, other = sorted(times, key=times.get)
    assert fastest(case) is None
    assert f"{best} has the lower median, and {other} the lower mean" in sentence(case)


@pytest.mark.parametrize(
    ("times", "words"),
    [
        ([(2, 1), (2, 1), (1, 2)], "Among the backends that agree, b is the fastest in 2 of 3 cases and a in 1."),
        (
            [(2, 1), (1, 1)],
            "In 1 case, no backend is clearly the fastest. In no case is another clearly faster than b.",
        ),
        ([(1, 1), (1, 1)], "In 2 cases, no backend is clearly the fastest."),
    ],
)
def test_a_suite_has_a_conclusion_about_speed(times, words):
    assert words in of_run(report_of(*(case_of(dict(zip("ab", pair, strict=True))) for pair in times)))


def test_a_suite_counts_no_win_for_a_backend_that_differs():
    assert "b is" not in of_run(report_of(*[case_of({"a": 2, "b": 1, "c": 3}, differing="b")] * 2))


def test_the_means_of_two_later_backends_count_too():
    case = case_of({"a": 20, "b": 5, "c": 6})
    case.results[2].mean_vs_others = {"b": ratio_of(0.4)}
    assert "b has the lower median, and c the lower mean" in sentence(case)


def test_without_the_first_backend_the_times_follow_from_the_second():
    """The machine slowed down after c had begun to sit out."""
    case = case_of({"a": 1, "b": 15, "c": 13})
    case.results[0].status, case.results[0].latency_ms = "unsupported", None
    for result in case.results:
        result.vs_reference = None
    case.results[2].vs_others = {"b": ratio_of(1.3, 1.08)}
    assert "b is the fastest: 1.30× faster than c (1.20–1.40)" in sentence(case)
