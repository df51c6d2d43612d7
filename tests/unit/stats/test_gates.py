"""Whether gates decide, with the real timing loop on a fake clock."""

import pytest

from lockstep._render.sentences import sentence
from lockstep._schema.measurements import Ratio
from lockstep._schema.verdicts import judge
from lockstep._stats.gates import slowdown_gate, speed_up_gate, standing
from simulation import simulate
from support import result_of


def failures(runs, *arguments, **options):
    return sum(bool(simulate(seed, *arguments, max_slowdown=5, **options).findings) for seed in range(runs))


@pytest.mark.parametrize(("call_ms", "bursts"), [(1000, False), (1000, True)])
def test_a_real_regression_fails(call_ms, bursts):
    assert failures(20, call_ms, 1.2, bursts=bursts) >= 18


def test_a_regression_never_passes_silently_when_bursts_are_as_long_as_the_calls():
    runs = [simulate(seed, 200, 1.2, bursts=True, max_slowdown=5) for seed in range(20)]
    assert [one for one in runs if not judge(one.gate).exit_code] == []
    # About five runs in six are decided, which benchmarks/repeatability.py measures more closely.
    assert sum(bool(one.findings) for one in runs) >= 14


@pytest.mark.parametrize(("call_ms", "bursts"), [(1000, False), (1000, True), (50, False)])
def test_equal_backends_pass(call_ms, bursts):
    assert failures(10, call_ms, bursts=bursts) == 0


@pytest.mark.parametrize("call_ms", [5, 10, 50])
def test_every_tenth_call_being_slow_fails(call_ms):
    assert failures(4, call_ms, tenth=6) == 4


def test_an_undecided_gate_measures_for_up_to_five_times_as_long():
    assert 15 < simulate(0, 1000, 1.04, spread=0.1, max_slowdown=5).seconds < 80


def test_an_undecided_gate_exits_with_3_and_says_what_would_decide_it():
    gate = simulate(0, 10, 1.02, iterations=10, max_slowdown=5).gate
    assert judge(gate).exit_code == 3
    assert "may be beyond --max-slowdown 5: to decide it, raise --max-time" in sentence(gate[0])


@pytest.mark.parametrize(
    ("low", "high", "code"), [(1.6, 2, 0), (1.4, 2, 3), (1.2, 1.6, 3), (1.2, 1.4, 1), (None, None, 3)]
)
def test_a_speed_up_passes_only_if_its_whole_interval_does(low, high, code):
    found = Ratio(ratio=((low or 2) * (high or 2)) ** 0.5, low=low, high=high, verdict="unclear")
    assert judge(speed_up_gate(found, 1.5)).exit_code == code


def test_many_comparisons_need_more_evidence():
    found = [simulate(0, 10, 1.12, iterations=100, max_slowdown=5, comparisons=count) for count in (1, 50)]
    assert [bool(one.findings) for one in found] == [True, False]


@pytest.mark.parametrize(("ratio", "low"), [(1.3, 1.04), (1.1, 0.9), (1.04, 1.03), (1.015, 1.01)])
def test_a_tighter_limit_never_passes_more(ratio, low):
    found = Ratio(ratio=ratio, low=low, high=ratio**2 / low, verdict="unclear")
    ranks = [["within", "undecided", "beyond"].index(standing(found, limit)) for limit in (50, 20, 5, 2, 0)]
    assert ranks == sorted(ranks)


def disturbed(label, quiet_ms, interrupted_ms, **fields):
    """Returns a result in which three calls of every five were interrupted."""
    result = result_of(label, 1, threads=2, **fields)
    for one in result.rounds:
        factors = [quiet_ms] * 2 + [interrupted_ms] * 3
        one.samples_ms = [sample * factor for sample, factor in zip(one.samples_ms, factors, strict=True)]
    return result


@pytest.mark.parametrize(
    ("other_load", "quiet_ms", "gated", "against_baseline"),
    [
        (1.2, 10, "open_slowdown", "slower_under_load"),
        (1.2, 12, "slowdown", "slower_than_baseline"),
        (0.1, 10, "slowdown", "slower_than_baseline"),
    ],
)
def test_on_a_busy_machine_the_undisturbed_calls_must_be_slower_too(other_load, quiet_ms, gated, against_baseline):
    ratio = Ratio(ratio=1.2, low=1.1, high=1.3, verdict="slower")
    old = disturbed("old", 10, 20, other_load=other_load)
    new = disturbed("new", quiet_ms, 24, other_load=other_load, baseline="old", vs_baseline=ratio)
    assert [one.kind for one in slowdown_gate([old, new], 5)] == [gated]
    [found] = slowdown_gate([old, new], None)
    assert (found.kind, found.severity) == (against_baseline, "finding" if gated == "slowdown" else "undecided")
    assert "as long as old, its baseline" in sentence(found)
