import numpy as np
import pytest

from lockstep._schema.measurements import Ratio, Round
from lockstep._schema.report import Result
from lockstep._stats.across_runs import Runs, slow_calls_change
from lockstep._stats.intervals import latency
from lockstep._stats.ratios import Pairing, speed_verdict


def simulate(random, factor, *, processes, process_spread, bursts=0.0, rounds=12):
    """Both sides share each round's drift; each process has an offset of its own."""
    sides = ([], [])
    for process in range(processes):
        offsets = random.normal(0, process_spread / 2**0.5, 2)
        for drift in random.normal(0, 0.1, rounds):
            for side, offset, scale in zip(sides, offsets, (factor, 1), strict=True):
                burst = 2.0 if random.random() < bursts else 1.0
                samples = scale * burst * np.exp(drift + offset + random.normal(0, 0.03, 3))
                side.append(Round(process=process, calls_per_sample=1, samples_ms=samples.tolist()))
    return Pairing(*sides).median()


@pytest.mark.parametrize(("processes", "spread", "bursts"), [(1, 0.015, 0), (3, 0.015, 0.15), (8, 0.04, 0)])
def test_equal_backends_are_seldom_told_apart(processes, spread, bursts):
    random = np.random.default_rng(0)
    found = [simulate(random, 1, processes=processes, process_spread=spread, bursts=bursts) for _ in range(200)]
    assert sum(one.verdict in ("faster", "slower") for one in found) <= 4
    assert sum(one.low <= 1 <= one.high for one in found) >= 180


def test_ten_percent_more_is_found():
    random = np.random.default_rng(0)
    found = [simulate(random, 1.1, processes=5, process_spread=0.015) for _ in range(100)]
    assert [one.verdict for one in found].count("slower") >= 98
    assert np.median([one.ratio for one in found]) == pytest.approx(1.1, abs=0.005)


def test_more_rounds_in_one_process_do_not_narrow_the_interval_without_end():
    found = simulate(np.random.default_rng(0), 1, processes=1, process_spread=0, rounds=2000)
    assert found.high / found.low > 1.06


def test_one_round_gives_a_ratio_but_no_verdict():
    ours, theirs = ([Round(process=0, calls_per_sample=1, samples_ms=[ms])] for ms in (3.0, 1.0))
    found = Pairing(ours, theirs).median()
    assert found.ratio == pytest.approx(3)
    assert found.low is None
    assert found.verdict == "unclear"


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.9, 0.979, "faster"),
        (1.021, 1.04, "slower"),
        (0.96, 1.04, "same"),
        (1.01, 1.2, "unclear"),
        (0.9, 1, "unclear"),
    ],
)
def test_verdicts(low, high, verdict):
    assert speed_verdict(low, high) == verdict


def test_batched_calls_give_no_tails():
    single, batched = (latency([Round(process=0, calls_per_sample=n, samples_ms=[1, 2, 6])]) for n in (1, 10))
    assert single.median == 2
    assert single.mean == 3
    assert single.min == 1
    assert single.max == 6
    assert single.p90 == pytest.approx(5.2)
    assert batched.median == 2
    assert batched.p90 is None
    assert batched.p99 is None


@pytest.mark.parametrize("processes", [1, 2, 3, 5, 12])
@pytest.mark.parametrize("spread", [0.03, 0.05])
def test_the_interval_covers_the_truth_however_few_processes_ran(processes, spread):
    random = np.random.default_rng(0)
    found = [simulate(random, 1, processes=processes, process_spread=spread, rounds=3) for _ in range(150)]
    assert np.mean([one.low <= 1 <= one.high for one in found]) >= 0.93


@pytest.mark.parametrize(("processes", "spread", "assumed"), [(1, 0.05, True), (12, 0.05, False)])
def test_an_interval_says_when_it_rests_on_the_assumed_spread(processes, spread, assumed):
    assert simulate(np.random.default_rng(0), 1, processes=processes, process_spread=spread).assumed == assumed


@pytest.mark.parametrize(("times", "verdict"), [([9, 40], "slower"), ([10, 5, 90], "slower"), ([1.3, 2], "unclear")])
def test_losing_every_wild_round_by_far_is_slower(times, verdict):
    ours, theirs = ([Round(process=0, calls_per_sample=1, samples_ms=[ms]) for ms in x] for x in (times, [1] * 3))
    assert Pairing(ours, theirs).median().verdict == verdict


def test_slow_calls_are_found_between_two_runs_with_other_processes():
    def result(per_process, slow_ms):
        rounds = [
            Round(process=index // per_process, calls_per_sample=1, samples_ms=[1, 1, 1, 1, slow_ms])
            for index in range(12)
        ]
        return Result(label="a", backend="a", status="ok", rounds=rounds)

    same = Ratio(ratio=1, low=0.99, high=1.01, verdict="same")
    assert slow_calls_change(Runs(result(12, 1), result(3, 6)), same)[1].ratio == pytest.approx(2)
