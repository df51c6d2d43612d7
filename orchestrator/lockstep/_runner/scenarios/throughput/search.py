"""Tries set-ups of one backend against each other, and keeps the best one running."""

import math
import statistics
import time
from collections.abc import Sequence

import numpy as np

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Update
from lockstep._config.specs import CaseSpec
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.scenarios.throughput.batches import Batching
from lockstep._runner.scenarios.throughput.instances import Instances
from lockstep._schema.measurements import Round, SetUp

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 12
# A set-up with more instances or a larger batch must gain this much, so that chance does not decide between equals.
_LEAST_GAIN = 1.03
_MOST_MEMORY_SHARE = 0.8


def splits(cpus: int, instances: int | None) -> list[tuple[int, int]]:
    """Returns the numbers of instances and of threads for each to try, the fewest instances first."""
    if instances:
        return [(instances, max(cpus // instances, 1))]
    doubling = [1 << power for power in range(cpus.bit_length())]
    even = {size for one in doubling if cpus % one == 0 for size in (one, cpus // one)}
    return [(count, cpus // count) for count in sorted(even)]


def mark_frontier(set_ups: Sequence[SetUp]) -> None:
    for one in set_ups:
        one.on_frontier = not any(x.samples_per_s > one.samples_per_s and x.p50_ms <= one.p50_ms for x in set_ups)


class SetUpSearch:
    def __init__(self, run: BackendRun, spec: CaseSpec, update: Update) -> None:
        self.run, self._spec, self._update = run, spec, update
        self.notes: list[Diagnostic] = []
        self.best: Instances | None = None
        # This is the best one's rate, or under a limit the rate that is predicted to meet it.
        self.rate = 0.0
        self.tried: dict[Instances, SetUp] = {}

    def _has_room_for(self, instances: Instances) -> bool:
        assert self.run.client
        each_mb = max(one.peak_rss_mb for one in self.run.loads)
        return instances.count * each_mb <= _MOST_MEMORY_SHARE * (self.run.client.describe().available_mb or math.inf)

    def _has_opened(self, instances: Instances) -> bool:
        """Starts a set-up. Only a failure at the case's own batch size is the backend's."""
        self._update(f"{self.run.label}, preparing {instances}", None)
        try:
            instances.open()
            instances.full_turn(1)
        except BackendFailure as failure:
            size = instances.batching.size
            if all(one.batching.size == size for one in self.tried) or failure.status not in ("unsupported", "error"):
                raise failure.placed(str(instances)) from None
            self.notes.append(Note.BATCH_REFUSED.of(self.run.label, size=size, message=failure.message))
            return False
        return True

    def _described(self, instances: Instances, rounds: Sequence[Round]) -> SetUp:
        calls = [ms for one in rounds for ms in one.latencies_ms]
        limit_ms = self._spec.load.max_latency_ms
        return SetUp(
            instances=instances.count,
            threads=instances.threads,
            batch_size=instances.batching.size,
            samples_per_s=1000 / statistics.median(one.samples_ms[0] for one in rounds),
            p50_ms=statistics.median(calls),
            p99_ms=float(np.percentile(calls, 99)),
            peak_rss_mb=instances.peak_rss_mb,
            predicted_per_s=limit_ms and instances.as_server(calls).highest_rate(limit_ms),
        )

    def try_batch(self, batching: Batching) -> bool:
        """Has this batch's set-ups challenge the best so far. Returns False if none of them can run.

        They come one at a time, since all of them at once would have twice as many workers as there are CPUs.
        """
        assert self.run.prepared
        set_ups = splits(self.run.prepared.threads, self._spec.load.instances)
        has_run = False
        for count, threads in set_ups:
            challenger = Instances(self.run, batching, count, threads)
            if self.best and not self._has_room_for(challenger):
                self.notes.append(Note.NO_MEMORY.of(self.run.label, set_up=str(challenger)))
            elif self._has_opened(challenger):
                has_run = True
                self._compare(challenger, self._spec.timing.max_time_s / 5 / len(set_ups))
            else:
                break
        return has_run

    def _compare(self, challenger: Instances, seconds: float) -> None:
        rounds = {one: list[Round]() for one in filter(None, [self.best, challenger])}
        until = time.monotonic() + seconds
        for number in range(_MOST_ROUNDS):
            if number < _FEWEST_ROUNDS or time.monotonic() < until:
                self._update(f"{self.run.label}, searching at batch {challenger.batching.size}", None)
                for instances in reversed(rounds) if number % 2 else rounds:
                    rounds[instances].append(instances.full_turn())
        found = {instances: self._described(instances, taken) for instances, taken in rounds.items()}
        self.tried |= found
        self._choose(found)

    def _choose(self, found: dict[Instances, SetUp]) -> None:
        rates = {
            x: one.samples_per_s if one.predicted_per_s is None else one.predicted_per_s for x, one in found.items()
        }
        near = [instances for instances, rate in rates.items() if rate * _LEAST_GAIN > max(rates.values())]
        self.best = near[0] if near else min(found, key=lambda instances: found[instances].p50_ms)
        self.rate = rates[self.best]
        for instances in found.keys() - {self.best}:
            instances.close()
