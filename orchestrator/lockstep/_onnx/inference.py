"""Works out the shape of every tensor of a graph, once its inputs' shapes are fixed.

ONNX's own inference gives up at most shapes that a model computes. So the small constants on the way are evaluated.
"""

import contextlib
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lockstep._onnx.graph import Graph, attribute, names_read
from lockstep._onnx.topology import Topology
from lockstep_proto._tensors import Array

_SMALL_ELEMENTS = 1024


class Inferred:
    """Holds the shapes that are certain, and the values of the small tensors that follow from constants and shapes."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Sequence[int]]) -> None:
        self.topology = Topology(graph.proto, graph.random_tensors, with_dead_ends=False)
        self.values: dict[str, Array] = {}
        self._graph = graph = graph.fixed(inputs)
        self._types = {name: helper.make_tensor_type_proto(graph.element_type(name), x) for name, x in inputs.items()}
        for tensor in graph.proto.initializer:
            self._types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            self._keep(tensor.name, graph.constant(tensor.name))
        for index in self.topology.place:
            # The engines say what is wrong with a node.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                self._infer(self.topology.nodes[index])
                self._evaluate(self.topology.nodes[index])

    def shape(self, name: str) -> tuple[int, ...] | None:
        found = self._types[name].tensor_type if name in self._types else None
        if found and found.HasField("shape") and all(dim.HasField("dim_value") for dim in found.shape.dim):
            return tuple(dim.dim_value for dim in found.shape.dim)
        return None

    def size(self, name: str) -> int | None:
        return None if (shape := self.shape(name)) is None else math.prod(shape)

    def element_type(self, name: str) -> int:
        return self._types[name].tensor_type.elem_type if name in self._types else onnx.TensorProto.UNDEFINED

    def _keep(self, name: str, value: Array | None) -> None:
        if value is not None:
            self.values[name] = value
            self._types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)

    def _infer(self, node: onnx.NodeProto) -> None:
        # The whole graph's inference knows functions, branches and what the file declares.
        for name in filter(self._graph.is_typed, node.output):
            self._types[name] = self._graph.type_of(name)
        if any(self.shape(name) is None for name in node.output if name):
            reads, opset = names_read(node), self._graph.opset
            types = {name: self._types[name] for name in reads}
            data = {name: numpy_helper.from_array(self.values[name], name) for name in reads if name in self.values}
            schema, opsets = onnx.defs.get_schema(node.op_type, opset, node.domain), [helper.make_opsetid("", opset)]
            self._types |= onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)

    def _evaluate(self, node: onnx.NodeProto) -> None:
        first = node.output[0]
        if node.op_type in ("Shape", "Size") and (shape := self.shape(node.input[0])) is not None:
            part = shape[attribute(node, "start", 0) : attribute(node, "end", None)]
            self._keep(first, np.array(part if node.op_type == "Shape" else math.prod(shape), np.int64))
        elif (value := self._graph.constant(first)) is not None:
            self._keep(first, value)
        elif first in self.topology.static and self.values.keys() >= {*names_read(node)}:
            sizes = [self.size(name) for name in node.output]
            if all(size is not None and size <= _SMALL_ELEMENTS for size in sizes):
                from onnx.reference import ReferenceEvaluator

                feeds = {name: self.values[name] for name in names_read(node)}
                sources, results = ([onnx.ValueInfoProto(name=n) for n in names] for names in (feeds, node.output))
                alone = helper.make_graph([node], "constant", sources, results)
                made: Any = ReferenceEvaluator(alone, opsets={"": self._graph.opset}).run(None, feeds)
                for name, array in zip(node.output, made, strict=True):
                    self._keep(name, np.asarray(array))
