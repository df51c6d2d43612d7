"""Runs a library on this machine as its export does, with TVM's runtime and without the compiler."""

import contextlib
import ctypes
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep_services.engine_api import Array, Job, NeedsCompiler, Operator, Runner, refusing
from lockstep_services.engines.tvm.instruction_sets import check_needs, needs_of, recorded_needs
from lockstep_services.engines.tvm.library import Library, given_library
from lockstep_services.engines.tvm.stopwatch import Stopwatch
from lockstep_services.engines.tvm_lockstep.standalone import STRETCH, Machine, arrays, load_runtime

_FACTS = "facts.json"
_PROBE = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


def _entry(job: Job) -> str:
    return f"ready-{hashlib.sha256(repr(job.records).encode()).hexdigest()[:16]}"


def _compile(job: Job) -> None:
    """Adds an entry to the cache that says all which only the compiler can find out."""
    from lockstep_services.engines.tvm.targets import target_for
    from lockstep_services.engines.tvm_lockstep.builder import KernelBuilder

    builder = KernelBuilder(job, target := target_for(job), None)
    library, _ = builder.build()
    facts = {"file": target.library, "mcpu": str(target.cpu.target.attrs["mcpu"])}

    def write(folder: Path) -> None:
        library.write(folder)
        (folder / _FACTS).write_text(json.dumps(facts | {"needs": needs_of(target.cpu.target, is_for_host=True)}))

    # The entry is named only now, since tuning has added records.
    job.cached(_entry(job), write)


class RuntimeRunner(Runner):
    def __init__(self, job: Job) -> None:
        if job.format == "onnx":
            if not (cached := (job.cache / _entry(job)).exists()):
                if not job.may_compile:
                    raise NeedsCompiler
                _compile(job)
            facts = json.loads((job.cache / _entry(job) / _FACTS).read_text())
            self._library = Library.read(job.cache / _entry(job))
            self._path, self._needs = job.cache / self._library.folder / facts["file"], facts["needs"]
            self.build = self._library.build(job, "host", facts["mcpu"], cached=cached)
        else:
            check_needs(job)
            (self._path, self._library), self._needs = given_library(job), recorded_needs(job)
            self.build = self._library.build(job, "host", "", cached=False)
        self._runtime = load_runtime()
        with contextlib.nullcontext() if job.format == "onnx" else refusing("this TVM cannot load the library"):
            self._machine = Machine(self._path, job.threads, has_free_sizes=self._library.free_sizes)
        self.build.threads = int(self._runtime.get_global_func("runtime.NumThreads")())
        self._main = self._machine.module["main"]
        self._inputs: list[Any] = []
        self._results: Any = None

    def load(self, inputs: Mapping[str, Array]) -> None:
        self._inputs = [self._machine.tensor(inputs[name]) for name in self._library.inputs]

    def share(self, inputs: Mapping[str, Array]) -> bool:
        self._inputs = [self._runtime.from_dlpack(inputs[name]) for name in self._library.inputs]
        return True

    def run(self) -> None:
        self._results = self._main(*self._inputs)

    def outputs(self) -> dict[str, Array]:
        return arrays(self._results, self._library.outputs)

    def profile(self, runs: int) -> list[Operator]:
        """Uses a second virtual machine, since an instrument cannot be removed again."""
        module, stopwatch, probe = self._machine.new_module(), Stopwatch(), ctypes.c_void_p()
        # A library has no probe if it has none of Lockstep's kernels.
        with contextlib.suppress(ValueError):
            probe = ctypes.c_void_p.in_dll(ctypes.CDLL(str(self._path)), "lockstep_probe")
        module["main"](*self._inputs)
        module["set_instrument"](stopwatch.instrument)
        callback = _PROBE(lambda name: stopwatch.lap(name.decode()))
        probe.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            for _ in range(runs):
                module["main"](*self._inputs)
        finally:
            probe.value = None
        return [one for one in stopwatch.operators if one.kind != STRETCH]

    def export(self, folder: Path) -> dict[str, object]:
        return {**self._library.export(self._path, folder), "device": "cpu", "cpu": self._needs}
