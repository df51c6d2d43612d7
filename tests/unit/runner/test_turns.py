"""When timing stops, with backends that only move a clock."""

import itertools
import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from lockstep._config.specs import CaseSpec
from lockstep._runner.scenarios.timed import renew_at_once
from lockstep._runner.scenarios.turns import Turns
from lockstep._schema.measurements import Round
from lockstep._stats.ratios import Pairing
from simulation import Backend as SimulatedBackend
from simulation import Machine, renew_in_turn

NOISY = 0.5


class Bench:
    """Holds the clock, and the order in which the backends took their turns."""

    def __init__(self):
        self.now_s, self.turns = 0.0, []

    def run(self, *backends, **options):
        rounds = {one.label: one.rounds for one in backends}
        Turns(
            backends, rounds, CaseSpec().with_options(options), lambda *_: None, lambda: self.now_s, renew_in_turn
        ).run()


class Backend:
    """`noise` is the spread between turns. A renewal takes `costs_s`, which by default is what `renewal_s` foretold."""

    has_long_calls = False

    def __init__(self, bench, label, call_ms=10.0, *, noise=0.001, renewal_s=0.1, costs_s=None, good_turns=np.inf):
        self.label, self.engine, self.rounds, self.renewal_s = label, "e", [], renewal_s
        self.is_running, self.first_run_ms, self.renewals = True, call_ms, 0
        self._bench, self._noise, self._good_turns = bench, noise, good_turns
        self._costs_s, self._random = costs_s or renewal_s, np.random.default_rng([*label.encode()])

    def time(self, samples, calls_per_sample, discard, inputs=None):
        self._bench.turns.append(self.label)
        if self._bench.turns.count(self.label) > self._good_turns:
            self.is_running = False
            return None
        call_ms = self.first_run_ms * np.exp(self._random.normal(0, self._noise))
        self._bench.now_s += (samples + discard) * calls_per_sample * call_ms / 1000
        return Round(process=0, calls_per_sample=calls_per_sample, samples_ms=[call_ms] * samples)

    def renew(self):
        self.renewals += 1
        self._bench.now_s += self._costs_s

    @property
    def rounds_by_process(self):
        return Counter(one.process for one in self.rounds)

    @property
    def samples(self):
        return sum(len(one.samples_ms) for one in self.rounds)


@pytest.fixture
def bench():
    return Bench()


def test_steady_backends_stop_early_but_only_after_five_sets_of_workers(bench):
    backends = Backend(bench, "a", 10), Backend(bench, "b", 20)
    bench.run(*backends, max_time=60)
    assert bench.now_s < 15
    for backend in backends:
        assert len(backend.rounds_by_process) >= 5
        assert backend.renewals == len(backend.rounds_by_process) - 1
        assert min(backend.rounds_by_process.values()) >= 8


def test_four_sets_of_workers_are_too_few_even_if_they_look_precise(bench, monkeypatch):
    monkeypatch.setattr("lockstep._stats.needs.PRECISION", 0.5)
    first = Backend(bench, "a")
    bench.run(first, Backend(bench, "b"))
    assert [*first.rounds_by_process] == [0, 1, 2, 3, 4]


def test_a_steady_backend_alone_stops_early_in_its_first_process(bench):
    alone = Backend(bench, "a")
    bench.run(alone, max_time=60)
    assert bench.now_s < 2
    assert alone.renewals == 0


@pytest.mark.parametrize("noises", [[NOISY], [NOISY, NOISY]])
def test_a_noisy_backend_keeps_all_running_until_max_time(bench, noises):
    backends = [Backend(bench, str(index), noise=noise) for index, noise in enumerate(noises)]
    bench.run(*backends, max_time=10)
    assert 10 <= bench.now_s < 10.5
    assert len({len(backend.rounds) for backend in backends}) == 1


def three_backends(bench):
    return Backend(bench, "first"), Backend(bench, "decided", 30), Backend(bench, "open", noise=NOISY)


def test_a_decided_backend_leaves_its_time_to_an_undecided_one(bench):
    first, decided, undecided = three_backends(bench)
    bench.run(first, decided, undecided, max_time=10)
    assert 10 <= bench.now_s < 10.5
    assert len(first.rounds) == len(undecided.rounds) > 2 * len(decided.rounds)
    assert decided.renewals == len(decided.rounds_by_process) - 1 >= 1
    assert Pairing(decided.rounds, first.rounds).median().ratio == pytest.approx(3, 0.01)


def test_under_a_gate_no_backend_sits_out(bench):
    backends = three_backends(bench)
    bench.run(*backends, max_time=10, max_memory_rise=10)
    assert len({len(backend.rounds) for backend in backends}) == 1


def test_the_two_fastest_are_timed_on_although_each_clearly_beats_the_first(bench):
    backends = [Backend(bench, "first", 40), Backend(bench, "slow", 20)]
    backends += [Backend(bench, label, 5, noise=0.2) for label in "ab"]
    bench.run(*backends, max_time=20)
    assert len(backends[1].rounds) < len(backends[2].rounds) == len(backends[3].rounds)


def test_rounds_are_paired_by_their_process_after_a_backend_has_sat_out():
    def rounds(times):
        return [Round(process=process, calls_per_sample=1, samples_ms=[ms]) for process, ms in times.items()]

    assert Pairing(rounds({0: 2, 2: 8}), rounds({0: 1, 1: 100, 2: 4})).median().ratio == pytest.approx(2)


def test_slow_calls_still_get_the_fewest_rounds(bench):
    backends = Backend(bench, "a", 20_000), Backend(bench, "b", 30_000)
    bench.run(*backends, max_time=1)
    for backend in backends:
        assert [len(one.samples_ms) for one in backend.rounds] == [1, 1, 1]
        assert backend.renewals == 0


@pytest.mark.parametrize("call_ms", [0.001, 10, 2000])
@pytest.mark.parametrize("labels", ["a", "ab"])
@pytest.mark.parametrize("iterations", [1, 7, 25, 101])
def test_iterations_gives_exactly_that_many_samples_of_one_call(bench, iterations, labels, call_ms):
    backends = [Backend(bench, label, call_ms) for label in labels]
    bench.run(*backends, iterations=iterations, max_time=0.01)
    for backend in backends:
        assert backend.samples == iterations
        assert {one.calls_per_sample for one in backend.rounds} == {1}


@pytest.mark.parametrize(("iterations", "processes"), [(39, 1), (40, 2), (60, 3), (1000, 5)])
def test_many_iterations_are_spread_over_processes(bench, iterations, processes):
    first = Backend(bench, "a")
    bench.run(first, Backend(bench, "b"), iterations=iterations)
    assert len(first.rounds_by_process) == processes


@pytest.mark.parametrize("good_turns", [0, 5])
@pytest.mark.parametrize("place", [0, 2])
def test_a_backend_that_fails_drops_out_and_the_others_finish(bench, place, good_turns):
    others = [Backend(bench, "a"), Backend(bench, "b")]
    failing = Backend(bench, "failing", good_turns=good_turns)
    bench.run(*others[:place], failing, *others[place:], warmup=0, max_time=60)
    assert len(failing.rounds) == good_turns
    assert bench.turns.count("failing") == good_turns + 1
    assert failing.renewals == 0
    assert bench.now_s < 15
    for backend in others:
        assert len(backend.rounds_by_process) >= 3


@pytest.mark.parametrize("good_turns", [0, 5])
@pytest.mark.parametrize("iterations", [None, 50])
def test_timing_ends_when_every_backend_has_failed(bench, iterations, good_turns):
    backends = [Backend(bench, label, good_turns=good_turns) for label in "ab"]
    bench.run(*backends, iterations=iterations)
    assert not any(backend.is_running for backend in backends)
    assert bench.now_s < 1


def orders(seed):
    bench = Bench()
    bench.run(*(Backend(bench, label) for label in "abc"), iterations=24, warmup=0, seed=seed)
    return [tuple(bench.turns[start : start + 3]) for start in range(0, len(bench.turns), 3)]


def test_each_round_gives_every_backend_one_turn_in_a_shuffled_order():
    assert set(orders(0)) == set(itertools.permutations("abc"))


def test_the_seed_fixes_the_order():
    assert orders(1) == orders(1)
    assert orders(1) != orders(2)


@pytest.mark.parametrize(("max_time", "sets"), [(4, 1), (15, 3), (60, 5)])
def test_costly_renewals_may_double_the_time_to_reach_three_sets_of_workers(bench, max_time, sets):
    """Renewing both takes 8 s."""
    backends = [Backend(bench, label, renewal_s=4) for label in "ab"]
    bench.run(*backends, max_time=max_time)
    assert min(len(backends[0].rounds_by_process), 5) == sets
    assert bench.now_s < 2 * max_time


def test_a_renewal_that_took_longer_than_foretold_is_not_repeated(bench):
    backends = [Backend(bench, label, renewal_s=0.1, costs_s=9) for label in "ab"]
    bench.run(*backends, max_time=15)
    assert [backend.renewals for backend in backends] == [1, 1]


def test_workers_are_replaced_side_by_side():
    barrier, met = threading.Barrier(3, timeout=20), []
    renew_at_once([SimpleNamespace(renew=lambda: met.append(barrier.wait())) for _ in range(3)])
    assert sorted(met) == [0, 1, 2]


def test_a_generation_warms_up_in_single_calls():
    machine = Machine(0)
    backend = SimulatedBackend(machine, "a", 0.1)
    backend.has_long_calls = True
    Turns(
        [backend], {"a": backend.rounds}, CaseSpec().updated(iterations=1), lambda *_: None, lambda: machine.now_s
    ).run()
    assert machine.now_s < 10 * 0.1 / 1000
