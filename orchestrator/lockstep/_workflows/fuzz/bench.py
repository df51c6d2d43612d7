"""Runs graphs on a plan's backends, each of which keeps one worker for many."""

import math
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from lockstep._base.errors import BackendFailure
from lockstep._engines.backends import Backend
from lockstep._fuzz.faults import Fault, Outcome, fault_of, is_suspect
from lockstep._fuzz.oracle import Oracle
from lockstep._fuzz.sample import Node, Sample
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.shared_worker import SharedWorker
from lockstep._workflows.fuzz.plan import Plan
from lockstep_proto import benchmark_pb2 as pb

_ONES = np.ones(2, np.float32)
# A backend is there if it runs one of these.
_TRIVIAL = [
    Sample(14, (Node(name, ("x",), ("y",)),), {"x": _ONES, "y": _ONES}, frozenset(), ("y",))
    for name in ("Relu", "Abs", "Sqrt")
]
# Waiting for the whole timeout on each graph that hangs would take all the time. A graph is given this many times as
# long as the slowest so far, and only a finding is confirmed with the whole timeout.
_PATIENCE, _LEAST_PATIENCE_S = 4, 2.0


class Bench:
    def __init__(self, plan: Plan, services: ServicePool, folder: Path, stopping: threading.Event) -> None:
        """Raises BackendFailure unless every backend can run a trivial graph."""
        self.plan, self._services, self._folder, self._stopping = plan, services, folder, stopping
        self.labels = [backend.label for backend in plan.spec.backends]
        self._workers: dict[str, SharedWorker] = {}
        # These say what each backend is made of, which a refusal does not.
        self.builds: dict[str, pb.Prepared] = {}
        self._slowest_s: dict[str, float] = {}
        services.connect(plan.spec.backends)
        for backend in plan.spec.backends:
            self.builds[backend.label] = self._first_build(backend)

    def _first_build(self, backend: Backend) -> pb.Prepared:
        messages, started = [], time.monotonic()
        for sample in _TRIVIAL:
            try:
                session = self.worker(backend).open(sample.model(), sample.inputs)
                session.run()
            except BackendFailure as failure:
                messages.append(failure.message)
                if failure.status == "unavailable":
                    break
                self.restart(backend.label)
            else:
                self._slowest_s[backend.label] = time.monotonic() - started
                return session.prepared
        raise BackendFailure("unavailable", f"{backend.label} cannot run: {messages[0]}")

    def backend(self, label: str) -> Backend:
        return self._workers[label].backend

    def worker(self, backend: Backend) -> SharedWorker:
        if backend.label not in self._workers:
            self._workers[backend.label] = SharedWorker(backend, self._services, self._folder, self.plan.spec.timing)
        return self._workers[backend.label]

    def description(self, label: str) -> pb.DescribeResponse:
        return self._workers[label].client.description

    def is_rewritten(self, label: str) -> bool:
        return self.plan.rewrites and label in self.labels[1:]

    def model_for(self, label: str, sample: Sample) -> onnx.ModelProto:
        if not self.is_rewritten(label):
            return sample.model()
        from lockstep._fuzz.rewriting import rewritten

        return rewritten(sample)

    def run(self, label: str, sample: Sample, *, is_patient: bool = False) -> Outcome:
        try:
            model = self.model_for(label, sample)
        except Exception as error:  # This is the very fault that is looked for.
            return BackendFailure("error", f"the rewrite failed: {type(error).__name__}: {error}")
        started, timeout_s = time.monotonic(), max(_PATIENCE * self._slowest_s[label], _LEAST_PATIENCE_S)
        outcome = self.run_on(self._workers[label], model, sample, math.inf if is_patient else timeout_s)
        if not isinstance(outcome, BackendFailure):
            self._slowest_s[label] = max(self._slowest_s[label], time.monotonic() - started)
        return outcome

    def run_on(
        self, worker: SharedWorker, model: onnx.ModelProto, sample: Sample, timeout_s: float = math.inf
    ) -> Outcome:
        outcome = worker.run(model, sample.inputs, timeout_s)
        # A service that has been stopped looks as if it had crashed.
        if self._stopping.is_set():
            raise InterruptedError
        return outcome

    def run_all(self, sample: Sample, labels: Iterable[str]) -> dict[str, Outcome]:
        return {label: self.run(label, sample) for label in labels}

    def restart(self, label: str) -> None:
        self._workers[label].restart()

    def fault(self, label: str, sample: Sample, outcome: Outcome | None = None) -> Fault | None:
        """Asks the other backends only as far as it must. `outcome` stands in for a run of the suspect."""
        oracle, outcomes = Oracle(sample), {label: self.run(label, sample) if outcome is None else outcome}
        if not is_suspect(oracle, sample, outcomes[label]):
            return None
        found = fault_of(label, sample, outcomes, oracle)
        for other in (other for other in self.labels if other != label):
            if found and found.is_sided and (found.witness or found.kind != "wrong"):
                break
            outcomes[other] = self.run(other, sample)
            found = fault_of(label, sample, outcomes, oracle)
        return found

    def stock_worker(self, label: str, plain: Backend) -> SharedWorker:
        """Starts the engine as it comes, beside the backend."""
        return self.worker(replace(plain, label=f"{label} as it comes", options={"stock": "true"}))
