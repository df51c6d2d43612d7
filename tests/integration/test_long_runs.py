"""Runs that are slow, paused or killed, and suites with many cases or a bad one."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from support import Graph, assert_all_agree, processes_using, serve, wait_for


def write_suite(folder, *models, backends='["onnxruntime", "faulty:sleep-ms=50"]'):
    entries = "".join(f'[[models]]\nname = "case {index}"\nmodel = "{model}"\n' for index, model in enumerate(models))
    (folder / "s.toml").write_text(f"backends = {backends}\niterations = 4\nwarmup = 0\n{entries}")
    return ["suite", "s.toml", "--launcher", "local", "--out", "out"]


@pytest.mark.full
def test_services_outlast_slow_data_and_a_pause(lockstep, dense, tmp_path, launcher):
    """The runs share one wait, which is longer than a lease and than the second run's --timeout."""
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(25)\nf = lambda outputs, labels: 1\n")
    np.savez(tmp_path / "rows.npz", x=np.ones((2, 32), np.float32), labels=[0, 1])
    common = [dense, "--launcher", launcher, "--iterations", 10]
    remote = serve(lockstep, "faulty:sleep-ms=300")
    runs = {
        "slow": ["-b", "onnxruntime", "--inputs", "rows.npz", "--metric", "slow.py:f"],
        "paused": ["-b", "onnxruntime", "-b", "faulty:sleep-ms=300", "--timeout", 10],
        "remote": ["-b", remote],
    }
    started = {out: lockstep.start("run", *common, *flags, "--out", out) for out, flags in runs.items()}
    for out in ("paused", "remote"):
        next(line for line in started[out].stderr if line.startswith("Running"))
        time.sleep(0.5)
        started[out].send_signal(signal.SIGSTOP)
    time.sleep(25)
    for process in started.values():
        process.send_signal(signal.SIGCONT)
    outcomes = {out: lockstep.finish(process, out) for out, process in started.items()}
    statuses = {out: outcome.statuses for out, outcome in outcomes.items()}
    assert statuses == {"slow": ["ok"], "paused": ["ok", "ok"], "remote": ["timeout"]}, outcomes
    assert "its lease expired" in outcomes["remote"].text


def test_a_forked_child_does_not_keep_a_killed_runs_service_alive(tmp_path):
    script = """if True:
        import os, time
        from lockstep._engines.backends import parse_backend
        from lockstep._runtime.pool import ServicePool
        from lockstep._config.specs import RunSettings
        from lockstep._base.progress import Progress
        services = ServicePool(RunSettings("local", 60), Progress())
        services.connect([parse_backend("onnxruntime")])
        if child := os.fork():
            open("child", "w").write(str(child))
            os.kill(os.getpid(), 9)
        time.sleep(120)
    """
    env = os.environ | {"TMPDIR": str(tmp_path), "GRPC_ENABLE_FORK_SUPPORT": "0"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=False)
    child = int((tmp_path / "child").read_text())
    try:
        wait_for(lambda: [*processes_using(tmp_path)] == [child], seconds=30)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_bad_model_costs_a_suite_only_its_own_case(lockstep, dense, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(dense.read_bytes()[:100])
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "export.tar.gz").write_text("no archive")
    graph = Graph()
    graph.output(graph.Reshape(graph.input("x", 4), graph.input("shape", 1, dtype="int64")))
    graph.save(tmp_path / "needs-inputs.onnx")
    models = ["cut.onnx", "pointer.onnx", "export.tar.gz", "needs-inputs.onnx", "ops:nope", "dense.onnx"]
    outcome = lockstep(*write_suite(tmp_path, *models))
    assert outcome.code == 2
    assert [case["verdict"] for case in outcome.report["cases"]] == ["incomplete"] * 5 + ["agree"]
    assert all(
        cause in outcome.text for cause in ("truncated", "Git LFS", "no archive", "cannot be random", "ops:nope")
    )
    assert lockstep("report", "out", "--format", "junit").stdout.count("<error ") == 5


def test_resume_repeats_a_case_whose_service_was_killed(lockstep, dense, tmp_path):
    suite, scratch = write_suite(tmp_path, dense, dense), tmp_path / "scratch"
    scratch.mkdir()
    process = lockstep.start(*suite, env={"TMPDIR": scratch})
    next(line for line in process.stderr if line.startswith("Running case 1"))
    [service] = (pid for pid, line in processes_using(scratch).items() if "--engine" in line and "faulty" in line)
    os.kill(service, signal.SIGKILL)
    assert lockstep.finish(process).report["cases"][1]["results"][1]["status"] == "crashed"
    assert_all_agree(outcome := lockstep(*suite, "--resume"))
    assert [line for line in outcome.stderr.splitlines() if "Running" in line] == ["Running case 1"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_suite_that_ended_beside_an_earlier_report_resumes_with_its_outputs(lockstep, dense, tmp_path, number):
    lockstep.run(dense, "onnxruntime")
    suite = [*write_suite(tmp_path, dense, dense), "--save-outputs"]
    process = lockstep.start(*suite)
    next(line for line in process.stderr if line.startswith("Running case 1"))
    process.send_signal(number)
    lockstep.finish(process)
    assert_all_agree(outcome := lockstep(*suite, "--resume"))
    assert "Running case 0" not in outcome.stderr
    saved = {result["outputs_file"] for case in outcome.report["cases"] for result in case["results"]}
    found = {str(path.relative_to(outcome.folder)) for path in outcome.folder.glob("*/*")}
    assert len(saved) == 4
    assert found == saved
