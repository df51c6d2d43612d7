"""Whether a failure is laid on the engine or on the model."""

import numpy as np
import onnx
import pytest

from support import Graph, assert_all_agree


@pytest.mark.parametrize("others", [[], ["pytorch"]])
def test_a_broken_optimiser_is_an_error_that_locate_can_follow(lockstep, tmp_path, others):
    g = Graph(opset=17)
    cast = g.Cast(g.Tanh(g.input("x", 4, 6)), to=onnx.TensorProto.FLOAT)
    g.output(g.Sigmoid(g.Mul(g.Div(1.0, 1.0), cast)))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime@1.32.0", *others)
    assert outcome.statuses[0] == "error"
    located = lockstep(*outcome.case["locate_command"][1:], "--out", "out")
    assert located.report["location"]["confirmed"], located


@pytest.fixture
def model():
    g = Graph()
    g.output(g.Relu(g.MatMul(g.input("x", 1, 8), g.weights(8, 4))))
    return g.model()


def test_an_invalid_model_is_named_with_the_checkers_reason(lockstep, tmp_path, model):
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 7
    onnx.save(model, tmp_path / "m.onnx")
    outcome = lockstep.run("m.onnx", "onnxruntime")
    assert outcome.code == 3
    assert outcome.case["summary"].startswith("the model is invalid")
    assert "Incompatible dimensions" in outcome.case["invalid_model"]
    assert "<h1>The model is invalid</h1>" in (outcome.folder / "report.html").read_text()


def test_a_model_that_only_the_checker_rejects_still_runs(lockstep, tmp_path, model):
    model.graph.node.reverse()
    onnx.save(model, tmp_path / "m.onnx")
    outcome = lockstep.run("m.onnx", "onnxruntime", "onnxruntime:stock")
    assert_all_agree(outcome)
    assert "invalid" not in outcome.text


def test_an_engine_behind_an_importer_is_never_blamed_alone(lockstep, tmp_path, model):
    onnx.save(model, tmp_path / "m.onnx")
    wrong = "planted:node=Relu,importer=Its importer"
    outcome = lockstep.run("m.onnx", "onnxruntime", f"x={wrong}")
    assert "x is probably wrong, or else Its importer for x: a float64 run" in outcome.text
    np.savez(tmp_path / "in.npz", x=np.ones((1, 8), np.float32))
    np.savez(tmp_path / "out.npz", **{model.graph.output[0].name: np.full((1, 4), -1, np.float32)})
    outcome = lockstep.run("m.onnx", "pytorch", flags=["--inputs", "in.npz", "--expected", "out.npz"])
    assert "the fault may lie in Lockstep's ONNX importer for pytorch" in outcome.text


@pytest.fixture
def detector(tmp_path):
    """Its scores take only a few values, so the best ones tie."""
    g = Graph()
    boxes = g.input("boxes", 200, 4)
    _, best = g.TopK(g.Round(g.Sigmoid(g.input("scores", 200))), [20], outputs=2)
    g.output(g.Tanh(g.Gather(boxes, best)), name="y")
    return g.save(tmp_path / "m.onnx")


def test_boxes_that_are_gathered_by_tied_scores_agree(lockstep, detector):
    outcome = lockstep.run(detector, "onnxruntime", "pytorch", "openvino", flags=["--verbose"])
    assert_all_agree(outcome)
    assert "picks other indices where values tie" in outcome.text


@pytest.mark.parametrize("fault", ["node=Tanh,fault=1.01", "node=Round,fault=-1"])
def test_ties_hide_neither_a_later_fault_nor_a_wrong_pick(lockstep, detector, fault):
    assert lockstep.run(detector, "pytorch", f"planted:{fault}").case["verdict"] == "mismatch"


def test_settings_that_make_an_output_nan_are_asked_for(lockstep, tmp_path):
    g = Graph()
    x = g.Abs(g.input("x", 1, 50))
    is_in_band = g.Cast(g.And(g.Greater(x, g.input("fmin")), g.Less(x, g.input("fmax"))), to=onnx.TensorProto.FLOAT)
    g.output(g.Div(g.Mul(x, is_in_band), g.ReduceSum(is_in_band)), name="pitch")
    model = g.save(tmp_path / "m.onnx")
    outcome = lockstep.run(model, "onnxruntime", "pytorch")
    assert outcome.code == 2
    assert "--rng 'fmin:uniform(LOW,HIGH)' --rng 'fmax:uniform(LOW,HIGH)'" in outcome.text
    ranges = ["--rng", "fmin:uniform(0,0.1)", "--rng", "fmax:uniform(900,1000)"]
    assert_all_agree(lockstep.run(model, "onnxruntime", "pytorch", flags=ranges))
