import pytest

from lockstep._base.errors import UsageError
from lockstep._schema.report import Case
from lockstep._workflows.compare.input_sets import shared_sets


def shared(old, new, **fields):
    before, now = Case(name="c", input_set_sha256=[*old]), Case(name="c", input_set_sha256=[*new], **fields)
    return shared_sets(before, now, is_first_shared=old[0] == new[0])


def test_a_baseline_with_three_sets_is_compared_on_those():
    assert shared("abc", "abcd") == [0, 1, 2]


def test_a_baseline_from_outside_the_domain_is_compared_on_what_is_left():
    assert shared("abc", "xycd", fitted_inputs=["x"]) == [2]


def test_without_a_shared_set_the_cause_and_the_remedy_are_named():
    with pytest.raises(UsageError, match=r"'x' inside the domain.*record the baseline again"):
        shared("abc", "xyzd", fitted_inputs=["x"])


@pytest.mark.parametrize("fields", [{}, {"fitted_inputs": ["x"], "seed": 1}])
def test_other_inputs_are_still_refused(fields):
    with pytest.raises(UsageError, match="same --seed"):
        shared("abc", "xbc", **fields)
