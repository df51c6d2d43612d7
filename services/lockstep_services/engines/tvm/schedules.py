"""Schedules the loops of fused functions, by their stages' shapes.

TVM checks every primitive that is used here, so a schedule that it accepts changes no result.
"""

import contextlib
import math
from typing import Any

import tvm
from tvm import s_tir, tirx

from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm.kernels import BAND_KB, ROW, STAGED, TILE, UNROLL, WORDS

Block = Any
Loop = Any

_SPATIAL, _REDUCTION = 0, 2
# Below this many operations, waking the other threads costs more than it saves.
_MIN_PARALLEL_WORK = 1 << 13
# One operand may take this much of the L2 cache while the other streams past it.
_CACHE_BYTES = 1 << 18
# Inlining multiplies expressions' sizes. This bounds the product of their printed lengths.
_INLINE_BUDGET = 4_000_000


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if number % divisor == 0)


class _Scheduler:
    """Applies the scheduling rules to one function."""

    def __init__(self, function: Any, cpu: Cpu) -> None:
        self.schedule = s_tir.Schedule(function)
        self._cpu = cpu

    def _blocks(self) -> list[Block]:
        return list(self.schedule.get_child_blocks(self.schedule.get_sblock("root")))

    def _is(self, block: Block, *stages: str) -> bool:
        return bool(self.schedule.get(block).name_hint.startswith(stages))

    def _kinds(self, block: Block) -> list[int]:
        return [int(variable.iter_type) for variable in self.schedule.get(block).iter_vars]

    def _extent(self, *loops: Loop) -> int:
        return math.prod(int(self.schedule.get(loop).extent) for loop in loops)

    def _parallel(self, loops: list[Loop], work: int) -> None:
        if loops and self._cpu.threads > 1 and work >= _MIN_PARALLEL_WORK and self._extent(*loops) > 1:
            self.schedule.parallel(self.schedule.fuse(*loops))

    def _vector_width(self, loop: Loop) -> int:
        width = self._cpu.vector_width(self._extent(loop))
        return width if width >= 4 else 1

    def _in_registers(self, loop: Loop) -> None:
        vectors, lane = self.schedule.split(loop, [None, self._cpu.vector_width(self._extent(loop))])
        self.schedule.unroll(vectors)
        self.schedule.vectorize(lane)

    def _size(self, block: Block) -> int:
        return self._extent(*self.schedule.get_loops(block))

    def _vectorise(self, loop: Loop) -> None:
        # A ragged loop is left to LLVM, which gives it a vector body and a scalar tail.
        if (width := self._vector_width(loop)) > 1:
            self.schedule.vectorize(self.schedule.split(loop, [None, width])[1])

    def inline_pointwise(self) -> None:
        schedule = self.schedule
        for block in self._blocks():
            if self._is(block, STAGED, ROW) or set(self._kinds(block)) - {_SPATIAL}:
                continue
            consumers = schedule.get_consumers(block)
            # A reduction or a broadcast would compute each element many times.
            size = self._size(block)
            if not consumers or any(
                _REDUCTION in self._kinds(c) or self._size(c) > 2 * size + self._cpu.lanes for c in consumers
            ):
                continue
            sizes = [len(str(schedule.get(stage).body)) for stage in (block, *consumers)]
            if sizes[0] * max(sizes[1:]) <= _INLINE_BUDGET:
                with contextlib.suppress(s_tir.ScheduleError):
                    schedule.compute_inline(block)

    def apply(self) -> None:
        blocks = self._blocks()
        if any(self._is(block, ROW) for block in blocks):
            first = next(index for index, block in enumerate(blocks) if self._is(block, ROW))
            self._rows(blocks[first:-1], blocks[-1])
            blocks = blocks[:first]
        for block in [block for block in blocks if self._is(block, TILE)]:
            result = self.schedule.get_consumers(block)[0]
            blocks = [b for b in blocks if not any(self._same(b, done) for done in (block, result))]
            self._tiles(block, result)
        for block in blocks:
            self._any_block(block)

    def apply_plainly(self) -> None:
        for block in self._blocks():
            self._any_block(block)

    def _same(self, one: Block, other: Block) -> bool:
        return bool(self.schedule.get_sref(one).same_as(self.schedule.get_sref(other)))

    def _tiles(self, block: Block, result: Block) -> None:
        """Sums each tile in registers, and passes it through the fused epilogue on its way to memory."""
        schedule = self.schedule
        reductions = self._kinds(block).count(_REDUCTION)
        loops = schedule.get_loops(block)
        row_tiles, panels, height, width = map(self._extent, loops[-reductions - 4 : -reductions])
        depth, work = self._extent(*loops[-reductions:]), self._extent(*loops)
        # Weights that fit in the cache are swept once per row tile. Others are swept once per band of rows.
        band_kb, unroll = (int(schedule.get(block).annotations[name]) for name in (BAND_KB, UNROLL))
        weights_fit = 4 * depth * panels * width <= _CACHE_BYTES
        band_bytes = band_kb << 10 or (0 if weights_fit else 4 * _CACHE_BYTES)
        band = _largest_divisor(row_tiles, band_bytes // (4 * height * self._extent(loops[-1])))

        *batch, rows, columns = schedule.get_loops(result)
        bands, row_tile, row = schedule.split(rows, [None, band, height])
        panel, column = schedule.split(columns, [None, width])
        schedule.reorder(bands, panel, row_tile, row, column)
        schedule.compute_at(block, row_tile, preserve_unit_loops=True)
        if self._extent(column) * panels == int(schedule.get(result).iter_vars[-1].dom.extent):
            self._vectorise(column)
        self._parallel([*batch, bands, panel, row_tile], work)

        tile_row, tile_column, *sums = schedule.get_loops(block)[-reductions - 2 :]
        schedule.reorder(*sums, tile_row, tile_column)
        schedule.unroll(tile_row)
        self._in_registers(tile_column)
        schedule.set_scope(block, 0, "local")
        schedule.decompose_reduction(block, sums[0])
        if (steps := _largest_divisor(self._extent(sums[-1]), unroll)) > 1:
            schedule.unroll(schedule.split(sums[-1], [None, steps])[1])

    def _rows(self, stages: list[Block], result: Block) -> None:
        schedule = self.schedule
        *outer, last = schedule.get_loops(result)
        work = 4 * self._size(stages[0])
        for stage in reversed(stages) if outer else []:
            schedule.compute_at(stage, outer[-1], preserve_unit_loops=True)
        self._vectorise(last)
        self._parallel(outer, work)
        for stage in stages:
            loops = schedule.get_loops(stage)
            if _REDUCTION not in self._kinds(stage):
                self._vectorise(loops[-1])
                continue
            schedule.reorder(loops[-1], loops[-2])
            schedule.vectorize(loops[-2])
            schedule.decompose_reduction(stage, loops[-1])

    def _any_block(self, block: Block) -> None:
        """Spreads the outer axes over threads, and vectorises the last one."""
        schedule, kinds = self.schedule, self._kinds(block)
        loops = list(schedule.get_loops(block))
        spatial = kinds.count(_SPATIAL)
        if not spatial or len(loops) != len(kinds) or kinds[spatial:] != [_REDUCTION] * (len(kinds) - spatial):
            return
        work, outer, sums = self._extent(*loops), loops[:spatial], loops[spatial:]
        # LLVM sees that packing is a plain copy only if it is left as scalar code.
        width = 1 if self._is(block, WORDS) else self._vector_width(outer[-1])
        if width == 1:
            self._parallel(outer if sums or self._extent(*outer[:-1]) == 1 else outer[:-1], work)
            return
        # A sum needs several vectors in flight, and reads whole cache lines best.
        width *= _largest_divisor(self._extent(outer[-1]) // width, 4) if sums else 1
        vectors, lane = schedule.split(outer[-1], [None, width])
        schedule.reorder(vectors, *sums, lane)
        self._in_registers(lane)
        few = self._extent(*outer[:-1]) < 4 * self._cpu.threads
        self._parallel([*outer[:-1], vectors] if few else outer[:-1], work)
        if sums:
            schedule.decompose_reduction(block, sums[0])


def schedule_function(function: Any, cpu: Cpu) -> Any:
    for strategy in (_Scheduler.apply, _Scheduler.apply_plainly):
        # Loops of unknown extent raise TypeError.
        with contextlib.suppress(s_tir.ScheduleError, TypeError):
            scheduler = _Scheduler(function, cpu)
            scheduler.inline_pointwise()
            strategy(scheduler)
            return scheduler.schedule.mod["main"]
    return function


def _has_blocks(function: Any) -> bool:
    return isinstance(function, tirx.PrimFunc) and type(function.body).__name__ == "SBlockRealize"


def schedule_module(module: Any, cpu: Cpu) -> Any:
    for name, function in module.functions_items():
        # A bare reshape becomes a view later, but only in the form that it has now.
        if _has_blocks(function) and not tvm.relax.analysis.has_reshape_pattern(function):
            module[name] = schedule_function(function, cpu)
    return module
