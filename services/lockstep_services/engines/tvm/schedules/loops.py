"""Schedules any function's loops: it inlines pointwise blocks, spreads loops over threads and vectorises them."""

import contextlib
import math
from typing import Any

import tvm
from tvm import s_tir, tirx

from lockstep_services.engines.tvm.cpu import MIN_PARALLEL_WORK, Cpu, largest_divisor

Block = Any
Loop = Any

SPATIAL = 0
REDUCTION = 2
# Inlining multiplies expressions' sizes. This bounds the product of their printed lengths.
_INLINE_BUDGET = 4_000_000


class Scheduler:
    """Applies the rules that suit every block to one function."""

    def __init__(self, function: Any, cpu: Cpu) -> None:
        self.schedule = s_tir.Schedule(function)
        self.cpu = cpu

    def blocks(self) -> list[Block]:
        return list(self.schedule.get_child_blocks(self.schedule.get_sblock("root")))

    def kinds(self, block: Block) -> list[int]:
        return [int(variable.iter_type) for variable in self.schedule.get(block).iter_vars]

    def extent(self, *loops: Loop) -> int:
        return math.prod(int(self.schedule.get(loop).extent) for loop in loops)

    def size(self, block: Block) -> int:
        return self.extent(*self.schedule.get_loops(block))

    def parallel(self, loops: list[Loop], work: int) -> None:
        if loops and self.cpu.threads > 1 and work >= MIN_PARALLEL_WORK and self.extent(*loops) > 1:
            self.schedule.parallel(self.schedule.fuse(*loops))

    def vector_width(self, loop: Loop) -> int:
        width = math.gcd(self.extent(loop), self.cpu.lanes)
        return width if width >= 4 else 1

    def in_registers(self, loop: Loop) -> None:
        vectors, lane = self.schedule.split(loop, [None, math.gcd(self.extent(loop), self.cpu.lanes)])
        self.schedule.unroll(vectors)
        self.schedule.vectorize(lane)

    def inline_pointwise(self) -> None:
        schedule = self.schedule
        for block in self.blocks():
            if set(self.kinds(block)) - {SPATIAL}:
                continue
            consumers = schedule.get_consumers(block)
            # A reduction or a broadcast would compute each element many times.
            size = self.size(block)
            if not consumers or any(
                REDUCTION in self.kinds(c) or self.size(c) > 2 * size + self.cpu.lanes for c in consumers
            ):
                continue
            sizes = [len(str(schedule.get(stage).body)) for stage in (block, *consumers)]
            if sizes[0] * max(sizes[1:]) <= _INLINE_BUDGET:
                with contextlib.suppress(s_tir.ScheduleError):
                    schedule.compute_inline(block)

    def any_block(self, block: Block) -> None:
        """Spreads the outer axes over threads, and vectorises the last one."""
        schedule, kinds = self.schedule, self.kinds(block)
        loops = list(schedule.get_loops(block))
        spatial = kinds.count(SPATIAL)
        if not spatial or len(loops) != len(kinds) or kinds[spatial:] != [REDUCTION] * (len(kinds) - spatial):
            return
        work, outer, sums = self.extent(*loops), loops[:spatial], loops[spatial:]
        width = self.vector_width(outer[-1])
        if width == 1:
            self.parallel(outer if sums or self.extent(*outer[:-1]) == 1 else outer[:-1], work)
            return
        # A sum needs several vectors in flight, and reads whole cache lines best.
        width *= largest_divisor(self.extent(outer[-1]) // width, 4) if sums else 1
        vectors, lane = schedule.split(outer[-1], [None, width])
        schedule.reorder(vectors, *sums, lane)
        self.in_registers(lane)
        few = self.extent(*outer[:-1]) < 4 * self.cpu.threads
        self.parallel([*outer[:-1], vectors] if few else outer[:-1], work)
        if sums:
            schedule.decompose_reduction(block, sums[0])


def plain_schedule(function: Any, cpu: Cpu) -> Any:
    """Returns the schedule, which is empty if the rules do not apply."""
    # Loops of unknown extent raise TypeError.
    with contextlib.suppress(s_tir.ScheduleError, TypeError):
        scheduler = Scheduler(function, cpu)
        scheduler.inline_pointwise()
        for block in scheduler.blocks():
            scheduler.any_block(block)
        return scheduler.schedule
    return s_tir.Schedule(function)


def schedulable(module: Any) -> dict[Any, Any]:
    """Returns the functions that have loops to schedule, by their global variables."""
    return {
        name: function
        for name, function in module.functions_items()
        if isinstance(function, tirx.PrimFunc)
        and type(function.body).__name__ == "SBlockRealize"
        # A bare reshape becomes a view later, but only in the form that it has now.
        and not tvm.relax.analysis.has_reshape_pattern(function)
    }
