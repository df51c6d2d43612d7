"""Generates the one-operator models, `ops:NAME`, in sizes that ResNet, MobileNet and BERT use."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.helper import make_node

from lockstep._base.errors import UsageError, choices
from lockstep_proto._tensors import Array


@dataclass(frozen=True)
class Microbenchmark:
    model: onnx.ModelProto
    # This is for one item of the batch. A multiply-add is two, and any other operation one.
    flops: int


def _model(
    nodes: list[onnx.NodeProto], inputs: Mapping[str, Sequence[int]], output: Sequence[int], **weights: Array
) -> onnx.ModelProto:
    def value(name: str, shape: Sequence[int]) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])

    initializers = [onnx.numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()]
    declared = [value(*item) for item in inputs.items()]
    graph = onnx.helper.make_graph(nodes, "ops", declared, [value("y", output)], initializers)
    return onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])


def _weights(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape) / math.sqrt(shape[-1])


def _convolution(channels: int, filters: int, side: int, kernel: int, groups: int = 1) -> Microbenchmark:
    pads = [kernel // 2] * 4
    node = make_node("Conv", ["x", "w", "b"], ["y"], "conv", kernel_shape=[kernel] * 2, pads=pads, group=groups)
    weights = _weights(filters, channels // groups, kernel, kernel)
    model = _model([node], {"x": (channels, side, side)}, (filters, side, side), w=weights, b=_weights(filters))
    return Microbenchmark(model, 2 * weights.size * side**2)


def _matmul(rows: int, depth: int, columns: int) -> Microbenchmark:
    node = make_node("MatMul", ["x", "w"], ["y"], "matmul")
    model = _model([node], {"x": (rows, depth)}, (rows, columns), w=_weights(depth, columns))
    return Microbenchmark(model, 2 * rows * depth * columns)


def _attention(heads: int, tokens: int, width: int) -> Microbenchmark:
    nodes = [
        make_node("Transpose", ["k"], ["keys"], "transpose", perm=[0, 1, 3, 2]),
        make_node("MatMul", ["q", "keys"], ["scores"], "score"),
        make_node("Mul", ["scores", "scale"], ["scaled"], "scale"),
        make_node("Softmax", ["scaled"], ["weights"], "softmax", axis=-1),
        make_node("MatMul", ["weights", "v"], ["y"], "mix"),
    ]
    shape = (heads, tokens, width)
    model = _model(nodes, dict.fromkeys("qkv", shape), shape, scale=np.array(width**-0.5))
    return Microbenchmark(model, heads * tokens**2 * (4 * width + 6))


def _layer_norm(rows: int, width: int) -> Microbenchmark:
    node = make_node("LayerNormalization", ["x", "scale", "bias"], ["y"], "layer_norm", axis=-1)
    model = _model([node], {"x": (rows, width)}, (rows, width), scale=1 + _weights(width), bias=_weights(width))
    return Microbenchmark(model, 7 * rows * width)  # The steps are sum, subtract, square, sum, divide, scale and shift.


def _softmax(*shape: int) -> Microbenchmark:
    model = _model([make_node("Softmax", ["x"], ["y"], "softmax", axis=-1)], {"x": shape}, shape)
    return Microbenchmark(model, 5 * math.prod(shape))  # The steps are max, subtract, exp, sum and divide.


_BUILDERS: dict[str, Callable[[], Microbenchmark]] = {
    "conv3x3": lambda: _convolution(128, 128, 28, 3),
    "conv1x1": lambda: _convolution(512, 128, 28, 1),
    "depthwise": lambda: _convolution(144, 144, 56, 3, groups=144),
    "matmul": lambda: _matmul(128, 768, 768),
    "attention": lambda: _attention(12, 128, 64),
    "layernorm": lambda: _layer_norm(512, 768),
    "softmax": lambda: _softmax(12, 128, 128),
}


def microbenchmark(name: str) -> Microbenchmark:
    if name not in _BUILDERS:
        raise UsageError(f"there is no generated model ops:{name}: {choices(name, _BUILDERS)}")
    return _BUILDERS[name]()
