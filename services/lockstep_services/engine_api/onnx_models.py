"""Reading ONNX models, for the adapters that import them."""

import traceback
from typing import Any

import onnx

from lockstep_services.engine_api.adapter import Job


def load_with_shapes(job: Job) -> onnx.ModelProto:
    """The model, with its inputs fixed to the job's shapes and its initializers no longer listed as inputs."""
    model = onnx.load(job.model, format="protobuf")
    real_inputs = [value for value in model.graph.input if value.name in job.inputs]
    for value in real_inputs:
        shape = value.type.tensor_type.shape
        shape.Clear()
        shape.SetInParent()
        for size in job.inputs[value.name].shape:
            shape.dim.add().dim_value = size
    del model.graph.input[:]
    model.graph.input.extend(real_inputs)
    model.ir_version = max(model.ir_version, 4)  # before it, initializers had to be inputs
    return model


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 1)


def describe_node(node: onnx.NodeProto) -> str:
    name = repr(node.name) if node.name else f"that makes {next(iter(node.output), '')!r}"
    return f"node {name} ({node.op_type})"


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def failing_node(error: Exception) -> str:
    """Importers' errors seldom name a node, but the loop that they came from holds one."""
    held = [frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = [node for node in held if isinstance(node, onnx.NodeProto)]
    return describe_node(nodes[-1]) if nodes else "the model"
