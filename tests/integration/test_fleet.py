"""Suites that are interrupted, or spread over a real Dask cluster."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import Graph, assert_all_agree, processes_using, wait_for


@pytest.fixture
def suite(tmp_path):
    graph = Graph()
    graph.output(graph.MatMul(graph.input("x", "batch", 64), graph.weights(64, 64)), name="y")
    (tmp_path / "mine").mkdir()
    graph.save(tmp_path / "mine" / "m.onnx", save_as_external_data=True, location="m.data")
    np.savez(tmp_path / "mine" / "in.npz", x=np.ones((2, 64), np.float32))
    (tmp_path / "mine" / "suite.toml").write_text(
        'format = 1\nbackends = ["onnxruntime", "faulty:sleep-ms=60"]\niterations = 4\nwarmup = 0\n'
        '[[models]]\nmodel = "m.onnx"\nbatch_size = [1, 2]\n'
        '[[models]]\nmodel = "m.onnx"\nname = "given"\ninputs = "in.npz"\n'
    )
    return ["suite", "mine/suite.toml", "--launcher", "local"]


def rounds_of(outcome):
    return {case["name"]: [one["rounds"] for one in case["results"]] for case in outcome.report["cases"]}


def test_a_killed_suite_resumes_and_only_what_has_changed_runs_again(lockstep, suite, tmp_path):
    process = lockstep.start(*suite)
    next(line for line in process.stderr if line.startswith("Running m batch=2"))
    process.kill()
    [out] = (tmp_path / "lockstep-results").iterdir()
    before = rounds_of(lockstep.finish(process, out))
    assert_all_agree(outcome := lockstep(*suite, "--resume", out=out))
    assert rounds_of(outcome)["m batch=1"] == before["m batch=1"]
    assert outcome.report["error"] is None
    assert [line for line in outcome.stderr.splitlines() if "Running" in line] == ["Running m batch=2", "Running given"]

    finished, other = outcome.report, lockstep(*suite, "--resume", "-b", "onnxruntime", "--iterations", 1, out=out)
    assert other.code == 0, "another run's report is left alone"
    assert other.report == finished, "another run's report is left alone"

    np.savez(tmp_path / "mine" / "in.npz", x=np.full((2, 64), 2, np.float32))
    assert_all_agree(outcome := lockstep(*suite, "--resume", "--out", out, out=out))
    assert [line for line in outcome.stderr.splitlines() if "Running" in line] == ["Running given"]


class Cluster:
    def __init__(self, folder):
        self.folder, self.workers = folder, {}
        (folder / "tmp").mkdir(parents=True)
        self.scheduler = self._start("scheduler", "--port", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        self.address = wait_for(self._address, seconds=60)

    def _address(self):
        file = self.folder / "scheduler.json"
        return file.exists() and file.read_text().endswith("}") and json.loads(file.read_text())["address"]

    def _start(self, kind, *flags, before=(), env=None):
        command = [*before, sys.executable, "-m", "dask", kind, "--host", "127.0.0.1", *flags]
        command += ["--scheduler-file", self.folder / "scheduler.json"]
        return subprocess.Popen(command, env=os.environ | (env or {}), cwd=self.folder, stderr=subprocess.DEVNULL)

    def add_worker(self, name, before=()):
        flags = ["--no-nanny", "--no-dashboard", "--nthreads", "2", "--local-directory", self.folder]
        self.workers[name] = self._start("worker", *flags, before=before, env={"TMPDIR": str(self.folder / "tmp")})

    def stop(self):
        for process in (*self.workers.values(), self.scheduler):
            process.kill()
            process.wait()


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path / "cluster")
    yield cluster
    cluster.stop()


def worker_with_services(cluster):
    busy = set()
    for pid in processes_using(cluster.folder / "tmp"):
        with contextlib.suppress(OSError):  # it has just ended
            busy.add(int(Path(f"/proc/{pid}/stat").read_text().split()[3]))
    return [name for name, process in cluster.workers.items() if process.pid in busy]


def test_a_lost_workers_case_runs_again_elsewhere(lockstep, suite, cluster):
    for name in "ab":
        cluster.add_worker(name)
    process = lockstep.start(*suite, "--scheduler", cluster.address, "--out", "out", "--save-outputs")
    next(line for line in process.stderr if line.startswith("Running m batch=2"))
    [victim] = wait_for(lambda: worker_with_services(cluster), seconds=60)
    cluster.workers[victim].kill()
    outcome = lockstep.finish(process)
    assert_all_agree(outcome)
    assert "The worker of m batch=2 was lost" in outcome.stderr
    cases = outcome.report["cases"]
    assert [(case["name"], case["model"]) for case in cases] == [
        (name, "mine/m.onnx") for name in ("m batch=1", "m batch=2", "given")
    ]
    assert np.load(outcome.folder / cases[2]["results"][1]["outputs_file"])["y"].shape == (2, 64)
    wait_for(lambda: len(processes_using(cluster.folder / "tmp")) == 1, seconds=30)

    again = lockstep(*suite, "--scheduler", cluster.address, "--out", "out", "--save-outputs", "--resume")
    assert again.code == 0
    assert "Running" not in again.stderr
    assert rounds_of(again) == rounds_of(outcome)


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="it needs mounts of its own")
def test_machines_that_share_no_files_run_cases_side_by_side(lockstep, suite, cluster, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
        mounts = (
            f"mount -t tmpfs none {tmp_path}/mine && mount --bind {tmp_path}/{name} /proc/sys/kernel/random/boot_id"
        )
        cluster.add_worker(name, before=["unshare", "--mount", "sh", "-c", mounts + ' && exec "$@"', "sh"])
    wait_for(lambda: len([*cluster.folder.glob("dask-scratch-space*/worker-*/")]) == 2, seconds=60)
    assert_all_agree(outcome := lockstep(*suite, "--scheduler", cluster.address, "--out", "out"))
    machines = [{result["host"]["machine_id"] for result in case["results"]} for case in outcome.report["cases"]]
    assert [*map(len, machines)] == [1, 1, 1]
    assert len({*itertools.chain(*machines)}) == 2


@pytest.mark.full
def test_an_interrupt_ends_the_case_on_its_worker_and_a_lost_scheduler_is_named(lockstep, suite, cluster):
    cluster.add_worker("a")
    for code in (143, 3):
        process = lockstep.start(*suite, "--scheduler", cluster.address, "--out", "out", "--iterations", 3000)
        wait_for(lambda: worker_with_services(cluster), seconds=60)
        (process.terminate if code == 143 else cluster.scheduler.kill)()
        outcome = lockstep.finish(process)
        assert outcome.code == code, outcome
        assert len(outcome.report["cases"]) == 3, outcome
        assert "Traceback" not in outcome.text, outcome
        wait_for(lambda: not worker_with_services(cluster), seconds=90)
    assert "was lost: --resume goes on" in outcome.text


def test_a_scheduler_that_is_not_there_or_has_no_workers(lockstep, suite, cluster, closed_address):
    outcome = lockstep(*suite, "--scheduler", closed_address.replace("http", "tcp"))
    assert outcome.code == 2
    assert "no Dask scheduler answers there" in outcome.text
    outcome = lockstep(*suite, "--scheduler", cluster.address, "--timeout", 1)
    assert outcome.code == 3
    assert "it has had no worker for 1 s" in outcome.text


def test_a_search_with_random_graphs_spreads_over_the_cluster(lockstep, cluster):
    cluster.add_worker("only")
    flags = ["--operator", "Abs,Neg", "--graphs", 40, "--launcher", "local", "--scheduler", cluster.address]
    outcome = lockstep("fuzz", "-b", "onnxruntime", "-b", "p=planted:refuses=Abs", *flags, "--out", "out")
    found = json.loads((outcome.folder / "fuzz.json").read_text())
    [finding] = found["findings"]
    assert (outcome.code, sum(found["opsets"].values()), found["pending"]) == (1, 40, [])
    assert finding["causes"][0]["operators"] == ["Abs"]
    assert (outcome.folder / "findings" / finding["id"] / "model.onnx").exists()
