"""Searches each backend's set-ups, and then measures the winners afresh, in turns."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep._base.diagnostics import Caution, Note
from lockstep._base.errors import UsageError
from lockstep._config.scenarios import THROUGHPUT
from lockstep._config.specs import CaseSpec, RunSettings
from lockstep._models.sources import Source
from lockstep._runner.scenarios.base import Measurements, Scenario
from lockstep._runner.scenarios.passes import served_mix
from lockstep._runner.scenarios.throughput.batches import larger_batchings, own_batching, why_one_batch
from lockstep._runner.scenarios.throughput.instances import Instances
from lockstep._runner.scenarios.throughput.rate_search import BRACKET, RateSearch
from lockstep._runner.scenarios.throughput.search import SetUpSearch, mark_frontier
from lockstep._runner.scenarios.timed import Timed
from lockstep._runner.scenarios.turns import Turns
from lockstep._runtime.pool import ServicePool
from lockstep._schema.measurements import Round, Throughput
from lockstep._workload.making import unfolded_workload, with_checkpoint
from lockstep._workload.workload import Workload

# No larger batch is tried once its calls would take longer than this.
_LONGEST_CALL_MS = 2500
# Where the search's calls predict no rate, a stall may be to blame, and this share of the capacity is tried.
_FIRST_LOAD = 0.2
# A report keeps about this many of a backend's latencies. The figures come from all of them.
_KEPT_LATENCIES = 2000


class _FullQueue(Timed):
    """Makes a set-up under load look like one backend, so that it gets the turns and processes that latency gets."""

    def __init__(self, instances: Instances, *, has_fixed_calls: bool) -> None:
        super().__init__(instances.run)
        self._instances, self._has_fixed_calls, self.renewal_s = instances, has_fixed_calls, instances.opening_s

    def time(self, samples: int, calls_per_sample: int, discard: int) -> Round | None:
        with self._run.keeping_failure():
            return self._instances.full_turn(samples if self._has_fixed_calls else None) if self.is_running else None
        return None

    def renew(self) -> None:
        assert self._run.client
        with self._run.client.lock, self._run.keeping_failure():
            self._instances.open()


class ThroughputScenario(Scenario[Workload]):
    name = THROUGHPUT
    times_calls = False

    @classmethod
    def check(cls, spec: CaseSpec, settings: RunSettings) -> None:
        super().check(spec, settings)
        if spec.timing.max_memory_rise is not None:
            raise UsageError("each backend has its own best set-up here, so use --max-memory-rise with `run`")
        if spec.load.max_latency_ms and spec.timing.iterations:
            raise UsageError("--max-latency takes as many requests as its p99 needs: drop --iterations")

    @classmethod
    def fetch(cls, spec: CaseSpec, services: ServicePool) -> Source:
        return super().fetch(spec.updated(any_batch=True), services)

    @classmethod
    def load(cls, spec: CaseSpec, source: Source, services: ServicePool) -> Workload:
        return with_checkpoint(unfolded_workload(spec, source, services), source, services)

    @classmethod
    def counted_shapes(cls, workload: Workload) -> None:
        """Returns None, since each backend runs the batch size that suits it."""

    def run(self) -> Measurements:
        searches = [SetUpSearch(run, self._workload.spec, self._update) for run in self._running]
        try:
            workload = self._search(searches)
            self._update("new processes", None)
            winners = {search: search.best for search in searches if search.best and search.run.is_running}
            for instances in winners.values():
                with instances.run.keeping_failure():
                    instances.open()
                    instances.checked_calls = 0
            if limit_ms := self._workload.spec.load.max_latency_ms:
                found = self._measure_under_limit(winners, limit_ms)
            else:
                found = self._measure_full_queue(winners)
        finally:
            for search in searches:
                for instances in search.tried:
                    instances.close()
        for rounds in self.rounds.values():
            _thin_latencies(rounds)
        figures: dict[str, dict[str, Any]] = {}
        for search in (search for search in winners if search.run.label in found):
            one, mix = found[search.run.label], workload.mix
            figures[search.run.label] = {"throughput": one, "peak_rss_mb": one.peak_rss_mb, "worker_peaks_mb": []}
            figures[search.run.label] |= {"mix": served_mix(search.run, mix)} if mix else {}
        return Measurements(workload, self.rounds, figures, [note for search in searches for note in search.notes])

    def _search(self, searches: Sequence[SetUpSearch]) -> Workload:
        """Gives all backends the same batch sizes, so that every output has others to be compared with.

        Returns the workload with the input sets of those sizes.
        """
        workload = self._workload
        own = own_batching(workload)
        for search in searches:
            with search.run.keeping_failure():
                search.try_batch(own)
        if len(own.requests) < 2:
            workload = workload.with_notes(Note.ONE_INPUT_SET.of())
        if reason := why_one_batch(workload, own):
            return workload.with_notes(Note.ONE_BATCH_SIZE.of(size=own.size, reason=reason))
        batchings = larger_batchings(workload, own)
        size = own.size
        while (searches := [one for one in searches if one.run.is_running]) and self._may_gain(searches, size):
            if not (larger := next(batchings, None)):
                break
            batching, workload = larger
            size = batching.size
            able = list[SetUpSearch]()
            for search in searches:
                with search.run.keeping_failure():
                    # Without the first backend's outputs, the others' would go unchecked.
                    if (able or search is searches[0]) and search.try_batch(batching):
                        able.append(search)
            for run in (run for run in self._runs if all(run is not one.run for one in able)):
                run.answers.excuse(*(index for index in batching.input_sets if index is not None))
            searches = able
        return workload

    def _may_gain(self, searches: Sequence[SetUpSearch], size: int) -> bool:
        """Says whether some backend is best at the largest batch so far, and would not be too slow at the next."""
        limit_ms = self._workload.spec.load.max_latency_ms
        # A batch of four takes at least twice as long, and a request may wait for one call before its own.
        longest_ms = min(limit_ms or _LONGEST_CALL_MS, _LONGEST_CALL_MS) / 4
        return any(x.best and x.best.batching.size == size and x.best.call_ms < longest_ms for x in searches)

    def _measure_full_queue(self, winners: dict[SetUpSearch, Instances]) -> dict[str, Throughput]:
        spec = self._workload.spec
        timed = [_FullQueue(one, has_fixed_calls=bool(spec.timing.iterations)) for one in winners.values()]
        Turns(timed, self.rounds, spec, self._update).run()
        found = {}
        for search, instances in winners.items():
            if search.run.is_running and (rounds := self.rounds[search.run.label]):
                rate = 1000 / statistics.median(one.samples_ms[0] for one in rounds)
                found[search.run.label] = _throughput(search, instances, rate, [one.latencies_ms for one in rounds])
        return found

    def _measure_under_limit(self, winners: dict[SetUpSearch, Instances], limit_ms: float) -> dict[str, Throughput]:
        seed, max_time_s = self._workload.spec.inputs.seed, self._workload.spec.timing.max_time_s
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
        running = (search for search in winners if search.run.is_running)
        return {one.run.label: self._under_limit(one, winners[one], rates[one], limit_ms) for one in running}

    def _under_limit(self, search: SetUpSearch, instances: Instances, rates: RateSearch, limit_ms: float) -> Throughput:
        shown = rates.best or min(rates.attempts, key=lambda attempt: attempt.rate, default=None)
        turns_ms = shown.latencies_ms if shown else []
        rate = rates.best.rate if rates.best else 0
        if upper := rates.upper if rate else None:
            # Ratios go by the middle of the bracket, and their intervals reach both of its ends.
            alike = {"process": 0, "calls_per_sample": 1, "samples_ms": [1000 / math.sqrt(rate * upper)]}
            alike["uncertainty"] = math.log(upper / rate) / 2
            self.rounds[search.run.label] += [Round.model_validate({**alike, "latencies_ms": x}) for x in turns_ms]
            if not rates.is_bracketed:
                search.notes.append(Caution.WIDE_BRACKET.of(search.run.label, share=BRACKET))
        late = sum(ms > limit_ms for turn in turns_ms for ms in turn)
        return _throughput(
            search, instances, rate, turns_ms, max_latency_ms=limit_ms, late_requests=late, upper_per_s=upper
        )


def _thin_latencies(rounds: Sequence[Round]) -> None:
    """Keeps every nth latency by rank, so that those which are left have the same percentiles."""
    every = np.array([ms for one in rounds for ms in one.latencies_ms])
    step = math.ceil(len(every) / _KEPT_LATENCIES)
    if step > 1:
        is_kept = iter(every.argsort().argsort() % step == step // 2)
        for one in rounds:
            one.latencies_ms = [ms for ms in one.latencies_ms if next(is_kept)]


def _throughput(
    search: SetUpSearch, instances: Instances, rate: float, turns_ms: Sequence[Sequence[float]], **more: Any
) -> Throughput:
    latencies, set_ups = [ms for turn in turns_ms for ms in turn], [*search.tried.values()]
    mark_frontier(set_ups)
    found: dict[str, Any] = {"samples_per_s": rate, "peak_rss_mb": instances.peak_rss_mb, "requests": len(latencies)}
    if latencies:
        found |= {"p50_ms": statistics.median(latencies), "p99_ms": float(np.percentile(latencies, 99))}
    chosen = search.tried[instances].model_dump(exclude={"on_frontier", "predicted_per_s"})
    return Throughput(**chosen | found | more, checked_calls=instances.checked_calls, set_ups=set_ups)
