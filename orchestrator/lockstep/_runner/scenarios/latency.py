"""Who runs when: short rounds in shuffled order, over several generations of worker processes."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lockstep._base.progress import Update
from lockstep._runner.backend_run import BackendRun
from lockstep._schema.report import Round
from lockstep._stats.intervals import estimate, log_median, log_ratios
from lockstep._workload.workload import Workload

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
# With --iterations.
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
    # Two samples at least, or half of the time would go to the discarded ones.
    samples = min(max(round(_TURN_MS / sample_ms), 1 if call_ms > _LONG_CALL_MS else 2), _MOST_SAMPLES_A_TURN)
    return _Turn(samples, calls, math.ceil(_SETTLE_MS / sample_ms))


class Timing:
    """Fills in each contender's rounds. `renew` replaces every contender's worker with a new process."""

    def __init__(
        self, contenders: Sequence[BackendRun], workload: Workload, renew: Callable[[], None], update: Update
    ) -> None:
        self._contenders = contenders
        self._spec, self._batches = workload.spec, workload.batches
        self._renew = renew
        self._update = update
        self._shuffler = random.Random(workload.spec.seed)
        self._turns: dict[str, _Turn] = {}
        self._process = 0
        self._started = time.monotonic()

    @property
    def _running(self) -> list[BackendRun]:
        return [contender for contender in self._contenders if contender.is_running]

    def run(self) -> None:
        if self._spec.habits == "mmdeploy":
            self._run_on_each_batch(self._spec.warmup or 0, self._spec.iterations or 1)
            return
        self._warm_up()
        if self._spec.iterations:
            self._run_exactly(self._spec.iterations)
        else:
            self._run_until_precise()

    def _run_on_each_batch(self, warmup: int, iterations: int) -> None:
        """A worker has been paused while the batch was made, so each timed call follows one that is dropped."""
        assert self._batches
        for index, batch in enumerate(self._batches.resampled(warmup + iterations)):
            self._update("timing", index / (warmup + iterations))
            for contender in self._shuffled():
                if (samples := contender.time(1, 1, int(index >= warmup), batch.inputs)) and index >= warmup:
                    contender.result.rounds.append(Round(process=0, calls_per_sample=1, samples_ms=samples))

    def _run_exactly(self, iterations: int) -> None:
        if len(self._running) == 1:  # nobody to take turns with, and nobody who ran since its warm-up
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
        renewal_s = sum(contender.renewal_s for contender in self._running)
        rounds, began = 0, time.monotonic()
        while self._running:
            self._update("timing", min(1 - self._left_s() / self._spec.max_time_s, 1))
            self._round()
            rounds += 1
            if self._left_s() <= 0 and rounds >= _FEWEST_ROUNDS:
                return
            spent_s = time.monotonic() - began
            if rounds < _FEWEST_ROUNDS_TO_STOP_EARLY or spent_s < min(
                _SHORTEST_GENERATION_S, self._spec.max_time_s / 8
            ):
                continue
            if self._is_precise():
                return
            # New processes are worth their start only if they then run about as long, and as long as these did.
            if len(self._running) > 1 and spent_s >= renewal_s / 2 and self._left_s() > renewal_s + spent_s:
                renewal_began = time.monotonic()
                self._next_generation()
                rounds, began = 0, time.monotonic()
                renewal_s = began - renewal_began

    def _left_s(self) -> float:
        return self._started + self._spec.max_time_s - time.monotonic()

    def _is_precise(self) -> bool:
        if not self._running:
            return True
        reference, *others = (contender.result.rounds for contender in self._running)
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
        self._renew()
        self._warm_up()

    def _shuffled(self) -> list[BackendRun]:
        return self._shuffler.sample(self._running, len(self._running))

    def _round(self, exact_samples: int | None = None) -> None:
        for contender in self._shuffled():
            turn = self._turns[contender.label]
            if exact_samples:
                turn = _Turn(exact_samples, 1, min(turn.discard * turn.calls_per_sample, _MOST_SAMPLES_A_TURN))
            if samples := contender.time(turn.samples, turn.calls_per_sample, turn.discard):
                contender.result.rounds.append(
                    Round(
                        process=self._process,
                        calls_per_sample=turn.calls_per_sample,
                        samples_ms=samples,
                        calls=contender.last_calls,
                    )
                )

    def _warm_up(self) -> None:
        self._update("warming up", None)
        for contender in self._shuffled():
            call_ms = contender.result.first_run_ms or _LONG_CALL_MS
            if self._spec.warmup is None and call_ms >= _LONG_CALL_MS:  # the first call alone may be slow
                call_ms = min(contender.time(1, 1, 0) or [call_ms])
            if self._spec.warmup is None and call_ms < _LONG_CALL_MS:
                call_ms = self._warm_until_steady(contender, call_ms)
            elif self._spec.warmup:
                call_ms = statistics.median(contender.time(self._spec.warmup, 1, 0) or [call_ms])
            self._turns.setdefault(contender.label, _turn_for(call_ms))

    def _warm_until_steady(self, contender: BackendRun, call_ms: float) -> float:
        """Steady is two turns in a row that are no faster than the best before them."""
        give_up = time.monotonic() + self._spec.max_time_s / 10 / len(self._contenders)
        best_ms, steady_turns = math.inf, 0
        while steady_turns < 2 and (best_ms == math.inf or time.monotonic() < give_up):
            turn = _turn_for(call_ms)
            call_ms = statistics.median(contender.time(turn.samples, turn.calls_per_sample, 0) or [call_ms])
            steady_turns = 0 if call_ms < (1 - PRECISION) * best_ms else steady_turns + 1
            best_ms = min(best_ms, call_ms)
        return best_ms
