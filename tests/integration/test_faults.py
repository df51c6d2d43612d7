"""One backend's trouble costs the others nothing."""

import contextlib
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Progress
from lockstep._config.specs import RunSettings
from lockstep._engines.backends import parse_backend
from lockstep._onnx.model import load_model
from lockstep._output.folders import RECORD
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.session import Session
from support import Graph, assert_all_agree, containers_of, is_working, processes_using, wait_for, workers_using


def test_each_way_for_an_engine_to_fail(lockstep, launcher, dense):
    faults = ["segfault", "exit", "hang", "raise", "refuse", "greed", "flood"]
    backends = [f"{fault}=faulty:fault={fault},after=4" for fault in faults]
    outcome = lockstep.run(dense, "onnxruntime", *backends, flags=["--timeout", 6], launcher=launcher)
    assert outcome.statuses == ["ok", "crashed", "crashed", "timeout", "error", "unsupported", "error", "ok"]
    messages = [outcome.results[fault]["message"] for fault in faults[:4]]
    assert all(part in message for part, message in zip(["SIGSEGV", "code 7", "6 s", "planted"], messages, strict=True))
    assert outcome.code == 3
    assert outcome.case["verdict"] == "incomplete"
    assert outcome.results["flood"]["agrees"] is True
    assert outcome.results["segfault"]["latency_ms"] is None
    assert "ran out of memory" in outcome.results["greed"]["message"]


def test_a_mismatch_wins_over_a_failed_reference(lockstep, dense):
    outcome = lockstep.run(dense, "faulty:fault=segfault", "onnxruntime", "faulty:fault=negate")
    assert outcome.code == 1
    assert outcome.case["verdict"] == "mismatch"
    assert {(result["agrees"], result["vs_reference"]) for result in outcome.case["results"]} == {(None, None)}


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def start_hanging(lockstep, dense, launcher, scratch, request):
    """Returns once the second backend hangs in its first run, with a function that lists what the run has started."""
    # A second size would start further workers.
    flags = ["-b", "onnxruntime", "-b", "faulty:fault=hang", "--batch-size", 1]
    process = lockstep.start("run", dense, *flags, "--launcher", launcher, "--out", "out", env={"TMPDIR": scratch})
    if launcher == "docker":
        client = request.getfixturevalue("docker_client")
        wait_for(lambda: sum(map(is_working, containers_of(client, process))) == 2)
        return process, lambda: containers_of(client, process)
    wait_for(lambda: len(workers_using(scratch)) == 2)
    return process, lambda: processes_using(scratch)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupt_leaves_a_report_and_nothing_else(lockstep, dense, launcher, scratch, request, number):
    process, started = start_hanging(lockstep, dense, launcher, scratch, request)
    if launcher == "local":
        [waiting] = (pid for pid, line in workers_using(scratch).items() if "faulty" not in line)
        assert Path(f"/proc/{waiting}/stat").read_text().split()[2] == "T", "a waiting worker is paused"
    os.kill(process.pid, number)
    outcome = lockstep.finish(process)
    wait_for(lambda: not started(), seconds=30)
    assert list(scratch.iterdir()) == []
    assert outcome.code == (-9 if number == signal.SIGKILL else 128 + number)
    assert outcome.case["verdict"] == "incomplete"
    assert ("killed" if number == signal.SIGKILL else "interrupted") in outcome.report["error"]


def test_a_served_engine_ends_when_serve_is_killed(lockstep, launcher, scratch, request):
    process = lockstep.start("serve", "onnxruntime", "--port", 0, "--launcher", launcher, env={"TMPDIR": scratch})
    assert "listening" in process.stdout.readline()
    client = launcher == "docker" and request.getfixturevalue("docker_client")
    assert containers_of(client, process) if client else len(processes_using(scratch)) == 2
    process.kill()
    wait_for(lambda: not processes_using(scratch) and not (client and containers_of(client, process)), seconds=30)
    assert list(scratch.iterdir()) == []


@pytest.mark.full
def test_a_paused_service_is_given_up_long_before_the_timeout(lockstep, dense, launcher, scratch, request):
    process, started = start_hanging(lockstep, dense, launcher, scratch, request)
    if launcher == "docker":
        next(one for one in started() if "faulty" in one.name).pause()
    else:
        [service] = (pid for pid, line in started().items() if "--engine" in line and "faulty" in line)
        os.kill(service, signal.SIGSTOP)
    outcome = lockstep.finish(process)
    assert outcome.code == 3
    assert outcome.statuses == ["ok", "timeout"]
    cause = {"docker": "its container is paused", "local": "its process is stopped"}[launcher]
    assert outcome.case["results"][1]["message"] == f"the service did not answer for 25 s: {cause}"
    wait_for(lambda: not started(), seconds=5)
    assert list(scratch.iterdir()) == []


@pytest.mark.docker
def test_the_kernel_ends_an_engine_that_runs_out_of_memory_and_not_its_service(lockstep, dense, docker_client):
    env = {"LOCKSTEP_TOKEN": "secret"}
    process = lockstep.start("serve", "faulty:fault=hoard", "--port", 0, "--launcher", "docker", env=env)
    address = process.stdout.readline().split()[-1]
    [container] = containers_of(docker_client, process)
    container.update(mem_limit="400m", memswap_limit="400m")
    outcome = lockstep.run(dense, "onnxruntime", address, env=env)
    assert outcome.statuses == ["ok", "crashed"]
    assert outcome.results[address]["message"].endswith("SIGKILL, as when memory runs out")
    assert process.poll() is None


def test_a_service_whose_disk_is_full_costs_its_backend_alone(lockstep, tmp_path, small_disk):
    graph = Graph()
    graph.output(graph.MatMul(graph.input("x", 1, 512), graph.weights(512, 512)))
    process = lockstep.start("serve", "onnxruntime", "--port", 0, "--launcher", "local", env={"TMPDIR": small_disk})
    address = process.stdout.readline().split()[-1]
    outcome = lockstep.run(graph.save(tmp_path / "m.onnx"), "onnxruntime", address)
    assert outcome.code == 3
    assert outcome.statuses == ["ok", "error"]
    assert "No space left on device" in outcome.results[address]["message"]
    assert [path for path in small_disk.rglob("*") if path.is_file()] == []


def test_a_full_disk_is_named_and_the_earlier_report_is_kept(lockstep, dense, launcher, small_disk):
    earlier = lockstep.run(dense, "onnxruntime", launcher=launcher, out=small_disk).report
    with contextlib.suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(1 << 20))
    outcome = lockstep.run(dense, "onnxruntime", "faulty", launcher=launcher, out=small_disk)
    assert outcome.code == 2
    assert outcome.report == earlier
    assert "AGREE" in outcome.stdout
    assert "report.json: No space left on device" in outcome.text
    assert sorted(path.name for path in small_disk.iterdir()) == [RECORD, "filler", "report.html", "report.json"]

    outcome = lockstep.run("ops:matmul", "onnxruntime", launcher=launcher, env={"LOCKSTEP_CACHE": small_disk / "cache"})
    assert outcome.code == 2
    assert "No space left on device" in outcome.text
    assert "Traceback" not in outcome.text


def test_a_proxy_in_the_environment_is_not_used_to_reach_services(lockstep, dense, launcher, closed_address):
    assert lockstep.run(dense, "onnxruntime", launcher=launcher).code == 0  # setting up may need the real one
    names = ["http_proxy", "https_proxy", "all_proxy", "grpc_proxy"]
    env = dict.fromkeys([*names, *map(str.upper, names)], closed_address) | {"no_proxy": "", "NO_PROXY": ""}
    assert_all_agree(lockstep.run(dense, "onnxruntime", "onnxruntime", launcher=launcher, env=env))


def test_a_service_that_was_replaced_fails_the_session_that_still_has_it(dense):
    backend, model = parse_backend("onnxruntime"), load_model(dense)
    with contextlib.closing(ServicePool(RunSettings(launcher="local"), Progress())) as pool:
        inputs = {
            one.name: np.zeros([x if isinstance(x, int) else 1 for x in one.dims], one.dtype) for one in model.inputs
        }
        session = Session(pool.client_for(backend), backend, model.onnx, inputs, device="cpu")
        session.client.broken = True
        assert pool.helper(backend) is not session.client
        with pytest.raises(BackendFailure, match="lost its lease"):
            session.infer()


def test_a_file_that_was_saved_again_is_never_taken_for_the_one_that_was_hashed(dense):
    artifact = Artifact("onnx", [ArtifactFile.of(dense)])
    dense.write_bytes(dense.read_bytes()[::-1])
    with contextlib.closing(ServicePool(RunSettings("local"), Progress(quiet=True))) as pool:
        client = pool.client_for(parse_backend("onnxruntime"))
        assert client.description.reads_paths
        with pytest.raises(BackendFailure, match="SHA-256"):
            client.send_artifact(artifact)
