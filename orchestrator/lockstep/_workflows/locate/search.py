"""Decides which subgraphs to try, and in which order, in the searches for a difference and for a failure."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep._engines.backends import Backend
from lockstep._onnx.extraction import Subgraph
from lockstep._schema.location import Cause
from lockstep._workflows.locate.narrowing import nearest_group, pruned, shortest_run
from lockstep._workflows.locate.subgraph_runner import SubgraphRunner
from lockstep_proto._tensors import Tensors

# Trying a group without each of its nodes is the one step that is not logarithmic, so it stops at so many compiles.
_FEWEST_COMPILES, _COMPILES_PER_DOUBLING = 24, 3


@dataclass(frozen=True)
class Culprit:
    """Holds the subgraph that shows a fault, and the cause."""

    subgraph: Subgraph
    # This says whether it was tried without each of its nodes.
    is_smallest: bool
    cause: Cause
    # This is the node of a group at which the error starts, if there is one.
    origin: int | None = None


class Search(abc.ABC):
    """Narrows a model down to a subgraph on which the suspect backend shows a fault."""

    def __init__(self, runner: SubgraphRunner, values: Tensors, suspect: Backend) -> None:
        self.runner, self.topology, self.values, self.suspect = runner, runner.topology, values, suspect
        self._answers: dict[Subgraph, bool | None] = {}

    @property
    def other(self) -> Backend:
        return next(backend for backend in self.runner.backends if backend is not self.suspect)

    @abc.abstractmethod
    def shows_on(self, backend: Backend, subgraph: Subgraph) -> bool | None:
        """Says whether the subgraph shows the fault with `backend` as the suspect, or None if that cannot be told."""

    def can_judge(self, tensor: str) -> bool:
        return tensor in self.values

    def values_after(self, nodes: Sequence[int]) -> Tensors:
        """Returns the values with the outputs of these nodes, which come before the fault."""
        return self.values

    def shows(self, nodes: Sequence[int]) -> bool | None:
        subgraph = self._subgraph(nodes)
        if subgraph not in self._answers:
            self._answers[subgraph] = self.shows_on(self.suspect, subgraph) if subgraph.outputs else None
        return self._answers[subgraph]

    def narrow(self, nodes: Sequence[int]) -> tuple[Subgraph, bool] | None:
        """Returns the first few of the nodes that show the fault, and whether each of those is needed."""
        if not nodes or not self.shows(nodes):
            return None
        # The model can be cut after any node whose result can be judged.
        ends = [count for count, node in enumerate(nodes[:-1], 1) if self._has_judged_output(node)]
        run = shortest_run(nodes, self.shows, [*ends, len(nodes)])
        self.values = self.values_after(run[:-1])
        group = nearest_group(self.topology.around(run[-1], run), self.shows)
        most = max(_FEWEST_COMPILES, _COMPILES_PER_DOUBLING * math.ceil(math.log2(len(self.topology.order))))
        group, is_smallest = pruned(group, self.shows, lambda: self.runner.compiles < most)
        return (self._subgraph(group), is_smallest) if self.shows(group) else None

    def _has_judged_output(self, node: int) -> bool:
        return any(self.topology.is_watched(name) and self.can_judge(name) for name in self.topology.made_by([node]))

    def _subgraph(self, nodes: Sequence[int]) -> Subgraph:
        leaving = [name for name in self.topology.leaving(nodes) if self.can_judge(name)]
        watched = [name for name in leaving if self.topology.is_watched(name)]
        return self.runner.extractor.subgraph(nodes, watched or leaving, self.values)
