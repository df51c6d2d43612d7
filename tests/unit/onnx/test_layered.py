"""Dividing a model into layers, and the copies that the layer check runs."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from lockstep._onnx.layered.cut import Cut, cut_into
from lockstep._onnx.layered.gain import GAIN, unscaled_name
from lockstep._onnx.layered.model import LayeredModel
from lockstep._onnx.model import load_model
from support import Graph

X = np.random.default_rng(0).standard_normal((4, 256)).astype(np.float32)


@pytest.fixture
def layered(tmp_path):
    def make(g, y):
        g.output(y)
        (tmp_path / "copies").mkdir()
        return LayeredModel(load_model(g.save(tmp_path / "m.onnx")), {"x": X.shape}, (), tmp_path / "copies")

    return make


def run(artifact, inputs):
    model = onnx.load(artifact.files[0].path)
    return dict(zip([one.name for one in model.graph.output], ReferenceEvaluator(model).run(None, inputs), strict=True))


def test_the_copy_shows_the_inputs_of_products_and_holds_no_weights(layered):
    g = Graph()
    hidden = g.Relu(g.MatMul(g.input("x", 4, 256), g.weights(256, 256)))
    model = layered(g, y := g.Tanh(g.MatMul(hidden, g.weights(256, 128))))
    assert model.boundaries == [hidden, y]
    copy = model.exposing(model.boundaries)
    assert copy.files[0].path.stat().st_size < 2000
    np.testing.assert_array_equal(run(copy, {"x": X})[y], ReferenceEvaluator(g.model()).run(None, {"x": X})[0])


def test_nothing_between_a_quantizer_and_its_product_is_shown(layered):
    g = Graph(opset=21)
    codes = g.QuantizeLinear(g.Relu(g.input("x", 4, 256)), 0.1, np.uint8(3))
    model = layered(g, y := g.MatMul(g.DequantizeLinear(codes, 0.1, np.uint8(3)), g.weights(256, 8)))
    assert model.boundaries == [codes, y]
    cut = cut_into(model, [*model.layers(model.boundaries).values()], {"x": X, codes: np.full(X.shape, 3, np.uint8)})
    results = Cut.by_layer(run(cut.artifact, cut.inputs))
    np.testing.assert_allclose(results[codes], np.maximum(X, 0) / 0.1 + 3, rtol=1e-6)
    assert not results[y].any()


def layer_norm(g, x):
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    return g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), 1e-12)))


def rms_norm(g, x):
    return g.Mul(x, g.Reciprocal(g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), [-1]), 1e-12))))


def operator_norm(g, x):
    return g.LayerNormalization(x, np.ones(256), epsilon=1e-12)


@pytest.mark.parametrize("norm", [layer_norm, rms_norm, operator_norm])
def test_the_gain_reaches_a_norm_and_not_the_path_around_it(layered, norm):
    g = Graph()
    x = g.Tanh(g.input("x", 4, 256))
    model = layered(g, y := g.Add(x, norm(g, x)))
    [scaled] = model.scaled
    plain, small = (run(model.exposing([scaled]), {"x": X, GAIN: np.float32([gain])}) for gain in (1, 1 / 64))
    assert unscaled_name(scaled) == x
    np.testing.assert_array_equal(small[scaled] * 64, plain[scaled])
    np.testing.assert_allclose(small[y], plain[y], atol=1e-5)


def test_float16_is_computed_in_float32(layered):
    g = Graph()
    half = g.Cast(g.input("x", 4, 256), to=onnx.TensorProto.FLOAT16)
    model = layered(g, y := g.Add(half, np.float16(1000)))
    cut = cut_into(model, [*model.layers([y]).values()], {"x": X})
    np.testing.assert_array_equal(Cut.by_layer(run(cut.artifact, cut.inputs))[y], X + 1000)


def test_parts_stay_within_their_limit(layered):
    g = Graph()
    x = g.input("x", 4, 256)
    for _ in range(7):
        x = g.MatMul(x, g.weights(256, 256))
    model = layered(g, x)
    parts = [*model.parts(model.layers(model.boundaries).values(), 3 * X.nbytes)]
    assert [len(part) for part in parts] == [3, 2, 2]
