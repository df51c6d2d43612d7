"""Runs the exported model with TVM alone."""

from pathlib import Path
from typing import Any


def run(folder: Path, settings: dict[str, Any], inputs: Any) -> dict[str, Any]:
    import numpy as np
    import tvm

    device = tvm.device(settings["device"], 0)
    machine = tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module(str(folder / settings["library"])), device)
    results = machine["main"](*(tvm.runtime.tensor(inputs[name], device) for name in settings["inputs"]))
    results = [results] if len(settings["outputs"]) == 1 else results
    arrays = [value.numpy() if hasattr(value, "numpy") else np.array(value, np.int64) for value in results]
    return dict(zip(settings["outputs"], arrays, strict=True))


if __name__ == "__main__":
    # python run.py [INPUTS.npz [OUTPUTS.npz]]
    import json
    import os
    import sys

    import numpy

    here = Path(__file__).absolute().parent
    saved = json.loads((here / "model.json").read_text(encoding="utf-8"))
    os.environ.update(saved["environment"])
    outputs = run(here, saved, numpy.load(sys.argv[1] if len(sys.argv) > 1 else here / "inputs.npz"))
    for name, array in outputs.items():
        print(name, array.dtype, array.shape)
    if len(sys.argv) > 2:
        numpy.savez(sys.argv[2], **outputs)
