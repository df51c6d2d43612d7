"""`lockstep compare`."""

import json

from support import SAMPLES, Graph, read_json


def test_real_runs(lockstep, tmp_path):
    g = Graph()
    g.output(g.Tanh(g.input("x", 50, 400)), name="y")
    model = g.save(tmp_path / "m.onnx")
    after = {"same": "faulty", "permuted": "faulty:fault=permute", "one": "faulty:fault=one-element"}
    after |= {"dead": "faulty:fault=segfault", "slow": "faulty:sleep-ms=30"}
    lockstep.run(model, *(f"{label}=faulty" for label in [*after, "gone"]), out="old", iterations=8)
    lockstep.run(model, *(f"{label}={backend}" for label, backend in after.items()), out="new", iterations=8)

    outcome = lockstep("compare", "old", "new/report.json", "--json", "--max-slowdown", 500)
    entries = {entry["label"]: entry for entry in json.loads(outcome.stdout)["entries"]}
    assert outcome.code == 1
    assert {label: (entry["outputs"], bool(entry["regressions"])) for label, entry in entries.items()} == {
        "same": ("identical", False),
        "permuted": ("changed", True),
        "one": ("changed", True),
        "dead": (None, True),
        "slow": ("identical", True),
        "gone": (None, True),
    }
    shown = lockstep("compare", "old", "new")
    assert "slow: option sleep-ms none → 30" in shown.text
    assert max(map(len, shown.stdout.splitlines())) <= 80
    assert lockstep("compare", "old", "old", "--strict").code == 0

    lockstep.run(model, "same=faulty", out="other", flags=["--seed", 1])
    refused = lockstep("compare", "old", "other")
    assert refused.code == 2
    assert "different inputs" in refused.text


def test_a_report_of_format_1_compares_with_todays_run(lockstep):
    case = SAMPLES.parent / "cases/buried-resize"
    lockstep.run(case / "model.onnx", "onnxruntime", flags=["--inputs", case / "inputs.npz"])
    entries = json.loads(lockstep("compare", SAMPLES / "report-1.json", "out", "--json").stdout)["entries"]
    assert entries[0]["outputs"] in ("identical", "agree")


def test_a_lone_backend_is_only_timed_without_out_and_is_then_no_baseline(lockstep, dense, tmp_path):
    kept = lockstep.run(dense, "onnxruntime")
    assert lockstep("run", dense, "-b", "onnxruntime", "--iterations", 2, "--launcher", "local").code == 0
    [folder] = (tmp_path / "lockstep-results").iterdir()
    assert read_json(folder / "report.json")["cases"][0]["input_sets"] < kept.case["input_sets"]
    compared = lockstep("compare", folder, folder)
    assert (compared.code, "run it again with --out" in compared.text) == (3, True)
