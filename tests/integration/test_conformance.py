"""`lockstep conformance`: its verdicts, and what it holds our engines to."""

import fnmatch
import re
import signal
import subprocess
import time

import numpy as np
import onnx
import pytest

from lockstep._base.tensor_files import write_npz
from lockstep._engines.discovery import engine_named
from lockstep._workflows.conformance.node_tests import node_tests, wrong_form, wrong_values
from support import ROOT, TESTS, Lockstep, engine_python, read_json

# TVM returns memory that nothing has written, which is right when it happens to hold zeros.
BY_CHANCE = "gemm_linear_empty_features"


def examine(lockstep, operators, *backends, flags=(), launcher="local"):
    named = [part for backend in backends for part in ("-b", backend)]
    chosen = ["--operator", operators] if operators else []
    outcome = lockstep("conformance", *named, *chosen, "--launcher", launcher, "--out", "out", *flags)
    assert outcome.code in (0, 1, 3), outcome
    return outcome, read_json(outcome.folder / "conformance.json")


def verdicts(found, label):
    return {case["name"].removeprefix("test_"): case["results"][label]["verdict"] for case in found["cases"]}


def test_each_verdict_is_counted_by_operator(lockstep):
    faults = {"w": "Abs", "r": "Abs,fault=refuse", "e": "Abs,fault=raise", "c": "Abs,fault=segfault"}
    backends = [f"{label}=planted:node={fault}" for label, fault in faults.items()]
    outcome, found = examine(lockstep, "abs,Neg", "onnxruntime", *backends)
    assert outcome.code == 1
    assert [verdicts(found, label)["abs"] for label in ("onnxruntime", *faults)] == [
        "right", "wrong", "refused", "refused", "crashed",
    ]  # fmt: skip
    assert {verdicts(found, label)["neg"] for label in ("onnxruntime", *faults)} == {"right"}
    assert (
        "| Abs | 1 right | 1 wrong | 1 refused | 1 refused | 1 crashed |"
        in (outcome.folder / "conformance.md").read_text()
    )
    assert "SIGSEGV" in outcome.text


def test_random_operators_are_not_called_wrong(lockstep, launcher):
    outcome, found = examine(lockstep, "Dropout", "onnxruntime", launcher=launcher)
    assert outcome.code == 0
    assert [test.name for test in node_tests(["Dropout"]) if test.is_random and "zero_ratio" in test.name] == []
    assert verdicts(found, "onnxruntime")["training_dropout"] == "random"
    assert verdicts(found, "onnxruntime")["training_dropout_zero_ratio"] == "right"


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("kill-service", "crashed"),
        ("hang", "crashed"),
        ("spoil-later", "right"),
        ("refuse-from-now", "refused"),
    ],
)
def test_what_one_case_does_to_its_process_costs_no_other(lockstep, fault, verdict):
    _, found = examine(lockstep, "Abs,Neg", f"p=planted:node=Abs,fault={fault}", flags=["--timeout", 5])
    assert verdicts(found, "p") == {"abs": verdict, "neg": "right", "neg_example": "right"}


def test_two_builds_are_compared_and_only_a_regression_fails_the_gate(lockstep):
    old, new = "old=planted:node=Abs+Neg", "new=planted:node=Neg"
    outcome, found = examine(lockstep, "Abs,Neg", old, new, flags=["--regressions"])
    assert outcome.code == 0
    assert found["changes"] == [{"case": "test_abs", "old": "old", "new": "new", "before": "wrong", "after": "right"}]
    outcome, _ = examine(lockstep, "Abs,Neg", new, old, flags=["--regressions"])
    assert outcome.code == 1
    assert "From new to old: 1 changed, 1 for the worse" in outcome.text


def test_a_backend_that_is_not_there_is_not_counted_as_refusing(lockstep, closed_address):
    outcome, found = examine(lockstep, "Abs", "onnxruntime", closed_address.replace("http", "grpc"))
    assert outcome.code == 3
    assert [sum(backend["totals"].values()) for backend in found["backends"]] == [1, 0]
    assert "no service answers" in found["backends"][1]["unavailable"]


def test_an_interrupt_ends_a_hanging_case_and_keeps_the_results_so_far(lockstep, tmp_path):
    arguments = ["-b", "p=planted:node=Neg,fault=hang", "--op", "Abs,Neg", "--launcher", "local", "--out", "out"]
    process = lockstep.start("conformance", *arguments)
    while "Running" not in process.stderr.readline():
        assert process.poll() is None
    time.sleep(10)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    cases = read_json(tmp_path / "out" / "conformance.json")["cases"]
    assert [case["results"] for case in cases] == [{"p": {"verdict": "right", "message": None}}, {}, {}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--operator", "Convv"], "did you mean 'Conv'?"),
        (["-b", "tvm", "-b", "onnxruntime", "--regressions"], "name two of them"),
        (["-b", "tvm:trials=4"], "tunes nothing"),
    ],
)
def test_bad_usage(lockstep, arguments, message):
    outcome = lockstep("conformance", *arguments)
    assert outcome.code == 2, outcome
    assert message in outcome.text, outcome


def test_the_converters_faults_are_mended(lockstep):
    # The last needs torchvision, which the first were converted without.
    outcome, found = examine(
        lockstep, "DFT,DynamicQuantizeLinear,HammingWindow,ImageDecoder,LpNormalization", "pytorch"
    )
    mended = ["dft_irfft", "dynamicquantizelinear_zero_input", "hammingwindow", "l2normalization_axis_0"]
    assert {verdicts(found, "pytorch")[name] for name in [*mended, "image_decoder_decode_jpeg_grayscale"]} == {"right"}
    assert outcome.code == 0


@pytest.fixture(scope="module")
def whole_set(tmp_path_factory):
    lockstep = Lockstep(tmp_path_factory.mktemp("conformance"))
    return examine(lockstep, "", "tvm:stock", "tvm", "tvm-lockstep", "megengine", "pytorch", "onnxruntime", "openvino")[
        1
    ]


@pytest.mark.full
@pytest.mark.parametrize("label", ["onnxruntime", "tvm:stock"])
def test_a_verdict_is_what_the_engine_gives_when_called_directly(whole_set, tmp_path, label):
    tests, engine = node_tests([]), engine_named(label.partition(":")[0])
    for test in tests:
        onnx.save(test.model, tmp_path / f"{test.name}.onnx")
        write_npz(tmp_path / f"{test.name}.npz", test.inputs)
    script = TESTS / "run_directly.py"
    subprocess.run(
        [engine_python(label), "-I", script, engine.folder / "direct.py", tmp_path], check=True, capture_output=True
    )

    def directly(test):
        if not (path := tmp_path / f"{test.name}.out.npz").exists():
            return "refused"
        return "wrong" if wrong_form(test, np.load(path)) or wrong_values(test, np.load(path)) else "right"

    ours = {case["name"]: case["results"][label]["verdict"] for case in whole_set["cases"]}
    steady = [test for test in tests if not test.is_random and BY_CHANCE not in test.name]
    assert [(test.name, ours[test.name]) for test in steady if ours[test.name] != directly(test)] == []


@pytest.mark.full
def test_our_engines_meet_their_targets_and_the_manual_lists_what_is_wrong(whole_set):
    found = whole_set
    totals = {backend["label"]: backend["totals"] for backend in found["backends"]}
    assert len(found["cases"]) == 1180
    assert [label for label, counts in totals.items() if counts["crashed"] and label != "openvino"] == []
    assert totals["openvino"]["crashed"] <= 1, "it crashes in one test on some CPUs"
    for label, fewest in (("megengine", 500), ("pytorch", 950)):
        assert totals[label]["right"] >= fewest, totals
        assert totals[label]["wrong"] == 0, totals
    worse = [change["case"] for change in found["changes"] if change["before"] == "right"]
    assert [name for name in worse if BY_CHANCE not in name] == []
    manual = (ROOT / "docs" / "guides" / "conformance.md").read_text()
    listed = re.findall(r"`(test_[\w*]+)`", manual)
    for case in found["cases"]:
        if any(result["verdict"] == "wrong" for result in case["results"].values()):
            assert any(fnmatch.fnmatch(case["name"], pattern) for pattern in listed), f"{case} is not in the manual"
