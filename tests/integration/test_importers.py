"""Lockstep's importers, its TVM lowering and its rewrites against ONNX Runtime, on seeded random models."""

import contextlib
import functools

import numpy as np
import onnx
import onnx_ir
import pytest

from lockstep._base.artifacts import Artifact, ArtifactFile
from lockstep._base.errors import BackendFailure
from lockstep._base.progress import Progress
from lockstep._config.specs import RunSettings
from lockstep._engines.backends import parse_backend
from lockstep._onnx.normalising.cached import OWN_REWRITES
from lockstep._onnx.normalising.passes import normalise
from lockstep._runtime.pool import ServicePool
from lockstep._runtime.session import Session
from random_models import FAMILIES, random_model
from support import Graph

REFERENCE = "onnxruntime:optimize=false"


def seeds(quick, full):
    return pytest.mark.parametrize(
        "seeds",
        [pytest.param(range(quick), id="quick"), pytest.param(range(quick, full), id="full", marks=pytest.mark.full)],
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Returns a backend's outputs, or its failure. Each backend keeps one worker for all models."""
    path = tmp_path_factory.mktemp("random") / "model.onnx"
    with contextlib.closing(ServicePool(RunSettings("local"), Progress())) as services:

        def call(text, model, inputs):
            backend = parse_backend(text)
            onnx.save(model, path)
            sent = services.helper(backend), backend, Artifact("onnx", [ArtifactFile.of(path)]), inputs
            try:
                return Session(*sent, threads=1, device="cpu", shared_worker="random", skip_cache=True).infer()
            except BackendFailure as failure:
                return failure

        yield call


@pytest.fixture(scope="module")
def case(run):
    @functools.cache
    def make(seed):
        model, inputs = random_model(seed)
        expected = run(REFERENCE, model, inputs)
        assert isinstance(expected, dict), f"seed {seed}: {expected}"
        return model, inputs, expected

    return make


def fault(found, expected):
    if isinstance(found, BackendFailure):
        return f"{found.status}: {found.message}"
    for name, wanted in expected.items():
        if (found[name].dtype, found[name].shape) != (wanted.dtype, wanted.shape):
            return f"{name} is {found[name].dtype} {found[name].shape}, not {wanted.dtype} {wanted.shape}"
        slack = 1e-4 if wanted.dtype.kind == "f" else 0
        if not np.allclose(found[name], wanted, rtol=slack, atol=slack, equal_nan=True):
            return f"{name} has other values"
    return None


def title(seed):
    return f"{FAMILIES[seed % len(FAMILIES)].__name__} {seed}"


def normalised(model, inputs):
    copy = onnx_ir.from_proto(onnx.load_from_string(model.SerializeToString()))
    normalise(copy, {name: array.shape for name, array in inputs.items()}, {}, OWN_REWRITES)
    return onnx_ir.to_proto(copy)


@pytest.mark.parametrize(
    ("backend", "seeds"),
    [
        ("pytorch", range(80)),
        ("megengine", range(24)),
        pytest.param("pytorch", range(80, 1800), marks=pytest.mark.full),
        pytest.param("megengine", range(24, 900), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_an_importer_is_right_on_the_model_or_else_on_its_rewrite(run, case, backend, seeds):
    faults = {}
    for seed in seeds:
        model, inputs, expected = case(seed)
        found = run(backend, model, inputs)
        if isinstance(found, BackendFailure) and found.status == "unsupported":
            found = run(backend, normalised(model, inputs), inputs)
        faults[title(seed)] = fault(found, expected)
    assert {name: text for name, text in faults.items() if text} == {}


@seeds(24, 360)
@pytest.mark.parametrize("engine", ["tvm", "tvm-lockstep"])
def test_the_lowering_is_right_wherever_tvm_itself_is(run, case, seeds, engine):
    faults, right = {}, 0
    for seed in seeds:
        model, inputs, expected = case(seed)
        if not (text := fault(run(engine, model, inputs), expected)):
            right += 1
        elif not fault(run("tvm:stock", model, inputs), expected):
            faults[title(seed)] = text
    assert faults == {}
    assert right > len(seeds) / 2


@seeds(120, 1800)
def test_a_rewrite_computes_the_same_without_the_operators_that_it_replaces(run, case, seeds):
    faults = {}
    for seed in seeds:
        model, inputs, expected = case(seed)
        plain = normalised(model, inputs)
        left = {node.op_type for node in plain.graph.node} & {*OWN_REWRITES, "Constant", "Shape"}
        faults[title(seed)] = fault(run(REFERENCE, plain, inputs), expected) or left
    assert {name: text for name, text in faults.items() if text} == {}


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
