import itertools

import pytest

from lockstep._render import plots, wording
from lockstep._render.html import to_html
from lockstep._render.markdown import to_markdown
from lockstep._schema.measurements import Bandwidth, Roofline
from lockstep._schema.outputs import Accuracy, Output
from lockstep._schema.report import Host
from unit.render.cases import case_of, report_of


@pytest.mark.parametrize(("form", "end"), [(to_html, "</header>"), (to_markdown, "###")])
def test_the_top_of_a_page_says_what_was_compared_on_what_and_how_surely(form, end):
    case = case_of({"a": 2, "b": 1}, name="net", input_sets=6)
    case.results[1].version, case.results[1].threads = "1.5", 4
    report = report_of(case).model_copy(update={"host": Host(cpu="Some CPU")})
    top = form(report).partition(end)[0]
    facts = ["net (4 threads), on a and b 1.5", "Some CPU, with 4 threads", "b is the fastest", "6 sets of inputs"]
    assert [fact for fact in (*facts, "root mean squares", "in 4 processes", "95%") if fact not in top] == []


@pytest.mark.parametrize(("classes", "is_shown"), [(2, False), (5, False), (6, True)])
def test_top_5_needs_more_than_five_classes(classes, is_shown):
    case = case_of({"a": 1})
    case.results[0].accuracy = Accuracy(samples=10, top1=0.5, top5=1)
    case.results[0].outputs = [Output(name="y", shape=[8, classes], dtype="float32")]
    assert ("top-5" in wording.accuracy_table(case)[0]) == is_shown


@pytest.mark.parametrize("names", [["one"], ["first", "second", "third", "fourth"]])
def test_the_rooflines_points_have_labels_that_do_not_cover_each_other(names):
    roofline = Roofline(threads=1, gflops=100, bandwidths=[Bandwidth(bytes=1, gb_s=10)])
    cases = [case_of({"a": 1, "b": 1.01}, name=name, roofline=roofline) for name in names]
    for result in (result for case in cases for result in case.results):
        result.intensity, result.gflops, result.roofline_share = 20, 50, 0.5
    [plot] = plots.rooflines(report_of(*cases))
    assert {label.text for label in plot.labels} == ({*names} if len(names) > 1 else {"a", "b"})
    assert all(b - a >= 4 for a, b in itertools.pairwise(sorted(label.y for label in plot.labels)))
    assert to_html(report_of(*cases)).count('class="label"') == len(plot.labels)
