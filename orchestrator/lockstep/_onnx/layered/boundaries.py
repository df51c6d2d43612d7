"""Chooses the tensors at which one layer of a model ends and the next begins.

They lie where engines seldom fuse, so that making them outputs changes the program little. Showing every tensor
would mislead, since an engine may compute a fused value again without reading the one that it shows. A random result is
a boundary because it has no right value, but the layers after it have. Callers add each norm's scaled input and the
scores before a last softmax, sigmoid or tanh, since those operators hide what goes into them.
"""

from collections.abc import Collection, Iterator

import onnx

from lockstep._onnx.graph import Graph, attribute, dtype_name
from lockstep._onnx.precision import FLOAT_TYPES, quantizes
from lockstep._onnx.topology import Topology
from lockstep_proto._tensors import DTYPES

# An operator is a product if its name holds one of these.
_PRODUCTS = ("Attention", "Conv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN")
# These can turn a change in the last bit into a large one, so each is a layer of its own.
_JUMPS = (
    "ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual",
    "NonMaxSuppression", "NonZero", "Round", "Sign", "TopK", "Unique",
)  # fmt: skip


def is_product(node: onnx.NodeProto) -> bool:
    return any(part in node.op_type for part in _PRODUCTS)


def can_show(graph: Graph, name: str) -> bool:
    """Says whether a service can send such a tensor. One of unknown type gets a try."""
    return not graph.is_typed(name) or dtype_name(graph.element_type(name)) in DTYPES


def _jumps(graph: Graph, node: onnx.NodeProto) -> bool:
    is_truncation = node.op_type == "Cast" and attribute(node, "to", 0) not in FLOAT_TYPES
    return (node.op_type in _JUMPS or is_truncation) and graph.element_type(node.input[0]) in FLOAT_TYPES


def _of_node(graph: Graph, topology: Topology, node: onnx.NodeProto) -> Iterator[str]:
    if node.op_type.startswith("DynamicQuantize"):
        yield node.input[0]
    elif quantizes(node) or graph.draws(node):
        yield from node.output[:1]
    elif _jumps(graph, node):
        yield from (*node.input, *node.output)
    elif is_product(node) and not topology.static.isdisjoint(node.input[:2]):
        for name in node.input[:2]:
            # What lies between a quantizer and its product must stay inside, or engines use no integer kernel.
            maker = graph.makers.get(name)
            if not (maker and "quantize" in maker.op_type.lower()) and "Integer" not in node.op_type:
                yield name


def boundaries(graph: Graph, topology: Topology, wanted: Collection[str]) -> list[str]:
    """Returns the usual boundaries with the `wanted` ones, in the order in which the model computes them."""
    names = {*wanted, *(x for index in topology.order for x in _of_node(graph, topology, topology.nodes[index]))}
    names = {name for name in names - topology.static if can_show(graph, name)}
    return [name for name in topology.made_by(topology.order) if name in names]
