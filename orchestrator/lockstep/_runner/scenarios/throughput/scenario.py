"""Searches each backend's set-ups, and then measures the winners afresh, in turns."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep._base.diagnostics import Caution, Note
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.scenarios.base import Scenario, Wrapped
from lockstep._runner.scenarios.latency import Latency
from lockstep._runner.scenarios.throughput.batches import larger_batchings, own_batching, why_one_batch
from lockstep._runner.scenarios.throughput.instances import Instances
from lockstep._runner.scenarios.throughput.rate_search import BRACKET, RateSearch
from lockstep._runner.scenarios.throughput.search import SetUpSearch, mark_frontier
from lockstep._schema.report import Round, Throughput
from lockstep_proto._tensors import Tensors

# No larger batch is tried once its calls would take longer than this.
_LONGEST_CALL_MS = 2500
# Where the search's calls predict no rate, a stall may be to blame, and this share of the capacity is tried.
_FIRST_LOAD = 0.2


class _FullQueue(Wrapped):
    """Makes a set-up under load look like one backend, so that it gets the turns and processes that latency gets."""

    def __init__(self, instances: Instances, *, has_fixed_calls: bool) -> None:
        super().__init__(instances.run)
        self._instances, self._has_fixed_calls, self.renewal_s = instances, has_fixed_calls, instances.opening_s

    def time(self, samples: int, calls_per_sample: int, discard: int, inputs: Tensors | None = None) -> Round | None:
        with self._run.keeping_failure():
            return self._instances.full_turn(samples if self._has_fixed_calls else None) if self.is_running else None
        return None

    def renew(self) -> None:
        assert self._run.client
        with self._run.client.lock, self._run.keeping_failure():
            self._instances.open()


class ThroughputScenario(Scenario[BackendRun]):
    def run(self) -> None:
        searches = [SetUpSearch(run, self._workload, self._update) for run in self._running]
        try:
            self._search(searches)
            self._update("new processes", None)
            winners = {search: search.best for search in searches if search.best and search.run.is_running}
            for instances in winners.values():
                with instances.run.keeping_failure():
                    instances.open()
                    instances.checked_calls = 0
            if limit_ms := self._workload.spec.load.max_latency_ms:
                self._measure_under_limit(winners, limit_ms)
            else:
                self._measure_full_queue(winners)
        finally:
            for search in searches:
                for instances in search.tried:
                    instances.close()

    def _search(self, searches: Sequence[SetUpSearch]) -> None:
        """Gives all backends the same batch sizes, so that every output has others to be compared with."""
        workload, own = self._workload, own_batching(self._workload)
        for search in searches:
            with search.run.keeping_failure():
                search.try_batch(own)
        if len(own.input_sets) < 2:
            workload.notes.append(Note.ONE_INPUT_SET.of())
        if reason := why_one_batch(workload, own):
            workload.notes.append(Note.ONE_BATCH_SIZE.of(size=own.size, reason=reason))
            return
        batchings, size = larger_batchings(workload, own), own.size
        while (searches := [one for one in searches if one.run.is_running]) and self._may_gain(searches, size):
            if not (batching := next(batchings, None)):
                return
            size, able = batching.size, list[SetUpSearch]()
            for search in searches:
                with search.run.keeping_failure():
                    # Without the first backend's outputs, the others' would go unchecked.
                    if (able or search is searches[0]) and search.try_batch(batching):
                        able.append(search)
            for run in (run for run in self._backends if all(run is not one.run for one in able)):
                run.dropped_sets.update(batching.input_sets)
            searches = able

    def _may_gain(self, searches: Sequence[SetUpSearch], size: int) -> bool:
        """Says whether some backend is best at the largest batch so far, and would not be too slow at the next."""
        limit_ms = self._workload.spec.load.max_latency_ms
        # A batch of four takes at least twice as long, and a request may wait for one call before its own.
        longest_ms = min(limit_ms or _LONGEST_CALL_MS, _LONGEST_CALL_MS) / 4
        return any(x.best and x.best.batching.size == size and x.best.call_ms < longest_ms for x in searches)

    def _measure_full_queue(self, winners: dict[SetUpSearch, Instances]) -> None:
        timed = [_FullQueue(one, has_fixed_calls=bool(self._spec.iterations)) for one in winners.values()]
        Latency(timed, self._workload, self._update).run()
        for search, instances in winners.items():
            if rounds := search.run.rounds:
                rate = 1000 / statistics.median(one.samples_ms[0] for one in rounds)
                _record(search, instances, rate, [one.latencies_ms for one in rounds])

    def _measure_under_limit(self, winners: dict[SetUpSearch, Instances], limit_ms: float) -> None:
        seed, max_time_s = self._workload.spec.inputs.seed, self._spec.max_time_s
        rates = {search: RateSearch(one, limit_ms, max_time_s, seed) for search, one in winners.items()}
        active = {
            search.run: rates[search].turns(search.rate or _FIRST_LOAD * set_up.samples_per_s)
            for search, instances in winners.items()
            if (set_up := search.tried[instances]).p50_ms <= limit_ms
        }
        while turns := [run for run in self._shuffled() if run in active]:
            for run in turns:
                with run.keeping_failure():
                    if detail := next(active[run], None):
                        self._update(f"{run.label}, {detail}", None)
                    else:
                        del active[run]
        for search, instances in winners.items():
            if search.run.is_running:
                _record_under_limit(search, instances, rates[search], limit_ms)


def _record(
    search: SetUpSearch, instances: Instances, rate: float, turns_ms: Sequence[Sequence[float]], **more: Any
) -> None:
    latencies, set_ups = [ms for turn in turns_ms for ms in turn], [*search.tried.values()]
    mark_frontier(set_ups)
    found: dict[str, Any] = {"samples_per_s": rate, "peak_rss_mb": instances.peak_rss_mb, "requests": len(latencies)}
    if latencies:
        found |= {"p50_ms": statistics.median(latencies), "p99_ms": float(np.percentile(latencies, 99))}
    chosen = search.tried[instances].model_dump(exclude={"on_frontier", "predicted_per_s"})
    search.run.throughput = Throughput(**chosen | found | more, checked_calls=instances.checked_calls, set_ups=set_ups)


def _record_under_limit(search: SetUpSearch, instances: Instances, rates: RateSearch, limit_ms: float) -> None:
    shown = rates.best or min(rates.attempts, key=lambda attempt: attempt.rate, default=None)
    turns_ms, rate = shown.latencies_ms if shown else [], rates.best.rate if rates.best else 0
    late = sum(ms > limit_ms for turn in turns_ms for ms in turn)
    upper = rates.upper if rate else None
    _record(search, instances, rate, turns_ms, max_latency_ms=limit_ms, late_requests=late, upper_per_s=upper)
    if upper:
        # Ratios go by the middle of the bracket, and their intervals reach both of its ends.
        alike = {"process": 0, "calls_per_sample": 1, "samples_ms": [1000 / math.sqrt(rate * upper)]}
        alike["uncertainty"] = math.log(upper / rate) / 2
        search.run.rounds += [Round.model_validate({**alike, "latencies_ms": turn}) for turn in turns_ms]
        search.run.notes += [] if rates.is_bracketed else [Caution.WIDE_BRACKET.of(share=BRACKET)]
