import pytest

from lockstep._base.errors import UsageError
from lockstep._config.specs import ShapeRequest
from lockstep._onnx.model import load_model
from lockstep._onnx.shapes import resolve_shapes

HEAD = '<ir_version: 10, opset_import: ["" : 20, "own" : 1]>\n'


def load(tmp_path, text):
    (tmp_path / "m.onnxtxt").write_text(text)
    return load_model(tmp_path / "m.onnxtxt")


def with_functions(bodies):
    head = '<domain: "own", opset_import: ["" : 20, "own" : 1]>'
    functions = (f"{head} f{number} (x) => (y) {{ {body} }}" for number, body in enumerate(bodies))
    return HEAD + "g (float[2] x) => (float[2] y) { y = own.f0(x) }\n" + "\n".join(functions)


def doubling(times):
    return with_functions([*(f"h = own.f{n + 1}(x) y = own.f{n + 1}(h)" for n in range(times)), "y = Relu(x)"])


def nested_ifs(depth):
    body = "y = Relu(x)"
    for _ in range(depth):
        body = f"y = If(c) <then_branch = t () => (float[2] y) {{ {body} }}, else_branch = e () => (float[2] x) {{}}>"
    return f"g (float[2] x, bool c) => (float[2] y) {{ {body} }}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (doubling(30), "expand to more than the limit of 1,000,000 nodes"),
        (with_functions(["y = own.f1(x)", "y = own.f0(x)"]), "calls itself"),
        *((nested_ifs(depth), "deeper than the limit of 30") for depth in (31, 36, 5000)),
        (f"g ({'seq(' * 100_000}float{')' * 100_000} x) => (float y) {{}}", "deeper than the limit"),
    ],
    ids=["doubling", "recursion", "31", "36", "5000", "types"],
)
def test_a_model_that_would_explode_is_refused_under_its_own_name(tmp_path, text, message):
    with pytest.raises(UsageError, match=rf"m\.onnxtxt.*{message}"):
        load(tmp_path, text)


@pytest.mark.parametrize("text", [doubling(10), nested_ifs(30), nested_ifs(1) + f"# {'(' * 99}"], ids=["10", "30", "#"])
def test_a_model_within_the_limits_is_read(tmp_path, text):
    assert load(tmp_path, text).outputs == ("y",)


def test_the_external_data_of_a_text_lies_beside_it(tmp_path):
    (tmp_path / "w.bin").write_bytes(bytes(8))
    model = load(tmp_path, 'g (float[2] x) => (float[2] y) <float[2] c = ["location": "w.bin"]> { y = Add(x, c) }')
    assert model.files[1].path == tmp_path / "w.bin"


def test_an_output_over_the_limit_is_refused_before_any_engine_runs(tmp_path):
    model = load(tmp_path, "g (float[m,1] a, float[1,n] b) => (float[m,n] y) { y = MatMul(a, b) }")
    assert resolve_shapes(model, ShapeRequest(dims={"m": 1000, "n": 1000}))
    with pytest.raises(UsageError, match=r"output 'y' .* 8 GiB"):
        resolve_shapes(model, ShapeRequest(dims={"m": 10**6, "n": 10**6}))
