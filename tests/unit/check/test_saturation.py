import numpy as np
import pytest

from lockstep._check.saturation import Squashing, squashing_behind
from lockstep._onnx.model import load_model
from support import Graph


@pytest.mark.parametrize(("opset", "shifted"), [(11, [-2, 0]), (13, [0, 0])])
def test_a_row_is_what_the_opset_says(tmp_path, opset, shifted):
    g = Graph(opset)
    g.output(g.Softmax(g.input("x", 1, 2, 1, 1)), name="y")
    softmax = squashing_behind(load_model(g.save(tmp_path / "m.onnx")), "y")
    assert softmax.comparable(np.float32([1, 3]).reshape(1, 2, 1, 1)).ravel().tolist() == shifted


def test_the_scores_are_found_behind_a_transpose_and_a_quantized_pair(tmp_path):
    g = Graph()
    codes = g.QuantizeLinear(g.Transpose(g.Softmax(g.input("x", 2, 3))), 1 / 256)
    g.output(g.DequantizeLinear(codes, 1 / 256), name="y")
    assert squashing_behind(load_model(g.save(tmp_path / "m.onnx")), "y").scores == "x"


@pytest.mark.parametrize(
    ("operator", "values", "is_saturated"),
    [
        ("softmax", [[1, 0, 0], [0, 255 / 256, 0]], True),
        ("softmax", [[0.9, 0.1, 0], [0.3, 0.3, 0.4]], False),
        ("softmax", [[1], [1]], False),
        ("sigmoid", [0, 1, 1], True),
        ("sigmoid", [0, 1, 0.5], False),
        ("tanh", [-1, 1, 1], True),
        ("tanh", [0, 0, 1], False),
    ],
)
def test_what_counts_as_saturated(operator, values, is_saturated):
    assert Squashing(operator, "x").is_saturated(np.float32(values)) == is_saturated
