"""Calibrating on test samples, returning layers to float, and quantizing attention."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from support import Graph, assert_all_agree


def labelled(g, path, *shape):
    """Saves samples with the model's own predictions as their labels."""
    x = g.random.standard_normal((400, *shape), np.float32)
    np.savez(path, x=x, labels=ReferenceEvaluator(g.model()).run(None, {"x": x})[0].argmax(-1))
    return x


def test_the_sensitive_layer_returns_to_float_and_the_test_sees_none_of_the_samples_that_chose(lockstep, tmp_path):
    g = Graph()
    x = g.Tanh(g.MatMul(g.input("x", "batch", 16), np.eye(16), name="first"))
    # One channel is so large that the range leaves no steps for the others.
    sizes = np.float32([3000, *[1] * 15])
    x = g.Tanh(g.MatMul(g.Mul(g.Sin(x), sizes), np.diag(1 / sizes), name="delicate"))
    g.output(g.MatMul(x, g.weights(16, 4), name="last"), name="logits")
    np.save(tmp_path / "first.npy", labelled(g, tmp_path / "test.npz", 16)[:100])
    flags = ["--quantize", "--calibration-data", "first.npy", "--test-data", "test.npz", "--max-drop", 8]
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), command="compress", flags=[*flags, "--return-to-float"])
    assert_all_agree(outcome)
    record = outcome.report["compression"]
    assert [layer["name"] for layer in record["sensitivity"] if not layer["quantized"]] == ["delicate"]
    top1 = {stage["name"]: stage["accuracy"]["top1"] for stage in record["stages"]}
    assert top1["quantize"] < 0.7 < 0.92 < top1["return to float"]
    assert {stage["accuracy"]["samples"] for stage in record["stages"]} == {(400 - 64) * 2 // 3}
    assert "64 samples of the test data were taken to calibrate, and are left out of the test" in outcome.text


@pytest.mark.parametrize("backend", ["onnxruntime", "tvm-lockstep"])
def test_both_of_attentions_products_get_quantized_operands(lockstep, tmp_path, backend):
    g = Graph()
    x = g.input("x", "batch", 6, 16)
    query, key, value = (g.MatMul(x, g.weights(16, 16)) for _ in range(3))
    scores = g.Mul(g.MatMul(query, g.Transpose(key, perm=[0, 2, 1]), name="scores"), 0.25)
    g.output(g.ReduceMean(g.MatMul(g.Softmax(scores), value, name="mix"), [1], keepdims=0), name="logits")
    labelled(g, tmp_path / "test.npz", 6, 16)
    flags = ["--quantize", "--attention", "--test-data", "test.npz", "--gym"]
    assert_all_agree(outcome := lockstep.run(g.save(tmp_path / "m.onnx"), backend, command="compress", flags=flags))
    nodes = onnx.load(outcome.folder / "export" / "model.onnx").graph.node
    makers = {node.output[0]: node.op_type for node in nodes}
    operands = [makers[name] for node in nodes if node.name in ("scores", "mix") for name in node.input]
    assert operands == ["DequantizeLinear"] * 4
    record = outcome.report["compression"]
    assert [x["name"] for x in record["sensitivity"] if x["kind"] == "attention" and x["rel_rms"]] == ["scores", "mix"]
    assert 0 < record["stages"][-1]["rel_rms"] < 0.06
