"""A run passes only on evidence, and a fallback that one build alone needs is a finding."""

import numpy as np
import onnx
import pytest

import lockstep as api
from support import Graph, assert_all_agree, serve


def saved(path, build):
    g = Graph()
    g.output(build(g, g.input("x", 4, 8)), name="y")
    return g.save(path)


def test_two_models_that_give_only_nan_are_unchecked(lockstep, tmp_path):
    first = saved(tmp_path / "a.onnx", lambda g, x: g.Add(x, np.nan))
    second = saved(tmp_path / "b.onnx", lambda g, x: g.Mul(g.Tanh(x), np.nan))
    backends = ["onnxruntime", f"other=onnxruntime:model={second}"]
    outcome = lockstep.run(first, *backends)
    assert (outcome.case["verdict"], outcome.code) == ("unchecked", 3), outcome
    assert "<error " in lockstep("report", "out", "--format", "junit").stdout
    with pytest.raises(AssertionError, match="all NaN"):
        api.assert_agree(api.Report.model_validate(outcome.report))


def test_outputs_that_are_all_random_are_unchecked_unless_nothing_is_compared(lockstep, tmp_path):
    model = saved(tmp_path / "m.onnx", lambda g, x: g.Add(x, g.RandomNormalLike(x)))
    outcome = lockstep.run(model, "onnxruntime", "onnxruntime:stock")
    assert (outcome.case["verdict"], outcome.code) == ("unchecked", 3), outcome
    assert lockstep.run(model, "onnxruntime").code == 0


def test_a_rewrite_that_only_one_build_needs_is_a_finding(lockstep, tmp_path):
    weights = onnx.numpy_helper.from_array(np.eye(8, dtype=np.float32))
    model = saved(tmp_path / "m.onnx", lambda g, x: g.MatMul(x, g.Constant(value=weights)))
    refusing = serve(lockstep, "planted:refuses=Constant")
    outcome = lockstep.run(model, "old=planted", f"new={refusing}")
    assert (outcome.case["verdict"], outcome.code) == ("agree", 1), outcome
    assert "AGREE, one build falls back" in outcome.text
    assert_all_agree(lockstep.run(model, "onnxruntime", refusing))


def test_an_optimisation_that_only_one_build_gives_up_is_a_finding(lockstep, dense):
    falling_back = serve(lockstep, "faulty:gives-up=fusion")
    outcome = lockstep.run(dense, "old=faulty", f"new={falling_back}")
    assert (outcome.case["verdict"], outcome.code) == ("agree", 1), outcome
    assert "fusion" in outcome.case["findings"][0]
    assert_all_agree(lockstep.run(dense, "old=faulty:gives-up=fusion", f"new={falling_back}"))
