import numpy as np
import pytest

from lockstep._check.softmax import softmax_behind
from lockstep._onnx.model import load_model
from support import Graph


@pytest.mark.parametrize(("opset", "shifted"), [(11, [-2, 0]), (13, [0, 0])])
def test_a_row_is_what_the_opset_says(tmp_path, opset, shifted):
    g = Graph(opset)
    g.output(g.Softmax(g.input("x", 1, 2, 1, 1)), name="y")
    softmax = softmax_behind(load_model(g.save(tmp_path / "m.onnx")), "y")
    assert softmax.less_largest(np.float32([1, 3]).reshape(1, 2, 1, 1)).ravel().tolist() == shifted
