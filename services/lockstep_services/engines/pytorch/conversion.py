"""Converts ONNX to a module with onnx2pytorch, and corrects the converter's faults so that PyTorch is not blamed."""

from typing import Any

import numpy as np
import onnx

from lockstep_services.engine_api.adapter import Unsupported, last_line
from lockstep_services.engine_api.onnx_models import attributes_of, failing_node, opset_of
from lockstep_services.engines.pytorch.converter_import import import_converter
from lockstep_services.engines.pytorch.replacements import replacement

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def _keep_matmul_operands(graph: onnx.GraphProto) -> None:
    """Hides a MatMul's initializers behind Identity nodes, unless the node is a plain dense layer.

    The converter takes any initializer of a MatMul for a dense layer's weights, on either side and of any rank, and
    whatever is added next for its bias. It leaves computed operands alone.
    """
    weights = {tensor.name: tensor for tensor in graph.initializer}
    nodes = list(graph.node)
    outputs = {value.name for value in graph.output}
    rewritten = []
    for index, node in enumerate(nodes):
        if node.op_type == "MatMul":
            left, right = (weights.get(name) for name in node.input)
            added = [weights[n] for after in nodes[index + 1 : index + 2] for n in after.input if n in weights]
            is_dense = (
                left is None
                and right is not None
                and len(right.dims) == 2
                and right.data_type == onnx.TensorProto.FLOAT
                and node.output[0] not in outputs
                and all(list(bias.dims) == right.dims[1:] for bias in added)
            )
            for position, name in enumerate(node.input):
                if name in weights and not is_dense:
                    node.input[position] = f"{node.output[0]}/operand{position}"
                    rewritten.append(onnx.helper.make_node("Identity", [name], [node.input[position]]))
        rewritten.append(node)
    del graph.node[:]
    graph.node.extend(rewritten)


def _dequantize_weights(graph: onnx.GraphProto) -> None:
    """Turns quantized weights into float initializers, since the converter's layers take no other weights."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    weights = {name for node in graph.node if node.op_type in _LAYERS for name in node.input[1:]}
    for index, node in reversed([*enumerate(graph.node)]):
        if node.op_type != "DequantizeLinear" or node.output[0] not in weights:
            continue
        names, attributes = [*filter(None, node.input)], attributes_of(node)
        if all(name in constants for name in names) and constants[names[0]].dims and not attributes.get("block_size"):
            codes, scale, *zero = (onnx.numpy_helper.to_array(constants[name]) for name in names)
            shape = [-1 if axis == attributes.get("axis", 1) % codes.ndim else 1 for axis in range(codes.ndim)]
            steps = codes.astype(np.float64) - (zero[0].astype(np.float64).reshape(shape) if zero else 0)
            values = steps.astype(scale.dtype) * scale.reshape(shape)
            graph.initializer.append(onnx.numpy_helper.from_array(values, node.output[0]))
            del graph.node[index]


def convert(model: onnx.ModelProto, *, stock: bool) -> Any:
    _dequantize_weights(model.graph)
    _keep_matmul_operands(model.graph)
    converter = import_converter(model)
    try:
        module = converter.ConvertModel(model)
    except Exception as error:
        raise refusal(error) from error
    for node in model.graph.node:
        name = module.mapping[node.output[0]]
        setattr(module, name, replacement(node, getattr(module, name), opset_of(model), stock=stock))
    return module.eval()


def refusal(error: Exception) -> Unsupported:
    return Unsupported(f"onnx2pytorch cannot take {failing_node(error)}: {last_line(error)}")
