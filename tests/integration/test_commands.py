import json

import pytest

from support import ENGINES


def test_backends_lists_engines_and_options(lockstep):
    listed = {engine["name"]: engine for engine in json.loads(lockstep("backends", "--json").stdout)}
    assert all("stock" in listed[engine]["options"] for engine in ENGINES if engine != "tvm-lockstep")
    assert "nchw88" in lockstep("backends").stdout


def test_doctor_fails_on_a_cache_that_cannot_be_written(lockstep, dense):
    assert lockstep("doctor").code == 0
    outcome = lockstep("doctor", env={"LOCKSTEP_CACHE": dense / "cache"})
    assert outcome.code == 1
    assert "set LOCKSTEP_CACHE" in outcome.text


def test_clean_removes_only_what_it_made(lockstep, tmp_path):
    cache = tmp_path / "cache"
    for name in ("engines", "environments", "holiday photos"):
        (cache / name).mkdir(parents=True)
    lockstep("clean", env={"LOCKSTEP_CACHE": cache})
    assert sorted(path.name for path in cache.iterdir()) == ["environments", "holiday photos"]
    lockstep("clean", "--all", "--launcher", "local", env={"LOCKSTEP_CACHE": cache})
    assert [path.name for path in cache.iterdir()] == ["holiday photos"]


def test_offline_the_generated_cases_run_and_the_rest_are_skipped(lockstep, tmp_path, closed_address):
    (tmp_path / "s.toml").write_text("[[models]]\nmodel = 'hf:some/model'\n[[models]]\nmodel = 'ops:matmul'")
    outcome = lockstep.run(
        "s.toml", "onnxruntime", "onnxruntime:stock", command="suite", env={"HF_ENDPOINT": closed_address}
    )
    skipped, matmul = outcome.report["cases"]
    assert outcome.code == 3
    assert skipped["verdict"] == "skipped"
    assert matmul["verdict"] == "agree"
    assert "cannot download some/model" in outcome.text
    result = matmul["results"][0]
    assert result["gflops"] == pytest.approx(2 * 128 * 768 * 768 / result["latency_ms"]["median"] / 1e6)


def test_an_environment_that_cannot_be_built_is_unavailable_and_leaves_nothing(
    lockstep, dense, tmp_path, closed_address
):
    env = {"LOCKSTEP_CACHE": tmp_path / "cache", "LOCKSTEP_CONDA_CHANNEL": closed_address}
    outcome = lockstep.run(dense, "onnxruntime", env=env)
    assert outcome.code == 3
    assert outcome.statuses == ["unavailable"]
    assert "cannot install onnxruntime" in outcome.text
    assert list((tmp_path / "cache/environments").iterdir()) == []
