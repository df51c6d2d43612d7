"""The `fold` transform fixes an export's symbolic sizes, as if it had been exported for the given ones."""

import json
from pathlib import Path

import onnx_ir
import onnxscript.optimizer

from lockstep_services.engine_api.adapter import TransformJob


def transform(job: TransformJob) -> tuple[str, list[Path]]:
    model, shapes = onnx_ir.load(job.source), json.loads(job.options["shapes"])
    for value in model.graph.inputs:
        value.shape = onnx_ir.Shape(shapes[value.name])
    for value in (output for node in model.graph for output in node.outputs):
        if value.shape is not None:
            value.shape = onnx_ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    # Each pass carries the sizes as far as the next shape that the graph computes.
    for _ in range(sum(node.op_type == "Shape" for node in model.graph)):
        count = len(model.graph)
        onnxscript.optimizer.optimize(model)
        if len(model.graph) == count or all(node.op_type != "Shape" for node in model.graph):
            break
    has_data = len([*job.source.parent.iterdir()]) > 1
    onnx_ir.save(model, job.folder / "model.onnx", external_data="model.onnx.data" if has_data else None)
    return "onnx", sorted(job.folder.iterdir())
