"""Plants bugs in ONNX graphs. Each is one edit, at a seeded random site."""

import copy
import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from editing import Editor
from onnx import NodeProto

from lockstep._onnx.graph import attribute
from lockstep_proto._tensors import Array

_NORMS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization")
_PRODUCTS = ("Conv", "Gemm", "MatMul", "MatMulInteger")
_MASK_VALUE = -1e4

# A fault yields the edits that it could make at a node, each with its description.
_Edits = Iterator[tuple[str, Callable[[], object]]]
_Fault = Callable[[Editor, NodeProto], _Edits]
KINDS: dict[str, list[_Fault]] = defaultdict(list)


def _fault(kind: str, *operators: str) -> Callable[[_Fault], _Fault]:
    def register(fault: _Fault) -> _Fault:
        KINDS[kind].append(lambda graph, node: fault(graph, node) if node.op_type in operators else iter(()))
        return fault

    return register


def _epsilons(value: float) -> list[float]:
    """Returns the defaults of other frameworks."""
    return [other for other in (1e-6, 1e-5, 1e-3) if not math.isclose(other, value, rel_tol=0.1)]


@_fault("epsilon", *_NORMS)
def _epsilon_attribute(graph: Editor, node: NodeProto) -> _Edits:
    for other in _epsilons(value := attribute(node, "epsilon", 1e-5)):
        yield f"epsilon is {other:g}, not {value:.2g}", functools.partial(graph.set, node, epsilon=other)


@_fault("epsilon", "Sqrt")
def _epsilon_constant(graph: Editor, node: NodeProto) -> _Edits:
    if (add := graph.maker(node.input[0], "Add")) and (value := graph.scalar(add.input[1])) is not None:
        for other in _epsilons(value):
            yield f"epsilon is {other:g}, not {value:.2g}", functools.partial(graph.fill, add, 1, other)


@_fault("padding", "Conv", "MaxPool", "AveragePool")
def _shifted_padding(graph: Editor, node: NodeProto) -> _Edits:
    top, left, bottom, right = attribute(node, "pads", [0] * 4)
    if top and left:
        pads = [top - 1, left - 1, bottom + 1, right + 1]
        yield f"pads are {pads}", lambda: graph.set(node, pads=pads)


@_fault("padding", "Pad")
def _padding_mode(graph: Editor, node: NodeProto) -> _Edits:
    for mode in ("constant", "edge", "reflect"):
        if mode.encode() != attribute(node, "mode", b"constant"):
            yield f"the mode is {mode}", functools.partial(graph.set, node, mode=mode)


_SIMILAR: dict[str, tuple[str, dict[str, Any]]] = {
    "Relu": ("LeakyRelu", {"alpha": 0.01}),
    "LeakyRelu": ("LeakyRelu", {"alpha": 0.01}),
    "Sigmoid": ("HardSigmoid", {}),
    "Tanh": ("Softsign", {}),
}


@_fault("activation", *_SIMILAR)
def _similar_activation(graph: Editor, node: NodeProto) -> _Edits:
    operator, attributes = _SIMILAR[node.op_type]
    yield f"it is {operator} {attributes or ''}".strip(), lambda: graph.become(node, operator, **attributes)


@_fault("activation", "Clip")
def _relu_for_relu6(graph: Editor, node: NodeProto) -> _Edits:
    if [graph.scalar(name) for name in node.input[1:]] == [0, 6]:
        yield "it is ReLU, not ReLU6", lambda: graph.become(node, "Relu")


@_fault("activation", "Erf")
def _tanh_gelu(graph: Editor, node: NodeProto) -> _Edits:
    def edit() -> None:
        x, add = node.input[0], functools.partial(graph.before, node)
        cubic = add("Mul", add("Mul", add("Mul", x, x), x), graph.real(2 * 0.044715))
        node.input[0] = add("Mul", add("Add", x, cubic), graph.real(2 / math.sqrt(math.pi)))
        graph.become(node, "Tanh")

    yield "GELU is its tanh approximation", edit


@_fault("axis", "Softmax", "LogSoftmax", "LayerNormalization")
def _previous_axis(graph: Editor, node: NodeProto) -> _Edits:
    axis = attribute(node, "axis", -1) - 1
    yield f"the axis is {axis}", lambda: graph.set(node, axis=axis)


@_fault("axis", "ReduceMean")
def _reduced_axis(graph: Editor, node: NodeProto) -> _Edits:
    if attribute(node, "axes", None) == [-1] and attribute(node, "keepdims", 1):
        yield "the axis is -2", lambda: graph.set(node, axes=[-2])


def _scalings(graph: Editor, node: NodeProto, position: int) -> _Edits:
    for factor in (2, math.sqrt(2), 128 / 127):
        edit = functools.partial(graph.change, node, position, functools.partial(np.multiply, factor))
        yield f"{node.input[position]} is {factor:.4g} times too large", edit


@_fault("scale", "Mul", "Div", "DequantizeLinear")
def _constant_factor(graph: Editor, node: NodeProto) -> _Edits:
    if graph.is_constant(name := node.input[1]) and (values := graph.values(name)).dtype.kind == "f":
        yield from _scalings(graph, node, 1) if values.min() > 0 else ()


@_fault("scale", "Conv", "Gemm")
def _scaled_weights(graph: Editor, node: NodeProto) -> _Edits:
    if graph.is_constant(node.input[1]):
        yield from _scalings(graph, node, 1)


def _masks(graph: Editor, node: NodeProto) -> Iterator[int]:
    """Yields the positions of the inputs that hold mask values."""
    for position, name in enumerate(node.input):
        if graph.is_constant(name) and graph.values(name).min() <= _MASK_VALUE:
            yield position


@_fault("mask", "Add", "Mul")
def _weak_mask(graph: Editor, node: NodeProto) -> _Edits:
    for position in _masks(graph, node):
        for value in (0, -10):
            edit = functools.partial(graph.change, node, position, functools.partial(np.maximum, value))
            yield f"the mask value is {value}", edit


@_fault("mask", "Add")
def _shifted_mask(graph: Editor, node: NodeProto) -> _Edits:
    for position in _masks(graph, node):
        edit = functools.partial(graph.change, node, position, lambda x: np.concatenate([x[..., :1], x[..., :-1]], -1))
        yield "the mask is one place late", edit


@_fault("mask", "Softmax")
def _unmasked_layer(graph: Editor, node: NodeProto) -> _Edits:
    if add := graph.maker(node.input[0], "Add"):
        yield "this layer has no mask", lambda: graph.become(add, "Identity")


@_fault("bias", "Conv", "Gemm")
def _dropped_bias(graph: Editor, node: NodeProto) -> _Edits:
    if len(node.input) == 3:
        yield "the bias is dropped", node.input.pop


@_fault("bias", "Add")
def _dropped_addend(graph: Editor, node: NodeProto) -> _Edits:
    for position, name in enumerate(node.input):
        if graph.is_constant(name) and graph.values(name).ndim == 1 and position not in _masks(graph, node):
            yield "the bias is dropped", functools.partial(graph.fill, node, position, 0)


def _weights(graph: Editor, node: NodeProto) -> tuple[NodeProto, int] | None:
    """Returns the node and the position at which a product's weights are read."""
    reader, position = (one, 0) if (one := graph.maker(node.input[1], "DequantizeLinear")) else (node, 1)
    return (reader, position) if graph.is_constant(reader.input[position]) else None


@_fault("transposed weights", *_PRODUCTS)
def _transposed(graph: Editor, node: NodeProto) -> _Edits:
    if place := _weights(graph, node):
        rows, columns = graph.dimensions(place[0].input[place[1]])[-2:]
        if rows == columns != 1:
            yield "the last two axes are swapped", lambda: graph.change(*place, lambda x: x.swapaxes(-1, -2))


@_fault("lost precision", *_PRODUCTS)
def _half_weights(graph: Editor, node: NodeProto) -> _Edits:
    if graph.is_constant(node.input[1]) and graph.values(node.input[1]).dtype == np.float32:
        yield "the weights are rounded to float16", lambda: graph.change(node, 1, lambda x: x.astype(np.float16))


@_fault("resize", "Resize")
def _resize(graph: Editor, node: NodeProto) -> _Edits:
    other = "linear" if attribute(node, "mode", b"nearest") == b"nearest" else "nearest"
    yield f"the mode is {other}", lambda: graph.set(node, mode=other)
    yield "it aligns corners", lambda: graph.set(node, coordinate_transformation_mode="align_corners")


@_fault("pool count", "AveragePool")
def _pool_count(graph: Editor, node: NodeProto) -> _Edits:
    other = 1 - attribute(node, "count_include_pad", 0)
    yield f"count_include_pad is {other}", lambda: graph.set(node, count_include_pad=other)


@_fault("rounding mode", "Round")
def _floor_for_round(graph: Editor, node: NodeProto) -> _Edits:
    yield "it rounds down", lambda: graph.become(node, "Floor")


@_fault("rounding mode", "QuantizeLinear")
def _truncated_codes(graph: Editor, node: NodeProto) -> _Edits:
    def edit() -> None:
        node.input[0] = graph.before(node, "Sub", node.input[0], graph.real(step / 2))

    if step := graph.scalar(node.input[1]):
        yield "it rounds down", edit


@_fault("zero point", "DequantizeLinear", "MatMulInteger")
def _zero_point(graph: Editor, node: NodeProto) -> _Edits:
    def moved(values: Array) -> Array:
        return np.where(values < np.iinfo(values.dtype).max, values.astype(int) + 1, values.astype(int) - 1)

    last = len(node.input) - 1
    if last >= 2 and graph.is_constant(node.input[last]) and graph.values(node.input[last]).itemsize == 1:
        yield "the zero point is off by one", lambda: graph.change(node, last, moved)


@_fault("one element", "Conv", "Gemm", "MatMul")
def _one_element(graph: Editor, node: NodeProto) -> _Edits:
    def edit() -> None:
        result, last = graph.detach(node)
        add = functools.partial(graph.before, last)
        index = add("Mod", graph.integers(graph.random.integers(1 << 40)), add("Size", result))
        flat = add("Reshape", result, graph.integers(-1))
        last.input[:] = add("ScatterElements", flat, index, graph.real([0])), add("Shape", result)
        last.op_type = "Reshape"

    yield "one element of the result is zero", edit


@_fault("border row", "Conv")
def _border_row(graph: Editor, node: NodeProto) -> _Edits:
    def edit() -> None:
        result, last = graph.detach(node)
        last.input[:] = [graph.before(last, "Slice", result, *map(graph.integers, (first, -1, 2))) for first in (0, -2)]
        last.op_type = "Concat"
        graph.set(last, axis=2)

    if graph.dimensions(node.output[0])[2:3] != [1]:
        yield "the last row repeats the one before it", edit


@_fault("operand order", "Concat", "Sub")
def _swapped_operands(graph: Editor, node: NodeProto) -> _Edits:
    if graph.is_real(node.output[0]):
        yield "the operands are swapped", node.input.reverse


@dataclass(frozen=True)
class Bug:
    kind: str
    description: str
    model: onnx.ModelProto
    # These name the nodes of the sound model that were changed, and those next to them.
    nodes: set[str]


def _changed_nodes(original: onnx.ModelProto, model: onnx.ModelProto) -> set[str]:
    """Adds the neighbours that engines can fuse with them, where one node alone reads another's result."""
    kept = {node.output[0]: node for node in model.graph.node}
    changed = [node for node in original.graph.node if kept.get(node.output[0]) != node]
    readers = defaultdict(list)
    for node in original.graph.node:
        for name in {*node.input}:
            readers[name].append(node)
    single = [(node, found[0]) for node in original.graph.node if len(found := readers[node.output[0]]) == 1]
    fused = [node for pair in single if any(one in pair for one in changed) for node in pair]
    return {node.name or node.output[0] for node in (*changed, *fused)}


def planted(original: onnx.ModelProto, name: str, kinds: Collection[str], per_kind: int) -> Iterator[Bug]:
    """Yields up to `per_kind` different bugs of each kind that the model has a site for. `name` seeds the choice."""
    survey = Editor(original)
    for kind, faults in ((kind, KINDS[kind]) for kind in kinds):
        random = np.random.default_rng(zlib.crc32(f"{name} {kind}".encode()))
        nodes = list(enumerate(original.graph.node))
        sites = [
            [(fault, index, choice) for index, node in nodes for choice, _ in enumerate(fault(survey, node))]
            for fault in faults
        ]
        for _ in range(per_kind):
            if not (sites := [some for some in sites if some]):
                break
            # The fault is drawn before its site, or common operators would get all of the bugs.
            some = sites[random.integers(len(sites))]
            fault, index, choice = some.pop(random.integers(len(some)))
            model = copy.deepcopy(original)
            graph, node = survey.of_copy(model, random), model.graph.node[index]
            where = f"{node.op_type} {node.name or node.output[0]}"
            description, edit = list(fault(graph, node))[choice]
            edit()
            graph.finish()
            yield Bug(kind, f"{where}: {description}", model, _changed_nodes(original, model))
