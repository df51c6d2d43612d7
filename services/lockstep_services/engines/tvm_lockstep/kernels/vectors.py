"""Defines the values that a kernel computes with, and the memory that it reads and writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent
from lockstep_services.engines.tvm_lockstep.graph.views import Index
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr, expression

# This is the `Code` that a value belongs to, whose module imports this one.
Writer = Any
NARROW = ("uint8", "int16", "uint16")


def typed(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"{kind}x{lanes}"


@dataclass(frozen=True, eq=False)
class Vector:
    """Holds a value in a register. Its operators never simplify, since `0 * x` is not 0 for every float."""

    code: Writer
    expr: Expr
    lanes: int
    kind: str = "float32"

    def widened(self, lanes: int) -> "Vector":
        return self if lanes == self.lanes else Vector(self.code, tirx.Broadcast(self.expr, lanes), lanes, self.kind)

    def like(self, other: "Vector | float") -> "Vector":
        return (
            other if isinstance(other, Vector) else Vector(self.code, tirx.const(other, self.kind), 1, self.kind)
        ).widened(self.lanes)

    def made(self, expr: Expr, kind: str | None = None) -> "Vector":
        return held(self.code, expr, self.lanes, kind or self.kind)

    def __add__(self, other: "Vector | float") -> "Vector":
        return self.made(tirx.Add(self.expr, self.like(other).expr))

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self.made(tirx.Sub(self.expr, self.like(other).expr))

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self.made(tirx.Mul(self.expr, self.like(other).expr))

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self.made(tirx.Div(self.expr, self.like(other).expr))

    def __lshift__(self, bits: int) -> "Vector":
        return self.made(self.expr << self.like(bits).expr)

    def __rshift__(self, bits: int) -> "Vector":
        return self.made(self.expr >> self.like(bits).expr)

    def __and__(self, mask: int) -> "Vector":
        return self.made(self.expr & self.like(mask).expr)

    def __lt__(self, other: "Vector | float") -> Expr:
        return tirx.LT(self.expr, self.like(other).expr)

    def __gt__(self, other: "Vector | float") -> Expr:
        return tirx.GT(self.expr, self.like(other).expr)

    def differs(self, other: "Vector | float") -> Expr:
        """Returns a condition that also holds for NaN, which TVM's own inequality does not."""
        return tirx.Not(tirx.EQ(self.expr, self.like(other).expr))

    def times_plus(self, factor: "Vector | float", term: "Vector | float") -> "Vector":
        return self.intrinsic("fmuladd", self.like(factor), self.like(term))

    def intrinsic(self, name: str, *others: "Vector") -> "Vector":
        operands = (one.expr for one in (self, *others))
        return self.made(tirx.call_llvm_pure_intrin(typed(self.kind, self.lanes), f"llvm.{name}", *operands))

    def unless(self, condition: Expr, other: "Vector | float") -> "Vector":
        return self.made(tirx.Select(condition, self.like(other).expr, self.expr))

    def at_least(self, bound: "Vector | float") -> "Vector":
        """Keeps this value's NaN, and ignores the bound's."""
        return self.unless(self < bound, bound)

    def at_most(self, bound: "Vector | float") -> "Vector":
        return self.unless(self > bound, bound)

    def folded(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """Combines all lanes into one."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        return combine(self.shuffled(range(half)), self.shuffled(range(half, self.lanes))).folded(combine)

    def cast(self, kind: str) -> "Vector":
        return self if kind == self.kind else self.made(tirx.Cast(typed(kind, self.lanes), self.expr), kind)

    def bits_as(self, kind: str, lanes: int | None = None) -> "Vector":
        lanes = lanes or self.lanes
        return held(self.code, tirx.reinterpret(typed(kind, lanes), self.expr), lanes, kind)

    def shuffled(self, lanes: Sequence[int], *others: "Vector") -> "Vector":
        expr = tirx.Shuffle([one.expr for one in (self, *others)], [expression(lane) for lane in lanes])
        return held(self.code, expr, len(lanes), self.kind)


def joined(vectors: Sequence[Vector]) -> Vector:
    first, *others = vectors
    return first.shuffled(range(first.lanes * len(vectors)), *others) if others else first


def held(code: Writer, expr: Expr, lanes: int, kind: str) -> Vector:
    """Computes a value here, once. TVM would expand a variable at each use, which takes exponential time."""
    buffer, at = code.slot(lanes, kind)
    code.add(tirx.BufferStore(buffer, expr, at))
    return Vector(code, tirx.BufferLoad(buffer, at), lanes, kind)


@dataclass(frozen=True)
class Memory:
    code: Writer
    buffer: Any
    kind: str

    def _element(self, at: Index, lanes: int, step: Extent) -> list[Expr]:
        return [tirx.Ramp(expression(at), expression(step), lanes) if lanes > 1 else expression(at)]

    def load(self, at: Index, lanes: int = 1, step: Extent = 1) -> Vector:
        read = lanes if step else 1
        expr = tirx.BufferLoad(self.buffer, self._element(at, read, step))
        return held(self.code, expr, read, self.kind).widened(lanes)

    def store(self, at: Index, value: Vector, step: Extent = 1) -> None:
        # A CPU converts floats only to and from wide integers.
        value = (value.cast("int32") if self.kind in NARROW else value).cast(self.kind)
        self.code.add(tirx.BufferStore(self.buffer, value.expr, self._element(at, value.lanes, step)))

    def address(self, at: Index) -> Expr:
        return tirx.address_of(tirx.BufferLoad(self.buffer, [expression(at)]))

    def prefetch(self, at: Index) -> None:
        """Asks for a line to be brought to the second cache. The address need not be valid."""
        address = self.address(at)
        self.code.add(
            tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, *map(expression, (0, 2, 1))))
        )


@dataclass(frozen=True)
class Place:
    memory: Memory
    at: Index = 0


class Variable:
    """Holds a vector that a loop updates. Its value must be used before it is set again."""

    def __init__(self, initial: Vector) -> None:
        self._buffer, self._at = initial.code.slot(initial.lanes, initial.kind)
        self._value = replace(initial, expr=tirx.BufferLoad(self._buffer, self._at))
        self.value = initial

    @property
    def value(self) -> Vector:
        return self._value

    @value.setter
    def value(self, value: Vector) -> None:
        value.code.add(tirx.BufferStore(self._buffer, value.expr, self._at))
