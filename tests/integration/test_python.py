"""The Python interface, and the examples in its page of the manual."""

import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import lockstep
from support import CASES, ROOT, Graph, processes_using, wait_for

PAGE = ROOT / "docs" / "guides" / "python.md"
QUICK = {"iterations": 1, "launcher": "local"}


def test_the_examples_run(dense, tmp_path):
    dense.rename(tmp_path / "model.onnx")
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    for name, text in zip(("example.py", "test_example.py"), examples, strict=True):
        (tmp_path / name).write_text(text)
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.fullmatch(
        r"\w+ AGREE .*\nonnxruntime [\d.e-]+ True\ntvm [\d.e-]+ True\n", done.stdout + done.stderr, re.S
    )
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


def test_a_model_in_memory_leaves_no_path_of_its_temporary_file(dense, tmp_path):
    report = lockstep.run(onnx.load(dense), ["onnxruntime", "faulty:fault=negate"], out=tmp_path / "out", **QUICK)
    [case] = report.cases
    assert (case.verdict, case.model, case.locate_command) == ("mismatch", "(in memory)", [])
    assert "staging" not in (tmp_path / "out" / "report.json").read_text()


def test_sentences_with_their_labels_classes_and_tokenizer_in_memory(tmp_path):
    """The model counts each of two words, and the last label is wrong."""
    g = Graph()
    counts = g.Gather(g.constant(np.eye(3, 2, -1, np.float32)), g.input("input_ids", "batch", "length", dtype="int64"))
    g.output(g.ReduceSum(counts, g.constant(np.array([1])), keepdims=0), name="y")
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "bad": 1, "good": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    data = {"inputs": ["a good one", "bad,\nall bad", "good", "so bad"], "tokenizer": tokenizer}
    data |= {"labels": ["2 stars, or more", "1 star", "2 stars, or more", "2 stars, or more"]}
    data |= {"classes": ["1 star", "2 stars, or more"]}
    report = lockstep.run(onnx.load(g.save(tmp_path / "m.onnx")), ["onnxruntime"], **data, **QUICK)
    assert report.cases[0].results[0].accuracy.top1 == 0.75


def test_images_in_memory(tmp_path):
    g = Graph()
    g.output(g.Flatten(g.GlobalAveragePool(g.input("x", 1, 3, 8, 8))), name="y")
    images = [Image.new("RGB", (9, 9), colour) for colour in ("red", "lime", "blue", "red")]
    options = {"inputs": images, "labels": np.array([0, 1, 2, 1]), "mean": 0, "std": 1}
    report = lockstep.run(g.save(tmp_path / "m.onnx"), ["onnxruntime"], **options, **QUICK)
    assert report.cases[0].results[0].accuracy.top1 == 0.75


def test_compare_takes_reports_in_memory(dense):
    old, new = (lockstep.run(dense, [backend], **QUICK) for backend in ("a=faulty", "a=faulty:fault=negate"))
    assert lockstep.compare(old, old).entries[0].outputs == "identical"
    assert (found := lockstep.compare(old, new)).exit_code == 1
    assert "REGRESSION" in repr(found)


def test_locate_and_fuzz_print_nothing_and_write_only_to_out(tmp_path, monkeypatch, capfd):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    model = onnx.load(CASES / "resize-fractional-nearest" / "model.onnx")
    found = lockstep.locate(model, ["onnxruntime", "tvm:stock"], launcher="local")
    assert (found.exit_code, [node.op_type for node in found.nodes]) == (1, ["Resize"])
    assert "Resize" in repr(found)
    search = lockstep.fuzz(["onnxruntime", "b=onnxruntime"], graphs=3, operators=["Relu"], launcher="local")
    assert (search.exit_code, search.graphs) == (0, 3)
    assert "3 graphs" in repr(search)
    assert capfd.readouterr() == ("", "")
    assert not any((tmp_path / "here").iterdir())


KEEPING = """
import os, pathlib, signal, sys, lockstep

def services():
    found = (path.read_text().split() for path in pathlib.Path("/proc/self/task").glob("*/children"))
    return sorted(pid for pids in found for pid in pids)

def run():
    lockstep.assert_agree(lockstep.run(sys.argv[1], ["onnxruntime", "faulty"], iterations=1, launcher="local"))
    return services()

with lockstep.keep_services():
    first = run()
    assert len(first) == 2 and run() == first
    os.kill(int(first[0]), signal.SIGKILL)
    third = run()
    assert len(third) == 2 and first[1] in third and first[0] not in third
assert services() == []
"""


def test_kept_services_serve_later_calls_are_replaced_if_they_die_and_end_with_the_block(dense, tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", KEEPING, dense], env=environment, check=True)
    wait_for(lambda: not processes_using(tmp_path), 20)


def test_compare_finds_the_outputs_that_a_report_has_saved(tmp_path):
    """One value in 200,000 is too little for a fingerprint."""
    reports = []
    for change in (0, 0.002):
        g, shift = Graph(), np.zeros(200_000, np.float32)
        shift[777] = change
        g.output(g.Add(g.input("x", 200_000), g.constant(shift)), name="y")
        options = {"out": tmp_path / str(change), "save_outputs": True, "inputs": np.ones(200_000, np.float32)}
        reports.append(lockstep.run(g.save(tmp_path / "m.onnx"), ["onnxruntime"], **options, **QUICK))
    assert lockstep.compare(*reports).entries[0].outputs == "changed"
