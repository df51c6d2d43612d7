"""The two promises: programs written against a release keep working, and what it stored keeps opening."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from lockstep._render.html import to_html
from lockstep._render.text_forms import to_csv, to_junit, to_markdown
from lockstep._schema.bisection import Bisection
from lockstep._schema.comparison import Comparison
from lockstep._schema.conformance import Conformance
from lockstep._schema.files import read_report, report_json
from lockstep._schema.report import Location
from lockstep._schema.tuning_records import read_records
from public_surface import surface
from support import assert_all_agree, holds, python_with_torch, read_json, serve

TESTS = Path(__file__).parent


@pytest.fixture(params=sorted((TESTS / "released").glob("*/")), ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path):
    """A copy of the release's files, in the folder that `lockstep` runs in."""
    return shutil.copytree(release / "files", tmp_path, dirs_exist_ok=True)


def pinned(release, *, of_msc):
    return {x for x in (release / "surface.txt").read_text().splitlines() if x.startswith("lockstep_msc") == of_msc}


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


@pytest.mark.parametrize("command", ["run", "suite", "bisect", "locate", "compress", "log"])
def test_its_reports_open_whole_and_take_every_form(release, command):
    report = read_report(release / "files" / command)
    assert holds(json.loads(report_json(report)), read_json(release / "files" / command / "report.json"))
    assert all(form(report) for form in (to_html, to_markdown, to_csv, to_junit))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("bisect/bisect.json", Bisection),
        ("locate/locate.json", Location),
        ("conformance/conformance.json", Conformance),
        ("compare.json", Comparison),
    ],
)
def test_the_other_results_open_whole(release, name, kind):
    found = read_json(release / "files" / name)
    assert holds(kind.model_validate(found).model_dump(mode="json"), found)


def test_its_tuning_records_open_whole(release):
    path = release / "files" / "records.jsonl"
    today = [record.model_dump(mode="json") for record in read_records(path)]
    assert holds(today, [*map(json.loads, path.read_text().splitlines())])


def test_its_suite_runs_and_its_report_is_still_a_baseline(stored, lockstep):
    """`compare` refuses reports with different inputs, so this pins every way of making inputs too."""
    assert lockstep("suite", "suite.toml", "--launcher", "local", "--out", "out").code == 0
    before, now = (read_json(stored / name / "report.json")["cases"] for name in ("suite", "out"))
    assert [case["input_set_sha256"][:3] for case in now] == [case["input_set_sha256"] for case in before]
    compared = lockstep("compare", "suite", "out", "--json", "--max-slowdown", 1e6)
    assert compared.code == 0, compared
    assert {entry["outputs"] for entry in json.loads(compared.stdout)["entries"]} <= {"identical", "agree"}


@pytest.mark.parametrize("export", ["compress/export", "compressed.zip"])
def test_an_export_of_compress_gives_its_golden_outputs(stored, lockstep, export):
    outcome = lockstep.run(export)
    assert_all_agree(outcome)
    assert outcome.case["reference"] == "expected"


def test_an_exported_library_gives_the_outputs_that_were_saved(stored, lockstep):
    export = "export/tvm_mcpu=x86-64"
    flags = ["--inputs", f"{export}/inputs.npz", "--expected", "run/outputs/1-1-onnxruntime.npz"]
    assert_all_agree(lockstep.run(f"{export}/model.so", flags=flags))
