"""Sorts the lines of a MetaSchedule database by the model's tasks.

The orchestrator keeps the database's files. It sends a workload as {"workload": [HASH, MODULE]}, and a record as
{"of": HASH, "record": [TRACE, SECONDS, TARGET, ARGUMENTS]}, and takes new ones in the same form.
"""

import json
import statistics
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, s_tir
from tvm.s_tir import meta_schedule as ms

from lockstep_services.engine_api import Job
from lockstep_services.engine_api.adapter import last_line
from lockstep_services.engines.tvm.budget import Budget
from lockstep_services.engines.tvm.schedules.loops import schedulable
from lockstep_services.engines.tvm.targets import Target

# MetaSchedule records a trial that failed with this time.
FAILED_S = 1e10


@dataclass(frozen=True)
class Record:
    """Holds a record as JSON, since TVM replays a trace in order to read it, which is slow."""

    json: list[Any]

    @property
    def seconds(self) -> float:
        return float(statistics.fmean(self.json[1] or [FAILED_S]))

    @property
    def is_trial(self) -> bool:
        """Tells trials from the schedule of the rules, which is recorded too so that the best one wins."""
        return any(instruction[0] == "EnterPostproc" for instruction in self.json[0][0])

    @property
    def is_sampled(self) -> bool:
        """Says whether it comes from one of MetaSchedule's design spaces, and is no variant of the rules."""
        return any(instruction[0].startswith("Sample") for instruction in self.json[0][0])


@dataclass
class Task:
    """Describes one of the model's fused functions."""

    name: Any
    calls: int
    workload: Any
    # This is the hash under which the database has it, if it does.
    stored_as: str | None = None
    records: list[Record] = field(default_factory=list)

    @property
    def trials(self) -> list[Record]:
        return [record for record in self.records if record.is_trial]

    @property
    def best(self) -> Record | None:
        return min((one for one in self.records if one.seconds < FAILED_S), key=lambda one: one.seconds, default=None)

    def read(self, record: Record) -> Any:
        return ms.database.TuningRecord.from_json(record.json, self.workload)


def _call_counts(module: Any) -> Counter[str]:
    counts = Counter[str]()

    def count(expr: Any) -> None:
        if isinstance(expr, relax.Call) and expr.args and isinstance(expr.args[0], tvm.ir.GlobalVar):
            counts[expr.args[0].name_hint] += 1

    relax.analysis.post_order_visit(module["main"], count)
    return counts


class Database:
    def __init__(self, job: Job, module: Any, target: Target) -> None:
        self._job = job
        self.target = tvm.target.Target({**target.tvm_target.export(), "num-cores": job.threads})
        self.notes: list[str] = []
        self._hashes: dict[int, str] = {}
        self._records: dict[str, list[Record]] = defaultdict(list)
        for line in map(json.loads, job.records):
            if "workload" in line:
                self._read_workload(line["workload"])
            elif "record" in line:
                self._records[line["of"]].append(Record(line["record"]))
        calls = _call_counts(module)
        found = schedulable(module).items()
        tasks = [self._task(name, calls[name.name_hint] or 1, function) for name, function in found]
        # Functions that differ only in their names are one task.
        self._task_of = {task.name: next(x for x in tasks if _are_equal(x, task)) for task in tasks}
        self.tasks = [task for task in tasks if self._task_of[task.name] is task]
        for task in tasks:
            if (first := self._task_of[task.name]) is not task:
                first.calls += task.calls

    def _read_workload(self, stored: list[str]) -> None:
        try:
            self._hashes[tvm_ffi.structural_hash(ms.database.Workload.from_json(stored).mod)] = stored[0]
        except Exception as error:
            self.notes[:1] = [f"this TVM cannot read some of the database's workloads: {last_line(error)[:200]}"]

    def _task(self, name: Any, calls: int, function: Any) -> Task:
        """Looks for the function with its weights marked, as cpu_weight_prepack has it, and then without."""
        normalised = tvm.get_global_func("tvm.s_tir.meta_schedule.normalize_mod")
        forms = [normalised(one) for one in (function, function.without_attr("layout_free_buffers"))]
        for form in forms:
            if (stored_as := self._hashes.get(tvm_ffi.structural_hash(form))) is not None:
                return Task(name, calls, ms.database.Workload(form), stored_as, self._suitable(stored_as))
        return Task(name, calls, ms.database.Workload(forms[0]))

    def _suitable(self, stored_as: str) -> list[Record]:
        """Returns the records for this CPU and these threads. Those of other CPUs will do if nothing is tuned."""
        records = [one for one in self._records[stored_as] if (one.json[2] or {}).get("kind", "llvm") == "llvm"]
        here = [str(self.target.attrs[key]) for key in ("mcpu", "num-cores")]
        own = [one for one in records if [str((one.json[2] or {}).get(key)) for key in ("mcpu", "num-cores")] == here]
        return own if own or Budget.of(self._job).total(1) else records

    def add(self, task: Task, trace: Any, seconds: float) -> Any:
        """Stores a record at once, and returns it in TVM's form."""
        arguments = ms.arg_info.ArgInfo.from_entry_func(task.workload.mod, False)
        # Only TVM's own writer takes every trace, so the lines are read back from a database of one record.
        with tempfile.TemporaryDirectory() as folder:
            written = ms.database.JSONDatabase(work_dir=folder)
            record = ms.database.TuningRecord(
                trace, written.commit_workload(task.workload.mod), [seconds], self.target, arguments
            )
            written.commit_tuning_record(record)
            workload = json.loads(Path(written.path_workload).read_bytes())
            _, stored = json.loads(Path(written.path_tuning_record).read_bytes())
        if task.stored_as is None:
            task.stored_as = workload[0]
            self._job.add_record(json.dumps({"workload": workload}))
        self._job.add_record(json.dumps({"of": task.stored_as, "record": stored}))
        task.records.append(Record(stored))
        return record

    def task_names(self) -> dict[str, str]:
        """Returns the name of each function's task, by the function's name."""
        return {name.name_hint: task.name.name_hint for name, task in self._task_of.items()}

    def best_functions(self) -> dict[Any, Any]:
        """Returns each function whose best schedule is a trial's, by its global variable."""
        functions = {}
        for name, task in self._task_of.items():
            if task.best and task.best.is_trial:
                schedule = s_tir.Schedule(task.workload.mod)
                task.read(task.best).trace.apply_to_schedule(schedule, remove_postproc=False)
                functions[name] = schedule.mod["main"].without_attr("global_symbol")
        return functions


def _are_equal(one: Task, other: Task) -> bool:
    return bool(tvm_ffi.structural_equal(one.workload.mod, other.workload.mod))
