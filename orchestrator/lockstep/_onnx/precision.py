"""Says how coarse the arithmetic is that leads to each of a graph's tensors."""

import functools
from collections.abc import Callable, Collection, Mapping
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
# These read weights that were rounded to integers when the file was made.
_READING_INTEGERS = ("Dequantize", "Integer", "NBits", "BlockQuantized", "Bnb4")


def quantizes(node: onnx.NodeProto) -> bool:
    return any(part in node.op_type for part in _QUANTIZING)


def reads_integers(node: onnx.NodeProto) -> bool:
    return any(part in node.op_type for part in _READING_INTEGERS)


def is_quantized(graph: Graph) -> bool:
    return any(quantizes(node) or "Integer" in node.op_type for node in nested(graph.inlined.proto.node))


def half_type_of(graph: Graph, nodes: Collection[onnx.NodeProto]) -> str:
    """Names the narrow float type that any of these nodes computes in, or returns an empty string."""
    kinds = {graph.element_type(name) for node in nested(nodes) if node.op_type != "Constant" for name in node.output}
    return "bfloat16" if TensorProto.BFLOAT16 in kinds else "float16" if TensorProto.FLOAT16 in kinds else ""


def _own_precision(graph: Graph, node: onnx.NodeProto) -> Precision:
    if quantizes(node):
        return "quantized"
    made = [graph.element_type(name) for name in node.output if name]
    made += [attribute(node, "to", None)] if node.op_type == "Cast" else []
    if node.op_type != "Constant" and any(kind in HALF_TYPES for kind in made):
        return "float16"
    return "float32" if any(kind in (*FLOAT_TYPES, TensorProto.UNDEFINED) for kind in made) else "exact"


def _stored_precision(graph: Graph, node: onnx.NodeProto) -> Precision:
    if reads_integers(node):
        return "quantized"
    return "float16" if any(graph.element_type(name) in HALF_TYPES for name in node.input) else "exact"


@functools.lru_cache(8)
def _precisions(graph: Graph, of_node: Callable[[Graph, onnx.NodeProto], Precision]) -> Mapping[str, Precision]:
    graph = graph.inlined
    found: dict[str, Precision] = {}
    for value in graph.proto.input:
        found[value.name] = "float32" if value.type.tensor_type.elem_type in FLOAT_TYPES else "exact"
    for node in graph.proto.node:
        upstream = [] if node.op_type in ("Shape", "Size") else [found.get(name, "exact") for name in names_read(node)]
        own = [of_node(graph, inner) for inner in nested([node])]
        found |= dict.fromkeys(node.output, max(upstream + own, key=_ORDER.index))
    return found


def precision_of(graph: Graph, tensor: str) -> Precision:
    """Names the coarsest arithmetic upstream of a tensor. For a model that is not ONNX, its own type has to say."""
    by_type: Precision = "float16" if graph.element_type(tensor) in HALF_TYPES else "float32"
    return _precisions(graph, _own_precision).get(tensor, by_type)


def weights_precision_of(graph: Graph, tensor: str) -> Precision:
    """Names the coarsest form in which the weights upstream of a tensor are stored, which is float32 at the finest."""
    return max(_precisions(graph, _stored_precision).get(tensor, "exact"), "float32", key=_ORDER.index)


def is_rounded_coarsely(graph: Graph, output: str) -> bool:
    """Says whether an output comes from less than float32, or is a whole number that comes from floats."""
    precision = precision_of(graph, output)
    return precision != "exact" and (precision != "float32" or graph.element_type(output) not in FLOAT_TYPES)


def computes_in_half(graph: Graph) -> bool:
    inputs = (value.type.tensor_type.elem_type for value in graph.proto.input)
    casts = (attribute(node, "to", 0) for node in graph.nodes_of("Cast"))
    return TensorProto.FLOAT16 in (*inputs, *casts)
