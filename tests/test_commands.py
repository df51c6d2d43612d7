import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from lockstep._runtime.environments.indexes import installer_environment
from support import ENGINES


def test_backends_lists_engines_and_options(lockstep):
    listed = {engine["name"]: engine for engine in json.loads(lockstep("backends", "--json").stdout)}
    assert all("stock" in listed[engine]["options"] for engine in ENGINES)
    assert "nchw88" in lockstep("backends").stdout


def test_doctor_fails_on_a_cache_that_cannot_be_written(lockstep, dense):
    assert lockstep("doctor").code == 0
    outcome = lockstep("doctor", env={"LOCKSTEP_CACHE": dense / "cache"})
    assert (outcome.code, "set LOCKSTEP_CACHE" in outcome.text) == (1, True)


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
    assert (outcome.code, skipped["verdict"], matmul["verdict"]) == (0, "skipped", "agree")
    assert "cannot download some/model" in outcome.text
    result = matmul["results"][0]
    assert result["gflops"] == pytest.approx(2 * 128 * 768 * 768 / result["latency_ms"]["median"] / 1e6)


def test_an_environment_that_cannot_be_built_is_unavailable_and_leaves_nothing(
    lockstep, dense, tmp_path, closed_address
):
    env = {"LOCKSTEP_CACHE": tmp_path / "cache", "LOCKSTEP_CONDA_CHANNEL": closed_address}
    outcome = lockstep.run(dense, "onnxruntime", env=env)
    assert (outcome.code, outcome.statuses, "cannot install onnxruntime" in outcome.text) == (3, ["unavailable"], True)
    assert list((tmp_path / "cache/environments").iterdir()) == []


def test_pips_index_and_certificate_reach_the_installers(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text("[global]\nindex-url = https://index.invalid/simple\ncert = /company.pem")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    for name in ("PIP_INDEX_URL", "PIP_CERT", "SSL_CERT_FILE", "UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    settings = installer_environment()
    assert (settings["UV_DEFAULT_INDEX"], settings["SSL_CERT_FILE"]) == ("https://index.invalid/simple", "/company.pem")


def test_the_wheel_ships_pins_suites_and_the_dockerfile(tmp_path):
    root = Path(__file__).parents[1]
    command = [
        find_uv_bin(),
        "build",
        "--quiet",
        "--wheel",
        f"--python={sys.executable}",
        f"--out-dir={tmp_path}",
        root,
    ]
    subprocess.run(command, check=True, env=installer_environment())
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert wheel.read("lockstep/_runtime/environments/Dockerfile") == (root / "docker/Dockerfile").read_bytes()
        assert {
            "lockstep/_config/suites/default.toml",
            "lockstep/_render/templates/report.html.jinja",
            "lockstep_proto/benchmark.proto",
            "lockstep_services/engines/tvm/engine.toml",
            "lockstep_services/service.toml",
        } <= set(wheel.namelist())
