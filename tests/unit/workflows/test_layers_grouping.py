from lockstep._onnx.inference import Inferred
from lockstep._onnx.model import load_model
from lockstep._workflows.layers.grouping import layer_outputs
from support import Graph


def ends(tmp_path, g, can_cut=lambda _: True):
    """Returns the name of the last node of each layer."""
    inferred = Inferred(load_model(g.save(tmp_path / "m.onnx")).graph, {"x": (1, 8, 4, 4)})
    return [name.removesuffix("_out0") for [name] in layer_outputs(inferred, can_cut)]


def conv(g, x, name=None):
    return g.Conv(x, g.weights(8, 8, 1, 1), name=name)


def test_a_residual_sum_goes_with_the_convolution_that_runs_last(tmp_path):
    g = Graph()
    x = g.input("x", 1, 8, 4, 4)
    g.output(g.Relu(g.Add(conv(g, x, "shortcut"), conv(g, g.Relu(conv(g, x), name="first"))), name="second"))
    assert ends(tmp_path, g) == ["shortcut", "first", "second"]


def test_an_activation_that_reads_its_input_twice_is_fused_whole(tmp_path):
    g = Graph()
    y = conv(g, g.input("x", 1, 8, 4, 4))
    g.output(g.Mul(y, g.Sigmoid(y), name="silu"))
    assert ends(tmp_path, g) == ["silu"]


def test_a_spelled_out_norm_is_one_layer(tmp_path):
    g = Graph()
    y = conv(g, g.input("x", 1, 8, 4, 4), "conv")
    centred = g.Sub(y, g.ReduceMean(y, [1]))
    g.output(g.Div(centred, g.Sqrt(g.ReduceMean(g.Mul(centred, centred), [1])), name="norm"))
    assert ends(tmp_path, g) == ["conv", "norm"]


def test_a_layer_that_cannot_be_cut_off_joins_the_next(tmp_path):
    g = Graph()
    g.output(conv(g, conv(g, g.input("x", 1, 8, 4, 4), "first"), "second"))
    assert ends(tmp_path, g, lambda name: "first" not in name) == ["second"]
