import subprocess

import numpy as np
import onnx
import pytest

import networks
from lockstep_common.host import cpu_features
from support import Graph, assert_all_agree, engine_python, read_json


def test_it_computes_in_float32_unless_it_is_asked_otherwise(lockstep, tmp_path, launcher):
    model = networks.transformer(17).save(tmp_path / "m.onnx")
    outcome = lockstep.run(model, "onnxruntime", "openvino", flags=["--tolerance", 1e-5], launcher=launcher)
    assert_all_agree(outcome)
    assert outcome.results["openvino"]["options"]["precision"] == "f32"


def test_bfloat16_is_used_or_refused(lockstep, dense):
    outcome = lockstep.run(dense, "onnxruntime", "half=openvino:precision=bf16", flags=["--tolerance", 0.05])
    if outcome.statuses == ["ok", "unsupported"]:
        assert "avx512_bf16" not in cpu_features()
    else:
        assert_all_agree(outcome)
        assert outcome.case["agreement"][0]["rel_rms"] > 1e-4


def test_outputs_keep_their_names_and_types(lockstep, tmp_path):
    g = Graph()
    g.input("unused", 2)
    y = g.Relu(g.input("a/x:0", 3, 4))
    g.output(y)
    g.output(y, name="again")
    g.output("a/x:0", name="the input")
    g.output(g.ArgMax(y, axis=1), g.Cast(y, to=onnx.TensorProto.BOOL), g.Add(g.input("one"), np.float32(1)))
    assert_all_agree(lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "openvino"))


def test_locate_names_the_node_that_it_refuses(lockstep, tmp_path):
    g = Graph()
    g.output(g.Tanh(g.Det(g.Relu(g.input("x", 3, 3)), name="it")))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "openvino", command="locate", iterations=None)
    assert [node["name"] for node in read_json(outcome.folder / "locate.json")["nodes"]] == ["it"], outcome
    assert "Det" in outcome.text


@pytest.mark.parametrize("backend", ["openvino", pytest.param("openvino@2025.4.1", marks=pytest.mark.full)])
def test_each_release_runs_without_the_telemetry_package(lockstep, dense, backend):
    assert_all_agree(lockstep.run(dense, "onnxruntime", backend))
    code = "import importlib.util as u; print(bool(u.find_spec('openvino')), bool(u.find_spec('openvino_telemetry')))"
    assert subprocess.check_output([engine_python(backend), "-c", code], text=True) == "True False\n"
