"""A model that an engine refuses is normalised for it, and the report says so."""

import os
import subprocess

import numpy as np
import onnx
import pytest

from lockstep._base.errors import BackendFailure
from lockstep._onnx.model import load_model
from lockstep._onnx.normalising.cached import Rewrite
from lockstep_common.cache_entries import seal
from support import ENGINES, Graph, assert_all_agree, engine_python, read_json

REFUSES_CONSTANTS = "planted:node=Constant,fault=refuse"


@pytest.fixture
def with_constant(tmp_path):
    g = Graph(seed=list(os.urandom(8)))  # No other test may share its rewrite in the cache.
    weights = onnx.numpy_helper.from_array(np.float32(g.random.standard_normal((8, 8))))
    g.output(g.Tanh(g.MatMul(g.input("x", 1, 8), g.Constant(value=weights)), name="bend"), name="y")
    return g.save(tmp_path / "constant.onnx")


@pytest.fixture
def recurrent(tmp_path):
    g = Graph()
    weights = g.weights(2, 18, 4), g.weights(2, 18, 6), g.weights(2, 36)
    g.output(g.GRU(g.input("x", 5, 1, 4), *weights, hidden_size=6, direction="bidirectional"), name="y")
    return g.save(tmp_path / "recurrent.onnx")


def test_only_the_engines_that_refuse_get_a_rewrite_and_stock_never_does(lockstep, recurrent):
    outcome = lockstep.run(recurrent, *ENGINES, "megengine:stock")
    assert outcome.statuses == ["ok"] * 5 + ["unsupported"]
    assert [pair["differences"] for pair in outcome.case["agreement"]] == [[]] * 10
    assert [label for label, one in outcome.results.items() if one["rewrites"]] == ["tvm", "megengine"]
    assert "GRU" in outcome.results["megengine"]["refusal"]
    assert "wrote 1 GRU with simpler operators" in outcome.text


def test_the_export_is_what_ran(lockstep, recurrent, tmp_path):
    outcome = lockstep.run(recurrent, "onnxruntime", "megengine", flags=["--export", "deploy", "--save-outputs"])
    folder = tmp_path / "deploy" / "megengine"
    subprocess.run([engine_python("megengine"), "run.py", "inputs.npz", "got.npz"], cwd=folder, check=True)
    wanted = np.load(outcome.folder / outcome.results["onnxruntime"]["outputs_file"])["y"]
    np.testing.assert_allclose(np.load(folder / "got.npz")["y"], wanted, atol=1e-5)


def test_a_wrong_result_is_not_rewritten_away(lockstep, with_constant):
    outcome = lockstep.run(with_constant, "onnxruntime", "wrong=planted:node=Constant,fault=2")
    assert outcome.case["verdict"] == "mismatch"
    assert outcome.results["wrong"]["rewrites"] == []


def test_a_faulty_rewrite_is_named_as_lockstep_s(lockstep, with_constant):
    path = Rewrite(load_model(with_constant)).made_for({"x": np.zeros((1, 8), np.float32)}).model.files[0].path
    spoilt = onnx.load(path)
    next(node for node in spoilt.graph.node if node.op_type == "Tanh").op_type = "Relu"
    onnx.save(spoilt, path)
    seal(path.parent)
    outcome = lockstep.run(with_constant, "onnxruntime", f"strict={REFUSES_CONSTANTS}")
    assert outcome.statuses == ["ok", "error"]
    assert outcome.case["verdict"] != "mismatch"
    assert "Lockstep's rewrite of the model is at fault" in outcome.results["strict"]["message"]


def test_compare_sees_a_backend_that_starts_or_stops_refusing(lockstep, with_constant):
    lockstep.run(with_constant, "mine=planted", out="takes")
    assert lockstep.run(with_constant, f"mine={REFUSES_CONSTANTS}", out="refuses").statuses == ["ok"]
    starts, stops = lockstep("compare", "takes", "refuses"), lockstep("compare", "refuses", "takes")
    assert starts.code == 1
    assert "it now refuses the model" in starts.text
    assert "it no longer refuses the model" in stops.text


def test_locate_names_the_node_that_is_refused(lockstep, with_constant):
    outcome = lockstep.run(with_constant, "onnxruntime", REFUSES_CONSTANTS, command="locate", iterations=None)
    # A Constant is a weight, and belongs to the node that reads it.
    assert [node["op_type"] for node in read_json(outcome.folder / "locate.json")["nodes"]] == ["MatMul"], outcome


def test_locate_searches_the_rewrite_for_a_fault_that_shows_only_there(lockstep, with_constant):
    faulty = "planted:refuses=Constant,node=Tanh,fault=2"
    outcome = lockstep.run(with_constant, "onnxruntime", faulty, command="locate", iterations=None)
    assert [node["name"] for node in read_json(outcome.folder / "locate.json")["nodes"]] == ["bend"], outcome
    assert "both backends run Lockstep's rewrite" in outcome.text


def test_a_rewrite_that_times_out_is_no_refusal(lockstep, with_constant, monkeypatch):
    def time_out(*_):
        raise BackendFailure("timeout", "it took more than 900 s")

    monkeypatch.setattr("lockstep._onnx.normalising.cached.call_isolated", time_out)
    outcome = lockstep.run(with_constant, "onnxruntime", REFUSES_CONSTANTS)
    assert (outcome.code, outcome.statuses) == (3, ["ok", "timeout"])
    assert "Lockstep's rewrite failed" in outcome.text


@pytest.mark.parametrize("shape", [(2, 200), (2, 200, 1)])
def test_every_engine_runs_a_speech_front_end(lockstep, tmp_path, shape):
    g = Graph(opset=17)
    spectra = g.STFT(g.input("x", *shape), 8, np.hanning(32), 32)
    power = g.ReduceSum(g.Mul(spectra, spectra), [3], keepdims=0)
    g.Identity(g.Log(g.MatMul(power, np.abs(g.random.standard_normal((17, 6))))), name="y")
    model = g.model()
    model.graph.output.append(onnx.helper.make_tensor_value_info("y_out0", onnx.TensorProto.FLOAT, [2, 22, 6]))
    onnx.save(model, tmp_path / "m.onnx")
    assert_all_agree(lockstep.run("m.onnx", *ENGINES, "openvino"))
