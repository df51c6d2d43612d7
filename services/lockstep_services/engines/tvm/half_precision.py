"""Computes float16 operators in float32, and rounds each result to float16.

TVM would add up a product in float16, which is slow on a CPU and loses most digits of a long sum.
"""

from typing import Any

import numpy as np
from tvm import relax

from lockstep_services.engines.tvm.compat import constant_value, dtype_of, mutate, operator_name, with_arguments

Expr = Any

# These only move or select values, so their results need no rounding.
_EXACT = frozenset(
    [
        *("abs", "concat", "expand_dims", "flatten", "maximum", "minimum", "negative", "permute_dims", "reshape"),
        *("squeeze", "strided_slice", "nn.max_pool2d", "nn.relu"),
    ]
)
_ROUNDED = frozenset(
    [
        *("add", "cumsum", "divide", "erf", "exp", "log", "matmul", "mean", "multiply", "power", "prod", "rsqrt"),
        *("sigmoid", "sqrt", "square", "subtract", "sum", "tanh", "variance", "image.resize2d"),
        *("nn.adaptive_avg_pool1d", "nn.adaptive_avg_pool2d", "nn.avg_pool1d", "nn.avg_pool2d", "nn.avg_pool3d"),
        *("nn.conv1d", "nn.conv2d", "nn.conv3d", "nn.conv1d_transpose", "nn.conv2d_transpose", "nn.gelu"),
        *("nn.gelu_tanh", "nn.group_norm", "nn.instance_norm", "nn.layer_norm", "nn.leakyrelu", "nn.log_softmax"),
        *("nn.rms_norm", "nn.silu", "nn.softmax", "nn.softplus"),
    ]
)


@relax.expr_functor.mutator
class _Widening(relax.PyExprMutator):
    """Gives each operator float32 operands. A float16 form that nothing reads is dead code."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._definitions = relax.analysis.get_var2val(module["main"])
        # This maps the call that made a float16 tensor to the same values in float32.
        self._wide: dict[Expr, Expr] = {}

    def _widened(self, operand: Expr) -> Expr:
        if isinstance(operand, relax.Tuple) and any(dtype_of(field) == "float16" for field in operand.fields):
            return relax.Tuple([self._widened(field) for field in operand.fields])
        if dtype_of(operand) != "float16":
            return self.visit_expr(operand)
        definition = self._definitions.get(operand, operand)
        if (values := constant_value(definition)) is not None:
            return relax.const(values.astype(np.float32))
        if definition not in self._wide:
            self._wide[definition] = self.builder_.emit(relax.op.astype(self.visit_expr(operand), "float32"))
        return self._wide[definition]

    def visit_call_(self, call: Expr) -> Expr:
        name, emit = operator_name(call), self.builder_.emit
        if name not in _EXACT | _ROUNDED or dtype_of(call) != "float16":
            return self.visit_expr_post_order(call)
        result = emit(with_arguments(call, [self._widened(operand) for operand in call.args]))
        narrow = emit(relax.op.astype(result, "float16"))
        self._wide[call] = result if name in _EXACT else emit(relax.op.astype(narrow, "float32"))
        return narrow


def widen(module: Any) -> Any:
    # A float32 form made in one block would not be visible in another.
    return mutate(module, _Widening(module)) if len(module["main"].body.blocks) == 1 else module
