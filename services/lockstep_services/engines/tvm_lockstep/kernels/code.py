"""Collects the statements of one kernel."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from tvm import tirx

from lockstep_services.engines.tvm.cpu import MIN_PARALLEL_WORK, Cpu
from lockstep_services.engines.tvm_lockstep.compat import flat_alias, variable_like
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, Storage, View

Expr = Any

# This attribute marks a function that needs no schedule and no further lowering.
FINISHED = "lockstep_kernel"
# Larger scratch comes from TVM's pool, since a phone's threads have small stacks.
_MOST_ON_STACK = 1 << 14
# This value of TVM's OpPatternKind keeps FuseOps away.
_OPAQUE = 8
_SLOTS = [[tirx.const(number, "int32")] for number in range(32)]


def least(one: Index, other: Index) -> Index:
    return min(one, other) if isinstance(one, int) and isinstance(other, int) else tirx.min(one, other)


def between(value: Index, low: int, high: int) -> Index:
    return low <= value <= high if isinstance(value, int) else tirx.all(value >= low, value <= high)


def start_of(number: Index, size: int, extent: int) -> Index:
    """Returns where a block starts. The last overlaps the one before it, so that none needs code for a remainder."""
    return least(number * size, extent - size) if extent % size else number * size


def _typed(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"{kind}x{lanes}"


@functools.cache
def _number(value: int) -> Expr:
    return tirx.IntImm("int32", value)


def _index(value: Index) -> Expr:
    return _number(value) if isinstance(value, int) else value


@dataclass(frozen=True, eq=False)
class Vector:
    """Holds a value in a register. Its operators never simplify, since `0 * x` is not 0 for every float."""

    code: "Code"
    expr: Expr
    lanes: int
    kind: str = "float32"

    def widened(self, lanes: int) -> "Vector":
        return self if lanes == self.lanes else Vector(self.code, tirx.Broadcast(self.expr, lanes), lanes, self.kind)

    def like(self, other: "Vector | float") -> "Vector":
        return (other if isinstance(other, Vector) else self.code.constant(other, 1, self.kind)).widened(self.lanes)

    def made(self, expr: Expr, kind: str | None = None) -> "Vector":
        return self.code.held(expr, self.lanes, kind or self.kind)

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
        return self.made(tirx.call_llvm_pure_intrin(_typed(self.kind, self.lanes), f"llvm.{name}", *operands))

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
        return self if kind == self.kind else self.made(tirx.Cast(_typed(kind, self.lanes), self.expr), kind)

    def bits_as(self, kind: str, lanes: int | None = None) -> "Vector":
        lanes = lanes or self.lanes
        return self.code.held(tirx.reinterpret(_typed(kind, lanes), self.expr), lanes, kind)

    def shuffled(self, lanes: Sequence[int], *others: "Vector") -> "Vector":
        expr = tirx.Shuffle([one.expr for one in (self, *others)], [_index(lane) for lane in lanes])
        return self.code.held(expr, len(lanes), self.kind)


@dataclass(frozen=True)
class Memory:
    code: "Code"
    buffer: Any
    kind: str

    def _element(self, at: Index, lanes: int, step: int) -> list[Expr]:
        return [tirx.Ramp(_index(at), _index(step), lanes) if lanes > 1 else _index(at)]

    def load(self, at: Index, lanes: int = 1, step: int = 1) -> Vector:
        read = lanes if step else 1
        expr = tirx.BufferLoad(self.buffer, self._element(at, read, step))
        return self.code.held(expr, read, self.kind).widened(lanes)

    def store(self, at: Index, value: Vector, step: int = 1) -> None:
        # A CPU converts floats only to and from wide integers.
        value = (value.cast("int32") if self.kind == "uint8" else value).cast(self.kind)
        self.code.add(tirx.BufferStore(self.buffer, value.expr, self._element(at, value.lanes, step)))

    def prefetch(self, at: Index) -> None:
        """Asks for a line to be brought to the second cache. The address need not be valid."""
        address = tirx.address_of(tirx.BufferLoad(self.buffer, [_index(at)]))
        self.code.add(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, *map(_index, (0, 2, 1)))))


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


@dataclass
class _Block:
    statements: list[Any] = field(default_factory=list)
    # These are the unused slots for each type of vector.
    slots: dict[str, list[tuple[Any, list[Expr]]]] = field(default_factory=dict)


class Code:
    """Collects statements. `for index in code.loop(n):` runs its body once, and that makes a loop in the kernel."""

    def __init__(self, storages: Sequence[Storage], cpu: Cpu) -> None:
        self.cpu = cpu
        self._blocks = [_Block()]
        self._parameters = [tirx.decl_buffer(one.shape, one.dtype, f"tensor{n}") for n, one in enumerate(storages)]
        self._memories = {}
        for storage, parameter in zip(storages, self._parameters, strict=True):
            buffer, declaration = flat_alias(parameter, math.prod(storage.shape), storage.dtype)
            self._memories[storage] = Memory(self, buffer, storage.dtype)
            self.add(declaration)

    def __getitem__(self, storage: Storage) -> Memory:
        return self._memories[storage]

    def load(self, view: View, position: Position, lanes: int = 1, along: Iterable[int] = (-1,)) -> Vector:
        """Returns the float32 values of neighbours along some axes."""
        value = self[view.storage].load(view.at(position), lanes, view.step(along))
        return (value.cast("int32") if value.kind == "uint8" else value).cast("float32")

    def store(self, view: View, position: Position, value: Vector, along: Iterable[int] = (-1,)) -> None:
        self[view.storage].store(view.at(position), value, view.step(along))

    def add(self, statement: Any) -> None:
        self._blocks[-1].statements.append(statement)

    def slot(self, lanes: int, kind: str) -> tuple[Any, list[Expr]]:
        """Returns a buffer and an index for one vector, which LLVM keeps in a register."""
        if not (free := self._blocks[-1].slots.setdefault(dtype := _typed(kind, lanes), [])):
            buffer = self.scratch(len(_SLOTS), dtype).buffer
            free += [(buffer, at) for at in _SLOTS]
        return free.pop()

    def held(self, expr: Expr, lanes: int, kind: str) -> Vector:
        """Computes a value here, once. TVM would expand a variable at each use, which takes exponential time."""
        buffer, at = self.slot(lanes, kind)
        self.add(tirx.BufferStore(buffer, expr, at))
        return Vector(self, tirx.BufferLoad(buffer, at), lanes, kind)

    def let(self, value: Index) -> Index:
        if isinstance(value, int):
            return value
        self.add(tirx.Bind(name := variable_like(value), value))
        return name

    def constant(self, value: float, lanes: int = 1, kind: str = "float32") -> Vector:
        return Vector(self, tirx.const(value, kind), 1, kind).widened(lanes)

    def scratch(self, size: int, kind: str = "float32") -> Memory:
        buffer = tirx.decl_buffer((size,), kind, "scratch")
        self.add(tirx.AllocBuffer(buffer, {"disable_lower_builtin": _index(1)} if size <= _MOST_ON_STACK else {}))
        return Memory(self, buffer, kind)

    def _body(self) -> Any:
        statements = self._blocks.pop().statements
        return tirx.SeqStmt(statements) if len(statements) > 1 else (statements or [tirx.Evaluate(0)])[0]

    def loop(self, extent: Index, kind: Any = tirx.ForKind.SERIAL) -> Iterator[Index]:
        if isinstance(extent, int) and extent == 1:
            yield 0
            return
        self._blocks.append(_Block())
        yield (index := tirx.Var("index", "int32"))
        body = self._body()
        self.add(tirx.For(index, _index(0), _index(extent), kind, body))

    def vectors(self, extent: int) -> Iterator[tuple[Index, int]]:
        """Loops over an axis, and gives the start and the lanes of each vector."""
        lanes = self.cpu.lanes_within(extent)
        for number in self.loop(math.ceil(extent / lanes)):
            yield self.let(start_of(number, lanes, extent)), lanes

    def tasks(self, count: int, work: int) -> Iterator[Index]:
        """Loops over tasks, of which each thread takes one stretch."""
        is_worthwhile = self.cpu.threads > 1 and work >= MIN_PARALLEL_WORK
        return self.loop(count, tirx.ForKind.PARALLEL if is_worthwhile else tirx.ForKind.SERIAL)

    def when(self, condition: Expr) -> Iterator[None]:
        if isinstance(condition, bool):
            yield from [None] * condition
            return
        self._blocks.append(_Block())
        yield
        body = self._body()
        self.add(tirx.IfThenElse(condition, body, None))

    def function(self) -> Any:
        attributes = {FINISHED: True, "op_pattern": _OPAQUE, "tirx.noalias": True}
        return tirx.PrimFunc(self._parameters, self._body()).with_attr(attributes)


class Kernel(Protocol):
    """A kernel is a frozen dataclass. Two that print alike, and share storages alike, have the same code."""

    def write(self, code: Code) -> None: ...
