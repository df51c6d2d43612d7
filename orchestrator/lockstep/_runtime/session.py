"""One prepared model on one service."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.errors import BackendFailure
from lockstep._base.python_files import with_imports
from lockstep._base.text import valid_values
from lockstep._engines.backends import Backend
from lockstep._engines.tuning_store import store_line, stored_lines
from lockstep._runtime.client import Client
from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto._tensors import Array, Tensors, hash_of_set, set_sha256


def _hash_of(tensors: Sequence[pb.Tensor]) -> str:
    return hash_of_set((one.name, one.dtype, one.shape, one.sha256) for one in tensors)


def _option_files(backend: Backend) -> Iterator[tuple[str, ArtifactFile]]:
    for name, path in backend.files.items():
        is_function = (option := backend.option(name)) and option.type == "function"
        first, *imported = with_imports(path) if is_function else [ArtifactFile.of(path)]
        yield name, first
        yield from ((f"{name}/{file.name}", file) for file in imported)


def _converted(name: str, array: Array, dtype: str) -> Array:
    """Rounds floats, and refuses integers that the type cannot hold."""
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, copy=False)
    if array.dtype.kind != "f" and not np.array_equal(converted, array):
        raise BackendFailure("unsupported", f"input {name!r} has values that its {dtype} cannot hold")
    return converted


@dataclass(frozen=True)
class Bucket:
    """Holds a model that is compiled for the shapes of these inputs."""

    model: Artifact
    inputs: Tensors
    dims: Mapping[str, int]


class Session:
    """A worker that has compiled a model and run it once. Every method raises BackendFailure if it fails.

    Outputs are given only if the worker's hash of its inputs is that of the inputs that were sent.
    """

    def __init__(
        self,
        client: Client,
        backend: Backend,
        model: Artifact,
        inputs: Tensors,
        *,
        outputs: Collection[str] = (),
        records: list[str] | None = None,
        progress: Callable[[str], None] = lambda _: None,
        requests: Sequence[Tensors] = (),
        buckets: Sequence[Bucket] = (),
        **fields: Any,
    ) -> None:
        """Prepares the model. `fields` are those of the protocol's PrepareRequest, such as `threads`.

        If `outputs` are named, only those are fetched. New tuning records are added to `records`, and to the backend's
        file of them, which is read if `records` is None.
        """
        self.client, self._outputs = client, outputs
        self._dtypes = model.input_dtypes
        lines = stored_lines(backend.records) if records is None else records

        def on_progress(event: pb.Progress) -> None:
            if not event.record:
                return progress(event.message)
            lines.append(event.record)
            if backend.records:
                store_line(backend.records, event.record, is_folder=backend.has_database)

        request = pb.PrepareRequest(model=client.send_artifact(model), options=valid_values(backend.options), **fields)
        request.inputs.extend(client.send_tensors(self.as_taken(inputs)))
        for tensors in requests:
            request.requests.add(inputs=client.send_tensors(self.as_taken(tensors)))
        for one in buckets:
            sent = client.send_tensors(self.as_taken(one.inputs))
            request.buckets.add(model=client.send_artifact(one.model), inputs=sent, dims=one.dims)
        for key, file in _option_files(backend):
            request.option_files[key].CopyFrom(client.send_artifact(Artifact("", [file])).files[0])
        if data := "\n".join(lines).encode():
            request.records = hashlib.sha256(data).hexdigest()
            client.send_bytes(request.records, data)
        steps = (1 + backend.trials) * max(len(buckets), 1)
        self.prepared: pb.Prepared = client.work("Prepare", request, on_progress, steps=steps)
        self._request_hashes = [_hash_of(one.inputs) for one in request.requests]
        # These are the hashes of the inputs that it was prepared with, and of those of its last run.
        self._first_sha256 = self._last_sha256 = _hash_of(request.inputs)
        self._check_received(self.prepared.inputs_sha256)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def as_taken(self, inputs: Tensors) -> Tensors:
        """Returns the inputs in the types that the model takes."""
        return {x: _converted(x, array, self._dtypes[x]) if x in self._dtypes else array for x, array in inputs.items()}

    def _check_received(self, sha256: str) -> None:
        if sha256 != self._last_sha256:
            self.close()
            raise BackendFailure("error", "the engine received other inputs than were sent")

    def check_can_run(self) -> None:
        """Raises for a build that has no device to run on, and can only be exported."""
        if self.prepared.cannot_run:
            raise BackendFailure("unavailable", self.prepared.cannot_run)

    def run(self, inputs: Tensors | None = None) -> Sequence[pb.Tensor]:
        """Runs the model on `inputs`, or takes its last run. The outputs stay on the service until they are fetched."""
        self.check_can_run()
        tensors = self.client.send_tensors(self.as_taken(inputs or {}))
        request = pb.InferRequest(session=self.prepared.session, inputs=tensors, last_run=inputs is None)
        self._last_sha256 = self._last_sha256 if inputs is None else _hash_of(tensors)
        inferred: pb.Inferred = self.client.work("Infer", request)
        self.client.note_tensors(inferred.outputs)
        self._check_received(inferred.inputs_sha256)
        return [one for one in inferred.outputs if not self._outputs or one.name in self._outputs]

    def infer(self, inputs: Tensors | None = None) -> Tensors:
        """Runs as `run` does and returns the outputs. The service keeps neither them nor the inputs."""
        outputs = self.client.fetch(self.run(inputs))
        self.client.release(tensors=True)
        return outputs

    def again(self, outputs: Collection[str], *, is_first: bool) -> Tensors:
        """Runs on the first inputs without sending them, and returns these outputs. The first run has been made."""
        if not is_first:
            self.measure()
        found = self.client.fetch(one for one in self.run() if one.name in outputs)
        self.client.release(tensors=True)
        return found

    def last_ran_first_inputs(self) -> bool:
        return self._last_sha256 == self._first_sha256

    @property
    def last_request(self) -> int | None:
        """Returns the request that the last run read, if it read one."""
        return self._request_hashes.index(self._last_sha256) if self._last_sha256 in self._request_hashes else None

    def measure(self, inputs: Tensors | None = None, order: Sequence[int] = (), **counts: Any) -> pb.Round:
        """Times one round: on the requests in `order`, on `inputs`, or else on the first inputs.

        `counts` are fields of MeasureRequest.
        """
        tensors = self.client.send_tensors(self.as_taken(inputs or {}))
        self._last_sha256 = _hash_of(tensors) if inputs else self._first_sha256
        if order:
            self._last_sha256 = self._request_hashes[order[-1]]
        request = pb.MeasureRequest(session=self.prepared.session, inputs=tensors, order=order, **counts)
        measured: pb.Round = self.client.work("Measure", request)
        if inputs:
            self.client.release(tensors=True)
        return measured

    def profile(self, runs: int) -> list[pb.OperatorTime]:
        self._last_sha256 = self._first_sha256
        return [*self.client.work("Profile", pb.ProfileRequest(session=self.prepared.session, runs=runs)).operators]

    def export(self, folder: Path, option: str = "") -> None:
        """Saves what is timed, or else the files that one of the engine's options writes."""
        request = pb.ExportRequest(session=self.prepared.session, option=option)
        self.client.save_artifact(self.client.work("Export", request), folder)

    def close(self) -> None:
        self.client.release(sessions=[self.prepared.session])


def serve_together(
    sessions: Sequence[Session], input_sets: Sequence[Tensors], *, sends_inputs: bool, **fields: Any
) -> list[pb.InstanceTimes]:
    """Puts sessions of one service under load for one turn. `fields` are those of the protocol's ServeRequest."""
    client = sessions[0].client
    input_sets = [*map(sessions[0].as_taken, input_sets)]
    sent = [pb.InputSet(inputs=client.send_tensors(inputs)) for inputs in input_sets if sends_inputs]
    request = pb.ServeRequest(sessions=[one.prepared.session for one in sessions], input_sets=sent, **fields)
    found: list[pb.InstanceTimes] = [*client.work("Serve", request).instances]
    for sampled in (sampled for one in found for sampled in one.sampled):
        client.note_tensors(sampled.outputs)
        if sampled.inputs_sha256 != set_sha256(input_sets[sampled.input_set]):
            raise BackendFailure("error", "the engine received other inputs than were sent")
    return found
