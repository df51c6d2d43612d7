"""Runs the node tests on one backend.

Starting an engine costs far more than a test, so tests share a worker. None is blamed for what an earlier one
left behind: a wrong result or a crash counts only in a new worker, and after a refusal the worker has to pass a canary.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.errors import BackendFailure
from lockstep._config.specs import TimingSpec
from lockstep._engines.backends import Backend
from lockstep._engines.tuning_store import stored_lines
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.session import Session
from lockstep._schema.conformance import Outcome
from lockstep._workflows.conformance.node_tests import NodeTest, canary, wrong_form, wrong_values
from lockstep_proto._tensors import Array

_WORKER = "conformance"
# Engines keep memory for each model that they have compiled.
_MOST_MODELS_PER_WORKER = 300


class NodeTestRunner:
    def __init__(self, backend: Backend, services: ServicePool, folder: Path, timing: TimingSpec) -> None:
        self._backend, self._services, self._path = backend, services, folder / "model.onnx"
        self._timing, self._records = timing, stored_lines(backend.records)
        self._models_in_worker = 0
        self.client = services.client_for(backend)

    def take(self, test: NodeTest) -> Outcome:
        """Raises BackendFailure if the backend is not there at all."""
        is_fresh = not self._models_in_worker
        outcome = self._attempt(test)
        if outcome.verdict in ("right", "random"):
            is_sound = True
        else:
            is_sound = outcome.verdict == "refused" and self._attempt(canary(self._models_in_worker)).verdict == "right"
        if not is_sound or self._models_in_worker >= _MOST_MODELS_PER_WORKER:
            self.client.release(sessions=[_WORKER], blobs=True)
            self._models_in_worker = 0
        return outcome if is_sound or is_fresh else self.take(test)

    def _attempt(self, test: NodeTest) -> Outcome:
        if self.client.broken:
            self.client = self._services.client_for(self._backend)
        self._models_in_worker += 1
        try:
            outputs = self._run(test)
        except BackendFailure as failure:
            if failure.status == "unavailable":
                raise
            has_died = failure.status in ("crashed", "timeout") or self.client.broken
            return Outcome(verdict="crashed" if has_died else "refused", message=failure.message)
        if fault := wrong_form(test, outputs):
            return Outcome(verdict="wrong", message=fault)
        if test.is_random:
            return Outcome(verdict="random")
        if fault := wrong_values(test, outputs):
            return Outcome(verdict="wrong", message=fault)
        return Outcome(verdict="right")

    def _run(self, test: NodeTest) -> Mapping[str, Array]:
        self._path.write_bytes(test.model.SerializeToString())
        model, timing = Artifact("onnx", [ArtifactFile.of(self._path)]), self._timing
        fields: dict[str, Any] = {"threads": timing.threads, "device": timing.device, "shared_worker": _WORKER}
        session = Session(
            self.client, self._backend, model, test.inputs, records=self._records, skip_cache=True, **fields
        )
        return self.client.fetch(session.run())
