"""Generates tiny valid graphs of common operators. One seed always gives the same graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import onnx
from building import Builder, to_float16

_FLOAT16_SHARE = 0.15
_Choice = TypeVar("_Choice")


@dataclass(frozen=True)
class _Tensor:
    name: str
    # These are the batch, the channels, the height and the width.
    shape: tuple[int, ...]

    def resized(self, name: str, axis: int, size: int) -> "_Tensor":
        return _Tensor(name, (*self.shape[:axis], size, *self.shape[axis + 1 :]))


def _pick(net: Builder, choices: Sequence[_Choice]) -> _Choice:
    return choices[net.random.integers(len(choices))]


def _convolution(net: Builder, x: _Tensor) -> _Tensor:
    batch, before, height, width = x.shape
    group, stride = _pick(net, [1, 1, before]), _pick(net, [1, 1, 2]) if min(height, width) > 4 else 1
    after = before if group > 1 else _pick(net, [4, 6, 8, 16])
    name = net.conv(x.name, before, after, _pick(net, [1, 3, 3]), stride, group)
    return _Tensor(name, (batch, after, -(-height // stride), -(-width // stride)))


def _dense(net: Builder, x: _Tensor) -> _Tensor:
    width = _pick(net, [4, 7, 16])
    return x.resized(net.dense(x.name, x.shape[3], width), 3, width)


def _attention(net: Builder, x: _Tensor) -> _Tensor:
    scores = net.node("MatMul", x.name, net.node("Transpose", x.name, perm=[0, 1, 3, 2]))
    weights = net.node("Softmax", net.node("Mul", scores, x.shape[3] ** -0.5), axis=-1)
    return _Tensor(net.node("MatMul", weights, x.name), x.shape)


def _norm(net: Builder, x: _Tensor) -> _Tensor:
    kind, axis = _pick(net, [("BatchNormalization", 1), ("InstanceNormalization", 1), ("LayerNormalization", 3)])
    return _Tensor(net.norm(kind, x.name, x.shape[axis]), x.shape)


def _softmax(net: Builder, x: _Tensor) -> _Tensor:
    operator = _pick(net, ["Softmax", "Softmax", "LogSoftmax"])
    return _Tensor(net.node(operator, x.name, axis=_pick(net, [1, -1])), x.shape)


def _pool(net: Builder, x: _Tensor) -> _Tensor:
    operator, (batch, channels, height, width) = _pick(net, ["MaxPool", "AveragePool"]), x.shape
    if min(height, width) > 4 and _pick(net, [False, True]):
        name = net.node(operator, x.name, kernel_shape=[2, 2], strides=[2, 2])
        return _Tensor(name, (batch, channels, height // 2, width // 2))
    more = {"count_include_pad": _pick(net, [0, 1])} if operator == "AveragePool" else {}
    return _Tensor(net.node(operator, x.name, kernel_shape=[3, 3], strides=[1, 1], pads=[1] * 4, **more), x.shape)


def _reduced(net: Builder, x: _Tensor, keepdims: int) -> str:
    operator, axes = _pick(net, ["ReduceMean", "ReduceMax", "ReduceSum"]), _pick(net, [[1], [3], [2, 3]])
    if operator == "ReduceSum":
        return net.node(operator, x.name, net.integers(axes), keepdims=keepdims)
    return net.node(operator, x.name, axes=axes, keepdims=keepdims)


def _reduction(net: Builder, x: _Tensor) -> _Tensor:
    return _Tensor(net.node(_pick(net, ["Sub", "Add"]), x.name, _reduced(net, x, 1)), x.shape)


def _activation(net: Builder, x: _Tensor) -> _Tensor:
    kind = _pick(net, ["Relu", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "Elu", "Softplus", "relu6", "gelu", "swish"])
    if kind == "relu6":
        return _Tensor(net.node("Clip", x.name, 0, 6), x.shape)
    if kind == "swish":
        return _Tensor(net.node("Mul", x.name, net.node("Sigmoid", x.name)), x.shape)
    return _Tensor(net.gelu(x.name) if kind == "gelu" else net.node(kind, x.name), x.shape)


def _arithmetic(net: Builder, x: _Tensor) -> _Tensor:
    """Adds an Exp, a Log, a Sqrt or a Div, whose operand stays inside its domain."""
    operator = _pick(net, ["Exp", "Log", "Sqrt", "Div"])
    if operator == "Exp":
        return _Tensor(net.node("Exp", net.node("Clip", x.name, -20, 4)), x.shape)
    positive = net.node("Add", net.node("Abs", x.name), _pick(net, [1e-3, 0.1, 1]))
    return _Tensor(net.node(operator, *([x.name] if operator == "Div" else []), positive), x.shape)


def _transposition(net: Builder, x: _Tensor) -> _Tensor:
    order = _pick(net, [[0, 1, 3, 2], [0, 2, 3, 1]])
    return _Tensor(net.node("Transpose", x.name, perm=order), tuple(x.shape[axis] for axis in order))


def _joined(net: Builder, x: _Tensor, earlier: _Tensor) -> _Tensor:
    operator = _pick(net, ["Add", "Add", "Sub", "Mul", "Concat"])
    if operator == "Concat":
        return x.resized(net.node(operator, x.name, earlier.name, axis=1), 1, 2 * x.shape[1])
    return _Tensor(net.node(operator, x.name, earlier.name), x.shape)


_STEPS: list[Callable[[Builder, _Tensor], _Tensor]] = [
    *[_convolution, _activation] * 3,
    *[_dense, _norm] * 2,
    *[_attention, _softmax, _pool, _reduction, _arithmetic, _transposition],
]


def _outputs(net: Builder, x: _Tensor) -> Sequence[str]:
    match _pick(net, [*["values"] * 7, "reduction", "argmax", "top_k", "comparison", "pixels"]):
        case "reduction":
            return [_reduced(net, x, 0)]
        case "argmax":
            return [net.node("ArgMax", x.name, axis=_pick(net, [1, 3]), keepdims=0)]
        case "top_k":
            return net.top_k(net.reshape(x.name, x.shape[0], -1), 5)
        case "comparison":
            return [net.node(_pick(net, ["Greater", "Less"]), x.name, _pick(net, [0, 0.25, 0.5]))]
        case "pixels":
            return [net.pixels(net.node("Sigmoid", x.name))]
    return [x.name]


def is_float16(seed: int) -> bool:
    return Builder(seed).random.random() < _FLOAT16_SHARE


def random_graph(seed: int) -> onnx.ModelProto:
    net = Builder(seed)
    net.random.random()  # This first draw is the one that sets the precision.
    shape = (_pick(net, [1, 1, 2]), _pick(net, [3, 4, 8]), _pick(net, [6, 8, 9]), _pick(net, [6, 8, 12]))
    tensors = [_Tensor(net.input("x", shape), shape)]
    for _ in range(net.random.integers(3, 9)):
        x = _pick(net, _STEPS)(net, tensors[-1])
        alike = [one for one in tensors if one.shape == x.shape]
        tensors.append(_joined(net, x, _pick(net, alike)) if alike and net.random.random() < 0.2 else x)
    model = net.model(*_outputs(net, tensors[-1]))
    return to_float16(model) if is_float16(seed) else model
