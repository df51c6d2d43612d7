"""Collects the statements of one kernel."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tvm import tirx

from lockstep_services.engines.tvm.cpu import MIN_PARALLEL_WORK, Cpu
from lockstep_services.engines.tvm_lockstep.compat import variable_like
from lockstep_services.engines.tvm_lockstep.graph.sizes import (
    Extent,
    Size,
    ceil_div,
    is_fixed,
    is_surely_within,
    usual,
)
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, Storage, View
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr, expression, share, start_of
from lockstep_services.engines.tvm_lockstep.kernels.vectors import NARROW, Memory, Place, Vector, typed

# Larger scratch comes from TVM's pool, since a phone's threads have small stacks.
_MOST_ON_STACK = 1 << 14
_SLOTS = [[tirx.const(number, "int32")] for number in range(32)]
# A symbolic axis that is shorter than a vector gets one of these widths.
_SHORT_WIDTHS = (8, 1)


@dataclass
class _Block:
    statements: list[Any] = field(default_factory=list)
    # These are the unused slots for each type of vector.
    slots: dict[str, list[tuple[Any, list[Expr]]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Team:
    """Names the thread that runs a kernel, and the number of threads that run it at once."""

    thread: Expr
    threads: Expr


class Code:
    """Collects statements. `for index in code.loop(n):` runs its body once, and that makes a loop in the kernel.

    With a team, every thread runs the whole kernel. Without one, the kernel starts the threads for each loop of tasks.
    """

    def __init__(self, buffers: Mapping[Storage, Any], cpu: Cpu, team: Team | None = None) -> None:
        self.cpu, self._team, self._blocks = cpu, team, [_Block()]
        self._memories = {storage: Memory(self, buffer, storage.dtype) for storage, buffer in buffers.items()}
        self.is_parallel = False
        # These are functions in LLVM's language, which are inlined where they are called.
        self.imports: dict[str, None] = {}
        self.subroutines: dict[Subroutine, None] = {}

    def __getitem__(self, storage: Storage) -> Memory:
        return self._memories[storage]

    def load(self, view: View, position: Position, lanes: int = 1, along: Iterable[int] = (-1,)) -> Vector:
        """Returns the float32 values of neighbours along some axes."""
        value = self[view.storage].load(view.at(position), lanes, view.step(along))
        return (value.cast("int32") if value.kind in NARROW else value).cast("float32")

    def store(self, view: View, position: Position, value: Vector, along: Iterable[int] = (-1,)) -> None:
        self[view.storage].store(view.at(position), value, view.step(along))

    def add(self, statement: Any) -> None:
        self._blocks[-1].statements.append(statement)

    def slot(self, lanes: int, kind: str) -> tuple[Any, list[Expr]]:
        """Returns a buffer and an index for one vector, which LLVM keeps in a register."""
        if not (free := self._blocks[-1].slots.setdefault(dtype := typed(kind, lanes), [])):
            buffer = self.scratch(len(_SLOTS), dtype).buffer
            free += [(buffer, at) for at in _SLOTS]
        return free.pop()

    def let(self, value: Index) -> Index:
        if isinstance(value, int | Size):
            return value
        self.add(tirx.Bind(name := variable_like(value), value))
        return name

    def constant(self, value: float | Size, lanes: int = 1, kind: str = "float32") -> Vector:
        number = tirx.Cast(kind, expression(value)) if isinstance(value, Size) else tirx.const(value, kind)
        return Vector(self, number, 1, kind).widened(lanes)

    def scratch(self, size: Extent, kind: str = "float32") -> Memory:
        buffer = tirx.decl_buffer((expression(size),), kind, "scratch")
        if is_fixed(size) and size <= _MOST_ON_STACK:
            self.add(tirx.AllocBuffer(buffer, {"disable_lower_builtin": expression(1)}))
        else:
            # A thread of a team asks the pool once, for all of its tasks.
            self._blocks[0 if self._team else -1].statements.append(tirx.AllocBuffer(buffer, {}))
        return Memory(self, buffer, kind)

    def body(self) -> Any:
        """Ends the innermost block, and returns its statements as one."""
        statements = self._blocks.pop().statements
        return tirx.SeqStmt(statements) if len(statements) > 1 else (statements or [tirx.Evaluate(0)])[0]

    def loop(self, extent: Index, kind: Any = tirx.ForKind.SERIAL) -> Iterator[Index]:
        if is_fixed(extent) and extent == 1:
            yield 0
            return
        self._blocks.append(_Block())
        yield (index := tirx.Var("index", "int32"))
        body = self.body()
        self.add(tirx.For(index, expression(0), expression(extent), kind, body))

    def widths(self, *extents: Index) -> Iterator[int]:
        """Gives the widest vector that fits in all of these axes. If that is not known yet, each width is a branch."""
        widest = min(self.cpu.lanes_within(one) if is_fixed(one) else self.cpu.lanes for one in extents)
        unsure = [x for x in extents if not (isinstance(x, int | Size) and is_surely_within(widest, x))]
        if not unsure or widest == 1:
            yield widest
            return
        shortest, wider = self.let(functools.reduce(tirx.min, map(expression, unsure))), 0
        for lanes in (widest, *(one for one in _SHORT_WIDTHS if one < widest)):
            for _ in self.when(tirx.all(shortest >= lanes, shortest < wider) if wider else shortest >= lanes):
                yield lanes
            wider = lanes

    def vectors(self, extent: Index) -> Iterator[tuple[Index, int]]:
        """Loops over an axis, and gives the start and the lanes of each vector."""
        for lanes in self.widths(extent):
            for number in self.loop(ceil_div(extent, lanes)):
                yield self.let(start_of(number, lanes, extent)), lanes

    def vector_pairs(self, extent: Index) -> Iterator[tuple[list[Index], int]]:
        """Does the same two vectors at a time, where their number is known to be even."""
        for lanes in self.widths(extent):
            count = ceil_div(extent, lanes)
            each = 2 if is_fixed(count) and count % 2 == 0 else 1
            for number in self.loop(count // each):
                yield [self.let(start_of(number * each + n, lanes, extent)) for n in range(each)], lanes

    def tasks(self, count: Extent, work: Extent) -> Iterator[Index]:
        """Loops over tasks, of which each thread takes one stretch."""
        is_worthwhile = self.cpu.threads > 1 and count != 1 and usual(work) >= MIN_PARALLEL_WORK
        self.is_parallel |= is_worthwhile
        if not self._team:
            yield from self.loop(count, tirx.ForKind.PARALLEL if is_worthwhile else tirx.ForKind.SERIAL)
        elif is_worthwhile:
            first, end = (self.let(share(self._team.thread + n, count, self._team.threads)) for n in (0, 1))
            for number in self.loop(end - first):
                yield self.let(first + number)
        else:
            for _ in self.when(self._team.thread < 1):
                yield from self.loop(count)

    def call(self, subroutine: "Subroutine", pointers: Sequence[Place], numbers: Sequence[Index]) -> None:
        """Only a team's kernels are linked with subroutines. Any other gets a copy of the code."""
        if not self._team:
            subroutine.write(self, pointers, numbers)
            return
        self.subroutines[subroutine] = None
        addresses = (one.memory.address(one.at) for one in pointers)
        self.add(tirx.Evaluate(tirx.call_extern("int32", symbol_of(subroutine), *addresses, *map(expression, numbers))))

    def when(self, condition: Expr) -> Iterator[None]:
        if isinstance(condition, bool):
            yield from [None] * condition
            return
        self._blocks.append(_Block())
        yield
        body = self.body()
        self.add(tirx.IfThenElse(condition, body, None))


class Kernel(Protocol):
    """A kernel is a frozen dataclass. Two that print alike, and share storages alike, have the same code."""

    def write(self, code: Code) -> None: ...


class Subroutine(Protocol):
    """This is a frozen dataclass too, which is compiled once for all kernels that call it."""

    @property
    def parameters(self) -> tuple[Sequence[str], int]:
        """Returns the type that each pointer points to, and how many numbers follow the pointers."""

    def write(self, code: Code, pointers: Sequence[Place], numbers: Sequence[Index]) -> None: ...


def symbol_of(subroutine: Subroutine) -> str:
    return f"lockstep_subroutine_{hashlib.sha256(repr(subroutine).encode()).hexdigest()[:16]}"
