"""Holds PyTorch's view of an ONNX node, and its table of translations."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import onnx

from lockstep_services.engine_api import nodes

Tensor = Any
Subgraph = Callable[[Sequence[Any]], list[Any]]
OPERATORS = nodes.OperatorTable()
operator = OPERATORS.register


class Scope(nodes.Scope, Protocol):
    """Also knows the graph's constants, and runs its subgraphs."""

    def is_constant(self, name: str) -> bool: ...
    def subgraph(self, graph: onnx.GraphProto) -> Subgraph: ...


class Node(nodes.Node):
    """Lives as long as the model, and its translation is called on every run."""

    _scope: Scope

    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        super().__init__(proto, scope)
        self._kept: dict[str, Any] = {}

    def is_constant(self, index: int) -> bool:
        return not self.has(index) or self._scope.is_constant(self.inputs[index])

    def optional(self, index: int) -> Tensor | None:
        return self[index] if self.has(index) else None

    def derived(self, key: str, indices: Sequence[int], make: Callable[[], Any]) -> Any:
        """Returns what `make` works out from some inputs. It is made only once if those are constants."""
        if not all(map(self.is_constant, indices)):
            return make()
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def subgraph(self, name: str) -> Subgraph:
        # It is built when first taken, so that a branch that never runs cannot cause a refusal.
        found: Subgraph = self.derived(name, (), lambda: self._scope.subgraph(self.attribute(name)))
        return found
