"""Finds the values of an input that keep Log, Sqrt, division and the like defined.

It works back from each such operator, through shape moves and simple arithmetic. Any other operator ends the search.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable

import numpy as np
import onnx

from lockstep._onnx.graph import Graph, attribute, dtype_name
from lockstep._onnx.intervals import ANY, NOT_NEGATIVE, NOT_ZERO, POSITIVE, Domain
from lockstep._onnx.model import Model, ModelInput
from lockstep._onnx.value_flow import MOVES, downstream, numbers, value_readers

# These are keyed by operator and by the position of its input.
_DOMAINS = {
    ("Log", 0): POSITIVE,
    ("Sqrt", 0): NOT_NEGATIVE,
    ("Reciprocal", 0): NOT_ZERO,
    ("Div", 1): NOT_ZERO,
    ("Mod", 1): NOT_ZERO,
    ("Acos", 0): Domain(-1, 1),
    ("Asin", 0): Domain(-1, 1),
    ("Atanh", 0): Domain(-1, 1, frozenset([-1, 1])),
    ("Acosh", 0): Domain(1),
    ("ReduceLogSum", 0): NOT_NEGATIVE,
    ("BatchNormalization", 4): NOT_NEGATIVE,
}
# These give the inputs for which an operator's result lies in a domain.
_UNARY: dict[str, Callable[[Domain], Domain]] = {
    "Neg": lambda after: after.before_line(-1, 0),
    "Abs": lambda after: after.before_even_power(1),
    "Relu": lambda after: after.before_clip(0, math.inf),
    "Exp": lambda after: after.before(np.log, 0),
    "Log": lambda after: after.before(np.exp),
    "Sqrt": lambda after: after.before(np.square, 0),
    "Tanh": lambda after: after.before(np.arctanh, -1, 1),
    "Sigmoid": lambda after: after.before(lambda y: np.log(y / (1 - y)), 0, 1),
    "Softplus": lambda after: after.before(lambda y: np.log(np.expm1(y)), 0),
    "Reciprocal": lambda after: _sign_only(after),
}
_SUMS = ("ReduceSum", "ReduceMean", "CumSum", "AveragePool", "GlobalAveragePool")
# A lower bound this near to zero comes from an epsilon.
_EPSILON = 1e-2


def _all_of(domains: Iterable[Domain]) -> Domain:
    return functools.reduce(operator.and_, domains, ANY)


def _sign_only(after: Domain) -> Domain:
    """Returns what the terms of a sum or a product need, if the result only must not be negative."""
    return NOT_NEGATIVE if -_EPSILON <= after.low <= 0 and after.high == math.inf else ANY


def _before_power(after: Domain, exponent: float) -> Domain:
    if exponent <= 0:
        return _sign_only(after) if exponent % 2 == 1 else ANY
    if exponent % 2 == 0:
        return after.before_even_power(exponent)
    least = -math.inf if exponent % 2 == 1 else 0
    return after.before(lambda y: np.sign(y) * abs(y) ** (1 / exponent), least)


def _before_arithmetic(after: Domain, kind: str, position: int, constant: float) -> Domain:
    match kind, position:
        case "Add" | "Sum", _:
            return after.before_line(1, constant)
        case "Sub", _:
            return after.before_line(-1, constant) if position else after.before_line(1, -constant)
        case "Mul", _:
            return after.before_line(constant, 0)
        case "Div", 0:
            return after.before_line(1 / constant, 0) if constant else ANY
        case "Div", 1:
            return _sign_only(after.before_line(constant, 0))
        case "Pow", 0:
            return _before_power(after, constant)
        case "Max", _:
            return after.before_clip(constant, math.inf)
        case "Min", _:
            return after.before_clip(-math.inf, constant)
    return ANY


class _Search:
    def __init__(self, model: Model, graph: Graph, spec: ModelInput) -> None:
        self._model, self._graph, self._spec = model, graph, spec
        self._order = downstream(graph, spec.name)
        self._reached = set(self._order)

    def domain(self) -> Domain:
        found, shown = dict[str, Domain](), set[str]()
        for name in self._order:
            # Only what can show in an output counts. A tensor in a subgraph is taken to show.
            nodes = [n for n in value_readers(self._graph, name) if shown.intersection(n.output) and not self._hides(n)]
            if nodes or name in self._model.outputs or name not in self._graph.makers:
                shown.add(name)
            found[name] = ANY
            for node in nodes:
                after = _all_of(found.get(output, ANY) for output in node.output)
                for position in (index for index, read in enumerate(node.input) if read == name):
                    for needed in (self._own(node, position), self._before(node, position, after)):
                        # Where two needs exclude each other, the first is met.
                        if not (found[name] & needed).is_empty:
                            found[name] &= needed
        return found[self._spec.name]

    def _hides(self, node: onnx.NodeProto) -> bool:
        """Says whether the model itself deals with invalid values here, as in Where(x > 0, Log(x), 0)."""
        return node.op_type == "Where" and node.input[0] in self._reached

    def _own(self, node: onnx.NodeProto, position: int) -> Domain:
        if (node.op_type, position) != ("Pow", 0):
            return _DOMAINS.get((node.op_type, position), ANY)
        if (exponents := numbers(self._graph, node.input[1])) is None:
            floats = (one.name for one in self._model.inputs if one.dtype.startswith("float"))
            return POSITIVE if any(node.input[1] in downstream(self._graph, name) for name in floats) else ANY
        return (NOT_NEGATIVE if (exponents % 1).any() else ANY) & (NOT_ZERO if (exponents < 0).any() else ANY)

    def _before(self, node: onnx.NodeProto, position: int, after: Domain) -> Domain:
        """Returns the values at one of a node's inputs that keep its result in a domain."""
        kind = node.op_type
        if after == ANY:
            return ANY
        if kind == "Cast" and not (target := dtype_name(attribute(node, "to", 0))).startswith(("float", "bfloat")):
            if target == "bool":
                return ANY
            is_cut_to_zero = self._spec.dtype.startswith("float") and 0 in after.poles
            return after & Domain(1) if is_cut_to_zero else after
        if (kind in MOVES and position == 0) or kind == "Concat" or (kind == "Where" and position):
            return after
        if kind in _UNARY:
            return _UNARY[kind](after)
        if kind in _SUMS and position == 0:
            return _sign_only(after)
        if kind == "Clip" and position == 0:
            least, most = self._limit(node, 1, "min", -math.inf), self._limit(node, 2, "max", math.inf)
            return ANY if least is None or most is None else after.before_clip(least, most)
        return self._before_binary(node, position, after) if len(node.input) == 2 else ANY

    def _before_binary(self, node: onnx.NodeProto, position: int, after: Domain) -> Domain:
        kind, own, other = node.op_type, node.input[position], node.input[1 - position]
        if own == other:
            return after.before_even_power(2) if kind == "Mul" else after.before_line(2, 0) if kind == "Add" else ANY
        if (constants := numbers(self._graph, other)) is not None:
            return _all_of(_before_arithmetic(after, kind, position, float(one)) for one in constants)
        are_inputs = {own, other} <= {one.name for one in self._model.inputs}
        return _sign_only(after) if are_inputs and kind in ("Add", "Mul", "Div") else ANY

    def _limit(self, node: onnx.NodeProto, position: int, name: str, default: float) -> float | None:
        if not "".join(node.input[position : position + 1]):
            return float(attribute(node, name, default))
        values = numbers(self._graph, node.input[position])
        return None if values is None else float(values[0])


def input_domain(model: Model, graph: Graph, spec: ModelInput) -> Domain:
    """Returns the valid values of an input. `graph` is the model's, without functions."""
    return _Search(model, graph, spec).domain()
