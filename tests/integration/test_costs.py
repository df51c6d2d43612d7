"""Tests what an upgrade can break besides the outputs and the speed, and the gates against a stored report."""

import json
import shutil
import subprocess

import pytest

from engine_repository import WRONG, build_command, make_repository
from support import read_json


def kinds(outcome):
    return {one["kind"] for one in outcome.case["diagnostics"] if one["severity"] in ("finding", "undecided")}


def test_steady_growth_is_a_finding_and_a_cache_that_fills_is_not(lockstep, dense):
    backends = "cache=faulty:keeps-kb=256,keeps-last=40", "leak=faulty:keeps-kb=256", "onnxruntime"
    found = lockstep.run(dense, *backends, iterations=12, flags=["--quick"])
    assert (found.code, kinds(found)) == (1, {"leak"}), found
    assert [one["leak_mb_per_call"] for one in found.case["results"]] == [None, pytest.approx(0.25, rel=0.1), None]
    assert "the memory of leak grows steadily, by 0.25" in found.text


def test_an_engine_gains_nothing_from_remembering_its_last_inputs(lockstep, dense):
    found = lockstep.run(dense, "faulty:remembers,sleep-ms=5", iterations=12)
    assert found.code == 0, found
    assert found.case["results"][0]["latency_ms"]["median"] >= 5


def test_the_gates_on_memory_and_load_time(lockstep, dense):
    backends = "old=faulty:load-ms=50", "fat=faulty:load-ms=50,ballast-mb=40", "slow=faulty:load-ms=400"
    flags = ["--max-memory-rise", "20", "--max-load-rise", "200", "--quick", "--max-time", "1"]
    found = lockstep.run(dense, *backends, iterations=4, flags=flags)
    failed = [(x["backends"], x["facts"]["cost"]) for x in found.case["diagnostics"] if x["kind"] == "cost_rise"]
    assert (found.code, kinds(found)) == (1, {"cost_rise"}), found
    assert failed == [(["fat"], "peak memory"), (["slow"], "load time")]
    assert len(found.results["slow"]["cold_loads_s"]) >= 3
    assert "against the first" in found.text


def test_compare_shows_both_and_gates_them_when_asked(lockstep, dense):
    lockstep.run(dense, "mine=faulty", iterations=4, out="old")
    lockstep.run(dense, "mine=faulty:ballast-mb=40,load-ms=1000", iterations=4, out="new")
    [entry] = json.loads(lockstep("compare", "old", "new", "--json").stdout)["entries"]
    assert entry["memory"]["low"] > 1.2
    assert entry["load"]["low"] > 1.2
    for flag, words in (("--max-memory-rise", "the peak memory of"), ("--max-load-rise", "the load time of")):
        assert words in lockstep("compare", "old", "new", flag, "20").text
        assert words not in lockstep("compare", "new", "old", flag, "20").text


def test_against_times_each_backend_beside_its_own_old_one(lockstep, dense):
    lockstep.run(dense, "onnxruntime", "mine=faulty:sleep-ms=2", out="old")
    flags = ["--against", "old", "--quick"]
    found = lockstep.run(dense, "mine=faulty:sleep-ms=8", "onnxruntime", iterations=40, flags=flags)
    assert [*found.results] == ["mine", "onnxruntime", "old-mine", "old-onnxruntime"]
    assert found.results["old-mine"]["options"] == {"sleep-ms": "2"}
    assert found.results["old-onnxruntime"]["backend"].startswith("onnxruntime@1.")
    assert found.results["mine"]["vs_baseline"]["verdict"] == "slower"
    assert found.code == 1, found
    assert "times as long as old-mine, its baseline" in found.text
    assert "vanished" not in lockstep("compare", "out", "old").text


def test_against_cannot_vouch_for_another_model_or_a_new_backend(lockstep, dense, tmp_path):
    lockstep.run(dense, "onnxruntime", out="old")
    report = read_json(tmp_path / "old/report.json")
    report["cases"][0]["results"][0]["model_sha256"] = "0" * 64
    (tmp_path / "changed.json").write_text(json.dumps(report))
    flags = ["--against", "changed.json", "--max-memory-rise", "50", "--quick"]
    found = lockstep.run(dense, "onnxruntime", "faulty", flags=flags)
    assert (found.code, kinds(found)) == (3, {"other_baseline", "ungated"}), found
    refused = lockstep.run(dense, "faulty", flags=["--against", "old"])
    assert (refused.code, "no backend has a baseline" in refused.text) == (2, True), refused


def test_against_finds_a_wheel_that_has_since_been_rebuilt(lockstep, dense, tmp_path):
    make_repository(engine := tmp_path / "engine", 1, {})
    backend = "mine=reference:wheel=engine/dist/lockstep_reference-0.1.0-py3-none-any.whl"
    subprocess.run(["/bin/sh", "-c", build_command(tmp_path / "log")], cwd=engine, check=True)
    assert lockstep.run(dense, backend, out="old").code == 0
    shutil.rmtree(engine / "dist")
    (engine / "adapter.py").write_text((engine / "adapter.py").read_text().replace(*WRONG))
    subprocess.run(["/bin/sh", "-c", build_command(tmp_path / "log")], cwd=engine, check=True)
    found = lockstep.run(dense, flags=["--against", "old", "--quick"])
    assert (found.code, found.case["summary"]) == (1, "old-mine differs from mine"), found


def test_against_cannot_vouch_for_an_engine_whose_code_has_changed(lockstep, dense, tmp_path):
    make_repository(engine := tmp_path / "engines/reference", 1, {})
    env = {"LOCKSTEP_ENGINE_PATH": engine.parent}
    assert lockstep.run(dense, "reference", out="old", env=env).code == 0
    (engine / "adapter.py").write_text((engine / "adapter.py").read_text().replace(*WRONG))
    found = lockstep.run(dense, flags=["--against", "old", "--quick"], env=env)
    assert (found.code, "its code has changed" in found.text) == (3, True), found
