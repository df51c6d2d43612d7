"""Finds the layers of an ONNX graph that can be quantized, and the tensors that are quantized around them."""

import ast
import contextlib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir
import onnxscript.optimizer

from lockstep_services.engine_api.adapter import Unsupported
from lockstep_services.engine_api.onnx_models import attributes_of, opset_of
from lockstep_services.engines.pytorch.onnx_export import SCOPES

# This is the first opset with scales per channel.
_OLDEST_OPSET = 13
_ACTIVATIONS = ("Relu", "Clip")
# These scale, mask or reshape the scores between a softmax and its two products.
_AROUND_SOFTMAX = ("Add", "Cast", "Div", "Dropout", "Identity", "Mul", "Reshape", "Sub", "Tanh", "Where")
_MOST_STEPS = 6


@dataclass(frozen=True)
class Layer:
    """Describes a convolution or dense layer with constant float weights, or one of attention's products."""

    # The first name is shown, and a skip list may give any.
    names: tuple[str, ...]
    # This is conv, dense, or attention for a product of two activations.
    kind: str
    # This is its index among the layers of its kind.
    number: int
    # This is its index among the graph's nodes.
    position: int
    # This is the axis of its weights' output channels.
    axis: int


def load_folded(path: Path) -> onnx.ModelProto:
    """Loads a model with constants folded and batch norms merged, so that each layer's weights are one initializer."""
    model = onnx.load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 7)
    if opset_of(model) < _OLDEST_OPSET:
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    # Old exporters share a constant between layers through Identity nodes, and leave transposes of weights in.
    folded = onnx_ir.from_proto(model)
    onnxscript.optimizer.optimize(folded)
    plain: onnx.ModelProto = onnx_ir.to_proto(folded)
    return plain


def short_name(name: str) -> str:
    """Returns a module's name without the modules that Lockstep wraps a model in."""
    return re.sub(r"^((model\.)*inner\.|model\.(model\.)?)", "", name)


def _names(node: onnx.NodeProto) -> tuple[str, ...]:
    scopes = next((entry.value for entry in node.metadata_props if entry.key == SCOPES), "")
    module = ""
    with contextlib.suppress(ValueError, SyntaxError, IndexError, TypeError):
        module = short_name(ast.literal_eval(scopes)[-2])
    weight = node.input[1]
    module = short_name(weight.removesuffix(".weight")) if weight.endswith(".weight") and scopes else module
    return tuple(dict.fromkeys(filter(None, (module, node.name, weight))))


def find_layers(graph: onnx.GraphProto) -> list[Layer]:
    floats = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT}
    layers: list[Layer] = []
    for position, node in enumerate(graph.node):
        if node.op_type not in ("Conv", "Gemm", "MatMul") or node.domain not in ("", "ai.onnx"):
            continue
        attributes, weight, bias = attributes_of(node), floats.get(node.input[1]), "".join(node.input[2:])
        kind = "conv" if node.op_type == "Conv" else "dense"
        axis = 0 if kind == "conv" or attributes.get("transB") else 1
        if weight is None or node.input[0] in floats or (kind == "dense" and len(weight.dims) != 2):
            continue
        is_plain = (attributes.get("alpha", 1), attributes.get("beta", 1), attributes.get("transA", 0)) == (1, 1, 0)
        if is_plain and (not bias or (bias in floats and list(floats[bias].dims) == [weight.dims[axis]])):
            layers.append(Layer(_names(node), kind, sum(one.kind == kind for one in layers), position, axis))
    return layers


def find_attention(graph: onnx.GraphProto) -> list[Layer]:
    """Returns the products of two activations that come just before or after a softmax."""
    constants, nodes = {tensor.name for tensor in graph.initializer}, graph.node
    makers = {name: [position] for position, node in enumerate(nodes) for name in node.output}
    readers, found = defaultdict(list), set[int]()
    for position, node in enumerate(nodes):
        for name in node.input:
            readers[name].append(position)
    for side, neighbours in (("input", makers), ("output", readers)):
        ring = {position for position, node in enumerate(nodes) if node.op_type == "Softmax"}
        for _ in range(_MOST_STEPS):
            near = {one for at in ring for name in getattr(nodes[at], side) for one in neighbours.get(name, ())}
            found |= {at for at in near if nodes[at].op_type == "MatMul" and constants.isdisjoint(nodes[at].input)}
            ring = {at for at in near if nodes[at].op_type in _AROUND_SOFTMAX}
    titles = {at: nodes[at].name or nodes[at].output[0] for at in sorted(found)}
    return [Layer((title,), "attention", number, at, 0) for number, (at, title) in enumerate(titles.items())]


def matching(layers: Sequence[Layer], kind: str, wanted: Sequence[int | str]) -> list[Layer]:
    """Returns the layers that `wanted` gives by number or by name.

    A negative number counts from the end, and * in a name stands for anything.
    """
    own, found = [layer for layer in layers if layer.kind == kind], []
    for one in wanted:
        if isinstance(one, int):
            hits = [own[one]] if -len(own) <= one < len(own) else []
        else:
            hits = [layer for layer in own if any(n == one or fnmatch.fnmatchcase(n, one) for n in layer.names)]
        # 0 is the default, and not every model has convolutions.
        if not hits and (own or one != 0):
            known = ", ".join(f"{layer.number} {layer.names[0]}" for layer in own[:12])
            if len(own) > 12:
                known += ", ..."
            raise Unsupported(f"it has no {kind} layer {one!r} to skip; there are: {known or 'none'}")
        found += hits
    return found


def shared_quantized_tensors(
    graph: onnx.GraphProto, chosen: Collection[Layer], layers: Collection[Layer]
) -> dict[str, str]:
    """Returns the tensors that are quantized for every reader, each with the tensor whose range it takes.

    A dense layer rounds only its own input. But engines run a convolution on integers only if its output is rounded
    too, and they are fastest when the sums and pools between convolutions stay in integers.
    """
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    outputs = {value.name for value in graph.output}
    read_in_float = {graph.node[layer.position].input[0] for layer in layers if layer not in chosen}
    convolutions = {layer.position for layer in chosen if layer.kind == "conv"}

    def activated(name: str) -> str:
        is_fused = name not in outputs and len(readers[name]) == 1 and readers[name][0].op_type in _ACTIVATIONS
        return str(readers[name][0].output[0]) if is_fused else name

    rounded = {name: name for name in {graph.node[at].input[0] for at in convolutions} - read_in_float}
    for position, node in enumerate(graph.node):
        if position in convolutions or (node.op_type == "Add" and all(name in rounded for name in node.input)):
            if (name := activated(node.output[0])) not in outputs:
                rounded[name] = name
        elif node.op_type == "MaxPool" and node.input[0] in rounded and node.output[0] not in outputs:
            rounded[node.output[0]] = rounded[node.input[0]]
    return rounded
