import os
import secrets
import shutil
import socket
import subprocess
import sys

import pytest

from lockstep._runtime.launchers.visibility import can_mount
from support import ENGINES, ROOT, assert_all_agree, containers_of, engine_python, is_working, read_json, wait_for

pytestmark = pytest.mark.docker


def test_docker_is_the_default(lockstep, docker_client, dense):
    outcome = lockstep.run(dense, "onnxruntime", "tvm", launcher=None)
    assert_all_agree(outcome)
    assert [result["launcher"] for result in outcome.case["results"]] == ["docker", "docker"]


# PyTorch's and MegEngine's environments take gigabytes.
def test_all_five_engines_run_in_containers(lockstep, docker_client, dense):
    outcome = lockstep.run(dense, launcher=None)
    assert_all_agree(outcome)
    assert {label: result["launcher"] for label, result in outcome.results.items()} == dict.fromkeys(ENGINES, "docker")
    assert len({docker_client.images.get(result["image_id"]).id for result in outcome.case["results"]}) == 5


@pytest.mark.full
def test_torch_compile_finds_its_compiler_in_the_image(lockstep, docker_client, dense):
    assert_all_agree(lockstep.run(dense, "onnxruntime", "pytorch:compile", launcher="docker"))


def test_a_killed_container_costs_its_backend_alone(lockstep, docker_client, dense):
    backends = ["-b", "onnxruntime", "-b", "victim=onnxruntime", "-b", "slow=faulty:sleep-ms=200"]
    process = lockstep.start("run", dense, *backends, "--iterations", 15, "--launcher", "docker", "--out", "out")
    # The last backend's worker starts once the victim has given its outputs.
    wait_for(lambda: any(map(is_working, containers_of(docker_client, process, "slow"))))
    [victim] = containers_of(docker_client, process, "victim")
    victim.kill()
    outcome = lockstep.finish(process)
    assert outcome.code == 3
    assert outcome.statuses == ["ok", "crashed", "ok"]
    assert "container was killed" in outcome.results["victim"]["message"]
    survivor = outcome.results["slow"]
    assert survivor["agrees"] is True
    assert survivor["vs_reference"]["verdict"] == "slower"
    assert len(survivor["rounds"]) == 15
    assert containers_of(docker_client, process) == []


@pytest.mark.parametrize("complete", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_container_is_locked_down_and_its_image_holds_no_secrets(lockstep, docker_client, complete):
    env = {"LOCKSTEP_COMPLETE_IMAGES": int(complete)}
    process = lockstep.start("serve", "onnxruntime", "--port", 0, "--launcher", "docker", env=env)
    assert "listening" in process.stdout.readline()
    [container] = containers_of(docker_client, process)
    shared = {mount["Destination"]: mount["RW"] for mount in container.attrs["Mounts"] if mount["Type"] == "bind"}
    is_mounted = not complete and can_mount(docker_client, docker_client.info(), container.attrs["Image"])
    assert shared == ({"/opt/lockstep/service": False, "/opt/lockstep/engine": False} if is_mounted else {})
    status = container.exec_run(["cat", "/proc/1/status"]).output.decode()
    assert all(line in status for line in ("Uid:\t10001", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1"))
    assert b"Read-only file system" in container.exec_run(["touch", "/var/tmp/x"]).output
    assert [port["HostIp"] for port in container.ports["50051/tcp"]] == ["127.0.0.1"]
    assert [entry.partition("=")[0] for entry in container.image.attrs["Config"]["Env"]] == ["PATH"]
    assert container.exec_run(["find", "/opt/lockstep", "-name", "conda-meta"]).output == b""
    process.terminate()
    assert lockstep.finish(process).code == 143
    assert containers_of(docker_client, process) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a mount namespace of its own")
@pytest.mark.full
def test_a_daemon_that_cannot_see_the_cache_gets_a_complete_image(lockstep, docker_client, dense, tmp_path):
    """With mounts of its own, the command is where it would be beside a daemon that has another file system."""
    complete = lockstep.run(dense, "onnxruntime", launcher="docker", env={"LOCKSTEP_COMPLETE_IMAGES": 1})
    (cache := tmp_path / "cache").mkdir()
    script = 'mount -t tmpfs tmpfs "$LOCKSTEP_CACHE" && exec "$0" -m lockstep run "$@" --iterations 1 --out unseen'
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, dense, "-b", "onnxruntime"]
    try:
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"LOCKSTEP_CACHE": str(cache)}, check=True)
    finally:
        lockstep("clean", "--launcher", "docker", env={"LOCKSTEP_CACHE": cache})
    [result] = read_json(tmp_path / "unseen/report.json")["cases"][0]["results"]
    assert result["image_id"] == complete.case["results"][0]["image_id"]


def test_a_container_that_cannot_start_is_reported_and_removed(lockstep, docker_client):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = lockstep.start("serve", "onnxruntime", "--port", taken.getsockname()[1], "--launcher", "docker")
        assert "Docker cannot start" in lockstep.finish(process).text
    wait_for(lambda: not containers_of(docker_client, process))


def test_without_a_base_image_the_local_launcher_takes_over(lockstep, docker_client, dense):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        env = {"LOCKSTEP_BASE_IMAGE": f"127.0.0.1:{unused.getsockname()[1]}/absent:1"}
        outcome = lockstep.run(dense, "onnxruntime", launcher=None, env=env)
        assert lockstep.run(dense, "onnxruntime", launcher="docker", env=env).code == 2
    assert outcome.code == 0
    assert outcome.case["results"][0]["launcher"] == "local"
    assert sum("local launcher" in line and "make base-image" in line for line in outcome.stderr.splitlines()) == 1


@pytest.mark.full
def test_compose_keeps_the_five_services_running(lockstep, docker_client, dense):
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    compose += ["-p", f"lockstep-test-{secrets.token_hex(4)}", "-f", ROOT / "docker/compose.yaml"]
    env = {"LOCKSTEP_TOKEN": "secret"} | {
        f"LOCKSTEP_{engine.upper().replace('-', '_')}_PORT": "0" for engine in ENGINES
    }

    def call(*arguments):
        return subprocess.run([*compose, *arguments], env=os.environ | env, check=True, capture_output=True, text=True)

    assert lockstep("backends", "--build", "--launcher", "docker").code == 0
    try:
        call("up", "--detach")
        addresses = [f"grpc://{call('port', engine, '50051').stdout.strip()}" for engine in ENGINES]
        wait_for(lambda: call("logs").stdout.count("listening") == len(ENGINES), seconds=120)
        outcome = lockstep.run(dense, *addresses, env=env)
    finally:
        call("down", "--volumes")
    assert_all_agree(outcome)
    assert [result["engine"] for result in outcome.case["results"]] == ENGINES


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs a network namespace of its own")
def test_a_daemon_whose_ports_cannot_be_reached_is_found_out_before_anything_is_built(docker_client, dense, tmp_path):
    """With a network of its own, the command is where it would be in a container that has the daemon's socket."""
    engine_python("onnxruntime")
    loopback_up = (
        "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 73))"
    )
    script = f'"$0" -c "{loopback_up}" && exec "$0" -m lockstep run "$@" -b onnxruntime --iterations 1 --out out'
    command = ["unshare", "--net", "sh", "-c", script, sys.executable, dense]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "Using the local launcher: the ports that Docker publishes cannot be reached" in done.stderr
    assert done.returncode == 0
    assert read_json(tmp_path / "out/report.json")["cases"][0]["results"][0]["launcher"] == "local"
    assert subprocess.run([*command, "--launcher", "docker"], cwd=tmp_path, check=False).returncode == 2
