import json
import signal

import pytest

from lockstep._schema.tuning_records import append_record
from stored_files import lines
from support import Graph, assert_all_agree, wait_for


@pytest.fixture
def model(tmp_path):
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", 1, 16, 12, 12), g.weights(32, 16, 3, 3), pads=[1] * 4))
    g.output(g.MatMul(g.Reshape(x, [32, 144]), g.weights(144, 96)))
    return g.save(tmp_path / "m.onnx")


def test_an_interrupted_tuning_resumes(lockstep, launcher, model, tmp_path):
    database, backend = tmp_path / "new/db.jsonl", "tvm-lockstep:trials=14,records=new/db.jsonl"
    process = lockstep.start("run", model, "-b", backend, "--launcher", launcher, "--out", "out")
    wait_for(lambda: database.exists() and database.read_text().count("\n") >= 3)
    process.send_signal(signal.SIGINT)
    assert lockstep.finish(process).code == 130
    kept = lines(database)
    assert 3 <= len(kept) < 14

    outcome = lockstep.run(model, "onnxruntime", backend, launcher=launcher, iterations=3)
    assert_all_agree(outcome)
    trials = lines(database)
    assert len(trials) == 14
    assert trials[: len(kept)] == kept
    assert {one["error"] for one in trials} == {None}
    assert len({(one["task"], str(one["tile"])) for one in trials}) == 14
    first_of_each = {one["task"]: one["relative"] for one in reversed(trials)}
    assert list(first_of_each.values()) == [1, 1], "each task starts from the rules' own tile"
    assert "cover 2 of 2 tasks" in outcome.text


def test_early_stopping(lockstep, model, tmp_path):
    assert lockstep.run(model, "tvm-lockstep:trials=500,early-stopping=1,records=db").code == 0
    for task in {one["task"] for one in lines(tmp_path / "db")}:
        *gains, last = (one["relative"] for one in lines(tmp_path / "db") if one["task"] == task)
        assert gains == sorted(gains, reverse=True)
        assert last >= gains[-1]


def test_each_task_gets_its_own_trials(lockstep, model, tmp_path):
    assert lockstep.run(model, "tvm-lockstep:task-trials=2,records=db").code == 0
    tasks = [one["task"] for one in lines(tmp_path / "db")]
    assert [tasks.count(task) for task in set(tasks)] == [2, 2]


def test_a_trial_that_takes_too_long_is_recorded_and_costs_nothing_else(lockstep, tmp_path):
    g = Graph()
    g.output(g.MatMul(g.input("a", 2500, 2500), g.input("b", 2500, 2500)))
    outcome = lockstep.run(
        g.save(tmp_path / "m.onnx"),
        "tvm-lockstep:trials=1,trial-timeout=1,records=db",
        flags=["--threads", 1],
        iterations=1,
    )
    assert outcome.code == 0
    assert [one["error"] for one in lines(tmp_path / "db")] == ["no result within 1 s"]


def test_records_apply_warm_start_and_never_slow_a_model(lockstep, model, tmp_path):
    lockstep.run(model, "tvm-lockstep:trials=4,records=db")
    tried = [one for one in lines(tmp_path / "db") if one["task"].startswith("conv")]
    winner = tried[0] | {"tile": tried[0]["tile"] | {"band_kb": 64, "unroll": 4}, "relative": 0.5}
    append_record(tmp_path / "db", json.dumps(winner))
    assert lockstep("records", "db", "--best", "best").code == 0
    assert len(lines(tmp_path / "best")) == 2
    assert winner in lines(tmp_path / "best")

    outcome = lockstep.run(model, "onnxruntime", "applied=tvm-lockstep:records=best")
    assert_all_agree(outcome)
    [note], schedules = outcome.results["applied"]["notes"], outcome.results["applied"]["schedules"]
    assert "with them the model took" in note
    assert schedules == ("lockstep" if "runs untuned" in note else "lockstep, tuned")
    assert len(lines(tmp_path / "best")) == 2, "applying tunes nothing"

    g = Graph()
    g.output(g.Conv(g.input("x", 1, 24, 12, 12), g.weights(32, 24, 3, 3), pads=[1] * 4))
    lockstep.run(g.save(tmp_path / "similar.onnx"), "tvm-lockstep:trials=2,records=best")
    assert lines(tmp_path / "best")[-1]["tile"] == winner["tile"]
