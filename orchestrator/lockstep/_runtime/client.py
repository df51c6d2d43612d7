"""Talks to one Benchmark service. Whatever goes wrong at the other end raises BackendFailure."""

import contextlib
import hashlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.errors import BackendFailure, Status
from lockstep._base.limits import TENSOR_BYTES
from lockstep._base.text import valid_text, valid_values
from lockstep._runtime.calls import call, uninterrupted
from lockstep._runtime.endpoints import Endpoint, open_channel, why_no_answer
from lockstep_proto import PROTOCOL_VERSION, benchmark_pb2_grpc
from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto._blobs import CHUNK_BYTES, inside, read_chunks
from lockstep_proto._spill import LARGE_BYTES, spill_each
from lockstep_proto._tensors import Array, array_sha256, decode, pieces

# The service enforces the timeout. This covers a service that is itself stuck.
_GRACE_S = 10.0
_SHORT_CALL_S = 10.0
_RELEASE_S = 3.0
_TICK_S = 1.0
_NO_DEADLINE = (0.0, math.inf)
_MOST_MISSED_BEATS = 5
_MOST_TRANSFORM_STEPS = 1000
_STATUSES: dict[int, Status] = {
    pb.Failure.KIND_UNSUPPORTED: "unsupported",
    pb.Failure.KIND_UNAVAILABLE: "unavailable",
    pb.Failure.KIND_CRASHED: "crashed",
    pb.Failure.KIND_TIMEOUT: "timeout",
}


def _ignore(_: pb.Progress) -> None:
    pass


class Client:
    """Holds the connection and the lease, and moves files and tensors. `Session` makes the calls on a model."""

    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self.endpoint = endpoint
        self.description = pb.DescribeResponse()
        # This is set once the service itself, and not just a worker, has failed.
        self.broken = False
        # This is set once the service has ended the lease, with all of its workers and blobs.
        self.has_left_it_free = False
        # Backends at one address share a client, so a thread holds this for as long as it makes calls.
        self.lock = threading.RLock()
        self.timeout_s = timeout_s
        self._channel = open_channel(endpoint.address)
        self._stub = benchmark_pb2_grpc.BenchmarkStub(self._channel)
        self._metadata = (("authorization", f"Bearer {endpoint.token}"),) if endpoint.token else ()
        self._lease = ""
        self._blobs: set[str] = set()
        # These are the blobs that are files, and not tensors.
        self._files: set[str] = set()
        self._closed = threading.Event()
        # This is set once the service has not answered for so long that it is given up.
        self._silent_s = 0.0
        # This clock stands still while the process is paused.
        self._awake_s = 0.0
        # This says when the current call began by that clock, and how long it may take.
        self._deadline = _NO_DEADLINE
        threading.Thread(target=self._enforce_deadlines, daemon=True).start()

    def open(self) -> None:
        """Waits for the service to answer, and to finish importing its engine, which would disturb a measurement."""
        self.description = self.describe()
        while self.description.importing and self._awake_s < self.timeout_s:
            self.description = self.describe()
        if (theirs := self.description.protocol_version) != PROTOCOL_VERSION:
            message = f"the service speaks protocol {theirs}, and this Lockstep speaks {PROTOCOL_VERSION}"
            older = "here" if theirs > PROTOCOL_VERSION else "where the service runs"
            raise BackendFailure("unavailable", f"{message}: upgrade Lockstep {older}")

    def take_lease(self, on_wait: Callable[[], None]) -> None:
        if self._lease:
            return
        give_up = time.monotonic() + self.timeout_s
        with self._failures():
            granted = self._call("Lease", pb.LeaseRequest(), _SHORT_CALL_S)
            if not granted.lease:
                on_wait()
            while not granted.lease:
                if time.monotonic() > give_up:
                    raise BackendFailure("timeout", f"another client held the service for {self.timeout_s:g} s")
                time.sleep(0.25)
                granted = self._call("Lease", pb.LeaseRequest(), _SHORT_CALL_S)
        self._lease = granted.lease
        threading.Thread(target=self._heartbeat, args=[granted.expires_in_s / 4], daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        uninterrupted(self._end_lease_and_close_channel)

    def _end_lease_and_close_channel(self) -> None:
        if self._lease and not self.broken:
            with contextlib.suppress(grpc.RpcError, ValueError):
                request = pb.ReleaseRequest(lease=self._lease, end_lease=True)
                self._stub.Release(request, timeout=_RELEASE_S, metadata=self._metadata)
                self.has_left_it_free = True
        self._channel.close()

    def work(self, method: str, request: Any, progress: Callable[[pb.Progress], None] = _ignore, steps: int = 1) -> Any:
        """Calls a method that a worker carries out, and returns its result. Each step may take the whole timeout."""
        request.lease, request.timeout_s = self._lease, self.timeout_s
        with self._failures():
            answer = self._call(method, request, steps * self.timeout_s + _GRACE_S)
            return _result(answer if isinstance(answer, Iterator) else [answer], progress)

    def transform(
        self, name: str, source: Artifact, options: Mapping[str, str], folder: Path, progress: Callable[[str], None]
    ) -> None:
        """Saves the result's files in `folder`."""
        request = pb.TransformRequest(name=name, source=self.send_artifact(source), options=valid_values(options))
        result = self.work("Transform", request, lambda event: progress(event.message), _MOST_TRANSFORM_STEPS)
        self.save_artifact(result, folder)

    def save_artifact(self, artifact: pb.Artifact, folder: Path) -> None:
        for file in artifact.files:
            self._blobs.add(file.sha256)
            inside(folder, file.path).parent.mkdir(parents=True, exist_ok=True)
            with self._failures(), inside(folder, file.path).open("wb") as target:
                target.writelines(self.download(file.sha256))

    def note_tensors(self, tensors: Iterable[pb.Tensor]) -> None:
        """Remembers tensors that the service has made, so that `release` frees them."""
        self._blobs.update(tensor.sha256 for tensor in tensors)

    def fetch(self, tensors: Iterable[pb.Tensor]) -> dict[str, Array]:
        """Downloads tensors. If they are large together, they are kept in one temporary file."""
        sized = [(one, math.prod(one.shape) * np.dtype(one.dtype).itemsize) for one in tensors]
        for tensor in (tensor for tensor, size in sized if size > TENSOR_BYTES):
            limit = f"the limit of {TENSOR_BYTES >> 30} GiB a tensor"
            raise BackendFailure("unsupported", f"its output {tensor.name!r} is over {limit}")
        downloads = (self.download(tensor.sha256) for tensor, _ in sized)
        with self._failures():
            is_large = sum(size for _, size in sized) >= LARGE_BYTES
            parts = spill_each(downloads) if is_large else [memoryview(bytearray().join(x)) for x in downloads]
        return {x.name: decode(data, x.dtype, list(x.shape)) for (x, _), data in zip(sized, parts, strict=True)}

    def release(self, *, sessions: Sequence[str] = (), blobs: bool = False, tensors: bool = False) -> None:
        """Frees workers and blobs. A service that cannot do so fails its next call, where that is reported."""
        unwanted = self._blobs if blobs else self._blobs - self._files if tensors else ()
        request = pb.ReleaseRequest(lease=self._lease, sessions=sessions, blobs=unwanted)
        self._blobs -= set(request.blobs)
        if not self.broken:
            with contextlib.suppress(BackendFailure), self._failures():
                self._call("Release", request, _SHORT_CALL_S)

    def _call(self, method: str, request: object, timeout_s: float) -> Any:
        self._deadline = (self._awake_s, timeout_s)
        return call(getattr(self._stub, method), request, self._metadata)

    def _enforce_deadlines(self) -> None:
        """Counts only the time in which this process runs. gRPC's own deadlines would also expire during Ctrl-Z."""
        while not self._closed.wait(_TICK_S):
            self._awake_s += _TICK_S
            began_s, allowed_s = self._deadline
            if self._awake_s - began_s > allowed_s:
                self._silent_s = allowed_s
                self._channel.close()
                return

    def describe(self) -> pb.DescribeResponse:
        """Waits for the service to answer."""
        give_up = time.monotonic() + self.endpoint.patience_s
        while True:
            try:
                description: pb.DescribeResponse = self._call("Describe", pb.DescribeRequest(), 3 * _SHORT_CALL_S)
                return description
            except (grpc.RpcError, ValueError) as error:
                if self._silent_s or not isinstance(error, grpc.RpcError):
                    raise BackendFailure("unavailable", self._silence().message) from error
                if ended := self.endpoint.how_it_ended(0.02):
                    raise BackendFailure("unavailable", f"{ended.message} as it started", ended.details) from error
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise BackendFailure("unavailable", f"{error.details()}: set LOCKSTEP_TOKEN") from error
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    message = f"{self.endpoint.address} is no Lockstep service, or speaks another protocol than ours"
                    raise BackendFailure("unavailable", message) from error
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise BackendFailure("unavailable", f"{self.endpoint.address}: {error.details()}") from error
                if time.monotonic() > give_up:
                    message = why_no_answer(self.endpoint.address, error.details() or "")
                    raise BackendFailure("unavailable", message, error.details() or "") from error
            finally:
                self._deadline = _NO_DEADLINE

    def _heartbeat(self, interval_s: float) -> None:
        missed = 0
        while missed < _MOST_MISSED_BEATS and not self._closed.wait(0 if missed else interval_s):
            try:
                self._stub.Lease(pb.LeaseRequest(lease=self._lease), timeout=interval_s, metadata=self._metadata)
                missed = 0
            except grpc.RpcError as error:  # A dead service is reported by the call that next needs it.
                missed = missed + 1 if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED else 0
                self.broken |= error.code() == grpc.StatusCode.NOT_FOUND  # The next case takes a new lease.
            except ValueError:  # The channel has closed.
                return
        if missed == _MOST_MISSED_BEATS:  # The lease is lost by now, so no call should wait for its whole timeout.
            self._silent_s = missed * interval_s
            self._channel.close()

    def _silence(self) -> BackendFailure:
        message, cause = f"the service did not answer for {self._silent_s:g} s", self.endpoint.why_silent()
        return BackendFailure("timeout", f"{message}: {cause}" if cause else message)

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (grpc.RpcError, ValueError) as error:
            if not isinstance(error, grpc.RpcError) and not self._silent_s:
                if self.broken and self._closed.is_set():  # The pool has replaced it while a session still had it.
                    raise BackendFailure("crashed", "its service had lost its lease or failed a call") from error
                raise
            self.broken = True
            if not isinstance(error, grpc.RpcError) or self._silent_s:
                raise self._silence() from error
            if error.code() == grpc.StatusCode.NOT_FOUND and "no such lease" in (error.details() or ""):
                raise BackendFailure("timeout", "its lease expired, as it does when this run is paused") from error
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                lost = BackendFailure("crashed", "the connection to the service was lost", error.details() or "")
                raise self.endpoint.how_it_ended(3.0) or lost from error
            raise BackendFailure("error", f"the service says: {error.details()}") from error
        finally:
            self._deadline = _NO_DEADLINE

    def _upload(self, sha256: str, chunks: Iterable[bytes]) -> None:
        def requests() -> Iterator[pb.UploadRequest]:
            yield pb.UploadRequest(lease=self._lease, sha256=sha256)
            yield from (pb.UploadRequest(data=chunk) for chunk in chunks)

        if sha256 not in self._blobs:
            with self._failures():
                self._call("Upload", requests(), self.timeout_s + _GRACE_S)
            self._blobs.add(sha256)

    def send_bytes(self, sha256: str, data: bytes) -> None:
        self._upload(sha256, (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)))

    def _hand_over(self, file: ArtifactFile) -> None:
        """Names a file to a service that can read it, which spares sending it and hashing it a second time."""
        path = str(file.path.absolute())
        if file.sha256 in self._blobs or valid_text(path) != path or not file.is_unchanged():
            return
        request = pb.UploadRequest(lease=self._lease, sha256=file.sha256, path=path)
        with self._failures():
            self._call("Upload", iter([request]), self.timeout_s + _GRACE_S)
            if file.is_unchanged():
                self._blobs.add(file.sha256)
            else:
                self._call("Release", pb.ReleaseRequest(lease=self._lease, blobs=[file.sha256]), _SHORT_CALL_S)

    def send_artifact(self, artifact: Artifact) -> pb.Artifact:
        for file in artifact.files:
            if self.description.reads_paths:
                self._hand_over(file)
            self._upload(file.sha256, read_chunks(file.path))
            self._files.add(file.sha256)
        files = [pb.File(path=valid_text(file.name), sha256=file.sha256) for file in artifact.files]
        return pb.Artifact(format=artifact.format, files=files, settings=valid_values(artifact.settings))

    def send_tensors(self, arrays: Mapping[str, Array]) -> list[pb.Tensor]:
        tensors = []
        for name, array in arrays.items():
            tensors.append(pb.Tensor(name=name, dtype=array.dtype.name, shape=array.shape, sha256=array_sha256(array)))
            self._upload(tensors[-1].sha256, map(bytes, pieces(array, CHUNK_BYTES)))
        return tensors

    def download(self, sha256: str) -> Iterator[bytes]:
        digest = hashlib.sha256()
        request = pb.DownloadRequest(lease=self._lease, sha256=sha256)
        for response in self._call("Download", request, self.timeout_s + _GRACE_S):
            digest.update(response.data)
            yield response.data
        if digest.hexdigest() != sha256:
            raise BackendFailure("error", "a download from the service does not match its hash")


def _result(responses: Iterable[Any], progress: Callable[[pb.Progress], None]) -> Any:
    last = None
    for last in responses:
        if last.WhichOneof("event") == "progress":
            progress(last.progress)
    if last is None or not last.HasField("result"):
        failure = last.failure if last else pb.Failure()
        status, message = _STATUSES.get(failure.kind, "error"), failure.message or "no result came"
        raise BackendFailure(status, message, failure.details, "optimiser" if failure.in_optimiser else None)
    return last.result
