"""Spreads a search over a cluster, in batches of graphs."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lockstep._base.cache import locked, release_cache
from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Progress
from lockstep._config.specs import RunSettings
from lockstep._models.case_files import CaseFiles, whole_path, with_paths_moved
from lockstep._runtime.pool import ServicePool
from lockstep._schema.fuzzing import Cause, FuzzedBackend
from lockstep._workflows.fleet.cluster import check_portable, run_jobs
from lockstep._workflows.fleet.worker_tasks import UntilCancelled
from lockstep._workflows.fuzz.explorer import GraphResult
from lockstep._workflows.fuzz.lanes import explore_here
from lockstep._workflows.fuzz.ledger import Ledger
from lockstep._workflows.fuzz.plan import Plan

# Each batch starts its services, and knows only the faults that were found before it.
_BATCH_S = 60.0
_BATCH_GRAPHS = 1000
_MOST_LOSSES_IN_A_ROW = 3


@dataclass
class _Batch:
    """Travels to a worker and back. The numbers that it still has then were not reached."""

    numbers: list[int]
    known: list[Cause]
    seconds: float
    backends: Sequence[FuzzedBackend] = ()
    results: list[GraphResult] = field(default_factory=list)
    failure: str = ""


class _BatchTally:
    def __init__(self, batch: _Batch) -> None:
        self._batch, self._lock, self._deadline = batch, threading.Lock(), 0.0

    def start(self, backends: Sequence[FuzzedBackend]) -> None:
        self._batch.backends = backends
        self._deadline = self._deadline or time.monotonic() + self._batch.seconds

    def take(self) -> int | None:
        with self._lock:
            return self._batch.numbers.pop(0) if self._batch.numbers and time.monotonic() < self._deadline else None

    def causes(self) -> list[Cause]:
        return [*self._batch.known]

    def record(self, result: GraphResult) -> None:
        with self._lock:
            self._batch.results.append(result)
            self._batch.known += [one.finding.cause for one in result.discoveries]


def _run_batch(plan: Plan, batch: _Batch, root: str) -> _Batch:
    plan = replace(plan, spec=with_paths_moved(plan.spec, lambda path: Path(root, *path.parts[1:])))
    batch = replace(batch, numbers=[*batch.numbers], known=[*batch.known], results=[])
    # A suite may be timing something on this machine.
    with locked("fleet"), contextlib.ExitStack() as stack:
        stack.callback(release_cache)
        services = ServicePool(plan.settings, progress := UntilCancelled())
        services.build(plan.spec.backends)
        try:
            explore_here(plan, services, _BatchTally(batch), progress.check)
        except BackendFailure as failure:
            batch.failure = failure.message
    return batch


class _Batches:
    def __init__(self, plan: Plan, ledger: Ledger, on_tick: Callable[[], None]) -> None:
        self._plan = replace(plan, spec=with_paths_moved(plan.spec, whole_path))
        self._files, self._ledger, self._on_tick, self._losses = CaseFiles().of(plan.spec), ledger, on_tick, 0

    def has_more(self) -> bool:
        self._on_tick()
        return self._ledger.left > 0

    def take(self, worker: str) -> tuple[_Batch, Mapping[Path, str]]:
        ledger = self._ledger
        # A batch leaves most of a small search to the other machines.
        count = int(min(max(ledger.left / 4, 25), _BATCH_GRAPHS))
        numbers = [number for _ in range(count) if (number := ledger.take()) is not None]
        seconds = min(ledger.seconds_left, _BATCH_S) if ledger.seconds_left > 0 else math.inf
        return _Batch(numbers, ledger.causes(), seconds), self._files

    def task(self, job: _Batch) -> Callable[[str], Any]:
        return functools.partial(_run_batch, self._plan, job)

    def finish(self, job: _Batch, result: _Batch | None) -> None:
        self._losses = 0 if result else self._losses + 1
        if self._losses >= _MOST_LOSSES_IN_A_ROW:
            raise BackendFailure("unavailable", f"{self._losses} workers in a row were lost")
        if result and result.backends:
            self._ledger.start(result.backends, spent_s=result.seconds if result.numbers else 0)
        for one in result.results if result else ():
            self._ledger.record(one)
        if result and result.failure:
            raise BackendFailure("unavailable", result.failure)
        self._ledger.give_back((result or job).numbers)


def explore_on_fleet(address: str, plan: Plan, ledger: Ledger, progress: Progress, on_tick: Callable[[], None]) -> None:
    check_portable(plan.spec)
    run_jobs(address, _Batches(plan, ledger, on_tick), RunSettings().timeout_s, progress)
