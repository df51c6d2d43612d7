import numpy as np
import pytest

from lockstep._render.sentences import sentence
from lockstep._schema.report import Host
from lockstep._stats.noise import cpus_taken, noise_warnings
from lockstep._stats.ratios import Pairing, allowing_for_steal
from support import result_of


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, []),
        ({"other_load": 0.6}, ["other load took 0.6 CPUs"]),
        ({"stolen_load": 0.4}, ["hypervisor"]),
        ({"threads": 2, "host": Host(cpu_quota=2, cpuset=[0, 1, 2, 3])}, ["CPU quota of 2"]),
        ({"threads": 2, "host": Host(cpu_quota=3, cpuset=[0, 1, 2, 3])}, []),
        ({"rounds": 8}, []),
    ],
)
def test_warnings_name_their_cause(fields, words):
    warnings = noise_warnings([result_of("e", **fields)])
    assert all(word in sentence(warning) for word, warning in zip(words, warnings, strict=True))


def test_drift_without_a_known_cause():
    result = result_of("e", 10)
    result.rounds += result_of("e", 15).rounds
    assert "between rounds" in sentence(noise_warnings([result])[0])


@pytest.mark.parametrize(
    ("fastest_ms", "stolen_share", "verdict"),
    [(0.8, 0.5, "unclear"), (0.8, 0.1, "slower"), (15, 0.5, "slower")],
    ids=["waits for stolen CPUs", "little is stolen", "slow in every call"],
)
def test_a_slowdown_that_the_hypervisor_can_explain_gets_no_verdict(fastest_ms, stolen_share, verdict):
    reference, rounds = result_of("old", 1).rounds, result_of("new", 16).rounds
    for one in rounds:
        one.samples_ms[0] = fastest_ms
    found = Pairing(*(allowing_for_steal(side, stolen_share) for side in (rounds, reference))).median()
    assert (found.verdict, found.ratio) == (verdict, pytest.approx(16, rel=0.05))


@pytest.mark.parametrize(("fastest_ms", "assumed"), [(9.99, True), (1, False)])
def test_a_widened_interval_is_marked_for_as_long_as_it_is_mostly_assumed(fastest_ms, assumed):
    reference, rounds = result_of("old", 10).rounds, result_of("new", 10).rounds
    for one in rounds:
        one.samples_ms[:] = [fastest_ms, 10, 10]
    for one in reference:
        one.samples_ms[:] = [10, 10, 10]
    assert Pairing(rounds, reference).median().assumed
    assert Pairing(allowing_for_steal(rounds, 0.5), reference).median().assumed == assumed


@pytest.mark.parametrize("cpus", [2, 64, 256])
def test_the_rounding_of_many_cpus_counters_is_no_load(cpus):
    random = np.random.default_rng(cpus)
    rounds = 100
    # Each CPU's idle time is rounded down to a tick of 10 ms at both ends of a round.
    errors = (random.random((500, rounds * cpus)) - random.random((500, rounds * cpus))).sum(axis=1) / 100
    assert max(cpus_taken(error, 2.5, rounds, cpus) for error in errors) == 0
    assert min(cpus_taken(error + 2.5 * 2, 2.5, rounds, cpus) for error in errors) > 1
