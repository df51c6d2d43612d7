"""Translates the operators with a sliding window: convolution and pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import megengine.functional as F
import numpy as np

from lockstep_services.engines.megengine.dtypes import UnsupportedNode
from lockstep_services.engines.megengine.node import Node, Tensor, constant, operator
from lockstep_services.engines.megengine.operators.elementwise import require_float
from lockstep_services.engines.megengine.operators.shapes import along, pad


@dataclass(frozen=True)
class _Axis:
    """Describes a window along one spatial axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    steps: int

    @property
    def overhang(self) -> int:
        """Returns how far the last window reaches past the input."""
        return max((self.steps - 1) * self.stride + (self.kernel - 1) * self.dilation + 1 - self.size - self.before, 0)

    @property
    def is_symmetric(self) -> bool:
        """Says whether padding both ends by `before`, which is all that MegEngine can do, gives the same windows."""
        return (self.size + 2 * self.before - (self.kernel - 1) * self.dilation - 1) // self.stride + 1 == self.steps

    def tap(self, index: int) -> slice:
        start = index * self.dilation
        return slice(start, start + (self.steps - 1) * self.stride + 1, self.stride)

    def taps_inside(self, *, padding_counts: bool) -> "np.ndarray":
        position = np.arange(self.steps)[:, None] * self.stride + np.arange(self.kernel) * self.dilation - self.before
        low, high = (-self.before, self.size + self.after) if padding_counts else (0, self.size)
        counts: np.ndarray = ((position >= low) & (position < high)).sum(axis=1)
        return counts


def _axes(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> list[_Axis]:
    rank = len(sizes)
    strides, dilations = node.attribute("strides", [1] * rank), node.attribute("dilations", [1] * rank)
    pads, ceil = node.attribute("pads", [0] * 2 * rank), node.attribute("ceil_mode", 0)
    automatic = node.require("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    axes = []
    for index, (size, width, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
        span = (width - 1) * dilation + 1
        before, after = (pads[index], pads[index + rank]) if automatic == "NOTSET" else (0, 0)
        if automatic.startswith("SAME"):
            total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
            before = total // 2 if automatic == "SAME_UPPER" else total - total // 2
            after = total - before
        room = size + before + after - span
        if room < 0:
            raise UnsupportedNode("the window is larger than the padded input")
        steps = room // stride + 1
        # No window may start in the padding.
        if ceil and room % stride and steps * stride < size + before:
            steps += 1
        axes.append(_Axis(size, width, stride, dilation, before, after, steps))
    return axes


def _padded(x: Tensor, axes: Sequence[_Axis], value: float) -> Tensor:
    return pad(x, [0, 0, *(a.before for a in axes)], [0, 0, *(a.overhang for a in axes)], constant(value, x.dtype))


def _grouped(weight: Tensor, groups: int) -> Tensor:
    return weight if groups == 1 else weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])


def _with_bias(node: Node, y: Tensor) -> Tensor:
    return y + node[2].reshape(1, -1, *[1] * (y.ndim - 2)) if node.has(2) else y


@operator("Conv")
def _conv(node: Node) -> Tensor:
    x, weight, groups = require_float(node[0]), node[1], node.attribute("group", 1)
    axes = _axes(node, x.shape[2:], node.require("kernel_shape", list(weight.shape[2:])))
    padding = [axis.before for axis in axes]
    if not all(axis.is_symmetric for axis in axes):
        x, padding = _padded(x, axes, 0), [0] * len(axes)
    stride, dilation = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    if len(axes) == 1:
        x, weight = F.expand_dims(x, 2), F.expand_dims(weight, 2)
        stride, padding, dilation = [1, *stride], [0, *padding], [1, *dilation]
    convolve = F.conv3d if len(axes) == 3 else F.conv2d
    y = convolve(x, _grouped(weight, groups), None, tuple(stride), tuple(padding), tuple(dilation), groups)
    return _with_bias(node, F.squeeze(y, 2) if len(axes) == 1 else y)


@operator("ConvTranspose")
def _conv_transpose(node: Node) -> Tensor:
    x, weight, groups = require_float(node[0]), node[1], node.attribute("group", 1)
    if x.ndim != 4:
        raise UnsupportedNode("it is implemented for images only")
    node.require("auto_pad", "NOTSET", "VALID")
    node.require("kernel_shape", list(weight.shape[2:]))
    stride, dilation = (tuple(node.attribute(name, [1, 1])) for name in ("strides", "dilations"))
    y = F.conv_transpose2d(x, _grouped(weight, groups), stride=stride, dilation=dilation, groups=groups)
    y = pad(y, [0] * 4, [0, 0, *node.attribute("output_padding", [0, 0])], constant(0, x.dtype))
    top, left, bottom, right = node.attribute("pads", [0] * 4)
    return _with_bias(node, y[:, :, top : y.shape[2] - bottom, left : y.shape[3] - right])


def _fold_taps(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axes: Sequence[_Axis], fill: float) -> Tensor:
    """Pools any window by combining strided slices of the padded input, one axis at a time."""
    x = _padded(x, axes, fill)
    for index, axis in enumerate(axes):
        x = functools.reduce(combine, [along(x, index + 2, axis.tap(tap)) for tap in range(axis.kernel)])
    return x


def _native_window(axes: Sequence[_Axis]) -> list[tuple[int, ...]] | None:
    """Returns the kernel, stride and padding for MegEngine's own pooling, if that can express the window."""
    if len(axes) == 2 and all(a.is_symmetric and a.dilation == 1 and a.before < a.kernel for a in axes):
        return list(zip(*((a.kernel, a.stride, a.before) for a in axes), strict=True))
    return None


@operator("MaxPool")
def _max_pool(node: Node) -> Tensor:
    # It applies only to the indices, which are refused.
    node.ignore("storage_order")
    # float32 is exact for the 8-bit types that ONNX also allows.
    x = node[0].astype("float32")
    axes = _axes(node, x.shape[2:], node.attribute("kernel_shape"))
    window = _native_window(axes)
    y = F.max_pool2d(x, *window) if window else _fold_taps(F.maximum, x, axes, -math.inf)
    return y.astype(node[0].dtype)


@operator("AveragePool")
def _average_pool(node: Node) -> Tensor:
    x, padding_counts = require_float(node[0]), bool(node.attribute("count_include_pad", 0))
    axes = _axes(node, x.shape[2:], node.attribute("kernel_shape"))
    window = _native_window(axes)
    if window and all(axis.overhang <= axis.after for axis in axes):
        return F.avg_pool2d(x, *window, mode="average" if padding_counts else "average_count_exclude_padding")
    if padding_counts and any(a.overhang > a.after for a in axes) and any(a.dilation > 1 for a in axes):
        raise UnsupportedNode("ONNX's tests and the engines disagree on a dilated window that reaches past the padding")
    counts = functools.reduce(np.multiply.outer, (a.taps_inside(padding_counts=padding_counts) for a in axes))
    return _fold_taps(F.add, x, axes, 0) / constant(counts, "float32")


@operator("LpPool")
def _lp_pool(node: Node) -> Tensor:
    x, p = require_float(node[0]), float(node.attribute("p", 2))
    return _fold_taps(F.add, F.abs(x) ** p, _axes(node, x.shape[2:], node.attribute("kernel_shape")), 0) ** (1 / p)


@operator("LRN")
def _local_response_norm(node: Node) -> Tensor:
    x, size = require_float(node[0]), node.attribute("size")
    rest, channels = [0] * (x.ndim - 2), x.shape[1]
    squares = pad(x * x, [0, (size - 1) // 2, *rest], [0, size // 2, *rest], constant(0, x.dtype))
    total = functools.reduce(F.add, [along(squares, 1, slice(tap, tap + channels)) for tap in range(size)])
    scale = node.attribute("bias", 1.0) + node.attribute("alpha", 1e-4) / size * total
    return x * scale ** -node.attribute("beta", 0.75)
