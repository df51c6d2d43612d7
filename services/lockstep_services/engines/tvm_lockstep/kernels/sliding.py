"""Writes depthwise convolutions and poolings. Neighbouring results share each value that is loaded."""

import math
from collections import defaultdict
from dataclasses import dataclass

from lockstep_services.engines.tvm_lockstep.graph.nodes import MOST_TAPS_IN_REGISTERS, Sliding
from lockstep_services.engines.tvm_lockstep.graph.sizes import (
    ceil_div,
    is_fixed,
)
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.indices import (
    between,
    is_below,
    start_of,
)
from lockstep_services.engines.tvm_lockstep.kernels.pointwise import Epilogue, maximum
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Memory, Variable, Vector


def identity(what: Sliding) -> float:
    return -math.inf if what.kind == "max" else 0


def combined(what: Sliding, total: Vector, value: Vector, weight: list[Vector]) -> Vector:
    if weight:
        return value.times_plus(weight[0], total)
    return maximum(total, value) if what.kind == "max" else total + value


@dataclass(frozen=True)
class SlidingWindows:
    what: Sliding
    # This is [batch, height, width, channels].
    image: View
    # This is [height, width, channels], and a pooling has none.
    weights: View | None
    epilogue: Epilogue

    def write(self, code: Code) -> None:
        width, together = self.epilogue.result.shape[2], self.what.tile.rows
        if is_fixed(width):
            starts = [start_of(number, min(together, width), width) for number in range(ceil_div(width, together))]
            self._write_groups(code, min(together, width), starts)
            return
        # An image of symbolic width has been padded.
        for _ in code.when(is_below(width, together)):
            self._write_groups(code, 1, [])
        for _ in code.when(is_below(together - 1, width)):
            self._write_groups(code, together, [])

    def _write_groups(self, code: Code, together: int, starts: list[int]) -> None:
        window, (batch, height, width, channels) = self.what.window, self.epilogue.result.shape
        # A group that reaches into the padding has code of its own, which leaves those taps out.
        inside = [n for n, start in enumerate(starts) if self._taps(together, start) == self._taps(together, None)]
        work, groups = math.prod((batch, height, width, channels, *window.kernel)) // 4, ceil_div(width, together)
        for task in code.tasks(batch * height * groups, work):
            line, group = code.let(task // groups), code.let(task % groups)
            first, results = code.let(start_of(group, together, width)), code.scratch(together * code.cpu.lanes)
            for channel, lanes in code.vectors(channels):
                for number in (number for number in range(len(starts)) if number not in inside):
                    for _ in code.when(between(group, number, number)):
                        self._group(code, line, first, channel, lanes, together, starts[number], results)
                for _ in code.when(between(group, inside[0], inside[-1]) if inside else not starts):
                    self._group(code, line, first, channel, lanes, together, None, results)
                self._finish(code, [((0, 1), line), ((3,), channel)], first, together, results, lanes)

    def _finish(self, code: Code, position: Position, first: Index, count: int, results: Memory, lanes: int) -> None:
        self.epilogue.store_each(
            code, count, lambda n: [([*position, ((2,), first + n)], results.load(n * lanes, lanes))]
        )

    def _taps(self, together: int, start: int | None) -> dict[int, list[tuple[int, int]]]:
        """Maps each column that a group reads, counted from its first, to the results and the taps that use it."""
        window, found = self.what.window, defaultdict(list)
        for result in range(together):
            for tap in range(window.kernel[1]):
                column = result * window.stride[1] + tap * window.dilation[1]
                if start is None or 0 <= start * window.stride[1] + column - window.padding[1] < window.source[1]:
                    found[column].append((result, tap))
        return dict(sorted(found.items()))

    def _group(
        self,
        code: Code,
        line: Index,
        first: Index,
        channel: Index,
        lanes: int,
        together: int,
        start: int | None,
        results: Memory,
    ) -> None:
        window, height = self.what.window, self.epilogue.result.shape[1]
        totals = [Variable(code.constant(identity(self.what), lanes)) for _ in range(together)]
        for tap_row in code.loop(window.kernel[0]):
            y = code.let(line % height * window.stride[0] + tap_row * window.dilation[0] - window.padding[0])
            for _ in code.when(between(y, 0, window.source[0] - 1)):
                row: Position = [((0,), line // height), ((1,), y), ((3,), channel)]
                if window.kernel[1] > MOST_TAPS_IN_REGISTERS:
                    self._by_tap(code, row, [((0,), tap_row), ((2,), channel)], first, totals)
                    continue
                places = ([((0,), tap_row), ((1,), tap), ((2,), channel)] for tap in range(window.kernel[1]))
                weights = [code.load(self.weights, place, lanes) for place in places] if self.weights else []
                for column, uses in self._taps(together, start).items():
                    value = self._read(code, row, first * window.stride[1] + column, lanes)
                    for result, tap in uses:
                        totals[result].value = combined(self.what, totals[result].value, value, weights[tap : tap + 1])
        for number, total in enumerate(totals):
            results.store(number * lanes, total.value)

    def _read(self, code: Code, row: Position, column: Index, lanes: int) -> Vector:
        value = code.load(self.image, [*row, ((2,), column - self.what.window.padding[1])], lanes)
        return value - self.what.zero if self.what.zero else value

    def _by_tap(self, code: Code, row: Position, taps: Position, first: Index, totals: list[Variable]) -> None:
        """Loops over a wide window, whose image has been padded."""
        window, lanes = self.what.window, totals[0].value.lanes
        for tap in code.loop(window.kernel[1]):
            weight = [code.load(self.weights, [*taps, ((1,), tap)], lanes)] if self.weights else []
            for number, total in enumerate(totals):
                value = self._read(code, row, (first + number) * window.stride[1] + tap * window.dilation[1], lanes)
                total.value = combined(self.what, total.value, value, weight)
