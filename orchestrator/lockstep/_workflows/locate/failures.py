"""Narrows down a refusal, an error, a crash or a timeout."""

import difflib
from collections.abc import Sequence

from lockstep._base.errors import BackendFailure
from lockstep._engines.backends import Backend
from lockstep._onnx.extraction import Subgraph
from lockstep._schema.report import Result
from lockstep._workflows.locate import tracing
from lockstep._workflows.locate.search import Culprit, Search
from lockstep._workflows.locate.subgraph_runner import SubgraphRunner
from lockstep_proto._tensors import Tensors

# A message changes with the subgraph, in its sizes and in its lists of operators.
_LEAST_LIKENESS = 0.6


class FailureSearch(Search):
    """Searches without values from beyond the fault, so it works where both backends fail."""

    def __init__(self, runner: SubgraphRunner, inputs: Tensors, suspect: Backend, result: Result) -> None:
        super().__init__(runner, inputs, suspect)
        self._result = result

    def find(self) -> Culprit | None:
        narrowed = self.narrow(self.topology.order)
        return Culprit(*narrowed, "failure") if narrowed else None

    def can_judge(self, tensor: str) -> bool:
        return self.runner.extractor.can_return(tensor)

    def values_after(self, nodes: Sequence[int]) -> Tensors:
        traces = (tracing.trace(self.runner, backend, nodes, self.values) for backend in (self.other, self.suspect))
        return next((values for values in traces if values is not None), self.values)

    def shows_on(self, backend: Backend, subgraph: Subgraph) -> bool | None:
        try:
            with self.runner.model_of(subgraph, self.values) as model:
                self.runner.run(backend, model)
        except BackendFailure as failure:
            if failure.status == "unavailable":
                raise
            # Cutting can make a model that an engine refuses for reasons of its own.
            likeness = difflib.SequenceMatcher(None, failure.message, self._result.message or "", False).ratio()
            is_same = failure.status == self._result.status
            return (is_same and (failure.status == "crashed" or likeness >= _LEAST_LIKENESS)) or None
        return False
