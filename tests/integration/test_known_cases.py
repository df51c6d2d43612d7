"""The graphs in cases/, on the default engines."""

import json

import pytest

from support import CASES, ENGINES, Lockstep, given

# Everything else is right on every engine.
DIFFERS = {
    "resize-fractional-nearest": {"tvm"},
    "buried-resize": {"tvm"},
    "sign-nan": {"tvm"},
    "avgpool-dilated-same": {"onnxruntime", "tvm"},
}
UNSUPPORTED = {"int64-beyond-32-bits": {"megengine"}}
NAMES = sorted(path.name for path in CASES.iterdir() if path.is_dir())


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    files = {"model": "model.onnx", "inputs": "inputs.npz", "expected": "expected.npz"}
    lines = []
    for name in NAMES:
        lines += ["[[models]]", f"name = '{name}'"]
        lines += [f"{key} = {json.dumps(str(CASES / name / file))}" for key, file in files.items()]
    (folder / "suite.toml").write_text("\n".join(lines))
    outcome = Lockstep(folder).run("suite.toml", command="suite", iterations=1)
    assert outcome.code == 1, outcome
    return {case["name"]: case for case in outcome.report["cases"]}


@pytest.mark.parametrize("name", NAMES)
def test_the_verdict_is_true(cases, name):
    def expected(engine):
        return (
            ("unsupported", None)
            if engine in UNSUPPORTED.get(name, ())
            else ("ok", engine.removesuffix("-lockstep") not in DIFFERS.get(name, ()))
        )

    found = {result["label"]: (result["status"], result["agrees"]) for result in cases[name]["results"]}
    assert found == {engine: expected(engine) for engine in ENGINES}
    assert cases[name]["verdict"] == (
        "mismatch" if name in DIFFERS else "incomplete" if name in UNSUPPORTED else "agree"
    )


def test_without_expected_outputs_tvm_is_named_as_the_one_that_differs(lockstep):
    case = "resize-fractional-nearest"
    outcome = lockstep.run(CASES / case / "model.onnx", flags=given(case, expected=False))
    assert outcome.code == 1
    assert "tvm and tvm-lockstep differ from onnxruntime, pytorch and megengine" in outcome.text
    # A command to copy stays on one line.
    assert max(len(line) for line in outcome.stdout.splitlines() if "lockstep locate" not in line) <= 80


def test_unsupported_fails_the_run_only_where_the_backend_was_named(lockstep):
    case = "int64-beyond-32-bits"
    assert lockstep.run(CASES / case / "model.onnx", flags=given(case)).code == 0
    assert lockstep.run(CASES / case / "model.onnx", "onnxruntime", "megengine", flags=given(case)).code == 3
