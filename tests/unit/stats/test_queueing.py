import numpy as np
import pytest

from lockstep._stats.queueing import FEWEST_REQUESTS, Server, arrivals_ms, most_late


@pytest.mark.parametrize(("late", "requests"), [(0, FEWEST_REQUESTS), (0, 459), (1, 662), (2, 838)])
def test_a_p99_needs_as_many_requests_as_in_mlperf(late, requests):
    assert (most_late(requests - 1), most_late(requests)) == (late - 1, late)


def test_arrivals_have_their_rate_and_no_gap_beyond_the_limit():
    assert arrivals_ms(200, 20_000, 1e6, 0)[-1] == pytest.approx(100_000, rel=0.02)
    assert np.diff(arrivals_ms(1, 100, 50, 0)).max() == pytest.approx(50)


def test_the_simulation_gives_the_known_mean_wait_of_one_server():
    # With a fixed time T and the load r, a request waits r T / (2 (1 - r)).
    latencies = Server([10.0], 1, 1).latencies_ms(arrivals_ms(60, 40_000, 1e6, 0).tolist())
    assert np.mean(latencies) == pytest.approx(10 + 7.5, rel=0.04)


def test_a_call_takes_only_the_requests_that_are_waiting():
    assert Server([10.0], 1, 4).latencies_ms([0, 1, 2, 15]) == [10, 19, 18, 15]


def test_the_rate_grows_with_the_limit_and_stays_below_the_capacity():
    server = Server([10.0], 2, 1)
    rates = [server.highest_rate(limit_ms, 0.01) for limit_ms in (9, 15, 40, 1e6)]
    assert 0 == rates[0] < rates[1] < rates[2] < rates[3] < server.capacity == 200
