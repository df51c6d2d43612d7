"""Collects the stretches of a model, and gives the object files that its library is linked with."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.compat import data_of
from lockstep_services.engines.tvm_lockstep.graph.sizes import Size
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr
from lockstep_services.engines.tvm_lockstep.linking.driver import Routine, driver
from lockstep_services.engines.tvm_lockstep.linking.objects import Functions, compiling
from lockstep_services.engines.tvm_lockstep.linking.stretches import Stretch
from lockstep_services.engines.tvm_lockstep.linking.weights import including, write_weights
from lockstep_services.engines.tvm_lockstep.packed import PackedFunction, symbols_of


class Program:
    def __init__(self, sized_inputs: Sequence[Expr], cpu: Cpu) -> None:
        self.sized_inputs, self._symbols, self._cpu = sized_inputs, symbols_of(sized_inputs), cpu
        self._functions, self._routines = Functions(self._symbols, cpu), list[Routine]()
        self._triple = str(cpu.target.attrs.get("mtriple") or tvm.target.codegen.llvm_get_system_triple())

    def add(self, stretch: Stretch) -> Any:
        """Returns the function through which the virtual machine runs the stretch."""
        phases = [[*map(self._functions.call, phase)] for phase in stretch.phases]
        self._routines.append(routine := Routine(f"lockstep_stretch{len(self._routines)}", stretch, phases))
        function = PackedFunction(self.sized_inputs, tensors := [*stretch.given, *stretch.made], self._cpu)
        arena = tirx.decl_buffer((function.wide(stretch.arena_bytes + 1),), "uint8", "arena")
        function.code.add(tirx.AllocBuffer(arena, {}))
        sizes = (function.wide(Size.of(symbol)) for symbol in self._symbols)
        call = tirx.call_extern("int32", routine.name, data_of(arena), *map(function.pointer, tensors), *sizes)
        function.require(tirx.EQ(function.code.let(call), 0), "MemoryError", "a kernel got no memory for its scratch")
        return function.finished()

    @contextlib.contextmanager
    def writing_objects(self, folder: Path) -> Iterator[None]:
        """Fills the folder while the block runs. Raises KernelFailure at its end, if a kernel has failed."""
        if not self._routines:
            yield
            return
        data, calls = folder / "weights.bin", (x for one in self._routines for phase in one.phases for x in phase)
        with compiling(self._functions, folder):
            constants = write_weights((storage for call in calls for storage, _ in call.pointers), data)
            self._compile(including(data, self._triple), folder / "lockstep_weights.o")
            data.unlink()
            yield
        code = driver(self._routines, self._functions.all, self._symbols, constants, self._triple)
        self._compile(code, folder / "lockstep_driver.o")

    def _compile(self, code: str, path: Path) -> None:
        source = path.with_suffix(".ll")
        source.write_text(f'target triple = "{self._triple}"\n{code}', encoding="utf-8")
        tvm.runtime.load_module(str(source)).write_to_file(str(path))
