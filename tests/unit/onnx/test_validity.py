import onnx
import pytest

from lockstep._onnx.model import load_model
from lockstep._onnx.validity import why_invalid
from support import Graph


@pytest.fixture
def model():
    g = Graph()
    g.output(g.Reshape(g.MatMul(g.input("x", 1, 64), g.weights(64, 64)), [8, 8]), name="y")
    return g.model()


@pytest.fixture
def reason(tmp_path):
    def call(model, **options):
        onnx.save(model, tmp_path / "m.onnx", **options)
        return why_invalid(load_model(tmp_path / "m.onnx"))

    return call


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "size_threshold": 0}])
def test_a_model_is_valid_wherever_its_weights_lie(model, reason, options):
    assert reason(model, **options) is None


def test_an_output_needs_no_declared_shape(model, reason):
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert reason(model) is None


def test_a_model_that_is_newer_than_the_checker_is_not_called_invalid(model, reason):
    model.ir_version = onnx.IR_VERSION + 1
    assert reason(model) is None


def test_the_checkers_reason_is_given(model, reason):
    model.graph.node[0].input[1] = "missing"
    assert "'missing'" in reason(model)


def test_shapes_that_do_not_fit_are_invalid(model, reason):
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 63
    assert "Incompatible dimensions" in reason(model)
