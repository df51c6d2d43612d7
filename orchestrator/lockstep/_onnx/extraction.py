"""Cuts some nodes out of a model, as a model of their own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from lockstep._config.specs import CaseSpec
from lockstep._onnx import editing
from lockstep._onnx.graph import all_nodes, dtype_name
from lockstep._onnx.model import Model, check_names
from lockstep._onnx.shapes import Shapes
from lockstep._onnx.topology import Topology
from lockstep_proto._tensors import DTYPES, Array

_ALONE = "/lockstep-alone"


@dataclass(frozen=True)
class Subgraph:
    nodes: tuple[int, ...]
    outputs: tuple[str, ...]
    # Each node reads given values, even where another node of the subgraph makes them.
    is_isolated: bool = False

    def output_name(self, tensor: str) -> str:
        return tensor + _ALONE if self.is_isolated else tensor


class Extractor:
    """Chooses subgraphs of one model, and saves each as an ONNX file."""

    def __init__(self, model: Model, shapes: Shapes, spec: CaseSpec, *, with_dead_ends: bool) -> None:
        names = (name for node in all_nodes(model.graph.skimmed) for name in (node.name, *node.input, *node.output))
        check_names(names, Path(spec.model.source))
        self._model = editing.open_model(model, with_data=True)
        self._outputs = model.outputs
        self.graph = model.graph.fixed(shapes.by_input)
        self.topology = Topology(self.graph.proto, self.graph.random_tensors, with_dead_ends=with_dead_ends)
        # Otherwise every engine is told the sizes, and a reproducer is simpler with them written in.
        self._keeps_symbols = any(backend.options.get("stock") == "true" for backend in spec.backends)

    def can_return(self, tensor: str) -> bool:
        """Returns False for a sequence, or a type that no service sends. A type that is not known gets a try."""
        if not self.graph.is_typed(tensor):
            return True
        return dtype_name(self.graph.element_type(tensor)) in DTYPES

    def subgraph(self, nodes: Collection[int], outputs: Sequence[str], values: Mapping[str, Array]) -> Subgraph:
        """Drops the nodes that lead to none of `outputs`, and adds those that make what `values` lacks."""
        chosen = set(nodes)
        found = self.topology.ancestors(outputs, lambda name: self.topology.maker[name] in chosen or name not in values)
        return Subgraph(tuple(index for index in self.topology.order if index in found), tuple(outputs))

    def save(self, subgraph: Subgraph, values: Mapping[str, Array], path: Path) -> dict[str, Array]:
        """Saves the subgraph as a model, and returns its inputs."""
        model, inputs = self.build(subgraph, values)
        editing.save_with_data(model, path)
        return inputs

    def build(self, subgraph: Subgraph, values: Mapping[str, Array]) -> tuple[Any, dict[str, Array]]:
        """Returns the subgraph as a model in onnx-ir, with its inputs."""
        needed = self.subgraph(subgraph.nodes, subgraph.outputs, values) if subgraph.is_isolated else subgraph
        given = self._read_from_outside(needed.nodes)
        model = editing.extract(self._model, given, subgraph.outputs)
        graph = model.graph
        for value in (value for value in graph.outputs if value.name not in self._outputs):
            if value.name in values:
                editing.declare_like(value, values[value.name], [None] * values[value.name].ndim)
            else:
                editing.declare(value, self.graph.declaration(value.name).type)
        if subgraph.is_isolated:
            self._isolate(graph, subgraph, values)
        inputs = {}
        for value in [value for value in graph.inputs if value.name not in graph.initializers]:
            array = values[value.name]
            if value.name in self.topology.static:
                graph.inputs.remove(value)
                value.const_value = ir.tensor(array, name=value.name)
                graph.register_initializer(value)
            else:
                inputs[value.name] = array
            if value.name in self.topology.maker or not self._keeps_symbols:
                editing.declare_like(value, array, array.shape)
        return _tidied(model), inputs

    def _read_from_outside(self, nodes: Sequence[int]) -> list[str]:
        """Names what the nodes read and do not make, apart from weights. A Constant is a weight."""
        topology = self.topology
        made = {name for index in nodes for name in topology.nodes[index].output}
        made |= {node.output[0] for node in topology.nodes if node.op_type == "Constant"}
        read = dict.fromkeys(name for index in nodes for name in topology.reads[index])
        return [name for name in read if name not in made and name not in self._model.graph.initializers]

    def _isolate(self, graph: Any, subgraph: Subgraph, values: Mapping[str, Array]) -> None:
        """Has the readers of each node's outputs read inputs of those names in their place."""
        names = {name for index in subgraph.nodes for name in self.topology.nodes[index].output if name}
        for value in [value for node in graph for value in node.outputs if value.name in names]:
            name, value.name = value.name, subgraph.output_name(value.name)
            if name in values and value.uses():
                graph.inputs.append(given := ir.Value(name=name))
                for reader, position in [*value.uses()]:
                    reader.replace_input_with(position, given)


def _tidied(model: Any) -> Any:
    """Leaves out what a small reproducer does not need of the whole model."""
    model.graph.name = model.graph.name or "piece"
    if model.ir_version < 4:  # Every weight then had to be listed as an input, which did not make it overridable.
        for value in [value for value in model.graph.inputs if value.name in model.graph.initializers]:
            model.graph.inputs.remove(value)
    called = {node.op_identifier() for node in model.graph.all_nodes()}
    functions = model.functions.values() if called & model.functions.keys() else ()
    return ir.Model(model.graph, ir_version=max(model.ir_version, 4), functions=[*functions])
