"""Runs the exported model with MegEngine alone. executable.py applies the optimisations that were timed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def _feeds(settings: dict[str, Any], inputs: Any) -> dict[str, Any]:
    import numpy as np

    feeds = {}
    for name, in_graph in zip(settings["inputs"], settings["graph_inputs"], strict=True):
        array = np.atleast_1d(inputs[name])
        feeds[in_graph] = array.astype(np.int32) if array.dtype == np.int64 else array
        if array.dtype == np.int64 and not np.array_equal(feeds[in_graph], array):
            raise ValueError(f"{name} does not fit in 32 bits, and MegEngine has no int64")
    return feeds


def load(folder: Path, settings: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
    import runpy

    from megengine.core.ops import custom

    if settings["library"]:
        custom.load(str(folder / settings["library"]))
    executable = runpy.run_path(str(folder / "executable.py"))["Executable"]
    count, file = len(settings["outputs"]), folder / "model.mge"
    # The graph's further outputs are the sizes of integers that must fit too.
    guards = executable(file, slice(count, None)) if settings["guards"] else None
    graph = executable(file, settings["picked"] or slice(count), settings["optimisations"])

    def call(inputs: Any) -> dict[str, Any]:
        feeds = _feeds(settings, inputs)
        if guards and any((size >= settings["int32_limit"]).any() for size in guards(feeds)):
            raise ValueError("with these inputs the model's integers do not fit in 32 bits")
        pairs = zip(settings["outputs"], graph(feeds), strict=True)
        return {name: (array if shape else array.reshape(())).astype(dtype) for (name, dtype, shape), array in pairs}

    return call
