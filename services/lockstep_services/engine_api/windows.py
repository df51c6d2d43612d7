"""Works out where the sliding windows of ONNX's convolutions and pools lie. The engines do the computing."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep_proto._tensors import Array
from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engine_api.nodes import Node

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Axis:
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
        """Says whether padding both ends by `before`, which is all that most kernels can do, gives the same windows."""
        return (self.size + 2 * self.before - (self.kernel - 1) * self.dilation - 1) // self.stride + 1 == self.steps

    def tap(self, index: int) -> slice:
        start = index * self.dilation
        return slice(start, start + (self.steps - 1) * self.stride + 1, self.stride)

    def taps_inside(self, *, padding_counts: bool) -> "np.ndarray":
        position = np.arange(self.steps)[:, None] * self.stride + np.arange(self.kernel) * self.dilation - self.before
        low, high = (-self.before, self.size + self.after) if padding_counts else (0, self.size)
        counts: np.ndarray = ((position >= low) & (position < high)).sum(axis=1)
        return counts


def window_axes(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> list[Axis]:
    rank = len(sizes)
    strides, dilations = node.attribute("strides", [1] * rank), node.attribute("dilations", [1] * rank)
    pads, ceil = node.attribute("pads", [0] * 2 * rank), node.attribute("ceil_mode", 0)
    automatic = node.require("auto_pad", *_AUTO_PADS)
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
        axes.append(Axis(size, width, stride, dilation, before, after, steps))
    return axes


def average_divisors(axes: Sequence[Axis], *, padding_counts: bool) -> Array:
    """Returns the number of elements that each window of an AveragePool averages."""
    if padding_counts and any(a.overhang > a.after for a in axes) and any(a.dilation > 1 for a in axes):
        raise UnsupportedNode("ONNX's tests and the engines disagree on a dilated window that reaches past the padding")
    return functools.reduce(np.multiply.outer, (a.taps_inside(padding_counts=padding_counts) for a in axes))


@dataclass(frozen=True)
class TransposedAxis:
    """Describes one spatial axis of a ConvTranspose, as a part of the result without any padding."""

    stride: int
    dilation: int
    before: int
    # This is negative if the result goes on with zeros.
    after: int


def transposed_axes(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> list[TransposedAxis]:
    rank = len(sizes)
    strides, dilations = node.attribute("strides", [1] * rank), node.attribute("dilations", [1] * rank)
    pads, extra = node.attribute("pads", [0] * 2 * rank), node.attribute("output_padding", [0] * rank)
    automatic, shape = node.require("auto_pad", *_AUTO_PADS), node.attribute("output_shape")
    axes = []
    for index, (size, width, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
        whole = (size - 1) * stride + (width - 1) * dilation + 1 + extra[index]
        before, after = (pads[index], pads[index + rank]) if automatic == "NOTSET" else (0, 0)
        if shape or automatic.startswith("SAME"):
            total = whole - (shape[index - rank] if shape else size * stride)
            if total < 0 and not shape:
                raise UnsupportedNode("the engines disagree on automatic padding for a kernel below the stride")
            before = max(total // 2 if automatic == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        axes.append(TransposedAxis(stride, dilation, before, after - extra[index]))
    return axes
