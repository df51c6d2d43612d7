"""Schedules the loops of the functions that TVM makes for operators without a kernel of Lockstep's.

TVM checks every primitive that is used here, so a schedule that it accepts changes no result.
"""

import contextlib
import math
from typing import Any

import tvm
from tvm import s_tir, tirx

from lockstep_services.engines.tvm.cpu import Cpu, largest_divisor
from lockstep_services.engines.tvm.kernels.code import MIN_PARALLEL_WORK

Block = Any
Loop = Any

_SPATIAL, _REDUCTION = 0, 2
# Inlining multiplies expressions' sizes. This bounds the product of their printed lengths.
_INLINE_BUDGET = 4_000_000


class _Scheduler:
    """Applies the scheduling rules to one function."""

    def __init__(self, function: Any, cpu: Cpu) -> None:
        self.schedule = s_tir.Schedule(function)
        self._cpu = cpu

    def _blocks(self) -> list[Block]:
        return list(self.schedule.get_child_blocks(self.schedule.get_sblock("root")))

    def _kinds(self, block: Block) -> list[int]:
        return [int(variable.iter_type) for variable in self.schedule.get(block).iter_vars]

    def _extent(self, *loops: Loop) -> int:
        return math.prod(int(self.schedule.get(loop).extent) for loop in loops)

    def _parallel(self, loops: list[Loop], work: int) -> None:
        if loops and self._cpu.threads > 1 and work >= MIN_PARALLEL_WORK and self._extent(*loops) > 1:
            self.schedule.parallel(self.schedule.fuse(*loops))

    def _vector_width(self, loop: Loop) -> int:
        width = math.gcd(self._extent(loop), self._cpu.lanes)
        return width if width >= 4 else 1

    def _in_registers(self, loop: Loop) -> None:
        vectors, lane = self.schedule.split(loop, [None, math.gcd(self._extent(loop), self._cpu.lanes)])
        self.schedule.unroll(vectors)
        self.schedule.vectorize(lane)

    def _size(self, block: Block) -> int:
        return self._extent(*self.schedule.get_loops(block))

    def inline_pointwise(self) -> None:
        schedule = self.schedule
        for block in self._blocks():
            if set(self._kinds(block)) - {_SPATIAL}:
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
        for block in self._blocks():
            self._any_block(block)

    def _any_block(self, block: Block) -> None:
        """Spreads the outer axes over threads, and vectorises the last one."""
        schedule, kinds = self.schedule, self._kinds(block)
        loops = list(schedule.get_loops(block))
        spatial = kinds.count(_SPATIAL)
        if not spatial or len(loops) != len(kinds) or kinds[spatial:] != [_REDUCTION] * (len(kinds) - spatial):
            return
        work, outer, sums = self._extent(*loops), loops[:spatial], loops[spatial:]
        width = self._vector_width(outer[-1])
        if width == 1:
            self._parallel(outer if sums or self._extent(*outer[:-1]) == 1 else outer[:-1], work)
            return
        # A sum needs several vectors in flight, and reads whole cache lines best.
        width *= largest_divisor(self._extent(outer[-1]) // width, 4) if sums else 1
        vectors, lane = schedule.split(outer[-1], [None, width])
        schedule.reorder(vectors, *sums, lane)
        self._in_registers(lane)
        few = self._extent(*outer[:-1]) < 4 * self._cpu.threads
        self._parallel([*outer[:-1], vectors] if few else outer[:-1], work)
        if sums:
            schedule.decompose_reduction(block, sums[0])


def schedule_function(function: Any, cpu: Cpu) -> Any:
    # Loops of unknown extent raise TypeError.
    with contextlib.suppress(s_tir.ScheduleError, TypeError):
        scheduler = _Scheduler(function, cpu)
        scheduler.inline_pointwise()
        scheduler.apply()
        return scheduler.schedule.mod["main"]
    return function


def _has_blocks(function: Any) -> bool:
    return isinstance(function, tirx.PrimFunc) and type(function.body).__name__ == "SBlockRealize"


def scheduled(module: Any, cpu: Cpu) -> dict[Any, Any]:
    """Returns the scheduled form of each function that has one."""
    # A bare reshape becomes a view later, but only in the form that it has now.
    return {
        name: schedule_function(function, cpu)
        for name, function in module.functions_items()
        if _has_blocks(function) and not tvm.relax.analysis.has_reshape_pattern(function)
    }
