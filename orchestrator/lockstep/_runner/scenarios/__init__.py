"""Each scenario is one way of driving the backends while they are timed."""

from typing import Any

from lockstep._runner.scenarios.base import Scenario
from lockstep._runner.scenarios.generation import GenerationScenario
from lockstep._runner.scenarios.latency import Latency
from lockstep._runner.scenarios.new_batches import NewBatches
from lockstep._runner.scenarios.throughput.scenario import ThroughputScenario

# These are keyed by the value of TimingSpec.scenario.
SCENARIOS: dict[str, type[Scenario[Any]]] = {
    "latency": Latency,
    "new_batches": NewBatches,
    "throughput": ThroughputScenario,
    "generate": GenerationScenario,
}
