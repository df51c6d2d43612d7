"""Normalises one file, in a process of its own: onnxscript is slow to import, and folding can run out of memory."""

import json
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from lockstep._onnx.model import load_model, load_whole
from lockstep._onnx.normalising.passes import normalise

_LARGEST_SINGLE_FILE = 1 << 30


def normalise_file(path: str, data_folder: str, folder: str, **request: Any) -> None:
    """Saves the normalised model in `folder`, with a list of the changes. `request` goes to `normalise`."""
    model: Any = ir.from_proto(load_whole(load_model(Path(path), Path(data_folder))))
    target = Path(folder, "model.onnx")
    if changes := normalise(model, **request):
        is_large = sum(one.const_value.nbytes for one in model.graph.initializers.values()) > _LARGEST_SINGLE_FILE
        ir.save(model, target, external_data="model.onnx.data" if is_large else None)
        onnx.checker.check_model(target)
    target.with_name("changes.json").write_text(json.dumps(changes), encoding="utf-8")
