"""The two promises: programs written against a release keep working, and what it stored keeps opening."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from public_surface import surface
from stored_files import pinned
from support import TESTS, assert_all_agree, python_with_torch, read_json, serve


@pytest.fixture
def stored(release, tmp_path):
    """A copy of the release's files, in the folder that `lockstep` runs in."""
    return shutil.copytree(release / "files", tmp_path, dirs_exist_ok=True)


def test_no_command_flag_name_argument_or_field_has_gone(release):
    assert pinned(release, of_msc=False) - set(surface()) == set()


def test_nothing_of_torch_wrapper_has_gone(release):
    today = subprocess.check_output([python_with_torch(), TESTS / "public_surface.py", "msc"], text=True)
    assert pinned(release, of_msc=True) - set(today.splitlines()) == set()


def test_a_client_with_its_stubs_uses_todays_service(release, lockstep, dense):
    command = [sys.executable, TESTS / "released_client.py", release / "stubs", serve(lockstep, "onnxruntime"), dense]
    found = json.loads(subprocess.check_output(command))
    weights = onnx.numpy_helper.to_array(onnx.load(dense).graph.initializer[0])
    np.testing.assert_allclose(found.pop("y"), np.tanh(np.linspace(-1, 1, 32)[None] @ weights), atol=1e-6)
    assert found == {
        "protocol": 1, "samples": [3, 3], "is_profiled": True, "script": "run.py", "transformed": "INVALID_ARGUMENT",
    }  # fmt: skip


def test_its_suite_runs_and_its_report_is_still_a_baseline(stored, lockstep):
    """`compare` refuses reports with different inputs, so this pins every way of making inputs too."""
    assert lockstep("suite", "suite.toml", "--launcher", "local", "--out", "out").code == 0
    before, now = (read_json(stored / name / "report.json")["cases"] for name in ("suite", "out"))
    for old, new in zip(before, now, strict=True):
        assert new["input_set_sha256"][: old["input_sets"]] == old["input_set_sha256"]
    compared = lockstep("compare", "suite", "out", "--json", "--max-slowdown", 1e6)
    entries = json.loads(compared.stdout)["entries"]
    serious = {
        x["kind"] for entry in entries for x in entry["diagnostics"] if x["severity"] in ("finding", "undecided")
    }
    # Speed cannot be compared with that of another CPU.
    is_one_cpu = len({read_json(stored / name / "report.json")["host"]["cpu"] for name in ("suite", "out")}) == 1
    assert (compared.code, serious) == ((0, set()) if is_one_cpu else (3, {"open_speed_gate"})), compared
    assert {entry["outputs"] for entry in entries} <= {"identical", "agree"}


@pytest.mark.parametrize("export", ["compress/export", "compressed.zip"])
def test_an_export_of_compress_gives_its_golden_outputs(stored, lockstep, export):
    outcome = lockstep.run(export)
    assert_all_agree(outcome)
    assert outcome.case["reference"] == "expected"


def test_an_exported_library_gives_the_outputs_that_were_saved(stored, lockstep):
    export = "export/tvm_mcpu=x86-64"
    flags = ["--inputs", f"{export}/inputs.npz", "--expected", "run/outputs/1-1-onnxruntime.npz"]
    assert_all_agree(lockstep.run(f"{export}/model.so", flags=flags))


def test_each_of_its_exports_stands_in_for_the_model(stored, lockstep):
    folders = {path.name.partition("_")[0]: path.name for path in (stored / "export").iterdir()}
    backends = [f"{engine}:model='export/{folder}'" for engine, folder in folders.items()]
    flags = ["--inputs", "export/pytorch/inputs.npz"]
    assert_all_agree(lockstep.run("net.onnx", "onnxruntime", *backends, flags=flags))
