"""Draws the groups of nodes that optimisers look for, and near misses that they must leave alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lockstep._fuzz.builder import Builder
from lockstep._fuzz.nodes import add_node, image_shape, unfit_as_invalid
from lockstep._fuzz.rules.shapes import divisors

_ACTIVATIONS = ("Relu", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Elu", "Gelu")
_ARITHMETIC = ("Add", "Add", "Mul", "Sub", "Div")
_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax")
_POOLS = ("MaxPool", "AveragePool")
_MOVES = ("Transpose", "Reshape", "Slice", "Concat", "Split", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Gather")
# Each step is one of some operators, and reads the result of the step before it.
_CHAINS: tuple[tuple[tuple[str, ...], ...], ...] = (
    (("Conv", "ConvTranspose"), ("BatchNormalization", *_ARITHMETIC), _ACTIVATIONS),
    (("Conv",), _ACTIVATIONS, (*_POOLS, "Conv", "Resize", "GlobalAveragePool")),
    (("Pad",), ("Conv", *_POOLS)),
    (("BatchNormalization", "Mul", "Add"), ("Conv",)),
    (("MatMul", "Gemm"), (*_ARITHMETIC, "BatchNormalization"), (*_ACTIVATIONS, "Softmax", "LayerNormalization")),
    (("Transpose", "Mul", "Div", "Cast", "Reshape"), ("MatMul", "Gemm"), ("Transpose", "Mul", "Reshape")),
    (
        ("Transpose",),
        (*_ARITHMETIC, *_REDUCTIONS, "Softmax", "Pad", "Slice", "Concat", "ArgMax", "Tile"),
        ("Transpose",),
    ),
    (_MOVES, _MOVES, _MOVES),
    (_ARITHMETIC, _ARITHMETIC, _ARITHMETIC),
    (("Relu", "Clip", "Max", "Min"), ("Clip", "Relu", "Min", "Max", "QuantizeLinear")),
    (("Cast",), ("Cast", "Equal", "Add"), ("Cast", "Not", "Where")),
    (_REDUCTIONS, (*_REDUCTIONS, *_MOVES)),
    (("Exp", "Softmax", "Sigmoid", "Abs", "Pow", "Neg"), ("Log", "Sqrt", "Pow", "Neg", "Reciprocal", *_REDUCTIONS)),
    (("Greater", "Less", "Equal"), ("Not", "And", "Where"), ("Where", "Cast")),
)


class _Writer:
    def __init__(self, graph: Builder) -> None:
        self.graph, self.pick, self.chance = graph, graph.pick, graph.chance

    def __call__(self, op_type: str, *operands: str | float, **given: Any) -> str:
        """Adds a node. A number among the operands becomes a constant."""
        dtype = self.graph.values[[one for one in operands if isinstance(one, str) and one][-1]].dtype
        names = [x if isinstance(x, str) else self.graph.leaf(np.array(x, dtype), is_constant=True) for x in operands]
        if op_type in ("Add", "Mul") and self.chance(0.3):
            names.reverse()
        return add_node(self.graph, op_type, names, given, is_plain=True)[0]

    def near(self, number: float) -> float:
        return number * self.pick(1.05, 2, -1) if self.graph.awkward_chance(0.08) else number

    def shape(self, name: str) -> list[int]:
        return [*self.graph.values[name].shape]

    def new(self, *shape: int, like: str = "", is_constant: bool = False) -> str:
        graph = self.graph
        dtype = graph.values[like].dtype.name if like else graph.dtype(["float32", "float16"])
        return graph.tensor(shape, dtype, "plain" if is_constant else graph.kind(), is_constant=is_constant)

    def start(self, *ranks: int, is_image: bool = False) -> str:
        graph, rank = self.graph, self.pick(*ranks)
        made = [x for x in graph.made() if graph.values[x].ndim in ranks and graph.values[x].dtype.kind == "f"]
        if made and graph.values[made[-1]].size and self.chance(0.7):
            return made[-1]
        return self.new(*(image_shape(graph, rank) if is_image else graph.shape(rank)))


def _chain(write: _Writer) -> None:
    operands: list[str] = []
    for choices in write.pick(*_CHAINS):
        operands = [*add_node(write.graph, write.pick(*choices), operands, is_plain=write.chance(0.5))[:1]]


def _activation(write: _Writer, x: str = "") -> str:
    x, near = x or write.start(1, 2, 3, 4), write.near
    match write.pick("gelu", "tanh gelu", "swish", "hard swish", "mish", "leaky", "plain", "plain", "plain"):
        case "gelu":
            gate = write("Add", write("Erf", write("Div", x, near(2**0.5))), near(1))
            return write("Mul", write("Mul", x, gate), near(0.5))
        case "tanh gelu":
            inner = write("Add", x, write("Mul", write("Pow", x, 3), near(0.044715)))
            gate = write("Add", write("Tanh", write("Mul", inner, near(0.7978845608))), near(1))
            return write("Mul", write("Mul", x, near(0.5)), gate)
        case "swish":
            return write("Mul", x, write("Sigmoid", write("Mul", x, near(1.702)) if write.chance(0.3) else x))
        case "hard swish":
            return write("Div", write("Mul", x, write("Clip", write("Add", x, near(3)), min=0.0, max=6.0)), near(6))
        case "mish":
            return write("Mul", x, write("Tanh", write("Softplus", x)))
        case "leaky":
            return write("Max", x, write("Mul", x, write.pick(0.1, 0.2, 1.5, -0.5)))
    return write(write.pick("Relu", "Relu", "Sigmoid", "Tanh", "LeakyRelu"), x)


def _norm(write: _Writer) -> None:
    x = write.start(2, 3, 3, 4)
    rank = len(write.shape(x))
    axes = write.pick([rank - 1], [rank - 1], [rank - 1], [1], [rank - 2, rank - 1])
    centred = write("Sub", x, write("ReduceMean", x, axes=axes)) if write.chance(0.7) else x
    squares = write("Pow", centred, 2) if write.chance(0.7) else write("Mul", centred, centred)
    spread = write("Sqrt", write("Add", write("ReduceMean", squares, axes=axes), write.pick(1e-5, 1e-3, 0.1)))
    y = write("Div", centred, spread) if write.chance(0.7) else write("Mul", centred, write("Reciprocal", spread))
    for op_type in ("Mul", "Add")[: write.graph.integer(0, 2)]:
        y = write(op_type, y, write.new(write.shape(x)[-1], like=x, is_constant=True))


def _softmax(write: _Writer) -> None:
    x = write.start(2, 3, 4)
    axes = [write.graph.integer(0, len(write.shape(x)) - 1)]
    powers = write("Exp", write("Sub", x, write("ReduceMax", x, axes=axes)))
    write("Div", powers, write("ReduceSum", powers, axes=axes))


def _attention(write: _Writer) -> None:
    graph = write.graph
    batch, heads, depth = write.pick(1, 2), write.pick(1, 2, 3), graph.width()
    queries = graph.width()
    x = write.new(batch, queries, 8)
    other = write.pick(x, write.new(batch, graph.width(), 8, like=x))
    keys = write.shape(other)[1]

    def project(source: str, order: list[int]) -> str:
        y = write("MatMul", source, write.new(8, heads * depth, like=x, is_constant=True))
        return write("Transpose", write("Reshape", y, shape=[batch, -1, heads, depth]), perm=order)

    scores = write("MatMul", project(x, [0, 2, 1, 3]), project(other, [0, 2, 3, 1]))
    scores = write("Div", scores, 8 * depth**0.5) if write.chance(0.5) else write("Mul", scores, 0.1 * depth**-0.5)
    if mask := write.pick((), (batch, 1, 1, keys), (queries, keys), (batch, heads, queries, keys)):
        hidden = graph.tensor(mask, "bool", "sparse")
        scores = (
            write("Where", hidden, -50.0, scores)
            if write.chance(0.3)
            else write("Add", scores, write.new(*mask, like=x))
        )
    mixed = write("MatMul", write("Softmax", scores, axis=3), project(other, [0, 2, 1, 3]))
    write("Reshape", write("Transpose", mixed, perm=[0, 2, 1, 3]), shape=[batch, queries, heads * depth])


def _convolution(write: _Writer, x: str, side: int, filters: int, groups: int = 1) -> str:
    channels, rank = write.shape(x)[1], len(write.shape(x)) - 2
    weights = write.graph.random.standard_normal((filters, channels // groups, *[side] * rank))
    scaled = (weights / np.sqrt(weights[0].size)).astype(write.graph.values[x].dtype)
    operands = [x, write.graph.leaf(scaled, is_constant=True)]
    operands += [write.new(filters, like=x, is_constant=True)] * write.chance(0.6)
    window = {"kernel_shape": [side] * rank, "pads": [side // 2] * 2 * rank, "strides": [1] * rank}
    return write("Conv", *operands, group=groups, **window)


def _block(write: _Writer) -> None:
    """Draws a block of a convolutional network, whose result meets its input again."""
    x = write.start(3, 4, 4, 4, is_image=True)
    channels = write.shape(x)[1]
    y = _convolution(
        write, x, write.pick(1, 3, 3, 3, 5), channels, write.pick(1, 1, channels, write.pick(*divisors(channels)))
    )
    y = _activation(write, y) if write.chance(0.7) else y
    match write.pick("residual", "dense", "excited", "ratio"):
        case "residual":
            _activation(write, write("Add", y, x))
        case "dense":
            _convolution(write, write("Concat", x, y, axis=1), 1, write.graph.width())
        case "excited":
            write("Mul", y, write("Sigmoid", _convolution(write, write("GlobalAveragePool", y), 1, channels)))
        case "ratio":
            write("Div", y, write("Add", write("Abs", y), 1e-3))


def _computed_shape(write: _Writer) -> None:
    x = write.start(2, 3, 4)
    sizes = write("Shape", x)
    first = write("Unsqueeze", write("Gather", sizes, indices=write.graph.integer(0, 1)), axes=[0])
    rest = write.graph.leaf(np.array([-1]), is_constant=True)
    if write.chance(0.7):
        write("Reshape", x, write("Concat", *write.pick((first, rest), (rest, first)), axis=0))
    else:
        write("Add", x, write("Expand", write.new(1, like=x), sizes))


def _quantized(write: _Writer) -> None:
    graph, dtype = write.graph, write.pick("uint8", "int8")

    def constants(*arrays: Any) -> list[str]:
        return [graph.leaf(np.asarray(array), is_constant=True) for array in arrays]

    def pair(tensor: str) -> str:
        step = np.float32(max(np.abs(graph.values[tensor]).max(initial=0), 0.1) / write.pick(60, 120, 200))
        parameters = constants(step, np.array(write.pick(0, 3, 100), dtype))
        return write("DequantizeLinear", write("QuantizeLinear", tensor, *parameters), *parameters)

    def weights(axis: int, *shape: int) -> str:
        steps = graph.random.uniform(0.002, 0.01, shape[axis] if graph.opset >= 13 and write.chance(0.5) else ())
        codes = graph.random.integers(-127, 128, shape, np.int8)
        return write("DequantizeLinear", *constants(codes, np.float32(steps), np.zeros_like(steps, np.int8)), axis=axis)

    x = pair(graph.tensor(image_shape(graph, 4), "float32", graph.kind()))
    _, channels, _, width = write.shape(x)
    match op_type := write.pick("Conv", "Conv", "MatMul", "MatMul", "Add", "Mul", "Concat", "other", "other"):
        case "Conv":
            groups, side = write.pick(1, 1, channels), write.pick(1, 3)
            kernel = weights(0, graph.width() if groups == 1 else channels, channels // groups, side, side)
            y = write("Conv", x, kernel, group=groups, kernel_shape=[side] * 2)
        case "MatMul":
            y = write("MatMul", x, weights(1, width, graph.width()))
        case "other":
            y = write(
                write.pick(*_POOLS, "GlobalAveragePool", "Sigmoid", "Softmax", "LeakyRelu", "Transpose", "Pad"), x
            )
        case _:
            y = write(op_type, x, pair(write.new(*write.shape(x), like=x)))
    pair(write("Relu", y) if write.chance(0.3) else y)


_PATTERNS: tuple[Callable[[_Writer], object], ...] = (
    *[_chain] * 9,
    *[_block] * 3,
    *[_quantized] * 2,
    *[_activation] * 2,
    *[_norm, _softmax, _attention, _computed_shape],
)


def add_pattern(graph: Builder) -> None:
    """Raises Invalid if a node does not fit. Those before it stay."""
    with unfit_as_invalid():
        graph.pick(*_PATTERNS)(_Writer(graph))
