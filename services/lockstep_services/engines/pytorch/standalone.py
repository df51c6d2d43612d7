"""Runs the exported model with PyTorch alone. model.py holds the calls that were timed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


def _optimised(folder: Path, settings: dict[str, Any], model: Any, tensors: list[Any]) -> Any:
    import runpy

    import torch

    optimising = runpy.run_path(str(folder / "optimising.py"))
    if "precision" in settings:
        model = optimising["Autocast"](model, tensors, settings["precision"], settings["dtypes"], settings["device"])
    optimising["apply"](model, tensors, settings.get("optimisations", []))
    if settings["compile"]:
        return torch.compile(model, dynamic=settings["dynamic"], options={"freezing": True})
    return model


def load(folder: Path, settings: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
    import runpy

    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = settings["tf32"]
    native = runpy.run_path(str(folder / "native.py"))
    if saved := settings.get("native"):
        model = native["Model"](folder / saved["file"], saved["format"], saved["settings"], settings["device"])
    else:
        model = native["load_recording"](folder / "model.py")
    mode = torch.inference_mode if "inference-mode" in settings.get("optimisations", []) else torch.no_grad
    is_optimised = False

    def call(inputs: Any) -> dict[str, Any]:
        nonlocal model, is_optimised
        tensors = [torch.tensor(inputs[name], device=settings["device"]) for name in settings["inputs"]]
        # The optimisations must see a call, to learn how each weight is used.
        if not is_optimised:
            with torch.no_grad():
                model = _optimised(folder, settings, model, tensors)
            is_optimised = True
        with mode():
            results = model(*tensors)
        if saved:
            results = native["named_outputs"](results).values()
        elif len(settings["outputs"]) == 1:
            results = [results]
        pairs = zip(settings["outputs"], results, strict=True)
        return {name: value.cpu().numpy() if isinstance(value, torch.Tensor) else value for name, value in pairs}

    return call
