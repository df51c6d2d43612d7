"""Narrows a mismatch down."""

import math
from collections.abc import Mapping, Sequence

from lockstep._check.compare import Comparison
from lockstep._engines.backends import Backend
from lockstep._onnx.extraction import Subgraph
from lockstep._workflows.locate import tracing
from lockstep._workflows.locate.diagnosis import diagnose, harmless
from lockstep._workflows.locate.search import Culprit, Search
from lockstep._workflows.locate.subgraph_runner import SubgraphRunner, differing
from lockstep_proto._tensors import Tensors

_MOST_CANDIDATES = 3
# Rounding in one place must not hide a fault in a later one.
_MOST_PLACES = 3


def _worst(comparisons: Mapping[str, Comparison]) -> float:
    errors = (math.inf if c.rel_rms is None and c.difference else c.rel_rms or 0 for c in comparisons.values())
    return max(errors, default=0)


class DifferenceSearch(Search):
    def __init__(self, runner: SubgraphRunner, values: Tensors, source: Backend) -> None:
        """Measures each tensor's error. `values` are every tensor, as `source` computes them."""
        super().__init__(runner, values, next(backend for backend in runner.backends if backend is not source))
        self.carried = tracing.carried_errors(runner, self.suspect, values)
        self.own, alone = tracing.own_errors(runner, self.suspect, self.topology.order, values)
        # This gives, for each node, the error of the model up to there, compiled as one.
        self.fused: dict[int, Comparison] = {}
        # These tensors differ without a fault, and would mislead the search.
        self._excused = harmless(runner, source, differing(self.own), alone, values)
        # This says whether each subgraph runs on both backends, and not on the suspect alone against `values`.
        self._runs_both = False
        # These are the suspect's outputs, for each subgraph on which it differs.
        self._shown: dict[Subgraph, Tensors] = {}

    @property
    def faulty_alone(self) -> list[int]:
        return [*dict.fromkeys(self.topology.maker[name] for name in differing(self.own) if name not in self._excused)]

    def find(self, whole: Mapping[str, Tensors]) -> Culprit | None:
        """Returns the first fault, if any. `whole` holds each backend's outputs for the whole model."""
        self._choose_suspect(whole)
        if self.carried and self.topology.outputs.isdisjoint(differing(self.carried)):
            self._excused |= set(differing(self.carried))
        found = self._first_fault()
        if not found and not self._runs_both:
            self._run_both()
            return self._first_fault()
        return found

    def _first_fault(self) -> Culprit | None:
        order, first = self.topology.order, None
        alone = (self._search([node]) for node in self.faulty_alone[:_MOST_CANDIDATES])
        operator = next((found for found in alone if found and found.cause == "operator"), None)
        nodes = order[: order.index(operator.subgraph.nodes[-1])] if operator else order
        for _ in range(_MOST_PLACES):
            if not (found := self._search(nodes)):
                break
            if found.cause not in ("rounding", "ties"):
                return found
            first, nodes = first or found, nodes[nodes.index(found.subgraph.nodes[-1]) + 1 :]
        return operator or first

    def _search(self, nodes: Sequence[int]) -> Culprit | None:
        while narrowed := self.narrow(nodes):
            subgraph = narrowed[0]
            if cause := diagnose(self.runner, subgraph, self.values, self.suspect, self.other, self._shown[subgraph]):
                return Culprit(*narrowed, *cause)
            if self._runs_both:
                break
            self._run_both()
        return None

    def _run_both(self) -> None:
        self._runs_both = True
        self._answers.clear()

    def _choose_suspect(self, whole: Mapping[str, Tensors]) -> None:
        """Picks the suspect: if one backend gives the whole model what `values` hold, it is the other one."""
        outputs = [name for name in self.topology.made_by(self.topology.order) if name in self.topology.outputs]
        subgraph = self.runner.extractor.subgraph(self.topology.order, outputs, self.values)
        with self.runner.model_of(subgraph, self.values) as model:
            moves = {
                label: self.runner.compare(model, found, self.values, self.values, with_noise=False)
                for label, found in whole.items()
            }
        steady, self.suspect = sorted(
            (self.other, self.suspect), key=lambda one: (bool(differing(moves[one.label])), _worst(moves[one.label]))
        )
        still, moved = moves[steady.label], moves[self.suspect.label]
        self._runs_both = bool(differing(still)) or not differing(moved)

    def shows_on(self, backend: Backend, subgraph: Subgraph) -> bool | None:
        with self.runner.model_of(subgraph, self.values) as model:
            found = self.runner.attempt(backend, model)
            expected = self.runner.attempt(self.other, model) if found and self._runs_both else self.values
            if not found or not expected:
                return None
            comparisons = self.runner.compare(model, found, expected, self.values)
        counted = {n: c for n, c in comparisons.items() if n not in self._excused or n in self.topology.outputs}
        if counted and all(name not in self.topology.maker for name in model.inputs):
            self.fused[subgraph.nodes[-1]] = max(counted.values(), key=lambda c: (bool(c.difference), c.rel_rms or 0))
        if differing(counted):
            self._shown[subgraph] = found
        return bool(differing(counted))
