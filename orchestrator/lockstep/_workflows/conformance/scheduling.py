"""Runs the node tests on all backends. Nothing is timed, so they run side by side."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from lockstep._base.cache import scratch_folder
from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Progress
from lockstep._config.specs import RunSettings, TimingSpec
from lockstep._engines.backends import Backend
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.shared_worker import SharedWorker
from lockstep._schema.conformance import Conformance, TestedBackend
from lockstep._workflows.conformance.node_tests import NodeTest
from lockstep._workflows.conformance.runner import take
from lockstep_common.host import describe_host


class ConformanceRun:
    """Fills in `found` as it goes, so that an interrupted run still reports what it has."""

    def __init__(self, found: Conformance, tests: Sequence[NodeTest], timing: TimingSpec) -> None:
        self._found, self._tests, self._timing = found, tests, timing
        self._stopping = threading.Event()

    def run(self, backends: Sequence[Backend], settings: RunSettings, progress: Progress) -> None:
        timing, planner = self._timing, ServicePool(settings, progress)
        planner.are_built(backends)  # A version that does not exist should not wait for the others to build.
        planner.build(backends)
        # Backends at one address go in turn, since a service has one lease.
        queues = defaultdict(list)
        for backend, tested in zip(backends, self._found.backends, strict=True):
            queues[backend.label if backend.engine else backend.text].append((backend, tested, planner.apart()))
        at_once = max(describe_host()["cores"] // (timing.threads or 1), 1) if timing.device == "cpu" else 1
        with progress.step(f"Running {len(self._tests)} node tests") as update, ThreadPoolExecutor(at_once) as pool:
            try:
                running = [pool.submit(self._test_in_turn, queue) for queue in queues.values()]
                while wait(running, 0.2).not_done:
                    done = sum(len(case.results) for case in self._found.cases)
                    update("", done / len(self._tests) / len(backends))
            finally:
                self._stopping.set()
                for _, _, services in (entry for queue in queues.values() for entry in queue):
                    services.close()  # This ends a call that hangs.
        for future in running:
            future.result()

    def _test_in_turn(self, queue: Sequence[tuple[Backend, TestedBackend, ServicePool]]) -> None:
        for backend, tested, services in queue:
            if self._stopping.is_set():
                return
            with contextlib.closing(services), scratch_folder() as folder:
                try:
                    self._test(backend, tested, services, folder)
                except BackendFailure as failure:
                    tested.unavailable = None if self._stopping.is_set() else failure.message
                    tested.cause = failure.cause

    def _test(self, backend: Backend, tested: TestedBackend, services: ServicePool, folder: Path) -> None:
        worker = SharedWorker(backend, services, folder, self._timing)
        described = worker.client.description
        tested.engine, tested.version = described.engine, described.version
        tested.packages = dict(sorted(described.packages.items()))
        for test, case in zip(self._tests, self._found.cases, strict=True):
            outcome = take(test, worker)
            if self._stopping.is_set():
                return
            case.results[backend.label] = outcome
