import contextlib

import numpy as np
import pytest

from lockstep._fuzz.corrections import CORRECTIONS
from lockstep._fuzz.evaluation import Invalid, evaluated
from lockstep._fuzz.sample import Sample
from lockstep._onnx.normalising.folding import MISEVALUATED
from lockstep._workflows.conformance.node_tests import node_tests, wrong_values

from .graphs import sample_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
IMAGE = np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3)


def test_our_own_operators_pass_onnxs_node_tests():
    passed = set()
    for test in node_tests(sorted(CORRECTIONS.keys() - {"GlobalLpPool"})):
        with contextlib.suppress(Invalid):
            assert wrong_values(test, evaluated(Sample.of(test.model, test.inputs)).expected) is None, test.name
            passed.add(test.operator)
    assert passed == CORRECTIONS.keys() - {"GlobalLpPool"}


def test_a_softmax_before_opset_13_covers_all_later_axes():
    result = sample_of("y = Softmax <axis = 1> (x)", opset=11, x=np.zeros((2, 2, 5), np.float32)).values["y"]
    np.testing.assert_allclose(result, 0.1)


@pytest.mark.parametrize(
    ("body", "settled", "open_"),
    [
        ("y = Div(a, b)", {"a": [7], "b": [-2]}, {"b": [0]}),
        ("y = Add(a, b)", {"a": np.int8([100]), "b": np.int8([27])}, {"b": np.int8([28])}),
        ("y = ReduceMean(a)", {"a": [1, 3]}, {"a": [1, 2]}),
        ("y = Cast <to = 2> (a)", {"a": [255.5]}, {"a": [256.0]}),
        ("y = Max(a, b)", {"a": [1.0], "b": [2.0]}, {"b": [np.nan]}),
        ("y = Log(a)", {"a": [1.0]}, {"a": [-1.0]}),
        ("y = ReduceMean(a)", {"a": [1.0]}, {"a": np.zeros(0, np.float32)}),
        ("y = GatherElements(a, i)", {"a": [1.0, 2.0], "i": [-2]}, {"i": [2]}),
        ("y = ScatterND(a, i, u)", {"a": [1.0, 2.0], "i": [[0], [1]], "u": [3.0, 4.0]}, {"i": [[1], [-1]]}),
        ('y = Pad <mode = "reflect"> (a, p)', {"a": [1.0, 2.0], "p": [1, 0]}, {"p": [2, 0]}),
        (
            'y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "ceil"> (a, "", s)',
            {"a": IMAGE, "s": [1.0, 1, 2, 2]},
            {"s": [1.0, 1, 3, 3]},
        ),
    ],
)
def test_a_node_is_refused_where_the_specification_leaves_its_result_open(body, settled, open_):
    assert sample_of(body, **settled).values["y"].size
    with pytest.raises(Invalid):
        sample_of(body, **settled | open_)


def test_a_rewrite_folds_nothing_that_the_evaluator_gets_wrong():
    assert CORRECTIONS.keys() <= MISEVALUATED
