"""Times a mix. A round is a whole pass through its requests, in which the backends take many short turns."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from lockstep._base.progress import Update
from lockstep._config.specs import CaseSpec
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.scenarios.timed import Timed
from lockstep._runner.scenarios.turns import Turns
from lockstep._schema.measurements import Round, ServedMix
from lockstep._workload.mix import Mix

# A turn holds at least this many requests, and this much of the fastest backend's time.
_TURN_REQUESTS, _TURN_MS = 6, 25.0
# Quick passes are repeated within a round, up to this many calls.
_MOST_CALLS = 400
# A worker that was paused needs this long to fill its caches and wake its threads.
_SETTLE_MS = 5.0
# Fewer passes give no interval, or one too wide to decide a gate.
_FEWEST_GATED_PASSES = 5


class Passes(Turns):
    fewest_rounds_a_worker = 1

    def __init__(
        self, runs: Sequence[BackendRun], rounds: Mapping[str, list[Round]], mix: Mix, spec: CaseSpec, update: Update
    ) -> None:
        super().__init__([*map(Timed, runs)], rounds, spec, update)
        self._runs = {run.label: run for run in runs}
        self._order = mix.order(spec.inputs.seed)
        self._by_size = sorted(self._order, key=mix.sizes.__getitem__)
        # These are each backend's mean time of a request, and its shortest, as far as they are known.
        self._mean_ms = {run.label: statistics.fmean([*run.first_calls_ms.values()] or [1]) for run in runs}
        self._least_ms = {run.label: min(run.first_calls_ms.values(), default=1) for run in runs}

    def _warm_up(self) -> None:
        """Adds to the call on each size that every new worker has made. Quick calls need more than that."""
        count = len(self._order)
        for backend in self._shuffled():
            is_quick = count * self._mean_ms[backend.label] < 4 * _TURN_MS
            if calls := (2 * count * is_quick if self._spec.warmup is None else self._spec.warmup):
                self._turn(backend.label, [self._order[place % count] for place in range(calls)])

    def _turn(self, label: str, order: Sequence[int]) -> list[float]:
        # The discarded calls read the smallest request that the first timed call does not.
        small = next(index for index in self._by_size if index != order[0])
        settling = [small] * min(math.ceil(_SETTLE_MS / self._least_ms[label]), _MOST_CALLS)
        found = self._runs[label].time(len(order), 1, len(settling), order=[*settling, *order])
        if found:
            self._least_ms[label] = min(self._least_ms[label], *found.samples_ms)
        return found.samples_ms if found else []

    def _run_exactly(self, iterations: int) -> None:
        fewest = _FEWEST_GATED_PASSES if self._spec.gates or self._spec.baselines else 1
        self._run_rounds([1] * max(math.ceil(iterations / len(self._order)), fewest), iterations)

    def _round(self, exact_samples: int | None = None) -> None:
        """Times as many passes as fill a turn, or else `exact_samples` passes."""
        count, fastest_ms = len(self._order), min(self._mean_ms[one.label] for one in self._active or self._backends)
        length = max(math.ceil(_TURN_MS / fastest_ms), _TURN_REQUESTS)
        passes = exact_samples or max(min(length, _MOST_CALLS) // count, 1)
        samples: dict[str, list[float]] = {one.label: [] for one in self._active}
        for part in np.array_split(self._order * passes, max(passes * count // length, 1)):
            for backend in self._shuffled():
                samples[backend.label] += self._turn(backend.label, part.tolist())
        for backend in self._active:
            by_request = np.reshape(samples[backend.label], (passes, count))[:, np.argsort(self._order)]
            found = Round(process=self._process, calls_per_sample=1, samples_ms=by_request.ravel().tolist())
            self._rounds[backend.label].append(found.model_copy(update={"passes": passes}))
            self._mean_ms[backend.label] = float(by_request.mean())


def served_mix(run: BackendRun, mix: Mix, rounds: Sequence[Round] = ()) -> ServedMix:
    """Says how a backend has served the mix, and how long each request took if `rounds` are passes through it."""
    buckets = run.opener.buckets
    found = (
        ServedMix(buckets=[*map(mix.size_of, buckets.shapes)], is_padded=bool(buckets.padding))
        if buckets
        else ServedMix()
    )
    if rounds:
        passes = np.concatenate([one.samples_ms for one in rounds]).reshape(-1, len(mix.requests))
        found.request_ms = passes.mean(0).tolist()
        usual_ms = np.median(passes, 0)
        extra_ms = [first_ms - usual_ms[index] for index, first_ms in run.first_calls_ms.items()]
        found.first_call_extra_ms = max(statistics.fmean(extra_ms), 0) if extra_ms else None
    return found
