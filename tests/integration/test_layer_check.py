"""The check of each layer, the loss of a lower precision, and faulty exports, on real engines."""

import shlex

import numpy as np
import onnx
import pytest

from lockstep._runner.layer_check import checker
from support import Graph, assert_all_agree

FLOAT16 = onnx.TensorProto.FLOAT16


def saved(path, build, *shape, dtype="float32", prefix=None):
    g = Graph()
    g.output(build(g, g.input("x", *shape or (16, 64), dtype=dtype)), name="y")
    model = g.model()
    if prefix:
        model = onnx.compose.add_prefix(model, prefix, rename_inputs=False, rename_outputs=False)
    onnx.save(model, path)
    return path


def two_files(lockstep, build, other, *flags, command="run", prefix=None, **options):
    model = saved(lockstep.folder / "m.onnx", build, **options)
    saved(lockstep.folder / "other.onnx", other, prefix=prefix, **options)
    return lockstep.run(model, "onnxruntime", "new=onnxruntime:model=other.onnx", flags=flags, command=command)


def first_fault(outcome, label="new"):
    assert (outcome.case["verdict"], outcome.code) == ("mismatch", 1), outcome
    return outcome.results[label]["layer_check"]["faults"][0]


def labelling(factor=1.0):
    """Its label hides the scale of all that comes before."""

    def build(g, x):
        hidden = g.Relu(g.Mul(g.MatMul(x, g.weights(64, 64), name="first"), factor, name="bad"))
        return g.ArgMax(g.MatMul(hidden, g.weights(64, 10)), axis=1)

    return build


def quantized(shift=0.0, step=0.02):
    def build(g, x):
        for index in range(6):
            x = g.Add(g.MatMul(x, g.weights(64, 64)), shift, name=f"bias{index}")
            x = g.Tanh(g.DequantizeLinear(g.QuantizeLinear(x, step, np.int8(0)), step, np.int8(0)) if step else x)
        return x

    return build


def normed(epsilon=1e-5):
    def build(g, x):
        weights = g.constant(g.random.normal(0, 0.3, (64, 64)).astype(np.float16))
        return g.LayerNormalization(g.MatMul(x, weights), np.ones(64, np.float16), epsilon=epsilon, name="norm")

    return build


def test_a_fault_that_no_output_shows_is_named_and_located(lockstep, tmp_path):
    model = saved(tmp_path / "m.onnx", labelling())
    outcome = lockstep.run(model, "onnxruntime", "new=planted:node=bad,fault=1.001")
    assert first_fault(outcome)["node"] == "bad"
    assert outcome.results["new"]["outputs"][0]["difference"] is None
    assert "node 'bad' (Mul): given its own inputs, new is off by a rel_rms of 0.001" in outcome.text
    located = lockstep(*outcome.case["locate_command"][1:], "--out", "out")
    location = located.report["location"]
    assert ([node["name"] for node in location["nodes"]], location["confirmed"], located.code) == (["bad"], True, 1)


def test_quick_goes_by_the_outputs_and_says_so(lockstep):
    outcome = two_files(lockstep, labelling(), labelling(1.001), "--quick")
    assert_all_agree(outcome)
    assert "only the final outputs were checked" in outcome.text


def test_a_given_tolerance_holds_for_layers_too(lockstep, tmp_path):
    arguments = saved(tmp_path / "m.onnx", labelling()), "onnxruntime", "planted:node=bad,fault=1.01"
    assert [lockstep.run(*arguments, flags=["--tolerance", x]).code for x in ("0.1", "0.001")] == [0, 1]


@pytest.mark.parametrize("prefix", [None, "other/"])
def test_two_files_are_paired_by_name_or_by_value(lockstep, prefix):
    assert first_fault(two_files(lockstep, labelling(), labelling(1.001), prefix=prefix))["node"] in ("bad", "first")
    outcome = two_files(lockstep, labelling(), labelling(), "--verbose", prefix=prefix)
    assert_all_agree(outcome)
    assert "onnxruntime and new: 4 of 4 layers were checked" in outcome.text


def test_locate_saves_the_layer_of_both_files(lockstep):
    outcome = two_files(lockstep, labelling(), labelling(1.001), command="locate")
    assert (outcome.code, [node["name"] for node in outcome.report["location"]["nodes"]]) == (1, ["bad"])
    lockstep.folder = outcome.folder / "repro"
    words = shlex.split((lockstep.folder / "command.txt").read_text())[1:]
    assert lockstep(*words, "--launcher", "local", "--iterations", "1").code == 1


def test_a_scale_that_has_moved_to_the_next_layer_is_no_fault(lockstep):
    def moved(factor):
        def build(g, x):
            first, second = (g.random.standard_normal((64, 64)) / 8 for _ in range(2))
            return g.MatMul(g.Relu(g.MatMul(x, first * factor)), second / factor)

        return build

    assert_all_agree(two_files(lockstep, moved(1), moved(4)))


def test_a_fault_in_every_int8_layer_is_not_taken_for_wrong_pairs(lockstep):
    assert first_fault(two_files(lockstep, quantized(), quantized(0.008)))["node"] == "bias0"


def test_a_small_gain_shows_a_wrong_epsilon_in_float16(lockstep):
    fault = first_fault(two_files(lockstep, normed(), normed(1e-3), dtype="float16"))
    assert (fault["node"], fault["gain"]) == ("norm", 1 / 64)


@pytest.mark.parametrize(("build", "dtype"), [(quantized(), "float32"), (normed(), "float16")])
def test_right_engines_pass_every_layer(lockstep, tmp_path, build, dtype):
    outcome = lockstep.run(saved(tmp_path / "m.onnx", build, dtype=dtype), "onnxruntime", "pytorch", "tvm", "openvino")
    assert_all_agree(outcome)
    assert all(x["layer_check"]["checked"] == x["layer_check"]["layers"] > 1 for x in outcome.case["results"])


@pytest.mark.parametrize(("copies", "checked"), [(4, 7), (2, 4)])
def test_a_large_model_is_shown_in_parts(lockstep, monkeypatch, copies, checked):
    monkeypatch.setattr(checker, "_COPY_BYTES", 5 * 4096)
    monkeypatch.setattr(checker, "_MOST_COPIES", copies)
    record = two_files(lockstep, quantized(), quantized()).results["new"]["layer_check"]
    assert record["checked"] >= checked
    assert (record["checked"] < record["layers"]) == bool(record["skipped"]) == (copies == 2)


def test_a_copy_that_crashes_leaves_a_noisy_model_unchecked(lockstep, tmp_path):
    def chaotic(g, x):
        weights = g.constant(g.random.standard_normal((64, 64)) * 0.4)
        for _ in range(55):
            x = g.Tanh(g.MatMul(x, weights))
        return x

    crashing = "planted:slightly=Tanh,crashes-with=2"
    outcome = lockstep.run(saved(tmp_path / "m.onnx", chaotic), "onnxruntime", crashing)
    assert (outcome.case["verdict"], outcome.code) == ("unchecked", 3), outcome
    assert "the copy that shows its layers fails" in outcome.case["summary"]
    assert_all_agree(lockstep.run(saved(tmp_path / "m.onnx", labelling()), "onnxruntime", crashing))


def test_an_engine_that_changes_its_mind_is_a_finding_of_its_own(lockstep, dense):
    outcome = lockstep.run(dense, "faulty:fault=negate,after=6")
    assert (outcome.case["verdict"], outcome.code) == ("mismatch", 1)
    assert "gives different results for the same inputs" in outcome.case["summary"]


def test_an_int8_copy_gets_a_figure_for_its_loss_and_its_worst_layers(lockstep):
    outcome = two_files(lockstep, quantized(step=0), quantized(step=0.05))
    assert_all_agree(outcome)
    loss = outcome.results["new"]["loss"]
    assert (loss["precision"], loss["against"]) == ("quantized", "float32")
    assert 0.05 < loss["rel_rms"] < 0.3
    assert [layer["op_type"] for layer in loss["layers"]] == ["MatMul"] * 3


def test_a_copy_that_loses_too_much_fails_with_no_locate(lockstep):
    outcome = two_files(lockstep, quantized(step=0), quantized(step=0.5))
    assert (outcome.code, outcome.case["locate_command"]) == (1, [])
    assert "above the default limit of 0.3" in outcome.text


def test_a_fault_in_the_timed_int8_program_is_not_taken_for_loss(lockstep, tmp_path):
    model = saved(tmp_path / "m.onnx", quantized(step=0))
    saved(tmp_path / "int8.onnx", quantized())
    fused = "new=planted:model=int8.onnx,node=Identity,after=QuantizeLinear_2,fault=1.2"
    outcome = lockstep.run(model, "onnxruntime", fused)
    assert outcome.code == 1, outcome
    assert "makes of the same file with no optimisation" in outcome.text


@pytest.mark.parametrize(("wide", "narrow"), [("float32", "float16"), ("int64", "int32")])
def test_a_copy_may_take_narrower_inputs(lockstep, tmp_path, wide, narrow):
    def build(g, x):
        return g.Gather(g.weights(100, 8), x) if wide == "int64" else g.Tanh(x)

    saved(tmp_path / "other.onnx", build, dtype=narrow)
    model = saved(tmp_path / "m.onnx", build, dtype=wide)
    assert_all_agree(lockstep.run(model, "onnxruntime", "new=onnxruntime:model=other.onnx"))


@pytest.mark.parametrize("backend", ["pytorch:precision=bf16", "pytorch:precision=f16", "openvino:precision=bf16"])
def test_a_backend_in_a_lower_precision_is_judged_for_that_precision(lockstep, tmp_path, backend):
    outcome = lockstep.run(saved(tmp_path / "m.onnx", quantized(step=0)), "onnxruntime", f"new={backend}")
    if "on this CPU" in (outcome.results["new"]["message"] or ""):
        pytest.skip("this CPU has no bfloat16")
    assert_all_agree(outcome)
    assert 1e-4 < outcome.results["new"]["loss"]["rel_rms"] < 0.03


def test_an_export_runs_in_the_precision_that_was_timed(lockstep, tmp_path):
    model = saved(tmp_path / "m.onnx", quantized(step=0))
    timed = lockstep.run(model, "new=pytorch:precision=bf16", flags=["--export", "export"]).results["new"]
    again = lockstep.run(model, "new=pytorch:model=export/new").results["new"]
    assert (again["options"]["precision"], again["outputs"][0]["sha256"]) == ("bf16", timed["outputs"][0]["sha256"])


MODULES = """
import torch
from torch import nn


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def counting():
    return nn.Sequential(nn.Linear(4, 4), Counting()), torch.zeros(2, 4)


def summing():
    block = nn.Sequential(nn.ReLU(inplace=True), nn.AvgPool2d(2, divisor_override=1))
    return nn.Sequential(nn.Conv2d(3, 4, 3), block, nn.Conv2d(4, 4, 1)), torch.zeros(1, 3, 10, 10)
"""


def test_a_faulty_export_is_blamed_and_its_submodule_named(lockstep, tmp_path):
    (tmp_path / "nets.py").write_text(MODULES)
    outcome = lockstep.run("nets.py:summing", "pytorch", "onnxruntime", "openvino")
    [evidence] = outcome.case["evidence"]
    assert evidence.startswith("the ONNX export differs from the module")
    located = lockstep(*outcome.case["locate_command"][1:], "--out", "out")
    assert (located.code, located.report["location"]["cause"]) == (1, "export")
    assert "from submodule '1.1' (AvgPool2d) on" in located.text


def test_a_module_that_keeps_state_is_named_for_that(lockstep, tmp_path):
    (tmp_path / "nets.py").write_text(MODULES)
    outcome = lockstep.run("nets.py:counting", "pytorch", "onnxruntime")
    assert (outcome.code, outcome.case["evidence"]) == (1, [])
    assert "since the module keeps state between calls (1.calls)" in outcome.case["summary"]
