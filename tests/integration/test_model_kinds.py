"""Each kind of model, through real services."""

import shutil
import subprocess

import numpy as np
import onnx
import pytest
import uv

from support import ENGINES, TESTS, Graph, assert_all_agree, engine_python

MODELS = TESTS / "models"


@pytest.fixture(scope="module")
def torch_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch") / "mes modèles"
    shutil.copytree(MODELS, folder)
    subprocess.run([engine_python("pytorch"), "-B", "save_with_torch.py"], cwd=folder, check=True)
    return folder


def golden(folder):
    return ["--inputs", folder / "inputs.npz", "--expected", folder / "expected.npz"]


@pytest.mark.parametrize(
    ("model", "weights", "kind"),
    [
        ("net.pt2", None, "pt2"),
        ("scripted.pt", None, "torchscript"),
        ("net.py:build", "checkpoint.pth", "factory"),
        ("net.py:Net", "weights.safetensors", "factory"),
    ],
)
def test_pytorch_runs_its_own_formats_and_exports_them_once(lockstep, torch_files, model, weights, kind):
    flags = [*golden(torch_files), *(["--weights", torch_files / weights] if weights else [])]
    outcome = lockstep.run(f"{torch_files}/{model}", "pytorch", "onnxruntime", "megengine", flags=flags)
    assert_all_agree(outcome)
    assert [result["format"] for result in outcome.case["results"]] == [kind, "onnx", "onnx"]
    assert outcome.results["pytorch"]["converter"] is None
    assert "first use" not in lockstep.run(f"{torch_files}/{model}", "onnxruntime", flags=flags).text


def test_a_factory_with_random_weights_and_no_shapes_runs_and_exports(lockstep, torch_files, launcher):
    flags = ["--export", "kept", "--save-outputs"]
    outcome = lockstep.run(f"{torch_files}/net.py:build", "pytorch", "tvm", flags=flags, launcher=launcher)
    assert_all_agree(outcome)
    assert "assumed image is 1x3x224x224" in outcome.text
    kept = lockstep.folder / "kept" / "pytorch"
    subprocess.run([engine_python("pytorch"), "-I", kept / "run.py", kept / "inputs.npz", kept / "o.npz"], check=True)
    saved = np.load(outcome.folder / outcome.results["pytorch"]["outputs_file"])
    np.testing.assert_allclose(np.load(kept / "o.npz")["logits"], saved["logits"], rtol=1e-5, atol=1e-6)


def test_a_traced_model_knows_its_shapes(lockstep, torch_files):
    outcome = lockstep.run(torch_files / "traced.pt", "pytorch", "onnxruntime", flags=["--batch-size", 3])
    assert_all_agree(outcome)
    assert outcome.case["inputs"] == [{"name": "image", "shape": [3, 3, 8, 8], "dtype": "float32"}]


def test_sets_of_other_shapes_and_who_compiles_for_each(lockstep, torch_files):
    random = np.random.default_rng(0)
    for name, shape in (("a", (2, 3, 8, 8)), ("b", (3, 3, 12, 10))):
        np.save(lockstep.folder / f"{name}.npy", random.random(shape, np.float32))
    flags = ["--inputs", "a.npy", "--inputs", "b.npy"]
    outcome = lockstep.run(
        f"{torch_files}/net.py:build", "pytorch:stock", "onnxruntime:stock", "megengine", flags=flags
    )
    assert_all_agree(outcome)
    assert outcome.case["mix"]["sizes"] == [2 * 8 * 8, 3 * 12 * 10]
    assert [result["mix"]["buckets"] for result in outcome.case["results"]] == [[], [], outcome.case["mix"]["sizes"]]


@pytest.mark.parametrize("files", [["x.npy", "y.npy"], ["both.npz"]])
def test_files_are_matched_to_the_parameters_of_forward(lockstep, torch_files, files):
    arrays = {"x": np.float32([[1], [2]]), "y": np.float32([[10], [20]])}
    np.savez(lockstep.folder / "both.npz", **arrays)
    for name, array in {**arrays, "sum": sum(arrays.values())}.items():
        np.save(lockstep.folder / f"{name}.npy", array)
    flags = [*(word for file in files for word in ("--inputs", file)), "--expected", "sum.npy"]
    assert_all_agree(lockstep.run(f"{torch_files}/net.py:Pair", "pytorch", "onnxruntime", flags=flags))


def test_a_model_that_cannot_be_exported_still_runs_on_pytorch(lockstep, torch_files):
    outcome = lockstep.run(f"{torch_files}/net.py:branching", "pytorch", "onnxruntime", flags=["--shape", "x=4"])
    assert outcome.statuses == ["ok", "unsupported"]
    assert "cannot export it to ONNX" in outcome.results["onnxruntime"]["message"]


@pytest.mark.parametrize(
    ("model", "weights", "message"),
    [
        ("checkpoint.pth", None, "run file.py:factory or mm:CONFIG.py with --weights"),
        ("net.py", None, "net.py:FUNCTION"),
        ("net.py:biuld", None, "has no function 'biuld'; it has: Net, build"),
        ("net.py:build", "whole-model.pth", "holds more than tensors"),
        ("net.py:branching", "checkpoint.pth", "which the model lacks"),
        ("truncated.pt2", None, "is truncated"),
        ("pointer.pt2", None, "Git LFS pointer"),
        ("net.py:build", "pointer.pt2", "Git LFS pointer"),
        ("truncated.mge", None, "is no MegEngine graph, or is truncated"),
    ],
)
def test_what_is_no_model_is_named(lockstep, torch_files, model, weights, message):
    (torch_files / "truncated.pt2").write_bytes((torch_files / "net.pt2").read_bytes()[:3000])
    (torch_files / "truncated.mge").write_bytes(b"mgb0001")
    (torch_files / "pointer.pt2").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    outcome = lockstep.run(f"{torch_files}/{model}", flags=["--weights", torch_files / weights] if weights else [])
    assert outcome.code == 2, outcome
    assert message in outcome.text, outcome


@pytest.mark.parametrize(("engine", "file", "name"), [("megengine", "model.mge", "input0"), ("tvm", "model.so", "x")])
def test_a_format_of_one_engine_runs_on_that_engine_alone(lockstep, dense, engine, file, name):
    first = lockstep.run(dense, engine, flags=["--export", "kept", "--save-outputs"], out="first")
    inputs = np.load(lockstep.folder / "kept" / engine / "inputs.npz")["x"]
    np.save(lockstep.folder / "x.npy", inputs)
    np.save(lockstep.folder / "y.npy", np.load(first.folder / first.results[engine]["outputs_file"])["y"])
    shutil.copy(lockstep.folder / "kept" / engine / file, lockstep.folder)
    outcome = lockstep.run(file, flags=["--inputs", "x.npy", "--expected", "y.npy"])
    assert_all_agree(outcome)
    assert [*outcome.results] == [engine]
    assert outcome.case["inputs"] == [{"name": name, "shape": [1, 32], "dtype": "float32"}]
    outcome = lockstep.run(file, f"{engine}:stock", engine, "onnxruntime")
    assert outcome.statuses == ["ok", "ok", "unsupported"]
    assert outcome.results[engine]["agrees"] is True
    assert "which none of the backends reads" in lockstep.run(file, "onnxruntime").text


def test_output_name_picks_outputs_and_inner_tensors(lockstep, tmp_path):
    g = Graph()
    hidden = g.Relu(g.MatMul(g.input("x", 2, 64), g.weights(64, 64)), name="hidden")
    g.output(g.Det(g.Reshape(hidden, [2, 8, 8])), g.Neg(hidden, name="negated"))
    model = g.save(tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    outcome = lockstep.run(model, *ENGINES, flags=["--output-name", "hidden", "--output-name", "negated_out0"])
    assert_all_agree(outcome)  # MegEngine has no Det, so the rest was cut away
    assert {tuple(o["name"] for o in r["outputs"]) for r in outcome.case["results"]} == {
        ("hidden_out0", "negated_out0")
    }
    assert "did you mean 'hidden'?" in lockstep.run(model, flags=["--output-name", "hiden"]).text


def test_output_name_on_pytorchs_own_format(lockstep, torch_files):
    flags = [*golden(torch_files), "--output-name", "features"]
    outcome = lockstep.run(torch_files / "net.pt2", "pytorch", "onnxruntime", flags=flags)
    assert_all_agree(outcome)
    assert [(r["format"], [o["name"] for o in r["outputs"]]) for r in outcome.case["results"]] == [
        ("pt2", ["features"]),
        ("onnx", ["features"]),
    ]


@pytest.mark.parametrize("threshold", [0.6, 2.0], ids=["detections", "none"])
def test_a_detector_whose_shapes_depend_on_the_data_works_or_is_refused(lockstep, tmp_path, threshold):
    g = Graph()
    x = g.Resize(g.Conv(g.input("image", 1, 3, 8, 8), g.weights(5, 3, 3, 3), pads=[1] * 4), "", [1, 1, 2, 2.0])
    rows = g.Transpose(g.Reshape(x, [5, 256]))
    # Nearest resizing repeats values, and a ramp keeps them from tying.
    scores, picks = g.TopK(
        g.Sigmoid(g.Add(g.Gather(rows, np.int64(4), axis=1), np.linspace(0, 0.5, 256))), [40], outputs=2
    )
    corners = g.Slice(g.Gather(rows, picks), [0], [2], [1])
    boxes = g.Concat(corners, g.Add(corners, 1.0), axis=1)
    kept = g.NonMaxSuppression(g.Unsqueeze(boxes, [0]), g.Reshape(scores, [1, 1, 40]), [20], [0.5], [threshold])
    chosen = g.Gather(kept, np.int64(2), axis=1)
    g.output(g.Gather(boxes, chosen), g.Gather(scores, chosen))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), *ENGINES)
    results = outcome.case["results"]
    # Finding nothing on every input is no evidence.
    ran = ("ok", None if threshold > 1 else True)
    assert [(r["status"], r["agrees"]) for r in results[:2]] == [ran] * 2, outcome
    assert {(r["status"], r["agrees"]) for r in results} <= {ran, ("unsupported", None)}, outcome
    assert (results[0]["outputs"][0]["shape"][0] == 0) == (threshold > 1)


@pytest.mark.full
def test_a_model_of_over_two_gigabytes(lockstep, tmp_path):
    rows, width, g = 70_000, 4096, Graph()
    tables = []
    for name in ("first", "second"):
        values = np.memmap(tmp_path / name, np.float32, "w+", shape=(rows, width))
        values[:] = np.arange(rows)[:, None] / rows
        values.flush()
        table = onnx.TensorProto(name=name, data_type=1, dims=[rows, width], data_location=onnx.TensorProto.EXTERNAL)
        table.external_data.add(key="location", value=name)
        tables.append(table)
    g.initializers += tables
    ids = g.input("ids", 4, dtype="int64")
    g.output(g.Add(g.Gather("first", ids), g.Gather("second", ids)))
    (tmp_path / "m.onnx").write_bytes(g.model().SerializeToString())
    assert_all_agree(lockstep.run("m.onnx", *ENGINES))


@pytest.mark.full
def test_onnx_runtime_takes_a_library_of_custom_operators(lockstep, tmp_path):
    subprocess.run(
        [
            uv.find_uv_bin(),
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--python",
            engine_python("onnxruntime"),
            "--target",
            tmp_path / "more",
            "onnxruntime-extensions==0.15.2",
        ],
        check=True,
    )
    [library] = (tmp_path / "more").glob("onnxruntime_extensions/*.so")
    g = Graph()
    g.output(g.Relu(g.input("x", 2, 3)))
    model = g.model()
    model.graph.node[0].CopyFrom(
        onnx.helper.make_node("NegPos", ["x"], ["negative", "Relu_0_out0"], domain="ai.onnx.contrib")
    )
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    onnx.save(model, tmp_path / "m.onnx")
    outcome = lockstep.run("m.onnx", f"with=onnxruntime:custom-op-lib='{library}'", "onnxruntime")
    assert outcome.statuses == ["ok", "unsupported"], outcome
