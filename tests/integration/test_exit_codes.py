"""Every way of ending has its own exit code, and none but a fault of ours gives a traceback."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

from lockstep._onnx.model import load_model
from lockstep._onnx.precision import precision_of
from support import SAMPLES, assert_all_agree

COMMAND = [sys.executable, "-m", "lockstep"]
ODD = os.fsdecode(b"caf\xe9")


@pytest.mark.parametrize(
    "code", ["sys.exit(0)\ndef f(outputs, labels): return 1", "def f(outputs, labels): sys.exit()"]
)
def test_a_metric_cannot_choose_the_exit_code(lockstep, dense, tmp_path, code):
    (tmp_path / "m.py").write_text(f"import sys\n{code}\n")
    np.savez(tmp_path / "rows.npz", x=np.ones((2, 32), np.float32), labels=[0, 1])
    outcome = lockstep.run(dense, "onnxruntime", flags=["--inputs", "rows.npz", "--metric", "m.py:f"])
    assert outcome.code == 2, outcome
    assert "it calls sys.exit" in outcome.text, outcome


def test_what_a_metric_prints_stays_out_of_the_json(lockstep, dense, tmp_path):
    (tmp_path / "m.py").write_text("def f(outputs, labels):\n    print('scoring')\n    return 7\n")
    np.savez(tmp_path / "rows.npz", x=np.ones((2, 32), np.float32), labels=[0, 1])
    outcome = lockstep.run(dense, "onnxruntime", flags=["--inputs", "rows.npz", "--metric", "m.py:f", "--json"])
    assert json.loads(outcome.stdout)["cases"][0]["results"][0]["accuracy"]["metric"] == 7


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("--help", 0),
        ("report --schema", 0),
        (f"report {SAMPLES / 'report-1.json'}", 0),
        ("run dense.onnx -b onnxruntime -b faulty --launcher local --iterations 1 --out out", 0),
        ("run dense.onnx -b onnxruntime -b faulty:fault=negate --launcher local --iterations 1 --out out", 1),
        ("run absent.onnx", 2),
    ],
)
def test_a_closed_pipe_changes_neither_the_exit_code_nor_the_report(dense, tmp_path, arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *arguments.split()], cwd=tmp_path, stdout=writer, stderr=writer, check=False)
    os.close(writer)
    assert done.returncode == code
    assert (tmp_path / "out" / "report.json").exists() == ("--out" in arguments)


def test_a_full_standard_output_is_named():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert subprocess.run([*COMMAND, "run", "absent.onnx"], stderr=full, check=False).returncode == 2
        done = subprocess.run([*COMMAND, "backends"], stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 2, done.stderr
    assert done.stderr.count("\n") == 1, done.stderr
    assert "standard output" in done.stderr, done.stderr


@pytest.mark.parametrize("module", ["typer", "rich", "numpy", "grpc", "onnx"])
def test_ctrl_c_during_any_import_gives_no_traceback(dense, tmp_path, module):
    command = [sys.executable, "-X", "importtime", "-m", "lockstep", "run", dense, "-b", "faulty:fault=hang"]
    command += ["--launcher", "local", "--timeout", "5"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if re.search(rf"\| +{module}\.", line))
        time.sleep(0.002)
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130, rest[-2000:]
    assert "Traceback" not in rest, rest[-2000:]


@pytest.mark.parametrize("code", ["import runpy; runpy.run_module('lockstep', run_name='__main__')", "lockstep.run"])
def test_windows_is_told_what_is_supported(code):
    script = f"import lockstep, sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; {code}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.stderr.splitlines()[-1].endswith("Lockstep runs on Linux, which includes WSL 2")
    assert code == "lockstep.run" or (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_paths_that_are_not_utf_8_work(lockstep, dense, tmp_path, launcher):
    (tmp_path / ODD).mkdir()
    model = dense.rename(tmp_path / ODD / f"{ODD}.onnx")
    np.savez(tmp_path / ODD / f"{ODD}.npz", x=np.ones((1, 32), np.float32))
    flags = ["--inputs", f"{ODD}/{ODD}.npz", "--export", f"{ODD}/export", "--save-outputs"]
    outcome = lockstep.run(model, "onnxruntime", f"{ODD}=onnxruntime", flags=flags, launcher=launcher, out=f"{ODD}/out")
    assert_all_agree(outcome)
    assert outcome.case["name"] == r"caf\xe9"
    assert lockstep("compare", outcome.folder, outcome.folder).code == 0


@pytest.mark.parametrize(
    ("name", "code"), [(b"\x01x", 2), (b"\x01y", 2), (b"\x0dMatMul_0_out0", 0), (b"\x06Tanh_1", 0)]
)
def test_a_name_that_is_not_utf_8_is_refused_only_where_it_is_needed(lockstep, dense, name, code):
    data = dense.read_bytes()
    for tag in (b"\n", b"\x12", b"\x1a"):
        data = data.replace(tag + name + b"\x12", tag + name[:-1] + b"\xe9\x12", 2) if len(name) == 2 else data
    dense.write_bytes(data if len(name) == 2 else data.replace(name, name[:-1] + b"\xe9"))
    outcome = lockstep.run(dense, "onnxruntime")
    assert outcome.code == code, outcome
    assert ("is not UTF-8" in outcome.text) == bool(code), outcome
    located = lockstep.run(dense, "onnxruntime", "onnxruntime", command="locate")
    assert located.code == 2, located
    assert "is not UTF-8" in located.text, located


def test_an_attribute_by_reference_has_the_callers_value(lockstep, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "own" : 1]>
        graph (float[4] x) => (float[4] y) { y = own.Round <to = 10> (x) }
        <domain: "own", opset_import: ["" : 18]>
        Round <to> (x) => (y) { half = Cast <to: int = @to> (x)  y = Cast <to = 1> (half) }
    """)
    onnx.save(model, tmp_path / "m.onnx")
    model = load_model(tmp_path / "m.onnx")
    assert precision_of(model.graph, model.outputs[0]) == "float16"
    assert_all_agree(lockstep.run("m.onnx", "onnxruntime", "onnxruntime:optimize=false"))


@pytest.mark.parametrize(("place", "code"), [("input", 2), ("output", 3), ("weights", 3)])
def test_an_element_type_from_a_later_onnx(lockstep, dense, place, code):
    model = onnx.load(dense)
    if place == "weights":
        model.graph.initializer[0].data_type = 99
    else:
        getattr(model.graph, place)[0].type.tensor_type.elem_type = 99
    onnx.save(model, dense)
    outcome = lockstep.run(dense, "onnxruntime", "onnxruntime", command="locate")
    assert "Traceback" not in outcome.stderr, outcome
    assert outcome.code in (code, 1), outcome
    assert "99" in outcome.text, outcome


@pytest.mark.parametrize(
    "change", [b'name = "x"\n%s', b"# caf\xe9\n%s", b"order = 'first'\n%s", b"%s\nneeds = ['nothing']", b"[[%s"]
)
def test_a_malformed_engine_toml_is_named(lockstep, tmp_path, change):
    (tmp_path / "odd").mkdir()
    (tmp_path / "odd" / "engine.toml").write_bytes(
        change % (SAMPLES.parent / "engines/faulty/engine.toml").read_bytes()
    )
    outcome = lockstep("backends", env={"LOCKSTEP_ENGINE_PATH": tmp_path})
    assert outcome.code == 2, outcome
    assert outcome.stderr.count("\n") == 1, outcome
    assert "odd/engine.toml" in outcome.stderr, outcome
