"""Runs the exported model with PyTorch alone. model.py holds the calls that were timed."""

from pathlib import Path
from typing import Any


def run(folder: Path, settings: dict[str, Any], inputs: Any) -> dict[str, Any]:
    import runpy

    import torch

    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = settings["tf32"]
    native = runpy.run_path(str(folder / "native.py"))
    if saved := settings.get("native"):
        model = native["Model"](folder / saved["file"], saved["format"], saved["settings"], settings["device"])
    else:
        model = native["load_recording"](folder / "model.py")
    tensors = [torch.tensor(inputs[name], device=settings["device"]) for name in settings["inputs"]]
    steps = settings.get("optimisations", [])
    optimising = runpy.run_path(str(folder / "optimising.py"))
    if "precision" in settings:
        model = optimising["Autocast"](model, tensors, settings["precision"], settings["dtypes"], settings["device"])
    optimising["apply"](model, tensors, steps)
    if settings["compile"]:
        model = torch.compile(model, dynamic=False, options={"freezing": True})
    with torch.inference_mode() if "inference-mode" in steps else torch.no_grad():
        results = model(*tensors)
    if saved:
        results = native["named_outputs"](results).values()
    elif len(settings["outputs"]) == 1:
        results = [results]
    return {name: value.cpu().numpy() for name, value in zip(settings["outputs"], results, strict=True)}
