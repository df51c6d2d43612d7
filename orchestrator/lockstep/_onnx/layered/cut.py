"""Makes the model in which each of some layers reads given tensors, and computes in float32 at the least."""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node

from lockstep._base.artifacts import Artifact
from lockstep._onnx.graph import Graph, nested, subgraphs
from lockstep._onnx.layered.model import Layer, LayeredModel
from lockstep._onnx.noisy import Rounding, add_noise
from lockstep._onnx.precision import HALF_TYPES
from lockstep_proto._tensors import Array, Tensors

_OWN, _GIVEN = "/lockstep-own", "/lockstep-given"


@dataclass(frozen=True)
class Cut:
    artifact: Artifact
    inputs: Tensors

    @staticmethod
    def output_of(layer: Layer) -> str:
        return layer.tensor + _OWN

    @staticmethod
    def by_layer(outputs: Tensors) -> dict[str, Array]:
        return {name.removesuffix(_OWN): array for name, array in outputs.items()}


def _without_rounding(graph: Graph, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Returns the nodes that give a quantizer's codes as they are before rounding, or else the node itself."""
    is_scalar = [np.size(value) == 1 and value is not None for value in map(graph.constant, node.input[1:])]
    if node.op_type != "QuantizeLinear" or not all(is_scalar):
        return [node]
    result = node.output[0]
    casts = [make_node("Cast", [x], [f"{result}/{i}"], to=TensorProto.FLOAT) for i, x in enumerate(node.input) if x]
    x, scale, *zero = (cast.output[0] for cast in casts)
    steps = make_node("Div", [x, scale], [f"{result}/steps"])
    return [*casts, steps, make_node("Add" if zero else "Identity", [*steps.output, *zero], [result])]


def _nodes(model: LayeredModel, layers: Sequence[Layer], unscaled: Collection[str]) -> Iterator[onnx.NodeProto]:
    topology = model.topology
    ends = {layer.tensor for layer in layers}
    cuts = ends.union(*(layer.sources for layer in layers))
    for index in sorted({index for layer in layers for index in layer.nodes}, key=topology.place.__getitem__):
        node = copy.deepcopy(topology.nodes[index])
        if node.output[0] in unscaled:
            node = make_node("Identity", node.input[:1], node.output)
        is_end = node.output[0] in ends
        node.output[:] = [name + _OWN if name in cuts else name for name in node.output]
        yield from _without_rounding(model.graph, node) if is_end else [node]


def _widen_type(value: onnx.ValueInfoProto) -> None:
    if value.type.tensor_type.elem_type in HALF_TYPES:
        value.type.tensor_type.elem_type = TensorProto.FLOAT


def _widening(name: str) -> onnx.NodeProto:
    return make_node("Cast", [f"{name}/narrow"], [name], to=TensorProto.FLOAT)


def _widen(graph: onnx.GraphProto) -> None:
    """Puts float32 in place of every narrower float. Weights stay as they are stored, behind a Cast."""
    for value in (*graph.input, *graph.output, *graph.value_info):
        _widen_type(value)
    nodes = []
    for tensor in (tensor for tensor in graph.initializer if tensor.data_type in HALF_TYPES):
        nodes.append(_widening(tensor.name))
        tensor.name = nodes[-1].input[0]
    for node in graph.node:
        nodes.append(node)
        for inner in subgraphs(node):
            _widen(inner)
        for one in node.attribute:
            if one.name in ("to", "dtype", "output_dtype") and one.i in HALF_TYPES:
                one.i = TensorProto.FLOAT
            elif one.name == "value" and one.t.data_type in HALF_TYPES:
                nodes.append(_widening(node.output[0]))
                node.output[0] = nodes[-1].input[0]
    del graph.node[:]
    graph.node.extend(nodes)


def _declared(graph: Graph, name: str, own: str, array: Array) -> onnx.ValueInfoProto:
    kind = graph.element_type(own) or onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, kind, array.shape)


def cut_into(
    model: LayeredModel,
    layers: Sequence[Layer],
    values: Tensors,
    *,
    unscaled: Collection[str] = (),
    rounding: Rounding | None = None,
) -> Cut:
    """Returns the layers side by side, with noise if there is a `rounding`.

    `values` holds their sources and the model's inputs. The norms' inputs that are in `unscaled` get no gain.
    """
    given = {name + _GIVEN: name for layer in layers for name in layer.sources}
    nodes = [*(make_node("Identity", [name], [own]) for name, own in given.items()), *_nodes(model, layers, unscaled)]
    read = {name for node in nested(nodes) for name in node.input}
    read.update(value.name for node in nested(nodes) for inner in subgraphs(node) for value in inner.output)
    whole = model.proto.graph
    names = given | {value.name: value.name for value in whole.input if value.name in read and value.name in values}
    graph = onnx.helper.make_graph(
        nodes,
        "layers",
        [_declared(model.graph, name, own, values[own]) for name, own in names.items()],
        [onnx.ValueInfoProto(name=Cut.output_of(layer)) for layer in layers],
        [tensor for tensor in whole.initializer if tensor.name in read],
        sparse_initializer=[one for one in whole.sparse_initializer if one.values.name in read],
    )
    # Before IR version 4, every weight had to be listed as an input.
    proto = onnx.ModelProto(graph=graph, ir_version=max(model.proto.ir_version, 4))
    proto.opset_import.extend(model.proto.opset_import)
    proto.functions.extend(model.proto.functions)
    if rounding:
        described = copy.deepcopy(proto)
        # Shape inference gives no type to an output that is declared without one.
        del described.graph.output[:]
        add_noise(proto.graph, Graph(described), rounding, given)
    _widen(proto.graph)
    inputs = {name: values[own] for name, own in names.items()}
    for value in proto.graph.input:
        # A float16 model rounds the case's float32 inputs.
        kinds = (model.graph.element_type(value.name), value.type.tensor_type.elem_type)
        for dtype in map(onnx.helper.tensor_dtype_to_np_dtype, filter(None, kinds)):
            with np.errstate(over="ignore"):
                inputs[value.name] = inputs[value.name].astype(dtype, copy=False)
    return Cut(Artifact("onnx", model.saved(proto)), inputs)
