"""Cuts the backends' models into the same layers, finds the layers that repeat, and saves each as a model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from lockstep._base.text import shape_text
from lockstep._onnx import editing
from lockstep._onnx.extraction import Extractor, Subgraph
from lockstep._onnx.inference import Inferred
from lockstep._onnx.model import Model
from lockstep._onnx.work import POINTWISE, VIEWS
from lockstep._schema.layers import Layer
from lockstep._workflows.layers.grouping import QUANTIZERS, layer_outputs
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Array, Tensors

# A larger constant is a weight, whose values do not tell two layers apart.
_MOST_SETTINGS = 8


@dataclass(frozen=True)
class Part:
    """Holds one place of a layer in one model."""

    nodes: tuple[int, ...]
    inputs: tuple[str, ...]
    # This maps each output to the tensor that stands for it, which is its rounded form in a quantized model.
    outputs: Mapping[str, str]


class ModelCutter:
    def __init__(self, workload: Workload, model: Model) -> None:
        self._extractor = Extractor(model, workload.shapes, workload.spec, with_dead_ends=False)
        self.inferred = Inferred(model.graph, workload.shapes.by_input)
        self._topology = self.inferred.topology

    def has(self, tensor: str, like: Inferred) -> bool:
        """Says whether the model makes this tensor, in the type and shape that it has in another model."""
        forms = {(one.element_type(tensor), one.shape(tensor)) for one in (self.inferred, like)}
        is_made = tensor in self._topology.maker and tensor not in self._topology.static
        return is_made and len(forms) == 1 and self._extractor.can_return(tensor)

    def _rounded(self, tensor: str) -> str:
        """Returns the tensor after the QuantizeLinear and DequantizeLinear that follow it, or else itself."""
        topology, found = self._topology, tensor
        for op_type in ("QuantizeLinear", "DequantizeLinear"):
            readers = [topology.nodes[index] for index in topology.readers[found]]
            if found in topology.outputs or not (
                rounding := [node for node in readers if node.op_type == op_type and node.input[0] == found]
            ):
                return tensor
            found = rounding[0].output[0]
        return found

    def part(self, outputs: Sequence[str], cuts: Collection[str]) -> Part:
        """Returns the nodes that make the outputs from the tensors at the nearest cuts."""
        topology, rounded = self._topology, {name: self._rounded(name) for name in outputs}
        nodes, inputs, pending = set[int](), set[str](), [*rounded.values()]
        while pending:
            name = pending.pop()
            index = topology.maker.get(name)
            if name not in topology.static and (index is None or (name in cuts and name not in outputs)):
                inputs.add(name)
            elif index is not None and index not in nodes and name not in self.inferred.values:
                nodes.add(index)
                pending += topology.reads[index]
        ordered = tuple(index for index in topology.order if index in nodes)
        read = dict.fromkeys(name for index in ordered for name in topology.reads[index])
        return Part(ordered, tuple(name for name in read if name in inputs), rounded)

    def signature(self, part: Part, inputs: Sequence[str]) -> tuple[object, ...]:
        """Returns what decides a part's speed: its nodes, how they are joined, its shapes and its settings."""
        inferred, topology, places = self.inferred, self._topology, {name: x for x, name in enumerate(inputs)}

        def described(name: str) -> object:
            value, shape = inferred.values.get(name), inferred.shape(name)
            setting = None
            if value is not None and value.size <= _MOST_SETTINGS and value.dtype.kind == "i" and value.itemsize == 8:
                setting = value.tobytes()
            # Two tensors of unknown shape may differ in anything.
            form = name if shape is None else (inferred.element_type(name), shape, setting)
            return form, name in topology.static, places.setdefault(name, len(places))

        def of_node(node: onnx.NodeProto) -> object:
            settings = sorted(one.SerializeToString() for one in node.attribute)
            exponent = inferred.values.get(node.input[1]) if node.op_type == "Pow" else None
            # Where a sum's operands have one shape, their order makes no difference.
            is_symmetric = node.op_type in ("Add", "Mul") and len({*map(inferred.shape, node.input)}) == 1
            operands = sorted(node.input, key=lambda name: places.get(name, -1)) if is_symmetric else node.input
            tensors = (*map(described, filter(None, [*operands, *node.output])),)
            return node.domain, node.op_type, (*settings,), str(exponent), tensors

        return (*(of_node(topology.nodes[index]) for index in part.nodes), *map(described, part.outputs.values()))

    def working_nodes(self, part: Part) -> list[onnx.NodeProto]:
        """Returns the nodes of a part that a reader would name, which leaves out constants, views and rounding."""
        topology = self._topology
        nodes = [topology.nodes[i] for i in part.nodes if topology.static.isdisjoint(topology.nodes[i].output)]
        return [node for node in nodes if node.op_type not in VIEWS | QUANTIZERS] or nodes

    def main_node(self, part: Part) -> onnx.NodeProto:
        nodes = self.working_nodes(part)
        return next((node for node in nodes if node.op_type not in POINTWISE), nodes[0])

    def shapes_text(self, part: Part) -> str:
        """Words the shapes of the main node's operands, and its stride."""
        node = self.main_node(part)
        shapes = [shape for name in node.input[:2] if len(shape := self.inferred.shape(name) or ()) > 1]
        strides = [shape_text(one.ints) for one in node.attribute if one.name == "strides" and set(one.ints) != {1}]
        return ", ".join([*map(shape_text, shapes), *(f"stride {text}" for text in strides)])

    def save(self, part: Part, inputs: Tensors, path: Path) -> None:
        """Saves a part as a model that takes all of `inputs`, even those that only the other model's part reads."""
        values: dict[str, Array] = {**self.inferred.values, **inputs}
        model, taken = self._extractor.build(Subgraph(part.nodes, (*part.outputs.values(),)), values)
        graph = model.graph
        made = {value.name: value for node in graph for value in node.outputs}
        # The outputs' shapes are declared whole, since a layer's are never in doubt and some importers need them.
        for name, value in made.items():
            if not value.is_graph_output():
                value.type = value.shape = None
            elif (shape := self.inferred.shape(name)) is not None:
                editing.declare(value, onnx.helper.make_tensor_type_proto(self.inferred.element_type(name), shape))
        for name, rounded in part.outputs.items():
            if rounded != name:
                made[name].name, made[rounded].name = f"{name}/unrounded", name
        for name in (name for name in inputs if name not in taken):
            graph.inputs.append(unread := ir.Value(name=name))
            editing.declare_like(unread, inputs[name], inputs[name].shape)
        editing.save_with_data(model, path)


@dataclass
class DistinctLayer:
    """Holds a layer's row of the report, and its first place, with one part for each model."""

    row: Layer
    parts: list[Part]
    # These are the names of all nodes in all of its places.
    node_names: set[str] = field(default_factory=set)

    @property
    def inputs(self) -> list[str]:
        return _inputs_of(self.parts)


def _inputs_of(parts: Sequence[Part]) -> list[str]:
    return [*dict.fromkeys(name for part in parts for name in part.inputs)]


def distinct_layers(cutters: Sequence[ModelCutter], case_name: str) -> list[DistinctLayer]:
    """Cuts where the first model's layers end, at the tensors that all of the models have."""
    main = cutters[0]
    each = layer_outputs(main.inferred, lambda name: all(cutter.has(name, main.inferred) for cutter in cutters))
    cuts, found = {name for outputs in each for name in outputs}, dict[object, DistinctLayer]()
    for outputs in each:
        parts = [cutter.part(outputs, cuts) for cutter in cutters]
        key = tuple(cutter.signature(part, _inputs_of(parts)) for cutter, part in zip(cutters, parts, strict=True))
        nodes, node = main.working_nodes(parts[0]), main.main_node(parts[0])
        if key not in found:
            number = len(found) + 1
            name = f"{case_name}: layer {number}"
            op_types, shapes = [one.op_type for one in nodes], main.shapes_text(parts[0])
            row = Layer(number=number, case=name, op_types=op_types, shapes=shapes, nodes=[], count=0)
            found[key] = DistinctLayer(row, parts)
        layer = found[key]
        layer.row.nodes.append(node.name or node.output[0])
        layer.row.count += 1
        layer.node_names.update(one.name or one.output[0] for one in nodes)
    return [*found.values()]
