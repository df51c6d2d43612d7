"""Defines a small graph together with the value of each of its tensors."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from lockstep._fuzz.schemas import plain_value, schema_of
from lockstep_proto._tensors import Array

# Their results are known once the shapes are.
_OF_SHAPES = ("Shape", "Size")


@dataclass(frozen=True, eq=False)
class Node:
    op_type: str
    # An optional input that is left out has an empty name.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, proto: onnx.NodeProto) -> "Node":
        attributes = {one.name: plain_value(one) for one in proto.attribute}
        return cls(proto.op_type, tuple(proto.input), tuple(proto.output), attributes)

    def proto(self, opset: int) -> onnx.NodeProto:
        node, declared = onnx.helper.make_node(self.op_type, self.inputs, self.outputs), schema_of(self.op_type, opset)
        for name, value in sorted(self.attributes.items()):
            stored = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            node.attribute.append(
                onnx.helper.make_attribute(name, stored, attr_type=int(declared.attributes[name].kind))
            )
        return node

    def named_inputs(self, opset: int) -> list[tuple[str, str]]:
        """Pairs the schema's name for each input with the name of its tensor."""
        schema = schema_of(self.op_type, opset)
        return [(schema.input(index).name, name) for index, name in enumerate(self.inputs) if name]


def declared(name: str, dtype: Any, shape: Sequence[int | None]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), shape)


@dataclass(frozen=True, eq=False)
class Sample:
    opset: int
    nodes: tuple[Node, ...]
    # The values that nodes make are those of ONNX's reference evaluator.
    values: Mapping[str, Array]
    # A tensor that no node makes is an initializer if it is named here, and else an input.
    constants: frozenset[str]
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, model: onnx.ModelProto, inputs: Mapping[str, Array]) -> "Sample":
        """Reads a reproducer back. What its nodes make has no values yet."""
        constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        nodes, outputs = tuple(map(Node.of, model.graph.node)), tuple(one.name for one in model.graph.output)
        return cls(model.opset_import[0].version, nodes, {**inputs, **constants}, frozenset(constants), outputs)

    @property
    def leaves(self) -> list[str]:
        made = {name for node in self.nodes for name in node.outputs}
        return [*dict.fromkeys(name for node in self.nodes for name in node.inputs if name and name not in made)]

    @property
    def inputs(self) -> dict[str, Array]:
        return {name: self.values[name] for name in self.leaves if name not in self.constants}

    @property
    def expected(self) -> dict[str, Array]:
        return {name: self.values[name] for name in self.outputs}

    @property
    def operators(self) -> list[str]:
        return [node.op_type for node in self.nodes]

    def foldable(self) -> set[str]:
        """Names the tensors that do not depend on the values of the inputs."""
        known = {"", *self.constants}
        for node in self.nodes:
            if node.op_type in _OF_SHAPES or known.issuperset(node.inputs):
                known.update(node.outputs)
        return known

    def keeping(self, nodes: Collection[Node]) -> "Sample":
        """Returns the graph of these nodes. What the others made becomes an input or a constant."""
        kept = tuple(node for node in self.nodes if node in nodes)
        made = [name for node in kept for name in node.outputs]
        read_inside = {name for node in kept for name in node.inputs}
        read_outside = {name for node in self.nodes if node not in nodes for name in node.inputs}
        outputs = [name for name in made if name in self.outputs or name in read_outside or name not in read_inside]
        constants = (self.foldable() & read_inside) - {"", *made}
        return replace(self, nodes=kept, constants=frozenset(constants), outputs=tuple(outputs))

    def without(self, nodes: Collection[Node]) -> "Sample":
        return self.keeping([node for node in self.nodes if node not in nodes])

    def model(self) -> onnx.ModelProto:
        # An output's sizes stay open, since they may depend on the data.
        graph = onnx.helper.make_graph(
            [node.proto(self.opset) for node in self.nodes],
            "graph",
            [declared(name, array.dtype, array.shape) for name, array in self.inputs.items()],
            [declared(name, array.dtype, [None] * array.ndim) for name, array in self.expected.items()],
            [onnx.numpy_helper.from_array(self.values[name], name) for name in self.leaves if name in self.constants],
        )
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        return onnx.helper.make_model(
            graph, opset_imports=opsets, ir_version=onnx.helper.find_min_ir_version_for(opsets)
        )


def unread(nodes: Iterable[Node]) -> list[str]:
    nodes = [*nodes]
    read = {name for node in nodes for name in node.inputs}
    return [name for node in nodes for name in node.outputs if name not in read]
