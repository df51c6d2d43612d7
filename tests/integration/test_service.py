"""The service as another client meets it: through the generated stubs alone."""

import hashlib
import math
import socket
import threading
import time

import grpc
import numpy as np
import onnx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from channels import bare_channel_to, channel_to
from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto.benchmark_pb2_grpc import BenchmarkStub
from support import Lockstep, serve


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    lockstep = Lockstep(tmp_path_factory.mktemp("service"))
    yield serve(lockstep, "onnxruntime:optimize=false")
    lockstep.stop_all()


@pytest.fixture
def stub(address):
    with channel_to(address) as channel:
        yield BenchmarkStub(channel)


@pytest.fixture
def lease(stub):
    lease = stub.Lease(pb.LeaseRequest()).lease
    yield lease
    stub.Release(pb.ReleaseRequest(lease=lease, end_lease=True))


def upload(stub, lease, data, **fields):
    return stub.Upload(iter([pb.UploadRequest(lease=lease, data=data, **fields)])).sha256


def code_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code()


def test_health_and_reflection(address):
    with channel_to(address) as channel:
        request = health_pb2.HealthCheckRequest(service="lockstep.v1.Benchmark")
        assert health_pb2_grpc.HealthStub(channel).Check(request).status == health_pb2.HealthCheckResponse.SERVING
        assert "lockstep.v1.Benchmark" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_a_model_from_upload_to_timing(stub, lease, dense):
    x = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
    inputs = [pb.Tensor(name="x", dtype="float32", shape=x.shape, sha256=upload(stub, lease, x.tobytes()))]
    model = pb.Artifact(format="onnx", files=[pb.File(path="m.onnx", sha256=upload(stub, lease, dense.read_bytes()))])
    *_, prepared = stub.Prepare(pb.PrepareRequest(lease=lease, model=model, inputs=inputs, threads=1))
    assert prepared.result.options["optimize"] == "false"
    assert len(prepared.result.cpuset) == 1
    session = prepared.result.session

    [y] = stub.Infer(pb.InferRequest(lease=lease, session=session, inputs=inputs)).result.outputs
    data = b"".join(part.data for part in stub.Download(pb.DownloadRequest(lease=lease, sha256=y.sha256)))
    weights = onnx.numpy_helper.to_array(onnx.load(dense).graph.initializer[0])
    np.testing.assert_allclose(np.frombuffer(data, y.dtype).reshape(y.shape), np.tanh(x @ weights), atol=1e-6)

    rounds = stub.Measure(pb.MeasureRequest(lease=lease, session=session, rounds=3, samples=4, discard=1))
    assert [len(one.result.samples_ms) for one in rounds] == [4, 4, 4]
    stub.Release(pb.ReleaseRequest(lease=lease, sessions=[session]))
    assert code_of(lambda: stub.Infer(pb.InferRequest(lease=lease, session=session))) == grpc.StatusCode.NOT_FOUND


def test_one_client_at_a_time_and_none_sees_anothers_blobs(stub):
    first = stub.Lease(pb.LeaseRequest()).lease
    sha256 = upload(stub, first, b"mine")
    assert sha256 == hashlib.sha256(b"mine").hexdigest()
    assert stub.Lease(pb.LeaseRequest()).lease == ""
    stub.Release(pb.ReleaseRequest(lease=first, end_lease=True))
    second = stub.Lease(pb.LeaseRequest()).lease
    downloads = [stub.Download(pb.DownloadRequest(lease=lease, sha256=sha256)) for lease in (first, second)]
    assert [code_of(download.__next__) for download in downloads] == [grpc.StatusCode.NOT_FOUND] * 2
    stub.Release(pb.ReleaseRequest(lease=second, end_lease=True))


def test_bad_requests_are_refused(stub, lease):
    def prepare(path="m.onnx", **fields):
        model = pb.Artifact(format="onnx", files=[pb.File(path=path, sha256=upload(stub, lease, b"x"))])
        return list(stub.Prepare(pb.PrepareRequest(lease=lease, model=model, **fields)))

    assert code_of(lambda: upload(stub, lease, b"x", sha256="0" * 64)) == grpc.StatusCode.INVALID_ARGUMENT
    assert code_of(lambda: prepare("../m.onnx")) == grpc.StatusCode.INVALID_ARGUMENT
    assert code_of(lambda: prepare(options={"nope": "true"})) == grpc.StatusCode.INVALID_ARGUMENT
    assert prepare()[-1].failure.kind == pb.Failure.KIND_UNSUPPORTED


def test_a_service_makes_a_token_if_it_is_given_none_and_it_guards_every_method(lockstep, launcher, dense):
    process = lockstep.start("serve", "onnxruntime", "--port", 0, "--launcher", launcher, env={"LOCKSTEP_TOKEN": ""})
    address = process.stdout.readline().split()[-1]
    token = next(line for line in process.stderr if "LOCKSTEP_TOKEN=" in line).partition("=")[2].strip()
    with bare_channel_to(address) as channel:
        for method in pb.DESCRIPTOR.services_by_name["Benchmark"].methods:
            call = channel.stream_stream(f"/lockstep.v1.Benchmark/{method.name}")
            for metadata in ([], [("authorization", "Bearer ")], [("authorization", "Bearer wrong")]):
                assert code_of(call(iter([b""]), metadata=metadata).__next__) == grpc.StatusCode.UNAUTHENTICATED
    assert "token is missing or wrong" in lockstep.run(dense, address).text
    assert lockstep.run(dense, address, env={"LOCKSTEP_TOKEN": token}).statuses == ["ok"]


def test_one_address_twice_beside_a_launched_backend(lockstep, address, dense):
    outcome = lockstep.run(dense, "onnxruntime", address, address)
    assert outcome.code == 0
    assert outcome.case["verdict"] == "agree"
    remote = outcome.results[f"{address}#2"]
    assert remote["launcher"] == "remote"
    assert remote["engine"] == "onnxruntime"
    assert remote["options"]["optimize"] == "false"


def test_an_address_where_nothing_answers(lockstep, dense):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        outcome = lockstep.run(dense, "onnxruntime", f"grpc://127.0.0.1:{unused.getsockname()[1]}")
    assert outcome.code == 3
    assert outcome.statuses == ["ok", "unavailable"]


def prepare_files(stub, lease, files, **fields):
    model = pb.Artifact(format="onnx", files=[pb.File(path=path, sha256=sha256) for path, sha256 in files])
    x = pb.Tensor(name="x", dtype="float32", shape=[1, 32], sha256=upload(stub, lease, bytes(128)))
    return list(stub.Prepare(pb.PrepareRequest(lease=lease, model=model, inputs=[x], **fields)))[-1]


@pytest.mark.parametrize("second", ["m.onnx", "./m.onnx", "m.onnx/inner"])
def test_a_path_that_is_listed_twice_is_refused_and_harms_no_blob(stub, lease, dense, second):
    model, other = upload(stub, lease, dense.read_bytes()), upload(stub, lease, b"other")
    files = [("m.onnx", model), (second, other)]
    assert code_of(lambda: prepare_files(stub, lease, files)) == grpc.StatusCode.INVALID_ARGUMENT
    assert prepare_files(stub, lease, [("m.onnx", model), ("./m.onnx", model)]).HasField("result")
    stored = b"".join(part.data for part in stub.Download(pb.DownloadRequest(lease=lease, sha256=model)))
    assert stored == dense.read_bytes()


def test_a_timeout_may_be_endless_but_must_be_a_length_of_time(stub, lease, dense):
    files = [("m.onnx", upload(stub, lease, dense.read_bytes()))]
    assert all(prepare_files(stub, lease, files, timeout_s=x).HasField("result") for x in (math.inf, 1e300))
    codes = {code_of(lambda x=x: prepare_files(stub, lease, files, timeout_s=x)) for x in (math.nan, -1)}
    assert codes == {grpc.StatusCode.INVALID_ARGUMENT}


def test_an_engine_is_unavailable_on_a_device_that_its_manifest_lacks(lockstep, dense):
    with channel_to(serve(lockstep, "faulty")) as channel:
        stub = BenchmarkStub(channel)
        lease = stub.Lease(pb.LeaseRequest()).lease
        failure = prepare_files(
            stub, lease, [("m.onnx", upload(stub, lease, dense.read_bytes()))], device="cuda:1"
        ).failure
    assert failure.kind == pb.Failure.KIND_UNAVAILABLE
    assert failure.message == "faulty does not run on cuda, only on cpu"


def stalled_upload(stub, lease, data, done):
    def requests():
        yield pb.UploadRequest(lease=lease, data=data)
        done.wait(60)

    return stub.Upload.future(requests())


def test_slow_uploads_do_not_hold_up_the_lease(stub, lease):
    done = threading.Event()
    uploads = [stalled_upload(stub, lease, bytes([index]), done) for index in range(80)]
    try:
        time.sleep(0.5)
        assert stub.Lease(pb.LeaseRequest(lease=lease), timeout=10).lease == lease
        assert stub.Describe(pb.DescribeRequest(), timeout=10).engine == "onnxruntime"
    finally:
        done.set()
    assert len({one.result().sha256 for one in uploads}) == 80


def test_a_shared_service_reads_no_path_for_a_client(stub, lease, dense):
    request = pb.UploadRequest(lease=lease, sha256=hashlib.sha256(dense.read_bytes()).hexdigest(), path=str(dense))
    assert not stub.Describe(pb.DescribeRequest()).reads_paths
    assert code_of(lambda: stub.Upload(iter([request]))) == grpc.StatusCode.INVALID_ARGUMENT


def test_a_cancelled_upload_is_not_kept(stub, lease):
    done, parts = threading.Event(), [b"half %d" % index for index in range(30)]
    uploads = [stalled_upload(stub, lease, part, done) for part in parts]
    time.sleep(0.5)
    for one in uploads:
        one.cancel()
    time.sleep(0.5)
    done.set()
    requests = (pb.DownloadRequest(lease=lease, sha256=hashlib.sha256(part).hexdigest()) for part in parts)
    assert {code_of(stub.Download(request).__next__) for request in requests} == {grpc.StatusCode.NOT_FOUND}
