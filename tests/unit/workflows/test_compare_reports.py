import numpy as np
import pytest

from lockstep._base.errors import UsageError
from lockstep._check.fingerprint import take_fingerprint
from lockstep._schema.report import Case, Host, Output, Report
from lockstep._workflows.compare.reports import Gates, compare_reports
from support import result_of


@pytest.fixture
def compare(tmp_path):
    def call(old, new, cpus=("a", "a"), names=("case", "case"), **gates):
        for side, results, cpu, name in zip(("old", "new"), (old, new), cpus, names, strict=True):
            for result in results:
                result.outputs = result.outputs or [Output(name="y", shape=[1], dtype="float32", sha256="0")]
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


def test_a_vanished_case_is_a_regression_and_a_recovery_is_not(compare):
    assert compare([result_of("e")], [result_of("e")], names=("one", "other")).exit_code == 1
    assert compare([result_of("e", status="unsupported")], [result_of("e")]).exit_code == 0
    assert compare([result_of("e", status="crashed")], [result_of("e", status="crashed")]).exit_code == 3


def test_a_tolerance_for_an_unknown_output_is_refused(compare):
    with pytest.raises(UsageError, match="no output 'z'"):
        compare([result_of("e")], [result_of("e")], tolerances={"z": 1})


def test_a_baseline_that_was_cut_short_proves_nothing(compare):
    assert compare([result_of("e", status="error")], [result_of("e")]).verdict == "unclear"
    assert compare([], [result_of("e")], strict=True).exit_code == 1
    assert compare([result_of("e", status="unsupported")], [result_of("e", agrees=False)]).exit_code == 1


@pytest.mark.parametrize(("changed", "outputs"), [(0, "identical"), (2, "unclear"), (30, "changed")])
def test_a_few_indices_that_differ_may_be_ties(compare, changed, outputs):
    def ranked(indices):
        fingerprints = [take_fingerprint(indices, unordered=False)]
        return [
            result_of(
                "e", outputs=[Output(name="y", shape=[40], dtype="int64", ranking=True, fingerprints=fingerprints)]
            )
        ]

    indices = np.arange(40)
    assert compare(ranked(indices), ranked(indices + (indices < changed))).entries[0].outputs == outputs


@pytest.mark.parametrize(("limit", "code"), [(None, 1), (5, 1), (25, 1), (40, 0)])
def test_a_limit_below_a_clear_slowdown_fails_it_too(compare, limit, code):
    assert compare([result_of("e", 10)], [result_of("e", 13)], max_slowdown=limit).exit_code == code


def test_slow_calls_are_a_regression_though_the_median_stays(compare):
    new = result_of("e", 10.01)
    for one in new.rounds[::2]:
        one.samples_ms[0] *= 6
    [regression] = compare([result_of("e", 10)], [new]).entries[0].regressions
    assert regression.endswith("times as long on average")
