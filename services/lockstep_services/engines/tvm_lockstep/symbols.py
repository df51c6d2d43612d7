"""Turns symbolic sizes into the expressions in Relax's shapes, and back."""

import operator
from typing import Any

from tvm import tirx

from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, Size, Symbol, evaluated

_OPERATORS = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_DIVISIONS = {"FloorDiv": operator.floordiv, "FloorMod": operator.mod}
# Each symbol that has been declared has a variable in Relax.
_VARIABLES: dict[Symbol, Any] = {}


def declare(name: str, usual: int) -> Symbol:
    symbol = Symbol(name, usual, tirx.Var(name, "int32"))
    _VARIABLES[symbol] = tirx.Var(name, "int64")
    return symbol


def in_relax(extent: Extent) -> Any:
    return tirx.const(extent, "int64") if isinstance(extent, int) else evaluated(extent, _VARIABLES.__getitem__)


def extent_of(expr: Any) -> Extent | None:
    """Returns None for a size that depends on the data, or that is no polynomial."""
    if isinstance(expr, int):
        return expr
    if (kind := type(expr).__name__) in ("IntImm", "Cast", "PrimValue"):
        return extent_of(expr.value)
    if kind not in _OPERATORS | _DIVISIONS:
        return next((Size.of(symbol) for symbol, variable in _VARIABLES.items() if variable.same_as(expr)), None)
    a, b = extent_of(expr.a), extent_of(expr.b)
    is_known = a is not None and b is not None and (kind in _OPERATORS or (isinstance(b, int) and b > 0))
    return (_OPERATORS | _DIVISIONS)[kind](a, b) if is_known else None
