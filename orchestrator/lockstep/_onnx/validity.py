"""Asks ONNX's checker and its strict shape inference what is wrong with a model, without reading the weights."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence

import onnx

from lockstep._onnx.graph import Graph, all_tensors, attribute
from lockstep._onnx.model import Model

_LONGEST_REASON = 400
_WINDOWED = ("AveragePool", "LpPool", "MaxPool")


def _objection(check: Callable[[], str | None]) -> str | None:
    """Returns the fault that a check returns, or that ONNX raises during it."""
    try:
        return check()
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        text = " ".join(str(error).split())
        # Such an error only says that the weights were left out.
        if "external tensor" in text:
            return None
        # Exporters give STFT a real signal of rank 2, and ONNX Runtime takes that.
        return None if re.search(r"op_type:STFT.*rank 3", text[:_LONGEST_REASON]) else text[:_LONGEST_REASON]
    except (RuntimeError, ValueError):  # The checker itself has failed.
        return None


def _is_too_new(graph: Graph) -> bool:
    return graph.skimmed.ir_version > onnx.IR_VERSION or graph.opset > onnx.defs.onnx_opset_version()


def _inferred(proto: onnx.ModelProto, *, with_values: bool) -> onnx.ModelProto:
    return onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True, data_prop=with_values)


def _for_checker(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy in which the checker misses neither the weights nor the shapes that no engine needs."""
    proto = copy.deepcopy(proto)
    for tensor in all_tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.ClearField("external_data")
            # The checker does not look for a file whose name starts like this.
            tensor.external_data.add(key="location", value="#weights")
    for value in (*proto.graph.input, *proto.graph.output):
        if value.type.WhichOneof("value") in (None, "tensor_type"):
            value.type.tensor_type.elem_type = value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
            value.type.tensor_type.shape.SetInParent()
    proto.graph.name = proto.graph.name or "unnamed"
    return proto


def _check(proto: onnx.ModelProto) -> None:
    onnx.checker.check_model(_for_checker(proto))
    _inferred(proto, with_values=False)


def why_invalid(model: Model) -> str | None:
    """Returns the checker's reason for rejecting a model, or None if it is valid or the checker cannot tell."""
    if not model.files or _is_too_new(model.graph):
        return None
    return _objection(lambda: _check(model.graph.skimmed))


def _wrong_reshape(graph: Graph) -> str | None:
    """Finds a Reshape to another number of elements, which shape inference lets pass."""
    for node in graph.nodes_of("Reshape"):
        before, after = (graph.dimensions(name) for name in (node.input[0], node.output[0]))
        if before and after and all(isinstance(size, int) for size in (*before, *after)):
            old, new = (math.prod(map(int, dims)) for dims in (before, after))
            if old != new:
                return f"the Reshape that makes {node.output[0]!r} takes {new} values, and would get {old}"
    return None


def oversized_window(model: Model, shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Finds a window that is larger than its padded input. ONNX Runtime pools what there is, and others refuse."""
    if not model.graph.nodes_of(*_WINDOWED):
        return None
    graph = Graph(_sized(model, shapes))
    for node in graph.nodes_of(*_WINDOWED):
        if attribute(node, "auto_pad", b"").startswith(b"SAME"):
            continue
        kernel = attribute(node, "kernel_shape", [])
        pads = attribute(node, "pads", [])
        dilations = attribute(node, "dilations", [1] * len(kernel))
        sizes = graph.dimensions(node.input[0])[2:]
        for axis, (size, width, dilation) in enumerate(zip(sizes, kernel, dilations, strict=False)):
            if isinstance(size, int) and size + sum(pads[axis :: len(kernel)]) <= dilation * (width - 1):
                return f"the window of the {node.op_type} that makes {node.output[0]!r} is larger than its input"
    return None


def _sized(model: Model, shapes: Mapping[str, Sequence[int]]) -> onnx.ModelProto:
    proto = copy.deepcopy(model.graph.skimmed)
    # The declared shapes of other tensors may be those of the example that the model was exported with.
    proto.graph.ClearField("value_info")
    for value in proto.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in proto.graph.input:
        if value.name in shapes:
            kind = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shapes[value.name]))
    return proto


def why_not_for(model: Model, shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Returns why a model cannot take inputs of these shapes, or None if shape inference finds no reason."""
    if not model.files:
        return None
    return _objection(lambda: _wrong_reshape(Graph(_inferred(_sized(model, shapes), with_values=True))))
