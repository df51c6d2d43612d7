"""Scales the input of each norm by a new input of the model.

A norm undoes the scaling, apart from its epsilon. So a small gain shows a wrong epsilon, and changes little else.
"""

from collections.abc import Iterator

import onnx
from onnx.helper import make_node

from lockstep._onnx.graph import Graph
from lockstep._onnx.precision import FLOAT_TYPES

GAIN = "lockstep_gain"
_SCALED = "/lockstep-scaled"
_NORMS = (
    "GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization",
    "SimplifiedLayerNormalization",
)  # fmt: skip
# Before this opset, Mul does not broadcast.
_FIRST_OPSET = 7
# A norm is given by the tensor that it normalises, and the nodes that read that.
_Norm = tuple[str, list[onnx.NodeProto]]


def unscaled_name(name: str) -> str:
    return name.removesuffix(_SCALED)


def _maker(graph: Graph, name: str, *op_types: str) -> onnx.NodeProto | None:
    node = graph.makers.get(name)
    return node if node and node.op_type in op_types else None


def _readers(graph: Graph, name: str, *op_types: str) -> list[onnx.NodeProto]:
    return [node for node in graph.readers.get(name, ()) if node.op_type in op_types]


def _written_out(graph: Graph, root: onnx.NodeProto) -> _Norm | None:
    """Returns the norm that divides by this square root, if it is one of a mean of squares plus an epsilon."""
    add = _maker(graph, root.input[0], "Add")
    mean = next(filter(None, (_maker(graph, name, "ReduceMean") for name in add.input)), None) if add else None
    if not mean or not (square := _maker(graph, mean.input[0], "Pow", "Mul")):
        return None
    x = square.input[0]
    centring = _maker(graph, x, "Sub")
    if centring and (centre := _maker(graph, centring.input[1], "ReduceMean")) and centre.input[0] == centring.input[0]:
        x = centre.input[0]
        return x, [centre, *(node for node in _readers(graph, centre.output[0], "Sub") if node.input[0] == x)]
    inverses = [node.output[0] for node in _readers(graph, root.output[0], "Reciprocal", "Div")]
    dividing = [node for node in _readers(graph, x, "Div", "Mul") if {root.output[0], *inverses} & {*node.input}]
    return (x, [square, *dividing]) if dividing else None


def _norms(graph: Graph) -> Iterator[_Norm]:
    for node in graph.proto.node:
        if node.op_type in _NORMS and node.input:
            yield node.input[0], [node]
        elif node.op_type == "Sqrt" and node.input and (norm := _written_out(graph, node)):
            yield norm


def add_gain(graph: Graph) -> list[str]:
    """Changes the graph's model in place, which leaves `graph` out of date. Returns the names of the products."""
    if graph.opset < _FIRST_OPSET:
        return []
    products, before = [], dict[str, list[onnx.NodeProto]]()
    for x, readers in [*_norms(graph)]:
        product = x + _SCALED
        if graph.element_type(x) not in FLOAT_TYPES:
            continue
        if x not in before:
            cast = make_node("Cast", [GAIN], [f"{x}/lockstep-gain"], to=graph.element_type(x))
            before[x] = [cast, make_node("Mul", [x, cast.output[0]], [product])]
            products.append(product)
        for node in readers:
            node.input[:] = [product if name == x else name for name in node.input]
    nodes = []
    for node in graph.proto.node:
        for name in node.input:
            nodes += before.pop(unscaled_name(name), [])
        nodes.append(node)
    if products:
        del graph.proto.node[:]
        graph.proto.node.extend(nodes)
        graph.proto.input.append(onnx.helper.make_tensor_value_info(GAIN, onnx.TensorProto.FLOAT, [1]))
    return products
