"""Imports ONNX with TVM's own importer, which is never patched."""

from collections.abc import Callable
from typing import Any

import onnx
from tvm.relax.frontend.onnx import from_onnx

from lockstep_services.engine_api.adapter import Unsupported, last_line
from lockstep_services.engine_api.onnx_models import failing_node


def import_model(model: onnx.ModelProto, importer: Callable[[onnx.ModelProto], Any] = from_onnx) -> Any:
    try:
        return importer(model)
    except Exception as error:
        # The check for unknown operators lists them, and fails only after its loop has passed every node.
        what = "the model" if "following operators" in str(error) else failing_node(error)
        raise Unsupported(f"TVM's importer cannot take {what}: {last_line(error)}") from error
