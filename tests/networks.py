"""Small networks made of the same operators as the real ones."""

import numpy as np
import onnx

from support import Graph


def convolutional(opset):
    """A block each of ResNet, MobileNet and EfficientNet."""
    g = Graph(opset)

    def conv(x, channels, filters, kernel, group=1, **attributes):
        attributes.setdefault("pads", [kernel // 2] * 4)
        return g.Conv(
            x, g.weights(filters, channels // group, kernel, kernel), g.weights(filters), group=group, **attributes
        )

    x = conv(g.input("image", "batch", 3, 33, 31), 3, 16, 7, strides=[2, 2])
    x = g.BatchNormalization(x, g.weights(16), g.weights(16), g.weights(16), g.random.uniform(0.5, 2, 16))
    x = g.MaxPool(g.Relu(x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = g.Relu(g.Add(x, conv(g.Relu(conv(x, 16, 8, 1)), 8, 16, 3)))
    x = g.Clip(conv(conv(x, 16, 24, 1), 24, 24, 3, group=24, strides=[2, 2], pads=[0, 0, 1, 1]), 0.0, 6.0)
    x = g.HardSwish(x) if opset >= 14 else g.Mul(x, g.HardSigmoid(x, alpha=1 / 6))
    x = g.Mul(x, g.Sigmoid(conv(g.GlobalAveragePool(x), 24, 24, 1)))
    x = conv(g.Concat(x, g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4), axis=1), 48, 32, 3, group=4)
    x = g.Flatten(g.GlobalAveragePool(g.Mul(x, g.Sigmoid(x))))
    g.output(g.Softmax(g.Gemm(x, g.weights(10, 32), g.weights(10), transB=1)))
    return g


def transformer(opset):
    """A BERT layer, with its shapes computed in the graph as exporters write them."""
    g = Graph(opset)

    def unsqueeze(x, axes):
        return g.Unsqueeze(x, axes) if opset >= 13 else g.Unsqueeze(x, axes=axes)

    def dense(x, depth, width):
        return g.Add(g.weights(width), g.MatMul(x, g.weights(depth, width)))

    def norm(x):
        if opset >= 17:
            return g.LayerNormalization(x, g.weights(32), g.weights(32))
        centred = g.Sub(x, g.ReduceMean(x, axes=[-1]))
        return g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=[-1]), 1e-5)))

    def gelu(x):
        return g.Gelu(x) if opset >= 20 else g.Mul(g.Mul(x, 0.5), g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0))

    ids, mask = (g.input(name, "batch", 19, dtype="int64") for name in ("input_ids", "attention_mask"))
    x = norm(g.Gather(g.weights(100, 32), ids))
    leading = [unsqueeze(g.Gather(g.Shape(x), np.int64(axis)), [0]) for axis in (0, 1)]
    q, k, v = (g.Reshape(dense(x, 32, 32), g.Concat(*leading, [4], [8], axis=0)) for _ in range(3))
    scores = g.Div(g.MatMul(g.Transpose(q, perm=[0, 2, 1, 3]), g.Transpose(k, perm=[0, 2, 3, 1])), 8**0.5)
    hidden = g.Mul(g.Sub(1.0, g.Cast(unsqueeze(mask, [1, 2]), to=onnx.TensorProto.FLOAT)), np.finfo(np.float32).min)
    mixed = g.MatMul(g.Softmax(g.Add(scores, hidden), axis=3), g.Transpose(v, perm=[0, 2, 1, 3]))
    x = norm(g.Add(x, g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 32])))
    x = g.Add(x, dense(gelu(dense(x, 32, 48)), 48, 32))
    g.output(x, g.Tanh(g.Gather(x, np.int64(0), axis=1)))
    return g


def images(count, seed):
    return np.random.default_rng(seed).standard_normal((count, 1, 8, 8)).astype(np.float32)


def classifier(path, batch="N"):
    g = Graph(opset=11)
    x = g.Relu(g.Conv(g.input("image", batch, 1, 8, 8), g.weights(8, 1, 3, 3), name="stem"))
    x = g.Conv(x, g.weights(16, 8, 3, 3), name="/layer1.0/<b>body</b>")
    x = g.Relu(g.BatchNormalization(x, *(g.random.uniform(0.5, 1, 16) for _ in range(4))))
    g.output(g.Gemm(g.Flatten(x), g.weights(5, 256), np.zeros(5), transB=1), name="scores")
    return g.save(path)
