"""Does arithmetic on indices, each of which is a number, a symbolic size or an expression of a kernel."""

import functools
from collections.abc import Callable
from typing import Any

from tvm import tirx

from lockstep_services.engines.tvm_lockstep.compat import rewritten
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, as_index, is_fixed
from lockstep_services.engines.tvm_lockstep.graph.views import Index

Expr = Any


@functools.cache
def _number(value: int) -> Expr:
    return tirx.IntImm("int32", value)


def expression(value: Index) -> Expr:
    return _number(value) if isinstance(value, int) else as_index(value)


def least(one: Index, other: Index) -> Index:
    return min(one, other) if is_fixed(one, other) else tirx.min(expression(one), expression(other))


def is_below(one: Index, other: Index) -> Expr:
    return one < other if is_fixed(one, other) else expression(one) < expression(other)


def between(value: Index, low: int, high: Extent) -> Expr:
    if is_fixed(value, high):
        return low <= value <= high
    return tirx.all(expression(value) >= low, expression(value) <= expression(high))


def start_of(number: Index, size: int, extent: Index) -> Index:
    """Returns where a block starts. The last overlaps the one before it, so that none needs code for a remainder."""
    return (
        number * size if is_fixed(left_over := extent % size) and not left_over else least(number * size, extent - size)
    )


def share(number: Index, extent: Index, parts: Index) -> Index:
    """Returns where one of several even parts starts. The first parts take what is left over."""
    if is_fixed(parts) and is_fixed(left_over := extent % parts) and not left_over:
        return number * (extent // parts)
    return number * (extent // parts) + least(number, extent % parts)


def with_unsigned_divisions(statement: Any) -> Any:
    """No kernel divides a negative index. TVM would take seconds to prove that, and often fail."""

    def unsigned(operator: type) -> Callable[[Expr], Expr]:
        # TVM would move a cast into a difference, and then fail on its negative term.
        return lambda x: tirx.reinterpret("int32", operator(*(tirx.reinterpret("uint32", one) for one in (x.a, x.b))))

    return rewritten(statement, {tirx.FloorDiv: unsigned(tirx.Div), tirx.FloorMod: unsigned(tirx.Mod)})
