"""`lockstep compress` and its exports, through real services. with_torch/ tests each tool."""

import shutil
import signal
import subprocess
import sys
import tarfile

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from PIL import Image

from lockstep._render.markdown import to_markdown
from lockstep._schema.files import read_report
from networks import classifier, images
from support import ROOT, SAMPLES, TESTS, Graph, Lockstep, assert_all_agree, files_holding

FACTORY = f"{TESTS / 'models' / 'small.py'}:residual"


def scores(model, batch):
    whole = onnx.version_converter.convert_version(onnx.load(model), 21)
    return ReferenceEvaluator(whole).run(None, {"image": batch})[0]


def stages_of(outcome):
    return {stage["name"]: stage for stage in outcome.report["compression"]["stages"]}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    model, test = classifier(folder / "m.onnx"), images(301, 1)
    labels = scores(model, test).argmax(1)
    labels[:43] = (labels[:43] + 1) % 5
    np.savez(folder / "test.npz", image=test, labels=labels)
    np.save(folder / "calibration.npy", np.concatenate([images(20, 0), test[:3]]))
    flags = ["--quantize", "--calibration-data", "calibration.npy", "--test-data", "test.npz", "--export", "m.tar.gz"]
    flags += ["--batch-size", 8, "--min-accuracy", 50, "--max-drop", 5]
    return Lockstep(folder).run(model, "ours=tvm-lockstep", command="compress", flags=flags)


def test_each_stage_has_the_figures_that_its_file_gives(quantized):
    assert_all_agree(quantized)
    baseline, after, compiled = stages_of(quantized).values()
    data, model = np.load(quantized.folder.parent / "test.npz"), quantized.folder / "export" / "model.onnx"
    ours, theirs = (scores(path, data["image"]) for path in (model, quantized.folder.parent / "m.onnx"))
    assert baseline["accuracy"]["samples"] == 301
    assert baseline["accuracy"]["top1"] == pytest.approx(258 / 301)
    for stage in (after, compiled):
        assert stage["accuracy"]["top1"] == pytest.approx((ours.argmax(1) == data["labels"]).mean(), abs=0.004)
        assert stage["rel_rms"] == pytest.approx(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs), rel=0.02)
        assert stage["macs"] == baseline["macs"] == 36 * 8 * 9 + 16 * 16 * 72 + 5 * 256
        assert stage["size_bytes"] == model.stat().st_size < baseline["size_bytes"]
    slow, fast = quantized.case["results"]
    assert compiled["speed_up"]["ratio"] == pytest.approx(1 / fast["vs_reference"]["ratio"])
    assert slow["simulates_int8"] is None
    assert fast["simulates_int8"] is False


def test_the_tools_never_see_test_samples(quantized):
    assert "3 samples are in the test data too, and were left out" in quantized.text
    assert "calibrate and search on 20 samples" in quantized.text


@pytest.mark.parametrize("flags", [[], ["--activation-bits", 6], ["--weight-scale", "per_tensor"]], ids=str)
def test_onnx_runtime_finds_an_integer_kernel_for_every_layer(lockstep, tmp_path, flags):
    g = Graph()
    x = g.Relu(g.Conv(g.input("image", "N", 1, 8, 8), g.weights(8, 1, 3, 3), g.weights(8)))
    tokens = g.Reshape(g.Conv(x, g.weights(4, 8, 3, 3)), np.array([-1, 4, 16]))
    g.output(g.Add(g.MatMul(tokens, g.weights(16, 5)), g.weights(5)))
    np.save(tmp_path / "x.npy", images(16, 0))
    flags = ["--quantize", "--calibration-data", "x.npy", "--skip-conv", "none", "--profile", *flags]
    assert_all_agree(outcome := lockstep.run(g.save(tmp_path / "m.onnx"), command="compress", flags=flags))
    kinds = [operator["kind"] for operator in outcome.results["compressed"]["profile"]]
    assert kinds.count("QLinearConv") == 2
    assert {*kinds} & {"Conv", "FusedConv", "Gemm", "MatMul"} == set()


def test_every_form_of_the_report_has_the_stages_and_the_layers(quantized):
    page, text = (quantized.folder / "report.html").read_text(), to_markdown(read_report(quantized.folder))
    for form in (page, text, quantized.stdout):
        assert "compiled for ours" in form
        assert "conv 1" in form
    assert "<b>body" not in page + text
    assert page.count('<svg class="bar"') == 3 * 4


def test_an_export_is_checked_against_its_golden_outputs(quantized, lockstep, tmp_path):
    archive = quantized.folder.parent / "m.tar.gz"
    with tarfile.open(archive) as packed:
        assert {"model.onnx", "config.json", "report.html", "compiled/ours/model.so"} <= {*packed.getnames()}
    assert_all_agree(outcome := lockstep.run(archive))
    assert outcome.case["reference"] == "expected"
    assert [result["engine"] for result in outcome.case["results"]] == ["tvm-lockstep"]
    shutil.copytree(quantized.folder / "export", tmp_path / "changed")
    np.savez(tmp_path / "changed" / "outputs.npz", scores=np.load(tmp_path / "changed" / "outputs.npz")["scores"] * 1.3)
    assert lockstep.run("changed", "onnxruntime").code == 1


def test_an_export_holds_none_of_the_users_samples(quantized):
    given = quantized.folder.parent
    for sample in (np.load(given / "test.npz")["image"][0], np.load(given / "calibration.npy")[0]):
        assert files_holding(quantized.folder / "export", sample) == []
    assert np.load(quantized.folder / "export" / "inputs.npz")["image"].shape == (8, 1, 8, 8)


@pytest.mark.parametrize("has_labels", [True, False])
def test_a_loss_beyond_the_default_limit_fails_and_exports_nothing(lockstep, tmp_path, has_labels):
    g = Graph()
    # One feature is so large that int8 leaves nothing of the others, which decide the class.
    g.output(g.MatMul(g.input("x", "N", 9), np.eye(9, 8, -1)))
    rows = np.random.default_rng(0).standard_normal((64, 9), np.float32)
    rows[:, 0] = 1e4
    np.save(tmp_path / "calibration.npy", rows[:16])
    np.savez(tmp_path / "test.npz", x=rows[16:], **({"labels": rows[16:, 1:].argmax(1)} if has_labels else {}))
    flags = ["--quantize", "--calibration-data", "calibration.npy", "--test-data", "test.npz", "--export", "shipped"]
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), command="compress", flags=flags)
    assert outcome.code == 1, outcome
    assert "default limit" in outcome.case["findings"][0]
    assert [*tmp_path.rglob("model.onnx")] == []


def test_an_export_of_format_1_opens(lockstep):
    assert_all_agree(lockstep.run(SAMPLES / "export-1"))
    assert read_report(SAMPLES / "export-1").compression.stages[1].name == "quantize"


def test_missed_gates_exit_1_and_export_nothing(quantized, lockstep):
    given = quantized.folder.parent
    flags = ["--quantize", "--calibration-data", given / "calibration.npy", "--test-data", given / "test.npz"]
    flags += ["--weight-bits", 2, "--min-accuracy", 85, "--max-drop", 1, "--min-speedup", 500, "--batch-size", 64]
    flags += ["--distill", "--epochs", 1, "--train-data", given / "calibration.npy", "--export", "deployed"]
    outcome = lockstep.run(given / "m.onnx", command="compress", flags=flags)
    assert outcome.code == 1, outcome
    assert [next(word for word in line.split() if word[:2] == "--") for line in outcome.case["findings"]] == [
        "--min-speedup", "--min-accuracy", "--max-drop"
    ]  # fmt: skip
    assert not (outcome.folder / "export").exists()
    assert not (outcome.folder.parent / "deployed").exists()


def test_photographs_alone_will_do_and_backends_that_simulate_are_labelled(lockstep, tmp_path, launcher):
    (tmp_path / "photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (9, 8, 8), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{index}.png")
    flags = ["--quantize", "--calibration-data", "photos", "--calibration-samples", 7]
    model = classifier(tmp_path / "m.onnx", batch=2)
    outcome = lockstep.run(model, "pytorch", "megengine", command="compress", flags=flags, launcher=launcher)
    assert_all_agree(outcome)
    last = stages_of(outcome)["compiled for pytorch"]
    assert last["accuracy"]["top1"] is None
    assert last["accuracy"]["samples"] == 7
    assert 0 < last["rel_rms"] < 0.05
    assert "its time says nothing of int8's speed (in all cases)" in outcome.text


def test_an_interrupted_pipeline_resumes_and_distilling_recovers(lockstep, tmp_path):
    # Steps are cached by their data, so this must be new each time.
    np.save(tmp_path / "train.npy", images(1024, None))
    np.save(tmp_path / "test.npy", images(100, 1))
    flags = ["--prune", "--distill", "--train-data", "train.npy", "--test-data", "test.npy", "--epochs", 1]
    process = lockstep.start("compress", FACTORY, *flags, "--launcher", "local", "--out", "first")
    next(line for line in process.stderr if line.startswith("Running distill"))
    process.send_signal(signal.SIGINT)
    interrupted = lockstep.finish(process, "first")
    assert interrupted.code == 130
    assert [*stages_of(interrupted)] == ["baseline", "prune"]

    outcome = lockstep.run(FACTORY, command="compress", flags=flags)
    assert_all_agree(outcome)
    assert "Resuming: prune" in outcome.text
    assert "Running prune" not in outcome.text
    baseline, pruned, distilled, compiled = stages_of(outcome).values()
    assert 0.4 < compiled["macs"] / baseline["macs"] <= 0.5
    assert compiled["rel_rms"] == pytest.approx(distilled["rel_rms"], rel=1e-3)
    assert distilled["rel_rms"] < 0.9 * pruned["rel_rms"]
    assert scores(outcome.folder / "export" / "model.onnx", images(5, 2)).shape == (5, 4)


@pytest.mark.full
def test_the_quick_benchmark():
    script = ROOT / "benchmarks" / "compression.py"
    done = subprocess.run([sys.executable, script, "--quick", "vit"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "int8 on tvm-lockstep" in done.stdout


@pytest.mark.full
def test_minilm_in_dynamic_int8(lockstep, tmp_path):
    lines = ["The cat sleeps on the sofa.", "A kitten is napping on the couch.", "Interest rates rose again."]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    flags = ["--quantize", "--dynamic", "--test-data", "text.txt", "--dim", "sequence_length=16"]
    outcome = lockstep.run("hf:Xenova/all-MiniLM-L6-v2", command="compress", flags=flags)
    assert_all_agree(outcome)
    baseline, _, compiled = stages_of(outcome).values()
    nodes = onnx.load(outcome.folder / "export" / "model.onnx").graph.node
    assert sum(node.op_type == "MatMulInteger" for node in nodes) == 6 * 6
    assert compiled["rel_rms"] < 0.2
    assert compiled["size_bytes"] < 0.7 * baseline["size_bytes"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "name what to do"),
        (["--prune"], "give file.py:factory"),
        (["--quantize"], "pass --calibration-data"),
        (["--quantize", "--epochs", 3], "--epochs goes with --distill"),
        (["--quantize", "--weight-bits", 9], "--weight-bits must be at most 8, not 9"),
        (["--quantize", "--dynamic", "--distill"], "pass --train-data"),
        (["--quantize", "--dynamic", "--max-drop", 1], "accuracy needs labels"),
        (["--quantize", "--distill", "--train-data", "x.npy", "--test-data", "x.npy"], "every sample is in the test"),
        (["--quantize", "--dynamic", "--return-to-float"], "pass --max-drop"),
        (["--quantize", "--dynamic", "--attention"], "not with --dynamic"),
        (["--quantize", "--calibration-data", "gone.npy"], "--calibration-data"),
        (["--quantize", "--dynamic", "--export", "x.npy"], "x.npy exists and is no earlier export"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_any_work(lockstep, tmp_path, flags, message):
    np.save(tmp_path / "x.npy", images(4, 0))
    outcome = lockstep.run(classifier(tmp_path / "m.onnx"), command="compress", flags=flags)
    assert outcome.code == 2, outcome
    assert message in outcome.text, outcome
    assert "Measuring" not in outcome.text, outcome
