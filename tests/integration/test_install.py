"""Lockstep as a new user meets it: installed elsewhere, extended, and in CI."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from support import ROOT, TESTS, Graph, assert_all_agree, wait_for, workers_using

EXAMPLE = {"LOCKSTEP_ENGINE_PATH": ROOT / "examples" / "engines"}


def test_the_example_engine_runs_and_conforms(lockstep, launcher):
    outcome = lockstep.run("ops:softmax", "onnxruntime", "reference", launcher=launcher, env=EXAMPLE)
    assert_all_agree(outcome)
    outcome = lockstep("conformance", "-b", "reference", "--op", "Softmax", "--launcher", launcher, env=EXAMPLE)
    assert outcome.code == 0, outcome
    assert re.search(r"Softmax \d+ right", outcome.text), outcome


def test_the_ci_recipe_passes_the_same_model_and_fails_another(tmp_path):
    workflow = yaml.safe_load((ROOT / "examples" / "regression-gate.yml").read_text())
    assert not re.search(r"\b(vars|secrets)\.", str(workflow)), "a pull request from a fork gets neither"
    every_step = [step for job in workflow["jobs"].values() for step in job["steps"]]
    saved, restored = (step["with"] for step in every_step if "actions/cache" in step.get("uses", ""))
    assert saved == restored
    steps = {step.get("name"): step.get("run") for step in every_step}
    env = os.environ | workflow["env"] | {"GITHUB_STEP_SUMMARY": "summary.md"}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    subprocess.run(["sh", "-c", steps["Install the engine"]], cwd=tmp_path, env=env, check=True)
    for seed, code in ((0, 0), (1, 1)):
        for side in ("old", "new"):
            graph, path = Graph(seed=seed * (side == "new")), tmp_path / side / env["MODEL"]
            graph.output(graph.MatMul(graph.input("x", 1, 8), graph.weights(8, 8)))
            path.parent.mkdir(parents=True, exist_ok=True)
            graph.save(path)
        # No timing is judged here.
        gate = f"{steps['Gate']} --iterations 2 --max-slowdown 1000000"
        assert subprocess.run(["sh", "-c", gate], cwd=tmp_path, env=env, check=False).returncode == code
    subprocess.run(["sh", "-c", steps["Summary"]], cwd=tmp_path, env=env, check=True)
    assert "the outputs differ" in (tmp_path / "summary.md").read_text()


def test_an_engine_with_no_build_for_the_platform_is_unavailable_and_the_rest_run(lockstep, dense, tmp_path):
    shutil.copytree(TESTS / "engines" / "faulty", folder := tmp_path / "engines" / "megengine")
    manifest = (folder / "engine.toml").read_text()
    (folder / "engine.toml").write_text(f'order = 4\nplatforms = ["osx-ppc"]\n{manifest}')
    outcome = lockstep.run(dense, env={"LOCKSTEP_ENGINE_PATH": folder.parent})
    assert outcome.code == 0
    assert outcome.statuses == ["ok", "ok", "ok", "ok", "unavailable"]
    assert re.search("megengine has no build for linux-.*, only for osx-ppc", outcome.results["megengine"]["message"])


def test_the_shell_completes_commands_and_flags(tmp_path):
    def completions(*words):
        env = {"_LOCKSTEP_COMPLETE": "complete_bash", "COMP_WORDS": " ".join(words), "COMP_CWORD": str(len(words) - 1)}
        command = Path(sys.executable).with_name("lockstep")
        return subprocess.run([command], env=env, capture_output=True, text=True, check=False).stdout.split()

    assert completions("lockstep", "comp") == ["compress", "compare"]
    assert completions("lockstep", "suite", "--sch") == ["--scheduler"]


def test_a_worker_has_its_telemetry_off_and_only_the_variables_that_may_pass(lockstep, dense, tmp_path):
    (tmp_path / "scratch").mkdir()
    env = {"TMPDIR": tmp_path / "scratch", "ORT_DISABLE_TELEMETRY": 0, "LOCKSTEP_WORKER_ENV": "MINE"}
    env |= dict.fromkeys(["MALLOC_TRIM_THRESHOLD_", "DNNL_MAX_CPU_ISA", "MINE", "CUDA_DEVICE_ORDER"], 1)
    lockstep.start("run", dense, "-b", "faulty:fault=hang", "--launcher", "local", env=env)
    [worker] = wait_for(lambda: workers_using(env["TMPDIR"]))
    variables = Path(f"/proc/{worker}/environ").read_text().split("\0")
    assert {name for name in env if f"{name}=1" in variables} == {"ORT_DISABLE_TELEMETRY", "MINE", "CUDA_DEVICE_ORDER"}
