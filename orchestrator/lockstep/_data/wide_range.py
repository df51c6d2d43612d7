"""Chooses the spread of the wide input set, and of the set of large values."""

import numpy as np
import onnx

from lockstep._onnx.graph import Graph, attribute
from lockstep._onnx.model import ModelInput
from lockstep._onnx.value_flow import MOVES, downstream, numbers, value_readers

# The first layer sees this standard deviation. It passes the bends of ReLU6 and HardSwish, and Exp stays finite.
_SPREAD = 10.0
# In float16, the sum of a few thousand squares must stay finite too.
_HALF_SPREAD = 4.0
# This many steps of a quantized input are one standard deviation, so that few values saturate.
_QUANTIZED_SPREAD = 64.0
_LEAST, _MOST, _MOST_IN_HALF = 2.0, 1e6, 4096.0
# Exp overflows from 11.1 in float16, from 88.7 in float32, and from 709.8 in float64.
_LARGE_SPREADS = {"float16": 16.0, "float32": 1000.0, "float64": 10_000.0}


def _gain(graph: Graph, node: onnx.NodeProto, name: str) -> float | None:
    """Returns the most by which a node scales a tensor, or None if it does more than move, shift and scale it."""
    kind, position = node.op_type, [*node.input].index(name)
    if (kind in MOVES and position == 0) or kind in ("Concat", "Neg"):
        return 1.0
    if kind not in ("Add", "Sub", "Mul", "Div") or (kind, position) == ("Div", 1) or len(node.input) != 2:
        return None
    if (constants := numbers(graph, node.input[1 - position])) is None:
        return None
    if kind in ("Add", "Sub"):
        return 1.0
    sizes = np.abs(constants[np.isfinite(constants) & (constants != 0)])
    return None if not sizes.size else float(sizes.max() if kind == "Mul" else 1 / sizes.min())


def wide_spread(graph: Graph, spec: ModelInput) -> float:
    casts = (attribute(node, "to", 0) for node in graph.nodes_of("Cast"))
    is_half = spec.dtype == "float16" or onnx.TensorProto.FLOAT16 in casts
    return _spread(graph, spec, _HALF_SPREAD if is_half else _SPREAD, is_half=is_half)


def large_spread(graph: Graph, spec: ModelInput, *, has_half: bool) -> float:
    """`has_half` says whether any model of the case computes in float16, and would overflow however it is run."""
    return _spread(graph, spec, _LARGE_SPREADS["float16" if has_half else spec.dtype], is_half=has_half)


def _spread(graph: Graph, spec: ModelInput, usual: float, *, is_half: bool) -> float:
    """Returns an input's standard deviation. It makes up for a first scaling, such as a division by 255."""
    spreads: dict[str, float] = {}

    def wanted_by(node: onnx.NodeProto, name: str) -> float:
        if gain := _gain(graph, node, name):
            return min((spreads.get(output, usual) for output in node.output), default=usual) / gain
        steps = numbers(graph, "".join(node.input[1:2])) if node.op_type == "QuantizeLinear" else None
        return usual if steps is None else _QUANTIZED_SPREAD * float(steps.max())

    for name in downstream(graph, spec.name):
        spreads[name] = min((wanted_by(node, name) for node in value_readers(graph, name)), default=usual)
    return min(max(_LEAST, spreads[spec.name]), _MOST_IN_HALF if is_half else _MOST)
