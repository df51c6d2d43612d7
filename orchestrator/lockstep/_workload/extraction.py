"""Cuts some nodes out of a model, as a model of their own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import helper

from lockstep._onnx.graph import all_nodes, dtype_name
from lockstep._onnx.model import check_names, load_whole
from lockstep._onnx.topology import Topology
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import DTYPES, Array

# Protobuf's limit is 2 GiB.
_LARGEST_SINGLE_FILE = 1 << 30
_ALONE = "/lockstep-alone"


@dataclass(frozen=True)
class Subgraph:
    nodes: tuple[int, ...]
    outputs: tuple[str, ...]
    # Each node reads given values, even where another node of the subgraph makes them.
    is_isolated: bool = False

    def output_name(self, tensor: str) -> str:
        return tensor + _ALONE if self.is_isolated else tensor


def save_model(model: onnx.ModelProto, path: Path) -> None:
    is_large = sum(tensor.ByteSize() for tensor in model.graph.initializer) > _LARGEST_SINGLE_FILE
    onnx.save(model, path, "protobuf", save_as_external_data=is_large, location=f"{path.name}.data")


class Extractor:
    """Chooses subgraphs of one model, and saves each as an ONNX file."""

    def __init__(self, workload: Workload, *, with_dead_ends: bool) -> None:
        self._model = load_whole(workload.model)
        names = (name for node in all_nodes(self._model) for name in (node.name, *node.input, *node.output))
        check_names(names, Path(workload.spec.model.source))
        self.graph = workload.model.graph.fixed(workload.shapes.by_input)
        self.topology = Topology(self._model.graph, self.graph.random_tensors, with_dead_ends=with_dead_ends)
        # Otherwise every engine is told the sizes, and a reproducer is simpler with them written in.
        self._keeps_symbols = any(backend.options.get("stock") == "true" for backend in workload.spec.backends)

    def can_return(self, tensor: str) -> bool:
        """Returns False for a sequence, or a type that no service sends. A type that is not known gets a try."""
        if not self.graph.is_typed(tensor):
            return True
        return dtype_name(self.graph.element_type(tensor)) in DTYPES

    def subgraph(self, nodes: Collection[int], outputs: Sequence[str], values: Mapping[str, Array]) -> Subgraph:
        """Drops the nodes that lead to none of `outputs`, and adds those that make what `values` lacks."""
        topology, found, pending, chosen = self.topology, set[int](), list(outputs), set(nodes)
        while pending:
            name = pending.pop()
            index = topology.maker.get(name)
            if index is not None and index not in found and (index in chosen or name not in values):
                found.add(index)
                pending += topology.reads[index]
        return Subgraph(tuple(index for index in topology.order if index in found), tuple(outputs))

    def save(self, subgraph: Subgraph, values: Mapping[str, Array], path: Path) -> dict[str, Array]:
        """Saves the subgraph as a model, and returns its inputs."""
        model, inputs = self.build(subgraph, values)
        save_model(model, path)
        return inputs

    def build(self, subgraph: Subgraph, values: Mapping[str, Array]) -> tuple[onnx.ModelProto, dict[str, Array]]:
        """Returns the subgraph as a model, with its inputs."""
        source, static = self._model.graph, self.topology.static
        model = onnx.ModelProto(ir_version=max(self._model.ir_version, 4), opset_import=self._model.opset_import)
        graph, read = model.graph, self._add_nodes(subgraph, values, model.graph)
        graph.name = source.name or "piece"
        weights = {tensor.name: tensor for tensor in source.initializer}
        sparse = {tensor.values.name: tensor for tensor in source.sparse_initializer}
        declared, inputs = {value.name: value for value in source.input}, {}
        for name in read:
            if name in weights or name in sparse:
                graph.initializer.extend([weights[name]] if name in weights else [])
                graph.sparse_initializer.extend([sparse[name]] if name in sparse else [])
                # An engine may not fold a weight that can be overridden. Before IR 4, all had to be listed.
                graph.input.extend([declared[name]] if name in declared and self._model.ir_version >= 4 else [])
            elif name in static:
                graph.initializer.append(onnx.numpy_helper.from_array(values[name], name))
            else:
                inputs[name] = array = values[name]
                fixed = helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
                graph.input.append(declared.get(name, fixed) if self._keeps_symbols else fixed)
        graph.output.extend(self._declaration(name, subgraph.output_name(name), values) for name in subgraph.outputs)
        inner = {name for node in graph.node for name in node.output} - set(subgraph.outputs)
        graph.value_info.extend(value for value in source.value_info if value.name in inner)
        if {(f.domain, f.name) for f in self._model.functions} & {(n.domain, n.op_type) for n in all_nodes(model)}:
            model.functions.extend(self._model.functions)
        return model, inputs

    def _add_nodes(self, subgraph: Subgraph, values: Mapping[str, Array], graph: onnx.GraphProto) -> list[str]:
        """Adds the subgraph's nodes to `graph`, and returns what they read from outside."""
        topology = self.topology
        read = [name for index in subgraph.nodes for name in topology.reads[index]]
        lacking = [name for name in read if name not in values]
        joined = set(self.subgraph([], lacking, values).nodes if subgraph.is_isolated else subgraph.nodes)
        read += [name for index in sorted(joined) for name in topology.reads[index]]
        makers = (topology.maker[name] for name in read if name in topology.maker)
        joined |= {index for index in makers if topology.nodes[index].op_type == "Constant"}
        graph.node.extend(topology.nodes[index] for index in sorted(joined, key=topology.place.__getitem__))
        made = {name for node in graph.node for name in node.output}
        for index in subgraph.nodes if subgraph.is_isolated else ():
            graph.node.append(topology.nodes[index])
            graph.node[-1].output[:] = [name and subgraph.output_name(name) for name in topology.nodes[index].output]
            if index in joined:
                graph.node[-1].ClearField("name")  # Two nodes may not share one.
        return [name for name in dict.fromkeys(read) if name not in made]

    def _declaration(self, tensor: str, name: str, values: Mapping[str, Array]) -> onnx.ValueInfoProto:
        """Declares an output. Its sizes stay open, since the reference's may be the very thing that is wrong."""
        if declared := next((value for value in self._model.graph.output if value.name == tensor), None):
            return onnx.ValueInfoProto(name=name, type=declared.type)
        if tensor in values:
            array = values[tensor]
            element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            return helper.make_tensor_value_info(name, element_type, [None] * array.ndim)
        return onnx.ValueInfoProto(name=name, type=self.graph.declaration(tensor).type)
