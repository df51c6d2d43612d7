import math
from types import SimpleNamespace

import numpy as np
import pytest

from lockstep._config.specs import CaseSpec
from lockstep._runner.scenarios.throughput.batches import Batching
from lockstep._runner.scenarios.throughput.instances import Instances
from lockstep._runner.scenarios.throughput.rate_search import RateSearch
from lockstep._runner.scenarios.throughput.search import SetUpSearch, splits
from lockstep._schema.measurements import Round
from lockstep._stats.queueing import Server, arrivals_ms
from lockstep._stats.ratios import Pairing
from lockstep_proto import benchmark_pb2 as pb


@pytest.mark.parametrize(
    ("cpus", "instances", "found"),
    [(1, None, [(1, 1)]), (6, None, [(1, 6), (2, 3), (3, 2), (6, 1)]), (7, None, [(1, 7), (7, 1)]), (8, 3, [(3, 2)])],
)
def test_every_split_has_the_same_cpus(cpus, instances, found):
    assert splits(cpus, instances) == found


class OneServer:
    """Answers turns as one instance would, in no real time."""

    count = 1

    def __init__(self, call_ms):
        self.call_ms = call_ms

    def as_server(self, calls_ms):
        return Server(calls_ms, 1, 1)

    def turn(self, arrivals_ms, busy_ms):
        found = pb.InstanceTimes(end_ms=busy_ms[0])
        for arrival in arrivals_ms:
            found.end_ms = max(found.end_ms, arrival) + self.call_ms
            found.calls_ms.append(self.call_ms)
            found.latencies_ms.append(found.end_ms - arrival)
        return [found]


def searched(call_ms, limit_ms, first_rate):
    search = RateSearch(OneServer(call_ms), limit_ms, 15, 0)
    list(search.turns(first_rate))
    return search


@pytest.mark.parametrize("first_rate", [5, 50, 99])
@pytest.mark.parametrize("limit_ms", [25, 60, 300])
def test_the_highest_rate_is_bracketed_to_15_percent(first_rate, limit_ms):
    search, highest = searched(10, limit_ms, first_rate), Server([10.0], 1, 1).highest_rate(limit_ms, 0.01)
    latencies = [ms for turn in search.best.latencies_ms for ms in turn]
    assert search.best.rate < search.upper <= 1.15 * search.best.rate
    # A few thousand requests place the true rate only to some percent.
    assert 0.85 * search.best.rate < highest < 1.15 * search.upper
    assert len(latencies) >= 459
    assert np.mean(np.greater(latencies, limit_ms)) <= 0.01


def test_one_stall_does_not_close_the_bracket_far_too_low():
    class Stalling(OneServer):
        turns = 0

        def turn(self, arrivals_ms, busy_ms):
            self.turns += 1
            return super().turn(arrivals_ms, [busy_ms[0] + 3000 * (self.turns == 1)])

    search = RateSearch(Stalling(10), 60, 15, 0)
    list(search.turns(30))
    assert search.best.rate > 50


@pytest.mark.parametrize(("low", "verdict"), [(114, "unclear"), (125, "faster")])
def test_only_brackets_that_part_are_ranked(low, verdict):
    def rounds(rate):
        middle = 1000 / (rate * 1.15**0.5)
        return [Round(process=0, calls_per_sample=1, samples_ms=[middle], uncertainty=math.log(1.15) / 2)] * 8

    assert Pairing(rounds(low), rounds(100)).median().verdict == verdict


def test_the_queue_goes_on_across_turns():
    attempt = searched(10, 1e4, 90).attempts[0]
    latencies = [ms for turn in attempt.latencies_ms for ms in turn]
    whole = Server([10.0], 1, 1).latencies_ms(arrivals_ms(attempt.rate, len(latencies), 1e4, 0).tolist())
    assert len(attempt.latencies_ms) > 1
    np.testing.assert_allclose(latencies, whole, atol=1e-3)


def test_a_rate_beyond_the_capacity_is_never_met_however_generous_the_limit():
    assert searched(10, 1e7, 120).best.rate < 100


def test_a_limit_below_one_call_is_given_up():
    search = searched(10, 9, 20)
    assert (search.best, len(search.attempts)) == (None, 3)


def test_a_search_on_64_cores_holds_only_the_best_set_up_and_one_more(monkeypatch):
    running, held = set(), []

    class Counted(Instances):
        def open(self):
            running.add(self)
            held.append(sum(one.count for one in running))

        def close(self):
            running.discard(self)

        def full_turn(self, calls=None):
            return Round(process=0, calls_per_sample=1, samples_ms=[abs(self.count - 8) + 1], latencies_ms=[1])

    monkeypatch.setattr("lockstep._runner.scenarios.throughput.search.Instances", Counted)
    client = SimpleNamespace(describe=pb.DescribeResponse)
    run = SimpleNamespace(label="a", prepared=pb.Prepared(threads=64), client=client, loads=[pb.Round()])
    search = SetUpSearch(run, CaseSpec(), lambda *_: None)
    assert search.try_batch(Batching(1, [], []))
    assert (search.best.count, len(search.tried), max(held)) == (8, 7, 8 + 64)
