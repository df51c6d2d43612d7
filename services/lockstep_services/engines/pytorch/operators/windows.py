"""Translates the operators with a sliding window: convolution and pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional as F

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engine_api.windows import Axis, average_divisors, transposed_axes, window_axes
from lockstep_services.engines.pytorch.node import Node, Tensor, operator
from lockstep_services.engines.pytorch.operators.layers import per_channel
from lockstep_services.engines.pytorch.operators.shapes import along, pad


def _kernel(name: str, axes: Sequence[Any]) -> Any:
    if not 1 <= len(axes) <= 3:
        raise UnsupportedNode("PyTorch has windows of one to three spatial axes only")
    return getattr(F, f"{name}{len(axes)}d")


def _padded(x: Tensor, axes: Sequence[Axis], value: float) -> Tensor:
    return pad(x, [(axis.before, axis.overhang) for axis in axes], value)


def convolve(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    axes = window_axes(node, x.shape[2:], node.require("kernel_shape", list(weight.shape[2:])))
    padding = [axis.before for axis in axes]
    if not all(axis.is_symmetric for axis in axes):
        x, padding = _padded(x, axes, 0), [0] * len(axes)
    stride, dilation = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    return _kernel("conv", axes)(x, weight, bias, stride, padding, dilation, node.attribute("group", 1))


@operator("Conv")
def _conv(node: Node) -> Tensor:
    return convolve(node, node[0], node[1], node.optional(2))


@operator("ConvTranspose")
def _conv_transpose(node: Node) -> Tensor:
    x, weight, bias, groups = node[0], node[1], node.optional(2), node.attribute("group", 1)
    axes = transposed_axes(node, x.shape[2:], node.require("kernel_shape", list(weight.shape[2:])))
    kernel, stride, dilation = _kernel("conv_transpose", axes), [a.stride for a in axes], [a.dilation for a in axes]
    if all(0 <= axis.before - axis.after < axis.stride for axis in axes):
        padding, extra = [axis.before for axis in axes], [axis.before - axis.after for axis in axes]
        return kernel(x, weight, bias, stride, padding, extra, groups, dilation)
    y = pad(kernel(x, weight, None, stride, 0, 0, groups, dilation), [(-axis.before, -axis.after) for axis in axes])
    return y if bias is None else y + per_channel(bias, y.ndim)


def _fold_taps(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axes: Sequence[Axis], fill: float) -> Tensor:
    """Pools any window by combining strided slices of the padded input, one axis at a time."""
    x = _padded(x, axes, fill)
    for index, axis in enumerate(axes, 2):
        x = functools.reduce(combine, [along(x, index, axis.tap(tap)) for tap in range(axis.kernel)])
    return x


def _has_native_padding(axes: Sequence[Axis]) -> bool:
    return all(axis.is_symmetric and 2 * axis.before <= axis.kernel for axis in axes)


@operator("MaxPool")
def _max_pool(node: Node) -> Tensor:
    # It applies only to the indices, which this does not make.
    node.ignore("storage_order")
    x = node[0]
    axes = window_axes(node, x.shape[2:], node.attribute("kernel_shape"))
    if not x.is_floating_point():
        return _fold_taps(torch.maximum, x, axes, torch.iinfo(x.dtype).min)
    padding = [axis.before for axis in axes]
    if not _has_native_padding(axes):
        x, padding = _padded(x, axes, -math.inf), [0] * len(axes)
    kernel, stride, dilation = zip(*((axis.kernel, axis.stride, axis.dilation) for axis in axes), strict=True)
    return _kernel("max_pool", axes)(x, kernel, stride, padding, dilation)


@operator("AveragePool")
def _average_pool(node: Node) -> Tensor:
    x, padding_counts = node[0], bool(node.attribute("count_include_pad", 0))
    axes = window_axes(node, x.shape[2:], node.attribute("kernel_shape"))
    is_plain = all(a.dilation == 1 and a.overhang <= a.after and a.kernel <= a.size for a in axes)
    if is_plain and _has_native_padding(axes) and (len(axes) < 3 or x.dtype != torch.float16):
        kernel, stride, padding = zip(*((axis.kernel, axis.stride, axis.before) for axis in axes), strict=True)
        return _kernel("avg_pool", axes)(x, kernel, stride, padding, False, padding_counts)
    divisors = torch.tensor(average_divisors(axes, padding_counts=padding_counts), dtype=x.dtype)
    return _fold_taps(torch.add, x, axes, 0) / divisors


@operator("LpPool")
def _lp_pool(node: Node) -> Tensor:
    x, p = node[0], node.attribute("p", 2)
    axes = window_axes(node, x.shape[2:], node.attribute("kernel_shape"))
    return _fold_taps(torch.add, x.abs() ** p, axes, 0) ** (1 / p)
