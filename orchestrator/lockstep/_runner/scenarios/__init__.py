"""Each scenario is one way of measuring a model: it makes its inputs, drives the backends and returns its result."""

from typing import Any

from lockstep._config.scenarios import GENERATE, LATENCY, NEW_BATCHES, THROUGHPUT
from lockstep._config.specs import CaseSpec
from lockstep._runner.scenarios.base import Scenario
from lockstep._runner.scenarios.generation.scenario import GenerationScenario
from lockstep._runner.scenarios.latency import LatencyScenario
from lockstep._runner.scenarios.new_batches import NewBatchesScenario
from lockstep._runner.scenarios.throughput.scenario import ThroughputScenario

_SCENARIOS: dict[str, type[Scenario[Any]]] = {
    LATENCY: LatencyScenario,
    NEW_BATCHES: NewBatchesScenario,
    THROUGHPUT: ThroughputScenario,
    GENERATE: GenerationScenario,
}


def scenario_of(spec: CaseSpec) -> type[Scenario[Any]]:
    return _SCENARIOS[spec.timing.scenario]
