"""Inspects ONNX models, for the adapters that import them."""

import traceback
from typing import Any

import onnx


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 1)


def describe_node(node: onnx.NodeProto) -> str:
    name = repr(node.name) if node.name else f"that makes {next(iter(node.output), '')!r}"
    return f"node {name} ({node.op_type})"


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def failing_node(error: Exception) -> str:
    """Describes the node that an importer failed on. Errors seldom name it, but the loop that raised them holds it."""
    candidates = [frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = [node for node in candidates if isinstance(node, onnx.NodeProto)]
    return describe_node(nodes[-1]) if nodes else "the model"


def names_read(node: onnx.NodeProto) -> list[str]:
    """Returns a node's inputs, with every name that its subgraphs read."""
    names = [name for name in node.input if name]
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        names += [name for inner in graph.node for name in names_read(inner)] + [value.name for value in graph.output]
    return names
