import numpy as np
import pytest

from lockstep._base.errors import BackendFailure
from lockstep._fuzz.faults import fault_of, symptom_of
from lockstep._fuzz.oracle import Oracle

from .graphs import sample_of


def differs(sample, *values):
    found = {"y": np.array(values, sample.values["y"].dtype).reshape(sample.values["y"].shape)}
    return bool(Oracle(sample).differences(found, sample.expected))


def test_rounding_passes_and_a_small_fault_does_not():
    sample = sample_of("y = Mul(a, b)", a=[3.0, 1e-6], b=[2.0, 1.0])
    assert not differs(sample, 6.00001, 1e-6)
    assert differs(sample, 6.02, 1e-6)
    assert differs(sample, 6, 1.1e-6)


def test_a_subnormal_number_may_be_flushed_to_zero():
    assert not differs(sample_of("y = Relu(a)", a=[2e-42]), 0)
    assert differs(sample_of("y = Relu(a)", a=[2e-30]), 0)


def test_a_sum_that_cancels_may_be_off_by_the_rounding_of_its_terms():
    sample = sample_of("y = ReduceSum(a)", a=[1e4, 0.5, -1e4])
    assert not differs(sample, 0.501)
    assert differs(sample, 50)


def test_a_product_of_zeros_must_be_zero():
    assert differs(sample_of("y = MatMul(a, b)", a=[[0.0, 0.0], [5.0, 1.0]], b=[2.0, 3.0]), 1e-7, 13)


def test_a_computed_value_on_a_threshold_may_fall_either_way_but_a_given_one_may_not():
    assert not differs(sample_of("t = Mul(a, a) y = Floor(t)", a=[2.0, 1.5]), 3, 2)
    assert differs(sample_of("t = Mul(a, a) y = Floor(t)", a=[2.0, 1.5]), 4, 1)
    assert differs(sample_of("y = Round(a)", a=[2.5]), 3)
    assert differs(sample_of("y = ArgMax(a)", a=[1.0, 7.0, 7.0]), 2)


def test_large_integers_and_nan_are_compared_exactly():
    assert differs(sample_of("y = Neg(a)", a=[2**55 + 1]), -(2**55))
    assert differs(sample_of("y = Add(a, b)", a=[np.nan], b=[1.0]), 1)
    assert not differs(sample_of("y = Add(a, b)", a=[np.nan], b=[1.0]), np.nan)


RIGHT, WRONG, OTHER, FLAT = ({"y": np.float32(one)} for one in ([[1, 2]], [[1, 3]], [[1, 4]], [1, 2]))
REFUSED, CRASHED = BackendFailure("unsupported", "no Abs"), BackendFailure("crashed", "SIGSEGV")


@pytest.mark.parametrize(
    ("outcome", "other", "expected"),
    [
        (RIGHT, WRONG, None),
        (WRONG, RIGHT, ("wrong", "values", True)),
        (WRONG, OTHER, ("wrong", "values", False)),
        (WRONG, WRONG, None),
        (WRONG, REFUSED, None),
        (FLAT, FLAT, ("wrong", "shape", True)),
        ({"y": np.float64([[1, 2]])}, RIGHT, ("wrong", "type", True)),
        (REFUSED, RIGHT, ("refusal", "no Abs", True)),
        (REFUSED, REFUSED, None),
        (CRASHED, CRASHED, ("crash", "", True)),
    ],
)
def test_who_is_at_fault(outcome, other, expected):
    sample = sample_of("y = Abs(a)", a=[[-1.0, 2.0]])
    fault = fault_of("one", sample, {"one": outcome, "other": other}, Oracle(sample))
    assert (fault and (fault.kind, fault.symptom, fault.is_sided)) == expected


def test_a_refusals_symptom_does_not_depend_on_names_sizes_or_types():
    first = symptom_of("/src/pad.cc:31 Pad(18) of 't12' takes no int64 of shape [2, (3)], at 0x7f3a")
    assert first == symptom_of("/build/pad.cc:45 Pad(21) of 'x0' takes no float16 of shape [7], at 0x5")
    assert first != symptom_of("/src/pad.cc:31 Tile(18) of 't12' takes no int64 of shape [2], at 0x7f3a")
