"""The cache, when runs are killed, overlap or outgrow it."""

import os
import subprocess
import sys

import pytest

from lockstep._base.cache import cache_root, release_cache, staging_root
from lockstep._runtime.environments import die_with_parent
from support import Graph, assert_all_agree, engine_python, processes_using, wait_for


@pytest.fixture
def own_cache(tmp_path):
    """Empty, but for the environments and packages, which take minutes."""
    for engine in ("onnxruntime", "tvm"):
        engine_python(engine)
    (tmp_path / "cache").mkdir()
    for name in ("environments", "packages"):
        (tmp_path / "cache" / name).symlink_to(cache_root() / name)
    (tmp_path / "cache" / "engines").mkdir()
    for engine in (cache_root() / "engines").glob("*/bytecode"):
        (tmp_path / "cache" / "engines" / engine.parent.name).mkdir()
        (tmp_path / "cache" / "engines" / engine.parent.name / "bytecode").symlink_to(engine)
    return tmp_path / "cache"


def test_two_runs_fill_one_cache_and_a_third_mends_what_was_cut_short(lockstep, own_cache):
    env = {"LOCKSTEP_CACHE": own_cache}
    flags = ["-b", "onnxruntime", "-b", "tvm", "--iterations", 1, "--batch-size", 1, "--launcher=local"]
    both = {out: lockstep.start("run", "ops:softmax", *flags, "--out", out, env=env) for out in ("a", "b")}
    for out, process in both.items():
        assert_all_agree(lockstep.finish(process, out))
    [library], [model] = own_cache.glob("engines/*/compiled/*/*/model.so"), own_cache.glob("models/*/model.onnx")
    for path in (library, model):
        os.truncate(path, path.stat().st_size // 2)
    assert_all_agree(outcome := lockstep("run", "ops:softmax", *flags, "--out", "out", env=env))
    assert outcome.results["tvm"]["compile_cached"] is False


@pytest.mark.docker
def test_two_runs_share_the_containers_cache(lockstep, docker_client, tmp_path):
    graph = Graph(seed=None)
    graph.output(graph.MatMul(graph.input("x", 2, 8), graph.weights(8, 8)))
    flags = [graph.save(tmp_path / "m.onnx"), "-b", "onnxruntime", "-b", "tvm", "--iterations", 1, "--launcher=docker"]
    for out, process in {out: lockstep.start("run", *flags, "--out", out) for out in ("a", "b")}.items():
        assert_all_agree(lockstep.finish(process, out))


@pytest.mark.full
def test_an_environment_whose_build_was_killed_is_built_again(lockstep, own_cache, dense, tmp_path):
    (own_cache / "environments").unlink()
    (tmp_path / "scratch").mkdir()
    env = {"LOCKSTEP_CACHE": own_cache, "TMPDIR": tmp_path / "scratch"}
    process = lockstep.start("run", dense, "-b", "onnxruntime", "--launcher", "local", env=env)
    wait_for(lambda: len(processes_using(tmp_path / "scratch")) > 1)
    process.kill()
    wait_for(lambda: not processes_using(tmp_path / "scratch"), seconds=2)
    [environment] = (own_cache / "environments").iterdir()
    assert not (environment / ".complete").exists()
    assert lockstep.run(dense, "onnxruntime", env=env).statuses == ["ok"]


@pytest.mark.parametrize("is_parent", [True, False])
def test_an_installer_does_not_start_once_its_run_has_gone(tmp_path, is_parent):
    parent = os.getpid() if is_parent else os.getppid()
    command = [sys.executable, "-I", "-S", die_with_parent.__file__, str(parent), "/bin/sh", "-c", ": > started"]
    subprocess.run(command, cwd=tmp_path, check=False)
    assert (tmp_path / "started").exists() == is_parent


def test_a_service_keeps_its_compiled_code_within_the_limit(lockstep, own_cache, tmp_path):
    for seed in range(2):
        graph = Graph(seed=seed)
        graph.output(graph.MatMul(graph.input("x", 1, 512), graph.weights(512, 512)))
        env = {"LOCKSTEP_CACHE": own_cache, "LOCKSTEP_CACHE_GB": 0.0015}
        assert lockstep.run(graph.save(tmp_path / "m.onnx"), "tvm", env=env).code == 0
    assert len([*own_cache.glob("engines/*/compiled/*")]) == 1
    assert lockstep.run(tmp_path / "m.onnx", "tvm", env=env).results["tvm"]["compile_cached"]


def test_what_a_killed_run_was_staging_goes_with_the_next(this_process_cache):
    script = "import os, lockstep._base.cache as c; (c.staging_root() / 'lockstep-left').mkdir(); os._exit(1)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 1
    assert (staging_root() / "lockstep-left").exists()
    release_cache()
    assert not [*(this_process_cache / "staging").iterdir()]
