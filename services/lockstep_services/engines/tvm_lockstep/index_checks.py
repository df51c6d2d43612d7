"""Makes an index outside its tensor raise an error. TVM's operators would read or write other memory."""

from typing import Any

import numpy as np
from tvm import relax

from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.compat import (
    constant_value,
    dtype_of,
    known_sizes,
    operator_name,
    tensor_type,
)
from lockstep_services.engines.tvm_lockstep.frontend.size_tensors import tensor_of
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, is_fixed
from lockstep_services.engines.tvm_lockstep.graph.views import Storage
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr
from lockstep_services.engines.tvm_lockstep.packed import PackedFunction, sized_inputs

_OPERATORS = ("take", "gather_elements", "gather_nd", "scatter_elements", "scatter_nd")


def _extents(call: Expr) -> list[Extent | None]:
    """Returns the size of each axis that is indexed, in the order of an index's coordinates."""
    name, sizes = operator_name(call), known_sizes(call.args[0])
    if not name.endswith("_nd"):
        return [sizes[int(call.attrs.axis)] if sizes and call.attrs.axis is not None else None]
    first, depth = int(getattr(call.attrs, "batch_dims", 0)), (known_sizes(call.args[1]) or [None])[-1]
    return sizes[first : first + depth] if sizes and is_fixed(depth) and depth else [None]


def _raising(cpu: Cpu) -> Any:
    """Returns a kernel that raises unless its operand is zero, and passes that on."""
    function = PackedFunction([], storages := [Storage((), "int32"), Storage((), "int32")], cpu)
    fault, result = (function.code[one] for one in storages)
    function.require(fault.load(0) < 1, "IndexError", "an index of a Gather or a Scatter lies outside its tensor")
    result.store(0, function.code.constant(0, 1, "int32"))
    return function.finished()


@relax.expr_functor.mutator
class _Checking(relax.PyExprMutator):
    def __init__(self, module: Any, cpu: Cpu) -> None:
        super().__init__(module)
        self._cpu, self._inputs = cpu, sized_inputs(module["main"].params)

    def visit_call_(self, call: Expr) -> Expr:
        call, name = self.visit_expr_post_order(call), operator_name(call)
        if name not in _OPERATORS or str(getattr(call.attrs, "mode", "fast")) != "fast" or None in _extents(call):
            return call
        data, indices, *rest = call.args
        ends = np.squeeze(np.array(_extents(call), object))
        # The importer has already turned a Gather's negative indices into positive ones.
        starts = np.asarray(ends * (-1 if name.startswith("scatter") else 0), object)
        values = constant_value(indices) if is_fixed(*ends.flat) else None
        if values is not None and np.all((starts <= values) & (values < ends)):
            return call
        op, emit = relax.op, self.builder_.emit
        low, high = (tensor_of(self.builder_, self._inputs, bound, dtype_of(indices)) for bound in (starts, ends))
        outside = op.logical_or(op.less(indices, low), op.greater_equal(indices, high))
        counts = op.astype(outside, "int32")
        if any(size is None or size == 0 for size in known_sizes(indices) or ()):
            # TVM's sum of no values is whatever was in memory.
            counts = op.concat([emit(op.flatten(counts)), relax.const(np.zeros(1, np.int32))])
        fault = emit(op.sum(counts))
        kernel = self.builder_.add_func(_raising(self._cpu), "check_indices")
        # The operator reads the kernel's zero, so it runs after the check.
        zero = emit(relax.call_tir(kernel, [fault], tensor_type((), "int32")))
        return relax.Call(call.op, [data, emit(op.add(indices, op.astype(zero, dtype_of(indices)))), *rest], call.attrs)


def with_checked_indices(module: Any, cpu: Cpu) -> Any:
    """An axis whose size depends on the data is not checked."""
    checking = _Checking(module, cpu)
    checking.builder_.update_func(module.get_global_var("main"), checking.visit_expr(module["main"]))
    return checking.builder_.get()
