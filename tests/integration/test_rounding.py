"""The cross-check with measured noise, on real engines."""

import numpy as np
import onnx
import pytest

from support import Graph, assert_all_agree, serve

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def saved(path, build, *shape, **options):
    g = Graph()
    g.output(build(g, g.input("x", *shape or (4, 64))), name="y")
    return g.save(path, **options)


def recurrent(g, x):
    weights = g.constant(g.random.standard_normal((64, 64)) * 0.3)
    for _ in range(60):
        x = g.Tanh(g.MatMul(x, weights))
    return x


def picture(g, x):
    y = g.Sigmoid(g.MatMul(g.Relu(g.MatMul(x, g.weights(64, 512))), g.constant(g.random.normal(0, 0.02, (512, 512)))))
    return g.Cast(g.Round(g.Mul(y, 255.0)), to=onnx.TensorProto.UINT8)


def heat_map(g, x):
    return g.Sigmoid(g.Sub(g.Tanh(x), 14.0))


def against(lockstep, tmp_path, build, other, *flags):
    """Runs two models that differ in their last step, on one engine."""
    model, changed = saved(tmp_path / "m.onnx", build), saved(tmp_path / "other.onnx", other)
    return lockstep.run(model, "onnxruntime", f"new=onnxruntime:model={changed}", flags=flags)


@pytest.mark.parametrize(("build", "rows"), [(recurrent, 4), (picture, 2000), (heat_map, 4)])
def test_rounding_explains_what_right_engines_differ_by(lockstep, tmp_path, build, rows):
    outcome = lockstep.run(saved(tmp_path / "m.onnx", build, rows, 64), "onnxruntime", "tvm:stock", flags=["-v"])
    assert outcome.case["verdict"] == "agree", outcome
    assert "rounding explains its difference" in outcome.text


def test_noise_is_as_large_in_the_latest_opsets(lockstep, tmp_path):
    found = []
    for opset in (21, 23):
        g = Graph(opset)
        g.output(recurrent(g, g.input("x", 4, 64)), name="y")
        outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "onnxruntime:stock")
        found.append(outcome.case["noise"][0]["rel_rms"])
    assert 0.5 < found[1] / found[0] < 2


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--strict"], 1)])
def test_large_noise_is_a_warning_that_only_strict_fails(lockstep, tmp_path, flags, code):
    outcome = lockstep.run(saved(tmp_path / "m.onnx", heat_map), "onnxruntime", "tvm:stock", flags=flags)
    assert (outcome.case["verdict"], outcome.code) == ("agree", code)
    assert "a bug could hide in that" in outcome.text


def test_a_given_tolerance_has_the_last_word(lockstep, tmp_path):
    model = saved(tmp_path / "m.onnx", heat_map)
    assert lockstep.run(model, "onnxruntime", "tvm:stock", flags=["--tolerance", "1e-4"]).code == 1


def test_a_service_is_started_for_the_noise_if_the_case_has_none(lockstep, tmp_path):
    outcome = lockstep.run(saved(tmp_path / "m.onnx", recurrent, 3, 64), "pytorch", "tvm:stock")
    assert outcome.case["verdict"] == "agree", outcome
    assert outcome.case["noise"]


def test_a_remote_service_measures_a_model_with_external_weights(lockstep, tmp_path):
    model = saved(tmp_path / "m.onnx", recurrent, 5, 64, save_as_external_data=True)
    outcome = lockstep.run(model, serve(lockstep, "onnxruntime"), "tvm:stock", flags=["-v"])
    assert "rounding explains its difference" in outcome.text, outcome


@pytest.mark.parametrize(("flags", "code"), [([], 1), (["--tolerance", "1e-4"], 0)])
def test_a_small_bug_is_a_mismatch_unless_a_given_tolerance_covers_it(lockstep, tmp_path, flags, code):
    outcome = against(lockstep, tmp_path, lambda g, x: g.Tanh(x), lambda g, x: g.Mul(g.Tanh(x), 1.00005), *flags)
    assert outcome.code == code
    assert ("but far beyond rounding" in outcome.text) == bool(code)


def test_a_bug_in_a_noisy_model_is_found(lockstep, tmp_path):
    assert against(lockstep, tmp_path, recurrent, lambda g, x: recurrent(g, g.Mul(x, 1.001))).code == 1


@pytest.mark.parametrize(("scale", "code"), [(1.0, 0), (-1.0, 1)])
def test_the_scores_behind_a_saturated_softmax_are_compared(lockstep, tmp_path, scale, code):
    def classifier(scale):
        return lambda g, x: g.Softmax(g.Add(g.Mul(g.Tanh(x), scale), np.eye(64)[0] * 200))

    outcome = against(lockstep, tmp_path, classifier(1.0), classifier(scale))
    assert outcome.code == code
    assert ("node 'Mul_1' (Mul)" in outcome.text) == bool(code)


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "agree"), (2.0, "mismatch")])
def test_noise_that_is_scaled_by_zero_is_checked(lockstep, tmp_path, factor, verdict):
    def vocoder(factor):
        return lambda g, x: g.Add(g.Mul(x, factor), g.Mul(g.RandomNormalLike(x), 0.0))

    assert against(lockstep, tmp_path, vocoder(1.0), vocoder(factor)).case["verdict"] == verdict


def test_nan_from_generated_inputs_is_named(lockstep, tmp_path):
    model = saved(tmp_path / "m.onnx", lambda g, x: g.Sqrt(g.MatMul(x, g.weights(64, 8))))
    assert "which the generated inputs may have caused" in lockstep.run(model, "onnxruntime", "onnxruntime").text


def test_the_reference_is_blamed_when_it_is_wrong(lockstep, tmp_path):
    model = saved(tmp_path / "m.onnx", lambda g, x: g.Tanh(x, name="bad"))
    [evidence] = lockstep.run(model, "mine=planted:node=bad", "onnxruntime").case["evidence"]
    assert evidence.startswith("mine is probably wrong: a float64 run")


@pytest.mark.parametrize(("build", "rows"), [(recurrent, 4), (recurrent, 64), (picture, 2000)])
def test_compare_goes_by_the_stored_noise(lockstep, tmp_path, build, rows):
    model = saved(tmp_path / "m.onnx", build, rows, 64)
    old, new = (lockstep.run(model, f"mine={engine}", out=engine[:3]).folder for engine in ("onnxruntime", "tvm:stock"))
    outcome = lockstep("compare", old, new, "--max-slowdown", "1e6")
    assert outcome.code == 0, outcome
    assert "rounding explains its difference" in outcome.text


def test_compare_finds_a_bug_in_a_noisy_model(lockstep, tmp_path):
    builds = {"old": recurrent, "new": lambda g, x: recurrent(g, g.Mul(x, 1.001))}
    folders = [
        lockstep.run(saved(tmp_path / "m.onnx", one, 64, 64), "onnxruntime", out=out).folder
        for out, one in builds.items()
    ]
    assert "output 'y': rel_rms" in lockstep("compare", *folders).text


def test_locate_blames_no_node_for_rounding(lockstep, tmp_path):
    model = saved(tmp_path / "m.onnx", heat_map)
    outcome = lockstep("locate", model, "-b", "onnxruntime", "-b", "tvm:stock", "--launcher", "local")
    assert outcome.code == 0, outcome
    assert "on their own" not in outcome.text


def test_locate_names_a_float16_overflow(lockstep, tmp_path):
    def norm(g, x):
        large = g.Mul(g.Cast(g.Tanh(x), to=FLOAT16), np.float16(1000))
        return g.Cast(g.Div(large, g.Sqrt(g.Add(g.Mul(large, large, name="square"), np.float16(1)))), to=FLOAT)

    outcome = lockstep(
        "locate", saved(tmp_path / "m.onnx", norm), "-b", "onnxruntime", "-b", "pytorch", "--launcher", "local"
    )
    assert "'square' (Mul, #3) overflows float16" in outcome.text, outcome


def test_a_long_softmax_that_is_summed_one_by_one_is_no_mismatch_but_a_wrong_scale_is(lockstep, tmp_path):
    g = Graph()
    # Beside the first class, each of the others is too small to change a sum in float32.
    g.output(g.Softmax(g.Add(g.Mul(g.Tanh(g.input("x", 8, 6000)), 2.0), 19.5 * np.eye(1, 6000)), name="it"))
    model = g.save(tmp_path / "m.onnx")
    outcome = lockstep.run(model, "onnxruntime", "tvm")
    assert_all_agree(outcome)
    assert outcome.case["agreement"][0]["rel_rms"] > 2e-5
    assert lockstep.run(model, "onnxruntime", "planted:node=it,fault=1.001").case["verdict"] == "mismatch"


def test_a_softplus_that_cancels_far_below_zero_is_no_mismatch(lockstep, tmp_path):
    model = saved(tmp_path / "m.onnx", lambda g, x: g.Softplus(g.Sub(g.Tanh(x), 15.0)))
    outcome = lockstep.run(model, "onnxruntime", "openvino")
    assert outcome.case["verdict"] != "mismatch", outcome
