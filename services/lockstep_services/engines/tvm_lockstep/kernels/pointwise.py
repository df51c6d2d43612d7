"""Evaluates a formula for one vector of elements."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from tvm import tirx

from lockstep_services.engines.tvm_lockstep.graph.formulas import Formula
from lockstep_services.engines.tvm_lockstep.graph.views import Position, View
from lockstep_services.engines.tvm_lockstep.kernels import vector_math
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.dot_products import to_bfloat
from lockstep_services.engines.tvm_lockstep.kernels.indices import (
    Expr,
)
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Vector


def maximum(one: Vector, other: Vector) -> Vector:
    return one.at_least(other).unless(other.differs(other), other)


def minimum(one: Vector, other: Vector) -> Vector:
    return one.at_most(other).unless(other.differs(other), other)


def _truth(condition: Callable[..., Expr]) -> Callable[..., Vector]:
    return lambda x, *others: x.like(0).unless(condition(x, *others), 1)


def _intrinsic(name: str) -> Callable[..., Vector]:
    return lambda x, *others: x.intrinsic(name, *others)


_OPERATORS: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": maximum,
    "minimum": minimum,
    "negative": lambda x: x * -1,
    "copy": lambda x: x,
    "keep": lambda x: x,
    "to_half": lambda x: x.cast("float16").cast("float32"),
    "to_bfloat": to_bfloat,
    # NaN has no code, and becomes the lowest.
    "to_code": lambda x: x.like(0).at_least(x).at_most(255),
    "dequantize": lambda code, zero, scale: (code - zero) * scale,
    # A condition is 0 or 1.
    "less": _truth(operator.lt),
    "equal": _truth(lambda x, y: tirx.EQ(x.expr, y.expr)),
    "isnan": _truth(lambda x: x.differs(x)),
    "where": lambda condition, x, y: y.unless(condition.differs(0), x),
    **{name: _intrinsic(name) for name in ("ceil", "cos", "floor", "log", "nearbyint", "sin", "sqrt")},
    "abs": _intrinsic("fabs"),
    "power": _intrinsic("pow"),
    **{name: getattr(vector_math, name) for name in ("erf", "exp", "sigmoid", "small_exp", "tanh")},
}


class Evaluation:
    """Computes each step at most once. `given` supplies those that the kernel computes itself."""

    def __init__(
        self,
        code: Code,
        formula: Formula,
        position: Position,
        lanes: int,
        along: Iterable[int],
        given: Mapping[int, Callable[[], Vector]],
    ) -> None:
        self._code, self._formula, self._given = code, formula, given
        self._position, self._lanes, self._along = position, lanes, along
        self.values: dict[int, Vector] = {}

    def value(self, number: int) -> Vector:
        if number not in self.values:
            self.values[number] = self._computed(number).widened(self._lanes)
        return self.values[number]

    def result(self) -> Vector:
        return self.value(len(self._formula) - 1)

    def _computed(self, number: int) -> Vector:
        step = self._formula[number]
        if number in self._given:
            return self._given[number]()
        if isinstance(step.value, View):
            return self._code.load(step.value, self._position, self._lanes, self._along)
        if step.value is not None:
            return self._code.constant(step.value)
        operands = [*map(self.value, step.operands)]
        bound = self._formula[step.operands[-1]].value
        if step.op in ("maximum", "minimum") and isinstance(bound, float) and not math.isnan(bound):
            return operands[0].at_least(bound) if step.op == "maximum" else operands[0].at_most(bound)
        return _OPERATORS[step.op](*operands)


def anchor_of(formula: Formula) -> int:
    return next(number for number, step in enumerate(formula) if step.op == "anchor")


@dataclass(frozen=True)
class Epilogue:
    """Passes an anchor's results through a formula on their way to memory."""

    formula: Formula
    result: View

    def store(self, code: Code, position: Position, value: Vector) -> None:
        given = {anchor_of(self.formula): lambda: value}
        code.store(self.result, position, Evaluation(code, self.formula, position, value.lanes, (-1,), given).result())
