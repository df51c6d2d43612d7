"""The default engines on networks of the kinds that people deploy."""

import os

import numpy as np
import pytest
from scipy.special import erf, expit, softmax

import networks
from support import ENGINES, HAS_NCHW88, Graph, assert_all_agree


@pytest.mark.parametrize("opset", [11, 23])
@pytest.mark.parametrize("network", [networks.convolutional, networks.transformer])
def test_all_five_agree_on_their_fast_paths(lockstep, tmp_path, network, opset):
    outcome = lockstep.run(network(opset).save(tmp_path / "m.onnx"), *ENGINES, flags=["--batch-size", 2])
    assert_all_agree(outcome)
    is_fast = HAS_NCHW88 or network is networks.transformer
    notes = [note for result in outcome.case["results"] for note in result["notes"]]
    # Which layout is faster depends on the CPU.
    reasons = [note.rpartition("the graph ")[2] for note in notes]
    assert reasons in ([[], ["is slower"]] if is_fast else [["ends the process on AMD's CPUs with AVX-512"]])
    assert outcome.results["megengine"]["options"]["nchw88"] == str(not notes).lower()
    assert outcome.results["pytorch"]["converter"] == "Lockstep's ONNX importer"


@pytest.mark.full
def test_torch_compile_agrees(lockstep, tmp_path):
    model = networks.transformer(17).save(tmp_path / "m.onnx")
    assert_all_agree(lockstep.run(model, "onnxruntime:stock", "pytorch:compile"))


def test_the_engines_as_they_come(lockstep, tmp_path):
    model = networks.transformer(17).save(tmp_path / "m.onnx")
    outcome = lockstep.run(model, *(f"{engine}:stock" for engine in ENGINES if engine != "tvm-lockstep"))
    assert_all_agree(outcome)
    assert set(outcome.results["megengine:stock"]["options"].items()) > {("nchw88", "false"), ("fast-run", "false")}


def test_compiled_code_is_cached_by_content_and_shape(lockstep, tmp_path):
    g = Graph(seed=list(os.urandom(8)))  # weights that no earlier run has cached
    g.output(g.MatMul(g.input("x", "batch", 8), g.weights(8, 8)))
    cached = []
    for name, batch in (("a", 1), ("b", 1), ("b", 2)):
        outcome = lockstep.run(g.save(tmp_path / f"{name}.onnx"), "tvm", "megengine", flags=["--batch-size", batch])
        assert_all_agree(outcome)
        cached.append([result["compile_cached"] for result in outcome.case["results"]])
    assert cached == [[False, False], [True, True], [False, False]]


def test_an_unknown_operator_is_refused_by_name(lockstep, tmp_path):
    g = Graph()
    g.output(g.Relu(g.input("x", 4)))
    model = g.model()
    model.graph.node[0].op_type = "Frobnicate"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    outcome = lockstep.run("m.onnx")
    assert outcome.code == 3
    assert outcome.statuses == ["unsupported"] * 5
    assert all("Frobnicate" in result["message"] for result in outcome.case["results"])


def test_the_converters_faults_are_not_taken_for_pytorchs(lockstep, tmp_path):
    g = Graph()
    x, image = g.input("x", 6, 6), g.input("image", 1, 2, 5, 7)
    g.output(g.MatMul(g.weights(6, 6), x), g.MatMul(x, g.weights(2, 6, 6)))
    g.output(g.Add(g.MatMul(x, g.weights(6, 6)), g.weights(6, 1)))
    g.output(g.InstanceNormalization(image, g.Neg(g.weights(2)), g.Neg(g.weights(2))))
    for mode in ("nearest", "linear"):
        for coordinates in ("half_pixel", "asymmetric"):
            for scales in ([1, 1, 2, 2.0], [1, 1, 0.6, 1.7]):
                g.output(g.Resize(image, "", scales, mode=mode, coordinate_transformation_mode=coordinates))
    assert_all_agree(lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "pytorch", "megengine"))


def test_pytorch_does_not_replay_calls_that_depend_on_the_data(lockstep, tmp_path):
    g = Graph()
    found = g.NonZero(g.Greater(g.input("x", 40), 0.3))
    g.output(g.Shape(found), found)
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "pytorch")
    assert_all_agree(outcome)
    assert "includes the importer's interpreter" in outcome.text


def test_our_compilers_vector_maths_keeps_accuracy_infinities_and_nan(lockstep, tmp_path):
    g = Graph(20)
    small, large, special = g.input("small", 64), g.input("large", 64), g.input("special", 16)
    g.output(*(getattr(g, op)(x) for op in ("Exp", "Sigmoid", "Tanh", "Erf") for x in (small, large, special)))
    g.output(g.Gelu(large), g.Gelu(large, approximate="tanh"), g.Softmax(g.Reshape(special, [4, 4])))
    values = [np.nan, 1, 2, 3, -np.inf, 0, 1, -3e38, np.inf, 100, -200, 88, -90, 0, -0.0, 1e-40]
    arrays = {"small": np.geomspace(1e-12, 1e-5, 64), "large": np.linspace(-12, 12, 64), "special": values}
    np.savez(tmp_path / "in.npz", **{name: np.float32(array) for name, array in arrays.items()})
    given = {name: np.float64(array) for name, array in np.load(tmp_path / "in.npz").items()}
    x = given["large"]
    with np.errstate(all="ignore"):
        exact = [f(array) for f in (np.exp, expit, np.tanh, erf) for array in given.values()]
        exact += [x * (1 + erf(x / 2**0.5)) / 2, x * expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))]
        exact.append(softmax(given["special"].reshape(4, 4), axis=1))
        np.savez(tmp_path / "exact.npz", **dict(zip(g.outputs, map(np.float32, exact), strict=True)))
    flags = ["--inputs", "in.npz", "--expected", "exact.npz", "--tolerance", 1e-6]
    assert_all_agree(lockstep.run(g.save(tmp_path / "m.onnx"), "tvm-lockstep", flags=flags))


def test_pytorch_rejoins_a_layer_norm_and_nothing_that_only_looks_like_one(lockstep, tmp_path):
    g = Graph(13)
    x = g.input("x", 3, 8, 8)

    def norm(axes=(-1,), inner_axes=(-1,), power=2.0, mean_of=x):
        centred = g.Sub(x, g.ReduceMean(mean_of, axes=axes))
        return centred, g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, power), axes=inner_axes), 0.1)))

    changes = [{}, {"axes": [1]}, {"inner_axes": [1]}, {"power": 4.0}, {"mean_of": g.Abs(x)}]
    g.output(*norm(), *(norm(**change)[1] for change in changes))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "pytorch", flags=["--profile"])
    assert_all_agree(outcome)
    assert [one["calls"] for one in outcome.results["pytorch"]["profile"] if one["kind"] == "layer_norm"] == [1]
