"""Tests requests of several sizes: how they are timed, and that their exports take them."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from support import ROOT, Graph, Lockstep, assert_all_agree, engine_python

SYMBOLIC, FIXED = ["onnxruntime", "openvino", "pytorch", "tvm-lockstep"], ["tvm", "megengine"]
LENGTHS = [3, 9, 4, 30, 5, 6, 17, 3, 150]
EXPORTING = """
def _export(self, folder):
    (folder / "m.onnx").write_bytes(self._evaluator.proto_.SerializeToString())
    return {}

Evaluator.export = _export
"""


def encoder(path, positions=200):
    """Attends over a mask, and computes its positions and shapes as exporters do."""
    g = Graph()
    ids, mask = (g.input(name, "batch", "seq", dtype="int64") for name in ("input_ids", "attention_mask"))
    places = g.Range(np.int64(0), g.Gather(g.Shape(ids), np.int64(1)), np.int64(1))
    x = g.Add(g.Gather(g.weights(50, 16), ids), g.Gather(g.weights(positions, 16), places))
    hidden = g.Mul(g.Sub(1.0, g.Unsqueeze(g.Cast(mask, to=1), [1])), -1e4)
    y = g.MatMul(g.Softmax(g.Add(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), hidden)), x)
    g.output(g.MatMul(y, g.weights(16, 4)), name="tokens")
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(50)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(path.with_name("tokenizer.json")))
    lines = (" ".join(str(1 + (line + word) % 49) for word in range(count)) for line, count in enumerate(LENGTHS))
    path.with_name("in.txt").write_text("\n".join(lines))
    return g.save(path)


def pooled(path, operator="ReduceMean"):
    """Has no mask, so padding reaches its result."""
    g = Graph()
    g.output(getattr(g, operator)(g.Tanh(g.input("x", 1, "samples")), [1], keepdims=1), name="y")
    return g.save(path)


def tokens(length, first=1):
    ids = np.arange(length, dtype=np.int64)[None] % 49
    ids[0, 0] = first
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def script(engine, folder, *arguments):
    command = [engine_python(engine), "-I", folder / "run.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    flags = ["--inputs", "in.txt", "--export", "deploy", "--batch-size", "1"]
    found = Lockstep(folder).run(encoder(folder / "m.onnx"), *SYMBOLIC, *FIXED, flags=flags, iterations=27)
    assert_all_agree(found)
    return found


def test_each_text_keeps_its_length_and_all_are_timed(outcome):
    assert outcome.case["mix"]["sizes"] == LENGTHS
    assert "cut short" not in outcome.text
    for label, result in outcome.results.items():
        assert [(x["passes"], len(x["samples_ms"])) for x in result["rounds"]] == [(1, len(LENGTHS))] * 3
        assert np.mean(result["mix"]["request_ms"]) == pytest.approx(result["latency_ms"]["mean"])
        assert (result["mix"]["buckets"][-1:], result["mix"]["is_padded"]) == (
            ([152], True) if label in FIXED else ([], False)
        )
        assert (result["fallbacks"], result["layer_check"]["skipped"]) == ([], None) or label == "megengine"
    assert "9 requests, seq 3..150" in outcome.text
    assert "Time by size" in (outcome.folder / "report.html").read_text()


@pytest.mark.parametrize("engine", [*SYMBOLIC[1:], "megengine"])
def test_an_export_takes_lengths_that_were_never_timed(outcome, engine, tmp_path):
    deploy = outcome.folder.parent / "deploy"
    for length in (1, 11, 77):
        np.savez(tmp_path / f"{length}.npz", **tokens(length))
    for name in ("onnxruntime", engine):
        done = script(name, deploy / name, tmp_path, tmp_path / name, "--time", "0")
        assert "over 3 calls" in done.stdout, done.stderr
    for length in (1, 11, 77):
        ours, theirs = (np.load(tmp_path / name / f"{length}.npz")["tokens"] for name in (engine, "onnxruntime"))
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
    assert Tokenizer.from_file(str(deploy / engine / "preprocessing/tokenizer.json")).encode("7 8").ids == [7, 8]


def test_an_export_raises_where_its_library_would_crash(outcome, tmp_path):
    folder = shutil.copytree(outcome.folder.parent / "deploy/tvm", tmp_path / "tvm")
    for inputs, cause in ((tokens(5, 1 << 30), "must lie from 0 to 49"), (tokens(153), "cannot take")):
        np.savez(tmp_path / "in.npz", **inputs)
        done = script("tvm", folder, tmp_path / "in.npz")
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    settings = json.loads((folder / "model.json").read_text())
    assert settings["cpu"]["features"]
    settings["cpu"]["features"].append("avx9000")
    (folder / "model.json").write_text(json.dumps(settings))
    assert "needs a CPU with avx9000" in script("tvm", folder).stderr


def test_an_export_of_buckets_is_timed_as_it_ships(outcome):
    folder = outcome.folder.parent
    backends = [f"{name}={name}:model=deploy/{name}" for name in ("tvm", "tvm-lockstep", "pytorch")]
    found = Lockstep(folder).run(
        "m.onnx", "onnxruntime", *backends, flags=["--inputs", "in.txt", "--batch-size", "1"], out="again"
    )
    assert_all_agree(found)
    assert found.results["tvm"]["mix"]["buckets"] == outcome.results["tvm"]["mix"]["buckets"]
    assert found.results["pytorch"]["mix"]["buckets"] == found.results["tvm-lockstep"]["mix"]["buckets"] == []


def test_an_export_of_one_size_takes_others_too(lockstep, tmp_path):
    found = lockstep.run(encoder(tmp_path / "m.onnx"), *SYMBOLIC, "tvm", flags=["--export", "deploy", "--quick"])
    assert_all_agree(found)
    np.savez(tmp_path / "in.npz", **tokens(21))
    for engine in found.results:
        done = script(engine, tmp_path / "deploy" / engine, tmp_path / "in.npz", tmp_path / f"{engine}.npz")
        assert done.returncode == 0, done.stderr
        ours, theirs = (np.load(tmp_path / f"{name}.npz")["tokens"] for name in (engine, "onnxruntime"))
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("fault", "said"), [("1 / 0", "run.py fails: ZeroDivision"), ("2 * y", "by the export's run.py")]
)
def test_an_export_is_tried_in_a_fresh_process(lockstep, dense, tmp_path, fault, said):
    engine = shutil.copytree(ROOT / "examples/engines/reference", tmp_path / "engines/reference")
    (engine / "adapter.py").write_text((engine / "adapter.py").read_text() + EXPORTING)
    (engine / "standalone.py").write_text(
        "from onnx.reference import ReferenceEvaluator\n\ndef run(folder, settings, inputs):\n"
        f"    [y] = ReferenceEvaluator(str(folder / 'm.onnx')).run(None, inputs)\n    return {{'y': {fault}}}\n"
    )
    found = lockstep.run(dense, "reference", flags=["--export", "deploy"], env={"LOCKSTEP_ENGINE_PATH": engine.parent})
    assert (found.code, said in found.text) == (1, True), found


def test_only_the_models_own_limit_cuts_a_text(lockstep, tmp_path):
    found = lockstep.run(encoder(tmp_path / "m.onnx", positions=21), "onnxruntime", flags=["--inputs", "in.txt"])
    assert found.case["mix"]["sizes"] == [min(length, 21) for length in LENGTHS]
    assert "2 cut short at 21 tokens" in found.text
    fixed = lockstep.run("m.onnx", "onnxruntime", flags=["--inputs", "in.txt", "--dim", "seq=8"])
    assert (fixed.case["mix"], fixed.case["inputs"][0]["shape"]) == (None, [1, 8])
    batched = lockstep.run(
        "m.onnx", "onnxruntime", flags=["--inputs", "in.txt", "--dim", "seq=5..20", "--batch-size", "2"]
    )
    assert batched.case["mix"]["sizes"] == [9, 20, 6, 17, 20]


@pytest.mark.parametrize("operator", ["ReduceMean", "ReduceMax"])
def test_where_padding_changes_the_result_each_size_is_compiled(lockstep, tmp_path, operator):
    found = lockstep.run(
        pooled(tmp_path / "m.onnx", operator), "onnxruntime", "faulty", flags=["--dim", "samples=40..45"]
    )
    assert_all_agree(found)
    assert (found.results["faulty"]["mix"]["buckets"], found.results["faulty"]["mix"]["is_padded"]) == (
        [*range(40, 46)],
        False,
    )


def test_recordings_of_many_lengths_are_too_many_to_compile(lockstep, tmp_path):
    (tmp_path / "sounds").mkdir()
    for number in range(17):
        soundfile.write(tmp_path / f"sounds/{number:02}.wav", np.sin(np.arange(100 + number * 7)) / 2 + 0.1, 16000)
    found = lockstep.run(pooled(tmp_path / "m.onnx"), "onnxruntime", "tvm", flags=["--inputs", "sounds"])
    assert found.case["mix"]["sizes"] == [100 + number * 7 for number in range(17)]
    assert (found.code, found.statuses) == (3, ["ok", "unsupported"]), found
    assert "padding would change" in found.text


def test_images_keep_their_sizes_unless_a_flag_sets_one(lockstep, tmp_path):
    g = Graph()
    g.output(g.Conv(g.input("x", 1, 3, "height", "width"), g.weights(2, 3, 3, 3)))
    (tmp_path / "photos").mkdir()
    for number, size in enumerate([(20, 10), (12, 16)]):
        Image.new("RGB", size, "teal").save(tmp_path / f"photos/{number}.png")
    found = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", flags=["--inputs", "photos"])
    assert (found.case["mix"]["dimensions"], found.case["mix"]["sizes"]) == (["height", "width"], [200, 192])
    assert lockstep.run("m.onnx", "onnxruntime", flags=["--inputs", "photos", "--resize", "8x8"]).case["mix"] is None


def test_a_range_gets_only_sizes_that_the_model_accepts(lockstep, tmp_path):
    g = Graph()
    g.output(g.Tanh(g.Reshape(g.input("x", 1, "n"), [-1, 4])))
    found = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", flags=["--dim", "n=8..32"])
    assert found.case["mix"]["sizes"] == [*range(8, 33, 4)]
    refused = lockstep.run("m.onnx", "onnxruntime", flags=["--dim", "n=8..31"])
    assert (refused.code, "does not accept n=31" in refused.text) == (2, True), refused


def test_a_fault_at_one_size_is_found(lockstep, tmp_path):
    g = Graph()
    g.output(g.Tanh(g.input("x", "rows", 4)))
    backends = "onnxruntime", "faulty:fault=raise,batch=3"
    assert lockstep.run(g.save(tmp_path / "m.onnx"), *backends, flags=["--dim", "rows=1..3"]).statuses == [
        "ok",
        "error",
    ]


def test_throughput_layers_and_compare_take_the_mix(lockstep, tmp_path):
    model, flags = encoder(tmp_path / "m.onnx"), ["--inputs", "in.txt", "--quick", "--max-time", "0.5"]
    served = lockstep.run(model, "onnxruntime", "faulty", command="throughput", flags=flags)
    assert_all_agree(served)
    assert all(len(x["latencies_ms"]) % len(LENGTHS) == 0 for x in served.results["faulty"]["rounds"])
    assert served.results["faulty"]["mix"]["is_padded"]
    layers = lockstep.run(
        model, "onnxruntime", "onnxruntime:optimize=false", command="layers", flags=flags, out="layers"
    )
    assert layers.code == 0, layers
    assert layers.report["cases"][0]["mix"]["sizes"] == LENGTHS
    assert "at about the mean size: seq=30" in layers.text
    for name, sleep_ms in (("old", 1), ("new", 12)):
        lockstep.run(model, f"mine=faulty:sleep-ms={sleep_ms}", flags=flags, iterations=36, out=name)
    [entry] = json.loads(lockstep("compare", "old", "new", "--json").stdout)["entries"]
    assert entry["speed"]["ratio"] > 2


def test_an_export_is_not_padded_where_only_short_inputs_would_show_it(lockstep, tmp_path):
    g = Graph()
    table = np.random.default_rng(0).normal(size=(5000, 32)).astype("float32")
    table[0] = 0
    g.output(g.ReduceMax(g.Gather(table, g.input("input_ids", 1, "seq", dtype="int64")), [1], keepdims=0))
    assert lockstep.run(g.save(tmp_path / "m.onnx"), "tvm", flags=["--export", "deploy"]).code == 0
    np.savez(tmp_path / "in.npz", input_ids=np.array([[5, 6]]))
    assert "cannot take" in script("tvm", tmp_path / "deploy/tvm", tmp_path / "in.npz").stderr


def test_a_gate_decides_on_a_mix_however_few_iterations_are_asked_for(lockstep, tmp_path):
    backends = "fast=faulty:sleep-ms=1", "slow=faulty:sleep-ms=12"
    flags = ["--dim", "samples=40..43", "--max-slowdown", "10", "--quick"]
    found = lockstep.run(pooled(tmp_path / "m.onnx"), *backends, flags=flags, iterations=2)
    assert (found.code, "--max-slowdown" in found.text) == (1, True), found


def test_the_layers_of_a_symbolic_build_are_checked_at_other_scales_too(lockstep, tmp_path):
    g = Graph()
    x = g.LayerNormalization(g.MatMul(g.input("x", 1, "n", 8), g.weights(8, 8)), g.weights(8))
    g.output(g.MatMul(g.Tanh(g.MatMul(x, g.weights(8, 8))), g.weights(8, 4)))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "tvm-lockstep", flags=["--dim", "n=2..9"])
    assert_all_agree(outcome)
    assert [result["layer_check"]["skipped"] for result in outcome.case["results"]] == [None, None]
