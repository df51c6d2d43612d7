"""`load-and-run`, `profile` and `import-log`."""

import json
import os
import pickle
import re
import subprocess

import numpy as np
import pytest
from PIL import Image

from lockstep_proto._tensors import set_sha256
from support import HAS_NCHW88, SAMPLES, Graph, Lockstep, engine_python

MODELS = SAMPLES.with_name("models")
LINE = (
    r"iter (\d+): duration=([\d.]+)\(([\d.]+)\)s average=[\d.]+s avg_speed=[\d.]+(\w+)/s time=[\d.]+s"
    r" output_rms=\[(.*)\]"
)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mge")
    subprocess.run(
        [engine_python("megengine"), MODELS / "dump_with_megengine.py"], cwd=folder, check=True, capture_output=True
    )
    return folder / "net.mge"


def load_and_run(lockstep, net, *flags):
    return lockstep("load-and-run", net, "--launcher", "local", "--out", "out", *flags)


def rms(array):
    return f"{np.sqrt(np.mean(np.square(array, dtype=float))):.3g}"


def test_its_defaults_are_the_tools(lockstep, net):
    outcome = load_and_run(lockstep, net, "--calc-output-rms")
    [(number, duration, device, unit, figures)] = re.findall(LINE, outcome.stdout)
    # The tool draws for each input in the order in which it finds them, from the last output back.
    data = np.random.RandomState(0).uniform(size=2 + 2 * 8 * 6 * 6)[2:].reshape(2, 8, 6, 6)
    assert outcome.code == 0
    assert number == "0"
    assert unit == "sample"
    assert figures.split(", ")[1:] == [rms(data), "0"]
    assert float(duration) >= float(device)
    result = outcome.results["megengine"]
    assert result["inputs_sha256"] == set_sha256({"data": data.astype("float32"), "my:label": np.zeros(2, "int32")})
    assert result["threads"] == 1
    assert [name for name, value in result["options"].items() if value == "true"] == ["stock"]


def test_descriptors_distributions_picked_outputs_and_the_log(lockstep, net):
    flags = [
        "-d",
        "cpux",
        "--iter",
        3,
        "--warm-up",
        2,
        "--seed",
        5,
        "--batchsize",
        4,
        "--calc-output-rms",
        "-v",
        "--log",
        "run.log",
    ]
    flags += ["--input-desc", "data:1,8,5,5;my:label:1", "--rng", "my:label:randint(low=0,high=1000,size={})"]
    outcome = load_and_run(lockstep, net, *flags, "--output-name", "labels", "hidden")
    random = np.random.RandomState(5)
    lines = re.findall(LINE, outcome.stdout)
    assert [line[4].split(", ")[0] for line in lines] == [rms(random.randint(0, 1000, 4))] * 3, outcome
    assert [output["shape"] for output in outcome.results["megengine"]["outputs"]] == [[4], [4, 8, 3, 3]]
    assert re.findall(LINE, (lockstep.folder / "run.log").read_text()) == lines
    assert "input data: float32 4x8x5x5" in outcome.stdout


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_loaded_rows_are_repeated_for_an_onnx_model(lockstep, dense, protocol):
    rows = np.asfortranarray(np.random.default_rng(0).random((2, 32), np.float32))
    (lockstep.folder / "in.pkl").write_bytes(pickle.dumps(rows if protocol == 2 else {"x": rows}, protocol))
    outcome = load_and_run(lockstep, dense, "--load-input-data", "in.pkl", "--batchsize", 6)
    assert outcome.results["megengine"]["inputs_sha256"] == set_sha256({"x": np.repeat(rows, 3, axis=0)})
    assert "batch/s" in outcome.stdout
    assert (
        "must be a multiple of the 2 rows"
        in load_and_run(lockstep, dense, "--load-input-data", "in.pkl", "--batchsize", 3).text
    )


def test_fast_run_takes_a_graph_with_a_batch_norm(lockstep):
    flags = ["--fast-run", "--weight-preprocess", "--optimize-for-inference", "--enable-fuse-conv-bias-nonlinearity"]
    outcome = load_and_run(lockstep, MODELS / "batch_norm.mge", *flags)
    assert outcome.statuses == ["ok"], outcome
    assert "fast-run does nothing" not in outcome.text


def test_the_files_that_it_writes(lockstep, net):
    flags = [
        "--dump-cpp-model",
        "whole.mge",
        "--profile",
        "profile.json",
        "--get-static-mem-info",
        "memory",
        "--calc-output-rms",
    ]
    flags += ["--fast-run", "--reproducible", "--weight-preprocess", "--focused-nvprof"]
    outcome = load_and_run(lockstep, net, *flags, "--optimize-for-inference", "--enable-fuse-conv-bias-nonlinearity")
    assert outcome.code == 0, outcome
    assert outcome.results["megengine"]["options"]["embed-input"] == "true", outcome
    assert "focused-nvprof does nothing without a GPU" in outcome.text
    operators = json.loads((lockstep.folder / "profile.json").read_text())["graph_exec"]["operator"]
    assert "ConvBiasForward" in {operator["type"] for operator in operators.values()}
    assert any(path.stat().st_size for path in (lockstep.folder / "memory").iterdir())
    again = load_and_run(lockstep, "whole.mge", "--calc-output-rms")
    assert again.case["inputs"] == []
    assert re.findall(LINE, again.stdout)[0][4] == re.findall(LINE, outcome.stdout)[0][4]


def test_each_rewrite_works_or_says_why_not(lockstep, net):
    names = [
        "io16xc32",
        "ioc16",
        "hwcd4",
        "nchw4",
        "nchw88",
        "nchw44",
        "nchw44-dot",
        "nchw32",
        "chwn4",
        "fuse-conv-bias-with-z",
        "embed-input",
    ]
    backends = [f"{name}=megengine:stock,{'enable-' * (name != 'embed-input')}{name}" for name in names]
    outcome = lockstep.run(net, "megengine:stock", *backends, flags=["--tolerance", 1e-2, "--threads", 1], iterations=1)
    said = {label: " ".join([*r["notes"], r["message"] or ""]).strip() for label, r in outcome.results.items()}
    assert {r["agrees"] for r in outcome.case["results"] if r["status"] == "ok"} == {True}, outcome
    assert {r["status"] for r in outcome.case["results"]} <= {"ok", "unsupported"}, outcome
    works = ["embed-input", "fuse-conv-bias-with-z", *["nchw88"] * HAS_NCHW88]
    assert {name: name in said[name] for name in names} == {name: name not in works for name in names}, said


def test_megengine_takes_a_library_of_custom_operators(lockstep):
    subprocess.run([engine_python("megengine"), MODELS / "dump_custom_operator.py"], cwd=lockstep.folder, check=True)
    assert "needs a custom-op-lib" in load_and_run(lockstep, "custom.mge").text
    outcome = load_and_run(lockstep, "custom.mge", "--custom-op-lib", "twice.so", "--calc-output-rms")
    assert re.findall(LINE, outcome.stdout)[0][4] == rms(2 * np.random.RandomState(0).uniform(size=4)), outcome


class _Command:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--enable-nchw88"], 2, "needs --optimize-for-inference"),
        (["--optimize-for-inference", "--enable-nchw88", "--enable-nchw4"], 2, "do not go together"),
        (["--load-input-data", "command.pkl"], 2, "more than NumPy arrays and dicts"),
        (["--load-input-data", "objects.pkl"], 2, "more than NumPy arrays and dicts"),
        (["--input-desc", "z:1,32"], 2, "no input 'z'"),
        (["--fast-rnu"], 2, "--fast-run"),
        (["-d", "tpu"], 2, "there are cpux"),
        (["-d", "gpu4000"], 3, "GPU"),
    ],
)
def test_load_and_run_refuses(lockstep, dense, flags, code, message):
    (lockstep.folder / "command.pkl").write_bytes(pickle.dumps({"x": _Command()}))
    (lockstep.folder / "objects.pkl").write_bytes(pickle.dumps(np.array([{}], object)))
    outcome = load_and_run(lockstep, dense, *flags)
    assert outcome.code == code, outcome
    assert message in outcome.text, outcome
    assert not (lockstep.folder / "ran").exists()


@pytest.fixture
def mmdeploy(tmp_path):
    (tmp_path / "configs" / "_base_").mkdir(parents=True)
    (tmp_path / "configs" / "own").mkdir()
    (tmp_path / "images").mkdir()
    files = {
        "_base_/onnx.py": "onnx_config = dict(input_shape=None)\nbackend_config = dict(type='onnxruntime')",
        "own/deploy.py": "_base_ = ['../_base_/onnx.py']\nonnx_config = dict(input_shape=[2 * 3, 4])",
        "own/trt.py": "_base_ = './deploy.py'\nbackend_config = dict(type='tensorrt')",
        "own/model.py": "model = dict(data_preprocessor=dict(mean=[10, 20, 30], std=[2, 2, 2], bgr_to_rgb=True))",
    }
    for name, text in files.items():
        (tmp_path / "configs" / name).write_text(text + "\n")
    for name in ("a.PNG", "b.png", "c.bmp"):
        Image.new("RGB", (9, 9), (110, 20, 0)).save(tmp_path / "images" / name)
    g = Graph()
    g.output(g.input("x", "n", 3, "h", "w"), name="y")
    g.save(tmp_path / "end2end.onnx")
    lockstep = Lockstep(tmp_path)
    return lambda *words: lockstep("profile", *words, "--launcher", "local", "--out", "out", "--save-outputs")


def table(text):
    rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line.startswith("| ")
    )
    return {name: rest for name, *rest in rows}


def test_profile_prints_mmdeploys_tables_per_image(mmdeploy):
    outcome = mmdeploy(
        "images", "--model", "end2end.onnx", "--shape", "6x10", "--batch-size", 2, "--img-ext", ".png", "jpg"
    )
    rows, result = table(outcome.stdout), outcome.results["onnxruntime"]
    assert [rows[name] for name in ("batch size", "shape", "iterations", "warmup")] == [
        ["2"],
        ["6x10"],
        ["100"],
        ["10"],
    ]
    for name in ("Mean", "Median", "Min", "Max"):
        per_image = result["latency_ms"][name.lower()] / 2
        assert rows[name] == [f"{per_image:.3f}", f"{1000 / per_image:.3f}"]
    assert len(result["rounds"]) == 100
    assert "2 images, 218 drawn again" in outcome.text
    assert "per image and excludes preprocessing" in outcome.text


def test_profile_takes_backend_shape_and_normalisation_from_the_configs(mmdeploy):
    configs = ["configs/own/deploy.py", "configs/own/model.py", "images"]
    overrides = ["model.data_preprocessor.std=[4,2,1]"]
    outcome = mmdeploy(*configs, "--model", "end2end.onnx", "--num-iter", 2, "--warmup", 1, "--cfg-options", *overrides)
    assert outcome.code == 0, outcome
    pixels = np.load(outcome.folder / outcome.results["onnxruntime"]["outputs_file"])["y"]
    assert pixels.shape == (1, 3, 4, 6)
    assert pixels[0, :, 0, 0].tolist() == [25, 0, -30]
    refused = mmdeploy("configs/own/trt.py", *configs[1:], "--model", "end2end.onnx")
    assert refused.code == 2
    assert "the backend tensorrt, which Lockstep lacks" in refused.text


def test_an_override_that_would_change_nothing_is_refused_with_the_key_that_would(mmdeploy, tmp_path):
    """mmpretrain keeps `data_preprocessor` beside `model`, and not inside it."""
    (tmp_path / "configs/own/top.py").write_text("model = dict()\ndata_preprocessor = dict(mean=[10], std=[2])\n")
    words = ["configs/own/deploy.py", "configs/own/top.py", "images", "--num-iter", 1, "--model", "end2end.onnx"]
    assert "only these keys are read" in mmdeploy(*words, "--cfg-options", "unused=1").text
    refused = mmdeploy(*words, "--cfg-options", "model.data_preprocessor.std=[5]")
    assert refused.code == 2, refused
    assert "did you mean data_preprocessor.std?" in refused.text, refused
    outcome = mmdeploy(*words, "--cfg-options", "data_preprocessor.std=[5]")
    pixels = np.load(outcome.folder / outcome.results["onnxruntime"]["outputs_file"])["y"]
    assert pixels[0, :, 0, 0].tolist() == [-2, 2, 20]


def test_profile_points_a_bare_checkpoint_to_a_factory(mmdeploy, tmp_path):
    (tmp_path / "model.pth").write_bytes(pickle.dumps({}))
    outcome = mmdeploy("images", "--model", "model.pth")
    assert outcome.code == 2
    assert "file.py:factory" in outcome.text


LOG = (SAMPLES / "board.log").read_text()


def imported(lockstep, text, *flags, out="out", encoding="utf-8"):
    (lockstep.folder / f"{out} été.log").write_text(text, encoding=encoding, newline="")
    return lockstep("import-log", f"{out} été.log", "--out", out, *flags, out=out)


def test_a_log_is_kept_whole_and_compared(lockstep):
    outcome = imported(lockstep, LOG.replace("\n", "\x1b[0m\r\n"), out="old", encoding="utf-8-sig")
    result = outcome.results["board"]
    assert result["first_run_ms"] == 182.4
    assert result["latency_ms"]["median"] == 12.5
    assert result["log"]["blocks"] == ["load model: 41 ms\nconv1   3.1\nfc      0.4", "conv1   3.0\nfc      0.4"]
    assert result["log"]["summary"] == {
        "first_run": 182.4,
        "avg": 12.5,
        "fps": 80.0,
        "npu": {"time_us": 9000, "cores": [0, 1]},
    }
    assert imported(lockstep, LOG, "--latency-key", "time_us").results["board"]["latency_ms"]["median"] == 9
    imported(lockstep, LOG.replace("12.5", "40"), out="new")
    assert [lockstep("compare", *pair).code for pair in (("old", "new"), ("new", "old"))] == [1, 0]


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ("182.4 ms", "182.4 cycles", [], "no time in ms"),
        ("182.4 ms", "0.18 s", [], "the unit of avg is unknown"),
        ("'avg'", "'total'", [], "pass --latency-key"),
        ("", "", ["--latency-key", "first_run"], "never latency"),
        ("", "", ["--latency-key", "agv"], "did you mean 'avg'?"),
        ("12.5", "__import__('os').mkdir('ran')", [], "does not end with a Python literal"),
    ],
)
def test_a_log_that_cannot_be_trusted_is_refused(lockstep, old, new, flags, message):
    outcome = imported(lockstep, LOG.replace(old, new), *flags)
    assert outcome.code == 2, outcome
    assert message in outcome.text, outcome
    assert not (lockstep.folder / "ran").exists()


def test_logs_are_compared_on_one_figure_only(lockstep):
    imported(lockstep, LOG, out="old")
    imported(lockstep, LOG, "--latency-key", "time_us", out="other")
    refused = lockstep("compare", "old", "other")
    assert refused.code == 2, refused
    assert "the same --latency-key" in refused.text, refused
    imported(lockstep, LOG.replace("'avg': 12.5", "'avg_us': 40000"), out="new")
    assert lockstep("compare", "old", "new").code == 1
