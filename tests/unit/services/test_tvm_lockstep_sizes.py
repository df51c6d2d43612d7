"""Symbolic sizes against the same arithmetic on numbers."""

import operator
import random

import pytest

from lockstep_services.engines.tvm_lockstep.graph import sizes
from lockstep_services.engines.tvm_lockstep.graph.sizes import Size, Symbol, evaluated
from lockstep_services.engines.tvm_lockstep.graph.views import Storage, View

A, B = Symbol("a", 5), Symbol("b", 1)
a, b = Size.of(A), Size.of(B)
VALUES = [{A: x, B: y} for x in (1, 2, 3, 7, 16, 31) for y in (1, 2, 9)]


def formula(seed, x, y):
    chance, found = random.Random(seed), [x, y, x]
    for _ in range(chance.randrange(1, 7)):
        function = chance.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
        is_division = function in (operator.floordiv, operator.mod) or chance.random() < 0.4
        found.append(function(found[-1], chance.randrange(1, 9) if is_division else chance.choice(found)))
    return found[-1]


@pytest.mark.parametrize("seed", range(0, 400, 40))
def test_a_size_has_the_value_that_numbers_give(seed):
    for number in range(seed, seed + 40):
        one, other = formula(number, a, b), formula(-number - 1000, a, b)
        for values in VALUES:
            x, y = (formula(n, values[A], values[B]) for n in (number, -number - 1000))
            assert evaluated(one, values.get) == x
            assert x <= y or not sizes.is_surely_within(one, other)
            assert evaluated(sizes.bound(one, other), values.get) >= max(x, y)
        assert other == 0 or sizes.exact_quotient(one * other, other) == one


def test_equal_sizes_have_one_form():
    assert ((a - 10) // 5 + 1 - 3) // 2 + 1 == a // 10 - 1
    assert (2 * a + 1) // 2 == a
    assert (a + 1) * (a - 1) - a * a == -1
    assert sizes.exact_quotient(a, 2) is sizes.exact_quotient(a + 1, a) is None


def test_a_view_is_reshaped_only_where_that_holds_for_all_sizes():
    view = View.row_major(Storage((b, a + 1, 6)))
    assert view.reshaped((b * (a + 1), 2, 3)).strides == (6, 3, 1)
    assert view.permuted((1, 0, 2)).reshaped((b * (a + 1), 6)) is None


def test_a_size_that_is_usually_one_keeps_its_place_in_the_order():
    assert View.row_major(Storage((a, b, 6))).permuted((1, 0, 2)).order == (1, 0, 2)
