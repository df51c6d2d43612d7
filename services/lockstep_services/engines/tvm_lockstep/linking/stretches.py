"""Groups the kernels between two of TVM's operators, and decides where their threads meet and their tensors lie."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, bound, ceil_div, usual
from lockstep_services.engines.tvm_lockstep.graph.views import Storage
from lockstep_services.engines.tvm_lockstep.planner import Handover, Launch

_LINE_BYTES = 64


@dataclass(frozen=True)
class Stretch:
    """Holds kernels that one call of the virtual machine runs, with the threads started once."""

    # The kernels of a phase do not need each other's results, so the threads meet only between phases.
    phases: list[list[Launch]]
    # These are tensors of the virtual machine: those that it is given, and those that it makes for later calls.
    given: list[Storage]
    made: list[Storage]
    # Any other result lies this many bytes into one block of memory, the arena.
    offsets: dict[Storage, Extent]
    arena_bytes: Extent

    @property
    def written(self) -> set[Storage]:
        return {launch.written for phase in self.phases for launch in phase}


def _touched(call: Launch | Handover) -> list[Storage]:
    return [*(view.storage for view in call.operands), call.written]


def _phases(launches: Sequence[Launch]) -> list[list[Launch]]:
    phases: list[list[Launch]] = [[]]
    for launch in launches:
        if {one.written for one in phases[-1]}.intersection(launch.read):
            phases.append([])
        phases[-1].append(launch)
    return phases


def _bytes(storage: Storage) -> Extent:
    size = math.prod(storage.shape) * np.dtype(storage.dtype).itemsize
    return ceil_div(size, _LINE_BYTES) * _LINE_BYTES


def _arena(phases: Sequence[Sequence[Launch]], private: set[Storage]) -> tuple[dict[Storage, Extent], Extent]:
    """Gives each storage a slot. One that was freed lately is likely to be in the cache still."""
    ends = {one: number for number, phase in enumerate(phases) for call in phase for one in _touched(call)}
    slots, sizes, free = dict[Storage, int](), list[Extent](), list[int]()
    for number, phase in enumerate(phases):
        for storage in (launch.written for launch in phase if launch.written in private):
            if storage in slots:
                continue
            size = _bytes(storage)
            if not free:
                free.append(len(sizes))
                sizes.append(size)
            slot = min(reversed(free), key=lambda one: usual(bound(sizes[one], size) - sizes[one]))
            free.remove(slot)
            slots[storage], sizes[slot] = slot, bound(sizes[slot], size)
        free += [slot for storage, slot in slots.items() if ends[storage] == number]
    starts = [0, *itertools.accumulate(sizes)]
    return {storage: starts[slot] for storage, slot in slots.items()}, starts[-1]


def _hoisted(calls: Sequence[Launch | Handover]) -> list[Launch | Handover]:
    """Moves each of TVM's operators before the kernels that it does not need, so that fewer stretches are left."""
    ordered: list[Launch | Handover] = []
    waiting: list[Launch] = []
    for call in calls:
        if isinstance(call, Launch):
            waiting.append(call)
            continue
        if call is calls[-1] or {one.written for one in waiting}.intersection(_touched(call)):
            ordered += waiting
            waiting = []
        ordered.append(call)
    return ordered


def in_stretches(calls: Sequence[Launch | Handover]) -> Iterator[Stretch | Handover]:
    calls = _hoisted(calls)
    last_uses = {storage: number for number, call in enumerate(calls) for storage in _touched(call)}
    earlier, done = set[Storage](), 0
    for _, grouped in itertools.groupby(calls, type):
        group = [*grouped]
        done += len(group)
        yield from (call for call in group if isinstance(call, Handover))
        if launches := [call for call in group if isinstance(call, Launch)]:
            touched = dict.fromkeys(one for launch in launches for one in _touched(launch) if one.values is None)
            new = [one for one in touched if one not in earlier]
            phases, private = _phases(launches), {one for one in new if last_uses[one] < done}
            given, made = [one for one in touched if one in earlier], [one for one in new if one not in private]
            yield Stretch(phases, given, made, *_arena(phases, private))
        earlier |= {call.written for call in group}
