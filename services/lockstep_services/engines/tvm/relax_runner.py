"""Compiles a model to a TVM library or finds it in the cache, and runs it here or on a remote device."""

import contextlib
import gc
from collections.abc import Mapping
from pathlib import Path

from lockstep_services.engine_api import Array, Job, Operator, Runner, refusing
from lockstep_services.engines.tvm.building import Builder
from lockstep_services.engines.tvm.devices import address_for
from lockstep_services.engines.tvm.instruction_sets import check_needs, needs_of, recorded_needs
from lockstep_services.engines.tvm.library import given_library
from lockstep_services.engines.tvm.targets import target_for
from lockstep_services.engines.tvm.virtual_machine import open_vm


class LibraryRunner(Runner):
    """Runs a compiled library in the Relax virtual machine."""

    def __init__(self, job: Job, builder_class: type[Builder]) -> None:
        self._target = target = target_for(job)
        address = address_for(job)
        builder = builder_class(job, target, address)
        if address:
            # Connecting first reports a missing device without waiting for the compiler.
            builder.open_device()
        if job.format == "onnx":
            self._library, cached = builder.build()
            self._path = builder.path(self._library)
            self._needs = needs_of(target.cpu.target, is_for_host=target.name == "host")
        else:
            if target.name == "host" and not address:
                check_needs(job)
            self._needs = recorded_needs(job)
            self._path, self._library = given_library(job)
            cached = False
        self.build = self._library.build(job, target.name, str(target.cpu.target.attrs["mcpu"]), cached=cached)
        self.build.experimental |= target.is_experimental
        if target.unlinked_because:
            self.build.notes.append(f"the library is a bundle of object files, since {target.unlinked_because}")
        if target.name != "host" and not address:
            self.build.cannot_run = f"it is built for {target.name}: name a tracker, proxy or server to run it"
            return
        # A device serves one session at a time, and a session ends with its last reference.
        gc.collect()
        session = builder.open_device()
        with (
            contextlib.nullcontext()
            if job.format == "onnx" or address
            else refusing("this TVM cannot load the library")
        ):
            self._vm = open_vm(self._path, session)
        self.build.threads = session.threads
        if address:
            self.build.remote_device = str(address)
            self.build.notes.append(f"timed on {address}, with {session.threads} threads there")

    def load(self, inputs: Mapping[str, Array]) -> None:
        self._vm.load([inputs[name] for name in self._library.inputs])

    def share(self, inputs: Mapping[str, Array]) -> bool:
        return self._vm.share([inputs[name] for name in self._library.inputs])

    def run(self) -> None:
        self._vm.run()

    def time(self, samples: int, calls_per_sample: int) -> list[float]:
        return self._vm.time(samples, calls_per_sample)

    def outputs(self) -> dict[str, Array]:
        names = self._library.outputs
        return dict(zip(names, self._vm.outputs(len(names)), strict=True))

    def profile(self, runs: int) -> list[Operator]:
        return self._vm.profile(runs)

    def export(self, folder: Path) -> dict[str, object]:
        device = self._target.accelerator if self._target.accelerator in ("cuda", "metal") else "cpu"
        return {**self._library.export(self._path, folder), "device": device, "cpu": self._needs}
