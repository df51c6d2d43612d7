import pytest

from lockstep._render import costs
from lockstep._render.html import to_html
from lockstep._render.markdown import to_markdown
from lockstep._schema.report import Case
from support import result_of
from unit.render.cases import in_one_line, report_of


@pytest.mark.parametrize(("rounds", "titles"), [(1, []), (19, ["p90 ms"]), (20, ["p90 ms", "p99 ms"])])
def test_a_percentile_needs_enough_samples(rounds, titles):
    case = Case(name="case", results=[result_of("a", rounds=rounds)])
    assert [title for title in costs.columns(case) if title.startswith("p9")] == titles


@pytest.mark.parametrize("form", [in_one_line, to_markdown, to_html])
@pytest.mark.parametrize("text", ["10.0 ± 0.1", "321", "cached 4.56"])
def test_every_form_has_the_mean_the_memory_and_the_compile_time(form, text):
    result = result_of("a", 10.01, peak_rss_mb=321, compile_s=4.56, compile_cached=True)
    assert text in form(report_of(Case(name="case", results=[result])))
