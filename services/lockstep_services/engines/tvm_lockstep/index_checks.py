"""Makes an index outside its tensor raise an error. TVM's operators would read or write other memory."""

from typing import Any

import numpy as np
from tvm import relax, tirx

from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.compat import (
    constant_value,
    dtype_of,
    known_sizes,
    operator_name,
    tensor_type,
    text,
)
from lockstep_services.engines.tvm_lockstep.graph.views import Storage
from lockstep_services.engines.tvm_lockstep.kernels.code import Code, Expr

_OPERATORS = ("take", "gather_elements", "gather_nd", "scatter_elements", "scatter_nd")


def _extents(call: Expr) -> list[int | None]:
    """Returns the size of each axis that is indexed, in the order of an index's coordinates."""
    name, sizes = operator_name(call), known_sizes(call.args[0])
    if not name.endswith("_nd"):
        return [sizes[int(call.attrs.axis)] if sizes and call.attrs.axis is not None else None]
    first, depth = int(getattr(call.attrs, "batch_dims", 0)), (known_sizes(call.args[1]) or [None])[-1]
    return sizes[first : first + depth] if sizes and depth else [None]


def _raising(cpu: Cpu) -> Any:
    """Returns a kernel that raises unless its operand is zero, and passes that on."""
    code = Code(storages := [Storage((), "int32"), Storage((), "int32")], cpu)
    fault, message = code[storages[0]].load(0), "an index of a Gather or a Scatter lies outside its tensor"
    # The condition comes first, whatever TVM's signature says.
    code.add(tirx.AssertStmt(fault < 1, text("IndexError"), [text(message)]))
    code[storages[1]].store(0, code.constant(0, 1, "int32"))
    return code.function()


@relax.expr_functor.mutator
class _Checking(relax.PyExprMutator):
    def __init__(self, module: Any, cpu: Cpu) -> None:
        super().__init__(module)
        self._cpu = cpu

    def visit_call_(self, call: Expr) -> Expr:
        call, name = self.visit_expr_post_order(call), operator_name(call)
        if name not in _OPERATORS or str(getattr(call.attrs, "mode", "fast")) != "fast" or None in _extents(call):
            return call
        data, indices, *rest = call.args
        ends = np.squeeze(np.array(_extents(call), dtype_of(indices)))
        # The importer has already turned a Gather's negative indices into positive ones.
        starts = np.asarray(-ends) if name.startswith("scatter") else np.zeros_like(ends)
        if (values := constant_value(indices)) is not None and ((starts <= values) & (values < ends)).all():
            return call
        op, emit = relax.op, self.builder_.emit
        low, high = (relax.const(bound, dtype_of(indices)) for bound in (starts, ends))
        outside = op.logical_or(op.less(indices, low), op.greater_equal(indices, high))
        fault = emit(op.sum(op.astype(outside, "int32")))
        kernel = self.builder_.add_func(_raising(self._cpu), "check_indices")
        # The operator reads the kernel's zero, so it runs after the check.
        zero = emit(relax.call_tir(kernel, [fault], tensor_type((), "int32")))
        return relax.Call(call.op, [data, emit(op.add(indices, op.astype(zero, dtype_of(indices)))), *rest], call.attrs)


def with_checked_indices(module: Any, cpu: Cpu) -> Any:
    """An axis whose size depends on the data is not checked."""
    checking = _Checking(module, cpu)
    checking.builder_.update_func(module.get_global_var("main"), checking.visit_expr(module["main"]))
    return checking.builder_.get()
