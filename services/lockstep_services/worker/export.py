"""Writes a folder that runs a prepared model without Lockstep."""

import importlib
import inspect
import json
from collections.abc import Mapping
from pathlib import Path

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import Runner
from lockstep_services.worker.allocator import MMAP_THRESHOLD, TRIM_THRESHOLD

_FORMAT = 1
# This follows the engine's `standalone.py`, which defines `run`.
_MAIN = f"""

if __name__ == "__main__":
    # python run.py [INPUTS.npz [OUTPUTS.npz]]
    import ctypes
    import json
    import os
    import sys

    import numpy

    # The model was timed with these values of glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-3, {MMAP_THRESHOLD})
        libc.mallopt(-1, {TRIM_THRESHOLD})
    here = Path(__file__).absolute().parent
    saved = json.loads((here / "model.json").read_text(encoding="utf-8"))
    os.environ.update(saved["environment"])
    outputs = run(here, saved, numpy.load(sys.argv[1] if len(sys.argv) > 1 else here / "inputs.npz"))
    for name, array in outputs.items():
        print(name, *((array.dtype, array.shape) if hasattr(array, "shape") else [array]))
    if len(sys.argv) > 2:
        numpy.savez(sys.argv[2], **outputs)
"""


def export(
    runner: Runner, package: str, inputs: Mapping[str, Array], environment: Mapping[str, str], folder: Path
) -> None:
    """`package` is the engine's, and `inputs` are those that were timed."""
    settings = {"format": _FORMAT, **runner.export(folder), "environment": environment}
    settings["engine"] = package.rpartition(".")[2]
    settings["timed_inputs"] = {name: [array.dtype.name, array.shape] for name, array in inputs.items()}
    (folder / "model.json").write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")
    # An engine that extends another imports that one's `run`.
    run = importlib.import_module(f"{package}.standalone").run
    script = Path(inspect.getfile(run)).read_text(encoding="utf-8")
    (folder / "run.py").write_text(script + _MAIN, encoding="utf-8")
