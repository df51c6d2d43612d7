"""Defines small networks of several families, with seeded weights."""

import numpy as np
import onnx
from building import Builder
from onnx import TensorProto


def mobilenet(seed: int) -> onnx.ModelProto:
    """Returns a classifier of inverted residual blocks, with ReLU6 and a softmax."""
    net = Builder(10 * seed + 1)

    def layer(x: str, before: int, after: int, size: int, stride: int = 1, group: int = 1) -> str:
        x = net.norm("BatchNormalization", net.conv(x, before, after, size, stride, group), after)
        return net.node("Clip", x, 0, 6)

    x = layer(net.input("image", [1, 3, 32, 32]), 3, 16, 3, 2)
    for _ in range(3):
        wide = layer(layer(x, 16, 48, 1), 48, 48, 3, group=48)
        x = net.node("Add", x, net.norm("BatchNormalization", net.conv(wide, 48, 16, 1), 16))
    pooled = net.node("Flatten", net.node("GlobalAveragePool", layer(x, 16, 64, 1)))
    logits = net.node("Gemm", pooled, net.normal([20, 64], 0.1), net.normal([20], 0.1), transB=1)
    return net.model(net.node("Softmax", logits, axis=-1))


def _doubled(net: Builder, x: str, mode: str) -> str:
    place = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"} if mode == "nearest" else {}
    return net.node("Resize", x, "", net.constant([1, 1, 2, 2]), mode=mode, **place)


def unet(seed: int) -> onnx.ModelProto:
    """Returns a U-Net with instance norms, which gives a heat map."""
    net = Builder(10 * seed + 2)

    def layer(x: str, before: int, after: int) -> str:
        return net.node("LeakyRelu", net.norm("InstanceNormalization", net.conv(x, before, after), after), alpha=0.2)

    def halved(x: str) -> str:
        return net.node("AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, count_include_pad=1)

    top = layer(net.input("image", [1, 3, 32, 32]), 3, 8)
    middle = layer(halved(top), 8, 16)
    x = layer(halved(middle), 16, 16)
    x = layer(net.node("Concat", _doubled(net, x, "linear"), middle, axis=1), 32, 8)
    x = layer(net.node("Concat", _doubled(net, x, "nearest"), top, axis=1), 16, 8)
    return net.model(net.node("Sigmoid", net.conv(x, 8, 1, 1)))


def rnn(seed: int) -> onnx.ModelProto:
    """Returns a gated recurrent network that is unrolled over 16 steps."""
    net, steps, width = Builder(10 * seed + 3), 16, 32
    frames = net.input("frames", [2, steps, 12])
    gates, updates = (net.dense(frames, 12, width) for _ in range(2))
    gate_weights, update_weights = (net.normal([width, width], 1.5 * width**-0.5) for _ in range(2))
    state = net.normal([2, width], 0.1)
    for step in range(steps):
        gate, update = (
            net.node("Add", net.node("Gather", given, net.integers(step), axis=1), net.node("MatMul", state, weights))
            for given, weights in ((gates, gate_weights), (updates, update_weights))
        )
        change = net.node("Sub", net.node("Tanh", update), state)
        state = net.node("Add", state, net.node("Mul", net.node("Sigmoid", gate), change))
    logits = net.dense(net.norm("LayerNormalization", state, width), width, 10)
    return net.model(net.node("LogSoftmax", logits, axis=-1))


def detector(seed: int) -> onnx.ModelProto:
    """Returns a detector that gives its ten best scores, with their indices and their boxes in pixels."""
    net = Builder(10 * seed + 4)
    x = net.node("Relu", net.norm("BatchNormalization", net.conv(net.input("image", [1, 3, 48, 48]), 3, 16, 3, 2), 16))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(2):
        x = net.conv(x, 16, 16)
        x = net.node("Mul", x, net.node("Sigmoid", x))
    scores = net.node("Sigmoid", net.node("Sub", net.conv(x, 16, 1), 4))
    best, indices = net.top_k(net.reshape(scores, -1), 10)
    offsets = net.node("Transpose", net.reshape(net.conv(x, 16, 4), 4, -1), perm=[1, 0])
    centres = net.constant(np.tile(np.indices([12, 12]).reshape(2, -1).T * 4 + 2, 2))
    boxes = net.node("Add", net.node("Mul", net.node("Tanh", offsets), 8), centres)
    return net.model(best, indices, net.node("Gather", boxes, indices, axis=0))


def upscaler(seed: int) -> onnx.ModelProto:
    """Returns a network that turns a uint8 picture into one of twice the size."""
    net = Builder(10 * seed + 5)

    def layer(x: str, before: int, after: int) -> str:
        padded = net.node("Pad", x, net.integers([0, 0, 1, 1, 0, 0, 1, 1]), mode="reflect")
        return net.conv(padded, before, after, pads=[0] * 4)

    picture = net.node("Cast", net.input("picture", [1, 3, 32, 32], TensorProto.UINT8), to=TensorProto.FLOAT)
    scaled = net.node("Div", picture, 255)
    x = net.node("Relu", layer(scaled, 3, 16))
    x = net.node("Add", x, layer(net.node("Relu", layer(x, 16, 16)), 16, 16))
    detail = net.node("Tanh", layer(_doubled(net, x, "nearest"), 16, 3))
    return net.model(net.pixels(net.node("Add", _doubled(net, scaled, "linear"), net.node("Mul", detail, 0.2))))


def segmenter(seed: int) -> onnx.ModelProto:
    """Returns a network whose only output is each pixel's class."""
    net = Builder(10 * seed + 6)
    x = net.node("Relu", net.norm("BatchNormalization", net.conv(net.input("image", [1, 3, 48, 48]), 3, 16, 3, 2), 16))
    context = net.node("AveragePool", x, kernel_shape=[3, 3], strides=[1, 1], pads=[1] * 4, count_include_pad=0)
    dilated = net.node("Relu", net.conv(x, 16, 16, pads=[2] * 4, dilations=[2, 2]))
    x = net.norm("InstanceNormalization", net.conv(net.node("Concat", context, dilated, axis=1), 32, 16), 16)
    logits = _doubled(net, net.conv(net.node("Relu", x), 16, 6, 1), "linear")
    return net.model(net.node("ArgMax", logits, axis=1, keepdims=0))


def decoder(seed: int) -> onnx.ModelProto:
    """Returns a causal transformer. The logits of a fifth of its tokens are masked with -1e9."""
    net, length, width, heads, tokens = Builder(10 * seed + 7), 12, 32, 4, 100
    x = net.node("Gather", net.normal([tokens, width], 0.3), net.input("ids", [1, length], TensorProto.INT64))
    x = net.node("Add", x, net.normal([length, width], 0.1))
    causal = net.constant(np.triu(np.full([length, length], -1e9), 1))
    for _ in range(2):
        normed = net.norm("LayerNormalization", x, width)
        query, key, value = (
            net.node("Transpose", net.reshape(net.dense(normed, width, width), 1, length, heads, -1), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = net.node("Mul", net.node("MatMul", query, key), (width / heads) ** -0.5)
        mixed = net.node("MatMul", net.node("Softmax", net.node("Add", scores, causal), axis=-1), value)
        mixed = net.reshape(net.node("Transpose", mixed, perm=[0, 2, 1, 3]), 1, length, width)
        x = net.node("Add", x, net.dense(mixed, width, width))
        hidden = net.gelu(net.dense(net.norm("LayerNormalization", x, width), width, 4 * width))
        x = net.node("Add", x, net.dense(hidden, 4 * width, width))
    logits = net.dense(net.norm("LayerNormalization", x, width), width, tokens)
    return net.model(net.node("Add", logits, net.constant(np.where(net.random.random(tokens) < 0.2, -1e9, 0))))
