import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from lockstep._base.errors import UsageError
from lockstep._models.microbenchmarks import _BUILDERS, _PRODUCTS, microbenchmark

SMALL = {"side": 9, "channels": 32, "filters": 64, "k": 20, "n": 6, "rows": 7, "width": 8, "tokens": 5, "columns": 3}
NAMES = [*_BUILDERS, *(f"{name}-int8" for name in _PRODUCTS), *(f"{name}-float16" for name in _BUILDERS)]


def small(name):
    sizes = microbenchmark_sizes(name.removesuffix("-int8").removesuffix("-float16"))
    return microbenchmark(name, {key: size for key, size in SMALL.items() if key in sizes})


def microbenchmark_sizes(name):
    with pytest.raises(UsageError, match="has no size 'none'") as refusal:
        microbenchmark(name, {"none": 1})
    return {word.partition("=")[0] for word in str(refusal.value).split() if "=" in word}


@pytest.mark.parametrize("name", NAMES)
def test_each_is_valid_and_declares_its_shapes_rightly_at_other_sizes(name):
    onnx.checker.check_model(small(name).model, full_check=True)


def test_sizes_that_are_not_given_keep_their_defaults():
    assert microbenchmark("matmul", {"m": 64, "k": 40}).sizes == {"m": 64, "k": 40, "n": 768}


@pytest.mark.parametrize("name", ["matmul", "conv3x3", "depthwise"])
def test_the_int8_form_computes_what_the_float_form_does(name):
    models = [small(name + form).model for form in ("", "-int8")]
    # The reference evaluator has no DequantizeLinear before opset 19.
    models[1].opset_import[0].version = 19
    shape = [size.dim_value or 1 for size in models[0].graph.input[0].type.tensor_type.shape.dim]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    exact, rounded = (ReferenceEvaluator(model).run(None, {"x": x})[0] for model in models)
    assert 0 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.06


@pytest.mark.parametrize(
    ("name", "dims", "cause"),
    [
        ("matmull", {}, "matmul"),
        ("softmax-int8", {}, "has no int8 form"),
        ("conv-grouped", {"channels": 33}, "32 groups must divide"),
        ("maxpool", {"side": 1, "kernel": 4}, "does not fit"),
        ("matmul", {"k": 100_000, "n": 100_000}, "over the limit"),
    ],
)
def test_what_cannot_be_made_is_refused_with_its_cause(name, dims, cause):
    with pytest.raises(UsageError, match=cause):
        microbenchmark(name, dims)
