"""Runs and times an ONNX model on a Lockstep service, through the public gRPC protocol alone.

    export LOCKSTEP_TOKEN=some-secret
    lockstep serve onnxruntime --port 50051
    python examples/client.py 127.0.0.1:50051 model.onnx inputs.npz --save outputs.npz

The model must be a single file. The channel is not encrypted, so this is for loopback or an SSH tunnel. For a service
with TLS, use `grpc.secure_channel`. docs/reference/service.md describes the calls.
"""

import argparse
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto.benchmark_pb2_grpc import BenchmarkStub

PROTOCOL_VERSION = 1
CHUNK_BYTES = 1 << 20
TIMEOUT_S = 900


class ClientError(Exception):
    """The service cannot be used, or its engine failed on the model."""


def result_of(response: Any) -> Any:
    """Returns a response's result. An engine's failure arrives as a message, not as a gRPC status."""
    if response.HasField("failure"):
        raise ClientError(f"{pb.Failure.Kind.Name(response.failure.kind)}: {response.failure.message}")
    return response.result


class Client:
    """Talks to one service. Every call but `describe` must be made inside `with client.lease()`."""

    def __init__(self, channel: grpc.Channel, token: str | None) -> None:
        self._stub = BenchmarkStub(channel)
        self._metadata = [("authorization", f"Bearer {token}")] if token else []
        self._lease = ""

    def describe(self) -> pb.DescribeResponse:
        service: pb.DescribeResponse = self._stub.Describe(pb.DescribeRequest(), metadata=self._metadata)
        if service.protocol_version != PROTOCOL_VERSION:
            raise ClientError(f"the service speaks protocol {service.protocol_version}, not {PROTOCOL_VERSION}")
        return service

    @contextlib.contextmanager
    def lease(self) -> Iterator[None]:
        """Waits until the service is free, and holds it until the block ends."""
        while not (granted := self._stub.Lease(pb.LeaseRequest(), metadata=self._metadata)).lease:
            time.sleep(0.5)
        self._lease = granted.lease
        done = threading.Event()
        renewer = threading.Thread(target=self._renew, args=(granted.expires_in_s / 4, done), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            self._stub.Release(pb.ReleaseRequest(lease=self._lease, end_lease=True), metadata=self._metadata)

    def _renew(self, interval_s: float, done: threading.Event) -> None:
        """Keeps the lease alive during long calls, such as a compilation."""
        while not done.wait(interval_s):
            with contextlib.suppress(grpc.RpcError):  # If the lease is lost, the main thread's next call says so.
                self._stub.Lease(pb.LeaseRequest(lease=self._lease), metadata=self._metadata, timeout=interval_s)

    def upload(self, data: bytes) -> str:
        """Stores a blob in the service, and returns its SHA-256."""
        starts = range(0, max(len(data), 1), CHUNK_BYTES)  # An empty blob still needs one message, to name the lease.
        chunks = (pb.UploadRequest(lease=self._lease, data=data[start : start + CHUNK_BYTES]) for start in starts)
        return str(self._stub.Upload(chunks, metadata=self._metadata).sha256)

    def upload_tensor(self, name: str, array: NDArray[Any]) -> pb.Tensor:
        data = array.astype(array.dtype.newbyteorder("<")).tobytes()
        return pb.Tensor(name=name, dtype=array.dtype.name, shape=array.shape, sha256=self.upload(data))

    def download_tensor(self, tensor: pb.Tensor) -> NDArray[Any]:
        request = pb.DownloadRequest(lease=self._lease, sha256=tensor.sha256)
        data = b"".join(chunk.data for chunk in self._stub.Download(request, metadata=self._metadata))
        return np.frombuffer(data, np.dtype(tensor.dtype).newbyteorder("<")).reshape(tuple(tensor.shape))

    def prepare(self, model: bytes, inputs: list[pb.Tensor]) -> str:
        """Compiles the model for the shapes of these inputs, and returns the session that names it."""
        artifact = pb.Artifact(format="onnx", files=[pb.File(path="model.onnx", sha256=self.upload(model))])
        request = pb.PrepareRequest(lease=self._lease, model=artifact, inputs=inputs, timeout_s=TIMEOUT_S)
        *_progress, last = self._stub.Prepare(request, metadata=self._metadata)
        return str(result_of(last).session)

    def infer(self, session: str, inputs: list[pb.Tensor]) -> dict[str, NDArray[Any]]:
        request = pb.InferRequest(lease=self._lease, session=session, inputs=inputs, timeout_s=TIMEOUT_S)
        outputs = result_of(self._stub.Infer(request, metadata=self._metadata)).outputs
        return {tensor.name: self.download_tensor(tensor) for tensor in outputs}

    def measure(self, session: str) -> list[float]:
        """Times the model on the inputs that it was prepared with, and returns each call's milliseconds."""
        request = pb.MeasureRequest(
            lease=self._lease, session=session, rounds=5, samples=20, discard=2, timeout_s=TIMEOUT_S
        )
        responses = self._stub.Measure(request, metadata=self._metadata)
        return [sample for response in responses for sample in result_of(response).samples_ms]


def benchmark(client: Client, model: Path, arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Prints the engine, the outputs' shapes and the median time, and returns the outputs."""
    service = client.describe()
    print(f"engine: {service.engine} {service.version}")
    with client.lease():
        inputs = [client.upload_tensor(name, array) for name, array in arrays.items()]
        session = client.prepare(model.read_bytes(), inputs)
        outputs = client.infer(session, inputs)
        samples_ms = client.measure(session)
    for name, array in outputs.items():
        print(f"output {name}: {array.dtype} {array.shape}")
    print(f"median of {len(samples_ms)} calls: {np.median(samples_ms):.3f} ms")
    return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description="Run and time an ONNX model on a Lockstep service.")
    parser.add_argument("address", help="the service's HOST:PORT")
    parser.add_argument("model", type=Path, help="an ONNX file")
    parser.add_argument("inputs", type=Path, help="an .npz file with one array for each input")
    parser.add_argument("--save", type=Path, metavar="FILE", help="an .npz file to write the outputs to")
    options = parser.parse_args()
    address = options.address.removeprefix("grpc://")
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        client = Client(channel, os.environ.get("LOCKSTEP_TOKEN"))
        try:
            outputs: dict[str, Any] = benchmark(client, options.model, np.load(options.inputs))
        except grpc.RpcError as error:
            sys.exit(f"{error.code().name}: {error.details()}")
        except ClientError as error:
            sys.exit(str(error))
    if options.save:
        np.savez(options.save, **outputs)


if __name__ == "__main__":
    main()
