"""Translates the operators that work along axes: reductions, softmax, ranking and running sums."""

import functools
import math
from collections.abc import Callable

import torch

from lockstep_services.engine_api.nodes import wrap_axes
from lockstep_services.engine_api.shapes import reduced_axes, softmax_axes
from lockstep_services.engines.pytorch.node import Node, Tensor, operator


def _float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _extreme(x: Tensor, axes: list[int], *, largest: bool) -> Tensor:
    if all(x.shape[axis] for axis in axes):
        return (torch.amax if largest else torch.amin)(x, axes, True)
    if x.dtype == torch.bool:
        ends: tuple[float, float] = (False, True)
    else:
        ends = (-math.inf, math.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return x.new_full([1 if axis in axes else size for axis, size in enumerate(x.shape)], ends[not largest])


# Each keeps the axes, with size 1.
_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceMean": lambda x, axes: _float(x).mean(axes, True),
    "ReduceMax": functools.partial(_extreme, largest=True),
    "ReduceMin": functools.partial(_extreme, largest=False),
    "ReduceProd": lambda x, axes: functools.reduce(lambda y, axis: y.prod(axis, True), axes, x),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes, True),
    "ReduceL1": lambda x, axes: x.abs().sum(axes, True),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(_float(x), 2, axes, True),
    "ReduceLogSum": lambda x, axes: _float(x).sum(axes, True).log(),
    "ReduceLogSumExp": lambda x, axes: _float(x).logsumexp(axes, True),
}


@operator(*_REDUCTIONS)
def _reduce(node: Node) -> Tensor:
    x, keeps_axes = node[0], node.attribute("keepdims", 1)
    axes = reduced_axes(node, x.ndim)
    # PyTorch takes no axes to mean all of them.
    y = _REDUCTIONS[node.op_type](x, axes) if axes else _REDUCTIONS[node.op_type](x[None], [0])[0]
    y = y if keeps_axes else y.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])
    return y if y.dtype == x.dtype else y.to(x.dtype)


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Tensor:
    return (torch.amax if node.op_type == "GlobalMaxPool" else torch.mean)(node[0], [*range(2, node[0].ndim)], True)


@operator("GlobalLpPool")
def _global_lp_pool(node: Node) -> Tensor:
    return torch.linalg.vector_norm(node[0], node.attribute("p", 2), [*range(2, node[0].ndim)], True)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, True), 1)


_ROW_FUNCTIONS = {"Softmax": torch.softmax, "LogSoftmax": torch.log_softmax, "Hardmax": _hardmax}


@operator(*_ROW_FUNCTIONS)
def _softmax(node: Node) -> Tensor:
    x, function = node[0], _ROW_FUNCTIONS[node.op_type]
    axis, *rest = softmax_axes(node, x.ndim)
    return function(x.flatten(axis), axis).reshape(x.shape) if rest else function(x, axis)


@operator("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Tensor:
    x, find = node[0], torch.argmax if node.op_type == "ArgMax" else torch.argmin
    axis, keeps_axis = node.axis(x.ndim, 0), bool(node.attribute("keepdims", 1))
    if node.attribute("select_last_index", 0):
        return x.shape[axis] - 1 - find(x.flip(axis), axis, keeps_axis)
    return find(x, axis, keeps_axis)


@operator("TopK")
def _top_k(node: Node) -> tuple[Tensor, ...]:
    x = node[0]
    axis, k = node.axis(x.ndim, -1), node.attribute("k", node.scalar(1))
    # An unsorted result may be in any order.
    node.ignore("sorted")
    # ONNX puts the first of equal values first, which torch.topk does not promise.
    ranked = torch.sort(x, dim=axis, descending=bool(node.attribute("largest", 1)), stable=True)
    return tuple(part.narrow(axis, 0, k) for part in ranked)


@operator("CumSum")
def _cumulative_sum(node: Node) -> Tensor:
    x, is_reversed = node[0], node.attribute("reverse", 0)
    [axis] = wrap_axes([node.scalar(1)], x.ndim)
    y = (x.flip(axis) if is_reversed else x).cumsum(axis, dtype=x.dtype)
    if node.attribute("exclusive", 0) and x.shape[axis]:
        y = torch.cat([torch.zeros_like(y.narrow(axis, 0, 1)), y.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return y.flip(axis) if is_reversed else y
