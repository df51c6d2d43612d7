"""Spends a budget of trials on a model's tasks."""

import math
import random
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lockstep_common.host import cpu_name
from lockstep_services.engine_api.adapter import Job
from lockstep_services.engines.tvm.budget import Budget
from lockstep_services.engines.tvm.devices import DeviceSession, RpcAddress
from lockstep_services.engines.tvm.forking import run_forked
from lockstep_services.engines.tvm.targets import Target
from lockstep_services.engines.tvm_lockstep.tasks import Task
from lockstep_services.engines.tvm_lockstep.tiling import Tile
from lockstep_services.engines.tvm_lockstep.tuning.records import Record, own_records
from lockstep_services.engines.tvm_lockstep.tuning.search import Search, next_tile
from lockstep_services.engines.tvm_lockstep.tuning.trials import time_tile

# A smaller gain may be noise.
_MAX_USEFUL_RATIO = 0.98


class Tuning:
    """Tunes one model. All its state is in the records, so it resumes from them."""

    def __init__(self, job: Job, tasks: Mapping[Task, int], target: Target, address: RpcAddress | None) -> None:
        self._job, self._counts, self._target, self._address = job, tasks, target, address
        where = " ".join(cpu_name().split()) if target.name == "host" and not address else target.name
        self._machine = f"{where}, {target.cpu.target.attrs['mcpu']}, {job.threads} threads"
        self._spaces = {task: task.variations(target.cpu) for task in tasks}
        self._known = own_records(job)
        self._budget = Budget.of(job)
        self._own: dict[Task, list[Record]] = {task: [] for task in tasks}
        by_name = {task.name: task for task in tasks}
        for record in self._known:
            task = by_name.get(record.task)
            if task and record.machine == self._machine and task.takes(record.tile, target.cpu):
                self._own[task].append(record)

    @property
    def covered(self) -> int:
        return sum(map(bool, self._own.values()))

    def best_tiles(self) -> dict[str, Tile]:
        """Returns the best tile of each task where a trial beat the rules, keyed by task name."""
        winners = (self._best(task) for task in self._own)
        return {best.task: best.tile for best in winners if best and (best.relative or 1) < _MAX_USEFUL_RATIO}

    def run(self) -> None:
        budget, done = self._budget.total(len(self._own)), sum(map(len, self._own.values()))
        with tempfile.TemporaryDirectory() as scratch:
            while (done < budget or self._budget.for_each_task) and (
                open_tasks := [task for task in self._own if self._is_open(task)]
            ):
                task = max(open_tasks, key=self._priority)
                number, best = list(self._own).index(task) + 1, self._best(task)
                gain = f", best {best.relative:.2f}×" if best else ""
                sizes = "x".join(map(str, task.sizes))
                self._job.progress(
                    f"trial {done + 1}/{budget}, task {number}/{len(self._own)} ({task.kind} {sizes}){gain}"
                )
                self._try(task, self._next_tile(task), Path(scratch) / str(number))
                done += 1

    def _best(self, task: Task) -> Record | None:
        return min((r for r in self._own[task] if r.relative), key=lambda record: record.relative or 1, default=None)

    def _untried(self, task: Task) -> list[Tile]:
        tried = {record.tile for record in self._own[task]}
        return [tile for tile in self._spaces[task] if tile not in tried]

    def _is_open(self, task: Task) -> bool:
        own, best = self._own[task], self._best(task)
        if len(own) >= (self._budget.for_each_task or math.inf):
            return False
        without_gain = len(own) - (own.index(best) + 1 if best else 0)
        return without_gain < self._budget.patience and bool(self._untried(task))

    def _priority(self, task: Task) -> float:
        """Ranks a task, so that trials go to tasks in proportion to their share of the work."""
        # A depthwise convolution does little arithmetic for the time that it takes.
        work = math.prod(task.sizes) * (8 if task.kind == "depthwise" else 1)
        return self._counts[task] * work / (len(self._own[task]) + 1)

    def _next_tile(self, task: Task) -> Tile:
        own = self._own[task]
        if not own:
            return self._spaces[task][0]
        search = Search(task, self._untried(task), own, self._known, random.Random(f"{task.name} {len(own)}"))
        return next_tile(search)

    def _try(self, task: Task, tile: Tile, folder: Path) -> None:
        def trial(start: Callable[[], None]) -> dict[str, Any]:
            session = DeviceSession(self._address, "", self._job.threads)
            start()
            with session.detect_disconnect():
                return time_tile(task, tile, self._target, session, folder)

        folder.mkdir(exist_ok=True)
        outcome = run_forked(trial, self._budget.trial_timeout_s)
        record = Record(task.name, self._machine, task.sizes, tile, **outcome)
        self._own[task].append(record)
        self._known.append(record)
        self._job.add_record(record.line())
