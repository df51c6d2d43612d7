"""Asks ONNX's checker and its strict shape inference what is wrong with a model, without reading the weights."""

import copy
import math
from collections.abc import Mapping, Sequence

import onnx

from lockstep._onnx.graph import Graph, all_tensors, attribute
from lockstep._onnx.model import Model, load_structure

_REJECTIONS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_LONGEST_REASON = 400
_WINDOWED = ("AveragePool", "LpPool", "MaxPool")


def _reason(error: Exception) -> str | None:
    """Returns None if the error only says that the weights were left out."""
    text = " ".join(str(error).split())
    return None if "external tensor" in text else text[:_LONGEST_REASON]


def _is_too_new(proto: onnx.ModelProto) -> bool:
    opsets = (one.version for one in proto.opset_import if one.domain in ("", "ai.onnx"))
    return proto.ir_version > onnx.IR_VERSION or max(opsets, default=0) > onnx.defs.onnx_opset_version()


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


def why_invalid(model: Model) -> str | None:
    """Returns the checker's reason for rejecting a model, or None if it is valid or the checker cannot tell."""
    if not model.files or _is_too_new(proto := load_structure(model)):
        return None
    try:
        onnx.checker.check_model(_for_checker(proto))
        _inferred(proto, with_values=False)
    except _REJECTIONS as error:
        return _reason(error)
    except (RuntimeError, ValueError):  # The checker itself has failed.
        return None
    return None


def _wrong_reshape(graph: Graph) -> str | None:
    """Finds a Reshape to another number of elements, which shape inference lets pass."""
    for node in (node for node in graph.makers.values() if node.op_type == "Reshape"):
        before, after = (graph.dimensions(name) for name in (node.input[0], node.output[0]))
        if before and after and all(isinstance(size, int) for size in (*before, *after)):
            old, new = (math.prod(map(int, dims)) for dims in (before, after))
            if old != new:
                return f"the Reshape that makes {node.output[0]!r} takes {new} values, and would get {old}"
    return None


def oversized_window(model: Model, shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Finds a window that is larger than its padded input. ONNX Runtime pools what there is, and others refuse."""
    if not any(node.op_type in _WINDOWED for node in model.graph.makers.values()):
        return None
    graph = Graph(_sized(model, shapes))
    for node in graph.makers.values():
        if node.op_type not in _WINDOWED or attribute(node, "auto_pad", b"").startswith(b"SAME"):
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
    proto = load_structure(model)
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
    try:
        return _wrong_reshape(Graph(_inferred(_sized(model, shapes), with_values=True)))
    except _REJECTIONS as error:
        return _reason(error)
    except (RuntimeError, ValueError):
        return None
