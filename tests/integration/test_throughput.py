import os

import numpy as np
import pytest

import lockstep as api
from support import ENGINES, TESTS, Graph, assert_all_agree

BRIEFLY = ["--max-time", 0.5, "--threads", 2]


def served(outcome):
    return {label: result["throughput"] for label, result in outcome.results.items()}


def throughput(lockstep, model, *backends, flags=(), iterations=4, **more):
    flags = [*BRIEFLY, *flags]
    return lockstep.run(model, *backends, command="throughput", flags=flags, iterations=iterations, **more)


def test_the_search_finds_that_instances_and_batches_pay_where_each_call_has_a_fixed_cost(lockstep, dense):
    outcome = throughput(lockstep, dense, "faulty:sleep-ms=20", "slow=faulty:sleep-ms=60", flags=["--max-slowdown", 10])
    assert (outcome.case["verdict"], outcome.code) == ("agree", 1), outcome
    assert "beyond --max-slowdown 10" in outcome.text
    found = served(outcome)["slow"]
    assert (found["instances"], found["threads"], found["batch_size"]) == (2, 1, 64)
    assert found["samples_per_s"] <= 2 * 64 / 0.06
    assert (len(found["set_ups"]), found["p99_ms"] >= 60, found["checked_calls"] > 0) == (8, True, True)
    assert len(outcome.results["slow"]["outputs"][0]["fingerprints"]) == outcome.case["input_sets"] > 9
    for form, word in {"markdown": "samples/s", "html": "The frontier", "csv": ",64,", "bencher": "throughput"}.items():
        assert word in lockstep("report", "out", "--format", form).stdout
    assert lockstep("compare", "out", "out").code == 0
    lockstep.run(dense, "faulty:sleep-ms=20", "slow=faulty:sleep-ms=60", out="plain")
    assert "it was latency, and is throughput" in lockstep("compare", "plain", "out").text


def test_a_race_between_instances_is_a_mismatch_that_one_call_at_a_time_never_shows(lockstep, dense):
    assert_all_agree(lockstep.run(dense, "onnxruntime", "faulty:fault=race"))
    outcome = throughput(lockstep, dense, "onnxruntime", "faulty:fault=race", flags=["--batch-size", 1])
    assert (outcome.case["verdict"], outcome.code) == ("mismatch", 1), outcome
    assert "computed under load" in outcome.text


def test_a_limit_is_met_with_enough_requests_or_else_named_and_the_others_are_kept(dense):
    backends, options = ["onnxruntime", "faulty:sleep-ms=600"], {"instances": 1, "batch_size": 1, "max_time": 0.2}
    report = api.throughput(dense, backends, max_latency=500, launcher="local", **options)
    met, missed = (result.throughput for result in report.cases[0].results)
    assert (met.samples_per_s > 0, met.requests >= 459, met.p99_ms <= 500) == (True, True, True)
    assert (missed.samples_per_s, report.exit_code, report.cases[0].verdict) == (0, 1, "agree")
    assert "meets --max-latency 500 in no set-up: a call takes 6" in report.cases[0].findings[0]


def test_a_crash_under_load_ends_that_backend_alone(lockstep, tmp_path):
    g = Graph()
    g.output(g.Tanh(g.input("x", 8)))
    outcome = throughput(lockstep, g.save(tmp_path / "m.onnx"), "onnxruntime", "faulty:fault=segfault,after=12")
    assert (outcome.statuses, outcome.code) == (["ok", "crashed"], 3), outcome
    assert "only a batch of 1 was tried, since the model has no symbolic batch" in outcome.text


def test_a_model_whose_batch_is_fixed_inside_keeps_its_own(lockstep, tmp_path):
    g = Graph()
    g.output(g.Tanh(g.Reshape(g.input("x", "batch", 8), [2, 4])))
    outcome = throughput(lockstep, g.save(tmp_path / "m.onnx"), "onnxruntime", "faulty", flags=["--instances", 1])
    assert_all_agree(outcome)
    assert "a batch of 4 was not tried" in outcome.text


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_each_instance_has_a_cpu_of_its_own(lockstep, dense, tmp_path):
    flags = ["--instances", 2, "--batch-size", 1]
    assert throughput(lockstep, dense, f"faulty:cpus-file={tmp_path / 'cpus'}", flags=flags).code == 0
    assert len({line for line in (tmp_path / "cpus").read_text().splitlines() if "," not in line}) == 2


@pytest.mark.full
def test_every_engine_serves_a_pytorch_model(lockstep, launcher):
    model = f"{TESTS / 'models' / 'net.py'}:build"
    outcome = throughput(lockstep, model, *ENGINES, "openvino", launcher=launcher)
    assert_all_agree(outcome)
    assert all(len(found["set_ups"]) >= 4 for found in served(outcome).values())


def test_a_report_stays_small_however_many_calls_it_has_timed(lockstep, dense):
    outcome = lockstep.run(dense, "onnxruntime", command="throughput", iterations=None, flags=["--max-time", 1])
    result = outcome.results["onnxruntime"]
    kept = [ms for one in result["rounds"] for ms in one["latencies_ms"]]
    assert len(kept) <= 2000 < result["throughput"]["requests"]
    assert np.median(kept) == pytest.approx(result["throughput"]["p50_ms"], 0.05)
    assert (outcome.folder / "report.json").stat().st_size < 300_000
