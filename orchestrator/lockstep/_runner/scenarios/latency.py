"""Times short rounds in shuffled order, over several generations of worker processes, until the ratios are precise."""

import math
import statistics
from dataclasses import dataclass, replace
from typing import Any

from lockstep._runner.scenarios.base import Scenario, Timed
from lockstep._stats.intervals import estimate, log_median, log_ratios

PRECISION = 0.02
# A turn is short, so that drift hits all backends alike, and yet long against the cost of taking turns.
_TURN_MS = 40.0
_MOST_SAMPLES_A_TURN = 200
# A worker that was paused needs this long to fill its caches and wake its threads.
_SETTLE_MS = 5.0
# Shorter calls are timed in batches, so that reading the clock stays far below 1% of a sample.
_SHORTEST_SAMPLE_MS = 0.05
# One call this long is warm-up enough.
_LONG_CALL_MS = 500.0
_FEWEST_ROUNDS = 3
_FEWEST_ROUNDS_TO_STOP_EARLY = 8
_FEWEST_PROCESSES_TO_STOP_EARLY = 3
_SHORTEST_GENERATION_S = 1.0
# These two apply with --iterations.
_MOST_FIXED_ROUNDS = 24
_ITERATIONS_A_PROCESS = 20


@dataclass(frozen=True)
class _Turn:
    samples: int
    calls_per_sample: int
    discard: int


def _turn_for(call_ms: float) -> _Turn:
    calls = math.ceil(2 * _SHORTEST_SAMPLE_MS / call_ms) if call_ms < _SHORTEST_SAMPLE_MS else 1
    sample_ms = calls * call_ms
    # A turn has at least two samples, or half of the time would go to the discarded ones.
    samples = min(max(round(_TURN_MS / sample_ms), 1 if call_ms > _LONG_CALL_MS else 2), _MOST_SAMPLES_A_TURN)
    return _Turn(samples, calls, math.ceil(_SETTLE_MS / sample_ms))


def _median_ms(backend: Timed, samples: int, calls_per_sample: int, otherwise: float) -> float:
    found = backend.time(samples, calls_per_sample, 0)
    return statistics.median(found.samples_ms) if found else otherwise


class Latency(Scenario):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._turns: dict[str, _Turn] = {}
        self._process = 0

    def run(self) -> None:
        self._warm_up()
        if self._spec.iterations:
            self._run_exactly(self._spec.iterations)
        else:
            self._run_until_precise()

    def _run_exactly(self, iterations: int) -> None:
        if len(self._running) == 1:  # It takes turns with no other, so nothing has run since its warm-up.
            label = self._running[0].label
            self._turns[label] = replace(self._turns[label], discard=0)
            self._round(iterations)
            return
        rounds = min(iterations, _MOST_FIXED_ROUNDS)
        processes = min(max(iterations // _ITERATIONS_A_PROCESS, 1), _FEWEST_PROCESSES_TO_STOP_EARLY)
        for index in range(rounds):
            if index * processes // rounds > self._process:
                self._next_generation()
            self._update("timing", index / rounds)
            self._round((index + 1) * iterations // rounds - index * iterations // rounds)

    def _run_until_precise(self) -> None:
        renewal_s = sum(backend.renewal_s for backend in self._running)
        rounds, began, shortest_s = 0, self._clock(), min(_SHORTEST_GENERATION_S, self._spec.max_time_s / 8)
        while self._running:
            self._update("timing", min(1 - self._left_s() / self._spec.max_time_s, 1))
            self._round()
            rounds += 1
            if self._left_s() <= 0 and rounds >= _FEWEST_ROUNDS:
                return
            spent_s = self._clock() - began
            if rounds < _FEWEST_ROUNDS_TO_STOP_EARLY or spent_s < shortest_s:
                continue
            if self._is_precise():
                return
            # New processes are worth their start only if they then run about as long, and as long as these did.
            if len(self._running) > 1 and spent_s >= renewal_s / 2 and self._left_s() > renewal_s + spent_s:
                renewal_began = self._clock()
                self._next_generation()
                rounds, began = 0, self._clock()
                renewal_s = began - renewal_began

    def _left_s(self) -> float:
        return self._started + self._spec.max_time_s - self._clock()

    def _is_precise(self) -> bool:
        if not self._running:
            return True
        reference, *others = (backend.rounds for backend in self._running)
        if not others:
            found = [estimate([list(map(log_median, reference))], across_processes=False)]
        elif self._process + 1 < _FEWEST_PROCESSES_TO_STOP_EARLY:
            return False
        else:
            found = [estimate(log_ratios(rounds, reference)) for rounds in others]
        return all(one and one.half_width <= math.log1p(PRECISION) for one in found)

    def _next_generation(self) -> None:
        self._update("new processes", None)
        self._process += 1
        for backend in self._running:
            backend.renew()
        self._warm_up()

    def _round(self, exact_samples: int | None = None) -> None:
        for backend in self._shuffled():
            turn = self._turns[backend.label]
            if exact_samples:
                turn = _Turn(exact_samples, 1, min(turn.discard * turn.calls_per_sample, _MOST_SAMPLES_A_TURN))
            if found := backend.time(turn.samples, turn.calls_per_sample, turn.discard):
                backend.rounds.append(found.model_copy(update={"process": self._process}))

    def _warm_up(self) -> None:
        self._update("warming up", None)
        for backend in self._shuffled():
            call_ms = backend.first_run_ms or _LONG_CALL_MS
            if self._spec.warmup is None and call_ms >= _LONG_CALL_MS:  # The first call alone may be slow.
                call_ms = _median_ms(backend, 1, 1, call_ms)
            if self._spec.warmup is None and call_ms < _LONG_CALL_MS:
                call_ms = self._warm_until_steady(backend, call_ms)
            elif self._spec.warmup:
                call_ms = _median_ms(backend, self._spec.warmup, 1, call_ms)
            self._turns.setdefault(backend.label, _turn_for(call_ms))

    def _warm_until_steady(self, backend: Timed, call_ms: float) -> float:
        """Warms up until two turns in a row are no faster than the best before them, and returns that best time."""
        give_up = self._clock() + self._spec.max_time_s / 10 / len(self._backends)
        best_ms, steady_turns = math.inf, 0
        while steady_turns < 2 and (best_ms == math.inf or self._clock() < give_up):
            turn = _turn_for(call_ms)
            call_ms = _median_ms(backend, turn.samples, turn.calls_per_sample, call_ms)
            steady_turns = 0 if call_ms < (1 - PRECISION) * best_ms else steady_turns + 1
            best_ms = min(best_ms, call_ms)
        return best_ms
