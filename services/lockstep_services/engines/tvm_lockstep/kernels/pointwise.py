"""Evaluates a formula for one vector of elements."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx

from lockstep_services.engines.tvm_lockstep.graph.formulas import Formula
from lockstep_services.engines.tvm_lockstep.graph.sizes import ceil_div
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, View
from lockstep_services.engines.tvm_lockstep.kernels import vector_math
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.dot_products import to_bfloat
from lockstep_services.engines.tvm_lockstep.kernels.indices import (
    Expr,
    least,
)
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Vector, joined


def maximum(one: Vector, other: Vector) -> Vector:
    return one.at_least(other).unless(other.differs(other), other)


def minimum(one: Vector, other: Vector) -> Vector:
    return one.at_most(other).unless(other.differs(other), other)


def _truth(condition: Callable[..., Expr]) -> Callable[..., Vector]:
    return lambda x, *others: x.like(0).unless(condition(x, *others), 1)


def _intrinsic(name: str) -> Callable[..., Vector]:
    return lambda x, *others: x.intrinsic(name, *others)


_TOGETHER = 4
_LONG = ("erf", "exp", "sigmoid", "small_exp", "tanh")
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
    **{name: getattr(vector_math, name) for name in _LONG},
}


class Evaluation:
    """Computes each step at most once. `given` supplies those that the kernel computes itself.

    The vectors at several positions are computed as one wide vector. LLVM splits that into steps that take turns, so
    the CPU need not wait for each step of a long formula.
    """

    def __init__(
        self,
        code: Code,
        formula: Formula,
        positions: Sequence[Position],
        lanes: int,
        along: Iterable[int],
        given: Mapping[int, Callable[[], Vector]],
    ) -> None:
        self._code, self._formula, self._given = code, formula, given
        self._positions, self._lanes, self._along = positions, lanes, along
        self.values: dict[int, Vector] = {}

    def value(self, number: int) -> Vector:
        if number not in self.values:
            self.values[number] = self._computed(number).widened(self._lanes * len(self._positions))
        return self.values[number]

    def result(self) -> Vector:
        return self.value(len(self._formula) - 1)

    def _computed(self, number: int) -> Vector:
        step = self._formula[number]
        if number in self._given:
            return self._given[number]()
        if isinstance(step.value, View):
            return joined([self._code.load(step.value, at, self._lanes, self._along) for at in self._positions])
        if step.value is not None:
            return self._code.constant(step.value)
        operands = [*map(self.value, step.operands)]
        bound = self._formula[step.operands[-1]].value
        if step.op in ("maximum", "minimum") and isinstance(bound, float) and not math.isnan(bound):
            return operands[0].at_least(bound) if step.op == "maximum" else operands[0].at_most(bound)
        if step.op == "divide" and isinstance(bound, float) and 1e-9 < bound < 1e9:
            if self._may_round(number):
                return operands[0] * (1 / bound)
            # Dividing one of AVX-512's vectors takes as long as twenty multiply-adds on some CPUs.
            if self._code.cpu.lanes == 16:
                return vector_math.divided(operands[0], bound)
        return _OPERATORS[step.op](*operands)

    def _may_round(self, number: int) -> bool:
        """A step's last bit cannot matter if it is approximated next, or is a scaled sum that is quantized."""
        readers = {step.op for step in self._formula if number in step.operands}
        is_scaled_sum = any(
            step.op == "multiply" and self._formula[step.operands[0]].op == "anchor" for step in self._formula
        )
        return bool(readers) and readers <= {"erf", "sigmoid", "tanh", *["nearbyint"] * is_scaled_sum}


def is_long(formula: Formula) -> bool:
    return any(step.op in _LONG for step in formula)


def anchor_of(formula: Formula) -> int:
    return next(number for number, step in enumerate(formula) if step.op == "anchor")


@dataclass(frozen=True)
class Epilogue:
    """Passes an anchor's results through a formula on their way to memory."""

    formula: Formula
    result: View

    def store(self, code: Code, position: Position, value: Vector) -> None:
        self._store_together(code, [(position, value)])

    def store_each(self, code: Code, count: Index, results: Callable[[Index], list[tuple[Position, Vector]]]) -> None:
        """Loops over `count` rows. `results` gives the vectors of one, which have the same lanes."""
        if not is_long(self.formula):
            for number in code.loop(count):
                for position, value in results(number):
                    self.store(code, position, value)
            return
        for number in code.loop(ceil_div(count, 2)):
            pair = [*results(code.let(2 * number)), *results(code.let(least(2 * number + 1, count - 1)))]
            for start in range(0, len(pair), _TOGETHER):
                self._store_together(code, pair[start : start + _TOGETHER])

    def _store_together(self, code: Code, results: Sequence[tuple[Position, Vector]]) -> None:
        positions, lanes = [position for position, _ in results], results[0][1].lanes
        given = {anchor_of(self.formula): lambda: joined([value for _, value in results])}
        whole = Evaluation(code, self.formula, positions, lanes, (-1,), given).result()
        for number, position in enumerate(positions):
            code.store(
                self.result,
                position,
                whole.shuffled(range(number * lanes, (number + 1) * lanes)) if results[1:] else whole,
            )
