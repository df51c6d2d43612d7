"""Lockstep's importers, its TVM lowering and its rewrites against ONNX Runtime, on seeded random graphs."""

import contextlib
import threading

import numpy as np
import onnx
import onnx_ir
import pytest

from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Progress
from lockstep._config.specs import Request
from lockstep._fuzz.generator import generate
from lockstep._fuzz.rewriting import rewritten
from lockstep._onnx.normalising.cached import OWN_REWRITES
from lockstep._onnx.normalising.passes import normalise
from lockstep._runtime.pool import ServicePool
from lockstep._workflows.fuzz.bench import Bench
from lockstep._workflows.fuzz.owners import blame
from lockstep._workflows.fuzz.plan import make_plan
from lockstep._workflows.fuzz.reproducers import model_text
from support import Graph

REFERENCE = "onnxruntime:optimize=false"


@contextlib.contextmanager
def bench_of(backend, folder, operators=(), *, rewrites=False):
    request = Request({"backends": [REFERENCE, f"tested={backend}"], "launcher": "local", "threads": 1})
    plan = make_plan(request, None, operators, Progress(), rewrites=rewrites)
    with contextlib.closing(ServicePool(plan.settings, Progress())) as services:
        yield Bench(plan, services, folder, threading.Event())


def own_faults(bench, numbers):
    """Returns the wrong results and crashes that are Lockstep's, and the share of the graphs that ran."""
    faults, ran = [], 0
    for sample in (generate(0, number, bench.plan.focus) for number in numbers):
        outcome = bench.run("tested", sample)
        ran += not isinstance(outcome, BackendFailure)
        fault = bench.fault("tested", sample, outcome)
        if fault and fault.kind != "refusal" and blame(bench, fault, sample).owner == "lockstep":
            faults.append((fault.message, model_text(sample)))
    return faults, ran / len(numbers)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("factor", [1, pytest.param(25, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("backend", "count", "least_share"),
    [("pytorch", 80, 0.7), ("megengine", 60, 0.3), ("tvm", 16, 0.3), ("tvm-lockstep", 16, 0.3)],
)
def test_no_fault_on_random_graphs_is_locksteps(tmp_path, backend, count, least_share, factor):
    with bench_of(backend, tmp_path) as bench:
        faults, share = own_faults(bench, range(count * factor))
    assert faults == []
    assert share >= least_share


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("count", [50, pytest.param(1500, marks=pytest.mark.full)])
def test_a_rewrite_computes_the_same_without_the_operators_that_it_replaces(tmp_path, count):
    with bench_of(REFERENCE, tmp_path, [*OWN_REWRITES, "Softmax", "Add"], rewrites=True) as bench:
        faults, share = own_faults(bench, range(count))
        samples = [generate(0, number, bench.plan.focus) for number in range(30)]
    assert faults == []
    assert share >= 0.7
    before = sum(name in OWN_REWRITES for sample in samples for name in sample.operators)
    after = sum(node.op_type in OWN_REWRITES for sample in samples for node in rewritten(sample).graph.node)
    assert after < before / 4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Returns the outputs of ONNX Runtime or of PyTorch."""
    with bench_of("pytorch", tmp_path_factory.mktemp("models")) as bench:
        labels = {REFERENCE: REFERENCE, "pytorch": "tested"}
        yield lambda name, model, inputs: bench.worker(bench.backend(labels[name])).run(model, inputs)


def rewritten_and_original(run, graph, inputs, op_type):
    model = graph.model()
    opened = onnx_ir.from_proto(model)
    normalise(opened, {name: array.shape for name, array in inputs.items()}, {}, [op_type])
    assert op_type not in {node.op_type for node in opened.graph}
    return (run(REFERENCE, one, inputs)["y"] for one in (onnx_ir.to_proto(opened), model))


@pytest.mark.parametrize(
    "mode", ["nearest", "linear", "cubic", "linear antialias", "cubic antialias", "cubic exclude_outside"]
)
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_the_rewrite_of_resize_is_onnx_runtimes_at_any_scale(run, mode, coordinates):
    mode, *flags = mode.split()
    for scales in ([0.7, 0.9], [1.3, 0.35], [2, 0.1]):
        g = Graph(opset=19)
        settings = {"mode": mode, "coordinate_transformation_mode": coordinates, **dict.fromkeys(flags, 1)}
        g.output(g.Resize(g.input("x", 1, 2, 10, 20), "", [1, 1, *scales], **settings), name="y")
        inputs = {"x": np.float32(g.random.standard_normal((1, 2, 10, 20)))}
        np.testing.assert_allclose(*rewritten_and_original(run, g, inputs, "Resize"), atol=2e-5, err_msg=str(scales))


def test_the_rewrite_of_a_long_resize_needs_no_square_matrix(run):
    g = Graph(opset=19)
    g.output(g.Resize(g.input("x", 1, 1, 1, 200_000), "", [1, 1, 1, 2.0], mode="cubic"), name="y")
    inputs = {"x": np.float32(g.random.standard_normal((1, 1, 1, 200_000)))}
    np.testing.assert_allclose(*rewritten_and_original(run, g, inputs, "Resize"), atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "parts", "build"),
    [
        (17, 1, lambda g, x: g.STFT(x, 3, np.hamming(9), 9)),
        (17, 1, lambda g, x: g.STFT(x, 5, "", 8, onesided=0)),
        (17, 1, lambda g, x: g.DFT(x, onesided=1)),
        (17, 2, lambda g, x: g.DFT(x, 32, axis=0)),
        (20, 2, lambda g, x: g.DFT(x, inverse=1)),
        (20, 1, lambda g, x: g.DFT(x, 16, -2)),
    ],
)
def test_the_rewrites_of_fourier_transforms(run, opset, parts, build):
    g = Graph(opset=opset)
    g.output(build(g, g.input("x", 2, 30, parts)), name="y")
    inputs = {"x": np.float32(g.random.standard_normal((2, 30, parts)))}
    np.testing.assert_allclose(*rewritten_and_original(run, g, inputs, g.nodes[0].op_type), atol=5e-5)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (1, 1, 1)])
@pytest.mark.parametrize("condition", [False, True])
def test_a_condition_may_have_any_rank(run, shape, condition):
    text = f"""<ir_version: 10, opset_import: ["" : 18]> g (float[2] x, bool{[*shape] or ""} c) => (float[2] y) {{
        y = If(c) <then_branch = t () => (float[2] a) {{ a = Abs(x) }},
                   else_branch = e () => (float[2] b) {{ b = Neg(x) }}>
    }}"""
    inputs = {"x": np.float32([1, -2]), "c": np.full(shape, condition)}
    assert run("pytorch", onnx.parser.parse_model(text), inputs)["y"].tolist() == [1 if condition else -1, 2]


@pytest.mark.parametrize(
    ("opset", "build", "x"),
    [
        (18, lambda g, x: g.Softplus(x), [-200, 0, 200]),
        (18, lambda g, x: g.Celu(x, alpha=2.0), -3),
        (13, lambda g, x: g.ReduceLogSumExp(x, axes=[1], keepdims=0), [[1000, 999], [-np.inf, 2]]),
        (18, lambda g, x: g.ReduceLogSumExp(x, [0]), [[1000, -1000], [999, -1001]]),
    ],
)
def test_a_rewrite_keeps_the_shape_and_does_not_overflow(run, opset, build, x):
    g = Graph(opset=opset)
    g.output(build(g, g.input("x", *np.shape(x))), name="y")
    rewrite, original = rewritten_and_original(run, g, {"x": np.array(x, np.float32)}, g.nodes[0].op_type)
    assert np.isfinite(rewrite).all()
    np.testing.assert_allclose(rewrite, original, atol=1e-4, strict=True)


def test_normalising_leaves_constants_that_the_evaluator_would_get_wrong(run):
    g = Graph(opset=13)
    image = g.BatchNormalization(g.weights(2, 3, 2, 2), *(np.float32([1, 2, 3]) for _ in range(4)))
    g.output(g.Add(g.input("x", 1), g.ConvTranspose(image, g.weights(3, 1, 2, 2), g.weights(3), group=3)), name="y")
    opened, inputs = onnx_ir.from_proto(g.model()), {"x": np.float32([1])}
    normalise(opened, {"x": [1]}, {}, [])
    np.testing.assert_allclose(
        *(run(REFERENCE, one, inputs)["y"] for one in (onnx_ir.to_proto(opened), g.model())), atol=1e-5
    )


def test_pytorch_on_operators_that_its_converter_gets_wrong(run):
    g = Graph(opset=12)
    g.output(g.NonMaxSuppression(g.input("boxes", 2, 9, 4), g.input("scores", 2, 3, 9), [5], [0.1], center_point_box=1))
    g.output(g.Shrink(g.input("n", 3, dtype="int32"), lambd=1.5, bias=1.0), g.Erf("n"))
    inputs = {
        "boxes": np.float32(g.random.uniform(1, 4, (2, 9, 4))),
        "scores": np.float32(g.random.normal(size=(2, 3, 9))),
    }
    boxes, shrunk, erf = run("pytorch", g.model(), inputs | {"n": np.int32([-4, 0, 7])}).values()
    assert (shrunk.dtype, shrunk.tolist(), erf.dtype) == (np.int32, [-3, 0, 6], np.int32)
    del g.outputs[1:], g.nodes[1:], g.inputs[2:]
    np.testing.assert_array_equal(boxes, *run(REFERENCE, g.model(), inputs).values())


def test_pytorch_keeps_the_digits_of_an_integer_to_a_float_power(run):
    g = Graph()
    g.output(g.Pow(g.input("n", 1, dtype="int32"), np.float32([2])), name="y")
    assert run("pytorch", g.model(), {"n": np.int32([-8629])})["y"].tolist() == [8629**2]


def test_megengine_keeps_scalars_ties_and_digits(tmp_path):
    g = Graph()
    scalar = g.input("s")
    g.output(g.Unsqueeze(g.Selu(scalar), [0]), g.Less(scalar, 0.0), g.Asinh(g.input("x", 2)))
    g.output(g.Sinh(g.Mul(scalar, -20.0)), g.ReduceL2(g.input("r", 2, 1), noop_with_empty_axes=1))
    g.output(*g.TopK(g.input("t", 5), [4], outputs=2), *g.TopK(g.input("n", 3, dtype="int32"), [2], outputs=2))
    inputs = {
        "s": np.array(1, "f"),
        "x": np.float32([-3e3, 2]),
        "r": np.float32([[-3], [2]]),
        "t": np.float32([1, 3, 3, 1, 3]),
        "n": np.int32([-5, 7, 7]),
    }
    with bench_of("megengine", tmp_path) as bench:
        wanted, found = (bench.worker(bench.backend(label)).run(g.model(), inputs) for label in bench.labels)
    for name, array in wanted.items():
        np.testing.assert_allclose(found[name], array, rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("build", "axes"),
    [
        (lambda g, x: g.LayerNormalization(x, [1.0], [0.0], axis=1), (1, 2)),
        (lambda g, x: g.GroupNormalization(x, [1.0] * 3, [0.0] * 3, num_groups=3), (2,)),
        (lambda g, x: g.MeanVarianceNormalization(x, axes=[0, 2]), (0, 2)),
    ],
)
def test_a_rewritten_norm_keeps_its_digits_far_from_zero(run, build, axes):
    g = Graph(opset=21)
    g.output(build(g, g.input("x", 2, 3, 40)), name="y")
    x = np.float32(g.random.normal(1000, 1, (2, 3, 40)))
    rewrite, _ = rewritten_and_original(run, g, {"x": x}, g.nodes[0].op_type)
    exact = (x - x.mean(axes, float, keepdims=True)) / x.std(axes, float, keepdims=True)
    np.testing.assert_allclose(rewrite, exact, atol=1e-3)
