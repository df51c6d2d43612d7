"""Defines tensor expressions in the forms that `schedules` makes fast. That module knows the stages by their names.

Images are [batch, pixels, channels], so that a convolution is a matrix product with one row per pixel.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm.cpu import Tile
from lockstep_services.engines.tvm.vector_math import Expr, exp, real

Tensor = Any

# This stage accumulates one register tile: [..., row tile, column tile, row, column].
TILE = "register_tile"
# This stage is stored, because its elements are read many times.
STAGED = "staged"
# This stage is a stored copy that packs bytes into words.
WORDS = f"{STAGED}_words"
# This stage works on one row at a time, which stays in the L1 cache.
ROW = "row_stage"
# A tile's settings reach its schedule as annotations.
BAND_KB, UNROLL = "lockstep_band_kb", "lockstep_unroll"


def shape_of(tensor: Tensor) -> list[int]:
    return [int(size) for size in tensor.shape]


def tiled(shape: Sequence[int], tile: Tile, term: Callable[..., Expr]) -> Tensor:
    """Returns a [..., rows, columns] tensor. `term(batch, row, panel, column)` gives the sum for one element."""
    *batch, rows, columns = shape

    def accumulate(*index: Expr) -> Expr:
        row = index[-4] * tile.rows + index[-2]
        # The last tile computes the last row again, which is cheaper than a branch in the inner loop.
        return term(index[:-4], tirx.min(row, rows - 1) if rows % tile.rows else row, index[-3], index[-1])

    settings = {BAND_KB: tile.band_kb, UNROLL: tile.unroll}
    counts = (math.ceil(rows / tile.rows), math.ceil(columns / tile.columns))
    tiles = te.compute((*batch, *counts, tile.rows, tile.columns), accumulate, name=TILE, attrs=settings)

    def gather(*index: Expr) -> Expr:
        *outer, row, column = index
        return tiles(*outer, row // tile.rows, column // tile.columns, row % tile.rows, column % tile.columns)

    return te.compute(shape, gather, name="untile")


def pack_weights(matrix: Array, width: int) -> Array:
    """Rearranges [..., depth, columns] into panels that are read front to back: [..., panel, depth, width]."""
    padded = np.pad(matrix, [(0, 0)] * (matrix.ndim - 1) + [(0, -matrix.shape[-1] % width)])
    return np.ascontiguousarray(padded.reshape(*matrix.shape[:-1], -1, width).swapaxes(-2, -3))


def pack(matrix: Tensor, width: int) -> Tensor:
    """Does what `pack_weights` does, for an operand that is only known at run time."""
    *batch, depth, columns = shape_of(matrix)

    def element(*index: Expr) -> Expr:
        column = index[-3] * width + index[-1]
        return matrix(*index[:-3], index[-2], tirx.min(column, columns - 1) if columns % width else column)

    return te.compute((*batch, math.ceil(columns / width), depth, width), element, name="pack")


def _broadcast(index: Sequence[Expr], sizes: Sequence[int]) -> list[Expr]:
    return [0 if size == 1 else i for i, size in zip(index[len(index) - len(sizes) :], sizes, strict=True)]


def matmul(left: Tensor, panels: Tensor, shape: Sequence[int], tile: Tile) -> Tensor:
    k = te.reduce_axis((0, left.shape[-1]), "k")

    def term(batch: Sequence[Expr], row: Expr, panel: Expr, column: Expr) -> Expr:
        a = left(*_broadcast(batch, shape_of(left)[:-2]), row, k)
        return te.sum(a * panels(*_broadcast(batch, shape_of(panels)[:-3]), panel, k, column), k)

    return tiled(shape, tile, term)


@dataclass(frozen=True)
class Window:
    """Describes a convolution's geometry. Each pair is a height and a width."""

    source: tuple[int, ...]
    result: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    # The order is top, left, bottom, right.
    padding: tuple[int, ...]

    def reader(
        self, image: Tensor, *, copy: bool, filler: Expr = None
    ) -> Callable[[Expr, Expr, Expr, Expr, Expr], Expr]:
        """Returns `read(batch, output pixel, kernel row, kernel column, channel)`. A padded copy spares it a branch."""
        (height, width), (top, left, bottom, right) = self.source, self.padding

        def padded(batch: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
            inside = tirx.all(y >= top, y < top + height, x >= left, x < left + width)
            return tirx.if_then_else(
                inside, image(batch, (y - top) * width + x - left, channel), real(0) if filler is None else filler
            )

        staged_shape = (image.shape[0], top + height + bottom, left + width + right, image.shape[2])
        staged = te.compute(staged_shape, padded, name=STAGED) if copy and any(self.padding) else None

        def read(batch: Expr, pixel: Expr, row: Expr, column: Expr, channel: Expr) -> Expr:
            y = pixel // self.result[1] * self.stride[0] + row * self.dilation[0]
            x = pixel % self.result[1] * self.stride[1] + column * self.dilation[1]
            if not any(self.padding):
                return image(batch, y * width + x, channel)
            return (padded if staged is None else staged)(batch, y, x, channel)

        return read

    def axes(self) -> list[Any]:
        return [te.reduce_axis((0, size), name) for size, name in zip(self.kernel, ("ky", "kx"), strict=True)]


def convolution(image: Tensor, panels: Tensor, window: Window, channels: int, tile: Tile) -> Tensor:
    """Returns a dense or grouped convolution.

    The panels' depth runs over kernel row, kernel column and the group's channels.
    """
    depth = shape_of(panels)[1] // math.prod(window.kernel)
    groups = shape_of(image)[2] // depth
    read, (y, x), k = window.reader(image, copy=True), window.axes(), te.reduce_axis((0, depth), "k")

    def term(batch: Sequence[Expr], pixel: Expr, panel: Expr, column: Expr) -> Expr:
        first = panel // (channels // groups // tile.columns) * depth if groups > 1 else 0
        weight = panels(panel, (y * window.kernel[1] + x) * depth + k, column)
        return te.sum(read(batch[0], pixel, y, x, first + k) * weight, [y, x, k])

    return tiled((shape_of(image)[0], math.prod(window.result), channels), tile, term)


def depthwise(image: Tensor, panels: Tensor, window: Window, tile: Tile) -> Tensor:
    # It reads each element so few times that a copy would cost more than the branches.
    read, (y, x) = window.reader(image, copy=False), window.axes()

    def term(batch: Sequence[Expr], pixel: Expr, panel: Expr, column: Expr) -> Expr:
        value = read(batch[0], pixel, y, x, panel * tile.columns + column)
        return te.sum(value * panels(panel, y * window.kernel[1] + x, column), [y, x])

    batch, _, channels = shape_of(image)
    return tiled((batch, math.prod(window.result), channels), tile, term)


class _Rows:
    """Builds stages over the last axis of a tensor, padded to whole vectors."""

    def __init__(self, x: Tensor, lanes: int) -> None:
        *self.outer, self.length = shape_of(x)
        self._lanes = lanes
        self._vectors = math.ceil(self.length / lanes)

    def stage(self, element: Callable[..., Expr], filler: float | None = None) -> Tensor:
        def padded(*index: Expr) -> Expr:
            if filler is None or self.length % self._lanes == 0:
                return element(*index)
            return tirx.if_then_else(index[-1] < self.length, element(*index), real(filler))

        return te.compute((*self.outer, self._vectors * self._lanes), padded, name=ROW)

    def reduce(self, reducer: Any, element: Callable[..., Expr]) -> Tensor:
        vector, lane = te.reduce_axis((0, self._vectors), "vector"), te.reduce_axis((0, self._lanes), "lane")
        partial = te.compute(
            (*self.outer, self._lanes),
            lambda *i: reducer(element(*i[:-1], vector * self._lanes + i[-1]), vector),
            name=ROW,
        )
        return te.compute((*self.outer, 1), lambda *i: reducer(partial(*i[:-1], lane), lane), name=ROW)


def _first(statistic: Tensor, index: Sequence[Expr]) -> Expr:
    return statistic(*index[:-1], 0)


def softmax(x: Tensor, lanes: int) -> Tensor:
    rows = _Rows(x, lanes)
    row = rows.stage(x, -math.inf)
    peak = rows.reduce(te.max, row)
    powers = rows.stage(lambda *i: exp(row(*i) - _first(peak, i)))
    total = rows.reduce(te.sum, powers)
    return te.compute(x.shape, lambda *i: powers(*i) * (real(1) / _first(total, i)), name="softmax")


def mean(x: Tensor, lanes: int) -> Tensor:
    rows = _Rows(x, lanes)
    total = rows.reduce(te.sum, rows.stage(x, 0))
    return te.compute(total.shape, lambda *i: total(*i) / real(rows.length), name="mean")


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float, lanes: int) -> Tensor:
    rows = _Rows(x, lanes)
    row = rows.stage(x, 0)
    total = rows.reduce(te.sum, row)
    centred = rows.stage(lambda *i: row(*i) - _first(total, i) / real(rows.length), 0)
    squares = rows.reduce(te.sum, lambda *i: centred(*i) * centred(*i))

    def element(*i: Expr) -> Expr:
        inverse = real(1) / tirx.sqrt(_first(squares, i) / real(rows.length) + real(epsilon))
        return centred(*i) * inverse * scale(i[-1]) + bias(i[-1])

    return te.compute(x.shape, element, name="layer_norm")
