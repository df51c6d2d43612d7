"""Lockstep's own kernels on data that shortcuts get wrong: sparse, badly scaled, cancelling, or out of range."""

import numpy as np
import pytest

from support import Graph, assert_all_agree


def outputs(lockstep, g, tmp_path, **inputs):
    np.savez(tmp_path / "in.npz", **inputs)
    flags = ["--inputs", "in.npz", "--save-outputs", "--profile", "--quick"]
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "tvm-lockstep", flags=flags)
    [result] = outcome.case["results"]
    assert (result["status"], result["notes"]) == ("ok", []), outcome
    return np.load(outcome.folder / result["outputs_file"]), [one["kind"] for one in result["profile"]]


def convolved(x, weights):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("ncyxij,kcij->nkyx", np.float64(windows), np.float64(weights), optimize=True)


def test_winograd_gives_zero_for_zeros_and_spares_small_results_beside_large_ones(lockstep, tmp_path):
    g = Graph()
    weights = g.random.standard_normal((48, 32, 3, 3), np.float32)
    weights[::5, 4:] = 0
    g.output(g.Conv(g.input("x", 4, 32, 23, 22), g.constant(weights), pads=[1] * 4), name="y")
    x = g.random.standard_normal((4, 32, 23, 22), np.float32)
    x[0] *= g.random.random((23, 22)) < 0.05
    x[1, :4] *= g.random.random((23, 22)) < 0.05
    x[2, 7, 5, 6], x[2, 9, 14, 17], x[2, 0, 20, 2] = 1e3, -1e5, 1e9
    x[3] *= 10 ** g.random.uniform(-6, 6, (23, 22))
    found, kinds = outputs(lockstep, g, tmp_path, x=x)
    assert "conv_winograd" in kinds
    wanted, terms = convolved(x, weights), convolved(abs(x), abs(weights))
    assert (terms == 0).mean() > 0.1
    assert not found["y"][terms == 0].any()
    assert (abs(found["y"] - wanted) <= 1e-3 * terms).all()
    assert (np.linalg.norm(found["y"] - wanted, axis=1) <= 1e-4 * np.linalg.norm(wanted, axis=1)).all()


def test_winograd_keeps_the_groups_of_a_convolution_apart(lockstep, tmp_path):
    g = Graph()
    weights = g.random.standard_normal((3, 32, 48, 3, 3), np.float32)
    g.output(g.Conv(g.input("x", 2, 144, 19, 22), g.constant(np.concatenate(weights)), pads=[1] * 4, group=3), name="y")
    x = g.random.standard_normal((2, 144, 19, 22), np.float32)
    x[0, 48:96] *= g.random.random((19, 22)) < 0.05
    found, kinds = outputs(lockstep, g, tmp_path, x=x)
    assert "conv_winograd" in kinds
    wanted = np.concatenate([*map(convolved, np.split(x, 3, axis=1), weights)], axis=1)
    assert not found["y"][wanted == 0].any()
    np.testing.assert_allclose(found["y"], wanted, atol=1e-3)


def test_a_division_by_a_constant_keeps_whole_quotients_ties_and_infinities(lockstep, tmp_path):
    g = Graph()
    divisors = np.float32([3, 6, 7, 49, 0.3, 255])
    x = g.input("x", 2003)
    g.output(g.Concat(*(g.Div(x, float(one)) for one in divisors), axis=0), name="y")
    values = np.float32([*np.arange(-1000, 1000) * 10.5, np.inf, -np.inf, np.nan])
    found, _ = outputs(lockstep, g, tmp_path, x=values)
    np.testing.assert_array_equal(found["y"], (values / divisors[:, None]).ravel())


def test_a_filter_that_counts_is_exact(lockstep, tmp_path):
    g = Graph()
    weights = np.ones((32, 32, 3, 3), np.float32)
    g.output(g.Conv(g.input("x", 1, 32, 24, 24), g.constant(weights), pads=[1] * 4), name="y")
    x = np.float32(g.random.random((1, 32, 24, 24)) < 0.7)
    assert (outputs(lockstep, g, tmp_path, x=x)[0]["y"] == convolved(x, weights)).all()


def test_norms_softmax_and_attention_keep_their_digits(lockstep, tmp_path):
    g = Graph()
    x = g.input("x", 6, 200)
    g.output(g.LayerNormalization(x, np.ones(200, np.float32), np.zeros(200, np.float32)))
    g.output(g.LogSoftmax(x))
    g.output(g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(x))), x))
    g.output(g.AveragePool(g.Reshape(x, [1, 6, 10, 20]), kernel_shape=[3, 3], pads=[1] * 4))
    values = g.random.standard_normal((6, 200), np.float32)
    values[0] += 100
    values[1], values[2], values[3] = 0, np.arange(200) == 7, values[3] * 1e-12
    values[4, 9], values[5] = 1e4, values[5] * 10 ** g.random.uniform(-8, 2, 200)
    np.savez(tmp_path / "in.npz", x=values)
    model = g.save(tmp_path / "m.onnx")
    assert_all_agree(lockstep.run(model, "onnxruntime", "tvm-lockstep", flags=["--inputs", "in.npz"]))


INDEXING = {
    "Gather": lambda g, x, at: g.Gather(x, at),
    "GatherElements": lambda g, x, at: g.GatherElements(x, at),
    "GatherND": lambda g, x, at: g.GatherND(x, at),
    "ScatterElements": lambda g, x, at: g.ScatterElements(x, at, np.ones((2, 1), np.float32)),
    "ScatterND": lambda g, x, at: g.ScatterND(x, at, np.ones((2, 3), np.float32)),
}


@pytest.mark.parametrize(("operator", "bad"), [*zip(INDEXING, [5, -6, 1 << 40, 5, 5], strict=True)])
def test_an_index_outside_its_tensor_raises(lockstep, tmp_path, operator, bad):
    g = Graph()
    g.output(INDEXING[operator](g, g.input("x", 5, 3), g.input("at", 2, 1, dtype="int64")))
    model, x = g.save(tmp_path / "m.onnx"), g.random.standard_normal((5, 3), np.float32)
    np.savez(tmp_path / "good.npz", x=x, at=[[4], [-5]])
    np.savez(tmp_path / "bad.npz", x=x, at=[[0], [bad]])
    assert_all_agree(lockstep.run(model, "onnxruntime", "tvm-lockstep", flags=["--inputs", "good.npz", "--quick"]))
    [result] = lockstep.run(model, "tvm-lockstep", flags=["--inputs", "bad.npz"]).case["results"]
    assert (result["status"], "outside its tensor" in result["message"]) == ("error", True), result["message"]


def test_no_indices_at_all_are_not_outside(lockstep, tmp_path):
    g = Graph()
    g.output(g.Compress(g.input("x", 2, 2), g.input("kept", 3, dtype="bool")), name="y")
    found, _ = outputs(lockstep, g, tmp_path, x=np.ones((2, 2), np.float32), kept=np.zeros(3, bool))
    assert found["y"].shape == (0,)
