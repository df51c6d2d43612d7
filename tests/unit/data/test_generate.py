"""The values and the sizes of generated input sets."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from lockstep._config.distributions import parse_distributions
from lockstep._config.specs import CaseSpec
from lockstep._data.generate import generate_inputs
from lockstep._models.sources import Source
from lockstep._workload.loading import load_workload
from support import Graph

FLOAT, INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


@pytest.fixture
def load(tmp_path):
    def call(graph, **settings):
        path = graph.save(tmp_path / "m.onnx")
        return load_workload(CaseSpec.of(path, **settings), Source(path), None)

    return call


def graph_of(build, *shape, dtype="float32"):
    g = Graph()
    g.output(build(g, g.input("x", *(shape or (4, 500)), dtype=dtype)))
    return g


def test_the_first_three_sets_are_those_of_stored_baselines(load):
    g = Graph()
    kinds = {"x": "float32", "half": "float16", "double": "float64", "pixels": "uint8", "count": "int32"}
    for name, dtype in (kinds | {"flag": "bool", "mask": "int64"}).items():
        g.output(g.Identity(g.input(name, "batch", 16, dtype=dtype)))
    g.output(g.Gather(g.weights(50, 4), g.input("ids", "batch", 16, dtype="int64")))
    assert [*load(g, thorough=True).input_set_sha256[:3]] == [
        "d9e48025a33b62586c74f7fcd4647224b70dc8dc377f8d8f11b5acb11b309632",
        "ec30e20bb23ca1584c910e8ee628adf2eb9859567b98d6c6e99a1ef386b72483",
        "f21e0bcd20c8e9ac6e966d69c3cdb121e45c119cdf28eb0e4506008e22dbf776",
    ]


@pytest.mark.parametrize(
    ("build", "dtype", "spread"),
    [
        (lambda g, x: g.Relu(x), "float32", 10),
        (lambda g, x: g.Relu(g.Div(g.Sub(g.Transpose(x), 127.5), 255.0)), "float32", 2550),
        (lambda g, x: g.Add(g.Div(x, 255.0), g.Exp(x)), "float32", 10),
        (lambda g, x: g.Relu(g.Mul(x, 255.0)), "float32", 2),
        (lambda g, x: g.QuantizeLinear(x, 0.1), "float32", 6.4),
        (lambda g, x: g.Relu(x), "float16", 4),
        (lambda g, x: g.Mul(x, np.float16(1e-6)), "float16", 4096),
    ],
)
def test_the_wide_set_makes_up_for_the_models_scaling(load, build, dtype, spread):
    workload = load(graph_of(build, dtype=dtype))
    assert workload.input_sets[workload.wide_set]["x"].astype(float).std() == pytest.approx(spread, rel=0.1)


def test_the_wide_set_has_a_title(load):
    assert load(graph_of(lambda g, x: g.Relu(x))).titles == ("", "", "", "input set 4, of wider range")


def test_calibration_gets_no_wide_set(load):
    workload = load(graph_of(lambda g, x: g.Relu(x)))
    assert len(generate_inputs(workload.model, workload.shapes, workload.spec)) == 3


def test_masks_indices_and_given_distributions_need_no_wide_set(load):
    g = graph_of(lambda g, x: g.Mul(x, g.input("mask", 4, 500)))
    g.output(g.Gather(g.weights(5, 2), g.Cast(g.input("ids", 9), to=INT32)), g.Neg(g.input("n", 3, dtype="int32")))
    assert load(g, distributions=parse_distributions(["x:normal(0, 1)"])).wide_set is None


def test_a_given_distribution_is_neither_widened_nor_fitted(load):
    g = graph_of(lambda g, x: g.Add(g.Log(x), g.input("y", 4, 500)))
    values = load(g, distributions=parse_distributions(["x:uniform(-1, 0)"])).input_sets[3]["x"]
    assert np.all((values >= -1) & (values <= 0))


UNDEFINED = {
    "log": lambda g, x: g.Log(x),
    "moved": lambda g, x: g.Sqrt(g.Transpose(g.Reshape(x, [-1, 2]))),
    "shifted": lambda g, x: g.Log(g.Sub(g.Mul(x, 0.5), 3.0)),
    "mirrored": lambda g, x: g.Sqrt(g.Sub(0.5, x)),
    "by channel": lambda g, x: g.Log(g.Add(x, [[-1.0], [0.0], [1.0], [2.0]])),
    "log of log": lambda g, x: g.Log(g.Log(x)),
    "root": lambda g, x: g.Pow(x, g.Constant(value_float=0.3)),
    "own exponent": lambda g, x: g.Pow(x, g.Sigmoid(x)),
    "acos": lambda g, x: g.Acos(g.Mul(x, 3.0)),
    "asin": lambda g, x: g.Asin(x),
    "atanh": lambda g, x: g.Atanh(x),
    "acosh": lambda g, x: g.Acosh(x),
    "circle": lambda g, x: g.Sqrt(g.Sub(1.0, g.Mul(x, x))),
    "logit": lambda g, x: g.Sub(g.Log(x), g.Log(g.Sub(1.0, x))),
    "relu": lambda g, x: g.Reciprocal(g.Relu(x)),
    "integer divisor": lambda g, x: g.Div(1.0, g.Cast(g.Cast(x, to=INT32), to=FLOAT)),
    "mean": lambda g, x: g.Log(g.ReduceMean(x, [0])),
    "ratio": lambda g, x: g.Log(g.Div(x, g.input("y", 4, 500))),
}
DEFINED = {
    "variance": lambda g, x: g.Sqrt(g.ReduceMean(g.Pow(g.Sub(x, g.ReduceMean(x)), 2.0))),
    "norm": lambda g, x: g.Div(x, g.Sqrt(g.ReduceSum(g.Mul(x, x)))),
    "softmax": lambda g, x: g.Log(g.Softmax(x)),
    "power": lambda g, x: g.Log(g.Add(g.Mul(x, x), 1e-6)),
    "softplus": lambda g, x: g.Log(g.Add(g.Exp(x), 1.0)),
    "sigmoid": lambda g, x: g.Log(g.Sigmoid(x)),
    "clipped": lambda g, x: g.Log(g.Clip(x, 1e-5)),
    "max": lambda g, x: g.Log(g.Max(x, 1e-5)),
    "relu": lambda g, x: g.Sqrt(g.Relu(x)),
    "abs": lambda g, x: g.Sqrt(g.Abs(x)),
    "far from zero": lambda g, x: g.Log(g.Add(x, 10.0)),
    "divisor": lambda g, x: g.Div(1.0, x),
    "cube": lambda g, x: g.Pow(x, 3.0),
    "guarded result": lambda g, x: g.Where(g.Greater(x, 0.0), g.Neg(g.Log(x)), x),
    "guarded argument": lambda g, x: g.Log(g.Where(g.Greater(x, 0.0), x, 1.0)),
    "asinh": lambda g, x: g.Log(g.Add(x, g.Sqrt(g.Add(g.Mul(x, x), 1.0)))),
    "size": lambda g, x: g.Div(x, g.Sqrt(g.Cast(g.Size(x), to=FLOAT))),
}


def is_finite(graph, workload):
    evaluator = ReferenceEvaluator(graph.model())
    return all(np.isfinite(evaluator.run(None, dict(inputs))[0]).all() for inputs in workload.input_sets)


@pytest.mark.parametrize("name", UNDEFINED)
def test_every_set_stays_inside_the_domain(load, name):
    graph = graph_of(UNDEFINED[name])
    assert is_finite(graph, load(graph))


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "uint8"])
@pytest.mark.parametrize("shape", [(4, 500), ()])
def test_every_type_stays_inside_the_domain(load, dtype, shape):
    graph = Graph()
    graph.output(graph.Log(graph.Sub(graph.Cast(graph.input("x", *shape, dtype=dtype), to=FLOAT), 2.0)))
    assert is_finite(graph, load(graph))


@pytest.mark.parametrize("name", DEFINED)
def test_a_model_that_was_always_defined_keeps_its_data(load, name):
    before = load(graph_of(lambda g, x: g.Neg(x))).input_set_sha256[:3]
    assert load(graph_of(DEFINED[name])).input_set_sha256[:3] == before


def test_a_set_that_was_inside_the_domain_is_kept(load):
    before = load(graph_of(lambda g, x: g.Neg(x))).input_set_sha256[2]
    assert load(graph_of(UNDEFINED["log"])).input_set_sha256[2] == before


def test_the_domain_of_an_operator_in_a_function_counts(tmp_path):
    model = graph_of(UNDEFINED["log"]).model()
    body = onnx.helper.make_function(
        "own", "F", ["x"], model.graph.node[0].output, model.graph.node, model.opset_import
    )
    model.functions.append(body)
    model.graph.node[0].op_type, model.graph.node[0].domain = "F", "own"
    model.opset_import.add(domain="own", version=1)
    onnx.save(model, path := tmp_path / "m.onnx")
    assert load_workload(CaseSpec.of(path), Source(path), None).fitted_inputs == ["x"]
