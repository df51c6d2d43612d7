"""Adds nodes to a graph, for the rewrites. They are written for opset 13 and later."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from lockstep_proto._tensors import Array

OPSET = 13
Value = Any
_numbers = itertools.count()


class NotRewritable(Exception):
    """Signals that a node has a form that its rewrite does not cover, so it stays as it is."""


def shape_of(value: Value) -> list[int]:
    if value.shape is None or not value.shape.is_static():
        raise NotRewritable
    return list(value.shape)


def dtype_of(value: Value) -> Any:
    if value.dtype is None:
        raise NotRewritable
    return value.dtype.numpy()


def array_of(value: Value) -> Array:
    if (tensor := ir.convenience.get_const_tensor(value)) is None:
        raise NotRewritable
    return np.asarray(tensor.numpy())


class Builder:
    """Collects the nodes that replace one node."""

    def __init__(self, node: Any) -> None:
        self.node, self.nodes = node, list[Any]()

    def input(self, index: int) -> Value | None:
        return self.node.inputs[index] if index < len(self.node.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def _add(self, op_type: str, inputs: Sequence[Value], count: int, attributes: dict[str, Any]) -> list[Value]:
        # Refusals and `locate` name the new nodes, so they carry the name of the old one.
        name = f"{self.node.name or self.node.op_type}/rewritten/{next(_numbers)}"
        self.nodes.append(node := ir.node(op_type, inputs, attributes, num_outputs=count, name=name))
        for index, output in enumerate(node.outputs):
            output.name = f"{name}_{index}"
        return list(node.outputs)

    def __call__(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        return self._add(op_type, inputs, 1, attributes)[0]

    def constant(self, values: Any, dtype: Any = np.int64) -> Value:
        return self("Constant", value=ir.tensor(np.array(values, dtype)))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self("Reshape", x, self.constant(shape))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def split(self, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
        return self._add("Split", [x, self.constant(sizes)], len(sizes), {"axis": axis}) if len(sizes) > 1 else [x]

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return self("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    def sum(self, parts: Sequence[Value]) -> Value:
        return functools.reduce(functools.partial(self, "Add"), parts)

    def replace_with(self, results: Sequence[Value]) -> None:
        node, count = self.node, len(self.node.outputs)
        # The replacement takes the old name, which must not be taken from an input that a rewrite passes through.
        results = [self("Identity", result) for result in results[:count]]
        named = [index for index in range(count) if node.outputs[index].name]
        old, new = [node.outputs[index] for index in named], [results[index] for index in named]
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], self.nodes, old, new)
