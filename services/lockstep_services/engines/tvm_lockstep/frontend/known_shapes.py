"""Replaces the shapes that TVM's importer reads at run time, so that the indices made from them become constants."""

from typing import Any

import numpy as np
from tvm import relax

from lockstep_services.engines.tvm_lockstep.compat import known_shape, operator_name
from lockstep_services.engines.tvm_lockstep.frontend.size_tensors import tensor_of
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr
from lockstep_services.engines.tvm_lockstep.packed import sized_inputs


@relax.expr_functor.mutator
class _Replacing(relax.PyExprMutator):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._inputs = sized_inputs(module["main"].params)

    def visit_call_(self, call: Expr) -> Expr:
        call = self.visit_expr_post_order(call)
        if operator_name(call) != "shape_to_tensor" or not isinstance(call.args[0], relax.Var):
            return call
        source = self.lookup_binding(call.args[0])
        shape = known_shape(source.args[0]) if operator_name(source) == "shape_of" else None
        return tensor_of(self.builder_, self._inputs, np.array(shape, object), "int64") if shape else call


def with_known_shapes(module: Any) -> Any:
    replacing = _Replacing(module)
    replacing.builder_.update_func(module.get_global_var("main"), replacing.visit_expr(module["main"]))
    return replacing.builder_.get()
