"""Makes small edits to an ONNX graph that has no subgraphs."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from lockstep._onnx.graph import attribute
from lockstep_proto._tensors import Array


class Editor:
    def __init__(self, model: onnx.ModelProto) -> None:
        inferred = onnx.shape_inference.infer_shapes(model).graph
        values = (*inferred.input, *inferred.value_info, *inferred.output)
        self._types = {value.name: copy.deepcopy(value.type.tensor_type) for value in values}
        is_half = any(one.elem_type == TensorProto.FLOAT16 for one in self._types.values())
        self._real = np.float16 if is_half else np.float32
        self._attach(model, np.random.default_rng(0))

    def _attach(self, model: onnx.ModelProto, random: np.random.Generator) -> None:
        self._graph, self.random = model.graph, random
        self._names = (f"bug{count}" for count in itertools.count())
        self._makers = {name: node for node in self._graph.node for name in node.output}
        self._constants = {tensor.name: tensor for tensor in self._graph.initializer}
        for node in (node for node in self._graph.node if node.op_type == "Constant"):
            self._constants[node.output[0]] = attribute(node, "value", None)

    def of_copy(self, model: onnx.ModelProto, random: np.random.Generator) -> "Editor":
        """Returns an editor for a copy of this model, without inferring its types again."""
        other = copy.copy(self)
        other._attach(model, random)
        return other

    def maker(self, name: str, operator: str) -> NodeProto | None:
        node = self._makers.get(name)
        return node if node and node.op_type == operator else None

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def is_real(self, name: str) -> bool:
        return name in self._types and self._types[name].elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16)

    def dimensions(self, name: str) -> list[int]:
        """Returns a tensor's shape, with 0 for each size that is unknown."""
        if self.is_constant(name):
            return list(self._constants[name].dims)
        return [dim.dim_value for dim in self._types[name].shape.dim] if name in self._types else []

    def values(self, name: str) -> Array:
        return numpy_helper.to_array(self._constants[name])

    def scalar(self, name: str) -> float | None:
        return float(self.values(name).item()) if self.is_constant(name) and self.values(name).size == 1 else None

    def _constant(self, values: Array) -> str:
        self._graph.initializer.append(numpy_helper.from_array(values, name := next(self._names)))
        return name

    def real(self, values: Any) -> str:
        """Adds a constant of the model's own floating-point type."""
        return self._constant(np.asarray(values, self._real))

    def integers(self, value: int) -> str:
        return self._constant(np.array([value], np.int64))

    def change(self, node: NodeProto, position: int, function: Callable[[Array], Array]) -> None:
        """Changes a constant for this node alone."""
        values = self.values(node.input[position])
        node.input[position] = self._constant(np.asarray(function(values)).astype(values.dtype))

    def fill(self, node: NodeProto, position: int, value: float) -> None:
        self.change(node, position, lambda values: np.full_like(values, value))

    def set(self, node: NodeProto, **attributes: Any) -> None:
        for old in [one for one in node.attribute if one.name in attributes]:
            node.attribute.remove(old)
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())

    def become(self, node: NodeProto, operator: str, **attributes: Any) -> None:
        """Turns a node into another operator, which reads only its first input."""
        node.op_type = operator
        del node.input[1:], node.attribute[:]
        self.set(node, **attributes)

    def _insert(self, beside: NodeProto, offset: int, node: NodeProto) -> NodeProto:
        index = offset + next(index for index, one in enumerate(self._graph.node) if one.output == beside.output)
        self._graph.node.insert(index, node)
        return self._graph.node[index]

    def before(self, node: NodeProto, operator: str, *inputs: str) -> str:
        """Adds a node just before another, and returns the name of its output."""
        self._insert(node, 0, helper.make_node(operator, inputs, [name := next(self._names)]))
        return name

    def detach(self, node: NodeProto) -> tuple[str, NodeProto]:
        """Renames a node's output. Returns the new name, and an Identity that now gives the old one."""
        old, node.output[0] = node.output[0], next(self._names)
        return node.output[0], self._insert(node, 1, helper.make_node("Identity", node.output, [old]))

    def finish(self) -> None:
        """Drops the weights that nothing reads any more, and the shapes that may no longer hold."""
        read = {name for node in self._graph.node for name in node.input}
        for index in reversed([index for index, one in enumerate(self._graph.initializer) if one.name not in read]):
            del self._graph.initializer[index]
        del self._graph.value_info[:]
