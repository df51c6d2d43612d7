"""Normalises one file, in a process of its own: onnxscript is slow to import, and folding can run out of memory."""

import json
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from lockstep._onnx.model import load_model, load_whole
from lockstep._onnx.normalising.passes import normalise

_LARGEST_SINGLE_FILE = 1 << 30


def main() -> None:
    request = json.load(sys.stdin)
    folder = Path(request["folder"])
    model: Any = ir.from_proto(load_whole(load_model(Path(request["model"]), Path(request["data"]))))
    if changes := normalise(model, request["shapes"], request["values"], request["op_types"]):
        is_large = sum(one.const_value.nbytes for one in model.graph.initializers.values()) > _LARGEST_SINGLE_FILE
        ir.save(model, folder / "model.onnx", external_data="model.onnx.data" if is_large else None)
        onnx.checker.check_model(folder / "model.onnx")
    (folder / "changes.json").write_text(json.dumps(changes), encoding="utf-8")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    main()
