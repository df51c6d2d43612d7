"""`lockstep run` from end to end, through real services."""

import json

import numpy as np
import onnx
import pytest

from support import Graph, assert_all_agree


def test_the_report_keeps_the_contract(lockstep, launcher, dense):
    flags = ["--batch-size", 4, "--threads", 1, "--save-outputs", "--json"]
    outcome = lockstep.run(
        dense, "onnxruntime", "plain=onnxruntime:stock", flags=flags, launcher=launcher, iterations=45
    )
    assert_all_agree(outcome)
    assert json.loads(outcome.stdout) == outcome.report
    assert outcome.report["format"] == 1
    assert outcome.case["reference"] == "onnxruntime"
    first, second = outcome.case["results"]
    assert second["label"] == "plain"
    assert second["backend"] == "onnxruntime:stock"
    assert second["version"] == "1.32.0"
    assert second["launcher"] == launcher
    assert second["options"]["stock"] == "true"
    assert second["threads"] == 1
    assert first["inputs_sha256"] == second["inputs_sha256"]
    assert first["cpuset"] == second["cpuset"]
    samples = [sample for one in second["rounds"] for sample in one["samples_ms"]]
    assert len(samples) == 45
    assert {one["process"] for one in second["rounds"]} == {0, 1}
    assert second["latency_ms"]["median"] == pytest.approx(np.median(samples))
    assert second["vs_reference"]["low"] < second["vs_reference"]["ratio"] < second["vs_reference"]["high"]
    assert min(second[key] for key in ("compile_s", "first_run_ms", "peak_rss_mb")) > 0
    [output], saved = second["outputs"], np.load(outcome.folder / second["outputs_file"])["y"]
    assert output["shape"] == [4, 16]
    assert output["dtype"] == "float32"
    assert output["tolerance"] == 1e-4
    assert output["rms"] == pytest.approx(np.sqrt(np.mean(saved**2)))


def test_every_planted_fault_is_caught(lockstep, tmp_path):
    g = Graph()
    boxes, scores = g.Mul(g.Abs(g.input("a", 1, 4, 2000)), 300.0), g.Mul(g.Sigmoid(g.input("b", 1, 80, 2000)), 0.004)
    g.output(g.Concat(g.Add(boxes, 1.0), scores, axis=1))
    faults = ["permute", "negate", "one-element", "erase-small", "nan", "inf", "shape", "dtype"]
    backends = [f"{fault}=faulty:fault={fault}" for fault in faults]
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "sound=faulty", *backends)
    assert outcome.code == 1
    assert outcome.case["verdict"] == "mismatch"
    assert [label for label, result in outcome.results.items() if result["agrees"] is False] == faults
    # These two pass on rel_rms alone.
    assert max(outcome.results[fault]["outputs"][0]["rel_rms"] for fault in ("one-element", "erase-small")) < 1e-4


def test_an_engine_that_goes_wrong_while_it_is_timed_is_caught(lockstep, dense):
    assert lockstep.run(dense, "onnxruntime", "faulty:fault=negate,after=6", iterations=5).code == 1


def test_a_backend_alone_is_unchecked(lockstep, dense):
    outcome = lockstep.run(dense, "onnxruntime", iterations=None, flags=["--max-time", 1, "--verbose"])
    [result] = outcome.case["results"]
    assert outcome.code == 0
    assert outcome.case["verdict"] == "unchecked"
    assert result["agrees"] is None
    assert "assumed batch=1" in outcome.text


def test_reordered_rows_are_named_and_can_be_accepted(lockstep, tmp_path):
    g = Graph()
    g.output(g.input("x", 9), name="y")
    arguments = (g.save(tmp_path / "m.onnx"), "onnxruntime", "faulty:fault=reverse")
    assert "same rows in another order" in lockstep.run(*arguments).text
    assert_all_agree(lockstep.run(*arguments, flags=["--unordered", "y"]))


@pytest.mark.parametrize(("values", "code"), [([1, 7, -7, 0], 0), ([1, 7, -6, 0], 1)])
def test_indices_may_differ_where_an_inner_tensor_ties(lockstep, tmp_path, values, code):
    g = Graph()
    g.output(g.TopK(g.Abs(g.input("x", 4)), [2], outputs=2)[1])
    np.savez(tmp_path / "in.npz", x=np.float32(values))
    outcome = lockstep.run(
        g.save(tmp_path / "m.onnx"), "onnxruntime", "faulty:fault=reverse", flags=["--inputs", "in.npz", "--quick"]
    )
    assert outcome.code == code, outcome


def test_random_and_constant_outputs_are_flagged(lockstep, tmp_path):
    g = Graph()
    g.output(g.Neg(g.RandomUniformLike(g.input("x", 9))), name="noise")
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "faulty:fault=negate")
    assert (outcome.case["verdict"], outcome.code) == ("unchecked", 3)
    g.output(g.Sub("x", "x"), name="zero")
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", "onnxruntime")
    assert outcome.code == 3
    assert "'noise' is random" in outcome.text
    assert "'zero' is constant" in outcome.text


def test_the_tolerance_belongs_to_the_pair(lockstep, tmp_path):
    for name in ("float", "int8"):
        g = Graph()
        x = g.Tanh(g.input("x", 500))
        steps = (1 / 127, np.int8(0))
        g.output(g.DequantizeLinear(g.QuantizeLinear(x, *steps), *steps) if name == "int8" else x, name="y")
        g.save(tmp_path / f"{name}.onnx")
    arguments = ("float.onnx", "onnxruntime", "onnxruntime:stock", "q=onnxruntime:model=int8.onnx")
    outcome = lockstep.run(*arguments)
    assert_all_agree(outcome)
    reasons = [(o["tolerance"], o["tolerance_reason"]) for r in outcome.case["results"][1:] for o in r["outputs"]]
    assert reasons == [(1e-4, "float32"), (5e-2, "quantized")]
    assert lockstep.run(*arguments, flags=["--tolerance", "y=1e-4"]).code == 1


def test_external_data_reaches_every_engine(lockstep, dense, tmp_path):
    (tmp_path / "a földer").mkdir()
    path = tmp_path / "a földer" / "m.onnx"
    onnx.save(onnx.load(dense), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert_all_agree(lockstep.run(path))


def test_the_slowdown_gate(lockstep, dense):
    arguments = (dense, "old=faulty:sleep-ms=2", "new=faulty:sleep-ms=40")
    failed = lockstep.run(*arguments, flags=["--max-slowdown", 50], iterations=12)
    assert failed.code == 1
    assert failed.case["verdict"] == "agree"
    assert len(failed.case["findings"]) == 1
    assert lockstep.run(*arguments, flags=["--max-slowdown", 100_000], iterations=12).code == 0


def test_names_stay_text(lockstep, tmp_path):
    g = Graph()
    g.output(g.input("[red]\x1b[2J", 2), name="y")
    outcome = lockstep.run(g.save(tmp_path / "[bold].onnx"), "[/oops]=onnxruntime")
    assert all(text in outcome.stdout for text in ("[bold]", "[red]\\x1b[2J", "[/oops]"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "x=1xa"], "--shape x: '1xa' is no shape"),
        (["--dim", "batch"], "--dim batch: write it as"),
        (["--tolerance", "nan"], "--tolerance nan"),
        (["--tolerance", "z=1"], "no output 'z'"),
        (["--expected", "e.npz"], "--expected needs --inputs"),
        (["--inputs", "gone.npz"], "--inputs gone.npz: No such file"),
        (["--device", "tpu"], "--device is cpu"),
        (["--max-slowdown", 5], "at least two"),
        (["--out", "dense.onnx"], "--out dense.onnx"),
    ],
)
def test_bad_usage_is_exit_2_and_keeps_the_last_report(lockstep, dense, tmp_path, flags, message):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.json").write_text("{}")
    outcome = lockstep.run(dense, "onnxruntime", flags=flags)
    assert outcome.code == 2
    assert outcome.report == {}
    assert "Traceback" not in outcome.stderr
    assert message in outcome.stderr
