"""Whether a failure is laid on the engine or on the model."""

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
