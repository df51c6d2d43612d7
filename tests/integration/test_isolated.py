import pytest

from lockstep._base.errors import BackendFailure
from lockstep._base.isolated import call_isolated


def test_the_result_comes_back():
    assert call_isolated("json:loads", {"s": "[1, 2]"}, 60) == [1, 2]


def test_what_native_code_prints_is_not_taken_for_the_result():
    assert call_isolated("os:system", {"command": "echo noise"}, 60) == 0


@pytest.mark.parametrize(
    ("function", "arguments", "timeout_s", "status", "message"),
    [
        ("json:loads", {"s": "["}, 60, "error", "JSONDecodeError: Expecting value"),
        ("os:abort", {}, 60, "crashed", "its process died"),
        ("signal:pause", {}, 0.2, "timeout", "more than 0.2 s"),
    ],
)
def test_each_way_to_fail_is_named(function, arguments, timeout_s, status, message):
    with pytest.raises(BackendFailure, match=message) as raised:
        call_isolated(function, arguments, timeout_s)
    assert raised.value.status == status
