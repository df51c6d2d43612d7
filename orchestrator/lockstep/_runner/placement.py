"""Counts the work of a timed call, and places each backend under this machine's roofline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lockstep._onnx.work import Work, count_work, may_save_work
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.scenarios import scenario_of
from lockstep._runner.scenarios.base import Measurements
from lockstep._runtime.roofline import machine_roofline
from lockstep._schema.measurements import Roofline, Round
from lockstep._stats.intervals import latency
from lockstep._stats.roofline import roofline_share


@dataclass(frozen=True)
class Placement:
    # This is keyed by label for the backends with a model of their own, and by None for the case's model.
    work: Mapping[str | None, Work | None] = field(default_factory=dict)
    roofline: Roofline | None = None

    def work_of(self, run: BackendRun) -> Work | None:
        return self.work.get(run.label, self.work.get(None))

    def roofline_of(self, run: BackendRun) -> Roofline | None:
        return self.roofline if run.is_on_this_cpu else None

    def share(self, run: BackendRun, rounds: Sequence[Round]) -> float | None:
        work, roofline = self.work_of(run), self.roofline_of(run)
        if not (work and roofline and rounds):
            return None
        return roofline_share(roofline, work.flops, work.bytes, latency(rounds).median)


def placed(measured: Measurements, runs: Sequence[BackendRun]) -> Placement:
    workload = measured.workload
    if (shapes := scenario_of(workload.spec).counted_shapes(workload)) is None:
        return Placement()
    models = [(None, workload.model), *workload.other_models.items()]
    work = {label: count_work(model, shapes) for label, model in models}
    threads = [one.prepared.threads for one in runs if one.is_on_this_cpu and one.prepared]
    found = Placement(work, machine_roofline(threads[0]) if work[None] and threads else None)
    above = (one for one in runs if (found.share(one, measured.rounds[one.label]) or 0) > 1)
    # Nothing can beat the true limits with plain products, so the limits were measured too low.
    if any(not (may_save_work(one.model.graph) or one.precision) for one in above):
        return Placement(work, machine_roofline(threads[0], again=True))
    return found
