import numpy as np
import onnx
import pytest

from lockstep._fuzz.focus import Focus
from lockstep._fuzz.generator import NoGraph, generate
from lockstep._fuzz.likeness import focus_like
from lockstep._fuzz.traits import traits
from lockstep._onnx.graph import Graph as IndexedGraph
from support import Graph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def samples():
    return [generate(0, number, Focus()) for number in range(300)]


def test_every_graph_passes_onnxs_full_check(samples):
    for sample in samples:
        onnx.checker.check_model(sample.model(), full_check=True)


def test_the_graphs_have_most_operators_and_what_breaks_engines(samples):
    assert len({name for sample in samples for name in sample.operators}) >= 120
    found = {trait for sample in samples for trait in traits(sample, sample.nodes)}
    assert found >= {"an empty tensor", "a negative axis", "constant operands", "large integers", "NaN or infinity"}
    assert found >= {"a scalar", "float16", "an old opset", "a new opset"}
    assert any(name in node.inputs for sample in samples for node in sample.nodes for name in sample.outputs)
    assert any(x.size > 50 and (x == 0).mean() > 0.9 for sample in samples for x in sample.inputs.values())


def content(sample):
    return sample.model().SerializeToString(), [array.tobytes() for array in sample.inputs.values()]


def test_a_seed_and_a_number_decide_the_graph(samples):
    assert [content(generate(0, number, Focus())) for number in (7, 3)] == [content(samples[7]), content(samples[3])]
    assert content(generate(1, 3, Focus())) != content(samples[3])


def test_named_operators_are_the_only_ones():
    focus = Focus(frozenset(["Conv", "Relu"]))
    assert {name for number in range(20) for name in generate(0, number, focus).operators} == {"Conv", "Relu"}
    with pytest.raises(NoGraph):
        generate(0, 0, Focus(frozenset(["Gelu"]), opsets=[13]))


def test_graphs_like_a_model_have_its_operators_order_and_attributes_but_not_its_weights():
    g = Graph(opset=17)
    x = g.Conv(g.input("x", 1, 4, 32, 32), np.full((4, 1, 5, 3), 7.25), group=4, kernel_shape=[5, 3], strides=[2, 1])
    g.output(g.Transpose(g.LeakyRelu(x, alpha=0.375), perm=[0, 3, 1, 2]), g.RandomUniformLike(x))
    focus, left_out = focus_like(IndexedGraph(g.model()))
    drawn = [generate(0, number, focus) for number in range(40)]
    assert left_out == ["RandomUniformLike"]
    assert {sample.opset for sample in drawn} == {17}
    assert {name for sample in drawn for name in sample.operators} == {"Conv", "LeakyRelu", "Transpose"}
    chain = next(one for one in drawn if len(one.nodes) == 3 and one.nodes[0].attributes.get("strides") == [2, 1])
    convolution, activation, transpose = chain.nodes
    assert (activation.inputs, transpose.inputs) == (convolution.outputs, activation.outputs)
    assert chain.values[convolution.inputs[1]].shape[1:] == (1, 5, 3)
    assert any(node.attributes.get("alpha") == 0.375 for sample in drawn for node in sample.nodes)
    assert not any((array == 7.25).any() for sample in drawn for array in sample.values.values())
