"""Fixes the symbolic sizes of a model whose weights are external, without reading or copying those."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from onnx.helper import make_tensor_type_proto

from lockstep._onnx.inference import Inferred
from lockstep._onnx.model import Model


def save_with_fixed_sizes(model: Model, shapes: Mapping[str, Sequence[int]], path: Path) -> None:
    """Saves a graph in which constants stand for all that follows from the shapes. It refers to the same data files."""
    found, whole = Inferred(model.graph, shapes), onnx.load(model.files[0].path, load_external_data=False)
    graph, topology = whole.graph, found.topology
    computed = [index for index in topology.place if not found.values.keys() >= {*graph.node[index].output}]
    kept = sorted(topology.ancestors(topology.outputs, set(computed)))
    read = {name for index in kept for name in topology.reads[index]}
    constants = [tensor for tensor in graph.initializer if tensor.name in read]
    folded = sorted(name for name in read & topology.maker.keys() if topology.maker[name] not in kept)
    constants += [onnx.numpy_helper.from_array(found.values[name], name) for name in folded]
    for value in (*graph.input, *graph.output):
        value.type.CopyFrom(make_tensor_type_proto(found.element_type(value.name), found.shape(value.name)))
    nodes = [graph.node[index] for index in kept]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, constants))
    path.write_bytes(whole.SerializeToString())
