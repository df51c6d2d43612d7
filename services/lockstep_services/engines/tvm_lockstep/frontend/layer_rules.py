"""Holds the rules for products, convolutions, poolings and resizing."""

import math
from collections.abc import Callable

import numpy as np
from tvm import relax

from lockstep_services.engines.tvm_lockstep.compat import integers, operator_name
from lockstep_services.engines.tvm_lockstep.frontend.narrow import FUNCTION
from lockstep_services.engines.tvm_lockstep.frontend.quantized import in_integers
from lockstep_services.engines.tvm_lockstep.frontend.reader import Expr, Reader
from lockstep_services.engines.tvm_lockstep.frontend.rules import FIRST, RULES, rule, shape_of
from lockstep_services.engines.tvm_lockstep.graph.nodes import Node, Window
from lockstep_services.engines.tvm_lockstep.graph.sizes import is_fixed
from lockstep_services.engines.tvm_lockstep.graph.views import Shape

_HALF_PIXEL = ("half_pixel", "pytorch_half_pixel")


def _window(call: Expr, kernel: Shape) -> Window | None:
    attributes, rank = call.attrs, len(kernel)
    layouts = [getattr(attributes, name, None) for name in ("data_layout", "layout", "out_layout")]
    stride, dilation, padding = (tuple(integers(getattr(attributes, x))) for x in ("strides", "dilation", "padding"))
    if {*filter(None, layouts)} != {"NC" + "DHW"[-rank:]} or min(padding) < 0 or len(padding) != 2 * rank:
        return None
    return Window(shape_of(call.args[0])[2:], shape_of(call)[2:], kernel, stride, dilation, padding)


@rule("matmul")
def _matmul(reader: Reader, call: Expr) -> Node:
    graph, (left, right) = reader.graph, map(reader.tensor, call.args)
    if min(len(left.shape), len(right.shape)) > 1:
        return in_integers(reader, call, -1, reader.layers.matmul) or reader.layers.matmul(left, right)
    left = graph.reshape(left, (1, left.size)) if len(left.shape) == 1 else left
    right = graph.reshape(right, (right.size, 1)) if len(right.shape) == 1 else right
    return graph.reshape(reader.layers.matmul(left, right), shape_of(call))


def _lowered(reader: Reader, call: Expr) -> Node | None:
    if not call.args[0].name_hint.startswith(FUNCTION):
        return _LOWERED_BOUND(reader, call)
    x, *weights = map(reader.node, list(call.args[1].fields)[:4])
    return reader.layers.narrow_matmul(x, weights)


_LOWERED_BOUND = RULES["call_tir"]
RULES["call_tir"] = _lowered


@rule("nn.conv1d", "nn.conv2d", "nn.conv3d")
def _convolution(reader: Reader, call: Expr) -> Node | None:
    x, weights = map(reader.tensor, call.args)
    if not (window := _window(call, weights.shape[2:])) or not str(call.attrs.kernel_layout).startswith("OI"):
        return None

    def convolve(x: Node, weights: Node, zero: Node | None = None) -> Node:
        return reader.layers.convolution(x, weights, window, zero)

    return in_integers(reader, call, 0, convolve) or convolve(x, weights)


@rule("nn.conv1d_transpose", "nn.conv2d_transpose", "nn.conv3d_transpose")
def _transposed_convolution(reader: Reader, call: Expr) -> Node | None:
    x, weights = map(reader.tensor, call.args)
    window = _window(call, weights.shape[2:])
    if not window or not is_fixed(*window.source):
        return None
    if weights.op != "constant" or int(call.attrs.groups) != 1 or max(window.dilation) > 1:
        return None
    # The image must reach past the padding that is cut off.
    is_covered = all(
        cut < stride * size for cut, stride, size in zip(window.padding, window.stride, window.source, strict=False)
    )
    is_plain = is_covered and str(call.attrs.kernel_layout).startswith("IO")
    return reader.layers.transposed_convolution(x, weights.attribute, window) if is_plain else None


def _channels_last_by_tvm(reader: Reader, call: Expr, operator: Callable[[Expr], Expr]) -> Node:
    batch, channels, *pixels = shape_of(call)
    image = reader.layers.channels_last(reader.tensor(call.args[0]))
    return reader.layers.channels_first(reader.by_tvm(operator, image, (batch, *pixels, channels)))


@rule("nn.max_pool1d", "nn.max_pool2d", is_exact=True)
def _max_pool(reader: Reader, call: Expr) -> Node | None:
    window = _window(call, tuple(integers(call.attrs.pool_size)))
    return reader.layers.pooling("max", reader.tensor(call.args[0]), window) if window else None


@rule("nn.avg_pool1d", "nn.avg_pool2d")
def _average_pool(reader: Reader, call: Expr) -> Node | None:
    attributes = call.attrs
    if not (window := _window(call, tuple(integers(attributes.pool_size)))):
        return None
    if attributes.ceil_mode and operator_name(call) == "nn.avg_pool2d":
        # Engines disagree on what a window counts beyond the padding, so TVM decides that.
        geometry = window.kernel, window.stride, window.padding, window.dilation
        settings = {"ceil_mode": True, "count_include_pad": bool(attributes.count_include_pad), "layout": "NHWC"}
        return _channels_last_by_tvm(reader, call, lambda x: relax.op.nn.avg_pool2d(x, *geometry, **settings))
    if not is_fixed(*window.source):
        is_whole = not attributes.ceil_mode and (attributes.count_include_pad or not any(window.padding))
        total = reader.layers.pooling("sum", reader.tensor(call.args[0]), window)
        return reader.graph.apply("divide", total, math.prod(window.kernel)) if is_whole else None
    counts = np.ones((), np.float32)
    for axis, size in enumerate(window.source):
        starts = np.arange(window.result[axis]) * window.stride[axis] - window.padding[axis]
        taps = np.add.outer(starts, np.arange(window.kernel[axis]) * window.dilation[axis])
        counts = np.multiply.outer(counts, ((taps >= 0) & (taps < size)).sum(1, dtype=np.float32))
    if attributes.ceil_mode or not counts.all():
        return None
    is_even = attributes.count_include_pad or not any(window.padding)
    divisor = reader.graph.constant(math.prod(window.kernel) if is_even else counts)
    return reader.graph.apply("divide", reader.layers.pooling("sum", reader.tensor(call.args[0]), window), divisor)


@rule("image.resize2d", operands=FIRST)
def _resize(reader: Reader, call: Expr) -> Node | None:
    graph, attributes, (batch, channels, *pixels) = reader.graph, call.attrs, shape_of(call)
    source, mode, rounding = (
        shape_of(call.args[0])[2:],
        attributes.coordinate_transformation_mode,
        attributes.rounding_method,
    )
    if attributes.layout != "NCHW" or not is_fixed(*pixels, *source):
        return None
    repeats = (mode, rounding) == ("asymmetric", "floor") or (mode in _HALF_PIXEL and str(rounding).startswith("round"))
    if repeats and attributes.method == "nearest_neighbor" and not np.mod(pixels, source).any():
        image = reader.layers.channels_last(reader.tensor(call.args[0]))
        spread = (batch, source[0], pixels[0] // source[0], source[1], pixels[1] // source[1], channels)
        image = graph.broadcast(graph.reshape(image, (batch, source[0], 1, source[1], 1, channels)), spread)
        return reader.layers.channels_first(graph.reshape(image, (batch, *pixels, channels)))
    names = ("method", "coordinate_transformation_mode", "rounding_method", "cubic_alpha", "cubic_exclude")
    settings = {name: getattr(attributes, name) for name in (*names, "extrapolation_value")}
    roi = [float(one) for one in attributes.roi]
    return _channels_last_by_tvm(reader, call, lambda x: relax.op.image.resize2d(x, pixels, roi, "NHWC", **settings))
