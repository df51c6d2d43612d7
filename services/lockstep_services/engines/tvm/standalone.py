"""Runs the exported model with TVM alone."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def load_cuda_runtime() -> None:
    """Loads the CUDA runtime that pip has installed, if any. TVM does not look there, and would just see no GPU."""
    import ctypes
    import sysconfig

    for library in Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/lib/libcudart.so.*"):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _graph_executor(library: Any, settings: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
    import tvm
    from tvm.contrib import graph_executor

    executor = graph_executor.GraphModule(library["default"](tvm.cpu()))

    def call(inputs: Any) -> dict[str, Any]:
        executor.run(**{settings.get("own_names", {}).get(name, name): array for name, array in inputs.items()})
        return {name: executor.get_output(index).numpy() for index, name in enumerate(settings["outputs"])}

    return call


def load(folder: Path, settings: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
    load_cuda_runtime()
    import os

    import numpy as np
    import tvm

    # Left alone, TVM uses only the CPUs of the highest top frequency, whatever this variable says.
    tvm.get_global_func("runtime.config_threadpool")(1, int(os.environ.get("TVM_NUM_THREADS", 0)))
    library = tvm.runtime.load_module(str(folder / settings["library"]))
    if settings.get("executor") == "graph":
        return _graph_executor(library, settings)
    device = tvm.device(settings["device"], 0)
    machine = tvm.runtime.vm.VirtualMachine(library, device)

    def call(inputs: Any) -> dict[str, Any]:
        results = machine["main"](*(tvm.runtime.tensor(inputs[name], device) for name in settings["inputs"]))
        results = [results] if len(settings["outputs"]) == 1 else results
        arrays = [value.numpy() if hasattr(value, "numpy") else np.array(value, np.int64) for value in results]
        return dict(zip(settings["outputs"], arrays, strict=True))

    return call
