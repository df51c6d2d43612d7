"""Holds the rules for float operators. A rule returns None to leave its operator to TVM.

float16 operators compute in float32 and round each result. TVM would add up a product in float16, which is slow on a
CPU and loses most digits of a long sum.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax

from lockstep_services.engines.tvm_lockstep.compat import dtype_of, integers, known_shape, number_in, operator_name
from lockstep_services.engines.tvm_lockstep.frontend.folding import folded, slice_bounds
from lockstep_services.engines.tvm_lockstep.frontend.reader import Expr, Reader, Rule
from lockstep_services.engines.tvm_lockstep.graph.builder import Graph, Operand
from lockstep_services.engines.tvm_lockstep.graph.nodes import Node
from lockstep_services.engines.tvm_lockstep.graph.sizes import is_fixed, is_surely_within
from lockstep_services.engines.tvm_lockstep.graph.views import Shape, Span

RULES: dict[str, Rule] = {"constants": folded}
_FLOATS = ("float32", "float16")


def is_float(expr: Expr) -> bool:
    return dtype_of(expr) in _FLOATS and known_shape(expr) is not None


def shape_of(expr: Expr) -> Shape:
    shape = known_shape(expr)
    assert shape is not None, "rules run on tensors of known shape only"
    return shape


def rule(*names: str, operands: slice = slice(None), is_exact: bool = False) -> Callable[[Rule], Rule]:
    """Registers a rule for calls whose `operands` are floats. An exact one only moves or selects values."""

    def register(function: Rule) -> Rule:
        def checked(reader: Reader, call: Expr) -> Node | None:
            is_known = dtype_of(call) in (*_FLOATS, "bool") and all(map(is_float, list(call.args)[operands]))
            node = function(reader, call) if is_known else None
            return (
                reader.graph.apply("to_half", node) if node and not is_exact and dtype_of(call) == "float16" else node
            )

        RULES.update(dict.fromkeys(names, checked))
        return function

    return register


FIRST, NONE = slice(1), slice(0)


def _axes(x: Node, axes: Sequence[int] | None) -> list[int]:
    return sorted({axis % len(x.shape) for axis in integers(range(len(x.shape)) if axes is None else axes)})


def _gelu(g: Graph, x: Node) -> Node:
    half = g.apply("add", g.apply("multiply", g.apply("erf", g.apply("multiply", x, math.sqrt(0.5))), 0.5), 0.5)
    return g.apply("multiply", x, half)


def _gelu_tanh(g: Graph, x: Node) -> Node:
    factor = 2 * math.sqrt(2 / math.pi)
    slope = g.apply("add", g.apply("multiply", g.apply("multiply", x, x), 0.044715 * factor), factor)
    return g.apply("multiply", x, g.apply("sigmoid", g.apply("multiply", x, slope)))


def _power(g: Graph, x: Node, y: Node) -> Node:
    exponent = y.attribute.item() if y.op == "constant" and y.size == 1 and len(y.shape) <= len(x.shape) else None
    if exponent in (2, 3):
        return functools.reduce(functools.partial(g.apply, "multiply"), [x] * int(exponent))
    return g.apply("power", x, y)


def _leaky(g: Graph, x: Node, slope: Operand) -> Node:
    return g.apply("where", g.apply("less", x, 0), g.apply("multiply", x, slope), x)


_SAME_NAMES = ("add", "subtract", "multiply", "divide", "sqrt", "exp", "log", "sin", "cos", "sigmoid", "tanh", "erf")
_COMPOSED: dict[str, Callable[..., Node]] = {
    "power": _power,
    "square": lambda g, x: g.apply("multiply", x, x),
    "rsqrt": lambda g, x: g.apply("divide", 1, g.apply("sqrt", x)),
    "nn.gelu": _gelu,
    "nn.gelu_tanh": _gelu_tanh,
    "nn.silu": lambda g, x: g.apply("multiply", x, g.apply("sigmoid", x)),
}
_EXACT_SAME_NAMES = ("abs", "negative", "maximum", "minimum", "floor", "ceil", "less", "equal", "isnan")
_EXACT_COMPOSED: dict[str, Callable[..., Node]] = {
    "nn.relu": lambda g, x: g.apply("maximum", x, 0),
    "greater": lambda g, x, y: g.apply("less", y, x),
}


@rule(*_SAME_NAMES, *_COMPOSED)
@rule(*_EXACT_SAME_NAMES, *_EXACT_COMPOSED, is_exact=True)
def _pointwise(reader: Reader, call: Expr) -> Node:
    name, operands = operator_name(call), [*map(reader.tensor, call.args)]
    composed = (_COMPOSED | _EXACT_COMPOSED).get(name)
    return composed(reader.graph, *operands) if composed else reader.graph.apply(name, *operands)


@rule("nn.leakyrelu")
def _leaky_relu(reader: Reader, call: Expr) -> Node:
    return _leaky(reader.graph, reader.tensor(call.args[0]), float(call.attrs.alpha))


@rule("nn.prelu")
def _prelu(reader: Reader, call: Expr) -> Node:
    x, slope = map(reader.tensor, call.args)
    trailing = len(x.shape) - 1 - int(call.attrs.axis) % len(x.shape)
    return _leaky(reader.graph, x, reader.graph.reshape(slope, (slope.size, *[1] * trailing)))


@rule("clip", operands=FIRST)
def _clip(reader: Reader, call: Expr) -> Node | None:
    low, high = map(number_in, list(call.args)[1:])
    if low is None or high is None:
        return None
    return reader.graph.apply("maximum", reader.graph.apply("minimum", reader.tensor(call.args[0]), high), low)


@rule("call_tir", operands=NONE, is_exact=True)
def _lowered_bound(reader: Reader, call: Expr) -> Node | None:
    """Takes back the two halves of Clip, which the importer lowers itself."""
    name, operands = re.fullmatch(r"(maximum|minimum)[0-9]*", call.args[0].name_hint), list(call.args[1].fields)
    is_known = name and len(operands) == 2 and all(map(is_float, operands))
    return reader.graph.apply(name[1], *map(reader.tensor, operands)) if name and is_known else None


@rule("where", operands=slice(1, None), is_exact=True)
def _where(reader: Reader, call: Expr) -> Node | None:
    is_known = known_shape(call.args[0]) is not None
    return reader.graph.apply("where", *map(reader.tensor, call.args)) if is_known else None


@rule("astype", is_exact=True)
def _cast(reader: Reader, call: Expr) -> Node | None:
    x, types = reader.tensor(call.args[0]), (dtype_of(call.args[0]), dtype_of(call))
    return None if types[1] == "bool" else reader.graph.apply("to_half", x) if types == _FLOATS else x


def _mean(g: Graph, x: Node, axes: list[int]) -> Node:
    return g.apply("divide", g.along("reduce_sum", x, axes), math.prod(x.shape[axis] for axis in axes))


def _centred(g: Graph, x: Node, axes: list[int]) -> tuple[Node, Node]:
    """Returns the values less their mean, and their variance."""
    centred = g.apply("subtract", x, _mean(g, x, axes))
    return centred, _mean(g, g.apply("multiply", centred, centred), axes)


def _over_root(g: Graph, x: Node, square: Node, epsilon: float) -> Node:
    return g.apply("multiply", x, g.apply("divide", 1, g.apply("sqrt", g.apply("add", square, epsilon))))


@rule("sum", "mean", "variance", "max", "min")
def _reduction(reader: Reader, call: Expr) -> Node | None:
    graph, name, x = reader.graph, operator_name(call), reader.tensor(call.args[0])
    if not (axes := _axes(x, call.attrs.axis)):
        return None
    if name in ("mean", "variance"):
        return graph.reshape(_mean(graph, x, axes) if name == "mean" else _centred(graph, x, axes)[1], shape_of(call))
    return graph.reshape(graph.along(f"reduce_{name}", x, axes), shape_of(call))


@rule("nn.adaptive_avg_pool1d", "nn.adaptive_avg_pool2d", "nn.adaptive_avg_pool3d")
def _global_pool(reader: Reader, call: Expr) -> Node | None:
    x = reader.tensor(call.args[0])
    is_global = str(call.attrs.layout).startswith("NC") and math.prod(shape_of(call)[2:]) == 1
    return _mean(reader.graph, x, list(range(2, len(x.shape)))) if is_global else None


@rule("nn.softmax")
def _softmax(reader: Reader, call: Expr) -> Node | None:
    x = reader.tensor(call.args[0])
    return reader.graph.along("softmax", x, _axes(x, [call.attrs.axis])) if x.shape else None


@rule("nn.log_softmax")
def _log_softmax(reader: Reader, call: Expr) -> Node | None:
    graph, x = reader.graph, reader.tensor(call.args[0])
    if not x.shape:
        return None
    shifted = graph.apply("subtract", x, graph.along("reduce_max", x, axes := _axes(x, [call.attrs.axis])))
    total = graph.along("reduce_sum", graph.apply("small_exp", shifted), axes)
    return graph.apply("subtract", shifted, graph.apply("log", total))


@rule("nn.layer_norm", "nn.rms_norm")
def _norm(reader: Reader, call: Expr) -> Node | None:
    graph, (x, *weights) = reader.graph, map(reader.tensor, call.args)
    axes, is_rms = _axes(x, call.attrs.axes), operator_name(call) == "nn.rms_norm"
    is_trailing = axes == list(range(len(x.shape) - len(axes), len(x.shape)))
    if not axes or not is_trailing or any(one.shape != x.shape[axes[0] :] for one in weights):
        return None
    if not (is_rms or (call.attrs.center and call.attrs.scale)):
        return None
    x, square = (x, _mean(graph, graph.apply("multiply", x, x), axes)) if is_rms else _centred(graph, x, axes)
    scaled = graph.apply("multiply", _over_root(graph, x, square, float(call.attrs.epsilon)), weights[0])
    return scaled if is_rms else graph.apply("add", scaled, weights[1])


@rule("reshape", "expand_dims", "squeeze", "flatten", operands=FIRST, is_exact=True)
def _reshape(reader: Reader, call: Expr) -> Node:
    return reader.graph.reshape(reader.tensor(call.args[0]), shape_of(call))


@rule("permute_dims", is_exact=True)
def _permute(reader: Reader, call: Expr) -> Node:
    x = reader.tensor(call.args[0])
    axes = integers(range(len(x.shape))[::-1] if call.attrs.axes is None else call.attrs.axes)
    return reader.graph.permute(x, [axis % len(x.shape) for axis in axes])


@rule("broadcast_to", operands=FIRST, is_exact=True)
def _broadcast(reader: Reader, call: Expr) -> Node:
    return reader.graph.broadcast(reader.tensor(call.args[0]), shape_of(call))


@rule("concat", operands=NONE, is_exact=True)
def _concat(reader: Reader, call: Expr) -> Node | None:
    parts = reader.definition(call.args[0])
    if not isinstance(parts, relax.Tuple) or call.attrs.axis is None or not all(map(is_float, parts.fields)):
        return None
    return reader.graph.concat([*map(reader.tensor, parts.fields)], int(call.attrs.axis) % len(shape_of(call)))


@rule("strided_slice", operands=FIRST, is_exact=True)
def _slice(reader: Reader, call: Expr) -> Node | None:
    x = reader.tensor(call.args[0])
    for axis, start, end, *step in slice_bounds(reader, call):
        if None in (axis, start, end, *step):
            return None
        size, count = x.shape[axis], shape_of(call)[axis]
        if is_fixed(size, start, end):
            taken = range(size)[slice(start, end, *step)]
            start, count = taken.start, len(taken)
        elif not call.attrs.assume_inbound or (is_fixed(start) and start < 0):
            return None
        x = reader.graph.slice(x, axis % len(x.shape), Span(start, count, *step))
    return x if x.shape == shape_of(call) else None


@rule("take", operands=FIRST, is_exact=True)
def _take(reader: Reader, call: Expr) -> Node | None:
    graph, x, indices = reader.graph, reader.tensor(call.args[0]), reader.values(call.args[1])
    if call.attrs.axis is None:
        return None
    axis = int(call.attrs.axis) % len(x.shape)
    if indices is None:
        return _lookup(reader, call, x) if x.op == "constant" and axis == 0 and len(x.shape) > 1 else None
    if indices.size != 1 or (index := int(indices.item())) < 0 or not is_surely_within(index + 1, x.shape[axis]):
        return None
    return graph.reshape(graph.slice(x, axis, Span(index, 1)), shape_of(call))


def _lookup(reader: Reader, call: Expr, table: Node) -> Node | None:
    if known_shape(call.args[1]) is None or str(getattr(call.attrs, "mode", "fast")) != "fast":
        return None
    # TVM takes each row's number from a list of them, since that gets the usual check of the indices.
    graph, numbers = reader.graph, relax.const(np.arange(table.shape[0], dtype=np.int32))
    rows = reader.by_tvm(lambda x: relax.op.take(numbers, x, 0), reader.node(call.args[1]), dtype="int32")
    table = graph.reshape(table, (table.shape[0], math.prod(table.shape[1:])))
    return graph.reshape(graph.new("lookup", [table, rows], (*rows.shape, table.shape[1])), shape_of(call))


def _part_of_split(reader: Reader, item: Expr) -> Node | None:
    call = reader.definition(item.tuple_value)
    if isinstance(call, relax.Tuple):
        return reader.tensor(call.fields[item.index]) if is_float(call.fields[item.index]) else None
    if operator_name(call) != "split" or not is_float(call.args[0]):
        return None
    x, cuts = reader.tensor(call.args[0]), call.attrs.indices_or_sections
    axis = int(call.attrs.axis) % len(x.shape)
    if not is_fixed(x.shape[axis]):
        return None
    is_even = not hasattr(cuts, "__len__")
    start = item.index * math.ceil(x.shape[axis] / int(cuts)) if is_even else [0, *integers(cuts)][item.index]
    taken = Span(start, shape_of(item)[axis])
    return reader.graph.slice(x, axis, taken) if start >= 0 and taken.stop <= x.shape[axis] else None


RULES["tuple_item"] = _part_of_split
