"""The kernel that loops over the steps of an LSTM, a GRU or an RNN."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from generated import new_input, pick
from support import Graph, assert_all_agree

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(g, kind, steps, batch, hidden, *, layout=0, has_lengths=False, **attributes):
    count, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[kind] * hidden
    x = new_input(g, *((batch, steps) if layout else (steps, batch)), 5)
    weights = [g.constant(g.random.normal(0, size**-0.5, (count, rows, size))) for size in (5, hidden)]
    lengths = g.random.integers(1, steps + 1, batch).astype(np.int32) if has_lengths else ""
    shape = (batch, count, hidden) if layout else (count, batch, hidden)
    states = [pick(g, lambda: "", lambda: new_input(g, *shape))() for _ in range(1 + (kind == "LSTM"))]
    operands = x, *weights, pick(g, "", g.weights(count, 2 * rows), g.weights(count, 2 * rows)), lengths, *states
    for output in getattr(g, kind)(*operands, hidden_size=hidden, layout=layout, outputs=len(states) + 1, **attributes):
        g.output(output)


def assert_looped(outcome):
    assert_all_agree(outcome)
    result = outcome.case["results"][-1]
    assert (result["rewrites"], result["notes"]) == ([], [])


@pytest.mark.parametrize("seed", range(4))
def test_every_form_agrees_with_onnxruntime(lockstep, tmp_path, seed):
    g = Graph(seed=seed)
    forms = [("LSTM", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("RNN", {})]
    for kind, attributes in forms * 2:
        sizes = pick(g, 1, 2, 7), pick(g, 1, 1, 2, 3, 12, 13), pick(g, 1, 6, 16, 50, 200)
        direction = pick(g, "forward", "reverse", "bidirectional")
        layer(g, kind, *sizes, has_lengths=pick(g, False, True), direction=direction, **attributes)
    flags = ["--threads", 1 + seed % 3, "--quick"]
    assert_looped(lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep", flags=flags))


def test_the_batch_may_come_first(lockstep, tmp_path):
    g = Graph()
    layer(g, "GRU", 4, 3, 6, layout=1)
    model = g.save(tmp_path / "m.onnx")
    evaluator = ReferenceEvaluator(str(model))
    shapes = {"x0": (3, 4, 5), "x1": (3, 1, 6)}
    inputs = {name: g.random.standard_normal(shapes[name], np.float32) for name in evaluator.input_names}
    np.savez(tmp_path / "in.npz", **inputs)
    np.savez(tmp_path / "out.npz", **dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True)))
    assert_looped(lockstep.run(model, "tvm-lockstep", flags=["--inputs", "in.npz", "--expected", "out.npz"]))


def test_there_is_no_limit_on_the_steps(lockstep, tmp_path):
    layer(g := Graph(), "LSTM", 3000, 1, 8)
    assert_looped(lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep"))


def test_a_form_without_a_kernel_is_unrolled(lockstep, tmp_path):
    layer(g := Graph(), "GRU", 3, 1, 4, clip=0.5)
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep")
    assert_all_agree(outcome)
    assert "wrote 1 GRU with simpler operators" in outcome.text


@pytest.mark.full
@pytest.mark.parametrize("version", ["0.25.0.post1", "0.26.0"])
def test_on_each_release_beside_a_checked_index(lockstep, tmp_path, version):
    layer(g := Graph(), "LSTM", 5, 2, 20, has_lengths=True, direction="bidirectional")
    g.output(g.Gather(g.weights(9, 4), g.input("ids", 3, dtype="int64")))
    assert_looped(lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", f"tvm-lockstep@{version}"))
