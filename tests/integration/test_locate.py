"""`lockstep locate`, on faults that engines have and on planted ones."""

import shlex
import subprocess

import numpy as np
import onnx
import pytest

from networks import convolutional, transformer
from support import CASES, SAMPLES, Graph, engine_python, given, read_json


def locate(lockstep, model, *backends, flags=(), code=1, **settings):
    outcome = lockstep.run(model, *backends, flags=flags, command="locate", iterations=None, **settings)
    assert outcome.code == code, outcome
    return outcome, read_json(outcome.folder / "locate.json")


def names(found, key="nodes"):
    return [node["name"] for node in found[key]]


def run_script(outcome, engine):
    command = [engine_python(engine), "-I", outcome.folder / "repro" / "repro.py"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def chain(length):
    g = Graph()
    x = g.input("x", 4, 32)
    for layer in range(length):
        x = g.Tanh(g.MatMul(x, g.weights(32, 32), name=f"dense{layer}"), name=f"tanh{layer}")
    return g, x


def saved(tmp_path, graph, *outputs):
    graph.output(*outputs)
    return graph.save(tmp_path / "model.onnx")


def test_a_mismatch_leads_to_the_resize_and_a_reproducer_of_one_node(lockstep, launcher):
    model, flags = CASES / "buried-resize" / "model.onnx", given("buried-resize")
    ran = lockstep.run(model, "tvm", "onnxruntime", flags=flags, launcher=launcher, out="ran")
    [command] = [shlex.split(line) for line in ran.stdout.splitlines() if "lockstep locate" in line]
    assert command[2:7] == [str(model), "-b", "onnxruntime", "-b", "tvm"]
    outcome = lockstep(*command[1:], "--out", "out")
    found = read_json(outcome.folder / "locate.json")
    assert outcome.code == 1
    assert found["nodes"] == [{"index": 3, "name": "upsample", "op_type": "Resize", "outputs": ["u"]}]
    assert found["format"] == 1
    assert found["cause"] == "operator"
    assert found["confirmed"] is True
    assert found["third_opinion"] == {"onnxruntime": True, "tvm": False}
    assert "tvm:stock shows it too" in outcome.text

    reduced = onnx.load(outcome.folder / "repro" / "model.onnx")
    onnx.checker.check_model(reduced, full_check=True)
    assert [node.op_type for node in reduced.graph.node] == ["Resize"]
    assert "apache-tvm==" in (outcome.folder / "repro" / "versions.txt").read_text()
    for engine, package in (("tvm", "apache-tvm"), ("onnxruntime", "onnxruntime")):
        script = run_script(outcome, engine)
        assert script.returncode == 1, script.stderr
        assert f"{engine}: running {package}" in script.stdout
        assert "values differ\n  at [" in script.stdout

    errors = {node["name"]: node for node in found["errors"]}
    assert [node["own"]["differs"] for node in errors.values()] == [name == "upsample" for name in errors]
    assert [node["carried"]["differs"] for node in errors.values()] == [node["index"] >= 3 for node in errors.values()]
    assert lockstep("report", "out", "--format", "html").stdout == (outcome.folder / "report.html").read_text()
    page = (outcome.folder / "report.html").read_text()
    assert "error along the graph" in page
    assert [title in page for title in ("What was compared", "How sure the speeds", "Roofline")] == [True, False, False]


def test_pieces_are_fed_with_the_references_real_values(lockstep, tmp_path):
    g = Graph()
    model = saved(tmp_path, g, g.Neg(g.Sigmoid(g.Abs(g.input("x", 8), name="abs"), name="bad")))
    np.savez(tmp_path / "in.npz", x=np.arange(-4, 4, dtype=np.float32))
    outcome, _ = locate(lockstep, model, "onnxruntime", "planted:node=bad", flags=["--inputs", "in.npz"])
    assert np.load(outcome.folder / "repro" / "inputs.npz")["abs_out0"].tolist() == [4, 3, 2, 1, 0, 1, 2, 3]


def test_the_first_of_two_faults_is_named_and_the_second_mentioned(lockstep, tmp_path):
    _, found = locate(lockstep, saved(tmp_path, *chain(6)), "onnxruntime", "planted:node=tanh1+dense4")
    assert names(found) == ["tanh1"]
    assert names(found, "other_nodes") == ["dense4"]


@pytest.mark.parametrize("order", [1, -1], ids=["second", "first"])
def test_a_fault_of_fusion_is_found_whichever_backend_has_it(lockstep, tmp_path, order):
    backends = ["onnxruntime:optimize=false", "planted:node=tanh37,after=dense37"][::order]
    _, found = locate(lockstep, saved(tmp_path, *chain(60)), *backends, flags=["--tolerance", "1e-3"])
    assert names(found) == ["dense37", "tanh37"]
    assert found["cause"] == "fusion"
    assert found["confirmed"] is True
    assert not any(node["own"]["differs"] for node in found["errors"])
    assert found["compiles"] <= 30


def test_a_fused_group_holds_no_bystanders(lockstep, tmp_path):
    model = convolutional(18).save(tmp_path / "model.onnx")
    _, found = locate(lockstep, model, "onnxruntime", "planted:node=Add_7,after=Conv_6")
    assert names(found) == ["Conv_6", "Add_7"]


def test_shapes_that_the_graph_computes_become_constants_of_the_reproducer(lockstep, tmp_path):
    graph = transformer(18)
    reshape = next(node.name for node in graph.nodes if node.op_type == "Reshape")
    outcome, found = locate(lockstep, graph.save(tmp_path / "m.onnx"), "onnxruntime", f"planted:node={reshape}")
    reduced = onnx.load(outcome.folder / "repro" / "model.onnx").graph
    assert names(found) == [reshape]
    assert len(reduced.node) == 1
    assert len(reduced.input) == 1
    assert onnx.numpy_helper.to_array(reduced.initializer[0]).tolist() == [1, 19, 4, 8]


def test_a_fault_among_constants_is_found(lockstep, tmp_path):
    g = Graph()
    model = saved(tmp_path, g, g.Relu(g.Add(g.input("x", 8), g.Abs(g.Neg(g.weights(8), name="bad")))))
    assert names(locate(lockstep, model, "onnxruntime", "planted:node=bad")[1]) == ["bad"]


def cancelling(g, x):
    """Two products that are nearly equal, and their difference."""
    weights = g.random.standard_normal((512, 64))
    return g.Sub(g.MatMul(x, weights), g.MatMul(x, weights * (1 + 1e-5 * g.random.standard_normal(weights.shape))))


def test_rounding_that_grows_is_blamed_on_no_operator(lockstep, tmp_path):
    g = Graph()
    model = saved(tmp_path, g, g.Tanh(cancelling(g, g.Relu(g.input("x", 16, 512)))))
    # Rounding is a mismatch only against a tolerance that the user gave.
    assert locate(lockstep, model, "onnxruntime", "tvm:stock", code=0)[1]["cause"] is None
    outcome, found = locate(lockstep, model, "onnxruntime", "tvm:stock", flags=["--tolerance", "1e-4"])
    assert found["cause"] == "rounding"
    assert "no operator is at fault" in outcome.text


def test_rounding_is_told_without_inputs_to_nudge(lockstep, tmp_path):
    g = Graph()
    # A factor within rounding, which the difference magnifies.
    x = g.Cast(g.input("x", 256, dtype="uint8"), to=onnx.TensorProto.FLOAT, name="cast")
    model = saved(tmp_path, g, g.Sub(x, g.Floor(x, name="floor")))
    assert locate(lockstep, model, "onnxruntime", "planted:node=cast,fault=0.9999999")[1]["cause"] == "rounding"


@pytest.mark.parametrize("fault", ["node=bad", "node=bad,after=before"])
def test_rounding_does_not_hide_a_later_fault(lockstep, tmp_path, fault):
    g = Graph()
    x = g.input("x", 16, 512)
    noisy = g.Sub(g.Exp(x, name="slight"), g.Mul(g.Exp(g.Identity(x)), 1.00001))
    model = saved(tmp_path, g, noisy, g.Sigmoid(g.Neg(x, name="before"), name="bad"))
    backend = f"planted:{fault},slightly=slight"
    assert names(locate(lockstep, model, "onnxruntime", backend)[1])[-1] == "bad"


def test_a_sum_that_cancels_is_not_taken_for_the_fault(lockstep, tmp_path):
    g = Graph()
    x = g.input("x", 1, 2, 9, 600)
    mean = g.ReduceMean(g.Sub(x, g.ReduceMean(x, [3])), [3], name="noise")
    source = onnx.load(CASES / "buried-resize" / "model.onnx").graph
    [resize] = [node for node in source.node if node.op_type == "Resize"]
    [scales] = [onnx.numpy_helper.to_array(tensor) for tensor in source.initializer if tensor.name in resize.input]
    attributes = {one.name: onnx.helper.get_attribute_value(one) for one in resize.attribute}
    model = saved(tmp_path, g, g.Resize(g.Add(x, mean), "", scales, name="upsample", **attributes))
    _, found = locate(lockstep, model, "onnxruntime", "tvm:stock")
    assert next(node for node in found["errors"] if node["name"] == "noise")["own"]["differs"]
    assert names(found) == ["upsample"]
    assert found["other_nodes"] == []


def test_a_small_fault_that_grows_is_no_rounding(lockstep, tmp_path):
    g = Graph()
    x = g.input("x", 64)
    model = saved(tmp_path, g, g.Sub(g.Exp(x, name="bad"), g.Mul(g.Exp(g.Identity(x)), 0.99), name="magnifier"))
    backends = "onnxruntime", "planted:node=bad,fault=1.00005"
    assert names(locate(lockstep, model, *backends)[1]) == ["bad"]
    _, found = locate(lockstep, model, *backends, flags=["--tolerance", 1e-4])
    assert names(found) == ["bad", "magnifier"]
    assert found["cause"] == "group"
    assert "the error starts at 'bad'" in found["summary"]


def test_one_sensitive_row_excuses_no_other(lockstep, tmp_path):
    g, offsets = Graph(), np.array([[1e6], [0], [0], [0]])
    model = saved(tmp_path, g, g.LayerNormalization(g.Add(g.input("x", 4, 32), offsets), g.weights(32), name="bad"))
    _, found = locate(lockstep, model, "onnxruntime", "planted:node=bad,fault=1.01")
    assert names(found) == ["bad"]
    assert found["cause"] == "operator"


@pytest.mark.parametrize(
    ("fault", "cause"), [("node=floor,after=twice", "fusion"), ("node=twice,fault=0.99995", "group")]
)
def test_a_result_that_jumps_excuses_no_fault(lockstep, tmp_path, fault, cause):
    g = Graph()
    model = saved(tmp_path, g, g.Floor(g.Mul(g.input("x", 40), 2.0, name="twice"), name="floor"))
    np.savez(tmp_path / "in.npz", x=np.arange(40, dtype=np.float32) % 4)
    _, found = locate(
        lockstep, model, "onnxruntime", f"planted:{fault}", flags=["--inputs", "in.npz", "--tolerance", 1e-4]
    )
    assert names(found) == ["twice", "floor"]
    assert found["cause"] == cause


def test_float16_that_an_engine_keeps_wider_between_nodes_misleads_nothing(lockstep, tmp_path):
    g, offset = Graph(), np.float16(200)
    wide = g.Cast(g.Sub(g.Add(g.input("x", 64, dtype="float16"), offset), offset), to=onnx.TensorProto.FLOAT)
    _, found = locate(lockstep, saved(tmp_path, g, g.Sigmoid(wide, name="bad")), "onnxruntime", "planted:node=bad")
    assert names(found) == ["bad"]
    assert found["other_nodes"] == []


def test_a_tie_is_called_a_tie(lockstep, tmp_path, monkeypatch):
    g = Graph()
    x = g.input("x", 4, 32)
    model = saved(tmp_path, g, g.GatherElements(x, g.TopK(g.Floor(x), [8], outputs=2)[1], axis=1))
    assert lockstep.run(model, "onnxruntime", "openvino", command="locate", iterations=None).code == 0
    # This stands for a model that ONNX Runtime cannot run, whose picks cannot be replayed.
    monkeypatch.setattr("lockstep._runner.checking.replay", lambda *_: None)
    assert locate(lockstep, model, "onnxruntime", "openvino")[1]["cause"] == "ties"


def test_nodes_that_spoil_each_other_are_no_rounding(lockstep, tmp_path):
    _, found = locate(lockstep, saved(tmp_path, *chain(3)), "onnxruntime", "planted:node=tanh1,beside=dense1")
    assert names(found) == ["dense1", "tanh1"]
    assert found["cause"] == "group"


@pytest.mark.parametrize(
    ("fault", "words"), [("segfault", "crashes on"), ("refuse", "refuses"), ("raise", "raises an error on")]
)
def test_a_failure_is_narrowed_down(lockstep, tmp_path, fault, words):
    outcome, found = locate(lockstep, saved(tmp_path, *chain(20)), "onnxruntime", f"b=planted:node=tanh7,fault={fault}")
    assert names(found) == ["tanh7"]
    assert found["cause"] == "failure"
    assert found["confirmed"] is True
    assert f"b {words} node 'tanh7'" in outcome.text


def test_a_crash_that_takes_the_service_along_is_narrowed_down_in_the_reference_too(lockstep, tmp_path):
    backend = "planted:node=tanh2,after=dense2,fault=kill-service"
    assert names(locate(lockstep, saved(tmp_path, *chain(4)), backend, "onnxruntime")[1]) == ["dense2", "tanh2"]


def test_a_failure_of_both_is_narrowed_down(lockstep, tmp_path):
    g = Graph()
    picked = g.Gather(g.Relu(g.input("x", 4)), g.Add(g.input("i", 2, dtype="int64"), np.int64(50)), name="pick")
    model = saved(tmp_path, g, g.Neg(picked))
    outcome, found = locate(lockstep, model, "onnxruntime:optimize=false", "onnxruntime")
    assert names(found) == ["pick"]
    assert "out of data bounds" in run_script(outcome, "onnxruntime").stderr


def test_a_refusal_of_a_node_that_leads_nowhere_is_found(lockstep, tmp_path):
    g, x = chain(2)
    g.Abs(x, name="unused")
    _, found = locate(lockstep, saved(tmp_path, g, x), "onnxruntime", "planted:node=unused,fault=refuse")
    assert names(found) == ["unused"]


def test_sequences_subgraphs_and_external_weights_are_cut_whole(lockstep, tmp_path):
    g, x = chain(1)
    x = g.SequenceAt(g.SequenceConstruct(x, x), np.int64(1), name="at")
    result = onnx.helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, [4, 32])
    branch = onnx.helper.make_graph([onnx.helper.make_node("Neg", [x], ["inner"])], "branch", [], [result])
    x = g.If(g.Greater(g.ReduceMax(x, keepdims=0), 0.0), then_branch=branch, else_branch=branch, name="if")
    g.output(g.MatMul(x, g.weights(32, 32), name="last"))
    model = g.save(tmp_path / "m.onnx", save_as_external_data=True, location="weights", size_threshold=1000)
    for target, expected in (("if", ["if"]), ("at", ["SequenceConstruct_2", "at"]), ("last", ["last"])):
        _, found = locate(lockstep, model, "onnxruntime", f"planted:node={target}")
        assert names(found) == expected
        assert found["confirmed"] is True


def test_the_script_runs_an_engine_behind_a_converter_from_its_export(lockstep, tmp_path):
    outcome, found = locate(lockstep, saved(tmp_path, *chain(2)), "pytorch", "planted:node=dense1")
    script = run_script(outcome, "pytorch")
    assert names(found) == ["dense1"], script.stderr
    assert script.returncode == 1, script.stderr
    assert "pytorch: running torch" in script.stdout


def test_names_stay_text_in_the_script_and_the_page(lockstep, tmp_path):
    g, name = Graph(), '"""); <script>\n\\é'
    g.output(g.Neg(g.input("x", 4), name=name))
    outcome, found = locate(lockstep, g.save(tmp_path / "m.onnx"), 'a"""\'=onnxruntime', "planted:node=Neg")
    assert names(found) == [name]
    assert "<script>" not in (outcome.folder / "report.html").read_text()
    assert "4 of 4 values differ" in run_script(outcome, "onnxruntime").stdout


def test_agreement_finds_nothing_and_removes_only_the_earlier_reproducer(lockstep, tmp_path):
    model = saved(tmp_path, *chain(2))
    outcome, _ = locate(lockstep, model, "onnxruntime", "planted:node=tanh0")
    (outcome.folder / "repro" / "notes.txt").write_text("mine")
    _, found = locate(lockstep, model, "onnxruntime", "onnxruntime:optimize=false", code=0)
    assert found["nodes"] == []
    assert found["cause"] is None
    assert len(found["errors"]) == 4
    assert [path.name for path in (outcome.folder / "repro").iterdir()] == ["notes.txt"]


def test_a_difference_that_does_not_repeat_is_not_pinned_on_a_node(lockstep, dense):
    _, found = locate(lockstep, dense, "onnxruntime", "faulty:fault=negate,after=3")
    assert found["nodes"] == []
    assert "did not repeat" in found["summary"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-b", "tvm"], "two backends"),
        (["-b", "tvm", "-b", "tvm", "--out", "."], "no earlier reproducer"),
        (["-b", "tvm", "-b", "tvm", "--out", ".", "--inputs", "repro/in.npz"], "which it would replace"),
    ],
)
def test_bad_usage(lockstep, dense, tmp_path, arguments, message):
    (tmp_path / "repro").mkdir()
    (tmp_path / "repro" / "mine.txt").touch()
    outcome = lockstep("locate", dense, *arguments)
    assert outcome.code == 2, outcome
    assert message in outcome.text, outcome


def test_the_first_format_still_opens(lockstep):
    assert "error along the graph" in lockstep("report", SAMPLES / "report-1-locate.json", "--format", "html").stdout
    assert read_json(SAMPLES / "report-1-locate.json")["location"] == read_json(SAMPLES / "locate-1.json")
