"""Asks the plain engine whether a model accepts some inputs. It checks every shape and index as it runs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from lockstep._base.cache import cached_file, fingerprint
from lockstep._base.errors import BackendFailure
from lockstep._engines.backends import Backend, parse_backend
from lockstep._engines.discovery import plain_engine
from lockstep._onnx.model import Model
from lockstep._onnx.shapes import is_symbol
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.session import Session
from lockstep_proto._tensors import Tensors, set_sha256


class Tried(msgspec.Struct):
    """Holds the error of one run, or else the shapes of its outputs."""

    error: str = ""
    shapes: dict[str, list[int]] = msgspec.field(default_factory=dict)


def _contradictions(model: Model, inputs: Tensors, tried: Tried) -> dict[tuple[str, int], str]:
    """Finds the axes of outputs that do not have their symbol's size, as after a Reshape that holds the traced one."""
    sizes = {dim: size for x in model.inputs for dim, size in zip(x.dims or (), inputs[x.name].shape, strict=False)}
    return {
        (name, axis): f"its output {name!r} then has {size} for {dim}"
        for name, shape in tried.shapes.items()
        for axis, (dim, size) in enumerate(zip(model.graph.dimensions(name), shape, strict=False))
        if is_symbol(dim) and sizes.get(dim, size) != size
    }


def _key(model: Model, inputs: Tensors) -> str:
    return fingerprint([file.sha256 for file in model.files], set_sha256(inputs), plain_engine().version)


class Trials:
    """Uses the service of one of `backends` where it can, and otherwise starts one when it is first needed."""

    def __init__(self, backends: Sequence[Backend], services: ServicePool) -> None:
        engine = plain_engine()
        pinned = (one for one in backends if one.engine == engine and one.is_pinned and not one.gpu)
        self._backend = next(pinned, None) or parse_backend(f"trial={engine.name}")
        self._services = services

    @contextlib.contextmanager
    def session(self, model: Model, inputs: Tensors) -> Iterator[Session]:
        try:
            client = self._services.helper(self._backend)
        finally:
            self._services.dismiss(self._backend)
        plain = replace(self._backend, options=plain_engine().plain_options or {})
        try:
            with Session(client, plain, model.onnx, inputs, device="cpu", skip_cache=True) as session:
                yield session
        finally:
            client.release(tensors=True)

    def run(self, model: Model, inputs: Tensors) -> Tried:
        """Raises BackendFailure if the model does not get as far as running."""
        try:
            with self.session(model, inputs) as session:
                return Tried(shapes={one.name: [*one.shape] for one in session.run()})
        except BackendFailure as failure:
            if failure.status != "error":
                raise
            return Tried(failure.message)

    def outputs_with_nan(self, model: Model, inputs: Tensors) -> list[str]:
        """Names them, or none if the model does not run."""

        def names() -> bytes:
            with self.session(model, inputs) as session:
                return msgspec.json.encode([name for name, array in session.infer().items() if np.isnan(array).any()])

        with contextlib.suppress(BackendFailure):
            if model.files:
                path = cached_file(f"nan-{_key(model, inputs)}", "outputs.json", names)
                return msgspec.json.decode(path.read_bytes(), type=list[str])
        return []

    def error(self, model: Model, inputs: Tensors) -> str:
        """Returns the error that the model raises on these inputs. It is empty if that is none, or is unknown."""
        with contextlib.suppress(BackendFailure):
            return self._cached_run(model, inputs).error if model.files else ""
        return ""

    def refusal(self, model: Model, inputs: Tensors, accepted: Tensors) -> str | None:
        """Returns why the model refuses `inputs`: an empty string if it takes them, and None if that is unknown.

        A fault counts only if the same engine runs the model without it on the `accepted` inputs.
        """
        if not model.files:
            return None
        try:
            tried = self._cached_run(model, inputs)
            if tried.error:
                return None if self._cached_run(model, accepted).error else tried.error
            faults = _contradictions(model, inputs, tried)
            usual = _contradictions(model, accepted, self._cached_run(model, accepted)) if faults else {}
            return next((fault for place, fault in faults.items() if place not in usual), "")
        except BackendFailure:
            return None

    def _cached_run(self, model: Model, inputs: Tensors) -> Tried:
        key = _key(model, inputs)
        path = cached_file(f"tried-{key}", "tried.json", lambda: msgspec.json.encode(self.run(model, inputs)))
        return msgspec.json.decode(path.read_bytes(), type=Tried)
