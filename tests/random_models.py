"""Seeded small models over opsets, attributes, negative axes, and constant or computed operands."""

import numpy as np
import onnx

from support import Graph


class RandomModel(Graph):
    def __init__(self, seed):
        super().__init__(seed=seed)
        self.opset, self.values = self.pick(10, 11, 12, 13, 14, 17, 18, 19, 21), {}

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def size(self, low=1, high=5):
        return int(self.random.integers(low, high + 1))

    def shape(self, rank=None, low=1):
        return [self.size(low) for _ in range(self.size(1, 4) if rank is None else rank)]

    def axis(self, rank):
        return self.size(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank):
        chosen = self.random.permutation(rank)[: self.size(1, rank)]
        return [int(axis) - self.pick(0, rank if self.opset >= 11 else 0) for axis in chosen]

    def fed(self, array):
        name = self.input(f"x{len(self.values)}", *array.shape, dtype=array.dtype)
        self.values[name] = array
        return name

    def normal(self, *shape):
        return np.asarray(self.random.standard_normal(shape), np.float32)

    def data(self, *shape):
        return self.fed(self.normal(*shape))

    def fixed(self, value):
        """Returns a constant in one of the ways that exporters write it."""
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self.pick(
            lambda: self.constant(array),
            lambda: self.Identity(array),
            lambda: self.Constant(value=onnx.numpy_helper.from_array(array)),
        )()

    def operand(self, array):
        return self.pick(self.fixed, self.fixed, self.fed)(array)

    def with_axes(self, op_type, x, axes, since, **attributes):
        operator = getattr(self, op_type)
        return (
            operator(x, self.fixed(axes), **attributes) if self.opset >= since else operator(x, axes=axes, **attributes)
        )


def _window(g, rank, *, dilates):
    kernel = [g.size(1, 3) for _ in range(rank)]
    settings = {"kernel_shape": kernel, "strides": [g.size(1, size) for size in kernel]}
    if mode := g.pick(None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID"):
        return settings | {"auto_pad": mode}
    settings |= {"dilations": [g.size(1, 2) for _ in kernel]} if dilates else {}
    return settings | {"pads": [g.size(0, size - 1) for size in kernel * 2]}


def convolution(g):
    rank, groups, depth, width = g.pick(1, 2, 2, 3), g.pick(1, 1, 2), g.size(1, 3), g.size(1, 3)
    x, window = (
        g.data(g.size(1, 2), groups * depth, *(g.size(5, 8) for _ in range(rank))),
        _window(g, rank, dilates=True),
    )
    bias = [g.operand(g.normal(groups * width))] * g.size(0, 1)
    if rank == 3 or g.pick(True, False):
        return g.Conv(
            x, g.operand(g.normal(groups * width, depth, *window["kernel_shape"])), *bias, group=groups, **window
        )
    window["output_padding"] = [g.size(0, stride - 1) * ("pads" in window) for stride in window["strides"]]
    weight = g.operand(g.normal(groups * depth, width, *window["kernel_shape"]))
    return g.ConvTranspose(x, weight, *bias, group=groups, **window)


def pool(g):
    rank, kind = g.pick(1, 2, 2, 3), g.pick("MaxPool", "AveragePool")
    window = _window(g, rank, dilates=kind == "MaxPool")
    window |= {"ceil_mode": g.size(0, 1)} if "pads" in window else {}
    window |= {"count_include_pad": g.size(0, 1)} if kind == "AveragePool" else {}
    return getattr(g, kind)(g.data(1, 2, *(g.size(5, 8) for _ in range(rank))), **window)


def product(g):
    rows, depth, columns = g.shape(3)
    if g.pick(True, False):
        flips = g.size(0, 1), g.size(0, 1)
        a, b = g.normal(*(rows, depth)[:: -1 if flips[0] else 1]), g.normal(*(depth, columns)[:: -1 if flips[1] else 1])
        addend = g.operand(g.normal(*g.pick((), (columns,), (rows, 1), (rows, columns))))
        operands = g.pick(lambda: (g.fed(a), g.operand(b)), lambda: (g.fixed(a), g.fed(b)))()
        return g.Gemm(
            *operands, addend, transA=flips[0], transB=flips[1], alpha=g.pick(1.0, 0.5), beta=g.pick(1.0, 2.0)
        )
    a, b = (
        g.normal(*g.pick((), (rows,), (2, rows), (2, 1, rows)), depth),
        g.normal(*g.pick((), (), (2,)), depth, columns),
    )
    y = g.MatMul(*g.pick(lambda: (g.fed(a), g.operand(b)), lambda: (g.fixed(a), g.fed(b)))())
    z = g.Relu(g.Add(*(y, g.operand(g.normal(*g.pick((), (columns,)))))[:: g.pick(1, -1)]))
    return g.pick(z, [z, y])


def norm(g):
    shape = g.shape(g.size(3, 4), low=2)
    x, kind = g.data(*shape), g.pick("BatchNormalization", "InstanceNormalization", "LayerNormalization")
    if kind == "LayerNormalization" and g.opset >= 17:
        axis = g.axis(len(shape))
        return g.LayerNormalization(x, *(g.operand(g.normal(*shape[axis:])) for _ in range(g.size(1, 2))), axis=axis)
    parameters = [g.operand(np.abs(g.normal(shape[1])) + 0.5) for _ in range(4 if kind == "BatchNormalization" else 2)]
    return (g.BatchNormalization if len(parameters) == 4 else g.InstanceNormalization)(x, *parameters, epsilon=0.01)


def reduction(g):
    shape, keepdims = g.shape(), g.size(0, 1)
    x, kind = g.data(*shape), g.pick("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare")
    return g.pick(
        lambda: g.with_axes(f"Reduce{kind}", x, g.axes(len(shape)), 13 if kind == "Sum" else 18, keepdims=keepdims),
        lambda: getattr(g, f"Reduce{kind}")(x, keepdims=keepdims),
        lambda: g.pick(g.Softmax, g.LogSoftmax)(x, axis=g.axis(len(shape))),
        lambda: g.pick(g.ArgMax, g.ArgMin)(x, axis=g.axis(len(shape)), keepdims=keepdims),
        lambda: g.TopK(x, g.fixed([1]), axis=g.axis(len(shape)), outputs=2),
    )()


def indexing(g):
    shape = g.shape(low=2)
    x, axis = g.data(*shape), g.axis(len(shape))

    def indices(*sizes):
        return g.operand(np.asarray(g.random.integers(-shape[axis] if g.opset >= 11 else 0, shape[axis], sizes)))

    if g.opset < 11:
        return g.Gather(x, indices(*g.shape(g.size(0, 2))), axis=axis)
    rows = g.random.permutation(shape[0])[:2, None] - g.pick(0, shape[0])
    return g.pick(
        lambda: g.Gather(x, indices(*g.shape(g.size(0, 2))), axis=axis),
        lambda: g.GatherElements(x, indices(*shape), axis=axis),
        lambda: g.GatherND(x, g.operand(rows)),
        lambda: g.ScatterND(x, g.fixed(rows), g.data(2, *shape[1:])),
        lambda: g.OneHot(g.fed(g.random.integers(-4, 4, shape)), g.fixed(4), g.fixed([0.5, 2.0]), axis=axis),
        lambda: g.CumSum(x, g.fixed(axis), exclusive=g.size(0, 1), reverse=g.size(0, 1)),
    )()


def moving(g):
    shape = g.shape(low=3)
    x, rank, axis = g.data(*shape), len(shape), g.axis(len(shape))
    ends = g.pick((1, 99, 1), (-2, 99, 2), (-1, -99, -1), (99, 0, -2), (0, -1, 1))
    pads, mode = [g.size(0, 2) for _ in shape * 2], g.pick("constant", "edge", "reflect")
    parts = [1, shape[axis] - 1]
    return g.pick(
        lambda: g.Slice(x, *(g.fixed([value]) for value in (*ends[:2], axis, ends[2]))),
        lambda: g.Pad(x, g.fixed(pads), mode=mode) if g.opset >= 11 else g.Pad(x, pads=pads, mode=mode),
        lambda: g.with_axes("Squeeze", g.with_axes("Unsqueeze", x, [0, 1], 13), [g.size(0, 1)], 13),
        lambda: g.Transpose(x, perm=g.random.permutation(rank).tolist()),
        lambda: g.Concat(x, g.operand(g.normal(*shape)), axis=axis),
        lambda: (
            g.Split(x, g.fixed(parts), axis=axis, outputs=2)
            if g.opset >= 13
            else g.Split(x, split=parts, axis=axis, outputs=2)
        ),
        lambda: g.Flatten(x, axis=axis),
        lambda: g.Reshape(x, g.Concat(g.Gather(g.Shape(x), [0]), g.fixed([-1]), axis=0)),
        lambda: g.Tile(x, g.fixed(g.shape(rank))),
        lambda: g.Expand(x, g.fixed([2, *[1] * rank])),
    )()


def elementwise(g):
    shape = g.shape()
    values = g.normal(*shape) * 3
    # The activations that importers put together from simpler ones must keep NaN.
    kind = g.pick("LeakyRelu", "PRelu", "Elu", "Selu", "HardSigmoid", "Sign", "Add", "Sub", "Mul", "Div", "Min", "Less")
    values.flat[: g.size(0, 3)] = [np.nan, np.inf, -np.inf]
    operands = [g.fed(values)]
    if kind in ("PRelu", "Add", "Sub", "Mul", "Div", "Less"):
        operands.append(g.operand(g.normal(*shape[g.size(0, len(shape)) :])))
    return getattr(g, kind)(
        *operands, **({"alpha": g.pick(0.3, 1.5)} if kind in ("LeakyRelu", "Elu", "HardSigmoid") else {})
    )


def resize(g):
    shape = [1, 2, g.pick(2, 4, 6), g.pick(4, 8)]
    x, scales = g.data(*shape), [1, 1, g.pick(0.5, 1, 2, 3), g.pick(0.5, 1.5, 2)]
    if g.opset < 11:
        return g.Resize(x, g.fixed(np.float32(scales)), mode=g.pick("nearest", "linear"))
    settings = {
        "mode": g.pick("nearest", "linear", "cubic"),
        "nearest_mode": g.pick("round_prefer_floor", "floor", "ceil"),
    }
    settings["coordinate_transformation_mode"] = g.pick("half_pixel", "asymmetric", "align_corners")
    empty = g.fixed(np.zeros(0)) if g.opset < 13 else ""
    wanted = g.pick(
        lambda: [g.fixed(np.float32(scales))], lambda: [empty, g.fixed(np.multiply(shape, scales).astype(int))]
    )()
    return g.Resize(x, empty, *wanted, **settings)


def recurrent(g):
    kind, direction = g.pick("LSTM", "GRU", "RNN"), g.pick("forward", "reverse", "bidirectional")
    (steps, batch, width, size), count = g.shape(4), 2 if direction == "bidirectional" else 1
    rows = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * size

    def maybe(array):
        return g.pick(lambda: "", lambda: g.operand(array))()

    inputs = [g.data(steps, batch, width), *(g.fixed(g.normal(count, rows, n) / 2) for n in (width, size))]
    inputs += [maybe(g.normal(count, 2 * rows)), maybe(g.random.integers(1, steps + 1, batch, np.int32))]
    inputs += [maybe(g.normal(count, batch, size)) for _ in range(2 if kind == "LSTM" else 1)]
    inputs += [g.fixed(g.normal(count, 3 * size))] if kind == "LSTM" and not g.size(0, 3) else []
    settings = {"linear_before_reset": g.size(0, 1)} if kind == "GRU" else {}
    return getattr(g, kind)(
        *inputs, hidden_size=size, direction=direction, outputs=3 if kind == "LSTM" else 2, **settings
    )


def einsum(g):
    if g.opset < 12:
        a, b = g.random.integers(0, 256, (3, 300), np.uint8), g.random.integers(0, 256, (300, 2), np.uint8)
        return g.MatMulInteger(g.fed(a), g.operand(b), g.operand(np.uint8(g.size(0, 255))), g.fixed(np.uint8(7)))
    equation = g.pick("ij,jk", "bqc,bchw->bqhw", "...ij,...kj->...ik", "ij,k->ki", "ijk->kj", "ij,jk,kl->li", "i,i")
    sizes = {letter: g.size() for letter in sorted(set(equation))}
    return g.Einsum(
        *(g.data(*map(sizes.get, term)) for term in equation.partition("->")[0].replace("...", ".").split(",")),
        equation=equation,
    )


def chain(g):
    """Makes a graph in which tensors are read more than once, as fusions and overwriting must allow for."""
    tensors = [g.data(1, 8, 6, 6)]
    for _ in range(g.size(3, 9)):
        x, other = tensors[-1], g.pick(*tensors)
        steps = (
            lambda x=x: g.Conv(x, g.fixed(g.normal(8, 8, 3, 3) / 8), pads=[1] * 4),
            lambda x=x: g.Add(g.MatMul(x, g.fixed(g.normal(6, 6) / 2)), g.fixed(g.normal(6))),
            lambda x=x: g.Relu(x),
            lambda x=x: g.pick(g.Tanh, g.Sigmoid, g.Identity)(x),
            lambda x=x, other=other: g.pick(g.Add, g.Sub, g.Mul)(x, other),
            lambda x=x: g.Transpose(x, perm=[0, 1, 3, 2]),
            lambda x=x: g.Softmax(x, axis=3),
            lambda x=x: g.Mul(x, g.GlobalAveragePool(x)),
        )
        tensors.append(g.pick(*steps)())
    return [*dict.fromkeys([tensors[-1], g.pick(*tensors[1:])])]


FAMILIES = [
    convolution,
    pool,
    product,
    norm,
    reduction,
    indexing,
    moving,
    elementwise,
    resize,
    recurrent,
    einsum,
    chain,
]


def random_model(seed):
    """Returns a model and its inputs."""
    g = RandomModel(seed)
    made = FAMILIES[seed % len(FAMILIES)](g)
    g.output(*([made] if isinstance(made, str) else made))
    return g.model(), g.values
