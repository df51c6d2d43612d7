import pytest

from lockstep._base.errors import UsageError
from lockstep._config.suite_files import load_suite
from support import SAMPLES

OPS = ["conv3x3", "conv1x1", "depthwise", "matmul", "attention", "layernorm", "softmax"]


def test_the_built_in_suites():
    names = {suite: [case.name for case in load_suite(suite)] for suite in ("ops", "default", "full")}
    assert names["ops"] == OPS
    assert names["default"] == [*OPS, "resnet-50", "minilm"]
    added = ["resnet-50 batch=8", "minilm batch=8", "vit-b-16 batch=1", "vit-b-16 batch=8"]
    assert names["full"] == names["default"] + added


def test_format_1_opens_whole():
    cases = {case.name: case for case in load_suite(str(SAMPLES / "suite-1.toml"))}
    assert len(cases) == len(OPS) + 4 + 2 + 1
    matmul, lookup = cases["matmul"], cases["lookup ids=2x6 threads=2"]
    text, ranking = cases["text sequence_length=64"], cases["ranking"]
    assert [backend.label for backend in matmul.backends] == ["onnxruntime", "fast"]
    assert matmul.timing.max_time_s == 2.5
    assert lookup.inputs.shape.shapes == {"ids": (2, 6)}
    assert lookup.timing.threads == 2
    assert lookup.inputs.seed == 7
    assert lookup.check.tolerances == {None: 1e-3}
    assert ranking.check.tolerances == {"values": 0}
    assert ranking.check.unordered == ("values",)
    assert text.inputs.shape.dims == {"sequence_length": 64}
    assert text.inputs.shape.batch_size == 8
    assert text.timing.warmup == 3
    assert text.timing.iterations == 20
    assert [backend.label for backend in text.backends] == ["pytorch"]
    assert ranking.inputs.sources[0].name == "inputs.npz"
    assert ranking.check.expected.name == "expected.npz"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "s.toml").write_bytes('[[models]]\r\nmodel = "ops:matmul"\r\nname = "café"\r\n'.encode(encoding))
    assert [case.name for case in load_suite(str(tmp_path / "s.toml"))] == ["café"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "reads format 1"),
        ("", "no cases"),
        ("include = 's.toml'", "includes itself"),
        ("[[models]]\nmodle = 'ops:matmul'", "did you mean 'model'"),
        ("[[models]]\nmodel = 'gone.onnx'", "no file .*gone.onnx"),
        ("[[models]]\nmodel = 'ops:matmul'\nbatch_size = 0", "models entry 1 batch_size"),
        ("[[models]]\nmodel = 'ops:matmul'\n[[models]]\nmodel = 'ops:matmul'", "2 cases are called 'matmul'"),
        ("[[models]\n", "line 1"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_suite(str(tmp_path / "s.toml"))


HUNDRED = [*range(1, 101)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f"[[models]]\nmodel = 'ops:matmul'\ndims = {{m = {HUNDRED}, k = {HUNDRED}, n = {HUNDRED}}}",
            "1,000,000 cases",
        ),
        ("include = ['0.toml']", "more than the limit of 1,000 files"),
        ("seed = " + "[" * 9999 + "]" * 9999, "nested too deeply"),
    ],
    ids=["sweep", "includes", "nesting"],
)
def test_a_suite_that_would_explode_is_refused(tmp_path, text, message):
    for number in range(31):
        (tmp_path / f"{number}.toml").write_text(f"include = {[f'{number + 1}.toml'] * 2 * (number < 30)}")
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_suite(str(tmp_path / "s.toml"))
