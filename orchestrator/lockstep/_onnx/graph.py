"""Answers questions about an ONNX graph."""

import copy
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx.inliner
from onnx import TensorProto

_RANDOM_OPERATORS = frozenset(
    ["Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"]
)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nested(nodes: Collection[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph.node)


def all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [*nested(model.graph.node), *(node for function in model.functions for node in nested(function.node))]


def names_read(node: onnx.NodeProto) -> list[str]:
    """Returns the node's inputs, and what its subgraphs take from outside."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(*(n.output for n in graph.node))
        inner = [*(name for n in graph.node for name in names_read(n)), *(value.name for value in graph.output)]
        names += [name for name in inner if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def all_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    yield from model.graph.initializer
    for node in all_nodes(model):
        yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def dtype_name(element_type: int) -> str:
    """Returns NumPy's name for one of ONNX's element types, or words that say why it has none."""
    if element_type in onnx.helper.get_all_tensor_dtypes():
        return str(onnx.helper.tensor_dtype_to_np_dtype(element_type).name)
    return f"of the element type {element_type}, which onnx {onnx.__version__} lacks" if element_type else "no tensor"


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    given = (one for one in node.attribute if one.name == name and not one.ref_attr_name)
    return next(map(onnx.helper.get_attribute_value, given), default)


def without_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model with its functions inlined, which resolves attributes that refer to the caller's."""
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError):
        return model


class Graph:
    """Wraps a model whose large weights have been emptied, though they keep their shapes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        # All users of the graph share this, so whoever wants to change it takes a copy.
        self.skimmed = model
        self.makers = {name: node for node in model.graph.node for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in nested(model.graph.node):
            for name in dict.fromkeys(node.input):
                self.readers[name].append(node)
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type == "Constant" and (value := attribute(node, "value", None)) is not None:
                self._constants[node.output[0]] = value

    @functools.cached_property
    def _types(self) -> dict[str, onnx.TypeProto]:
        try:
            graph = onnx.shape_inference.infer_shapes(self.skimmed, data_prop=True).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError):
            graph = self.skimmed.graph
        graphs = [*(inner for node in nested(graph.node) for inner in subgraphs(node)), graph]
        return {value.name: value.type for one in graphs for value in (*one.input, *one.value_info, *one.output)}

    def fixed(self, shapes: Mapping[str, Sequence[int]]) -> "Graph":
        """Returns a copy with these sizes for its inputs."""
        model = copy.deepcopy(self.skimmed)
        for value in model.graph.input:
            if value.name in shapes and value.type.HasField("tensor_type"):
                sized = onnx.helper.make_tensor_type_proto(self.element_type(value.name), shapes[value.name])
                value.type.CopyFrom(sized)
        return Graph(model)

    def nodes_of(self, *op_types: str) -> list[onnx.NodeProto]:
        """Returns the nodes of these types, without those in subgraphs."""
        return [node for node in self.makers.values() if node.op_type in op_types]

    def is_typed(self, name: str) -> bool:
        return name in self._types and self._types[name].WhichOneof("value") is not None

    def type_of(self, name: str) -> onnx.TypeProto:
        return self._types[name]

    def element_type(self, name: str) -> int:
        if name in self._types:
            return self._types[name].tensor_type.elem_type
        return self._constants[name].data_type if name in self._constants else TensorProto.UNDEFINED

    def declaration(self, name: str) -> onnx.ValueInfoProto:
        """Declares a tensor as an output, with its type and rank where they are known."""
        if kind := self.element_type(name):
            has_rank = self._types[name].tensor_type.HasField("shape")
            shape = [None] * len(self.dimensions(name)) if has_rank else None
            return onnx.helper.make_tensor_value_info(name, kind, shape)
        return onnx.ValueInfoProto(name=name)

    def dimensions(self, name: str) -> list[int | str]:
        """Returns a tensor's sizes, or the names of symbolic ones. The list is empty if the rank is unknown."""
        if name in self._constants:
            return list(self._constants[name].dims)
        dims = self._types[name].tensor_type.shape.dim if name in self._types else []
        return [dim.dim_value or dim.dim_param for dim in dims]

    def constant(self, name: str) -> Any:
        """Returns a small constant's value, or None."""
        tensor = self._constants.get(name)
        if tensor is None or tensor.data_location == TensorProto.EXTERNAL:
            return None
        try:
            return onnx.numpy_helper.to_array(tensor)
        except (KeyError, TypeError, ValueError):  # The engines say what is wrong with it.
            return None

    @functools.cached_property
    def inlined(self) -> "Graph":
        return Graph(without_functions(self.skimmed)) if self.skimmed.functions else self

    @property
    def opset(self) -> int:
        return max((one.version for one in self.skimmed.opset_import if one.domain in ("", "ai.onnx")), default=0)

    @property
    def proto(self) -> onnx.GraphProto:
        return self.skimmed.graph

    @functools.cached_property
    def random_tensors(self) -> frozenset[str]:
        functions, random = set[str](), set[str]()
        for _ in self.skimmed.functions:  # Each pass finds the functions that call those found so far.
            bodies = ((f.name, nested(f.node)) for f in self.skimmed.functions)
            found = {name for name, nodes in bodies if any(self.draws(n) or n.op_type in functions for n in nodes)}
            if found == functions:
                break
            functions = found
        for node in self.skimmed.graph.node:
            inner = list(nested([node]))
            reads_values = node.op_type not in ("Shape", "Size")
            draws = any(self.draws(n) or n.op_type in functions for n in inner)
            if draws or (reads_values and any(random.intersection(n.input) for n in inner)):
                random.update(filter(None, node.output))
        return frozenset(random)

    @property
    def has_seeded_draws(self) -> bool:
        return any(self.draws(node) and attribute(node, "seed", None) is not None for node in all_nodes(self.skimmed))

    def draws(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
            ratio, training = map(self.constant, node.input[1:3])
            return (training is None or bool(training)) and (ratio is None or bool(ratio))
        return node.op_type in _RANDOM_OPERATORS
