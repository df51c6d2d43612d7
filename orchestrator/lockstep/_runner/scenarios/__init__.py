"""Each scenario is one way of driving the backends while they are timed."""

from lockstep._runner.scenarios.base import Scenario
from lockstep._runner.scenarios.latency import Latency
from lockstep._runner.scenarios.new_batches import NewBatches

# These are keyed by the value of TimingSpec.scenario.
SCENARIOS: dict[str, type[Scenario]] = {"latency": Latency, "new_batches": NewBatches}
