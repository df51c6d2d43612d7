"""Times one call at a time."""

from collections.abc import Sequence

from lockstep._config.scenarios import LATENCY
from lockstep._runner.backend_run import BackendRun
from lockstep._runner.scenarios.base import Measurements, Scenario
from lockstep._runner.scenarios.passes import Passes, served_mix
from lockstep._runner.scenarios.timed import Timed
from lockstep._runner.scenarios.turns import Turns
from lockstep._schema.measurements import Round
from lockstep._workload.workload import Workload


class _Cycling(Timed):
    """Gives each call other values than the one before it. In each round, all backends start at the same request."""

    def __init__(self, run: BackendRun, rounds: Sequence[Round], cycle: Sequence[int]) -> None:
        super().__init__(run)
        self._rounds = rounds
        self._cycle = cycle if run.can_cycle and len(cycle) > 1 else ()
        # Backends that have sat out have fewer rounds, so each worker counts its own.
        self._earlier_rounds = 0

    def renew(self) -> None:
        self._earlier_rounds = len(self._rounds)
        super().renew()

    def time(self, samples: int, calls_per_sample: int, discard: int) -> Round | None:
        start = len(self._rounds) - self._earlier_rounds
        places = range(start - discard, start + samples) if self._cycle else ()
        order = [self._cycle[place % len(self._cycle)] for place in places]
        return self._run.time(samples, calls_per_sample, discard, order=order)


class LatencyScenario(Scenario[Workload]):
    name = LATENCY

    def run(self) -> Measurements:
        workload = self._workload
        if mix := workload.mix:
            Passes(self._runs, self.rounds, mix, workload.spec, self._update).run()
            figures = {run.label: {"mix": served_mix(run, mix, self.rounds[run.label])} for run in self._running}
            return Measurements(workload, self.rounds, figures)
        cycle = sorted({*range(len(workload.requests))}.intersection(*(run.served_requests for run in self._running)))
        timed = [_Cycling(run, self.rounds[run.label], cycle) for run in self._runs]
        Turns(timed, self.rounds, workload.spec, self._update).run()
        return Measurements(workload, self.rounds)
