"""Generated inputs are ones that the model accepts, and outputs need not be tensors."""

import numpy as np
import onnx
import pytest

from support import Graph, assert_all_agree


def shapes(outcome):
    return {one["name"]: one["shape"] for one in outcome.case["inputs"]}


def test_a_mask_is_one_longer_than_the_past(lockstep, tmp_path):
    g = Graph()
    keys = g.Concat(g.input("past", 1, "past_length", 4), g.input("new", 1, 1, 4), axis=1)
    g.output(g.Mul(g.ReduceSum(keys, [2], keepdims=0), g.input("mask", 1, "total_length")))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "pytorch")
    assert_all_agree(outcome)
    assert shapes(outcome)["mask"][1] == shapes(outcome)["past"][1] + 1


def test_an_image_gets_the_one_height_that_fits(lockstep, tmp_path):
    g = Graph()
    rows = g.MaxPool(g.input("x", "batch", 3, "height", "width"), kernel_shape=[48, 1], strides=[48, 1])
    g.output(g.Squeeze(rows, [2]))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "pytorch")
    assert_all_agree(outcome)
    assert shapes(outcome)["x"][2] == 48


def test_without_any_that_fit_the_flags_are_named(lockstep, tmp_path):
    g = Graph()
    x = g.input("x", 1, "length")
    g.output(g.Reshape(g.Concat(x, x, axis=1), [7, 11]))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "pytorch")
    assert outcome.code == 2
    assert "found no inputs that the model accepts: pass --dim length=N" in outcome.text


@pytest.fixture
def other_outputs(tmp_path):
    helper, types = onnx.helper, onnx.TensorProto
    nodes = [
        helper.make_node("Softmax", ["x"], ["scores"], "soften"),
        helper.make_node("ZipMap", ["scores"], ["by_class"], domain="ai.onnx.ml", classlabels_strings=["a", "b", "c"]),
        helper.make_node("SequenceConstruct", ["scores", "x"], ["both"]),
        helper.make_node("ArgMax", ["scores"], ["best"], axis=1),
        helper.make_node("Gather", ["names", "best"], ["label"]),
    ]
    scores = helper.make_map_type_proto(types.STRING, helper.make_tensor_type_proto(types.FLOAT, []))
    outputs = [
        helper.make_value_info("by_class", helper.make_sequence_type_proto(scores)),
        helper.make_tensor_sequence_value_info("both", types.FLOAT, None),
        helper.make_tensor_value_info("label", types.STRING, [4, 1]),
    ]
    names = onnx.numpy_helper.from_array(np.array(["a", "b", "c"], object), "names")
    graph = helper.make_graph(nodes, "m", [helper.make_tensor_value_info("x", types.FLOAT, [4, 3])], outputs, [names])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 3)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_maps_sequences_and_strings_agree(lockstep, other_outputs):
    assert_all_agree(lockstep.run(other_outputs, "onnxruntime", "onnxruntime:optimize=false"))


def test_a_difference_in_maps_sequences_and_strings_is_found(lockstep, other_outputs):
    outcome = lockstep.run(other_outputs, "onnxruntime", "planted:node=soften,fault=-1")
    assert outcome.code == 1
    assert [name for name in ("by_class", "both", "label") if f"output '{name}'" not in outcome.text] == []
