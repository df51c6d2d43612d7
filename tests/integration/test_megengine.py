"""Lockstep's ONNX importer for MegEngine, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from support import HAS_NCHW88, Graph, assert_all_agree

INT64 = onnx.TensorProto.INT64


def windows(g):
    x, line = g.input("x", 2, 4, 9, 8), g.input("line", 1, 4, 11)
    yield g.Conv(x, g.weights(6, 2, 3, 2), group=2, dilations=[2, 1], strides=[1, 2], pads=[0, 2, 1, 0])
    yield from (
        g.Conv(x, g.weights(3, 4, 2, 3), auto_pad=mode, strides=[2, 2]) for mode in ("SAME_UPPER", "SAME_LOWER")
    )
    yield g.Conv(line, g.weights(5, 4, 3), g.weights(5), pads=[2, 1], strides=[2])
    yield g.ConvTranspose(
        x, g.weights(4, 3, 3, 3), g.weights(6), group=2, strides=[2, 2], pads=[1] * 4, output_padding=[1, 0]
    )
    for window in ({"pads": [1] * 4}, {"pads": [0, 1, 2, 0]}, {"ceil_mode": 1}, {"ceil_mode": 1, "pads": [1] * 4}):
        yield g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], **window)
        yield from (
            g.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], count_include_pad=n, **window) for n in (0, 1)
        )
    yield from (
        g.MaxPool(line, kernel_shape=[2], dilations=[3]),
        g.LpPool(line, kernel_shape=[3], p=3),
        g.GlobalMaxPool(x),
        g.GlobalLpPool(x, p=3),
        g.LRN(x, size=3, alpha=0.5, beta=0.6, bias=2.0),
    )


def shapes(g):
    x, big = g.input("x", 2, 3, 4, 6), np.iinfo(np.int64).max
    yield from (g.Slice(x, [1, -1], [big, -big], [1, 3], [1, -2]), g.Slice(x, [-100], [3], [-1], [2]))
    yield from (g.Pad(x, [0, 0, 1, 2, 0, 1, 2, 0], mode=mode) for mode in ("constant", "reflect", "edge"))
    yield from (g.Pad(x, [-1, 2], 1.5, [3]), g.Trilu(x, np.int64(-1)), g.Trilu(x, upper=0))
    yield from g.Split(x, axis=-2, num_outputs=2, outputs=2)
    yield from (g.Tile(x, [1, 2, 1, 3]), g.Expand(g.input("scalar"), [2, 3]), g.Flatten(x, axis=-1), g.Transpose(x))
    yield from (g.Gather(x, [[-1, 0], [1, 1]], axis=2), g.GatherElements(x, np.ones((2, 1, 4, 6), int), axis=1))
    yield from (
        g.GatherND(x, [[[2, 1]], [[0, -1]]], batch_dims=1),
        g.DepthToSpace(g.SpaceToDepth(g.Concat(x, x, axis=0), blocksize=2), blocksize=2, mode="CRD"),
    )
    yield from (g.Shape(x, start=1), g.Range(np.int64(2), g.Size(x), np.int64(7)), g.Squeeze(g.Unsqueeze(x, [-1, 0])))


def arithmetic(g):
    x, y, n = g.input("x", 3, 8), g.input("y", 8), g.Sub(g.input("n", 8, dtype="int64"), np.int64(5))
    unary = "Abs Atan Ceil Celu Cos Elu Erf Floor HardSwish LeakyRelu Log Mish Reciprocal Selu Sign Softplus Sqrt"
    yield from (getattr(g, op)(x) for op in [*unary.split(), "LogSoftmax", "ArgMax", "ArgMin"])
    yield from (getattr(g, op)(x, y) for op in ("Min", "Max", "Mean", "PRelu", "Less", "MatMul"))
    yield from (
        getattr(g, f"Reduce{op}")(x, [-1], keepdims=0) for op in ("L1", "L2", "LogSumExp", "Max", "Prod", "Sum")
    )
    yield from (
        g.Div(n, np.int64(-3)),
        g.Mod(n, np.int64(3)),
        g.Mod(n, np.int64(3), fmod=1),
        g.Mul(n, n),
        g.ReduceSum(n),
    )
    yield from (
        g.Round(g.Div(g.Cast(n, to=1), 2.0)),
        g.Cast(g.Mul(x, 3.0), to=INT64),
        g.Cast(n, to=onnx.TensorProto.BOOL),
    )
    yield from (g.Where(g.Greater(x, 0.0), g.Log(x), y), g.CumSum(x, np.int64(1), exclusive=1, reverse=1))
    yield from g.TopK(x, [2], axis=0, largest=0, outputs=2)
    yield g.Gemm(x, g.weights(3, 5), g.weights(5), transA=1, alpha=0.5, beta=2.0)


def attention(g):
    q, kv = g.input("q", 2, 5, 16), g.input("kv", 2, 5, 8)
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    yield from (
        g.Attention(q, kv, kv, is_causal=1, **heads),
        g.Attention(q, kv, kv, g.weights(5, 5), softcap=0.5, **heads),
        g.Attention(q, kv, kv, np.tri(5, k=1, dtype=bool), **heads),
    )
    yield from (g.RMSNormalization(q, g.weights(16)), g.Gelu(q, approximate="tanh"))


@pytest.mark.parametrize(("family", "opset"), [(windows, 19), (shapes, 18), (arithmetic, 18), (attention, 23)])
def test_operators(lockstep, tmp_path, family, opset):
    g = Graph(opset)
    g.output(*family(g))
    assert_all_agree(lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "megengine"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: g.Det(g.input("x", 3, 3), name="it"), "lacks this operator"),
        (lambda g: g.Resize(g.input("x", 1, 1, 4, 4), "", [1, 1, 2, 2.0], mode="cubic", name="it"), "mode=cubic"),
        (lambda g: g.LayerNormalization(g.input("x", 2, 4), g.weights(4), stash_type=16, name="it"), "stash_type"),
        (lambda g: g.MaxPool(g.input("x", 1, 1, 4, 4), kernel_shape=[2, 2], outputs=2, name="it")[1], "output 1"),
        (lambda g: g.Cast(g.input("x", 3), to=onnx.TensorProto.DOUBLE, name="it"), "float64"),
        (lambda g: g.Add(g.input("x", 3, dtype="int64"), np.int64(2**40), name="it"), "32 bits"),
        (lambda g: g.Mul(g.input("x", 9, dtype="int64"), np.int64(2**30), name="it"), "32 bits"),
        (lambda g: g.Cast(g.Mul(g.input("x", 9), 1e12), to=INT64, name="it"), "32 bits"),
    ],
    ids=["operator", "value", "attribute", "output", "dtype", "large constant", "large product", "large cast"],
)
def test_what_cannot_be_honoured_is_refused_with_the_nodes_name(lockstep, tmp_path, build, message):
    g = Graph()
    g.output(build(g))
    [result] = lockstep.run(g.save(tmp_path / "m.onnx"), "megengine:stock").case["results"]
    assert result["status"] == "unsupported"
    assert result["message"][:9] == "node 'it'"
    assert message in result["message"]


def test_a_fast_path_that_fails_is_given_up_unless_it_was_asked_for(lockstep, tmp_path):
    g = Graph()
    x = g.Conv(g.input("x", 1, 8, 6, 6), g.weights(8, 8, 3, 3))
    g.output(g.Conv(x, g.weights(8, 8, 2, 2), dilations=[2, 2], strides=[2, 2]))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "megengine", "asked=megengine:nchw88")
    default, asked = outcome.results["megengine"], outcome.results["asked"]
    assert default["agrees"] is True
    assert default["options"]["nchw88"] == "false"
    assert "ran without nchw88" in outcome.text
    assert (asked["options"]["nchw88"], asked["agrees"]) in [("true", None), ("true", False)]
    assert HAS_NCHW88 or "AVX-512" in asked["message"]


needs_nchw88 = pytest.mark.skipif(not HAS_NCHW88, reason="nchw88 ends the process on this CPU")


@needs_nchw88
def test_operators_that_nchw88_overlooks_do_not_cost_the_graph_its_layout(lockstep, tmp_path):
    g = Graph(20)
    x, odd = (g.Conv(name, g.weights(n, 8, 3, 3), pads=[1] * 4) for name in [g.input("x", 1, 8, 6, 7)] for n in (16, 6))
    five = g.Reshape(x, [2, 1, 8, 6, 7])
    g.output(g.Gather(x, [9, 1], axis=1), g.GatherND(x, [[0, 9]]), g.GatherElements(x, np.zeros((1, 16, 6, 7), int)))
    g.output(g.Tile(x, [1, 2, 1, 1]), g.ArgMin(x, axis=1), g.Softmax(x, axis=1), g.CumSum(x, np.int64(1)))
    g.output(g.Add(five, g.weights(8, 1, 1)), g.Max(five, g.weights(1, 8, 1, 1)), g.Mul(x, g.weights(2, 1, 16, 1, 1)))
    g.output(g.AveragePool(five, kernel_shape=[1, 2, 2]), g.Conv(x, x), g.Add(g.Conv(x, g.weights(6, 16, 1, 1)), odd))
    g.output(*(g.Resize(x, "", [1, 1, 2, 4.0], mode=mode) for mode in ("nearest", "linear")))
    g.output(g.Conv(x, g.weights(16, 8, 3, 2), g.weights(16), group=2, dilations=[2, 3], pads=[2, 0, 2, 0]))
    g.output(g.Conv(g.Reshape(x, [1, 16, 42]), g.weights(8, 16, 3), dilations=[5], pads=[4, 1]))
    assert_all_agree(lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "megengine:nchw88"))


@needs_nchw88
def test_nchw88_is_given_up_where_it_has_only_a_naive_kernel(lockstep, tmp_path):
    g = Graph()
    g.output(g.Conv(g.input("x", 1, 96, 49), g.weights(96, 48, 128), group=2, pads=[64, 64]))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "megengine")
    assert_all_agree(outcome)
    assert outcome.results["megengine"]["notes"] == ["ran without nchw88 and fast-run: with them the graph is slower"]


def test_a_3d_convolution_runs_again_from_the_cache(lockstep, tmp_path):
    g = Graph()
    g.output(g.Conv(g.input("x", 1, 4, 5, 6, 7), g.weights(8, 4, 3, 3, 3)))
    for _ in range(2):
        assert_all_agree(lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "megengine"))
