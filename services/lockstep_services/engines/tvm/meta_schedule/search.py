"""Spends a budget of trials on what MetaSchedule proposes.

Its design spaces, searches and cost models are used as they are. Its builder is not, since that imports TVM anew for
each batch of trials, and neither is its task scheduler, which cannot stop early or resume.

A trial's recorded time is that of the rules' schedule, scaled by the ratio of the two as they take turns. So a machine
whose speed drifts does not decide the winner.
"""

import functools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm.s_tir import meta_schedule as ms

from lockstep_services.engine_api import Job, Unavailable
from lockstep_services.engines.tvm.budget import Budget
from lockstep_services.engines.tvm.devices import DeviceSession, RpcAddress
from lockstep_services.engines.tvm.forking import run_forked
from lockstep_services.engines.tvm.meta_schedule.database import FAILED_S, Database, Task
from lockstep_services.engines.tvm.meta_schedule.trials import Kernel, own_seconds, relative_time
from lockstep_services.engines.tvm.schedules.products import rule_schedule, rule_variant
from lockstep_services.engines.tvm.targets import Target

_BATCH = 16
# A search that resumes learns from this many of a task's best records.
_REPLAYED = 32
# MetaSchedule's own sizes, such as a population of 512, take longer than the trials on a machine with few cores.
_EVOLUTION = {"population_size": 96, "init_min_unmeasured": 32, "genetic_num_iters": 3}
_WARM_UP_TRIALS = 32
# MetaSchedule needs hundreds of trials to catch up with the rules, so a product also tries this many variants of those.
_RULE_VARIANTS = 12


def _strategy(tuner: str) -> Any:
    # MetaSchedule has no grid search. The nearest is to generate the design space anew for each trial.
    replays = {"random": ms.search_strategy.ReplayTrace, "grid": ms.search_strategy.ReplayFunc}
    return replays[tuner]() if tuner in replays else ms.search_strategy.EvolutionarySearch(**_EVOLUTION)


def _cost_model(tuner: str) -> Any:
    if tuner != "xgboost":
        return ms.cost_model.RandomModel()
    try:
        import xgboost  # noqa: F401
    except ImportError as error:
        raise Unavailable(f"this environment has no XGBoost ({error}): choose another tuner") from error
    # It uses one thread, since trials are forked from this process and threads do not survive that.
    return ms.cost_model.XGBModel(num_warmup_samples=_WARM_UP_TRIALS, num_tuning_cores=1)


class _Search:
    def __init__(self, job: Job, database: Database, target: Target, address: RpcAddress | None, folder: Path) -> None:
        self._job = job
        self._database = database
        self._target = target
        self._address = address
        self._folder = folder
        self._budget = Budget.of(job)
        self._tuner = job.options.get("tuner", "xgboost")
        self._measured = ms.database.MemoryDatabase()
        self._contexts: dict[Any, Any] = {}
        # Nothing more can be tried for these.
        self._exhausted: set[Any] = set()

    @functools.cached_property
    def _model(self) -> Any:
        return _cost_model(self._tuner)

    def run(self) -> None:
        tasks = self._database.tasks
        for task in tasks:
            if self._wanted(task) and all(record.is_trial for record in task.records):
                self._job.progress(f"timing {task.name.name_hint} untuned")
                self._record_rules(task)
        while open_tasks := [task for task in tasks if self._wanted(task)]:
            self._try_batch(max(open_tasks, key=self._priority))

    def _done(self) -> int:
        return sum(len(task.trials) for task in self._database.tasks)

    def _wanted(self, task: Task) -> int:
        """Returns how many more trials a task may have in its next batch."""
        budget, trials = self._budget, task.trials
        left = budget.for_each_task - len(trials) if budget.for_each_task else budget.in_all - self._done()
        without_gain = len(trials) - (trials.index(task.best) + 1 if task.best in trials else 0)
        # A trial is timed against the rules' schedule, so a task in which that fails can have none.
        is_closed = task.name in self._exhausted or (task.records and not task.best)
        return 0 if is_closed else int(max(min(left, budget.patience - without_gain, _BATCH), 0))

    def _priority(self, task: Task) -> float:
        """Ranks a task, so that trials go to tasks in proportion to their share of the time."""
        return task.calls * (task.best.seconds if task.best else math.inf) / (len(task.trials) + _BATCH)

    def _forked(self, task: Task, measure: Callable[[Kernel, DeviceSession], float]) -> float:
        """Has a child process measure something, with the kernel that the rules give the task at hand."""

        def trial(start: Callable[[], None]) -> dict[str, Any]:
            session = DeviceSession(self._address, "", self._job.threads)
            start()
            path = self._folder / f"{task.name.name_hint[-100:]}-{self._target.library}"
            with session.detect_disconnect():
                return {"seconds": measure(Kernel(self._rules(task).mod, path, self._target, session), session)}

        return float(run_forked(trial, self._budget.trial_timeout_s).get("seconds", FAILED_S))

    def _rules(self, task: Task) -> Any:
        return rule_schedule(task.workload.mod["main"], self._target.cpu)

    def _record_rules(self, task: Task) -> None:
        self._database.add(task, self._rules(task).trace, self._forked(task, lambda rules, _: own_seconds(rules)))

    def _seconds(self, task: Task, schedule: Any) -> float:
        rules_s = next(record.seconds for record in task.records if not record.is_trial)
        path = self._folder / f"candidate-{self._target.library}"
        path.unlink(missing_ok=True)

        def measure(rules: Kernel, session: DeviceSession) -> float:
            kernel = Kernel(schedule.mod, path, self._target, session)
            return rules_s * relative_time(kernel, rules, task.best.seconds / rules_s if task.best else 1)

        return FAILED_S if rules_s >= FAILED_S else self._forked(task, measure)

    def _context(self, task: Task) -> Any:
        if task.name not in self._contexts:
            context = self._contexts[task.name] = ms.TuneContext(
                task.workload.mod,
                target=self._database.target,
                space_generator="post-order-apply",
                search_strategy=_strategy(self._tuner),
                task_name=task.name.name_hint,
                num_threads=self._job.threads,
            )
            context.pre_tuning(1 << 30, _BATCH, database=self._measured, cost_model=self._model)
            best = sorted(task.trials, key=lambda record: record.seconds)[:_REPLAYED]
            self._learn(context, [task.read(x) for x in best if x.seconds < FAILED_S and x.is_sampled])
        return self._contexts[task.name]

    def _learn(self, context: Any, records: list[Any]) -> None:
        workload = self._measured.commit_workload(context.mod)
        for one in records:
            self._measured.commit_tuning_record(ms.database.TuningRecord(one.trace, workload, one.run_secs))
        if records:
            results = [ms.runner.RunnerResult(one.run_secs, None) for one in records]
            self._model.update(context, [one.as_measure_candidate() for one in records], results)

    def _try(self, task: Task, schedule: Any) -> Any:
        total = self._budget.total(len(self._database.tasks))
        self._job.progress(f"trial {self._done() + 1}/{total} ({task.name.name_hint})")
        return self._database.add(task, schedule.trace, self._seconds(task, schedule))

    def _variants(self, task: Task) -> list[Any]:
        """Returns the variants of the rules' schedule that the task has yet to try, for half of its trials at most."""
        tried = sum(not record.is_sampled for record in task.trials)
        numbers = range(tried + 1, min(tried + (self._wanted(task) + 1) // 2, _RULE_VARIANTS) + 1)
        schedules = [*filter(None, (rule_variant(task.workload.mod["main"], self._target.cpu, x) for x in numbers))]
        for schedule in schedules:
            schedule.enter_postproc()
        return schedules

    def _try_batch(self, task: Task) -> None:
        wanted = self._wanted(task)
        for schedule in (variants := self._variants(task)):
            self._try(task, schedule)
        if not (left := min(wanted - len(variants), self._wanted(task))):
            return
        context = self._context(task)
        candidates = [*(context.generate_measure_candidates() or ())]
        if not candidates:
            self._exhausted.add(task.name)
        records = [self._try(task, candidate.sch) for candidate in candidates[:left]]
        self._learn(context, [one for one in records if float(one.run_secs[0]) < FAILED_S])


def tune(job: Job, database: Database, target: Target, address: RpcAddress | None) -> None:
    """Adds records until the database holds as many trials as the job asks for."""
    with tempfile.TemporaryDirectory() as folder:
        _Search(job, database, target, address, Path(folder)).run()
