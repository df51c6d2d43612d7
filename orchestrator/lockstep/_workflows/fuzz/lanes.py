"""Explores graphs on this machine. Nothing is timed, so several threads do, each with services of its own."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Protocol

from lockstep._base.cache import scratch_folder
from lockstep._runtime.pool import ServicePool
from lockstep._schema.fuzzing import Cause, FuzzedBackend
from lockstep._workflows.fuzz.bench import Bench
from lockstep._workflows.fuzz.explorer import Explorer, GraphResult
from lockstep._workflows.fuzz.plan import Plan
from lockstep_common.host import describe_host

# Generating and judging hold Python's lock, so more threads would wait for each other.
_MOST_LANES = 6
_TICK_S = 0.25


class Tally(Protocol):
    def start(self, backends: Sequence[FuzzedBackend]) -> None: ...

    def take(self) -> int | None: ...

    def causes(self) -> list[Cause]: ...

    def record(self, result: GraphResult) -> None: ...


def _described(bench: Bench, label: str) -> FuzzedBackend:
    described = bench.description(label)
    return FuzzedBackend(
        label=label,
        backend=bench.backend(label).text,
        engine=described.engine,
        version=described.version,
        packages=dict(sorted(described.packages.items())),
    )


def _lane(plan: Plan, services: ServicePool, tally: Tally, stopping: threading.Event) -> None:
    with contextlib.closing(services), scratch_folder() as folder:
        bench = Bench(plan, services, folder, stopping)
        tally.start([_described(bench, label) for label in bench.labels])
        while (number := tally.take()) is not None:
            tally.record(Explorer(bench, number, tally.causes).explore())


def _lane_count(plan: Plan) -> int:
    # A running service has one lease, and a GPU's memory is not shared out.
    if plan.spec.timing.device != "cpu" or not all(backend.engine for backend in plan.spec.backends):
        return 1
    # One more than there are cores keeps them busy while a lane waits for a call.
    return int(min(describe_host()["cores"] // (plan.spec.timing.threads or 1) + 1, _MOST_LANES))


def explore_here(plan: Plan, services: ServicePool, tally: Tally, on_tick: Callable[[], None]) -> None:
    """Goes on until `tally` has no more graphs. `services` has built the backends, and starts none itself."""
    pools, stopping = [services.apart() for _ in range(_lane_count(plan))], threading.Event()
    # NumPy warns of the empty tensors that are tried on purpose.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(len(pools)) as threads:
        try:
            lanes = [threads.submit(_lane, plan, pool, tally, stopping) for pool in pools]
            while wait(lanes, _TICK_S, FIRST_EXCEPTION).not_done:
                for lane in filter(lambda lane: lane.done(), lanes):
                    lane.result()
                on_tick()
        finally:
            stopping.set()
            for pool in pools:
                pool.close()  # This ends a call that hangs.
    for lane in lanes:
        lane.result()
