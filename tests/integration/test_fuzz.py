"""`lockstep fuzz`, on planted faults and on real ones."""

import shutil
import signal
import subprocess

import pytest

from support import Graph, engine_python, read_json, wait_for

FEW = ["--operator", "Abs,Neg,Relu,Transpose"]


def fuzz(lockstep, *backends, flags=FEW, graphs=20, launcher="local", out="out"):
    named = [part for backend in backends for part in ("-b", backend)]
    outcome = lockstep("fuzz", *named, "--graphs", graphs, "--launcher", launcher, "--out", out, *flags, out=out)
    assert outcome.code in (0, 1, 3), outcome
    return outcome, read_json(outcome.folder / "fuzz.json")


def causes(found):
    firsts = (one["causes"][0] for one in found["findings"])
    return sorted((*one["backends"], one["kind"], *one["operators"]) for one in firsts)


def test_equal_backends_pass(lockstep, launcher):
    outcome, found = fuzz(lockstep, "onnxruntime", "onnxruntime:optimize=false", launcher=launcher)
    assert (outcome.code, found["findings"], found["next_graph"], found["pending"]) == (0, [], 20, [])
    assert "Nothing was found in 20 graphs" in outcome.text
    assert found["operators"].keys() == {"Abs", "Neg", "Relu", "Transpose"}
    assert all(0 < one["compared"] <= one["generated"] for one in found["operators"].values())


def test_each_kind_of_fault_is_one_finding_of_one_node_and_passes_once_it_is_known(lockstep, tmp_path):
    backends = "onnxruntime", "w=planted:node=Abs", "c=planted:node=Neg,fault=segfault", "r=planted:refuses=Relu"
    outcome, found = fuzz(lockstep, *backends)
    assert outcome.code == 1
    # The planted factor is a float32, which other types cannot be multiplied by.
    planted = [one for one in causes(found) if one != ("w", "refusal", "Abs")]
    assert planted == [("c", "crash", "Neg"), ("r", "refusal", "Relu"), ("w", "wrong", "Abs")]
    assert {(one["nodes"], one["owner"]) for one in found["findings"]} == {(1, "engine")}
    assert {path.name for path in (outcome.folder / "findings").iterdir()} == {one["id"] for one in found["findings"]}

    shutil.copy(outcome.folder / "known.json", tmp_path)
    outcome, again = fuzz(lockstep, *backends, flags=[*FEW, "--known", "known.json"])
    assert (outcome.code, again["findings"]) == (0, [])
    assert all(one["graphs"] for one in again["known"])
    assert sorted(path.name for path in outcome.folder.glob("[!.]*")) == ["fuzz.html", "fuzz.json", "known.json"]

    outcome, later = fuzz(lockstep, "onnxruntime", "w=planted:node=Abs+Neg", flags=[*FEW, "--known", "known.json"])
    assert outcome.code == 1
    assert ("w", "wrong", "Neg") in causes(later)
    assert ("w", "wrong", "Abs") not in causes(later)


def test_a_hang_is_a_finding(lockstep):
    flags = ["--operator", "Neg", "--timeout", 3, "--seed", 1]
    outcome, found = fuzz(lockstep, "onnxruntime", "h=planted:node=Neg,fault=hang", flags=flags, graphs=1)
    assert (outcome.code, causes(found)) == (1, [("h", "hang", "Neg")])


def test_what_an_earlier_graph_left_behind_is_no_finding_and_no_pass(lockstep):
    outcome, found = fuzz(lockstep, "onnxruntime", "p=planted:node=Abs,fault=spoil-later", graphs=8)
    assert (outcome.code, found["findings"]) == (3, [])
    assert "but not again in a new process" in " ".join(outcome.text.split())


def test_only_a_regression_fails_the_gate(lockstep):
    old, new, flags = "old=planted:node=Abs", "new=planted", [*FEW, "--regressions"]
    outcome, found = fuzz(lockstep, old, new, flags=flags)
    assert (outcome.code, "No regression" in outcome.text) == (0, True)
    assert ("old", "wrong", "Abs") in causes(found)
    assert fuzz(lockstep, new, old, flags=flags)[0].code == 1
    crashing = "new=planted:node=Abs,fault=segfault"
    assert fuzz(lockstep, old, crashing, "onnxruntime", flags=flags, graphs=6)[0].code == 1


def test_a_real_faults_script_shows_it_with_the_engine_alone(lockstep):
    _, found = fuzz(lockstep, "onnxruntime", "openvino", flags=["--operator", "LRN"], graphs=12)
    [finding] = [one for one in found["findings"] if one["causes"][0]["conditions"] == ["bias"]]
    assert (finding["causes"][0]["backends"], finding["witness"]) == (["openvino"], "onnxruntime")
    folder = lockstep.folder / "out" / "findings" / finding["id"]
    script = subprocess.run(
        [engine_python("openvino"), folder / "repro.py"], capture_output=True, text=True, check=False
    )
    assert (script.returncode, "values differ" in script.stdout) == (1, True), script.stderr
    assert "# LRN: wrong values, with bias" in (folder / "bug-report.md").read_text()


def test_a_fault_behind_locksteps_importer_is_locksteps(lockstep):
    _, found = fuzz(lockstep, "onnxruntime", "p=planted:node=Abs,importer=Lockstep importer", graphs=10)
    assert {one["owner"] for one in found["findings"]} == {"lockstep"}


def test_graphs_like_a_model_find_a_fault_of_its_operators_alone(lockstep, tmp_path):
    g = Graph()
    g.output(g.Softmax(g.Add(g.MatMul(g.input("x", 2, 8), g.weights(8, 4)), g.weights(4))))
    flags = ["--like", g.save(tmp_path / "m.onnx")]
    _, found = fuzz(lockstep, "onnxruntime", "p=planted:node=Softmax+Conv", flags=flags)
    assert found["operators"].keys() == {"Add", "MatMul", "Softmax"}
    assert causes(found) == [("p", "wrong", "Softmax")]


def test_an_interrupted_search_keeps_the_earlier_result_and_resumes(lockstep, tmp_path):
    backends = "onnxruntime", "w=planted:node=Abs"
    _, earlier = fuzz(lockstep, *backends, graphs=1)
    named = [part for backend in backends for part in ("-b", backend)]
    process = lockstep.start("fuzz", *named, *FEW, "--max-time", 600, "--launcher", "local", "--out", "out")
    wait_for((so_far := tmp_path / "out" / "unfinished" / "fuzz.json").exists)
    process.send_signal(signal.SIGINT)
    assert (ended := lockstep.finish(process)).code == 130, ended
    assert read_json(tmp_path / "out" / "fuzz.json") == earlier
    stopped = read_json(so_far)
    assert {one["causes"][0]["kind"] for one in stopped["findings"]} <= {"wrong", "refusal"}

    assert lockstep("fuzz", *named, *FEW, "--seed", 1, "--resume", "--out", "out").code == 2
    outcome, found = fuzz(lockstep, *backends, flags=[*FEW, "--resume"], graphs=stopped["next_graph"] + 5)
    assert (outcome.code, found["pending"], {*causes(found)}) == (1, [], {*causes(stopped)})
    assert sum(found["opsets"].values()) == stopped["next_graph"] + 5
    assert all((outcome.folder / "findings" / one["id"] / "model.onnx").exists() for one in found["findings"])
    assert not so_far.parent.exists()


def test_without_a_comparison_nothing_passes(lockstep, closed_address):
    outcome, _ = fuzz(lockstep, "a=planted:refuses=Abs", "b=planted:refuses=Abs", flags=["--operator", "Abs"], graphs=3)
    assert (outcome.code, "a and b ran no graph" in outcome.text) == (3, True)
    flags = ["--operator", "Abs,Neg", "--regressions"]
    outcome, _ = fuzz(lockstep, "old=planted:refuses=Abs", "new=planted:node=Abs", flags=flags, graphs=6)
    assert (outcome.code, "no graph with Abs" in outcome.text) == (3, True)
    outcome = lockstep("fuzz", "-b", "onnxruntime", "-b", closed_address.replace("http", "grpc"), "--launcher", "local")
    assert (outcome.code, "no service answers" in outcome.text) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-b", "tvm"], "at least two"),
        (["--operator", "Convv"], "did you mean 'Conv'?"),
        (["-b", "onnxruntime", "-b", "tvm:trials=4"], "tunes nothing"),
        (["--resume"], "needs --out"),
        (["--max-time", 0], "above 0"),
        (["--like", "missing.onnx"], "missing.onnx"),
        (["--known", "out/known.json", "--out", "out"], "a copy of it"),
    ],
)
def test_bad_usage(lockstep, arguments, message):
    outcome = lockstep("fuzz", *arguments)
    assert (outcome.code, message in outcome.text) == (2, True), outcome


@pytest.mark.full
def test_bisecting_finds_the_release_that_brought_a_fault(lockstep):
    flags = ["--operator", "Resize", "--bisect"]
    _, found = fuzz(lockstep, "onnxruntime", "tvm@0.25.0.post1:stock", "new=tvm:stock", flags=flags, graphs=30)
    origins = [one["origin"] for one in found["findings"] if one["causes"][0]["backends"] == ["new"]]
    assert {"first_bad": "0.25.0.post1", "last_good": None} in origins
