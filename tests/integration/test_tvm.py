"""TVM's own operators: scheduled by rule, by MetaSchedule, and by a pipeline of the user's."""

import json
import platform
import signal
import subprocess

import pytest

from generated import random_graph
from support import Graph, assert_all_agree, engine_python, wait_for

PIPELINES = """
import tvm
from helper import PASSES
from tvm import relax

def as_a_factory():
    return tvm.transform.Sequential(PASSES)

def all_the_way(target):
    return relax.get_default_pipeline(target)

def on_the_module(module):
    return relax.get_pipeline("zero")(module)

def forgets_the_tanh(module):
    return relax.transform.LegalizeOps({"relax.tanh": lambda _, call: call.args[0]})(module)
"""

# This tunes as TVM's own users do, and prints how many of the model's functions a database schedules in their pipeline.
WITH_TVM_ALONE = """
import sys, onnx, tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule as ms

target = tvm.target.Target({"kind": "llvm", "num-cores": 2})
module = from_onnx(onnx.load("m.onnx"))
if sys.argv[1] == "write":
    database = ms.database.JSONDatabase(work_dir="db")
    tasks = ms.relax_integration.extract_tasks(relax.get_pipeline("zero")(module), target)
    [function] = [task.dispatched[0] for task in tasks if "conv" in task.task_name]
    schedule = tvm.s_tir.Schedule(function)
    schedule.parallel(schedule.get_loops(schedule.get_sblock("pad_temp"))[1])
    schedule.enter_postproc()
    workload = database.commit_workload(function)
    database.commit_tuning_record(ms.database.TuningRecord(schedule.trace, workload, [1.0], target))
else:
    settings = {"total_trials": 0, "target": target, "work_dir": "db", "cpu_weight_prepack": True}
    module = relax.get_pipeline("static_shape_tuning", **settings)(module)
    print(sum("prepacked" in name.name_hint for name in module.get_global_vars()))
"""


@pytest.fixture
def model(tmp_path):
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", 1, 8, 12, 12), g.weights(16, 8, 3, 3), pads=[1] * 4))
    g.output(g.Tanh(g.MatMul(g.Reshape(x, [16, 144]), g.weights(144, 32))))
    return g.save(tmp_path / "m.onnx")


def with_tvm_alone(folder, action):
    return subprocess.check_output([engine_python("tvm"), "-c", WITH_TVM_ALONE, action], cwd=folder, text=True)


def trials(folder):
    path = folder / "database_tuning_record.json"
    return [line for line in path.read_text().splitlines() if "EnterPostproc" in line] if path.exists() else []


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(3, 24))])
def test_schedules_change_nothing_but_rounding(lockstep, tmp_path, seed):
    cpus = ["", ":mcpu=nehalem", ":mcpu=haswell"] if platform.machine() == "x86_64" else [""]
    backend = f"mine=tvm{cpus[seed % len(cpus)]}"
    model = random_graph(seed, 10).save(tmp_path / "m.onnx")
    # Some random graphs cancel to almost nothing, so a difference above 1e-5 is judged by their measured rounding.
    outcome = lockstep.run(model, "onnxruntime", backend, flags=["--threads", 2 + seed % 2])
    assert_all_agree(outcome)
    assert (outcome.results["mine"]["schedules"], outcome.results["mine"]["notes"]) == ("rules", [])


@pytest.mark.parametrize(
    "version", ["", *(pytest.param(x, marks=pytest.mark.full) for x in ("@0.25.0.post1", "@0.26.0"))]
)
def test_products_of_awkward_sizes_get_packed_weights(lockstep, tmp_path, version):
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", 1, 6, 13, 11), g.weights(58, 6, 3, 3), g.weights(58), pads=[1] * 4))
    x = g.Conv(g.Conv(x, g.weights(58, 1, 3, 3), group=58, pads=[1] * 4), g.weights(32, 29, 1, 1), group=2)
    g.output(g.MatMul(g.Reshape(g.Transpose(x, perm=[0, 2, 3, 1]), [143, 32]), g.weights(32, 37)))
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), "onnxruntime", f"mine=tvm{version}", flags=["--profile"])
    assert_all_agree(outcome)
    names = [one["name"] for one in outcome.results["mine"]["profile"]]
    assert sum(name.endswith("_prepacked") for name in names) == 3, names


def test_an_interrupted_tuning_resumes_and_tvm_itself_reads_the_database(lockstep, model, tmp_path):
    database, backend = tmp_path / "db", "tuned=tvm:trials=12,database=db"
    process = lockstep.start("run", model, "-b", backend, "--launcher", "local", "--out", "out")
    wait_for(lambda: len(trials(database)) >= 2 or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    assert lockstep.finish(process).code == 130
    kept = trials(database)
    assert 2 <= len(kept) < 12

    assert_all_agree(lockstep.run(model, "onnxruntime", backend))
    assert (len(trials(database)), trials(database)[: len(kept)]) == (12, kept)
    assert all(json.loads(line)[1][1][0] < 1 for line in trials(database))
    assert with_tvm_alone(tmp_path, "read") == "2\n"

    # The last trial now beats every other schedule of its task.
    position, record = json.loads(trials(database)[-1])
    with (database / "database_tuning_record.json").open("a") as file:
        print(json.dumps([position, [record[0], [1e-9], *record[2:]]]), file=file)
    outcome = lockstep.run(model, "onnxruntime", "applied=tvm:database=db")
    assert_all_agree(outcome)
    assert outcome.results["applied"]["schedules"] == "MetaSchedule"
    assert len(trials(database)) == 13, "applying tunes nothing"


def test_a_product_whose_weights_are_padded_is_timed_and_its_variants_are_right(lockstep, tmp_path):
    g = Graph()
    g.output(g.MatMul(g.input("x", 24, 64), g.weights(64, 101)))
    model = g.save(tmp_path / "m.onnx")
    assert_all_agree(lockstep.run(model, "onnxruntime", "tvm:trials=1,database=db"))
    [[position, record]] = map(json.loads, trials(tmp_path / "db"))
    assert record[1][0] < 1
    with (tmp_path / "db" / "database_tuning_record.json").open("a") as file:
        print(json.dumps([position, [record[0], [1e-9], *record[2:]]]), file=file)
    outcome = lockstep.run(model, "onnxruntime", "tvm:database=db")
    assert_all_agree(outcome)
    assert "schedules run 1 of them" in outcome.text


@pytest.mark.full
@pytest.mark.parametrize("tuner", ["evolutionary", "random", "grid"])
@pytest.mark.parametrize("version", ["", "@0.25.0.post1"])
def test_each_tuner_gives_each_task_its_trials_or_stops_early(lockstep, model, tmp_path, tuner, version):
    assert_all_agree(lockstep.run(model, "onnxruntime", f"tvm{version}:task-trials=2,tuner={tuner},database=db"))
    assert sorted(json.loads(line)[0] for line in trials(tmp_path / "db")) == [0, 0, 1, 1]
    assert lockstep.run(model, f"tvm{version}:trials=500,tuner={tuner},early-stopping=3,database=db").code == 0
    assert 6 <= len(trials(tmp_path / "db")) < 100


def test_a_database_of_the_users_is_applied_as_it_is(lockstep, model, tmp_path):
    (tmp_path / "db").mkdir()
    with_tvm_alone(tmp_path, "write")
    outcome = lockstep.run(model, "onnxruntime", "theirs=tvm:database=db")
    assert_all_agree(outcome)
    assert "the database covers 1 of 2 tasks, and its trials' schedules run 1 of them" in outcome.text


@pytest.fixture
def pipelines(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "mine.py").write_text(PIPELINES)
    (tmp_path / "own" / "helper.py").write_text("from tvm import relax\nPASSES = [relax.transform.LegalizeOps()]")


def test_every_form_of_pipeline_runs_and_its_library_is_compared(lockstep, model, pipelines, launcher):
    forms = [f"{name}=tvm:pipeline=own/mine.py:{name}" for name in ("as_a_factory", "all_the_way", "on_the_module")]
    forms = [*forms, "tvm:pipeline=zero"] if launcher == "local" else forms[:1]
    wrong = "wrong=tvm:pipeline=own/mine.py:forgets_the_tanh"
    outcome = lockstep.run(model, "onnxruntime", *forms, wrong, flags=["--export", "kept"], launcher=launcher)
    assert [result["agrees"] for result in outcome.case["results"][1:]] == [True] * len(forms) + [False], outcome
    libraries = ["good=tvm:model=kept/as_a_factory/model.so", "bad=tvm:model=kept/wrong/model.so"]
    outcome = lockstep.run(model, "onnxruntime", *libraries)
    assert (outcome.code, [result["agrees"] for result in outcome.case["results"]]) == (1, [True, True, False])
    assert lockstep.run("kept/as_a_factory/model.so", "tvm", libraries[1]).case["verdict"] == "mismatch"


def test_a_pipeline_that_does_not_exist_is_named(lockstep, model, pipelines):
    outcome = lockstep.run(model, "tvm:pipeline=zerro", "tvm:pipeline=own/mine.py:absent")
    assert (outcome.code, outcome.statuses) == (3, ["error", "error"])
    assert "TVM registers no pipeline 'zerro', only zero," in outcome.text
    assert "mine.py has no function 'absent'" in outcome.text
