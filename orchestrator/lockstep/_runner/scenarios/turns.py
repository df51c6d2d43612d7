"""Times short rounds in shuffled order, over several sets of workers, until the ratios are decided and precise."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from lockstep._base.progress import Update
from lockstep._config.specs import CaseSpec
from lockstep._runner.scenarios.timed import Timed, renew_at_once
from lockstep._schema.measurements import Round
from lockstep._stats.gates import standings
from lockstep._stats.intervals import estimate, log_time
from lockstep._stats.needs import FEWEST_WORKERS, PRECISION, WORKERS, Need, need_of
from lockstep._stats.ratios import Pairing

# A turn is short, so that drift hits all backends alike, and yet long against the cost of taking turns.
_TURN_MS = 12.0
_MOST_SAMPLES_A_TURN = 200
# A worker that was paused needs this long to fill its caches and wake its threads.
_SETTLE_MS = 5.0
# Shorter calls are timed in batches, so that reading the clock stays far below 1% of a sample.
_SHORTEST_SAMPLE_MS = 0.05
# One call this long is warm-up enough.
_LONG_CALL_MS = 500.0
_FEWEST_ROUNDS = 3
_ROUNDS_A_WORKER = 8
_SHORTEST_WORKER_S = 0.5
# To reach the fewest workers, a run may take this many times --max-time.
_OVERRUN = 2
# After this share of --max-time, a backend whose ratios are decided sits out while others are not.
_SHARE_FOR_ALL = 0.4
# While a gate is undecided, a run may take this many times --max-time.
GATE_OVERRUN = 5
# These three apply with --iterations.
_MOST_FIXED_DISCARDS = 50
_MOST_FIXED_ROUNDS = 24
_ITERATIONS_A_PROCESS = 20


@dataclass(frozen=True)
class _Turn:
    samples: int
    calls_per_sample: int
    discard: int


def _turn_for(backend: Timed, call_ms: float) -> _Turn:
    calls = math.ceil(2 * _SHORTEST_SAMPLE_MS / call_ms) if call_ms < _SHORTEST_SAMPLE_MS else 1
    sample_ms = calls * call_ms
    if backend.has_long_calls or call_ms > _LONG_CALL_MS:  # Settling is under 1% of such a call.
        return _Turn(1, 1, 0)
    # A turn has at least two samples, or half of the time would go to the discarded ones.
    samples = min(max(round(_TURN_MS / sample_ms), 2), _MOST_SAMPLES_A_TURN)
    return _Turn(samples, calls, math.ceil(_SETTLE_MS / sample_ms))


def _median_ms(backend: Timed, samples: int, calls_per_sample: int, otherwise: float) -> float:
    found = backend.time(samples, calls_per_sample, 0)
    return statistics.median(found.samples_ms) if found else otherwise


def _renewal_s(backends: Sequence[Timed]) -> float:
    return max(sum(backend.renewal_s for backend in backends), 1e-6)


class Turns:
    """Adds each round that counts to `rounds`, which is keyed by label. Tests replace `clock` and `renew`."""

    fewest_rounds_a_worker = 2

    def __init__(
        self,
        backends: Sequence[Timed],
        rounds: Mapping[str, list[Round]],
        spec: CaseSpec,
        update: Update,
        clock: Callable[[], float] = time.monotonic,
        renew: Callable[[Sequence[Timed]], None] = renew_at_once,
    ) -> None:
        self._backends, self._rounds = backends, rounds
        self._spec = spec.timing
        self._update, self._clock, self._renew = update, clock, renew
        self._started = clock()
        self._shuffler = random.Random(spec.inputs.seed)
        self._turns: dict[str, _Turn] = {}
        # A backend's first worker shows how many turns the later ones need to warm up.
        self._warm_up_turns: dict[str, int] = {}
        self._process = 0
        # The backends with these labels take no turns with the present set of workers.
        self._resting: set[str] = set()

    def run(self) -> None:
        self._warm_up()
        if self._spec.iterations:
            self._run_exactly(self._spec.iterations)
        elif len(self._running) > 1:
            self._run_with_new_workers()
        elif self._running:
            self._run_alone()

    @property
    def _running(self) -> list[Timed]:
        return [backend for backend in self._backends if backend.is_running]

    @property
    def _active(self) -> list[Timed]:
        return [backend for backend in self._running if backend.label not in self._resting]

    def _shuffled(self) -> list[Timed]:
        return self._shuffler.sample(self._active, len(self._active))

    def _run_exactly(self, iterations: int) -> None:
        if len(self._running) == 1:  # It takes turns with no other, so nothing has run since its warm-up.
            label = self._running[0].label
            self._turns[label] = replace(self._turns[label], discard=0)
            self._round(iterations)
            return
        rounds = min(iterations, _MOST_FIXED_ROUNDS)
        counts = [(index + 1) * iterations // rounds - index * iterations // rounds for index in range(rounds)]
        self._run_rounds(counts, iterations)

    def _run_rounds(self, counts: Sequence[int], iterations: int) -> None:
        """Times a round of each of these lengths, and gives each set of workers its share of them."""
        processes = min(max(iterations // _ITERATIONS_A_PROCESS, 1), WORKERS) if len(self._running) > 1 else 1
        for index, count in enumerate(counts):
            if index * processes // len(counts) > self._process:
                self._replace_workers()
            self._update("timing", index / len(counts))
            self._round(count)

    def _run_alone(self) -> None:
        """Times one backend, which has no ratio that new processes could make more certain."""
        rounds = self._rounds[self._running[0].label]
        shortest_s = min(2 * _SHORTEST_WORKER_S, self._spec.max_time_s / 8)
        began = self._clock()
        while self._running and (self._left_s() > 0 or len(rounds) < _FEWEST_ROUNDS):
            self._timed_round()
            if len(rounds) >= _ROUNDS_A_WORKER and self._clock() - began >= shortest_s:
                found = estimate([list(map(log_time, rounds))], across_processes=False)
                if found and found.half_width <= math.log1p(PRECISION):
                    return

    def _run_with_new_workers(self) -> None:
        # This is the time that a renewal really takes, with its warm-up, divided by what the backends foretell.
        scale = 1.0
        while True:
            round_s = self._time_present_workers(scale * _renewal_s(self._active))
            if len(self._running) < 2 or not (wanted := self._wanted()):
                return
            needed_s = scale * _renewal_s(wanted) + self.fewest_rounds_a_worker * round_s
            if self._left_s(self._allowed_multiple()) < needed_s:
                break
            self._resting = {one.label for one in self._running if one not in wanted}
            began = self._clock()
            self._replace_workers()
            scale = (self._clock() - began) / _renewal_s(wanted)
        while self._active and (self._left_s() > 0 or len(self._rounds[self._active[0].label]) < _FEWEST_ROUNDS):
            self._timed_round()

    def _time_present_workers(self, renewal_s: float) -> float:
        """Times the present workers, and returns how long a round takes."""
        share_s = (self._spec.max_time_s - (WORKERS - 1) * renewal_s) / (WORKERS + 1)
        # New processes are worth their start only if they then run for a good part of it. Once there have been enough
        # of them to show their spread, rounds teach more than further processes do.
        least_s = renewal_s * (1 / 4 if self._process < FEWEST_WORKERS - 1 else 1)
        wanted_s = max(min(_SHORTEST_WORKER_S, share_s), renewal_s * (1 if self._process < WORKERS else 3))
        began, rounds, multiple = self._clock(), 0, self._allowed_multiple()
        while self._active:
            self._timed_round()
            spent_s, rounds = self._clock() - began, rounds + 1
            is_full = rounds >= _ROUNDS_A_WORKER and spent_s >= wanted_s
            is_due = spent_s >= max(share_s, least_s) or self._left_s(multiple) <= 0
            if rounds >= self.fewest_rounds_a_worker and (is_full or is_due):
                break
        return (self._clock() - began) / max(rounds, 1)

    def _left_s(self, multiple: float = 1) -> float:
        return self._started + multiple * self._spec.max_time_s - self._clock()

    def _allowed_multiple(self) -> float:
        if self._left_s() < self._spec.max_time_s / 2 and self._has_open_gate():
            return GATE_OVERRUN
        return _OVERRUN if self._process + 1 < FEWEST_WORKERS else 1

    def _pairing(self, label: str, other: str, comparisons: int = 1) -> Pairing:
        engines = {one.label: one.engine for one in self._backends}
        return Pairing(self._rounds[label], self._rounds[other], engines[label] == engines[other], comparisons)

    def _gated_pairs(self) -> list[tuple[str, str]]:
        labels = [one.label for one in self._running]
        return [pair for pair in self._spec.gated_pairs(labels) if {*pair} <= {*labels}]

    def _has_open_gate(self) -> bool:
        if (percent := self._spec.max_slowdown) is None or not (self._spec.baselines or self._backends[0].is_running):
            return False
        pairings = (self._pairing(*pair, self._spec.comparisons) for pair in self._gated_pairs())
        each = ({one for *_, one in standings(pairing, percent, is_last_look=False)} for pairing in pairings)
        return any("undecided" in found and "beyond" not in found for found in each)

    def _leading_pair(self) -> tuple[str, str]:
        """Returns the two fastest so far, since their ratio decides which backend is named the fastest."""
        first, *others = (one.label for one in self._running)
        ratios = {first: 1.0} | {label: self._pairing(label, first).median().ratio for label in others}
        best, second, *_ = sorted(ratios, key=ratios.__getitem__)
        return best, second

    def _wanted(self) -> list[Timed]:
        """Returns the backends that are to get new workers, or none if timing is over."""
        needs = {pair: need_of(self._pairing(*pair)) for pair in self._gated_pairs()}
        if not self._spec.baselines and need_of(self._pairing(*(leaders := self._leading_pair()))) == Need.VERDICT:
            needs[leaders] = Need.VERDICT
        greatest = max(needs.values(), default=Need.NOTHING)
        if not greatest and not self._has_open_gate():
            return []
        is_early = self._left_s() > (1 - _SHARE_FOR_ALL) * self._spec.max_time_s
        # The gates on memory pair the workers of two backends, so under any gate all of them go on together.
        if is_early or self._spec.gates or self._spec.baselines or self._spec.compared_cost:
            return self._running
        # Every ratio is to the first backend, which so never sits out.
        labels = {
            self._running[0].label,
            *(label for pair, need in needs.items() if need == greatest for label in pair),
        }
        return [one for one in self._running if one.label in labels]

    def _timed_round(self) -> None:
        self._update("timing", min(1 - self._left_s() / self._spec.max_time_s, 1))
        self._round()

    def _replace_workers(self) -> None:
        self._update("new processes", None)
        self._process += 1
        self._renew(self._active)
        self._warm_up()

    def _round(self, exact_samples: int | None = None) -> None:
        for backend in self._shuffled():
            turn = self._turns[backend.label]
            if exact_samples:
                turn = _Turn(exact_samples, 1, min(turn.discard * turn.calls_per_sample, _MOST_FIXED_DISCARDS))
            elif turn.discard:
                # With turns of one length, a call that is slow every nth time could always be discarded.
                turn = replace(turn, samples=turn.samples + self._shuffler.randrange(2))
            if found := backend.time(turn.samples, turn.calls_per_sample, turn.discard):
                self._rounds[backend.label].append(found.model_copy(update={"process": self._process}))

    def _warm_up(self) -> None:
        self._update("warming up", None)
        for backend in self._shuffled():
            call_ms, known = backend.first_run_ms or _LONG_CALL_MS, self._turns.get(backend.label)
            if self._spec.warmup is None and known and not known.discard:
                continue  # A new worker has made one long call already.
            if self._spec.warmup is None and call_ms >= _LONG_CALL_MS:  # The first call alone may be slow.
                call_ms = _median_ms(backend, 1, 1, call_ms)
            if self._spec.warmup is None and call_ms < _LONG_CALL_MS:
                call_ms = self._warm_until_steady(backend, call_ms)
            elif self._spec.warmup:
                call_ms = _median_ms(backend, self._spec.warmup, 1, call_ms)
            self._turns.setdefault(backend.label, _turn_for(backend, call_ms))

    def _warm_until_steady(self, backend: Timed, call_ms: float) -> float:
        """Warms up until two turns in a row are no faster than the best before them, and returns that best time."""
        give_up = self._clock() + self._spec.max_time_s / 10 / len(self._backends)
        best_ms, turns, needed, most = math.inf, 0, 1, self._warm_up_turns.get(backend.label, math.inf)
        while turns < min(needed + 2, most) and (not turns or self._clock() < give_up):
            turn, turns = _turn_for(backend, call_ms), turns + 1
            call_ms = _median_ms(backend, turn.samples, turn.calls_per_sample, call_ms)
            needed = turns if call_ms < (1 - PRECISION) * best_ms else needed
            best_ms = min(best_ms, call_ms)
        self._warm_up_turns.setdefault(backend.label, needed)
        return best_ms
