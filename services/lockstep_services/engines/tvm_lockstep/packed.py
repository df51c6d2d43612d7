"""Writes the functions that TVM's virtual machine calls with tensors."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.compat import data_of, dtype_of, flat_buffer, known_shape, text
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, Size, Symbol, evaluated, is_fixed
from lockstep_services.engines.tvm_lockstep.graph.views import Storage
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr

# This attribute marks a function that needs no schedule and no further lowering.
FINISHED = "lockstep_kernel"
# This value of TVM's OpPatternKind keeps FuseOps away.
_OPAQUE = 8


def sized_inputs(parameters: Sequence[Expr]) -> list[Expr]:
    """Returns those of a model's inputs that have symbolic sizes."""
    return [one for one in parameters if not is_fixed(*known_shape(one) or ())]


def symbols_of(inputs: Sequence[Expr]) -> list[Symbol]:
    sizes = (size for one in inputs for size in known_shape(one) or () if isinstance(size, Size))
    return [*dict.fromkeys(size.symbol for size in sizes)]


class PackedFunction:
    """Its parameters are the model's `sized_inputs`, from which it learns the sizes, and then its own storages."""

    def __init__(self, inputs: Sequence[Expr], storages: Sequence[Storage], cpu: Cpu) -> None:
        self._sizes = {symbol: tirx.Var(symbol.name, "int64") for symbol in symbols_of(inputs)}
        given = [Storage(known_shape(one) or (), dtype_of(one)) for one in inputs]
        self._parameters = {
            one: tirx.decl_buffer([*map(self.wide, one.shape)], one.dtype, f"tensor{number}")
            for number, one in enumerate([*given, *storages])
        }
        flat = {one: flat_buffer(self.pointer(one), one.dtype) for one in storages}
        self.code = Code({one: buffer for one, (buffer, _) in flat.items()}, cpu)
        for _, declaration in flat.values():
            self.code.add(declaration)
        for symbol, size in self._sizes.items():
            self.code.add(tirx.Bind(symbol.variable, tirx.Cast("int32", size)))

    def wide(self, extent: Extent) -> Expr:
        """Returns a size as an int64."""
        return tirx.const(extent, "int64") if is_fixed(extent) else evaluated(extent, self._sizes.__getitem__)

    def pointer(self, storage: Storage) -> Expr:
        return data_of(self._parameters[storage])

    def require(self, condition: Expr, error: str, message: str) -> None:
        # The condition comes first, whatever TVM's signature says.
        self.code.add(tirx.AssertStmt(condition, text(error), [text(message)]))

    def finished(self) -> Any:
        attributes = {FINISHED: True, "op_pattern": _OPAQUE, "tirx.noalias": True}
        return tirx.PrimFunc([*self._parameters.values()], self.code.body()).with_attr(attributes)
