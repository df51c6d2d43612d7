"""The Python interface, and the examples in its page of the manual."""

import re
import subprocess
import sys

import numpy as np
import pytest

import lockstep
from support import ROOT

PAGE = ROOT / "docs" / "guides" / "python.md"
QUICK = {"iterations": 1, "launcher": "local"}


def test_the_examples_run(dense, tmp_path):
    dense.rename(tmp_path / "model.onnx")
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for name, text in zip(("example.py", "test_example.py"), examples, strict=True):
        (tmp_path / name).write_text(text)
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.fullmatch(r"onnxruntime [\d.e-]+ True\ntvm [\d.e-]+ True\n", done.stdout + done.stderr)
    subprocess.run([sys.executable, "-m", "pytest", "-q", "test_example.py"], cwd=tmp_path, check=True)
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
