"""Holds MegEngine's view of an ONNX node, and its table of translations."""

from typing import Any

import megengine
import numpy as np
import onnx

from lockstep_services.engine_api import nodes
from lockstep_services.engine_api.onnx_models import describe_node
from lockstep_services.engines.megengine.dtypes import narrow

Tensor = Any
OPERATORS = nodes.OperatorTable()
operator = OPERATORS.register


def constant(value: Any, dtype: Any) -> Tensor:
    return megengine.Tensor(narrow(np.asarray(value, dtype=dtype)))


class Node(nodes.Node):
    """Lets a translation add overflow checks to the graph."""

    def __init__(self, proto: onnx.NodeProto, scope: nodes.Scope, guards: list[tuple[str, Tensor]]) -> None:
        super().__init__(proto, scope)
        self._guards = guards

    def guard(self, in_float: Tensor) -> None:
        """Registers an overflow check: an integer result computed again in float32, where it cannot wrap."""
        self._guards.append((describe_node(self.proto), abs(in_float).reshape(-1)))
