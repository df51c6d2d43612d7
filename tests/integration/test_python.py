"""The Python interface, and the examples in its page of the manual."""

import re
import subprocess
import sys

import numpy as np
import pytest

import lockstep
from support import ROOT, Graph

PAGE = ROOT / "docs" / "guides" / "python.md"
QUICK = {"iterations": 1, "launcher": "local"}


def test_the_examples_run(dense, tmp_path):
    dense.rename(tmp_path / "model.onnx")
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for name, text in zip(("example.py", "test_example.py", "suite_example.py"), examples, strict=True):
        (tmp_path / name).write_text(text)
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.fullmatch(r"onnxruntime [\d.e-]+ True\ntvm [\d.e-]+ True\n", done.stdout + done.stderr)
    subprocess.run([sys.executable, "-m", "pytest", "-q", "test_example.py"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([sys.executable, "suite_example.py"], cwd=tmp_path, text=True)
    assert re.fullmatch(r"model batch=1 [\d.e-]+\nmodel batch=4 [\d.e-]+\n", printed)
    assert not (tmp_path / "lockstep-results").exists()


@pytest.mark.parametrize(
    ("backends", "message"),
    [
        (["onnxruntime", "faulty:fault=negate"], "output 'y': rel_rms 2 is above"),
        (["onnxruntime", "onnxruntime", "faulty:fault=refuse"], "unsupported: planted"),
        (["onnxruntime"], "nothing to compare with"),
    ],
)
def test_assert_agree_says_why_not(dense, backends, message):
    report = lockstep.run(dense, backends, **QUICK)
    with pytest.raises(AssertionError, match=message):
        lockstep.assert_agree(report)


def test_arrays_in_memory_and_a_folder_for_the_report(dense, tmp_path):
    zeros = np.zeros((3, 32), np.float32)
    report = lockstep.run(
        dense, ["onnxruntime"], inputs=zeros, expected={"y": zeros[:, :16]}, out=tmp_path / "out", **QUICK
    )
    lockstep.assert_agree(report)
    assert lockstep.Report.model_validate_json((tmp_path / "out" / "report.json").read_text()) == report
    with pytest.raises(lockstep.UsageError, match="It takes 'x'"):
        lockstep.run(dense, ["onnxruntime"], inputs={"z": zeros}, **QUICK)


@pytest.fixture
def labelled(tmp_path):
    """The arguments for a model that passes its scores on, and for four samples of which it gets three right."""
    g = Graph()
    g.output(g.input("x", "batch", 3), name="y")
    np.savez(tmp_path / "data.npz", x=np.eye(3, dtype=np.float32)[[0, 1, 2, 0]])
    np.save(tmp_path / "labels.npy", [0, 1, 2, 2])
    files = {"model": g.save(tmp_path / "m.onnx"), "inputs": tmp_path / "data.npz", "labels": tmp_path / "labels.npy"}
    return {"backends": ["onnxruntime"], **files, **QUICK}


def test_a_metric_stands_in_for_top1(labelled, tmp_path):
    (tmp_path / "own.py").write_text("def right(scores, labels):\n    return (scores.argmax(1) == labels).sum()\n")
    [case] = lockstep.run(**labelled, metric=f"{tmp_path / 'own.py'}:right").cases
    assert case.metric == "right"
    assert case.results[0].accuracy.metric == 3


@pytest.mark.parametrize(
    ("least", "code", "findings"),
    [(0.75, 0, []), ("76%", 1, ["onnxruntime: its top-1 of 75.00% is below --min-accuracy 76.00%"])],
)
def test_min_accuracy_is_a_gate(labelled, least, code, findings):
    report = lockstep.run(**labelled, min_accuracy=least)
    assert report.cases[0].results[0].accuracy.top1 == 0.75
    assert report.cases[0].findings == findings
    assert report.exit_code == code


def test_unordered_accepts_rows_in_another_order(tmp_path):
    g = Graph()
    g.output(g.input("x", 9), name="y")
    arguments = (g.save(tmp_path / "m.onnx"), ["onnxruntime", "faulty:fault=reverse"])
    with pytest.raises(AssertionError, match="same rows in another order"):
        lockstep.assert_agree(lockstep.run(*arguments, **QUICK))
    lockstep.assert_agree(lockstep.run(*arguments, unordered=["y"], **QUICK))


def test_max_slowdown_is_a_gate(dense):
    arguments = (dense, ["old=faulty:sleep-ms=2", "new=faulty:sleep-ms=40"])
    timing = {"iterations": 12, "warmup": 0, "launcher": "local"}
    report = lockstep.run(*arguments, max_slowdown=50, **timing)
    assert report.exit_code == 1
    assert report.cases[0].verdict == "agree"
    [finding] = report.cases[0].findings
    assert finding.endswith("times as long as old, beyond --max-slowdown 50")
    assert lockstep.run(*arguments, max_slowdown=100_000, **timing).exit_code == 0


def test_a_suite_writes_its_report_and_resumes_from_it(dense, tmp_path):
    def run(batch_sizes, **options):
        (tmp_path / "suite.toml").write_text(f'[[models]]\nmodel = "{dense.name}"\nbatch_size = {batch_sizes}')
        return lockstep.suite(tmp_path / "suite.toml", ["onnxruntime"], out=tmp_path / "out", **QUICK, **options)

    def stored():
        return lockstep.Report.model_validate_json((tmp_path / "out" / "report.json").read_text())

    first = run([1, 2])
    assert first.exit_code == 0
    assert [case.name for case in first.cases] == ["dense batch=1", "dense batch=2"]
    assert stored() == first

    resumed = run([1, 3], resume=True)
    assert resumed.exit_code == 0
    assert [case.name for case in resumed.cases] == ["dense batch=1", "dense batch=3"]
    assert resumed.cases[0].results[0].rounds == first.cases[0].results[0].rounds
    assert resumed.cases[1].results[0].status == "ok"
    assert stored() == resumed
