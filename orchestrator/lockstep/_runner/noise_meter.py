"""Runs the noisy copy of a model, from which the cross-check learns how far rounding moves its outputs."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from google.protobuf.message import EncodeError

from lockstep._base.artifacts import Artifact
from lockstep._base.cache import build_once, cache_root, fingerprint, is_built, scratch_folder
from lockstep._base.diagnostics import Caution, Diagnostic
from lockstep._base.errors import BackendFailure
from lockstep._base.tensor_files import read_npz, write_npz
from lockstep._check.noise_source import RUN_COUNTS
from lockstep._check.ties import ranking_behind
from lockstep._engines.backends import Backend, parse_backend
from lockstep._engines.discovery import plain_engine
from lockstep._onnx import noisy
from lockstep._onnx.model import Model
from lockstep._onnx.noisy import Rounding
from lockstep._runtime.client import Client
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.session import Session
from lockstep_proto._blobs import file_sha256
from lockstep_proto._tensors import Tensors, set_sha256

# Runs whose outputs are larger than this together are not cached.
_CACHED_BYTES = 256 << 20


def plain_service(running: Iterable[tuple[Backend, Client | None]]) -> tuple[Backend, Client] | None:
    """Returns the first of a case's services that can measure rounding."""
    usable = ((backend, client) for backend, client in running if client and not client.broken)
    return next((pair for pair in usable if pair[1].description.engine == plain_engine().name), None)


def _inner_tensors(model: Model) -> list[str]:
    """Names the tensors besides the outputs whose noise the cross-check may ask for."""
    names = [one.values for name in model.outputs if (one := ranking_behind(model, name))]
    return [name for name in names if name in model.graph.makers]


class NoiseMeter(contextlib.ExitStack):
    """Uses a service of the case where it can, and otherwise starts one when it is first needed."""

    def __init__(
        self,
        running: Callable[[], Iterable[tuple[Backend, Client | None]]],
        pool: ServicePool,
        *,
        is_cached: bool = True,
    ) -> None:
        super().__init__()
        self._running, self._pool, self._is_cached = running, pool, is_cached
        # These are keyed by the model's id and the rounding. A model that cannot be run has the reason for a session.
        self._sessions: dict[tuple[int, Rounding], Session | str] = {}
        self._runs: dict[tuple[int, Rounding, int], list[Tensors]] = {}

    @property
    def warnings(self) -> list[Diagnostic]:
        reasons = dict.fromkeys(one for one in self._sessions.values() if isinstance(one, str))
        return [Caution.NOISE_UNKNOWN.of(reason=reason) for reason in reasons]

    def runs(self, model: Model, inputs: Tensors, count: int, rounding: Rounding) -> Sequence[Tensors]:
        """Returns the outputs of `count` runs, of which the first are those that were returned before."""
        key = id(model), rounding
        found = self._runs.setdefault((*key, id(inputs)), [])
        if not model.files:
            self._sessions[key] = "the model has no ONNX form"
        for total in RUN_COUNTS:
            if len(found) < total <= count and not isinstance(self._sessions.get(key), str):
                try:
                    found += self._more_runs(model, inputs, range(len(found), total), rounding)
                except BackendFailure as failure:
                    self._sessions[key] = f"{plain_engine().name} cannot run its noisy copy: {failure.message}"
        return found[:count] if len(found) >= count else []

    def plain_session(self, model: Artifact, inputs: Tensors) -> Session:
        """Opens a session in which no node is fused. It has one thread, so that no race can pass for rounding."""
        backend, client = self._service()
        return Session(client, backend, model, inputs, threads=1, device="cpu", skip_cache=True)

    def plain_run(self, model: Model, inputs: Tensors) -> Tensors | None:
        """Returns the outputs of the model itself with no node fused, or None if it does not run so."""
        with contextlib.suppress(BackendFailure), self.plain_session(model.onnx, inputs) as session:
            return session.infer()
        return None

    def _service(self) -> tuple[Backend, Client]:
        engine = plain_engine()
        # A build that is being tested must not set the measure by which it is judged.
        trusted = (pair for pair in self._running() if pair[0].is_pinned or not pair[0].engine)
        if not (found := plain_service(trusted)):
            own = parse_backend(f"noise={engine.name}")
            found = own, self._pool.helper(own)
        return replace(found[0], options=engine.plain_options or {}), found[1]

    def _more_runs(self, model: Model, inputs: Tensors, numbers: range, rounding: Rounding) -> list[Tensors]:
        code = file_sha256(Path(noisy.__file__)), plain_engine().version, _inner_tensors(model), rounding
        key = fingerprint([file.sha256 for file in model.files], set_sha256(inputs), numbers.stop, code)
        folder, runs = cache_root() / "models" / f"noise-{key}", list[Tensors]()

        def save(folder: Path) -> None:
            for number, outputs in zip(numbers, runs, strict=True):
                write_npz(folder / f"{number}.npz", outputs)

        if self._is_cached and is_built(folder):
            return [read_npz(build_once(folder, save) / f"{number}.npz", "the cached noise") for number in numbers]
        if not isinstance(session := self._sessions.get((id(model), rounding)), Session):
            session = self._sessions[id(model), rounding] = self._noisy_session(model, inputs, rounding)
            runs.append(session.infer())
        runs += [session.infer(inputs) for _ in numbers[len(runs) :]]
        if self._is_cached and sum(array.nbytes for run in runs for array in run.values()) <= _CACHED_BYTES:
            build_once(folder, save)
        return runs

    def _noisy_session(self, model: Model, inputs: Tensors, rounding: Rounding) -> Session:
        with scratch_folder() as folder:
            try:
                shapes = {name: array.shape for name, array in inputs.items()}
                copy = noisy.noisy_model(model, shapes, _inner_tensors(model), folder, rounding)
            except (EncodeError, ValueError) as error:  # The added nodes can take a file past 2 GiB.
                raise BackendFailure("error", str(error)) from error
            return self.enter_context(self.plain_session(copy, inputs))
