import json
import subprocess

import numpy as np
import pytest

import networks
from support import ENGINES, Graph, Lockstep, assert_all_agree, engine_python, files_holding

WITH_OPENVINO = [*ENGINES, "openvino"]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    model = networks.transformer(23).save(folder / "m.onnx", save_as_external_data=True, location="weights")
    found = Lockstep(folder).run(model, *WITH_OPENVINO, flags=["--profile", "--export", "deploy", "--save-outputs"])
    assert_all_agree(found)
    return found


@pytest.mark.parametrize("engine", WITH_OPENVINO)
def test_the_profile_finds_the_matrix_products(outcome, engine):
    profile = outcome.results[engine]["profile"]
    products = [
        one
        for one in profile
        if any(word in one["kind"].lower() for word in ("matmul", "matrixmul", "gemm", "linear", "fully"))
    ]
    # Lockstep's compiler and OpenVINO put both products of the attention in one kernel.
    fused = [one for one in profile if one["kind"].startswith(("attention_", "Subgraph"))]
    assert sum(one["calls"] for one in products) + 2 * len(fused) >= 7
    assert min(one["ms"] for one in products) > 0
    assert f"{engine}, by operator" in outcome.text
    assert products[0]["name"] in (outcome.folder / "report.html").read_text()


@pytest.mark.parametrize("engine", WITH_OPENVINO)
def test_an_export_runs_without_lockstep(outcome, engine, tmp_path):
    result = outcome.results[engine]
    folder = outcome.folder.parent / result["export"]
    assert json.loads((folder / "model.json").read_text())["format"] == 1
    command = [engine_python(engine), "-I", folder / "run.py", folder / "inputs.npz", "y.npz"]
    subprocess.run(command, cwd=tmp_path, check=True)
    ours, timed = np.load(tmp_path / "y.npz"), np.load(outcome.folder / result["outputs_file"])
    assert ours.files == timed.files
    for name in timed.files:
        np.testing.assert_allclose(ours[name], timed[name], atol=1e-6, strict=True)


def test_an_export_never_overwrites_other_files(lockstep, dense, tmp_path):
    (tmp_path / "deploy/onnxruntime").mkdir(parents=True)
    (tmp_path / "deploy/onnxruntime/run.py").write_text("mine")
    refused = lockstep.run(dense, "onnxruntime", flags=["--export", "deploy"])
    assert refused.code == 2
    assert (tmp_path / "deploy/onnxruntime/run.py").read_text() == "mine"
    for _ in range(2):
        assert lockstep.run(dense, "../a=onnxruntime", "../A=onnxruntime", flags=["--export", "deploy"]).code == 0
    assert sorted(path.name for path in (tmp_path / "deploy").iterdir()) == ["_A-2", "_a", "onnxruntime"]


def test_what_cannot_be_exported_fails_the_run_and_keeps_its_results(lockstep, tmp_path):
    g = Graph()
    g.output(g.NonZero(g.Greater(g.input("x", 40), 0.3)))
    found = lockstep.run(g.save(tmp_path / "m.onnx"), "pytorch", flags=["--export", "deploy", "--profile"])
    assert found.code == 1
    assert found.statuses == ["ok"]
    assert "it has no export" in found.text
    assert found.results["pytorch"]["profile"]


def test_an_export_holds_the_users_inputs_only_when_asked(lockstep, dense, tmp_path):
    private = np.random.default_rng(7).standard_normal((1, 32), np.float32)
    np.savez(tmp_path / "private.npz", x=private)
    flags = ["--inputs", "private.npz", "--export"]
    assert_all_agree(lockstep.run(dense, *WITH_OPENVINO, flags=[*flags, "shipped"]))
    assert files_holding(tmp_path / "shipped", private[0]) == []
    assert np.load(tmp_path / "shipped/tvm/inputs.npz")["x"].shape == private.shape
    assert lockstep.run(dense, "onnxruntime", flags=[*flags, "asked", "--export-inputs"]).code == 0
    assert files_holding(tmp_path / "asked", private[0]) == ["onnxruntime/inputs.npz"]
