"""Follows an input's values through a graph, for the generator of inputs."""

from collections.abc import Callable

import numpy as np
import onnx
import onnx.inliner

from lockstep._onnx.graph import Graph, attribute
from lockstep_proto._tensors import Array

# These operators pass their first input's values on unchanged.
MOVES = frozenset([
    "Cast", "CastLike", "Compress", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements",
    "GatherND", "Identity", "Pad", "Reshape", "ReverseSequence", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile",
    "Transpose", "Unsqueeze",
])  # fmt: skip
_KEEP_ALL_VALUES = ("Cast", "CastLike", "Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_READ_SHAPE_ONLY = ("Shape", "Size", "RandomNormalLike", "RandomUniformLike", "EyeLike")


def numbers(graph: Graph, name: str) -> Array | None:
    """Returns the distinct values of a small constant, which may have been cast or reshaped, or None."""
    seen = set()
    while name not in seen and (node := graph.makers.get(name)) and node.op_type in _KEEP_ALL_VALUES:
        seen.add(name)
        name = node.input[0]
    value = graph.constant(name)
    if value is None and (node := graph.makers.get(name)) and node.op_type == "Constant":
        given = (attribute(node, f"value_{kind}", None) for kind in ("float", "floats", "int", "ints"))
        value = next((one for one in given if one is not None), None)
    if value is None or not np.size(value) or np.asarray(value).dtype.kind in "OSUc":
        return None
    return np.unique(np.asarray(value).astype(np.float64))


def value_readers(graph: Graph, name: str) -> list[onnx.NodeProto]:
    """Returns the nodes that read a tensor's values, and not only its shape or its type."""
    return [
        node
        for node in graph.readers.get(name, ())
        if node.op_type not in _READ_SHAPE_ONLY and (node.op_type != "CastLike" or node.input[0] == name)
    ]


def downstream(graph: Graph, name: str, passes: Callable[[onnx.NodeProto], bool] = lambda _: True) -> list[str]:
    """Returns a tensor and those that its values reach through nodes that pass. Each comes after all that it feeds."""
    order, seen, pending = [], set(), [(name, False)]
    while pending:
        tensor, is_done = pending.pop()
        if is_done:
            order.append(tensor)
        elif tensor not in seen:
            seen.add(tensor)
            pending.append((tensor, True))
            nodes = filter(passes, value_readers(graph, tensor))
            pending += [(output, False) for node in nodes for output in node.output if output]
    return order
