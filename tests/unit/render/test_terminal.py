import pytest

from lockstep._schema.report import Result
from unit.render.cases import case_of, printed, report_of

TIMES = {"onnxruntime": 2, "pytorch": 4, "tvm": 1, "megengine": 30}


def suite(times=TIMES):
    cases = [case_of(times, name=name) for name in ("first", "second")]
    for result in (result for case in cases for result in case.results):
        result.peak_rss_mb, result.compile_s = 321, 4.56
    return report_of(*cases)


def test_a_suite_that_passes_is_one_table_and_a_conclusion():
    assert [" ".join(line.split()) for line in printed(suite()).splitlines()][:5] == [
        "2 cases: 2 agree",
        "case onnxruntime pytorch tvm megengine",
        "first 2.00 ms 4.00 ms 1.00 ms* 30.0 ms",
        "second 2.00 ms 4.00 ms 1.00 ms* 30.0 ms",
        "* clearly the fastest of the backends that agree",
    ]


def test_the_default_suite_fits_one_screen():
    times = TIMES | {"tvm-lockstep": 0.0123}
    lines = printed(report_of(*(case_of(times, name=f"depthwise{n}") for n in range(9)))).splitlines()
    assert len(lines) <= 16
    assert max(map(len, lines)) <= 80


def test_a_wide_terminal_has_every_ratio_in_that_table():
    assert "ms* 2.0× faster" in printed(suite(), 140)


@pytest.mark.parametrize("verbose", [False, True])
def test_only_verbose_output_has_the_mean(verbose):
    assert ("mean ± std" in printed(suite(), verbose=verbose)) == verbose


@pytest.mark.parametrize("width", [40, 80])
def test_many_long_labels_cost_no_figure(width):
    text = printed(suite({f"onnxruntime@1.{n}.0:optimize=false": n for n in range(1, 10)}), width)
    assert "…" not in text
    assert text.partition("2 cases")[2].count(" ms") == 18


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
