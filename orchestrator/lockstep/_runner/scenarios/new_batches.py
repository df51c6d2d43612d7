"""Times each call on a new batch of the user's data, as MMDeploy's profiler does."""

from lockstep._runner.scenarios.base import Scenario, Timed


class NewBatches(Scenario[Timed]):
    reads_data = True

    def run(self) -> None:
        assert self._workload.batches
        warmup, iterations = self._spec.warmup or 0, self._spec.iterations or 1
        for index, batch in enumerate(self._workload.batches.resampled(warmup + iterations)):
            self._update("timing", index / (warmup + iterations))
            for backend in self._shuffled():
                # A worker was paused while the batch was made, so each timed call follows one that is dropped.
                if (found := backend.time(1, 1, int(index >= warmup), batch.inputs)) and index >= warmup:
                    backend.rounds.append(found)
