import numpy as np
import pytest

from lockstep._base.errors import UsageError
from lockstep._check.fingerprint import take_fingerprint
from lockstep._config.specs import TimingSpec
from lockstep._schema.outputs import Output
from lockstep._schema.report import Case, Host, Report
from lockstep._workflows.compare.reports import Gates, compare_reports
from support import result_of


@pytest.fixture
def compare(tmp_path):
    def call(old, new, cpus=("a", "a"), names=("case", "case"), **gates):
        for side, results, cpu, name in zip(("old", "new"), (old, new), cpus, names, strict=True):
            for result in results:
                result.outputs = result.outputs or [Output(name="y", shape=[1], dtype="float32", sha256="0", rms=1)]
            report = Report(format=1, host=Host(cpu=cpu), cases=[Case(name=name, results=results)])
            (tmp_path / side).write_text(report.model_dump_json())
        return compare_reports(tmp_path / "old", tmp_path / "new", Gates(**gates))

    return call


@pytest.mark.parametrize(
    ("engine_ms", "control_ms", "verdict"),
    [
        (11.5, None, "unclear"),
        (15, None, "slower"),
        (6, None, "faster"),
        (11.5, 5.02, "slower"),
        (10.1, 5.02, "same"),
        (20, 10, "unclear"),
        (10, 4, "slower"),
    ],
)
def test_speed_allows_for_drift_and_uses_a_control(compare, engine_ms, control_ms, verdict):
    old, new = [result_of("e", 10, version="1")], [result_of("e", engine_ms, version="2")]
    if control_ms:
        old, new = [*old, result_of("control", 5)], [*new, result_of("control", control_ms)]
    found = compare(old, new)
    assert found.entries[0].speed.verdict == verdict
    assert found.exit_code == int(verdict == "slower")
    assert found.entries[0].environment == {"version": ("1", "2")}
    assert compare(old, new, strict=True).exit_code == int(verdict in ("slower", "unclear"))


def test_a_changed_backend_is_no_control(compare):
    old, new = ([result_of(label, ms, packages={"numpy": v}) for label in "ab"] for ms, v in ((10, "1"), (20, "2")))
    assert [entry.speed.verdict for entry in compare(old, new).entries] == ["slower", "slower"]


def test_speed_is_always_unclear_across_cpus(compare):
    found = compare([result_of("e", 10)], [result_of("e", 90)], cpus=("a", "b"))
    assert found.verdict == "unclear"
    assert found.exit_code == 0
    assert found.entries[0].speed.verdict == "unclear"
    assert compare([result_of("e", 10)], [result_of("e", 90)], cpus=("a", "b"), max_slowdown=5).exit_code == 3


def test_a_vanished_case_is_a_regression_and_a_recovery_is_not(compare):
    assert compare([result_of("e")], [result_of("e")], names=("one", "other")).exit_code == 1
    assert compare([result_of("e", status="unsupported")], [result_of("e")]).exit_code == 0
    assert compare([result_of("e", status="crashed")], [result_of("e", status="crashed")]).exit_code == 3


def test_a_tolerance_for_an_unknown_output_is_refused(compare):
    with pytest.raises(UsageError, match="no output 'z'"):
        compare([result_of("e")], [result_of("e")], tolerances={"z": 1})


def test_a_baseline_that_was_cut_short_proves_nothing(compare):
    assert compare([result_of("e", status="error")], [result_of("e")]).verdict == "unclear"
    assert compare([], [result_of("e")]).exit_code == 3
    assert compare([result_of("e", status="unsupported")], [result_of("e", agrees=False)]).exit_code == 1


@pytest.mark.parametrize(("changed", "outputs"), [(0, "identical"), (2, "unclear"), (30, "changed")])
def test_a_few_indices_that_differ_may_be_ties(compare, changed, outputs):
    def ranked(indices):
        fingerprints = [take_fingerprint(indices, unordered=False)]
        return [
            result_of(
                "e",
                outputs=[Output(name="y", shape=[40], dtype="int64", rms=1, ranking=True, fingerprints=fingerprints)],
            )
        ]

    indices = np.arange(40)
    assert compare(ranked(indices), ranked(indices + (indices < changed))).entries[0].outputs == outputs


@pytest.mark.parametrize(("limit", "code"), [(None, 1), (5, 1), (25, 1), (40, 3), (70, 0)])
def test_a_limit_below_a_clear_slowdown_fails_it_too(compare, limit, code):
    assert compare([result_of("e", 10)], [result_of("e", 13)], max_slowdown=limit).exit_code == code


def test_slow_calls_are_a_regression_though_the_median_stays(compare):
    new = result_of("e", 10.01)
    for one in new.rounds[::2]:
        one.samples_ms[0] *= 6
    [regression] = compare([result_of("e", 10)], [new]).entries[0].regressions
    assert regression.endswith("times as long on average")


def test_an_undecided_gate_says_what_would_decide_it(compare):
    found = compare([result_of("e", 10)], [result_of("e", 10.1)], max_slowdown=5)
    assert found.exit_code == 3
    assert "run old and new side by side" in found.entries[0].unclear[0]


@pytest.mark.parametrize("field", ["other_load", "stolen_load"])
@pytest.mark.parametrize("side", ["old", "new"])
@pytest.mark.parametrize(("limit", "code"), [(None, 0), (5, 3)])
def test_a_disturbed_run_proves_no_regression(compare, field, side, limit, code):
    loads = {"old": {}, "new": {}, side: {field: 0.9}}
    found = compare([result_of("e", 10, **loads["old"])], [result_of("e", 14.6, **loads["new"])], max_slowdown=limit)
    assert (found.verdict, found.exit_code, found.entries[0].speed.verdict) == ("unclear", code, "unclear")
    assert f"took 0.9 CPUs in the {side} run" in found.entries[0].unclear[0]


def test_a_disturbed_baseline_passes_no_gate_that_its_load_could_explain(compare):
    assert compare([result_of("e", 20, other_load=1)], [result_of("e", 12)], max_slowdown=5).exit_code == 3
    assert compare([result_of("e", 20)], [result_of("e", 12, other_load=1)], max_slowdown=5).exit_code == 0


@pytest.mark.parametrize(("status", "code"), [("unsupported", 0), ("unavailable", 3), ("crashed", 3)])
def test_a_backend_that_fails_in_both_reports_was_not_checked(compare, status, code):
    assert compare(*([result_of("a"), result_of("b", status=status)] for _ in "12")).exit_code == code


def test_a_new_fallback_is_a_regression(compare):
    old, new = result_of("e", options={"nchw88": "true"}), result_of("e", fallbacks=["nchw88"])
    assert compare([old], [new]).entries[0].regressions == ["it now has to run without nchw88"]


def with_sets(*fingerprints, **fields):
    output = Output(name="y", shape=[4], dtype="float32", fingerprints=fingerprints, **{"rms": 1} | fields)
    return [result_of("e", outputs=[output])]


def fingerprint(*values, **fields):
    return take_fingerprint(np.float32(values), unordered=False).model_copy(update=fields)


@pytest.mark.parametrize("fields", [{"untelling": "constant"}, {"rms": None}, {"random": True}])
def test_outputs_that_prove_nothing_leave_it_unclear(compare, fields):
    found = compare(*(with_sets(fingerprint(0, 0, 0, 0), **fields) for _ in "12"))
    assert (found.exit_code, found.entries[0].outputs) == (3, "unclear")


@pytest.mark.parametrize(
    ("scores", "code"), [((-9, -8, -7, 0), 0), ((-7, -8, -9, 0), 1), ((-9.01, -8, -7, 0), 3), ((), 3)]
)
def test_the_scores_behind_a_saturated_output_are_compared(compare, scores, code):
    old = fingerprint(0, 0, 0, 1, saturated=True, scores=fingerprint(-9, -8, -7, 0))
    new = fingerprint(0, 0, 0, 1, saturated=True, scores=fingerprint(*scores) if scores else None)
    assert compare(with_sets(old), with_sets(new)).exit_code == code


@pytest.mark.parametrize(("threads", "code"), [(2, 1), (4, 3)])
def test_memory_is_gated_only_between_like_set_ups(compare, threads, code):
    old, new = result_of("e", 10, peak_rss_mb=100, threads=2), result_of("e", 10, peak_rss_mb=200, threads=threads)
    assert compare([old], [new], timing=TimingSpec(max_memory_rise=10)).exit_code == code
