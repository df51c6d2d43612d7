import pytest

from lockstep._schema.report import Result
from unit.render.cases import case_of, printed, report_of

TIMES = {"onnxruntime": 2, "pytorch": 4, "tvm": 1, "megengine": 30}


def suite(times=TIMES):
    cases = [case_of(times, name=name) for name in ("first", "second")]
    for result in (result for case in cases for result in case.results):
        result.peak_rss_mb, result.compile_s = 321, 4.56
    return report_of(*cases)


def test_a_suite_ends_with_a_table_of_cases_by_backends():
    header, _, row = (" ".join(line.split()) for line in printed(suite()).splitlines()[-5:-2])
    assert header == "case onnxruntime pytorch tvm megengine"
    assert row == "second 2.00 ms 2.0× slower 2.0× faster 15× slower"


def test_a_wide_terminal_has_every_time_in_that_table():
    assert "ms 2.0× faster" in printed(suite(), 140)


@pytest.mark.parametrize(("width", "is_shown"), [(80, False), (120, True)])
def test_a_suites_case_shows_the_mean_where_it_fits(width, is_shown):
    assert ("mean ± std" in printed(suite(), width)) == is_shown


@pytest.mark.parametrize("width", [40, 80])
def test_many_long_labels_cost_no_figure(width):
    text = printed(suite({f"onnxruntime@1.{n}.0:optimize=false": n for n in range(1, 10)}), width)
    assert "…" not in text
    assert text.partition("2 cases")[2].count("slower") == 16


def with_a_refusal():
    cases = [case_of(TIMES, name=name, differing=["tvm"]) for name in ("first", "second")]
    for case in cases:
        case.results.append(Result(label="e", backend="e", status="unsupported", message="it lacks Resize"))
    return report_of(*cases)


def test_a_refusal_is_dim_even_beside_a_mismatch():
    assert "\x1b[2me: unsupported" in printed(with_a_refusal(), force_terminal=True, color_system="standard")


def test_a_repeated_failure_is_described_once():
    text = printed(with_a_refusal())
    assert text.count("it lacks Resize") == 1
    assert "e: unsupported, as in first" in text
