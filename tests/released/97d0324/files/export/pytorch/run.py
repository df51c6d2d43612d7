"""Runs the exported model with PyTorch alone. model.py holds the calls that were timed."""

from pathlib import Path
from typing import Any


def run(folder: Path, settings: dict[str, Any], inputs: Any) -> dict[str, Any]:
    import runpy

    import torch

    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = settings["tf32"]
    if saved := settings.get("native"):
        native = runpy.run_path(str(folder / "native.py"))
        model = native["Model"](folder / saved["file"], saved["format"], saved["settings"], settings["device"])
    else:
        model = runpy.run_path(str(folder / "model.py"))["Model"]()
        for name, weights in torch.load(folder / "weights.pt", weights_only=True).items():
            model.register_buffer(name, weights)
    if settings["compile"]:
        model = torch.compile(model, dynamic=False, options={"freezing": True})
    results = model(*(torch.tensor(inputs[name], device=settings["device"]) for name in settings["inputs"]))
    if saved:
        results = native["named_outputs"](results).values()
    elif len(settings["outputs"]) == 1:
        results = [results]
    return {name: value.cpu().numpy() for name, value in zip(settings["outputs"], results, strict=True)}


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
