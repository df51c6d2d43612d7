"""Runs the exported model with TVM alone."""

from pathlib import Path
from typing import Any


def load_cuda_runtime() -> None:
    """Loads the CUDA runtime that pip has installed, if any. TVM does not look there, and would just see no GPU."""
    import ctypes
    import sysconfig

    for library in Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/lib/libcudart.so.*"):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def run(folder: Path, settings: dict[str, Any], inputs: Any) -> dict[str, Any]:
    load_cuda_runtime()
    import numpy as np
    import tvm

    if settings.get("executor") == "graph":
        from tvm.contrib import graph_executor

        library = tvm.runtime.load_module(str(folder / settings["library"]))
        executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
        executor.run(**inputs)
        return {name: executor.get_output(index).numpy() for index, name in enumerate(settings["outputs"])}
    device = tvm.device(settings["device"], 0)
    machine = tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module(str(folder / settings["library"])), device)
    results = machine["main"](*(tvm.runtime.tensor(inputs[name], device) for name in settings["inputs"]))
    results = [results] if len(settings["outputs"]) == 1 else results
    arrays = [value.numpy() if hasattr(value, "numpy") else np.array(value, np.int64) for value in results]
    return dict(zip(settings["outputs"], arrays, strict=True))


if __name__ == "__main__":
    # python run.py [INPUTS.npz [OUTPUTS.npz]]
    import ctypes
    import json
    import os
    import sys

    import numpy

    # The model was timed with these values of glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-3, 33554432)
        libc.mallopt(-1, 2146435072)
    here = Path(__file__).absolute().parent
    saved = json.loads((here / "model.json").read_text(encoding="utf-8"))
    os.environ.update(saved["environment"])
    outputs = run(here, saved, numpy.load(sys.argv[1] if len(sys.argv) > 1 else here / "inputs.npz"))
    for name, array in outputs.items():
        print(name, *((array.dtype, array.shape) if hasattr(array, "shape") else [array]))
    if len(sys.argv) > 2:
        numpy.savez(sys.argv[2], **outputs)
