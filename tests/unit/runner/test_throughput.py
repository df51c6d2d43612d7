import numpy as np
import pytest

from lockstep._runner.scenarios.throughput.rate_search import RateSearch
from lockstep._runner.scenarios.throughput.search import splits
from lockstep._stats.queueing import Server, arrivals_ms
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
def test_the_rate_that_is_found_meets_the_limit_and_is_near_the_highest_that_does(first_rate):
    best, highest = searched(10, 60, first_rate).best, Server([10.0], 1, 1).highest_rate(60, 0.01)
    assert 0.7 * highest < best.rate <= highest
    assert sum(map(len, best.latencies_ms)) >= 459


def test_the_queue_goes_on_across_turns():
    attempt = searched(10, 1e4, 90).attempts[0]
    latencies = [ms for turn in attempt.latencies_ms for ms in turn]
    whole = Server([10.0], 1, 1).latencies_ms(arrivals_ms(90, len(latencies), 1e4, 1).tolist())
    assert len(attempt.latencies_ms) > 1
    np.testing.assert_allclose(latencies, whole, atol=1e-3)


def test_a_rate_beyond_the_capacity_is_never_met_however_generous_the_limit():
    assert searched(10, 1e7, 120).best.rate < 100


def test_a_limit_below_one_call_is_given_up():
    search = searched(10, 9, 20)
    assert (search.best, len(search.attempts)) == (None, 3)
