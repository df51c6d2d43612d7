"""A client that has only a release's stubs: `python released_client.py STUBS ADDRESS MODEL`. It calls every method."""

import json
import sys
from pathlib import Path

import grpc
import numpy as np

from channels import channel_to

stubs, address, model_path = sys.argv[1:]
sys.path.insert(0, stubs)

from lockstep_proto import benchmark_pb2 as pb  # noqa: E402
from lockstep_proto.benchmark_pb2_grpc import BenchmarkStub  # noqa: E402

assert pb.__file__.startswith(stubs)
stub = BenchmarkStub(channel_to(address))
lease = stub.Lease(pb.LeaseRequest()).lease


def upload(data):
    return stub.Upload(iter([pb.UploadRequest(lease=lease), pb.UploadRequest(data=data)])).sha256


x = np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 32)
inputs = [pb.Tensor(name="x", dtype="float32", shape=x.shape, sha256=upload(x.tobytes()))]
model = pb.Artifact(format="onnx", files=[pb.File(path="m.onnx", sha256=upload(Path(model_path).read_bytes()))])
*_, prepared = stub.Prepare(pb.PrepareRequest(lease=lease, model=model, inputs=inputs, timeout_s=60))
session = {"lease": lease, "session": prepared.result.session}
[y] = stub.Infer(pb.InferRequest(inputs=inputs, **session)).result.outputs
data = b"".join(part.data for part in stub.Download(pb.DownloadRequest(lease=lease, sha256=y.sha256)))
try:
    transformed = str(list(stub.Transform(pb.TransformRequest(lease=lease, name="none", source=model))))
except grpc.RpcError as error:
    transformed = error.code().name
found = {
    "protocol": stub.Describe(pb.DescribeRequest()).protocol_version,
    "y": np.frombuffer(data, y.dtype).reshape(y.shape).tolist(),
    "samples": [len(one.result.samples_ms) for one in stub.Measure(pb.MeasureRequest(rounds=2, samples=3, **session))],
    "is_profiled": bool(stub.Profile(pb.ProfileRequest(runs=1, **session)).result.operators),
    "script": stub.Export(pb.ExportRequest(**session)).result.files[0].path,
    "transformed": transformed,
}
stub.Release(pb.ReleaseRequest(lease=lease, end_lease=True))
print(json.dumps(found))
