"""Writes 3×3 convolutions by Winograd's method, which needs 16 or 36 products for a patch where 36 or 144 are usual.

A task transforms a block of patches, multiplies each position of the patches by its own matrix, and transforms back.

The method rounds a few times as much as the usual sum, and by the size of a whole patch. It would turn a window of
zeros into a small number, drown small results beside a large one, and spread a NaN. Such pixels are computed again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial
from tvm import tirx

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.graph.nodes import Window
from lockstep_services.engines.tvm_lockstep.graph.sizes import (
    Extent,
    ceil_div,
    is_fixed,
    is_surely_within,
    usual,
)
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.indices import (
    Expr,
    between,
    least,
    start_of,
)
from lockstep_services.engines.tvm_lockstep.kernels.pointwise import Epilogue
from lockstep_services.engines.tvm_lockstep.kernels.tiles import Panels, Prefetch, RowTiles, TileProduct
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Place, Variable, Vector
from lockstep_services.engines.tvm_lockstep.tasks import PATCH_SIZES, patch_blocks
from lockstep_services.engines.tvm_lockstep.tiling import Tile

# The polynomials are evaluated at 0, at plus and minus these, and at infinity. For patches of 4, a pair whose
# product is near 1 rounds far less than the usual 1 and 2.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
# This keeps the positions' matrices from sharing the same sets of the cache.
_GAP = 16
# A usual result is this share of the summed magnitudes that its patch is transformed back from.
_USUAL_SHARES = {2: 2**-3, 4: 2**-5.5}
# Their rounding drowns a pixel whose results are below the first share of the usual, or a result below the second.
_SMALL_PIXEL, _SMALL_RESULT = 2**-5, 2**-14


def _weighted(factors: Sequence[float], values: Sequence[Vector]) -> Vector:
    terms = sorted(((a, x) for a, x in zip(factors, values, strict=False) if a), key=lambda term: term[0] != 1)
    total = terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = value.times_plus(float(factor), total)
    return total


def _with_roots(*points: float) -> list[float]:
    """Returns the coefficients of the polynomial that is zero at plus and minus each point."""
    roots = [sign * point for point in points for sign in (1, -1)]
    return [float(one) for one in polynomial.polyfromroots(roots)]


def _forward(values: Sequence[Vector]) -> list[Vector]:
    points = _POINTS[len(values) - 2]
    found = [_weighted(_with_roots(*points), values)]
    for point in points:
        factors = _with_roots(*(other for other in points if other != point))
        odd, even = _weighted(factors, values[1:]), _weighted(factors, values[2:])
        found += [odd.times_plus(point, even), odd.times_plus(-point, even)]
    return [*found, _weighted(_with_roots(*points), values[1:])]


def _backward(values: Sequence[Vector]) -> list[Vector]:
    size, pairs = len(values) - 2, list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    halves = [one + other for one, other in pairs], [one - other for one, other in pairs]
    return [
        _weighted(
            [*(point**power for point in _POINTS[size]), power == 0, power == size - 1],
            [*halves[power % 2], values[0], values[-1]],
        )
        for power in range(size)
    ]


def _both_ways(transform: Callable[[Sequence[Vector]], list[Vector]], rows: Sequence[Sequence[Vector]]) -> list[Vector]:
    columns = [transform(column) for column in zip(*map(transform, rows), strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


def _magnitude(value: Vector) -> Vector:
    return value.intrinsic("fabs")


def _in_pairs(combine: Callable[[Vector, Vector], Vector], values: Sequence[Vector]) -> Vector:
    """Combines values in a tree, since a chain would make each step wait for the one before."""
    half = len(values) // 2
    return combine(_in_pairs(combine, values[:half]), _in_pairs(combine, values[half:])) if half else values[0]


def _is_drowned(magnitudes: Vector, typical: Vector) -> Expr:
    """Returns a condition that also holds where the patch has a NaN or an infinity."""
    together = typical.times_plus(-_SMALL_PIXEL, magnitudes).folded(Vector.__add__)
    alone = typical.times_plus(-_SMALL_RESULT, magnitudes).folded(Vector.at_most)
    return together.at_most(alone).at_most(0).differs(0)


def _transformed(weights: Array, size: int) -> Array:
    """Turns [3, 3, channels, filters] into [positions × channels, filters]."""
    points = [0, *(sign * point for point in _POINTS[size] for sign in (1, -1))]
    rows = [[p**power / math.prod(p - other for other in points if other != p) for power in range(3)] for p in points]
    matrix = np.kron(*[np.array([*rows, [0, 0, 1]])] * 2)
    return np.asarray(matrix @ weights.reshape(9, -1), np.float32).reshape(-1, weights.shape[-1])


@dataclass(frozen=True)
class Winograd:
    window: Window
    tile: Tile
    panels: Panels
    # This is [batch, height, width, channels].
    image: View
    # This is [panel, vector, 9 × channels, lanes]. Few pixels need it, and each then brings few pages into memory.
    weights: View
    # This is [panel, positions × channels, width].
    packed: View
    epilogue: Epilogue

    @classmethod
    def of(cls, window: Window, tile: Tile, image: View, weights: View, epilogue: Epilogue, cpu: Cpu) -> "Winograd":
        panels = Panels.of(weights.shape[-1], tile, cpu)
        packed = View.of(panels.packed(_transformed(weights.numpy(), PATCH_SIZES[tile.algorithm])))
        used = panels.used(0)
        by_vector = Panels(used, cpu.lanes_within(used), 1)
        plain = by_vector.packed(panels.packed(weights.numpy().reshape(-1, panels.columns)))
        return cls(window, tile, panels, image, View.of(plain), packed, epilogue)

    @property
    def _size(self) -> int:
        return PATCH_SIZES[self.tile.algorithm]

    @property
    def _depth(self) -> int:
        """Returns the channels of one group."""
        return int(self.weights.shape[2]) // 9

    @property
    def _counts(self) -> list[Extent]:
        return [ceil_div(extent, self._size) for extent in self.window.result]

    def _origin(self, code: Code, patch: Index) -> list[Index]:
        """Returns the image, and the row and the column of a patch's first result."""
        down, across = self._counts
        found = patch // (down * across), patch // across % down * self._size, patch % across * self._size
        return [code.let(index) for index in found]

    def write(self, code: Code) -> None:
        panels, channels, positions = self.panels, self._depth, (self._size + 2) ** 2
        groups = self.image.shape[-1] // channels
        patches = self.image.shape[0] * math.prod(self._counts)
        block, shares = patch_blocks(usual(patches), channels, panels.columns // groups, self.tile, code.cpu, groups)
        shares = groups if groups > 1 else shares
        each, matrix, row = ceil_div(panels.count, shares), block * channels + _GAP, positions * panels.width + _GAP
        product, blocks = TileProduct(panels, [(channels, 1)], self.tile.unroll), ceil_div(patches, block)

        for task in code.tasks(blocks * shares, patches * channels * panels.columns):
            first_panel = code.let(task % shares * each)
            first_channel = code.let(task % shares * channels) if groups > 1 else 0
            if is_fixed(patches):
                first, count = code.let(start_of(task // shares, block, patches)), block
            else:
                first, count = RowTiles(patches, block).span(code, task // shares)
            tiles, inputs, sums = (
                RowTiles(count, self.tile.rows),
                code.scratch(positions * matrix),
                code.scratch(block * row),
            )
            for patch in code.loop(count):
                self._read_patch(
                    code, [*self._origin(code, first + patch), first_channel], Place(inputs, patch * channels), matrix
                )
            for number in code.loop(least(each, panels.count - first_panel)):
                panel = code.let(first_panel + number)
                for position in code.loop(positions):
                    weights = (panel * positions + position) * channels * panels.width
                    for tile in code.loop(tiles.count):
                        start, height = tiles.span(code, tile)
                        for numbers in tiles.variants(code, height):
                            product.write(
                                inputs,
                                [position * matrix + (start + n) * channels for n in numbers],
                                Place(code[self.packed.storage], weights),
                                Place(sums, code.let(start * row + position * panels.width)),
                                row,
                                prefetch=Prefetch(
                                    channels * panels.width, tiles.count, tile, ceil_div(block, self.tile.rows)
                                ),
                            )
                for patch in code.loop(count):
                    origin = [*self._origin(code, first + patch), first_channel]
                    self._write_patch(code, origin, Place(sums, patch * row), panel)

    def _lines(self, code: Code, axis: int, origin: Index) -> list[tuple[Index, Vector | None]]:
        """Returns each row or column that a patch reads. One that may be padding has a factor, which is 0 if it is."""
        extent, last = self.window.source[axis], (self._counts[axis] - 1) * self._size
        found: list[tuple[Index, Vector | None]] = []
        for shift in range(-self.window.padding[axis], self._size + 2 - self.window.padding[axis]):
            if shift >= 0 and is_surely_within(last + shift + 1, extent):
                found.append((origin + shift, None))
                continue
            line = tirx.const(0, "int32") + origin + shift
            factor = code.constant(0).unless(between(line, 0, extent - 1), 1)
            found.append((code.let(tirx.max(least(line, extent - 1), 0)), factor))
        return found

    def _read_patch(self, code: Code, origin: list[Index], into: Place, matrix: int) -> None:
        image, rows, columns = origin[0], self._lines(code, 0, origin[1]), self._lines(code, 1, origin[2])
        for channel, lanes in code.vectors(self._depth):

            def read(y: Index, x: Index, channel: Index = channel, lanes: int = lanes) -> Vector:
                return code.load(self.image, [((0,), image), ((1,), y), ((2,), x), ((3,), origin[3] + channel)], lanes)

            lines = [_forward([read(y, x) * keep if keep else read(y, x) for x, keep in columns]) for y, _ in rows]
            for x, column in enumerate(zip(*lines, strict=True)):
                kept = [value * keep if keep else value for value, (_, keep) in zip(column, rows, strict=True)]
                for y, value in enumerate(_forward(kept)):
                    into.memory.store(into.at + (y * len(rows) + x) * matrix + channel, value)

    def _write_patch(self, code: Code, origin: list[Index], sums: Place, panel: Index) -> None:
        first = code.let(self.panels.start(panel))
        size, side, (image, top, left, first_channel) = self._size, self._size + 2, origin
        extents = [least(size, self.window.result[axis] - start) for axis, start in enumerate((top, left))]
        for column, lanes in code.vectors(self.panels.used(0)):
            loaded = [sums.memory.load(sums.at + n * self.panels.width + column, lanes) for n in range(side * side)]
            values = _both_ways(_backward, [loaded[y * side : (y + 1) * side] for y in range(side)])
            results = code.scratch(len(values) * lanes)
            for number, value in enumerate(values):
                results.store(number * lanes, value)
            typical = _in_pairs(Vector.__add__, [*map(_magnitude, loaded)]) * _USUAL_SHARES[size]
            for _ in code.when(_is_drowned(_in_pairs(Vector.at_most, [*map(_magnitude, values)]), typical)):
                for y in code.loop(extents[0]):
                    for x in code.loop(extents[1]):
                        at = code.let((y * size + x) * lanes)
                        for _ in code.when(_is_drowned(_magnitude(results.load(at, lanes)), typical)):
                            weights = [((0,), panel), ((1,), ceil_div(column, lanes))]
                            results.store(
                                at, self._directly(code, [image, top + y, left + x, first_channel], weights, lanes)
                            )
            for y in code.loop(extents[0]):
                line = [((0,), image), ((1,), top + y), ((3,), first + column)]
                self._store_line(code, line, left, extents[1], Place(results, y * size * lanes), lanes)

    def _store_line(self, code: Code, line: Position, left: Index, count: Index, results: Place, lanes: int) -> None:
        self.epilogue.store_each(
            code, count, lambda x: [([*line, ((2,), left + x)], results.memory.load(results.at + x * lanes, lanes))]
        )

    def _directly(self, code: Code, pixel: list[Index], weights: Position, lanes: int) -> Vector:
        """Computes one pixel in the usual way, which reads only its own window."""
        window, channels = self.window, self._depth
        totals = [Variable(code.constant(0, lanes)) for _ in range(math.gcd(channels, 4))]
        for tap in code.loop(9):
            y = code.let(pixel[1] + tap // 3 - window.padding[0])
            x = code.let(pixel[2] + tap % 3 - window.padding[1])
            for _ in code.when(tirx.all(between(y, 0, window.source[0] - 1), between(x, 0, window.source[1] - 1))):
                for step in code.loop(channels // len(totals)):
                    for number, total in enumerate(totals):
                        channel = step * len(totals) + number
                        value = code.load(
                            self.image, [((0,), pixel[0]), ((1,), y), ((2,), x), ((3,), pixel[3] + channel)]
                        )
                        weight = code.load(self.weights, [*weights, ((2,), tap * channels + channel)], lanes)
                        total.value = weight.times_plus(value, total.value)
        return _in_pairs(Vector.__add__, [total.value for total in totals])
