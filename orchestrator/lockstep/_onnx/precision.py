"""Says how coarse the arithmetic is that leads to each of a graph's tensors."""

import functools
from collections.abc import Mapping
from typing import Literal

import onnx
from onnx import TensorProto

from lockstep._onnx.graph import Graph, attribute, names_read, nested

Precision = Literal["exact", "float32", "float16", "quantized"]
_ORDER: tuple[Precision, ...] = ("exact", "float32", "float16", "quantized")
HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, *HALF_TYPES)
# These round to integers. DequantizeLinear and MatMulInteger do not.
_QUANTIZING = ("QuantizeLinear", "QLinear", "DynamicQuantize", "QGemm", "QAttention")


def quantizes(node: onnx.NodeProto) -> bool:
    return any(part in node.op_type for part in _QUANTIZING)


def is_quantized(graph: Graph) -> bool:
    return any(quantizes(node) or "Integer" in node.op_type for node in nested(graph.inlined.proto.node))


def _own_precision(graph: Graph, node: onnx.NodeProto) -> Precision:
    if quantizes(node):
        return "quantized"
    made = [graph.element_type(name) for name in node.output if name]
    made += [attribute(node, "to", None)] if node.op_type == "Cast" else []
    if node.op_type != "Constant" and any(kind in HALF_TYPES for kind in made):
        return "float16"
    return "float32" if any(kind in (*FLOAT_TYPES, TensorProto.UNDEFINED) for kind in made) else "exact"


@functools.lru_cache(8)
def _precisions(graph: Graph) -> Mapping[str, Precision]:
    graph = graph.inlined
    found: dict[str, Precision] = {}
    for value in graph.proto.input:
        found[value.name] = "float32" if value.type.tensor_type.elem_type in FLOAT_TYPES else "exact"
    for node in graph.proto.node:
        upstream = [] if node.op_type in ("Shape", "Size") else [found.get(name, "exact") for name in names_read(node)]
        own = [_own_precision(graph, inner) for inner in nested([node])]
        found |= dict.fromkeys(node.output, max(upstream + own, key=_ORDER.index))
    return found


def precision_of(graph: Graph, tensor: str) -> Precision:
    """Names the coarsest arithmetic upstream of a tensor. For a model that is not ONNX, its own type has to say."""
    by_type: Precision = "float16" if graph.element_type(tensor) in HALF_TYPES else "float32"
    return _precisions(graph).get(tensor, by_type)


def is_rounded_coarsely(graph: Graph, output: str) -> bool:
    """Says whether an output comes from less than float32, or is a whole number that comes from floats."""
    precision = precision_of(graph, output)
    return precision != "exact" and (precision != "float32" or graph.element_type(output) not in FLOAT_TYPES)
