import subprocess

import numpy as np
import onnx
import pytest

import networks
from lockstep._engines.discovery import engine_named
from lockstep_common.host import cpu_features
from support import Graph, assert_all_agree, engine_python, read_json


def older(*versions):
    return [pytest.param(f"openvino@{version}", marks=pytest.mark.full) for version in versions]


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


@pytest.mark.parametrize("backend", ["openvino", *older("2023.0.2", "2023.1.0", "2023.2.0", "2025.4.1")])
def test_each_release_runs_without_the_telemetry_package(lockstep, dense, backend):
    assert_all_agree(lockstep.run(dense, "onnxruntime", backend))
    code = "import importlib.util as u; print(bool(u.find_spec('openvino')), bool(u.find_spec('openvino_telemetry')))"
    assert subprocess.check_output([engine_python(backend), "-c", code], text=True) == "True False\n"


# Before 2023.3, OpenVINO itself fails on such a model.
@pytest.mark.parametrize("backend", ["openvino", *older("2023.3.0", "2024.0.0", "2024.6.0")])
def test_each_release_runs_inputs_that_it_renames(lockstep, tmp_path, backend):
    g = Graph(opset=13)
    first, plain, second = (g.input(name, "n", 4) for name in ("z", "m", "a"))
    g.output(g.Sub(g.Mul(g.Dropout(second), plain), g.MatMul(g.Dropout(first), g.weights(4, 4))), name="y")
    g.output(g.Dropout(g.input("passed_on", 3)))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", backend, flags=["--export", "kept"])
    assert_all_agree(outcome)
    [folder] = (tmp_path / "kept").glob("openvino*")
    subprocess.run([engine_python(backend), folder / "run.py"], check=True)


def test_a_telemetry_package_in_the_users_image_is_never_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    package = engine_named("openvino").folder / "__init__.py"

    def import_after(code):
        command = [engine_python("openvino"), "-c", f"{code}; import openvino"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert "it was imported" in import_after("pass").stderr
    assert import_after(f"import runpy; runpy.run_path({str(package)!r})").returncode == 0
