"""Reads from a user's model which operators it has, with which parameters, and which follows which."""

from collections import Counter
from typing import Any

import onnx

from lockstep._fuzz.focus import Focus, Hint
from lockstep._fuzz.sample import Node
from lockstep._fuzz.schemas import LATEST_OPSET, operators, schema_of
from lockstep._onnx.graph import Graph, all_nodes, dtype_name

_MOST_PARAMETER_VALUES = 10
_OLDEST_OPSET = 7
# These only fit the model's own sizes.
_OF_SIZES = ("group", "hidden_size", "num_groups", "num_outputs", "output_shape", "sizes", "split", "value")


def _hint(graph: Graph, proto: onnx.NodeProto, opset: int, readers: list[int]) -> Hint:
    node, schema = Node.of(proto), schema_of(proto.op_type, opset)
    parameters: dict[str, Any] = dict(node.attributes)
    for index, name in enumerate(node.inputs[1:], 1):
        formal, value = schema.input(index), graph.constant(name)
        # Weights are never taken, so that a reproducer gives nothing of them away.
        is_parameter = value is not None and (value.ndim == 0 or value.dtype == "int64" or formal.name == "scales")
        if is_parameter and value.size <= _MOST_PARAMETER_VALUES:
            parameters[formal.name] = value
    parameters = {name: value for name, value in parameters.items() if name not in _OF_SIZES}
    if node.attributes.get("group", 1) > 1:
        parameters["is_depthwise"] = graph.dimensions(node.inputs[1])[1:2] == [1]
    if not node.inputs:
        return Hint(node.op_type, parameters, None, None, readers)
    dtype = dtype_name(graph.element_type(node.inputs[0]))
    rank = len(graph.dimensions(node.inputs[0])) or None
    return Hint(node.op_type, parameters, rank, dtype if dtype in schema.inputs[0].dtypes else None, readers)


def focus_like(graph: Graph) -> tuple[Focus, list[str]]:
    """Returns the focus, and the model's operators that cannot be generated."""
    graph = graph.inlined
    opset = min(max(graph.opset, _OLDEST_OPSET), LATEST_OPSET)
    every = [node for node in all_nodes(graph.skimmed) if node.op_type != "Constant"]
    nodes = [node for node in every if node.domain in ("", "ai.onnx") and node.op_type in operators(opset)]
    readers: dict[str, list[int]] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.input):
            readers.setdefault(name, []).append(position)
    hints = [_hint(graph, node, opset, [x for name in node.output for x in readers.get(name, ())]) for node in nodes]
    dtypes = Counter(hint.dtype for hint in hints if hint.dtype) or Counter(["float32"])
    left_out = {node.op_type for node in every} - {node.op_type for node in nodes}
    return Focus(hints=hints, opsets=[opset], dtypes=dtypes, large_share=0.4), sorted(left_out)
