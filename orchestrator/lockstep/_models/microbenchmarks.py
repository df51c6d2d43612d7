"""Generates the one-operator models, `ops:NAME`. Their default sizes are those of ResNet, MobileNet, BERT and Llama."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node

from lockstep._base.errors import UsageError, choices
from lockstep._base.limits import ONNX_FILE_BYTES
from lockstep._base.text import shape_text
from lockstep._models.narrow_forms import in_float16, in_int8
from lockstep_proto._tensors import Array

_BATCH = "batch"


@dataclass(frozen=True)
class Microbenchmark:
    model: onnx.ModelProto
    # These are all of its sizes but the batch, which stays symbolic.
    sizes: Mapping[str, int]


def _model(
    nodes: list[onnx.NodeProto],
    inputs: Mapping[str, Sequence[int]],
    output: Sequence[int],
    *,
    opset: int = 17,
    **weights: Array,
) -> onnx.ModelProto:
    def value(name: str, shape: Sequence[int]) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [_BATCH, *shape])

    initializers = [onnx.numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()]
    declared = [value(*item) for item in inputs.items()]
    graph = onnx.helper.make_graph(nodes, "ops", declared, [value("y", output)], initializers)
    return onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])


def _weights(*shape: int) -> Array:
    if 4 * math.prod(shape) > ONNX_FILE_BYTES - (1 << 24):
        raise UsageError(f"--dim: weights of {shape_text(shape)} are over the limit of 2 GiB for one ONNX file")
    return np.random.default_rng(shape).standard_normal(shape) / math.sqrt(shape[-1])


def _window(side: int, kernel: int, stride: int) -> tuple[dict[str, Any], int]:
    """Returns a square window's attributes, and the side of its result."""
    padding = (kernel - 1) // 2
    if kernel > side + 2 * padding:
        raise UsageError(f"--dim: a kernel of {kernel} does not fit into a side of {side}")
    settings = {"kernel_shape": [kernel] * 2, "pads": [padding] * 4} | ({"strides": [stride] * 2} if stride > 1 else {})
    return settings, (side + 2 * padding - kernel) // stride + 1


def _convolution(
    channels: int = 128, filters: int = 128, side: int = 28, kernel: int = 3, stride: int = 1, groups: int = 1
) -> onnx.ModelProto:
    if channels % groups or filters % groups:
        raise UsageError(f"--dim: {groups} groups must divide both the {channels} channels and the {filters} filters")
    window, result = _window(side, kernel, stride)
    node = make_node("Conv", ["x", "w", "b"], ["y"], "conv", group=groups, **window)
    weights = _weights(filters, channels // groups, kernel, kernel)
    return _model([node], {"x": (channels, side, side)}, (filters, result, result), w=weights, b=_weights(filters))


def _depthwise(channels: int = 144, side: int = 56, kernel: int = 3, stride: int = 1) -> onnx.ModelProto:
    return _convolution(channels, channels, side, kernel, stride, groups=channels)


def _transposed_convolution(
    channels: int = 128, filters: int = 64, side: int = 28, kernel: int = 2, stride: int = 2
) -> onnx.ModelProto:
    node = make_node("ConvTranspose", ["x", "w", "b"], ["y"], "conv", kernel_shape=[kernel] * 2, strides=[stride] * 2)
    weights, result = _weights(channels, filters, kernel, kernel), (side - 1) * stride + kernel
    return _model([node], {"x": (channels, side, side)}, (filters, result, result), w=weights, b=_weights(filters))


def _pool(op_type: str, channels: int = 64, side: int = 112, kernel: int = 3, stride: int = 2) -> onnx.ModelProto:
    window, result = _window(side, kernel, stride)
    node = make_node(op_type, ["x"], ["y"], "pool", **window)
    return _model([node], {"x": (channels, side, side)}, (channels, result, result))


def _global_pool(channels: int = 2048, side: int = 7) -> onnx.ModelProto:
    node = make_node("GlobalAveragePool", ["x"], ["y"], "pool")
    return _model([node], {"x": (channels, side, side)}, (channels, 1, 1))


def _resize(mode: str, channels: int = 128, side: int = 40, scale: int = 2) -> onnx.ModelProto:
    node = make_node("Resize", ["x", "", "scales"], ["y"], "resize", mode=mode)
    result = (channels, side * scale, side * scale)
    return _model([node], {"x": (channels, side, side)}, result, scales=np.array([1, 1, scale, scale]))


def _matmul(m: int = 128, k: int = 768, n: int = 768) -> onnx.ModelProto:
    return _model([make_node("MatMul", ["x", "w"], ["y"], "matmul")], {"x": (m, k)}, (m, n), w=_weights(k, n))


def _matrix_vector(k: int = 4096, n: int = 4096) -> onnx.ModelProto:
    return _matmul(1, k, n)


def _attention(heads: int = 12, tokens: int = 128, width: int = 64) -> onnx.ModelProto:
    nodes = [
        make_node("Transpose", ["k"], ["keys"], "transpose", perm=[0, 1, 3, 2]),
        make_node("MatMul", ["q", "keys"], ["scores"], "score"),
        make_node("Mul", ["scores", "scale"], ["scaled"], "scale"),
        make_node("Softmax", ["scaled"], ["weights"], "softmax", axis=-1),
        make_node("MatMul", ["weights", "v"], ["y"], "mix"),
    ]
    shape = (heads, tokens, width)
    return _model(nodes, dict.fromkeys("qkv", shape), shape, scale=np.array(width**-0.5))


def _layer_norm(rows: int = 512, width: int = 768) -> onnx.ModelProto:
    node = make_node("LayerNormalization", ["x", "scale", "bias"], ["y"], "layer_norm", axis=-1)
    return _model([node], {"x": (rows, width)}, (rows, width), scale=1 + _weights(width), bias=_weights(width))


def _rms_norm(rows: int = 512, width: int = 768) -> onnx.ModelProto:
    node = make_node("RMSNormalization", ["x", "scale"], ["y"], "rms_norm", axis=-1)
    return _model([node], {"x": (rows, width)}, (rows, width), opset=23, scale=1 + _weights(width))


def _softmax(heads: int = 12, rows: int = 128, width: int = 128) -> onnx.ModelProto:
    shape = (heads, rows, width)
    return _model([make_node("Softmax", ["x"], ["y"], "softmax", axis=-1)], {"x": shape}, shape)


def _gelu(rows: int = 128, width: int = 3072) -> onnx.ModelProto:
    return _model([make_node("Gelu", ["x"], ["y"], "gelu")], {"x": (rows, width)}, (rows, width), opset=20)


def _gather(tokens: int = 512, rows: int = 30522, width: int = 384) -> onnx.ModelProto:
    node = make_node("Gather", ["table", "ids"], ["y"], "gather")
    model = _model([node], {"ids": (tokens,)}, (tokens, width), table=_weights(rows, width))
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    return model


def _transpose(rows: int = 512, columns: int = 768) -> onnx.ModelProto:
    node = make_node("Transpose", ["x"], ["y"], "transpose", perm=[0, 2, 1])
    return _model([node], {"x": (rows, columns)}, (columns, rows))


_Builder = Callable[..., onnx.ModelProto]
# A builder's parameters are the names that --dim takes. Engines have integer kernels for these.
_PRODUCTS: dict[str, _Builder] = {
    "conv3x3": _convolution,
    "conv1x1": functools.partial(_convolution, channels=512, kernel=1),
    "conv-strided": functools.partial(_convolution, side=56, stride=2),
    "conv-grouped": functools.partial(_convolution, channels=256, filters=256, groups=32),
    "depthwise": _depthwise,
    "matmul": _matmul,
    "matvec": _matrix_vector,
}
_BUILDERS: dict[str, _Builder] = _PRODUCTS | {
    "conv-transposed": _transposed_convolution,
    "maxpool": functools.partial(_pool, "MaxPool"),
    "avgpool": functools.partial(_pool, "AveragePool"),
    "globalpool": _global_pool,
    "resize": functools.partial(_resize, "linear"),
    "resize-nearest": functools.partial(_resize, "nearest"),
    "attention": _attention,
    "layernorm": _layer_norm,
    "rmsnorm": _rms_norm,
    "softmax": _softmax,
    "gelu": _gelu,
    "gather": _gather,
    "transpose": _transpose,
}
_FORMS = {"-int8": (in_int8, _PRODUCTS), "-float16": (in_float16, _BUILDERS)}


def microbenchmark(name: str, dims: Mapping[str, int]) -> Microbenchmark:
    suffix = next((suffix for suffix in _FORMS if name.endswith(suffix)), "")
    if (kernel := name.removesuffix(suffix)) not in _BUILDERS:
        raise UsageError(f"there is no generated model ops:{name}: {choices(kernel, _BUILDERS)}")
    if suffix and kernel not in _FORMS[suffix][1]:
        raise UsageError(f"ops:{kernel} has no {suffix[1:]} form: these have one: {', '.join(_FORMS[suffix][1])}")
    sizes = {key: one.default for key, one in inspect.signature(_BUILDERS[kernel]).parameters.items()}
    for key in dims.keys() - {_BATCH, *sizes}:
        known = ", ".join(f"{key}={size}" for key, size in sizes.items())
        raise UsageError(f"--dim: ops:{name} has no size {key!r}: its sizes are {known} and {_BATCH}=1")
    if large := [key for key, size in dims.items() if size >= 1 << 31]:
        raise UsageError(f"--dim {large[0]} must be below 2**31")
    sizes = {key: dims.get(key, size) for key, size in sizes.items()}
    model = _BUILDERS[kernel](**sizes)
    return Microbenchmark(_FORMS[suffix][0](model) if suffix else model, sizes)
