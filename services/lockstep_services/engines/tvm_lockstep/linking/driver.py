"""Writes the function that calls a stretch's kernels in order, in LLVM's own language.

TVM's language has neither pointers to functions nor a cheap way for threads to wait for each other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

import numpy as np

from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, Symbol, evaluated
from lockstep_services.engines.tvm_lockstep.graph.views import Storage
from lockstep_services.engines.tvm_lockstep.linking import weights
from lockstep_services.engines.tvm_lockstep.linking.objects import Call, Function
from lockstep_services.engines.tvm_lockstep.linking.stretches import Stretch

# The arguments follow the first cache line of the frame.
_FIRST_SLOT = 8


@dataclass(frozen=True)
class Routine:
    """Takes the arena, a pointer for each tensor that the stretch is given or makes, and each symbol's size."""

    name: str
    stretch: Stretch
    phases: list[list[Call]]


@dataclass(frozen=True)
class _Value:
    """Names a result in a function. Arithmetic on one, which is then an i64, adds instructions."""

    lines: list[str]
    name: str

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: object) -> "_Value":
        return _emit(self.lines, f"add i64 {self}, {other}")

    def __mul__(self, other: object) -> "_Value":
        return _emit(self.lines, f"mul i64 {self}, {other}")

    def __floordiv__(self, other: object) -> "_Value":
        return _emit(self.lines, f"udiv i64 {self}, {other}")

    __radd__, __rmul__ = __add__, __mul__


def _emit(lines: list[str], instruction: str) -> _Value:
    lines.append(f"%v{len(lines)} = {instruction}")
    return _Value(lines, f"%v{len(lines) - 1}")


def _slot(lines: list[str], number: int) -> _Value:
    return _emit(lines, f"getelementptr i64, ptr %frame, i32 {_FIRST_SLOT + number}")


def _entry(routine: Routine, types: Sequence[str]) -> list[str]:
    parameters = ", ".join(f"{kind} %given{number}" for number, kind in enumerate(types))
    lines = [f"define hidden i32 @{routine.name}({parameters}) {{"]
    lines.append(f"%frame = alloca i64, i32 {_FIRST_SLOT + len(types)}, align 64")
    for number, kind in enumerate(types):
        slot = _slot(lines, number)
        lines.append(f"store {kind} %given{number}, ptr {slot}")
    is_parallel = any(call.function.is_parallel for phase in routine.phases for call in phase)
    status = _emit(lines, f"call i32 @run(ptr @{routine.name}_body, ptr %frame, i1 {int(is_parallel)})")
    return [*lines, f"ret i32 {status}", "}"]


def _body(
    routine: Routine, types: Sequence[str], symbols: Sequence[Symbol], constants: Mapping[Storage, int]
) -> list[str]:
    stretch = routine.stretch
    lines = [f"define internal i32 @{routine.name}_body(i32 %thread, ptr %team, ptr %frame) {{"]
    count = _emit(lines, "getelementptr {ptr, i32}, ptr %team, i32 0, i32 1")
    threads = _emit(lines, f"load i32, ptr {count}")
    arena, *others = (_emit(lines, f"load {kind}, ptr {_slot(lines, n)}") for n, kind in enumerate(types))
    tensors = dict(zip([*stretch.given, *stretch.made], others, strict=False))
    sizes = dict(zip(symbols, others[len(tensors) :], strict=True))
    numbers = ["%thread", threads, *(_emit(lines, f"trunc i64 {size} to i32") for size in sizes.values())]

    def pointer(storage: Storage, offset: Extent) -> _Value:
        base = tensors.get(storage) or (weights.SYMBOL if storage in constants else arena)
        start = constants.get(storage) or stretch.offsets.get(storage, 0)
        place = evaluated(start + offset * np.dtype(storage.dtype).itemsize, sizes.__getitem__)
        return _emit(lines, f"getelementptr i8, ptr {base}, i64 {place}")

    status: object = 0
    for number, phase in enumerate(routine.phases):
        if number:
            lines.append(f"call void @meet(ptr %frame, i32 {threads})")
        for call in phase:
            arguments = [*(f"ptr {pointer(*one)}" for one in call.pointers), *(f"i32 {one}" for one in numbers)]
            # A thread goes on after a failure, since the others would wait for it.
            outcome = _emit(lines, f"call i32 @{call.function.symbol}({', '.join(arguments)})")
            status = _emit(lines, f"or i32 {status}, {outcome}")
            lines.append(f"call void @report(ptr %frame, i32 %thread, i32 {threads}, ptr @name.{call.function.name})")
    return [*lines, f"ret i32 {status}", "}"]


def driver(
    routines: Sequence[Routine],
    functions: Sequence[Function],
    symbols: Sequence[Symbol],
    constants: Mapping[Storage, int],
    triple: str,
) -> str:
    team = Template(Path(__file__).with_name("team.ll").read_text(encoding="utf-8"))
    lines = [team.substitute(pause="pause" if triple.startswith("x86") else "yield")]
    lines.append(f"{weights.SYMBOL} = external hidden constant i8")
    for one in functions:
        kinds = ["ptr"] * len(one.parameters) + ["i32"] * (2 + len(symbols))
        lines.append(f"declare hidden i32 @{one.symbol}({', '.join(kinds)})")
        lines.append(f'@name.{one.name} = private constant [{len(one.name) + 1} x i8] c"{one.name}\\00"')
    for routine in routines:
        types = ["ptr"] * (1 + len(routine.stretch.given) + len(routine.stretch.made)) + ["i64"] * len(symbols)
        lines += _entry(routine, types) + _body(routine, types, symbols, constants)
    return "\n".join(lines)
