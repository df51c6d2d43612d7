"""Translates the operators with a sliding window: convolution and pooling."""

import functools
import math
from collections.abc import Callable, Sequence

import megengine.functional as F

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engine_api.windows import Axis, average_divisors, transposed_axes, window_axes
from lockstep_services.engines.megengine.layouts import aligned, unblocked
from lockstep_services.engines.megengine.node import Node, Tensor, constant, operator
from lockstep_services.engines.megengine.operators.elementwise import require_float
from lockstep_services.engines.megengine.operators.shapes import along, pad


def _padded(x: Tensor, axes: Sequence[Axis], value: float) -> Tensor:
    return pad(x, [0, 0, *(a.before for a in axes)], [0, 0, *(a.overhang for a in axes)], constant(value, x.dtype))


def _grouped(weight: Tensor, groups: int) -> Tensor:
    return weight if groups == 1 else weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])


def _with_bias(node: Node, y: Tensor) -> Tensor:
    return y + node[2].reshape(1, -1, *[1] * (y.ndim - 2)) if node.has(2) else y


def _convolve_phases(x: Tensor, weight: Tensor, padding: Sequence[int], dilation: Sequence[int], groups: int) -> Tensor:
    """Computes a dilated convolution as a dense one over every nth pixel, which is known as space to batch.

    On a CPU, MegEngine has only a naive kernel for the dilated one, and nchw88 raises on it.
    """
    padded = [size + 2 * amount for size, amount in zip(x.shape[2:], padding, strict=True)]
    after = [amount + -size % step for amount, size, step in zip(padding, padded, dilation, strict=True)]
    x = pad(x, [0, 0, *padding], [0, 0, *after], constant(0, x.dtype))
    (batch, channels, height, width), (down, across) = x.shape, dilation
    phases = F.transpose(x.reshape(batch, channels, height // down, down, width // across, across), (0, 3, 5, 1, 2, 4))
    y = F.conv2d(phases.reshape(-1, *phases.shape[3:]), _grouped(weight, groups), groups=groups)
    y = F.transpose(y.reshape(batch, down, across, *y.shape[1:]), (0, 3, 4, 1, 5, 2))
    rows, columns = (n - step * (taps - 1) for n, step, taps in zip(padded, dilation, weight.shape[2:], strict=True))
    return y.reshape(*y.shape[:2], y.shape[2] * down, -1)[:, :, :rows, :columns]


@operator("Conv")
def _conv(node: Node) -> Tensor:
    x, weight, groups = require_float(node[0]), unblocked(node[1]), node.attribute("group", 1)
    axes = window_axes(node, x.shape[2:], node.require("kernel_shape", list(weight.shape[2:])))
    padding = [axis.before for axis in axes]
    if not all(axis.is_symmetric for axis in axes):
        x, padding = _padded(x, axes, 0), [0] * len(axes)
    stride, dilation = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    if len(axes) == 1:
        x, weight = F.expand_dims(x, 2), F.expand_dims(weight, 2)
        stride, padding, dilation = [1, *stride], [0, *padding], [1, *dilation]
    if len(axes) < 3 and max(dilation) > 1 and max(stride) == 1 and not x.device.physical_name.startswith("gpu"):
        y = _convolve_phases(x, weight, padding, dilation, groups)
    else:
        convolve = F.conv3d if len(axes) == 3 else F.conv2d
        y = convolve(x, _grouped(weight, groups), None, tuple(stride), tuple(padding), tuple(dilation), groups)
    return _with_bias(node, F.squeeze(y, 2) if len(axes) == 1 else y)


@operator("ConvTranspose")
def _conv_transpose(node: Node) -> Tensor:
    x, weight, groups = require_float(node[0]), node[1], node.attribute("group", 1)
    if x.ndim not in (3, 4):
        raise UnsupportedNode("it is implemented for one and two spatial axes only")
    axes = transposed_axes(node, x.shape[2:], node.require("kernel_shape", list(weight.shape[2:])))
    stride, dilation = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    if len(axes) == 1:
        x, weight, stride, dilation = F.expand_dims(x, 2), F.expand_dims(weight, 2), [1, *stride], [1, *dilation]
    y = F.conv_transpose2d(x, _grouped(weight, groups), stride=tuple(stride), dilation=tuple(dilation), groups=groups)
    y = F.squeeze(y, 2) if len(axes) == 1 else y
    y = pad(y, [0] * y.ndim, [0, 0, *(max(-axis.after, 0) for axis in axes)], constant(0, x.dtype))
    for index, axis in enumerate(axes, 2):
        if axis.before or axis.after > 0:
            y = along(y, index, slice(axis.before, y.shape[index] - max(axis.after, 0)))
    return _with_bias(node, y)


def _fold_taps(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axes: Sequence[Axis], fill: float) -> Tensor:
    """Pools any window by combining strided slices of the padded input, one axis at a time."""
    x = _padded(x, axes, fill)
    for index, axis in enumerate(axes):
        x = functools.reduce(combine, [along(x, index + 2, axis.tap(tap)) for tap in range(axis.kernel)])
    return x


def _native_window(axes: Sequence[Axis]) -> list[tuple[int, ...]] | None:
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
    axes = window_axes(node, x.shape[2:], node.attribute("kernel_shape"))
    window = _native_window(axes)
    y = F.max_pool2d(x, *window) if window else _fold_taps(F.maximum, x, axes, -math.inf)
    return y.astype(node[0].dtype)


@operator("AveragePool")
def _average_pool(node: Node) -> Tensor:
    x, padding_counts = require_float(node[0]), bool(node.attribute("count_include_pad", 0))
    axes = window_axes(node, x.shape[2:], node.attribute("kernel_shape"))
    window = _native_window(axes)
    if window and all(axis.overhang <= axis.after for axis in axes):
        return F.avg_pool2d(x, *window, mode="average" if padding_counts else "average_count_exclude_padding")
    counts = average_divisors(axes, padding_counts=padding_counts)
    return F.div(*aligned([_fold_taps(F.add, x, axes, 0), constant(counts, "float32")]))


@operator("LpPool")
def _lp_pool(node: Node) -> Tensor:
    x, p = require_float(node[0]), float(node.attribute("p", 2))
    return _fold_taps(F.add, F.abs(x) ** p, window_axes(node, x.shape[2:], node.attribute("kernel_shape")), 0) ** (
        1 / p
    )


@operator("LRN")
def _local_response_norm(node: Node) -> Tensor:
    x, size = require_float(node[0]), node.attribute("size")
    rest, channels = [0] * (x.ndim - 2), x.shape[1]
    squares = pad(x * x, [0, (size - 1) // 2, *rest], [0, size // 2, *rest], constant(0, x.dtype))
    total = functools.reduce(F.add, [along(squares, 1, slice(tap, tap + channels)) for tap in range(size)])
    scale = node.attribute("bias", 1.0) + node.attribute("alpha", 1e-4) / size * total
    return x * scale ** -node.attribute("beta", 0.75)
