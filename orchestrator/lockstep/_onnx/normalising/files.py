"""Changes one file, in a process of its own: onnxscript is slow to import, and folding can run out of memory."""

import json
from pathlib import Path
from typing import Any

import onnx

from lockstep._onnx import editing
from lockstep._onnx.model import load_model
from lockstep._onnx.normalising.folding import fold_export
from lockstep._onnx.normalising.passes import normalise


def normalise_file(path: str, data_folder: str, folder: str, **request: Any) -> None:
    """Saves the normalised model in `folder`, with a list of the changes. `request` goes to `normalise`."""
    model = editing.open_model(load_model(Path(path), Path(data_folder)), with_data=True)
    if changes := normalise(model, **request):
        editing.save_with_data(model, Path(folder, "model.onnx"))
        onnx.checker.check_model(Path(folder, "model.onnx"))
    Path(folder, "changes.json").write_text(json.dumps(changes), encoding="utf-8")


def fold_file(path: str, data_folder: str, folder: str, shapes: dict[str, list[int]]) -> None:
    model = editing.open_model(load_model(Path(path), Path(data_folder)), with_data=False)
    fold_export(model, shapes)
    editing.save_without_data(model, Path(folder, "model.onnx"))
