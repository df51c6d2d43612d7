"""Turns a generated microbenchmark into its float16 or int8 form."""

import math

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

# The codes span this many standard deviations to either side.
_DEVIATIONS = 4
# With weights of 7 bits, no kernel saturates on a CPU without VNNI.
_LARGEST_WEIGHT = 63


def in_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    # A Resize takes its scales in float32, whatever it resizes.
    for tensor in (tensor for tensor in graph.initializer if tensor.name != "scales"):
        tensor.CopyFrom(from_array(to_array(tensor).astype(np.float16), tensor.name))
    return model


def in_int8(model: onnx.ModelProto) -> onnx.ModelProto:
    """Puts one product of `x` with `w` into QDQ form. Its input and output stay float32, as a quantized model's do."""
    graph = model.graph
    [product], floats = graph.node, {tensor.name: to_array(tensor) for tensor in graph.initializer}
    nodes, constants = list[onnx.NodeProto](), list[onnx.TensorProto]()

    def steps(name: str, scale: float, zero: np.integer) -> list[str]:
        constants.append(from_array(np.array(scale, np.float32), f"{name}/scale"))
        constants.append(from_array(np.array(zero), f"{name}/zero"))
        return [tensor.name for tensor in constants[-2:]]

    def rounded(source: str, result: str, scale: float) -> str:
        settings = steps(source, scale, np.uint8(128))
        nodes.append(make_node("QuantizeLinear", [source, *settings], [f"{source}/codes"], f"quantize {source}"))
        nodes.append(make_node("DequantizeLinear", [f"{source}/codes", *settings], [result], f"dequantize {source}"))
        return result

    def dequantized(name: str, scale: float, zero: np.integer) -> str:
        constants.append(from_array(np.rint(floats[name] / scale).astype(zero.dtype), f"{name}/codes"))
        inputs = [f"{name}/codes", *steps(name, scale, zero)]
        nodes.append(make_node("DequantizeLinear", inputs, [name], f"dequantize {name}"))
        return name

    weights = floats["w"]
    x_scale, w_scale = np.float32(_DEVIATIONS / 127), np.float32(np.abs(weights).max() / _LARGEST_WEIGHT)
    operands = [rounded("x", "x/rounded", float(x_scale)), dequantized("w", float(w_scale), np.int8(0))]
    operands += [dequantized("b", float(x_scale * w_scale), np.int32(0))] if "b" in floats else []
    nodes.append(make_node(product.op_type, operands, ["sums"], product.name))
    nodes[-1].attribute.extend(product.attribute)
    results = weights.shape[-1 if product.op_type == "MatMul" else 0]
    # The generated inputs have a standard deviation of 1.
    rounded("sums", "y", float(x_scale) * math.sqrt(np.square(weights).sum() / results))
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, constants))
    return model
