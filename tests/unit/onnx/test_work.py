import numpy as np
import onnx
import pytest

from lockstep._onnx.model import load_model
from lockstep._onnx.work import count_work
from support import Graph


def work_of(tmp_path, build, *shape, dtype="float32"):
    g = Graph()
    g.output(build(g, g.input("x", "batch", *shape[1:], dtype=dtype)))
    return count_work(load_model(g.save(tmp_path / "m.onnx")), {"x": shape})


@pytest.mark.parametrize(
    ("build", "flops"),
    [
        (lambda g, x: g.MatMul(x, g.weights(8, 5)), 2 * (2 * 6 * 8) * 8 * 5),
        (lambda g, x: g.Conv(x, g.weights(4, 3, 3, 3), group=2, strides=[2, 2]), 2 * (2 * 4 * 3 * 3) * 27),
        (lambda g, x: g.ConvTranspose(x, g.weights(6, 5, 2, 2), strides=[2, 2]), 2 * 768 * 5 * 4),
        (lambda g, x: g.Einsum(x, x, equation="...ik,...jk->...ij"), 2 * 12 * 8**3),
        (lambda g, x: g.Transpose(g.Relu(x)), 768),
        (lambda g, x: g.Add(x, g.MatMul(g.weights(8, 8), g.weights(8, 8))), 768),
    ],
    ids=["matmul", "grouped", "transposed", "einsum", "a move is free", "constants are folded"],
)
def test_operations(tmp_path, build, flops):
    assert work_of(tmp_path, build, 2, 6, 8, 8).flops == flops


def test_a_shape_that_the_model_computes_is_followed(tmp_path):
    def build(g, x):
        return g.MatMul(g.Reshape(x, g.Concat(g.Slice(g.Shape(x), [0], [1]), [-1], axis=0)), g.weights(12, 5))

    assert work_of(tmp_path, build, 2, 3, 4).flops == 2 * 2 * 12 * 5


def test_only_inputs_weights_and_outputs_are_moved(tmp_path):
    work = work_of(tmp_path, lambda g, x: g.Relu(g.MatMul(x, g.weights(8, 5))), 3, 8)
    assert work.bytes == 4 * (3 * 8 + 8 * 5 + 3 * 5)


def test_a_table_counts_only_the_rows_that_are_read(tmp_path):
    work = work_of(tmp_path, lambda g, x: g.Gather(np.zeros((1000, 16)), x), 1, 3, dtype="int64")
    assert work.bytes == 3 * 8 + 2 * 3 * 16 * 4


def test_work_that_depends_on_the_data_is_named(tmp_path):
    assert "NonZero" in work_of(tmp_path, lambda g, x: g.NonZero(x), 1, 3).uncounted


@pytest.mark.parametrize(
    ("equation", "flops"),
    [("ab,bc,cd->ad", 2 * 2 * 64**3), ("ab,bc,cd->a", 2 * 2 * 64**2 + 64**2), ("ab,ab,ab->ab", 2 * 2 * 64**2)],
)
def test_three_operands_are_multiplied_two_at_a_time(tmp_path, equation, flops):
    assert work_of(tmp_path, lambda g, x: g.Einsum(x, x, x, equation=equation), 64, 64).flops == flops


def test_a_deformable_convolution_is_a_convolution_of_blended_values(tmp_path):
    g = Graph(opset=19)
    g.output(g.DeformConv(g.input("x", 1, 16, 8, 8), g.weights(32, 16, 3, 3), g.input("offsets", 1, 18, 6, 6)))
    work = count_work(load_model(g.save(tmp_path / "m.onnx")), {"x": (1, 16, 8, 8), "offsets": (1, 18, 6, 6)})
    assert work.flops == 36 * 16 * 9 * (2 * 32 + 8)


def test_an_operator_without_a_rule_is_named_and_not_guessed(tmp_path):
    work = work_of(tmp_path, lambda g, x: g.Det(x), 2, 8, 8)
    assert (work.flops, work.uncounted) == (0, ["Det"])


@pytest.mark.parametrize(("kind", "bits"), [("INT2", 2), ("UINT4", 4), ("FLOAT4E2M1", 4), ("FLOAT8E5M2", 8)])
def test_narrow_weights_count_as_they_are_packed(tmp_path, kind, bits):
    g = Graph(opset=25)
    codes = np.zeros((8, 8), onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind)))
    g.output(g.MatMul(g.input("x", 1, 8), g.DequantizeLinear(codes, 1.0)))
    assert count_work(load_model(g.save(tmp_path / "m.onnx")), {"x": (1, 8)}).bytes == 4 * (8 + 8 + 1) + 64 * bits // 8
