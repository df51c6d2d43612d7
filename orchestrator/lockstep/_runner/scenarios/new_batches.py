"""Times each call on a new batch of the user's data, as MMDeploy's profiler does."""

from lockstep._config.scenarios import LATENCY
from lockstep._runner.scenarios.base import Measurements, Scenario
from lockstep._workload.workload import Workload


class NewBatchesScenario(Scenario[Workload]):
    name = LATENCY
    reads_data = True

    def run(self) -> Measurements:
        assert self._workload.batches
        timing = self._workload.spec.timing
        warmup, iterations = timing.warmup or 0, timing.iterations or 1
        for index, batch in enumerate(self._workload.batches.resampled(warmup + iterations)):
            self._update("timing", index / (warmup + iterations))
            for backend in self._shuffled():
                # A worker was paused while the batch was made, so each timed call follows one that is dropped.
                if (found := backend.time(1, 1, int(index >= warmup), batch.inputs)) and index >= warmup:
                    self.rounds[backend.label].append(found)
        return Measurements(self._workload, self.rounds)
