"""Decides comparisons of symbolic sizes, and has the library check what those decisions take for granted."""

from collections.abc import Mapping, Sequence
from typing import Any

from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, Size, Symbol, evaluated, is_surely_within
from lockstep_services.engines.tvm_lockstep.graph.views import Storage
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr
from lockstep_services.engines.tvm_lockstep.packed import PackedFunction

CHECK = "check_sizes"


class Undecided(ValueError):
    """Signals that no one library does what the model does for all sizes."""


class Assumptions:
    def __init__(self, requests: Sequence[Mapping[Symbol, int]]) -> None:
        if any(size < 1 for sizes in requests for size in sizes.values()):
            raise Undecided("an input is empty")
        self._requests = requests
        self._bounds = dict.fromkeys((1, Size.of(symbol)) for symbol in requests[0])

    def is_within(self, small: Extent, large: Extent) -> bool:
        """Tells whether small <= large. The library then takes only sizes that give the same answer as the requests."""
        answers = {evaluated(large - small, sizes.__getitem__) >= 0 for sizes in self._requests}
        if len(answers) > 1:
            raise Undecided(f"it does one thing if {small} <= {large}, and another if not")
        bound = (small, large) if (holds := bool(answers.pop())) else (large + 1, small)
        if not is_surely_within(*bound):
            self._bounds[bound] = None
        return holds

    def are_equal(self, one: Extent, other: Extent) -> bool:
        return self.is_within(one, other) and self.is_within(other, one)

    def require(self, small: Extent, large: Extent) -> None:
        if not self.is_within(small, large):
            raise Undecided(f"it needs {small} <= {large}")

    def check(self, inputs: Sequence[Expr], cpu: Cpu) -> Any:
        """Returns a function that raises for any other sizes. Its one result means nothing."""
        function = PackedFunction(inputs, [Storage((), "int32")], cpu)
        for small, large in self._bounds:
            message = f"this library takes only inputs for which {small} <= {large}"
            function.require(function.wide(small) <= function.wide(large), "ValueError", message)
        return function.finished().with_attr("global_symbol", CHECK)
