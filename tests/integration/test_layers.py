"""`layers`, and the microbenchmarks that are made from sizes or from a text."""

import shlex

import numpy as np
import onnx
import pytest

from support import ENGINES, Graph, assert_all_agree


@pytest.fixture
def blocks(tmp_path):
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", "batch", 3, 8, 8), g.weights(8, 3, 3, 3), name="stem"))
    for number in range(3):
        y = g.Conv(x, g.weights(8, 8, 1, 1), name=f"block{number}")
        x = g.Relu(g.Add(x, y) if number else g.Add(y, x))
    g.output(g.Softmax(g.Flatten(x), name="head"), name="y")
    return g.save(tmp_path / "blocks.onnx")


def rows(outcome):
    return [(row["nodes"], row["op_types"]) for row in outcome.report["layers"]["rows"]]


def test_a_slow_layer_comes_first_with_its_count_and_a_wrong_one_is_a_mismatch(lockstep, blocks):
    slow = "planted:slow=block0+block1+block2,slow-us=2000,node=stem"
    outcome = lockstep.run(blocks, "onnxruntime", slow, command="layers", iterations=12, flags=["--threads", 1])
    assert rows(outcome)[0] == (["block0", "block1", "block2"], ["Conv", "Add", "Relu"]), outcome
    verdicts = {case["name"]: case["verdict"] for case in outcome.report["cases"]}
    assert [name for name in verdicts if verdicts[name] == "mismatch"] == ["blocks", "blocks: layer 1"]
    assert (len(verdicts), outcome.code) == (4, 1)
    page = (outcome.folder / "report.html").read_text()
    assert "block0" in page
    assert "with --quick" not in page
    assert "Conv+Add+Relu" in lockstep("report", "out").stdout.replace("\\", "")


def test_a_saved_layer_has_its_real_inputs_and_runs_by_its_own_command(lockstep, launcher, blocks, tmp_path):
    flags = ["--save", "head"]
    outcome = lockstep.run(blocks, "onnxruntime", "openvino", command="layers", launcher=launcher, flags=flags)
    assert_all_agree(outcome)
    lockstep.folder = folder = tmp_path / "out" / "layer-3"
    assert [node.op_type for node in onnx.load(folder / "model.onnx").graph.node] == ["Flatten", "Softmax"]
    [values] = np.load(folder / "inputs.npz").values()
    assert values.min() == 0 < values.max(), "they come from a Relu"
    assert_all_agree(lockstep(*shlex.split((folder / "command.txt").read_text())[1:], "--out", "out"))


def test_a_float_model_is_cut_as_its_quantized_form_is(lockstep, blocks, tmp_path):
    model = onnx.load(blocks)
    graph, make = model.graph, onnx.helper.make_node
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.03), "step"))
    place, reader = next((index, node) for index, node in enumerate(graph.node) if node.name == "block2")
    graph.node.insert(place, make("DequantizeLinear", ["codes", "step"], ["rounded"]))
    graph.node.insert(place, make("QuantizeLinear", [reader.input[0], "step"], ["codes"]))
    graph.node[place + 2].input[0] = "rounded"
    onnx.save(model, tmp_path / "q.onnx")
    np.savez(tmp_path / "x.npz", x=np.ones((1, 3, 8, 8), np.float32))
    int8, flags = "int8=onnxruntime:model=q.onnx", ["--inputs", "x.npz"]
    outcome = lockstep.run(blocks, "onnxruntime", int8, command="layers", flags=flags)
    assert_all_agree(outcome)
    assert ["block2"] in [nodes for nodes, _ in rows(outcome)]


def test_a_layer_with_only_a_quantized_table_agrees_with_its_float_form(lockstep, tmp_path):
    table = np.random.default_rng(0).uniform(-1, 1, (50, 16)).astype(np.float32)
    for name in ("float", "int8"):
        g = Graph()
        ids = g.input("ids", 1, 12, dtype="int64")
        codes = np.rint(table * 127).astype(np.int8)
        stored = g.Identity(table) if name == "float" else g.DequantizeLinear(codes, np.float32(1 / 127))
        g.output(g.Gather(stored, ids), name="y")
        g.save(tmp_path / f"{name}.onnx")
    backends = ["onnxruntime", "int8=onnxruntime:model=int8.onnx"]
    outcome = lockstep.run("float.onnx", *backends, command="layers")
    assert_all_agree(outcome)
    outputs = [case["results"][1]["outputs"][0] for case in outcome.report["cases"]]
    assert [(one["tolerance_reason"], one["rel_rms"] > 1e-3) for one in outputs] == [("quantized", True)] * 2
    [output] = lockstep.run("int8.onnx", "onnxruntime", "onnxruntime:stock").case["results"][1]["outputs"]
    assert output["tolerance_reason"] == "float32"


def test_a_regression_gives_the_command(lockstep, blocks):
    slow, flags = "planted:slow=stem,slow-us=5000", ["--max-slowdown", 10, "--dim", "batch=2", "--threads", 1]
    outcome = lockstep.run(blocks, "onnxruntime", slow, iterations=40, flags=flags)
    assert f"lockstep layers {blocks} -b onnxruntime -b {slow} --dim batch=2" in outcome.text


@pytest.mark.parametrize(
    ("backends", "flags", "cause"),
    [(["tvm"], [], "takes two backends"), (["onnxruntime"] * 2, ["--save", "9"], "a number from 1 to 3")],
)
def test_mistakes_are_refused(lockstep, blocks, backends, flags, cause):
    outcome = lockstep.run(blocks, *backends, command="layers", flags=flags)
    assert (outcome.code, cause in outcome.text) == (2, True), outcome


def test_a_suite_sweeps_the_sizes_of_a_microbenchmark_and_of_a_text(lockstep, tmp_path):
    (tmp_path / "erf.onnxtxt").write_text("erf (float[n] x) => (float[n] y) { y = Erf(x) }")
    (tmp_path / "s.toml").write_text(
        'format = 1\nmodels = [{ model = "ops:matmul", dims = { m = [2, 8], k = 16, n = 4 } },'
        ' { model = "erf.onnxtxt", dims = { n = 100 } }]'
    )
    outcome = lockstep.run("s.toml", "onnxruntime", "onnxruntime:stock", command="suite")
    assert_all_agree(outcome)
    cases = outcome.report["cases"]
    assert [(case["flops"], case["bytes"]) for case in cases] == [(256, 416), (1024, 896), (100, 800)]
    assert all(0 < result["roofline_share"] < 1 for case in cases for result in case["results"])
    page = (outcome.folder / "report.html").read_text()
    assert ("float32 peak" in page, ", by m" in page) == (True, True)


@pytest.mark.full
def test_every_engine_computes_the_kernels_alike(lockstep):
    outcome = lockstep.run("kernels", *ENGINES, "openvino", command="suite")
    for case in outcome.report["cases"]:
        assert [text for pair in case["agreement"] for text in pair["differences"]] == []
        failed = [result["label"] for result in case["results"] if result["status"] != "ok"]
        assert failed == (["megengine"] if "float16" in case["name"] else [])
