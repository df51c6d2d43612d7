"""Cross-compiling, and TVM's real tracker, proxy and server on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import tarfile

import numpy as np
import pytest

import networks
from support import ENGINES, assert_all_agree, engine_python, wait_for


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def rpc(tmp_path):
    """`rpc("server", ...)` starts one of TVM's programs, and returns its address, process and log."""
    started = []

    def start(program, *arguments):
        port, log = free_port(), tmp_path / f"{program}{len(started)}.log"
        command = [engine_python("tvm"), "-m", f"tvm.exec.rpc_{program}", "--host=127.0.0.1", f"--port={port}"]
        command.append(f"--port-end={port + 1}")
        with log.open("w") as output:
            started.append(
                subprocess.Popen([*command, *arguments], stdout=output, stderr=output, start_new_session=True)
            )
        wait_for(lambda: f"bind to 127.0.0.1:{port}" in log.read_text() or started[-1].poll() is not None, 60)
        assert started[-1].poll() is None, log.read_text()
        return f"127.0.0.1:{port}", started[-1], log

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def bert(tmp_path):
    model = networks.transformer(17).model()
    for value in model.graph.input:
        value.name += ":0"
    for node in model.graph.node:
        node.input[:] = [f"{name}:0" if name in ("input_ids", "attention_mask") else name for name in node.input]
    (tmp_path / "bert.onnx").write_bytes(model.SerializeToString())
    return tmp_path / "bert.onnx"


def test_a_device_behind_a_tracker_is_tuned_timed_and_checked(lockstep, rpc, bert, tmp_path):
    tracker, _, _ = rpc("tracker")
    _, _, log = rpc("server", f"--tracker={tracker}", "--key=board")
    backend = f"board=tvm-lockstep:target=linux-x86_64,tracker={tracker},key=board,trials=3,records=db"
    outcome = lockstep.run(bert, "onnxruntime", backend, iterations=6)
    assert_all_agree(outcome)
    board = outcome.results["board"]
    assert board["device"] == f"device 'board' at the tracker {tracker}"
    assert board["peak_rss_mb"] is None
    assert sum(len(one["samples_ms"]) for one in board["rounds"]) == 6
    assert "the ratio compares devices too" in outcome.text
    trials = [json.loads(line) for line in (tmp_path / "db").read_text().splitlines()]
    assert [one["error"] for one in trials] == [None] * 3
    assert log.read_text().count("load_module") >= 4

    missing = lockstep.run(bert, f"tvm:tracker={tracker},key=phone,device-timeout=1")
    assert missing.code == 3
    assert missing.statuses == ["unavailable"]
    assert "the tracker knows board" in missing.text


def test_meta_schedule_tunes_on_a_device(lockstep, rpc, dense, tmp_path):
    server, _, log = rpc("server")
    backend = f"tvm:target=linux-x86_64,server={server},trials=2,tuner=random,database=db"
    assert_all_agree(lockstep.run(dense, "onnxruntime", backend, flags=["--batch-size", 4]))
    records = (tmp_path / "db" / "database_tuning_record.json").read_text().splitlines()
    assert [json.loads(line)[1][1][0] < 1 for line in records] == [True] * 3
    assert log.read_text().count("load_module") >= 4


def test_a_device_behind_a_proxy(lockstep, rpc, bert):
    proxy, _, _ = rpc("proxy", f"--web-port={free_port()}")
    port = proxy.partition(":")[2]
    connect = f"server = rpc.Server('127.0.0.1', {port}, is_proxy=True, key='phone'); server.proc.join()"
    with subprocess.Popen(
        [engine_python("tvm"), "-c", f"from tvm import rpc; {connect}"], start_new_session=True
    ) as server:
        try:
            assert_all_agree(lockstep.run(bert, "onnxruntime", f"tvm:proxy={proxy},key=phone"))
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_a_device_that_vanishes_costs_its_backend_alone(lockstep, rpc, dense):
    server, process, log = rpc("server")
    backends = ["-b", "faulty:sleep-ms=200", "-b", f"tvm:server={server}"]
    run = lockstep.start("run", dense, *backends, "--iterations", 15, "--launcher", "local", "--out", "out")
    wait_for(lambda: "load_module" in log.read_text(), 90)
    os.killpg(process.pid, signal.SIGKILL)
    outcome = lockstep.finish(run)
    assert outcome.code == 3
    assert outcome.statuses == ["ok", "unavailable"]
    assert f"the server {server}" in outcome.case["results"][1]["message"]


def test_the_ios_variables_are_honoured(lockstep, dense, closed_address):
    address = closed_address.removeprefix("http://")
    outcome = lockstep.run(dense, "tvm:target=ios", env={"TVM_IOS_RPC_PROXY_HOST": address})
    assert f"cannot reach device 'iphone' at the proxy {address}" in outcome.text
    outcome = lockstep.run(dense, "tvm:target=ios", env={"TVM_IOS_RPC_DESTINATION": "platform=iOS Simulator,id=1"})
    assert outcome.code == 3
    assert outcome.case["results"][0]["options"]["target"] == "ios-simulator"


def machine_of(code):
    if code[:4] == b"\x7fELF":
        return {62: "elf x86-64", 183: "elf arm64"}[code[18]]
    return {0x0100000C: "mach-o arm64", 0x01000007: "mach-o x86-64"}[struct.unpack_from("<I", code, 4)[0]]


def test_each_target_is_built_and_exported(lockstep, dense, tmp_path):
    targets = {
        "linux-arm64": "elf arm64",
        "android-arm64,mcpu=cortex-a76": "elf arm64",
        "ios": "mach-o arm64",
        "ios-simulator-x86_64": "mach-o x86-64",
        "ios,accelerator=metal": "mach-o arm64",
        "linux-arm64,accelerator=cuda,cuda-arch=sm_87": "elf arm64",
    }
    outcome = lockstep.run(dense, *(f"tvm:target={target}" for target in targets), flags=["--export", "deploy"])
    assert outcome.code == 0, outcome
    for (target, machine), result in zip(targets.items(), outcome.case["results"], strict=True):
        assert any("kept as source" in note for note in result["notes"]) == ("cuda" in target)
        [library] = (path for path in (tmp_path / result["export"]).glob("model.*") if path.suffix != ".json")
        parts = [library.read_bytes()]
        if library.suffix == ".tar":
            with tarfile.open(library) as archive:
                parts = [archive.extractfile(member).read() for member in archive]
        assert {machine_of(part) for part in parts} == {machine}
        assert (b"kernel void" in b"".join(parts)) == ("metal" in target)
        assert result["experimental"] is True
        assert result["latency_ms"] is None


def test_core_ml_needs_xcode(lockstep, dense):
    outcome = lockstep.run(dense, "tvm:target=ios,accelerator=coreml", env={"PATH": "/nowhere"})
    assert outcome.statuses == ["unavailable"]
    assert "Xcode" in outcome.text


def test_without_a_gpu_no_engine_runs(lockstep, dense):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    outcome = lockstep.run(dense, flags=["--device", "cuda"], env=hidden)
    assert outcome.code == 3
    assert outcome.statuses == ["unavailable"] * (len(ENGINES) - 1)
    assert "tvm-lockstep" not in outcome.results
    service = lockstep.start("serve", "onnxruntime", "--port", 0, "--launcher", "local", env=hidden)
    outcome = lockstep.run(dense, service.stdout.readline().split()[-1], flags=["--device", "cuda:1"])
    assert outcome.statuses == ["unavailable"]
    assert "there is no GPU cuda:1" in outcome.text


@pytest.mark.full
@pytest.mark.parametrize("network", [networks.convolutional, networks.transformer])
@pytest.mark.parametrize(("engine", "schedules"), [("tvm", "rules"), ("tvm-lockstep", "lockstep")])
def test_an_arm64_build_gives_the_same_outputs_under_qemu(lockstep, arm64_python, tmp_path, network, engine, schedules):
    flags = ["--export", "deploy", "--save-outputs"]
    outcome = lockstep.run(
        network(17).save(tmp_path / "m.onnx"), "onnxruntime", f"arm={engine}:target=linux-arm64", flags=flags
    )
    assert outcome.code == 0
    assert outcome.results["arm"]["schedules"] == schedules
    subprocess.run([*arm64_python, "deploy/arm/run.py", "deploy/arm/inputs.npz", "y.npz"], cwd=tmp_path, check=True)
    ours, reference = (
        np.load(tmp_path / "y.npz"),
        np.load(outcome.folder / outcome.results["onnxruntime"]["outputs_file"]),
    )
    for name in reference.files:
        np.testing.assert_allclose(ours[name], reference[name], rtol=1e-4, atol=1e-5, strict=True)


@pytest.fixture(scope="module")
def arm64_python(tmp_path_factory):
    """Debian's Python and TVM's own wheel for arm64, under qemu-user."""
    from lockstep._runtime.environments.indexes import wheel_platform
    from lockstep._runtime.environments.installing import install_wheels

    for program in ("mmdebstrap", "qemu-aarch64-static"):
        assert shutil.which(program), "install Debian's mmdebstrap and qemu-user-static"
    root = tmp_path_factory.mktemp("arm64") / "root"
    options = ["--quiet", "--variant=extract", "--architectures=arm64", "--include=python3,libstdc++6"]
    subprocess.run(["mmdebstrap", *options, "bookworm", root, *os.environ.get("DEBIAN_MIRROR", "").split()], check=True)
    wheels = ["apache-tvm==0.27.0.post1", "apache-tvm-ffi==0.1.14.post1", "numpy==2.4.6", "ml-dtypes==0.6.0"]
    wheels.append("typing-extensions==4.16.0")
    install_wheels(wheels, root / "python3.11", wheel_platform("linux-aarch64"), "install TVM for arm64")
    variables = ["-E", f"PYTHONPATH={root}/python3.11/site-packages"]
    return ["qemu-aarch64-static", "-L", root, *variables, root / "usr/bin/python3.11"]
