"""Walks a Relax function, and gives each value a node. An operator that has no rule stays as it is, for TVM."""

import bisect
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import relax

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm_lockstep.compat import constant_value, dtype_of, known_shape, operator_name
from lockstep_services.engines.tvm_lockstep.frontend.layers import Layers
from lockstep_services.engines.tvm_lockstep.graph.nodes import Node
from lockstep_services.engines.tvm_lockstep.graph.sizes import is_fixed
from lockstep_services.engines.tvm_lockstep.graph.views import Shape

Expr = Any
Rule = Callable[["Reader", Expr], Node | None]

_NUMPY_TYPES = re.compile(r"float(16|32|64)|u?int(8|16|32|64)|bool")


@dataclass(frozen=True)
class Original:
    """Stands for a binding of the function, or for its result, with the variable of each of the node's inputs."""

    binding: Any
    variables: Sequence[Expr]


@dataclass(frozen=True)
class Codes:
    """Holds a quantized tensor as unsigned codes. The scale and the zero point are single numbers."""

    node: Node
    scale: Node
    zero: Node


@dataclass
class Quantization:
    """Holds what is known of quantized tensors, and counts how their products are computed."""

    # These are keyed by the call that gives the tensor: its integers, or its dequantized values.
    codes: dict[Expr, Codes] = field(default_factory=dict)
    # These are the int8 steps and the scales whose product a constant is. Both have its shape.
    weights: dict[Node, tuple[Node, Node]] = field(default_factory=dict)
    integer_products: int = 0
    float_products: int = 0


class Reader:
    """A float32 tensor has a node. A float16 tensor or a condition may also have one that holds it as float32."""

    def __init__(self, module: Any, layers: Layers, rules: dict[str, Rule], avoided: Collection[int]) -> None:
        self.module, function = module, module["main"]
        self.layers, self.graph, self.quantization = layers, layers.graph, Quantization()
        self._rules, self._definitions = rules, relax.analysis.get_var2val(function)
        self._nodes = {one: self._opaque(one, [], Original(None, [one])) for one in function.params}
        self._floats: dict[Expr, Node] = {}
        self._first_numbers: list[int] = []
        bindings = function.body.blocks[0].bindings
        for number, binding in enumerate(bindings):
            self._first_numbers.append(self.graph.constant(0).number)
            self._read(binding, uses_rules=number not in avoided)
        # A match defines the names of sizes, which later types use.
        kept = [one.var for one in bindings if isinstance(one, relax.MatchCast)]
        variables = [*self._variables(function.body.body), *kept]
        self.output = self.graph.new("opaque", [*map(self.node, variables)], (), Original(None, variables), "")

    def binding_number(self, node: Node) -> int:
        return bisect.bisect(self._first_numbers, node.number) - 1

    def definition(self, expr: Expr) -> Expr:
        while isinstance(expr, relax.Var) and expr in self._definitions:
            expr = self._definitions[expr]
        return expr

    def node(self, expr: Expr) -> Node:
        """Returns a value in its own type."""
        if (values := constant_value(expr)) is not None:
            return self.graph.constant(values)
        node = self._nodes[expr]
        return self.graph.again(node) if self.definition(expr) in self.quantization.codes else node

    def values(self, expr: Expr) -> Array | None:
        """Returns the values of a constant, or of what was computed from constants."""
        if isinstance(expr, relax.Var):
            return self._nodes[expr].attribute if self._nodes[expr].op == "constant" else None
        return constant_value(expr) if _NUMPY_TYPES.fullmatch(dtype_of(expr)) else None

    def tensor(self, expr: Expr) -> Node:
        """Returns a tensor's values as float32."""
        if dtype_of(expr) == "float32":
            return self.node(expr)
        if (values := self.values(expr)) is not None:
            return self.graph.constant(values.astype(np.float32))
        if expr not in self._floats:
            self._floats[expr] = self.by_tvm(lambda x: relax.op.astype(x, "float32"), self.node(expr))
        return self._floats[expr]

    def by_tvm(self, operator: Callable[[Expr], Expr], x: Node, shape: Shape | None = None, dtype: str = "") -> Node:
        return self.graph.new("opaque", [x], x.shape if shape is None else shape, operator, dtype or "float32")

    def _variables(self, expr: Expr) -> list[Expr]:
        """Leaves out the sizes, which newer releases list among the variables."""
        return [one for one in relax.analysis.free_vars(expr) if one in self._nodes]

    def _opaque(self, var: Expr, inputs: list[Node], original: Original) -> Node:
        return self.graph.new("opaque", inputs, known_shape(var) or (), original, dtype_of(var))

    def _read(self, binding: Any, *, uses_rules: bool) -> None:
        var, value = binding.var, binding.value
        is_plain = isinstance(binding, relax.VarBinding) and known_shape(var) is not None
        if is_plain and isinstance(value, relax.Var):
            self._nodes[var] = self._nodes[value]
            self._floats |= {var: self._floats[value]} if value in self._floats else {}
            return
        variables = self._variables(value)
        self._nodes[var] = self._opaque(var, [*map(self.node, variables)], Original(binding, variables))
        if not is_plain:
            return
        is_array = _NUMPY_TYPES.fullmatch(dtype_of(var)) and is_fixed(*self._nodes[var].shape)
        is_constant = is_array and all(self.values(one) is not None for one in variables)
        rule = self._rules.get("tuple_item" if isinstance(value, relax.TupleGetItem) else operator_name(value))
        if is_constant and (node := self._rules["constants"](self, value)):
            self._nodes[var] = node
        elif uses_rules and rule and (node := rule(self, value)):
            self._keep(var, node)

    def _keep(self, var: Expr, node: Node) -> None:
        assert node.shape == known_shape(var), "a rule keeps the shape"
        if dtype_of(var) == "float32":
            self._nodes[var] = node
            return
        self._floats[var] = node
        if dtype_of(var) == "float16":
            self._nodes[var] = self.by_tvm(lambda x: relax.op.astype(x, "float16"), node, dtype="float16")
