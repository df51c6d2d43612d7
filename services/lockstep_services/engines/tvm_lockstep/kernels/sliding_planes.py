"""Writes depthwise convolutions and poolings of images that lie channels-first, with vectors along their rows.

A wide image that comes in that layout, such as the model's input, is computed in it.
"""

import math
from dataclasses import dataclass

from lockstep_services.engines.tvm_lockstep.graph.nodes import Sliding
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent
from lockstep_services.engines.tvm_lockstep.graph.views import Index, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.indices import (
    between,
    start_of,
)
from lockstep_services.engines.tvm_lockstep.kernels.pointwise import Epilogue
from lockstep_services.engines.tvm_lockstep.kernels.sliding import combined, identity
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Memory, Variable, Vector

# A task makes at most this many rows, so that its padded copy stays in the first cache.
_BAND = 16
# These rows of the result share each vector that is loaded.
_TOGETHER = 4


@dataclass(frozen=True)
class SlidingPlanes:
    what: Sliding
    # This is [batch, channels, height, width].
    image: View
    # This is [height, width, channels], and a pooling has none.
    weights: View | None
    epilogue: Epilogue

    def _reach(self, axis: int, results: int) -> Extent:
        window = self.what.window
        return (results - 1) * window.stride[axis] + (window.kernel[axis] - 1) * window.dilation[axis] + 1

    @property
    def _pitch(self) -> Extent:
        """Returns the length of a padded row. A strided load reads a little past its last tap."""
        window = self.what.window
        return max(self._reach(1, window.result[1]) + window.stride[1] - 1, window.padding[1] + window.source[1])

    def write(self, code: Code) -> None:
        window, (batch, channels, height, width) = self.what.window, self.epilogue.result.shape
        bands = math.ceil(height / _BAND)
        band = math.ceil(height / bands)
        together, work = min(_TOGETHER, band), math.prod((batch, channels, height, width, *window.kernel)) // 4
        for task in code.tasks(batch * channels * bands, work):
            plane, top = code.let(task // bands), code.let(start_of(task % bands, band, height))
            padded = self._padded_rows(code, plane, top, self._reach(0, band))
            for group in code.loop(math.ceil(band / together)):
                first = code.let(start_of(group, together, band))
                for x, lanes in code.vectors(width):
                    corner = first * window.stride[0] * self._pitch + x * window.stride[1]
                    for n, total in enumerate(self._totals(code, padded, corner, plane % channels, together, lanes)):
                        self.epilogue.store(code, [((0, 1), plane), ((2,), top + first + n), ((3,), x)], total)

    def _padded_rows(self, code: Code, plane: Index, top: Index, count: int) -> Memory:
        window, padded, filler = self.what.window, code.scratch(count * self._pitch), identity(self.what)
        left, width = window.padding[1], window.source[1]

        def fill(row: Index, start: int, end: int) -> None:
            for x, lanes in code.vectors(end - start) if end > start else ():
                padded.store(row * self._pitch + start + x, code.constant(filler, lanes))

        for row in code.loop(count):
            y = code.let(top * window.stride[0] + row - window.padding[0])
            for _ in code.when(between(y, 0, window.source[0] - 1)):
                fill(row, 0, left)
                for x, lanes in code.vectors(width):
                    value = code.load(self.image, [((0, 1), plane), ((2,), y), ((3,), x)], lanes)
                    padded.store(row * self._pitch + left + x, value)
                fill(row, left + width, self._pitch)
            for is_outside in (y < 0, y >= window.source[0]):
                for _ in code.when(is_outside):
                    fill(row, 0, self._pitch)
        return padded

    def _totals(self, code: Code, padded: Memory, corner: Index, channel: Index, rows: int, lanes: int) -> list[Vector]:
        window = self.what.window
        totals, step = [Variable(code.constant(identity(self.what), lanes)) for _ in range(rows)], window.stride[1]
        for column in code.loop(window.kernel[1]):
            places = ([((0,), tap), ((1,), column), ((2,), channel)] for tap in range(window.kernel[0]))
            weights, values = [code.load(self.weights, one) for one in places] if self.weights else [], {}
            for result, total in enumerate(totals):
                for tap in range(window.kernel[0]):
                    if (row := result * window.stride[0] + tap * window.dilation[0]) not in values:
                        value = padded.load(corner + row * self._pitch + column * window.dilation[1], lanes * step)
                        values[row] = value.shuffled(range(0, lanes * step, step)) if step > 1 else value
                    total.value = combined(self.what, total.value, values[row], weights[tap : tap + 1])
        return [total.value for total in totals]
