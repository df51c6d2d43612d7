"""Lockstep's schedules against TVM as it comes, on seeded random shapes."""

import platform

import numpy as np
import pytest

from support import Graph, assert_all_agree

SIZES = [1, 2, 3, 5, 7, 8, 12, 16, 17, 24, 31, 32, 40, 48, 65]


def pick(g, *choices):
    return choices[g.random.integers(len(choices))]


def new_input(g, *shape):
    return g.input(f"x{len(g.inputs)}", *map(int, shape))


def epilogue(g, x):
    return pick(
        g, lambda: x, lambda: g.Relu(x), lambda: g.Gelu(x), lambda: g.Mul(x, g.Sigmoid(x)), lambda: g.Clip(x, 0.0, 0.5)
    )()


def product(g):
    rows, depth, columns = pick(g, *SIZES, 197), pick(g, *SIZES), pick(g, *SIZES, 197)
    left, right = pick(g, ((), ()), ((2,), ()), ((2, 3), (2, 3)), ((2, 1), (3,)), ((), (2,)))
    other = pick(g, g.weights, lambda *shape: new_input(g, *shape))(*right, depth, columns)
    return epilogue(g, g.Add(g.MatMul(new_input(g, *left, rows, depth), other), g.weights(columns)))


def convolution(g):
    groups = pick(g, 1, 1, 2, 3, 8, 20)
    depth, filters = (
        pick(g, (1, 1), (1, 2), (3, 8), (8, 5), (4, 16)) if groups > 1 else (pick(g, *SIZES), pick(g, *SIZES))
    )
    kernel = [pick(g, 1, 3, 3, 2, 5), pick(g, 1, 3, 3)]
    x = g.Conv(
        new_input(g, pick(g, 1, 2), groups * depth, *g.random.integers(9, 20, 2)),
        g.weights(groups * filters, depth, *kernel),
        g.weights(groups * filters),
        group=groups,
        strides=[pick(g, 1, 1, 2), pick(g, 1, 1, 2, 3)],
        dilations=[pick(g, 1, 1, 2), pick(g, 1, 1, 2)],
        pads=[int(g.random.integers(size // 2 + 1)) for size in kernel * 2],
    )
    x, window = epilogue(g, x), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    return pick(
        g,
        lambda: x,
        lambda: g.MaxPool(x, **window),
        lambda: g.AveragePool(x, **window),
        lambda: g.Mul(x, g.GlobalAveragePool(x)),
        lambda: g.Conv(g.Concat(x, x, axis=1), g.weights(9, 2 * groups * filters, 1, 1)),
    )()


def rows(g):
    length = pick(g, *SIZES[2:], 197)
    x = new_input(g, pick(g, 1, 3), pick(g, *SIZES), length)
    return pick(
        g,
        lambda: g.Softmax(g.Mul(x, 4.0), axis=pick(g, -1, -1, 1)),
        lambda: g.LayerNormalization(x, g.weights(length), g.weights(length)),
        lambda: g.Sub(x, g.ReduceMean(x, [pick(g, -1, 1)])),
        lambda: g.ReduceMax(g.Transpose(x, perm=[2, 0, 1]), [pick(g, 0, 2)]),
    )()


def random_graph(seed):
    g = Graph(20, seed)
    g.output(*(make(g) for make in (product, convolution, rows) for _ in range(6)))
    return g


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 8))])
def test_schedules_change_nothing_but_rounding(lockstep, tmp_path, seed):
    # SSE has four lanes, as NEON does.
    narrow = ["tvm:mcpu=nehalem"] if platform.machine() == "x86_64" and seed % 2 else ["tvm"]
    outcome = lockstep.run(
        random_graph(seed).save(tmp_path / "m.onnx"), "tvm:stock", *narrow, flags=["--tolerance", 1e-5]
    )
    assert_all_agree(outcome)
    assert [result["schedules"] for result in outcome.case["results"]] == [None, "lockstep"]
    assert f"{narrow[0]} * " in outcome.text


@pytest.mark.full
@pytest.mark.parametrize("version", ["0.25.0.post1", "0.26.0"])
def test_on_each_release(lockstep, tmp_path, version):
    outcome = lockstep.run(random_graph(0).save(tmp_path / "m.onnx"), f"tvm@{version}:stock", f"tvm@{version}")
    assert_all_agree(outcome)
    assert outcome.case["results"][1]["schedules"] == "lockstep"


def test_a_clip_between_convolutions_is_fused(lockstep, tmp_path):
    g = Graph()
    x = g.Clip(g.Conv(g.input("x", 1, 8, 9, 9), g.weights(16, 8, 1, 1)), 0.0, 0.5)
    g.output(g.Conv(x, g.weights(16, 1, 3, 3), group=16))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm", flags=["--profile"])
    assert_all_agree(outcome)
    assert "conv_maximum_minimum" in [operator["kind"] for operator in outcome.results["tvm"]["profile"]]


@pytest.mark.parametrize("backend", ["tvm", pytest.param("tvm@0.25.0.post1", marks=pytest.mark.full)])
def test_a_long_float16_sum_keeps_its_digits(lockstep, tmp_path, backend):
    # In float16, a running sum stops growing once it is 2048 times its terms.
    g = Graph()
    image = g.Conv(g.Abs(g.input("x", 1, 512, 6, 6, dtype="float16")), np.full((16, 512, 3, 3), 0.01, np.float16))
    image = g.Conv(g.Relu(image), np.full((16, 16, 1, 1), 0.1, np.float16))
    rows = g.MatMul(g.Abs(g.input("y", 2, 8192, dtype="float16")), np.full((8192, 8), 0.01, np.float16))
    g.output(g.GlobalAveragePool(image), rows)
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", backend, flags=["--tolerance", 2e-3])
    assert_all_agree(outcome)
    assert [output["dtype"] for output in outcome.results[backend]["outputs"]] == ["float16"] * 2
