"""Decides which form of the model a backend runs on which inputs, and opens sessions of it."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lockstep._base.artifacts import Artifact
from lockstep._base.cache import scratch_folder
from lockstep._base.errors import BackendFailure
from lockstep._config.specs import ShapeRequest
from lockstep._engines.backends import Backend
from lockstep._engines.tuning_store import stored_lines
from lockstep._models.builds import EXPORT
from lockstep._onnx.model import Model
from lockstep._onnx.normalising.cached import Rewrite
from lockstep._onnx.picking import with_extra_outputs
from lockstep._onnx.shapes import resolve_shapes
from lockstep._onnx.validity import why_invalid
from lockstep._runner.rewriting import Fallback
from lockstep._runtime.client import Client
from lockstep._runtime.session import Session
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Tensors


class Opener:
    """Its methods raise BackendFailure."""

    def __init__(self, backend: Backend, client: Client | None, workload: Workload) -> None:
        self._backend, self._client = backend, client
        self.workload = workload
        self.model = workload.model_for(backend.label)
        # This is set if the backend refused the model as it was given.
        self.fallback: Fallback | None = None
        # This says when the last session was asked for.
        self.opened_at = 0.0
        self._threads = 0
        # The records are read once, so that every worker of this case builds the same.
        self._records = stored_lines(backend.records)

    @property
    def artifact(self) -> Artifact:
        return self.model.artifact_for(self._client.description.formats if self._client else ())

    @property
    def rewrite(self) -> Rewrite | None:
        return self.fallback.rewrite if self.fallback else None

    def _given_model(self, inputs: Tensors) -> Model:
        return self.workload.other_models.get(self._backend.label) or self.workload.model_on(inputs)

    def running_model(self, inputs: Tensors) -> Model:
        """Returns the ONNX model that the backend runs on such inputs."""
        model = self._given_model(inputs)
        return replace(self.rewrite, original=model).made_for(inputs).model if self.rewrite else model

    def serves(self, session: Session, inputs: Tensors) -> bool:
        """Says whether a session that was opened for the first input set takes these inputs too."""
        first = self.workload.input_sets[0]
        if self.artifact.format == "onnx" and self._given_model(inputs) is not self._given_model(first):
            return False
        if self.rewrite:
            return self.rewrite.fixed(inputs) == self.rewrite.fixed(first)
        return session.prepared.any_shape or all(array.shape == first[name].shape for name, array in inputs.items())

    def open(
        self, inputs: Tensors | None = None, model: Artifact | None = None, *, tunes: bool = True, **fields: Any
    ) -> Session:
        """Opens a session, which the caller closes. `fields` go to `Session`."""
        assert self._client
        inputs = self.workload.input_sets[0] if inputs is None else inputs
        fields = {"outputs": self.model.picked_outputs, "records": self._records, "threads": self._threads, **fields}
        fields["device"] = self.workload.spec.timing.device
        if "dims" not in fields:
            fields["dims"] = self.workload.shapes_of(inputs).dims
        for one in self.model.inputs if self.artifact.format == EXPORT else ():
            # It has its sizes built in, and might give a wrong result for others where it should fail.
            if one.dims not in (None, inputs[one.name].shape):
                raise BackendFailure("error", f"the export takes {one.name!r} only in the shape {one.dims}")
        model = model or (self.running_model(inputs).onnx if self.artifact.format == "onnx" else self.artifact)
        backend = self._backend if tunes else self._backend.without_tuning()
        self.opened_at = time.monotonic()
        return Session(self._client, backend, model, inputs, **fields)

    def open_first(self, threads: int, progress: Callable[[str], None]) -> Session:
        """Gives the backend the user's own file, and a normalised one only if it refuses that."""
        self._threads = threads
        try:
            return self.open(progress=progress)
        except BackendFailure as failure:
            is_allowed = self.workload.spec.model.rewrites and self._backend.options.get("stock") != "true"
            is_onnx = self.model.files and self.artifact.format == "onnx"
            if failure.status != "unsupported" or not (is_allowed and is_onnx) or why_invalid(self.model):
                raise
            self.fallback = Fallback(failure)
        progress("normalising the model, which it refuses")
        first = self.workload.input_sets[0]
        return self.fallback.open(self.model, first, functools.partial(self.open, first, progress=progress))

    def open_copy(self, copy: Artifact, model: Model, inputs: Tensors, outputs: Sequence[str]) -> Session:
        """Opens a session of a copy of `model` that has further inputs and outputs. It is never timed."""
        shapes = ShapeRequest({one.name: inputs[one.name].shape for one in model.inputs})
        return self.open(inputs, copy, tunes=False, outputs=outputs, dims=resolve_shapes(model, shapes).dims)

    def probe(self, tensors: Sequence[str], inputs: Tensors) -> Tensors:
        """Runs the model again with inner tensors as outputs, and returns those, or none if that fails."""
        if not self.model.files:
            return {}
        with contextlib.suppress(BackendFailure), scratch_folder() as folder:
            model = with_extra_outputs(self.running_model(inputs), tensors, folder)
            with self.open(inputs, model, tunes=False, outputs=tensors) as session:
                return session.infer()
        return {}
