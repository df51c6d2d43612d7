"""The wide set, second sizes and domains, on real engines."""

import json

import numpy as np
import onnx
import pytest

from support import ENGINES, Graph, assert_all_agree


def save(path, build, *shape):
    g = Graph()
    g.output(build(g, g.input("x", *shape)), name="y")
    return g.save(path)


def first_difference(outcome):
    return outcome.case["agreement"][0]["differences"][0]


def test_relu_for_relu6_shows_on_the_wide_set(lockstep, tmp_path):
    right = save(tmp_path / "a.onnx", lambda g, x: g.Clip(g.Div(x, 255.0), 0.0, 6.0), 1, 64)
    save(tmp_path / "b.onnx", lambda g, x: g.Relu(g.Div(x, 255.0)), 1, 64)
    outcome = lockstep.run(right, "onnxruntime", "onnxruntime:model=b.onnx")
    assert "(input set 4, of wider range)" in first_difference(outcome)


def test_a_mean_over_the_batch_shows_at_the_second_size(lockstep, tmp_path):
    right = save(tmp_path / "a.onnx", lambda g, x: g.Sub(x, g.ReduceMean(x, [1])), "batch", 8)
    save(tmp_path / "b.onnx", lambda g, x: g.Sub(x, g.ReduceMean(x, [0, 1])), "batch", 8)
    outcome = lockstep.run(right, "onnxruntime", "onnxruntime:model=b.onnx")
    assert "with batch=2" in first_difference(outcome)
    assert outcome.case["inputs"][0]["shape"] == [1, 8]
    assert_all_agree(lockstep.run(right, "onnxruntime", "onnxruntime:model=b.onnx", flags=["--batch-size", 1]))


def test_a_softmax_that_overflows_shows_on_the_large_set(lockstep, tmp_path):
    right = save(tmp_path / "a.onnx", lambda g, x: g.Softmax(g.Mul(x, 0.1)), 4, 16)
    save(tmp_path / "b.onnx", lambda g, x: g.Div(e := g.Exp(g.Mul(x, 0.1)), g.ReduceSum(e, [1])), 4, 16)
    outcome = lockstep.run(right, "onnxruntime", "onnxruntime:model=b.onnx")
    assert outcome.code == 1, outcome
    assert "of large values" in first_difference(outcome)


def test_an_error_on_the_valid_wide_set_is_an_error(lockstep, dense):
    outcome = lockstep.run(dense, "onnxruntime", "faulty:fault=raise,above=10")
    assert (outcome.statuses, outcome.code) == (["ok", "error"], 3), outcome
    assert outcome.case["results"][1]["message"].endswith("(input set 4, of wider range)")


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--thorough"], 3)])
def test_a_size_that_is_built_in_stands_beside_the_verdict(lockstep, tmp_path, flags, code):
    model = save(tmp_path / "m.onnx", lambda g, x: g.Add(x, g.weights(1, 128)), 1, "seq")
    outcome = lockstep.run(model, "onnxruntime", "onnxruntime:stock", flags=flags)
    assert outcome.code == code, outcome
    assert "seq=128" in outcome.text
    assert ("AGREE, seq fixed at 128" in outcome.text) == (code == 0), outcome


def test_an_output_that_is_declared_with_the_traced_size_still_takes_another(lockstep, tmp_path):
    g = Graph()
    g.output(g.Tanh(g.MatMul(g.input("x", "batch", 8), g.weights(8, 4))))
    model = g.model()
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, tmp_path / "m.onnx")
    assert_all_agree(lockstep.run("m.onnx", *ENGINES, "openvino"))


def test_no_backend_is_blamed_for_wide_values_that_leave_a_table(lockstep, tmp_path):
    def look_up(g, x):
        return g.Gather(g.weights(8, 4), g.Cast(g.Abs(x), to=onnx.TensorProto.INT64))

    outcome = lockstep.run(save(tmp_path / "m.onnx", look_up, 64), "tvm", "onnxruntime")
    assert_all_agree(outcome)
    assert "input set 4, of wider range, was not checked" in outcome.text
    assert outcome.results["tvm"]["skipped_sets"] == [3, 4]


def test_the_second_size_is_one_that_the_model_runs_with(lockstep, tmp_path):
    model = save(tmp_path / "m.onnx", lambda g, x: g.Gather(x, [127], axis=1), 1, "length")
    outcome = lockstep.run(model, "onnxruntime", "onnxruntime:stock", flags=["-v"])
    assert_all_agree(outcome)
    assert "also checked with length=129" in outcome.text


def test_a_failure_at_a_valid_second_size_is_an_error_that_locate_can_follow(lockstep, dense):
    outcome = lockstep.run(dense, "onnxruntime", "faulty:fault=raise,batch=2")
    assert outcome.statuses == ["ok", "error"]
    assert outcome.case["results"][1]["message"].endswith("(input set 5, with batch=2)")
    assert lockstep(*outcome.case["locate_command"][1:], "--out", "out").report["location"]["cause"] == "failure"


def test_a_baseline_from_outside_the_domain_still_compares(lockstep, tmp_path):
    model = save(tmp_path / "m.onnx", lambda g, x: g.Log(x), 1, 64)
    old = lockstep.run(model, "onnxruntime", flags=["--save-outputs"], out="old").report
    # An earlier release drew other values for the first two sets, and had no fourth.
    [case] = old["cases"]
    del case["fitted_inputs"]
    case["input_set_sha256"] = ["0", "1", case["input_set_sha256"][2]]
    case["results"][0]["inputs_sha256"] = "0"
    (tmp_path / "old/report.json").write_text(json.dumps(old))
    lockstep.run(model, "onnxruntime", flags=["--save-outputs"], out="new")
    compared = lockstep("compare", "old", "new", "--max-slowdown", 1e6)
    assert compared.code == 0, compared
    assert "compared on input set 3 only" in compared.text


def test_an_embedding_has_no_top1(lockstep, tmp_path, dense):
    np.savez(tmp_path / "in.npz", x=np.ones((2, 32), np.float32))
    assert "top-1" not in lockstep.run(dense, "onnxruntime", "onnxruntime", flags=["--inputs", "in.npz"]).text
