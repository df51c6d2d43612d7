"""Opens a model in onnx-ir, cuts pieces out of it, and saves them. A plain run does not import this slow library."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from lockstep._base.errors import BackendFailure
from lockstep._onnx.graph import all_nodes, subgraphs
from lockstep._onnx.model import Model, load_whole
from lockstep_proto._tensors import Array

# Protobuf's limit is 2 GiB.
_LARGEST_SINGLE_FILE = 1 << 30


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = (onnx.numpy_helper.to_array(one) for one in (sparse.values, sparse.indices))
    dense = np.zeros(math.prod(sparse.dims), values.dtype)
    dense[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), sparse.dims)] = values
    return onnx.numpy_helper.from_array(dense.reshape(sparse.dims), sparse.values.name)


def _adapt(proto: onnx.ModelProto) -> None:
    """Changes what onnx-ir cannot hold: sparse weights, and text that is not UTF-8 where nothing depends on it."""
    nodes = all_nodes(proto)
    for graph in (proto.graph, *(inner for node in nodes for inner in subgraphs(node))):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
    for one in (one for node in nodes for one in node.attribute if one.name == "sparse_value"):
        one.CopyFrom(onnx.helper.make_attribute("value", _dense(one.sparse_tensor)))
    for message in (proto, proto.graph, *nodes):
        for field, value in message.ListFields():
            if isinstance(value, bytes):
                message.ClearField(field.name)


@contextlib.contextmanager
def _naming_the_cause() -> Iterator[None]:
    try:
        yield
    except (ir.serde.SerdeError, RuntimeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise BackendFailure("error", f"the model's graph is malformed, and cannot be edited: {cause}") from error


@_naming_the_cause()
def open_model(model: Model, *, with_data: bool) -> Any:
    """Returns the model in onnx-ir, sorted. Without `with_data`, its external weights stay in their files."""
    proto = load_whole(model) if with_data else onnx.load_model_from_string(model.files[0].path.read_bytes())
    _adapt(proto)
    opened = ir.from_proto(proto)
    opened.graph.sort()
    ir.external_data.set_base_dir(opened.graph, model.data_folder)
    return opened


def sorted_positions(graph: onnx.GraphProto) -> list[int]:
    """Returns the positions of the nodes, in an order in which they can run, or none if there is no such order."""
    try:
        opened = ir.from_proto(graph)
        positions = {node: position for position, node in enumerate(opened)}
        opened.sort()
    except (ir.serde.SerdeError, ValueError):
        return []
    return [positions[node] for node in opened]


@_naming_the_cause()
def extract(model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    """Returns a model of the nodes between these tensors, which shares the weights."""
    piece = copy.copy(model)
    piece.graph = ir.convenience.extract(model.graph, inputs, outputs)
    # The library lists the weights in no fixed order, which would change the file's hash.
    weights = piece.graph.initializers
    for name in [name for name in model.graph.initializers if name in weights]:
        weights[name] = weights.pop(name)
    # An engine may not fold a weight that can be overridden. Before IR 4, all had to be listed.
    listed = {value.name for value in model.graph.inputs}.difference(inputs)
    piece.graph.inputs.extend(value for name, value in weights.items() if name in listed)
    return piece


def rename(model: Any, names: Mapping[str, str]) -> None:
    """Renames tensors. One that already has a wanted name makes way."""
    values = ir.convenience.create_value_mapping(model.graph)
    in_the_way = {name: f"{name}/own" for name in names.values() if name in values and name not in names}
    for old, new in (in_the_way | {**names}).items():
        values[old].name = new


def override(model: Any, tensor: str, like: Array) -> None:
    """Makes an inner tensor follow the new input NAME/given. What the graph computes for it becomes NAME/own."""
    own = ir.convenience.create_value_mapping(model.graph)[tensor]
    declare_like(given := ir.Value(name=f"{tensor}/given"), like, like.shape)
    model.graph.inputs.append(given)
    model.graph.insert_after(own.producer(), node := ir.node("Identity", [given]))
    [new] = node.outputs
    new.type = given.type
    own.replace_all_uses_with(new, replace_graph_outputs=True)
    own.name = f"{tensor}/own"
    own.type = given.type
    new.name = tensor
    model.graph.outputs.append(own)


def declare(value: Any, kind: onnx.TypeProto) -> None:
    value.type = ir.serde.deserialize_type_proto_for_type(kind)
    value.shape = ir.serde.deserialize_type_proto_for_shape(kind)


def declare_like(value: Any, array: Array, shape: Sequence[int | None]) -> None:
    declare(value, onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), shape))


@_naming_the_cause()
def save_with_data(model: Any, path: Path) -> None:
    is_large = sum(one.const_value.nbytes for one in model.graph.initializers.values()) > _LARGEST_SINGLE_FILE
    ir.save(model, path, "protobuf", external_data=f"{path.name}.data" if is_large else None)


@_naming_the_cause()
def save_without_data(model: Any, path: Path) -> None:
    """Saves a model that still refers to the files of external data that it was opened with."""
    path.write_bytes(ir.to_proto(model).SerializeToString())
