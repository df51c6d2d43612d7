"""Runs many small models, one after another, in one worker. Starting an engine costs far more than such a model."""

import math
from pathlib import Path

import onnx

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.errors import BackendFailure
from lockstep._config.specs import TimingSpec
from lockstep._engines.backends import Backend
from lockstep._engines.tuning_store import stored_lines
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.session import Session
from lockstep_proto._tensors import Tensors

_NAME = "shared"
# Engines keep memory for each model that they have compiled.
_MOST_MODELS = 300


class SharedWorker:
    def __init__(self, backend: Backend, services: ServicePool, folder: Path, timing: TimingSpec) -> None:
        """Raises BackendFailure if the backend's service does not answer."""
        self.backend, self._services, self._path = backend, services, folder / "model.onnx"
        self._timing, self._records = timing, stored_lines(backend.records)
        # This counts the models that the present process has been given.
        self.models = 0
        self.client = services.helper(backend)
        self._timeout_s = self.client.timeout_s

    def restart(self) -> None:
        """Gives the next model a new process."""
        if self.models:
            self.client.release(sessions=[_NAME], blobs=True)
        self.models = 0

    def open(self, model: onnx.ModelProto, inputs: Tensors, timeout_s: float = math.inf) -> Session:
        if self.models >= _MOST_MODELS:
            self.restart()
        if self.client.broken:
            self.client = self._services.helper(self.backend)
        self.client.timeout_s = min(timeout_s, self._timeout_s)
        self.models += 1
        self._path.write_bytes(model.SerializeToString())
        return Session(
            self.client,
            self.backend,
            Artifact("onnx", [ArtifactFile.of(self._path)]),
            inputs,
            records=self._records,
            skip_cache=True,
            threads=self._timing.threads,
            device=self._timing.device,
            shared_worker=_NAME,
        )

    def run(self, model: onnx.ModelProto, inputs: Tensors, timeout_s: float = math.inf) -> Tensors | BackendFailure:
        """Returns the outputs or how the model failed. Raises BackendFailure if the backend is not there at all."""
        try:
            return self.client.fetch(self.open(model, inputs, timeout_s).run())
        except BackendFailure as failure:
            if failure.status == "unavailable":
                raise
            has_died = self.client.broken and failure.status != "timeout"
            if has_died or failure.status in ("crashed", "timeout"):
                self.restart()
            return BackendFailure("crashed", failure.message, failure.details) if has_died else failure
