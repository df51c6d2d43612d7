"""Times one call at a time."""

from lockstep._config.scenarios import LATENCY
from lockstep._runner.scenarios.base import Measurements, Scenario
from lockstep._runner.scenarios.timed import Timed
from lockstep._runner.scenarios.turns import Turns
from lockstep._workload.workload import Workload


class LatencyScenario(Scenario[Workload]):
    name = LATENCY

    def run(self) -> Measurements:
        Turns([Timed(run) for run in self._runs], self.rounds, self._workload.spec, self._update).run()
        return Measurements(self._workload, self.rounds)
