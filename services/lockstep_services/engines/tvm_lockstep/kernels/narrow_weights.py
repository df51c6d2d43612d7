"""Reads weights of 4 or 8 bits that have a scale for each block of the depth. Only registers and caches widen them.

One or two rows, as in a decoding step, meet the codes in registers. More rows share a panel that is widened in the
cache.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep_services.engines.tvm_lockstep.graph.views import Index, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.tiles import Panels
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Memory, Place, Variable, Vector

# The weights come from memory, so they are asked for this far ahead.
_WORDS_AHEAD = 512
_WORDS_IN_A_LINE = 16


@dataclass(frozen=True)
class NarrowWeights:
    panels: Panels
    bits: int
    # This is [panel, word, width]. A word holds the codes of one column for several steps, the first in its low bits.
    words: View
    # These are [panel, block, width]. A zero point that all blocks share is a number.
    scales: View
    zeros: View | float

    @classmethod
    def of(cls, panels: Panels, codes: View, scales: View, zeros: View) -> "NarrowWeights":
        values, points = codes.numpy(), zeros.numpy()
        bits = 4 if values.max() < 16 and len(values) // scales.shape[0] % 8 == 0 else 8
        count = 32 // bits
        words = sum(values[step::count].astype(np.uint32) << bits * step for step in range(count))
        is_shared = bool((points == points.flat[0]).all())
        is_whole = bool((points == points.astype(np.uint8)).all())
        return cls(
            panels,
            bits,
            View.of(panels.packed(np.asarray(words).view(np.int32))),
            View.of(panels.packed(scales.numpy())),
            float(points.flat[0])
            if is_shared
            else View.of(panels.packed(points.astype(np.uint8) if is_whole else points)),
        )

    @property
    def _columns(self) -> range:
        return range(0, self.panels.width, self.panels.lanes)

    def _of_block(self, code: Code, view: View, panel: Index, block: Index) -> list[Vector]:
        return [code.load(view, [((0,), panel), ((1,), block), ((2,), x)], self.panels.lanes) for x in self._columns]

    def _steps(self, code: Code, panel: Index, block: Index) -> Iterator[tuple[Index, list[Vector]]]:
        """Loops over a block, and gives each step with its codes less their zero points, which are exact."""
        lanes, memory, count = self.panels.lanes, code[self.words.storage], 32 // self.bits
        if isinstance(self.zeros, View):
            offsets = [zero * -1 for zero in self._of_block(code, self.zeros, panel, block)]
        else:
            offsets = [code.constant(-self.zeros, lanes) for _ in self._columns]
        each = self.words.shape[1] // self.scales.shape[1]
        for number in code.loop(each):
            at = code.let(self.words.at([((0,), panel), ((1,), block * each + number)]))
            for line in range(0, self.panels.width, _WORDS_IN_A_LINE):
                memory.prefetch(at + _WORDS_AHEAD + line)
            words = [memory.load(at + column, lanes) for column in self._columns]
            for step in range(count):
                words = [word >> 16 for word in words] if step == count // 2 else words
                # A code is masked where it lies, and the multiply-add that takes off its zero point also shifts it.
                shift = step % (count // 2) * self.bits
                codes = ((word & ((1 << self.bits) - 1 << shift)).cast("float32") for word in words)
                values = [one.times_plus(2.0**-shift, offset) for one, offset in zip(codes, offsets, strict=True)]
                yield (block * each + number) * count + step, values

    def unpack(self, code: Code, panel: Index, into: Place) -> None:
        """Writes a panel as float32 [depth, width], for many rows to use."""
        for block in code.loop(self.scales.shape[1]):
            scales = self._of_block(code, self.scales, panel, block)
            for step, values in self._steps(code, panel, block):
                for column, value, scale in zip(self._columns, values, scales, strict=True):
                    into.memory.store(into.at + step * self.panels.width + column, value * scale)

    def multiply(self, left: Memory, rows: Sequence[Index], stride: Index, panel: Index, sums: Memory) -> None:
        """Stores the products of a few rows with a panel, as [row, width]."""
        code, lanes, width = left.code, self.panels.lanes, self.panels.width
        places = [row * width + column for row in range(len(rows)) for column in self._columns]
        for place in places:
            sums.store(place, code.constant(0, lanes))
        for block in code.loop(self.scales.shape[1]):
            totals = [Variable(code.constant(0, lanes)) for _ in places]
            for step, values in self._steps(code, panel, block):
                for number, row in enumerate(rows):
                    factor = left.load(row + step * stride).widened(lanes)
                    for total, value in zip(totals[number * len(values) :], values, strict=False):
                        total.value = factor.times_plus(value, total.value)
            scales = self._of_block(code, self.scales, panel, block) * len(rows)
            for place, total, scale in zip(places, totals, scales, strict=True):
                sums.store(place, total.value.times_plus(scale, sums.load(place, lanes)))
