"""Runs a compiled model in the Relax virtual machine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Operator
from lockstep_services.engine_api.timing import time_calls
from lockstep_services.engines.tvm.devices import DeviceSession
from lockstep_services.engines.tvm.stopwatch import Stopwatch


def _to_numpy(value: Any) -> Any:
    if hasattr(value, "numpy"):
        return value.numpy()
    # The importer turns the output of Shape into a shape object.
    return np.array(value, np.int64) if isinstance(value, tvm.runtime.ShapeTuple) else value


class LocalVm:
    """Runs a library in this process."""

    def __init__(self, library: Path, session: DeviceSession) -> None:
        self._session = session
        self._module = session.load(library)
        self._vm = tvm.runtime.vm.VirtualMachine(self._module, list(session.devices))
        self._main = self._vm["main"]
        self._is_asynchronous = len(session.devices) > 1
        self._inputs: list[Any] = []
        self._outputs: Any = None

    def load(self, inputs: Sequence[Array]) -> None:
        self._inputs = [self._session.tensor(array) for array in inputs]
        self._session.device.sync()

    def share(self, inputs: Sequence[Array]) -> bool:
        if is_here := not (self._is_asynchronous or self._session.address):
            self._inputs = [*map(tvm.runtime.from_dlpack, inputs)]
        return is_here

    def run(self) -> None:
        self._outputs = self._main(*self._inputs)
        if self._is_asynchronous:
            self._session.device.sync()

    def time(self, samples: int, calls_per_sample: int) -> list[float]:
        return time_calls(self.run, samples, calls_per_sample)

    def outputs(self, count: int) -> list[Array]:
        return [*map(_to_numpy, [self._outputs] if count == 1 else self._outputs)]

    def profile(self, runs: int) -> list[Operator]:
        """Times each kernel in a second virtual machine, since an instrument cannot be removed again."""
        vm, stopwatch = tvm.runtime.vm.VirtualMachine(self._module, list(self._session.devices)), Stopwatch()

        def instrument(*arguments: Any) -> int:
            self._session.device.sync()
            return stopwatch.instrument(*arguments)

        vm["main"](*self._inputs)
        vm.set_instrument(instrument)
        for _ in range(runs):
            vm["main"](*self._inputs)
        return stopwatch.operators


class RemoteVm(LocalVm):
    """Runs a library on a remote device, which keeps the inputs and outputs and times itself."""

    def load(self, inputs: Sequence[Array]) -> None:
        with self._session.detect_disconnect():
            super().load(inputs)
            self._vm.set_input("main", *self._inputs)

    def run(self) -> None:
        with self._session.detect_disconnect():
            self._vm.invoke_stateful("main")
            self._session.device.sync()

    def time(self, samples: int, calls_per_sample: int) -> list[float]:
        with self._session.detect_disconnect():
            timer = self._vm.time_evaluator("invoke_stateful", self._session.device, calls_per_sample, samples)
            return [1000 * seconds for seconds in timer("main").results]

    def outputs(self, count: int) -> list[Array]:
        with self._session.detect_disconnect():
            self._outputs = self._vm.get_outputs("main")
            return super().outputs(count)

    def profile(self, runs: int) -> list[Operator]:
        return []


def open_vm(library: Path, session: DeviceSession) -> LocalVm:
    with session.detect_disconnect():
        return (RemoteVm if session.address else LocalVm)(library, session)
