"""Services that were started elsewhere: TLS, other clients, other hosts and other versions."""

import csv
import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

from channels import channel_to
from lockstep._base.progress import Progress
from lockstep._config.specs import RunSettings
from lockstep._engines.backends import parse_backends
from lockstep._render.markdown import to_markdown
from lockstep._render.rows import to_csv
from lockstep._runtime.pool import ServicePool
from lockstep._schema.files import read_report
from lockstep_proto import benchmark_pb2 as pb
from lockstep_proto import benchmark_pb2_grpc
from support import Lockstep, assert_all_agree

TOKEN = {"LOCKSTEP_TOKEN": "secret"}


def serve(lockstep, *flags, launcher="local", env=None):
    process = lockstep.start("serve", "onnxruntime", "--port", 0, "--launcher", launcher, *flags, env=env)
    line = process.stdout.readline()
    assert "listening on" in line, process.stderr.read()
    return line.split()[-1]


@pytest.fixture
def tls(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    return ["--tls-cert", "cert.pem", "--tls-key", "key.pem"]


@pytest.fixture(scope="module")
def addresses(tmp_path_factory):
    lockstep = Lockstep(tmp_path_factory.mktemp("services"))
    yield [serve(lockstep), serve(lockstep)]
    lockstep.stop_all()


def test_any_address_but_loopback_needs_a_token_and_tls(lockstep, tls):
    def refusal(*flags, env=None):
        outcome = lockstep("serve", "onnxruntime", "--host", "0.0.0.0", "--launcher", "local", *flags, env=env)
        assert outcome.code == 2
        return outcome.text

    assert refusal(env=TOKEN).endswith("needs --tls-cert with --tls-key")
    assert refusal(*tls, env={"LOCKSTEP_TOKEN": ""}).endswith("needs LOCKSTEP_TOKEN")
    assert "are no PEM certificate with its own" in refusal("--tls-cert", "ca.pem", "--tls-key", "key.pem", env=TOKEN)


def test_a_service_with_tls_and_each_way_to_miss_it(lockstep, tls, dense, launcher):
    port = serve(lockstep, "--host", "0.0.0.0", *tls, launcher=launcher, env=TOKEN).rpartition(":")[2]
    address, trusting = f"grpcs://127.0.0.1:{port}", TOKEN | {"LOCKSTEP_TLS_CA": "ca.pem"}
    assert_all_agree(lockstep.run(dense, "onnxruntime", address, env=trusting))

    def message(address, env):
        return lockstep.run(dense, address, env=env).case["results"][0]["message"]

    assert "token is missing or wrong" in message(address, trusting | {"LOCKSTEP_TOKEN": "guess"})
    if launcher == "local":
        assert "is not trusted" in message(address, TOKEN)
        assert "is for another name" in message(f"grpcs://localhost:{port}", trusting)
        assert "use grpcs://" in message(f"grpc://127.0.0.1:{port}", trusting)


def connected(texts, services):
    return services.connect(parse_backends(texts))


def test_the_second_client_waits_and_is_told(lockstep, addresses, dense):
    first = ServicePool(RunSettings("local", 60), Progress())
    connected(addresses[:1], first)
    second = lockstep.start("run", dense, "-b", addresses[0], "--iterations", 1, "--out", "out")
    assert "which another client is using" in second.stderr.readline()
    assert not (lockstep.folder / "out" / "report.json").exists()
    first.close()
    assert lockstep.finish(second).statuses == ["ok"]


def test_two_clients_that_each_hold_what_the_other_wants_next_both_finish(addresses):
    both_hold_one = threading.Barrier(2)

    def client(own, wanted):
        services = ServicePool(RunSettings("local", 20), Progress(quiet=True))
        connected([own], services)
        both_hold_one.wait()
        outcomes = connected([own, wanted], services)
        services.close()
        return [type(one).__name__ for one in outcomes]

    with ThreadPoolExecutor() as pool:
        assert [*pool.map(client, addresses, addresses[::-1])] == [["Client"] * 2] * 2


def test_one_service_under_two_names_does_not_wait_for_itself(lockstep, addresses, dense):
    outcome = lockstep.run(dense, addresses[0], addresses[0].replace("127.0.0.1", "localhost"), flags=["--timeout", 20])
    assert_all_agree(outcome)
    assert outcome.case["results"][1]["vs_reference"]["across_hosts"] is False


@pytest.fixture
def relay(addresses):
    """A real service behind a go-between that changes how it describes itself."""
    channel = channel_to(addresses[1])
    stub, changes = benchmark_pb2_grpc.BenchmarkStub(channel), pb.DescribeResponse()

    class Relay:
        def __getattr__(self, method):
            return lambda request, _context: getattr(stub, method)(request)

        def Describe(self, request, _context):
            described = stub.Describe(request)
            described.MergeFrom(changes)
            return described

    server = grpc.server(ThreadPoolExecutor(4))
    benchmark_pb2_grpc.add_BenchmarkServicer_to_server(Relay(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}", changes
    server.stop(None)
    channel.close()


def test_a_ratio_across_hosts_is_marked_in_every_form(lockstep, relay, dense):
    address, changes = relay
    changes.host.machine_id = "elsewhere"
    assert_all_agree(outcome := lockstep.run(dense, "onnxruntime", f"board={address}"))
    assert outcome.results["board"]["vs_reference"]["across_hosts"] is True
    assert "board ran on another host than the first" in outcome.text
    report = read_report(outcome.folder)
    assert all("other host" in form for form in (to_markdown(report), (outcome.folder / "report.html").read_text()))
    *_, last = csv.DictReader(to_csv(report).splitlines())
    assert last["across_hosts"] == "True"


def test_another_protocol_version_is_named(lockstep, relay, dense):
    address, changes = relay
    changes.protocol_version = 2
    outcome = lockstep.run(dense, "onnxruntime", address)
    assert outcome.statuses == ["ok", "unavailable"]
    assert "the service speaks protocol 2, and this Lockstep speaks 1: upgrade Lockstep here" in outcome.text


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_lists_and_calls_the_service(lockstep, tls):
    address = serve(lockstep, *tls, env=TOKEN).removeprefix("grpcs://")

    def grpcurl(*words):
        command = ["grpcurl", "-cacert", "ca.pem", "-H", "authorization: Bearer secret", address, *words]
        return subprocess.run(command, cwd=lockstep.folder, check=True, capture_output=True, text=True).stdout

    assert "lockstep.v1.Benchmark.Measure" in grpcurl("list", "lockstep.v1.Benchmark")
    assert json.loads(grpcurl("lockstep.v1.Benchmark/Describe"))["engine"] == "onnxruntime"
