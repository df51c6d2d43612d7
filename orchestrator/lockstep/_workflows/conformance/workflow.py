"""All backends take the node tests. Nothing is timed, so they run side by side."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from lockstep._base.cache import scratch_folder
from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Progress
from lockstep._engines.backends import Backend
from lockstep._runtime.pool import ServicePool
from lockstep._schema.conformance import Conformance, TestedBackend
from lockstep._workflows.conformance.node_tests import NodeTest
from lockstep._workflows.conformance.runner import NodeTestRunner
from lockstep_proto._host import describe_host


@dataclass(frozen=True)
class Conditions:
    launcher: str | None
    timeout_s: float
    threads: int
    device: str


class ConformanceRun:
    """Fills in `found` as it goes, so that an interrupted run still reports what it has."""

    def __init__(self, found: Conformance, tests: Sequence[NodeTest], conditions: Conditions) -> None:
        self._found, self._tests, self._conditions = found, tests, conditions
        self._stopping = threading.Event()

    def run(self, backends: Sequence[Backend], progress: Progress) -> None:
        conditions = self._conditions
        planner = ServicePool(conditions.launcher, conditions.timeout_s, progress)
        planner.are_built(backends)  # a version that does not exist should not wait for the others to build
        planner.build(backends)
        # Backends at one address go in turn, since a service has one lease.
        queues = defaultdict(list)
        for backend, examined in zip(backends, self._found.backends, strict=True):
            queues[backend.label if backend.engine else backend.text].append((backend, examined, planner.apart()))
        at_once = max(describe_host()["cores"] // conditions.threads, 1) if conditions.device == "cpu" else 1
        with (
            progress.step(f"Running {len(self._tests)} node tests") as update,
            ThreadPoolExecutor(at_once) as pool,
        ):
            try:
                running = [pool.submit(self._examine_in_turn, queue) for queue in queues.values()]
                while wait(running, 0.2).not_done:
                    done = sum(len(case.results) for case in self._found.cases)
                    update("", done / len(self._tests) / len(backends))
            finally:
                self._stopping.set()
                for _, _, services in (entry for queue in queues.values() for entry in queue):
                    services.close()  # which ends a call that hangs
        for future in running:
            future.result()

    def _examine_in_turn(self, queue: Sequence[tuple[Backend, TestedBackend, ServicePool]]) -> None:
        for backend, examined, services in queue:
            if self._stopping.is_set():
                return
            with contextlib.closing(services), scratch_folder() as folder:
                try:
                    self._examine(backend, examined, services, folder)
                except BackendFailure as failure:
                    examined.unavailable = None if self._stopping.is_set() else failure.message

    def _examine(self, backend: Backend, examined: TestedBackend, services: ServicePool, folder: Path) -> None:
        examiner = NodeTestRunner(backend, services, folder, self._conditions.threads, self._conditions.device)
        described = examiner.client.description
        examined.engine, examined.version = described.engine, described.version
        examined.packages = dict(sorted(described.packages.items()))
        for test, case in zip(self._tests, self._found.cases, strict=True):
            outcome = examiner.take(test)
            if self._stopping.is_set():
                return
            case.results[backend.label] = outcome
