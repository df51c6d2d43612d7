"""The option `model`, on the files that users ship, and the settings that they ship them with."""

import subprocess

import numpy as np
import pytest

from support import ENGINES, Graph, Lockstep, assert_all_agree, engine_python

ALL = [*ENGINES, "openvino"]
TO_ORT = """
import onnxruntime as ort
options = ort.SessionOptions()
options.optimized_model_filepath = "m.ort"
ort.InferenceSession("renamed.onnx", options)
"""
TO_IR = """
import openvino as ov
ov.save_model(ov.Core().read_model("renamed.onnx"), "m.xml", compress_to_fp16=False)
ov.save_model(ov.Core().read_model("renamed.onnx"), "half.xml")
"""
TO_TORCH = """
import numpy as np, torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.tensor(np.load("weights.npy")))

    def forward(self, p, q):
        return (p @ self.weights - q).tanh(), q * 2

example = torch.zeros(2, 8), torch.ones(2, 8)
torch.jit.trace(Net(), example).save("m.pt")
torch.export.save(torch.export.export(Net(), example), "m.pt2")
"""


def save(path, weights, names=("a", "b", "y", "z")):
    g = Graph()
    first, second = (g.input(name, 2, 8) for name in names[:2])
    g.output(g.Tanh(g.Sub(g.MatMul(first, weights), second)), name=names[2])
    g.output(g.Mul(second, 2.0), name=names[3])
    return g.save(path)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A folder with a model of two inputs and two outputs in every format, most of them under other names."""
    folder = tmp_path_factory.mktemp("builds")
    np.save(folder / "weights.npy", weights := np.random.default_rng(0).standard_normal((8, 8), np.float32))
    save(folder / "m.onnx", weights)
    save(folder / "changed.onnx", weights * 1.1)
    save(folder / "renamed.onnx", weights, ("in:0", "a:1", "Sub_1_out0/x", "y:1"))
    for engine, script in (("onnxruntime", TO_ORT), ("openvino", TO_IR), ("pytorch", TO_TORCH)):
        subprocess.run([engine_python(engine), "-c", script], cwd=folder, check=True)
    lockstep = Lockstep(folder)
    assert_all_agree(lockstep.run("renamed.onnx", *ALL, flags=["--export", "kept"]))
    return lockstep


FILES = {
    "onnxruntime": ["renamed.onnx", "m.ort"],
    "openvino": ["m.xml"],
    "pytorch": ["m.pt", "m.pt2"],
    "tvm": ["kept/tvm/model.so"],
    "tvm-lockstep": [],
    "megengine": ["kept/megengine/model.mge"],
}


@pytest.mark.parametrize("engine", ALL)
def test_each_format_is_checked_against_the_original(shipped, engine):
    backends = [f"{engine}:model={file}" for file in (*FILES[engine], f"kept/{engine}")]
    outcome = shipped.run("m.onnx", "onnxruntime", *backends, flags=["--export", f"again-{engine}", "--save-outputs"])
    assert_all_agree(outcome)
    assert {one["options"].get("optimisations", "") for one in outcome.case["results"][:-1]} == {""}
    assert outcome.text.count("matched by order") == len(backends)
    # The export of a build takes the names of the model that it stood beside.
    result = outcome.case["results"][len(FILES[engine]) or 1]
    script = [engine_python(engine), "-I", f"{result['export']}/run.py", f"{result['export']}/inputs.npz", "y.npz"]
    subprocess.run(script, cwd=shipped.folder, check=True)
    for name, timed in np.load(outcome.folder / result["outputs_file"]).items():
        np.testing.assert_allclose(np.load(shipped.folder / "y.npz")[name], timed, atol=1e-5)
    outcome = shipped.run("changed.onnx", "onnxruntime", *backends)
    assert (outcome.code, {result["agrees"] for result in outcome.case["results"][1:]}) == (1, {False})


@pytest.mark.parametrize(("file", "engine"), [("m.ort", "onnxruntime"), ("m.xml", "openvino")])
def test_such_a_file_can_be_the_model_itself(shipped, file, engine):
    outcome = shipped.run(file)
    assert (outcome.code, [*outcome.results]) == (0, [engine])
    assert [one["name"] for one in outcome.case["inputs"]] == ["in:0", "a:1"]


def test_an_ir_with_rounded_weights_gets_the_tolerance_of_float16(shipped):
    outcome = shipped.run("m.onnx", "onnxruntime", "half=openvino:model=half.xml")
    assert_all_agree(outcome)
    assert outcome.results["half"]["outputs"][0]["tolerance_reason"] == "float16"
    outcome = shipped.run("m.onnx", "openvino:model=half.xml", "same=openvino:model=half.xml")
    assert outcome.results["same"]["outputs"][0]["tolerance_reason"] == "float32", (
        "rounding that both have excuses nothing"
    )


def test_an_export_is_never_run_at_a_size_that_it_was_not_made_for(lockstep, tmp_path):
    g = Graph()
    x = g.input("x", "batch", 2, 3)
    g.output(g.Reshape(g.Neg(x), g.Concat(g.Shape(x, end=1), [-1], axis=0)))
    g.save(tmp_path / "m.onnx")
    assert lockstep.run("m.onnx", "pytorch", "megengine", flags=["--export", "kept"]).code == 0
    (tmp_path / "kept" / "pytorch" / "inputs.npz").unlink()
    outcome = lockstep.run("m.onnx", "onnxruntime", "pytorch:model=kept/pytorch", "megengine:model=kept/megengine")
    assert_all_agree(outcome)
    assert "batch fixed at 1" in outcome.text


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("tvm:model=m.ort", "is a model in ONNX Runtime's own format, which tvm does not read"),
        ("tvm:model=kept/pytorch", "is an export for pytorch, not tvm"),
        ("tvm:model=kept", "name one backend's, as kept/megengine"),
    ],
)
def test_a_file_for_another_engine_is_named(shipped, backend, message):
    outcome = shipped.run("m.onnx", backend)
    assert (outcome.code, message in outcome.text) == (2, True), outcome


def test_a_library_for_other_shapes_is_refused_and_a_second_size_is_no_mismatch(lockstep, dense):
    assert lockstep.run(dense, "tvm", flags=["--export", "kept", "--batch-size", 1]).code == 0
    for file in ("kept/tvm", "kept/tvm/model.so"):
        outcome = lockstep.run(dense, "onnxruntime", f"tvm:model={file}")
        assert_all_agree(outcome)
        assert "batch fixed at 1" in outcome.text
        assert lockstep.run(dense, f"tvm:model={file}", flags=["--batch-size", 3]).code == 2


@pytest.mark.full
def test_aotinductor_compiles_and_its_package_is_a_model(shipped):
    outcome = shipped.run("m.onnx", "onnxruntime", "aot=pytorch:aot", flags=["--export", "ahead"])
    assert_all_agree(outcome)
    subprocess.run([engine_python("pytorch"), "-I", "ahead/aot/run.py"], cwd=shipped.folder, check=True)
    backends = ["pytorch:model=ahead/aot/model.pt2", "pytorch:model=ahead/aot"]
    assert_all_agree(shipped.run("m.onnx", "onnxruntime", *backends))
    assert shipped.run("changed.onnx", "onnxruntime", backends[0]).code == 1
    assert_all_agree(shipped.run("m.pt2", "onnxruntime", "pytorch:aot"))


def test_session_options_and_config_entries_reach_onnx_runtime_and_its_export(lockstep, tmp_path):
    g = Graph()
    g.output(g.Relu(g.Gemm(g.input("x", 2, 8), g.weights(8, 8))), g.Mul("x", np.float32(1e-39)))
    g.save(tmp_path / "m.onnx")
    backends = [
        "basic=onnxruntime:graph-optimization-level=basic,execution-mode=parallel,enable-mem-pattern=false",
        "flushed=onnxruntime:config.session.set_denormal_as_zero=1",
    ]

    def effects(outcome):
        results = outcome.case["results"]
        denormals = [[*np.load(outcome.folder / one["outputs_file"]).values()][1].any() for one in results]
        return ["FusedGemm" in {x["kind"] for x in one["profile"]} for one in results], denormals

    flags = ["--profile", "--save-outputs"]
    assert effects(lockstep.run("m.onnx", *backends, flags=[*flags, "--export", "kept"])) == (
        [False, True],
        [True, False],
    )
    exports = [f"onnxruntime:model=kept/{name}" for name in ("basic", "flushed")]
    assert effects(lockstep.run("m.onnx", *exports, flags=flags)) == ([False, True], [True, False])


def test_properties_reach_openvino_and_a_wrong_one_is_named(lockstep, dense):
    backends = ["openvino:property.PERFORMANCE_HINT=THROUGHPUT", "openvino:property.PERFORMANCE_HNT=LATENCY"]
    outcome = lockstep.run(dense, *backends)
    assert outcome.statuses == ["ok", "unsupported"]
    assert outcome.case["results"][0]["options"]["property.PERFORMANCE_HINT"] == "THROUGHPUT"
    assert "PERFORMANCE_HNT" in outcome.case["results"][1]["message"]
