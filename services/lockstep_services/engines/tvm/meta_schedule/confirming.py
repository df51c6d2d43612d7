"""Times the winning schedules inside the model. One that wins alone, with its weights in the cache, can lose there."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from lockstep_services.engines.tvm.meta_schedule.database import Database
from lockstep_services.engines.tvm.virtual_machine import LocalVm

_ROUNDS = 16


def _milliseconds(vm: LocalVm, database: Database) -> dict[str, float]:
    """Returns the time of one run in each task, by the task's name."""
    tasks = database.task_names()
    times = defaultdict[str, float](float)
    for call in vm.profile(1):
        times[tasks.get(call.name.removesuffix("_prepacked"), "")] += call.ms
    return times


def drop_losers(database: Database, vms: Sequence[LocalVm]) -> None:
    """Records the rules' schedule as the best wherever it is. `vms` hold the tuned model and the untuned one."""
    ratios = defaultdict(list)
    for turn in range(_ROUNDS):
        times = {vm: _milliseconds(vm, database) for vm in (vms if turn % 2 else vms[::-1])}
        tuned, untuned = (times[vm] for vm in vms)
        for name in tuned.keys() & untuned.keys():
            ratios[name].append(tuned[name] / untuned[name])
    for task in database.tasks:
        ratio = statistics.median(ratios[task.name.name_hint] or [0])
        if task.best and task.best.is_trial and ratio > 1:
            rules = next(record for record in task.records if not record.is_trial)
            database.add(task, task.read(rules).trace, task.best.seconds / ratio)
