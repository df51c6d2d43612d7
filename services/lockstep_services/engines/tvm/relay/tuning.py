"""Spends a budget of trials with AutoTVM's own tuners."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

from tvm import autotvm, rpc
from tvm.rpc.tracker import Tracker

from lockstep_services.engine_api import Job, Unavailable
from lockstep_services.engines.tvm.budget import Budget

_TUNERS: dict[str, Callable[[Any], Any]] = {
    "xgboost": lambda task: autotvm.tuner.XGBTuner(task, loss_type="reg"),
    "evolutionary": autotvm.tuner.GATuner,
    "random": autotvm.tuner.RandomTuner,
    "grid": autotvm.tuner.GridSearchTuner,
}
_LOOPBACK = "127.0.0.1"


class _LoopbackRunner(autotvm.LocalRunner):
    """Runs trials as LocalRunner does, whose servers would take code to run from any other machine."""

    def set_task(self, task: Any) -> tuple[Any, Any]:
        tracker = Tracker(_LOOPBACK, port_end=10000, silent=True)
        self.host, self.port, self.key = _LOOPBACK, tracker.port, secrets.token_hex()
        server = rpc.Server(_LOOPBACK, port_end=10000, key=self.key, silent=True, tracker_addr=(self.host, self.port))
        autotvm.RPCRunner.set_task(self, task)
        return server, tracker


def _share(budget: Budget, number: int, count: int) -> int:
    """Returns the trials of one of `count` tasks. A total is divided evenly."""
    return budget.for_each_task or budget.in_all // count + (number < budget.in_all % count)


def tune(job: Job, tasks: Sequence[Any], log: Sequence[str], target: Any) -> None:
    """Adds records until each task has its share of them."""
    known = [*filter(None, map(autotvm.record.decode, log))]
    timeout_s = Budget.of(job).trial_timeout_s
    runner = _LoopbackRunner(timeout_s, number=1, repeat=3, min_repeat_ms=20)
    measuring = autotvm.measure_option(autotvm.LocalBuilder(timeout_s), runner)

    def keep(_: Any, tried: Sequence[Any], results: Sequence[Any]) -> None:
        for pair in zip(tried, results, strict=True):
            job.add_record(autotvm.record.encode(*pair))

    for number, task in enumerate(tasks):
        own = [pair for pair in known if pair[0].task.workload == task.workload and str(pair[0].target) == str(target)]
        wanted = min(_share(Budget.of(job), number, len(tasks)), len(task.config_space)) - len(own)
        if wanted <= 0:
            continue
        job.progress(f"task {number + 1}/{len(tasks)} ({task.name}), {wanted} trials")
        try:
            tuner = _TUNERS[job.options.get("tuner", "xgboost")](task)
        except ImportError as error:
            raise Unavailable(f"this environment has no XGBoost ({error}): choose another tuner") from error
        tuner.load_history(own)
        tuner.tune(wanted, measuring, int(job.options.get("early-stopping", 0)) or None, [keep])
