import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from lockstep._onnx.model import load_model
from lockstep._onnx.noisy import noisy_model
from support import Graph

INPUTS = {"x": np.linspace(0.5, 32, 64, dtype=np.float32)[None], "mask": np.ones((1, 64), np.int64)}


def change(tmp_path, build):
    """Gives the largest relative change that the noise makes to the output."""
    g = Graph()
    g.output(build(g, g.input("x", 1, 64), g.Cast(g.input("mask", 1, 64, dtype="int64"), to=1)), name="y")
    copy = noisy_model(load_model(g.save(tmp_path / "m.onnx")), {}, [], tmp_path).files[0].path
    onnx.checker.check_model(copy, full_check=True)
    plain, noisy = (ReferenceEvaluator(one).run(None, INPUTS)[0] for one in (g.model(), str(copy)))
    return np.abs(noisy / plain - 1).max() if (noisy != plain).any() else 0


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x, _: g.MatMul(x, np.ones((64, 64))),
        lambda g, x, _: g.Log(g.Add(x, 2.0)),
        lambda g, x, _: g.Add(g.Mul(x, x), x),
    ],
    ids=["sum", "function", "fusable"],
)
def test_inexact_results_move_by_a_few_ulps(tmp_path, build):
    assert 0 < change(tmp_path, build) < 1e-6


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x, _: g.Round(x),
        lambda g, x, _: g.Resize(x, "", [1.0, 2.0]),
        lambda g, x, _: g.Floor(g.Mul(x, 2.0)),
        lambda g, _, mask: g.ReduceSum(mask),
        lambda g, x, mask: g.Add(x, g.Mul(g.Sub(2.0, mask), -3.4e38)),
    ],
    ids=["rounding", "nearest", "one product", "count", "mask"],
)
def test_exact_results_stay(tmp_path, build):
    assert change(tmp_path, build) == 0


def test_float64_moves_by_its_own_ulps(tmp_path):
    assert 0 < change(tmp_path, lambda g, x, _: g.Exp(g.Cast(x, to=onnx.TensorProto.DOUBLE))) < 1e-14


@pytest.mark.parametrize(
    ("kernel", "attributes", "suits_winograd"),
    [
        ((4, 3, 3), {}, True),
        ((4, 3, 3), {"strides": [2, 2]}, False),
        ((4, 1, 1), {}, False),
        ((1, 3, 3), {"group": 4}, False),
    ],
)
def test_a_convolution_that_suits_winograd_moves_further(tmp_path, kernel, attributes, suits_winograd):
    def build(g, x, _):
        return g.Conv(g.Reshape(x, [1, 4, 4, 4]), np.ones((4, *kernel)), **attributes)

    assert (change(tmp_path, build) > 1e-6) == suits_winograd


@pytest.mark.parametrize(("op_type", "least", "most"), [("Softmax", 1e-5, 1e-4), ("LogSoftmax", 0, 1e-6)])
def test_only_a_long_softmax_moves_by_what_its_sum_can_lose(tmp_path, op_type, least, most):
    assert least < change(tmp_path, lambda g, x, _: getattr(g, op_type)(g.Tile(x, [1, 100]))) < most
