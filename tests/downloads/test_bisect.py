import shlex

import pytest

from support import CASES, Graph, given, read_json


@pytest.mark.parametrize(
    ("case", "first"),
    [
        ("sign-nan", "0.26.0"),
        ("lppool-negative", "0.26.0"),
        ("pad-wrap", "0.26.0"),
        ("min-of-constants", "0.27.0"),
        ("conv-same-upper", None),
    ],
)
@pytest.mark.full
@pytest.mark.parametrize("engine", ["tvm", "tvm-lockstep"])
def test_real_changes_in_tvm(lockstep, case, first, engine):
    flags = ["--from", "0.25.0.post1", "--to", "0.27.0.post1", *given(case, expected=False)]
    outcome = lockstep.run(CASES / case / "model.onnx", engine, command="bisect", flags=flags, iterations=None)
    found = read_json(outcome.folder / "bisect.json")
    assert outcome.code == (1 if first else 0)
    assert found["format"] == 1
    assert found["first_changed"] == first
    assert found["releases"] == ["0.25.0.post1", "0.26.0", "0.27.0", "0.27.0.post1"]
    if first:
        assert found["stock_changes"] is True
        assert list(found["changed_packages"]) == ["apache-tvm-ffi"]
        assert "tvm:stock changes too" in outcome.text
        assert f"{engine} {first} is the first" in (outcome.folder / "report.html").read_text()


@pytest.mark.full
def test_a_slower_release_is_followed_to_its_layer(lockstep, tmp_path):
    g = Graph()
    g.output(g.Softmax(g.MatMul(g.input("x", 4, 32), g.weights(32, 16)), name="head"), name="y")
    slow, flags = "planted:slow=head,slow-us=3000,slow-in=1.32.0", ["--on=speed", "--from=1.30.0", "--to=1.32.0"]
    outcome = lockstep.run(g.save(tmp_path / "m.onnx"), slow, command="bisect", flags=flags, iterations=None)
    assert read_json(outcome.folder / "bisect.json")["first_changed"] == "1.32.0", outcome
    [command] = [line for line in outcome.stdout.splitlines() if "lockstep layers" in line]
    followed = lockstep(*shlex.split(command)[1:], "--out", "layers", out="layers")
    assert followed.report["layers"]["rows"][0]["nodes"] == ["head"], followed


@pytest.mark.parametrize(
    ("backend", "first", "message"),
    [
        ("tvm", "0.27.0", "must be an earlier"),
        ("tvm", "0.1", "there are: 0.25.0,"),
        ("tvm@0.26.0", "0.25.0", "no version"),
    ],
)
def test_bad_usage(lockstep, dense, backend, first, message):
    outcome = lockstep.run(dense, backend, command="bisect", flags=["--from", first, "--to", "0.26.0"])
    assert outcome.code == 2
    assert message in outcome.text
