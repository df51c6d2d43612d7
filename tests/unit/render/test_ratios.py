import pytest

from lockstep._render import ratios, stages
from lockstep._render.html import to_html
from lockstep._render.markdown import to_markdown
from lockstep._schema.compression import Compression, Stage
from lockstep._schema.measurements import Ratio
from unit.render.cases import case_of, in_one_line, ratio_of, report_of

FORMS = [in_one_line, to_markdown, to_html]


@pytest.mark.parametrize(
    ("found", "text"),
    [
        (ratio_of(0.625, 1.06), "1.6× faster (1.5–1.7)"),
        (ratio_of(1.6, 1.01), "1.60× slower (1.58–1.62)"),
        (ratio_of(1.1, 1.03), "1.10× slower (1.07–1.13)"),
        (ratio_of(15, 1.1), "15× slower (14–16)"),
        (ratio_of(1, 1.02), "same (0.98–1.02× as long)"),
        (ratio_of(11, 17), "unclear (0.65–187× as long)"),
        (ratio_of(0.001, 1.1), "1000× faster (909–1100)"),
        (ratio_of(2, 1.1, assumed=True), "2.0× slower (1.8–2.2)"),
        (Ratio(ratio=1.4, low=None, high=None, verdict="unclear"), "unclear (1.4× as long)"),
    ],
)
def test_a_ratio_reads_forwards_with_its_ends(found, text):
    assert ratios.speed(found) == text


@pytest.mark.parametrize(
    ("index", "fields", "caveat"),
    [
        (1, {"simulates_int8": True}, "simulated int8"),
        (0, {"simulates_int8": True}, "against simulated int8"),
        (1, {"device": "H100"}, "other device"),
        (1, {"vs_reference": ratio_of(2, 1.1, across_hosts=True)}, "other host"),
    ],
)
def test_a_caveat_stands_beside_its_ratio(index, fields, caveat):
    case = case_of({"a": 1, "b": 2}, spread=1.1)
    case.results[index] = case.results[index].model_copy(update=fields)
    assert f"2.0× slower (1.8–2.2), {caveat} |" in to_markdown(report_of(case))


@pytest.mark.parametrize("form", FORMS)
def test_an_assumed_spread_is_explained_once(form):
    cases = [case_of({"a": 1, "b": 2}, name=name) for name in "xy"]
    for case in cases:
        case.results[1].vs_reference.assumed = True
    assert form(report_of(*cases)).count("rest mostly on an assumed spread") == 1


@pytest.mark.parametrize("form", FORMS)
def test_the_times_that_are_shown_give_the_ratio_that_is_shown(form):
    """The machine's drift has left the medians 1.06 apart, where the paired rounds have 1.17."""
    case = case_of({"a": 0.452, "b": 0.481})
    case.results[1].vs_reference = ratio_of(1.17, 1.03)
    for result, median in zip(case.results, (0.452, 0.481), strict=True):
        result.latency_ms.median = median
    text = form(report_of(case))
    assert all(part in text for part in ("0.452", "0.529", "1.17× slower", "1.17× faster than b"))


def test_under_against_a_time_follows_from_its_baseline():
    case = case_of({"old a": 1, "old b": 2, "a": 1, "b": 2})
    case.results[0].latency_ms.median = 1
    case.results[3].baseline, case.results[3].vs_baseline = "old b", ratio_of(1.1, 1.03)
    assert "b 2.20 1.10× slower" in in_one_line(report_of(case))


def test_a_stage_is_worded_from_its_own_side_with_its_caveat():
    case = case_of({"baseline": 2, "compressed": 1}, name="net on e")
    case.results[1].simulates_int8 = True
    record = Compression(stages=[Stage(name="baseline"), Stage(name="x", backend="e", speed_up=ratio_of(2, 1.1))])
    assert stages.table(record, [case])[-1][-1] == "2.0× faster (1.8–2.2), simulated int8"
