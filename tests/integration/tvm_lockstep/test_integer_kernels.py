"""TVM's integer kernels for quantized models."""

import numpy as np
import onnx
import pytest

from lockstep_common.host import cpu_features
from support import Graph, assert_all_agree

pytestmark = pytest.mark.skipif("avx2" not in cpu_features(), reason="the integer kernels need AVX2")


def quantized_network(largest_weight):
    """Its scales are powers of two and its sums small, so that float arithmetic gives the exact answer too."""
    g = Graph()

    def rounded(x, scale, zero):
        return g.DequantizeLinear(g.QuantizeLinear(x, scale, zero), scale, zero)

    def weights(*shape, axis):
        codes = g.random.integers(-largest_weight, largest_weight + 1, shape).astype(np.int8)
        scales = 2.0 ** g.random.integers(-9, -6, shape[axis])
        return g.DequantizeLinear(codes, scales, np.zeros(shape[axis], np.int8), axis=axis)

    image = rounded(g.input("image", 2, 3, 11, 9), 2.0**-6, np.uint8(120))
    x = rounded(
        g.Relu(g.Conv(image, weights(20, 3, 3, 3, axis=0), pads=[1, 2, 0, 1], strides=[2, 1])), 2.0**-5, np.int8(-128)
    )
    y = rounded(g.Conv(x, weights(20, 20, 1, 1, axis=0), g.random.integers(-8, 8, 20) / 8), 2.0**-4, np.int8(3))
    x = rounded(g.Add(x, y), 2.0**-3, np.uint8(100))
    g.output(g.Conv(x, weights(32, 20, 3, 3, axis=0), dilations=[2, 1], pads=[1] * 4))
    g.output(g.Conv(x, weights(20, 1, 3, 3, axis=0), group=20))
    g.output(g.Conv(x, weights(12, 5, 3, 2, axis=0), group=4, pads=[1, 0, 0, 1]))
    g.output(g.MatMul(x, weights(10, 8, axis=0)))  # Its scale changes along the sum.
    tokens = rounded(g.input("tokens", 2, 7, 30), 2.0**-6, np.int8(0))
    g.output(g.MatMul(tokens, weights(30, 10, axis=1)))
    g.output(g.Gemm(rounded(g.input("row", 1, 64), 2.0**-6, np.uint8(128)), weights(48, 64, axis=0), transB=1))
    return g


@pytest.mark.parametrize(
    ("backend", "largest_weight"),
    [
        ("tvm-lockstep", 127),
        pytest.param("tvm-lockstep:mcpu=haswell", 127, id="weights that would saturate"),
    ],
)
def test_integer_kernels_give_the_exact_answer(lockstep, tmp_path, backend, largest_weight):
    model = quantized_network(largest_weight).save(tmp_path / "m.onnx")
    outcome = lockstep.run(model, "onnxruntime:optimize=false", backend, flags=["--tolerance", 0])
    assert_all_agree(outcome)
    assert [result["simulates_int8"] for result in outcome.case["results"]] == [True, False], outcome
    assert outcome.results[backend]["notes"] == ["1 of 8 quantized products have no integer kernel, and run in float"]
    assert "onnxruntime:optimize=false: it only simulates int8" in outcome.text


@pytest.mark.parametrize(("dtype", "zero", "simulates"), [("int8", 0, False), ("uint8", 3, True)])
def test_a_dynamically_quantized_product(lockstep, tmp_path, dtype, zero, simulates):
    g = Graph()
    limits = np.iinfo(dtype)
    weights = g.random.integers(limits.min // 2, limits.max // (2 - simulates), (70, 24)).astype(dtype)
    codes, scale, point = g.DynamicQuantizeLinear(g.input("x", 2, 9, 70), outputs=3)
    sums = g.MatMulInteger(codes, weights, point, np.array(zero, dtype))
    g.output(g.Mul(g.Cast(sums, to=onnx.TensorProto.FLOAT), g.Mul(scale, 0.01)))
    outcome = lockstep.run(
        g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep", flags=["--tolerance", 1e-6, "--profile"]
    )
    assert_all_agree(outcome)
    kinds = {operator["kind"] for operator in outcome.results["tvm-lockstep"]["profile"]}
    assert ("matmul_multiply" if simulates else "int8_matmul_multiply") in kinds
