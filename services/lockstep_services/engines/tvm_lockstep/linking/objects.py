"""Compiles each distinct kernel to an object file. Several processes do that, since LLVM takes most of the time."""

import contextlib
import itertools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import tvm
from tvm import ir, tirx

from lockstep_common.parent_process import die_with_parent
from lockstep_services.engine_api.adapter import last_line
from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.compat import flat_buffer, text
from lockstep_services.engines.tvm_lockstep.graph.nodes import Node
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, Symbol
from lockstep_services.engines.tvm_lockstep.graph.views import Storage, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code, Kernel, Subroutine, Team, symbol_of
from lockstep_services.engines.tvm_lockstep.kernels.indices import with_unsigned_divisions
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Place
from lockstep_services.engines.tvm_lockstep.planner import Launch, with_views

_CPU_DEVICE = 1
# A process that compiles needs a few hundred megabytes.
_MOST_PROCESSES = 8


class KernelFailure(Exception):
    def __init__(self, causes: Sequence[tuple["Function", str]]) -> None:
        super().__init__(causes[0][1])
        self.causes = [(function.name, cause) for function, cause in causes]
        self.nodes = [node for function, _ in causes for node in function.nodes]


@dataclass
class Function:
    """Takes a pointer for each parameter, then the thread and the number of threads, and then each symbol's size."""

    name: str
    kernel: Kernel
    parameters: list[Storage]
    # These are all nodes that its calls compute.
    nodes: list[Node]
    is_parallel: bool = False

    @property
    def symbol(self) -> str:
        """Returns its name for the linker, which must not be that of a function such as `exp`."""
        return f"lockstep_kernel_{self.name}"


@dataclass(frozen=True)
class Call:
    function: Function
    # Each pointer is that to a storage, moved on by some elements.
    pointers: list[tuple[Storage, Extent]]


class Functions:
    """Finds the distinct kernels. Two that differ only in where their views start are the same."""

    def __init__(self, symbols: Sequence[Symbol], cpu: Cpu) -> None:
        self._symbols, self.cpu = symbols, cpu
        self._known: dict[tuple[str, str, tuple[int, ...]], Function] = {}

    @property
    def all(self) -> list[Function]:
        return [*self._known.values()]

    def call(self, launch: Launch) -> Call:
        parameters: dict[tuple[Storage, Extent], Storage] = {}
        order: list[int] = []

        def at_start(view: View) -> View:
            parameter = parameters.setdefault(key := (view.storage, view.offset), Storage((), view.storage.dtype))
            order.append([*parameters].index(key))
            return replace(view, storage=parameter, offset=0)

        kernel = with_views(launch.kernel, at_start)
        if (key := (launch.name, repr(kernel), tuple(order))) not in self._known:
            number = sum(name == launch.name for name, *_ in self._known)
            self._known[key] = Function(f"{launch.name}{number or ''}", kernel, [*parameters.values()], [])
        self._known[key].nodes += launch.nodes
        return Call(self._known[key], [*parameters])

    def compile(self, function: Function, folder: Path) -> tuple[bool, list[Subroutine]]:
        """Returns whether the kernel uses more than one thread, and what it calls."""
        raw = _RawFunction(function.parameters, 2 + len(self._symbols))
        thread, threads, *sizes = raw.numbers
        code = raw.code(self.cpu, Team(thread, threads))
        for symbol, size in zip(self._symbols, sizes, strict=True):
            code.add(tirx.Bind(symbol.variable, size))
        function.kernel.write(code)
        raw.save(code, function.symbol, folder)
        return code.is_parallel, [*code.subroutines]


class _RawFunction:
    """Takes pointers and numbers as C does, with none of the checks that TVM gives a function of tensors."""

    def __init__(self, storages: Sequence[Storage], numbers: int) -> None:
        self._pointers = {x: tirx.Var("data", ir.PointerType(ir.PrimType(x.dtype), "global")) for x in storages}
        self.numbers = [tirx.Var("number", "int32") for _ in range(numbers)]

    def code(self, cpu: Cpu, team: Team | None = None) -> Code:
        flat = {storage: flat_buffer(pointer, storage.dtype) for storage, pointer in self._pointers.items()}
        code = Code({storage: buffer for storage, (buffer, _) in flat.items()}, cpu, team)
        for _, declaration in flat.values():
            code.add(declaration)
        return code

    def save(self, code: Code, symbol: str, folder: Path) -> None:
        body, target = with_unsigned_divisions(code.body()), code.cpu.target
        for source in code.imports:
            body = tirx.AttrStmt(0, "pragma_import_llvm", text(source), body)
        for key, value in (("device_type", _CPU_DEVICE), ("device_id", 0)):
            body = tirx.AttrStmt("default", key, tirx.const(value, "int32"), body)
        function = tirx.PrimFunc([*self._pointers.values(), *self.numbers], body, ir.PrimType("int32"))
        attributes = {"global_symbol": symbol, "tirx.noalias": True, "target": target.with_host(target)}
        _, lowering, _ = tirx.get_tir_pipeline("default")
        module = lowering()(tvm.IRModule({symbol: function.with_attr(attributes)}))
        tvm.get_global_func("target.build.llvm")(module, target).write_to_file(str(folder / f"{symbol}.o"))


# A forked process finds its work here, since TVM's objects cannot be sent to it.
_inherited: list[Functions] = []


def _start_process(functions: Functions) -> None:
    # It holds the worker's socket, and would otherwise hide the worker's death from the service.
    die_with_parent()
    _inherited.append(functions)


def _compile_kernel(number: int, folder: Path) -> tuple[bool, list[Subroutine]] | str:
    """Returns the cause if the kernel fails."""
    try:
        return _inherited[0].compile(_inherited[0].all[number], folder)
    except Exception as error:
        return last_line(error)


def _compile_subroutine(subroutine: Subroutine, folder: Path) -> None:
    kinds, numbers = subroutine.parameters
    raw = _RawFunction(storages := [Storage((), kind) for kind in kinds], numbers)
    code = raw.code(_inherited[0].cpu)
    subroutine.write(code, [Place(code[one]) for one in storages], raw.numbers)
    raw.save(code, symbol_of(subroutine), folder)


@contextlib.contextmanager
def compiling(functions: Functions, folder: Path) -> Iterator[None]:
    """Writes the object files while the block runs. Raises KernelFailure at its end."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count, context = min(cores, len(functions.all), _MOST_PROCESSES), multiprocessing.get_context("fork")
    with ProcessPoolExecutor(count, context, _start_process, (functions,)) as pool:
        outcomes = pool.map(_compile_kernel, range(len(functions.all)), itertools.repeat(folder))
        yield
        causes, subroutines = [], set[Subroutine]()
        for function, outcome in zip(functions.all, outcomes, strict=True):
            if isinstance(outcome, str):
                causes.append((function, outcome))
            else:
                function.is_parallel = outcome[0]
                subroutines.update(outcome[1])
        if causes:
            raise KernelFailure(causes)
        list(pool.map(_compile_subroutine, subroutines, itertools.repeat(folder)))
