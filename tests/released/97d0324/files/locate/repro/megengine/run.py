"""Runs the exported model with MegEngine alone. executable.py applies the optimisations that were timed."""

from pathlib import Path
from typing import Any


def run(folder: Path, settings: dict[str, Any], inputs: Any) -> dict[str, Any]:
    import runpy

    import numpy as np
    from megengine.core.ops import custom

    if settings["library"]:
        custom.load(str(folder / settings["library"]))
    executable = runpy.run_path(str(folder / "executable.py"))["Executable"]
    feeds = {}
    for name, in_graph in zip(settings["inputs"], settings["graph_inputs"], strict=True):
        array = np.atleast_1d(inputs[name])
        feeds[in_graph] = array.astype(np.int32) if array.dtype == np.int64 else array
        if array.dtype == np.int64 and not np.array_equal(feeds[in_graph], array):
            raise ValueError(f"{name} does not fit in 32 bits, and MegEngine has no int64")
    count = len(settings["outputs"])
    # The graph's further outputs are the sizes of integers that must fit too.
    sizes = executable(folder / "model.mge", slice(count, None))(feeds) if settings["guards"] else []
    if any(np.any(size >= settings["int32_limit"]) for size in sizes):
        raise ValueError("with these inputs the model's integers do not fit in 32 bits")
    results = executable(folder / "model.mge", settings["picked"] or slice(count), settings["optimisations"])(feeds)
    pairs = zip(settings["outputs"], results, strict=True)
    return {name: (array if shape else array.reshape(())).astype(dtype) for (name, dtype, shape), array in pairs}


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
