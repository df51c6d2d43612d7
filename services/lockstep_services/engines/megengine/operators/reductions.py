"""Translates the operators that work along axes: reductions, softmax, ranking and running sums."""

import math
from collections.abc import Callable, Sequence

import megengine.functional as F
import numpy as np

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engine_api.nodes import wrap_axes
from lockstep_services.engine_api.shapes import reduced_axes, softmax_axes
from lockstep_services.engines.megengine.layouts import unblocked
from lockstep_services.engines.megengine.node import Node, Tensor, constant, operator
from lockstep_services.engines.megengine.operators.elementwise import guarded, is_float, require_float, select
from lockstep_services.engines.megengine.operators.shapes import along, pad, take


def reduce_axes(reduce: Callable[..., Tensor], x: Tensor, axes: Sequence[int]) -> Tensor:
    """Reduces over `axes`, and keeps them with size 1."""
    for axis in sorted(axes, reverse=True):
        x = reduce(x, axis=axis, keepdims=True)
    return x


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = reduce_axes(F.max, x, axes)
    peak = select(F.isinf(peak), constant(0, x.dtype), peak)
    return F.log(reduce_axes(F.sum, F.exp(x - peak), axes)) + peak


_Reduction = Callable[[Tensor, Sequence[int]], Tensor]
_SUMS: dict[str, _Reduction] = {
    "ReduceSum": lambda x, axes: reduce_axes(F.sum, x, axes),
    "ReduceProd": lambda x, axes: reduce_axes(F.prod, x, axes),
    "ReduceSumSquare": lambda x, axes: reduce_axes(F.sum, x * x, axes),
    "ReduceL1": lambda x, axes: reduce_axes(F.sum, F.abs(x), axes),
}
_EXTREMES = {"ReduceMax": F.max, "ReduceMin": F.min}
_FLOAT_ONLY: dict[str, _Reduction] = {
    "ReduceMean": lambda x, axes: reduce_axes(F.mean, x, axes),
    # With nothing to add up, MegEngine's optimiser takes the root of a square for the value itself.
    "ReduceL2": lambda x, axes: F.abs(F.sqrt(reduce_axes(F.sum, x * x, axes))),
    "ReduceLogSum": lambda x, axes: F.log(reduce_axes(F.sum, x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _drop_axes(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    if node.attribute("keepdims", 1):
        return x
    return x.reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


@operator(*_SUMS, *_EXTREMES, *_FLOAT_ONLY, static=(1,))
def _reduce(node: Node) -> Tensor:
    x = node[0]
    axes = reduced_axes(node, x.ndim)
    if node.op_type in _SUMS:
        y = guarded(node, lambda operand: _SUMS[node.op_type](operand, axes), x)
    elif node.op_type in _EXTREMES:
        y = reduce_axes(_EXTREMES[node.op_type], x if is_float(x) else x.astype("int32"), axes)
    else:
        y = _FLOAT_ONLY[node.op_type](require_float(x), axes)
    return _drop_axes(node, y.astype(x.dtype), axes)


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Tensor:
    return reduce_axes(
        F.max if node.op_type == "GlobalMaxPool" else F.mean, require_float(node[0]), range(2, node[0].ndim)
    )


@operator("GlobalLpPool")
def _global_lp_pool(node: Node) -> Tensor:
    p = float(node.attribute("p", 2))
    return reduce_axes(F.sum, F.abs(require_float(node[0])) ** p, range(2, node[0].ndim)) ** (1 / p)


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    # F.softmax is no faster than this, and after a convolution it is silently wrong under nchw88.
    exponentials = F.exp(x - reduce_axes(F.max, x, axes))
    return exponentials / reduce_axes(F.sum, exponentials, axes)


@operator("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Tensor:
    x = require_float(node[0])
    axes = softmax_axes(node, x.ndim)
    if node.op_type == "Softmax":
        return softmax(x, axes)
    shifted = x - reduce_axes(F.max, x, axes)
    return shifted - F.log(reduce_axes(F.sum, F.exp(shifted), axes))


@operator("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Tensor:
    x = unblocked(node[0])
    axis = node.axis(x.ndim, 0)
    find, last = F.argmax if node.op_type == "ArgMax" else F.argmin, x.shape[axis] - 1
    if node.attribute("select_last_index", 0):
        index = last - find(take(x, axis, range(last, -1, -1)), axis=axis, keepdims=True)
    else:
        index = find(x, axis=axis, keepdims=True)
    return _drop_axes(node, index, [axis])


@operator("TopK", static=(1,))
def _top_k(node: Node) -> tuple[Tensor, ...]:
    x = node[0]
    axis, k = node.axis(x.ndim, -1), node.attribute("k", node.scalar(1))
    # An unsorted result may be in any order.
    node.ignore("sorted")
    if x.dtype not in (np.float32, np.int32):
        raise UnsupportedNode("it is implemented for float32 and 32-bit integers only")
    swap = list(range(x.ndim))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    rows = F.transpose(x, swap)

    def reversed_order(values: Tensor) -> Tensor:
        # Only in ascending order does MegEngine put the lower index of a tie first, as ONNX asks.
        if not node.attribute("largest", 1):
            return values
        return -values if is_float(x) else constant(-1, x.dtype) - values

    values, indices = F.topk(reversed_order(rows.reshape(-1, x.shape[axis])), k, descending=False)
    return tuple(F.transpose(part.reshape(*rows.shape[:-1], k), swap) for part in (reversed_order(values), indices))


@operator("CumSum", static=(1,))
def _cumulative_sum(node: Node) -> Tensor:
    [axis] = wrap_axes([node.scalar(1)], node[0].ndim)
    shape = node[0].shape
    order = range(shape[axis])[:: -1 if node.attribute("reverse", 0) else 1]

    def running(x: Tensor) -> Tensor:
        # It has three axes so that nchw88 never takes it for an image, where F.cumsum is silently wrong.
        y = F.cumsum(take(x, axis, order).reshape(math.prod(shape[:axis]), shape[axis], -1), 1)
        if node.attribute("exclusive", 0):
            y = along(pad(y, [0, 1, 0], [0, 0, 0], constant(0, x.dtype)), 1, slice(0, shape[axis]))
        return take(y.reshape(shape), axis, order)

    return guarded(node, running, node[0])
