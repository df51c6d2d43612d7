"""Writes a plan as a Relax function, which calls stretches of Lockstep's kernels and the operators left to TVM."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from lockstep_services.engines.tvm_lockstep.compat import shape_expression, tensor_type
from lockstep_services.engines.tvm_lockstep.frontend.reader import Original
from lockstep_services.engines.tvm_lockstep.graph.views import Storage, View
from lockstep_services.engines.tvm_lockstep.linking.program import Program
from lockstep_services.engines.tvm_lockstep.linking.stretches import Stretch, in_stretches
from lockstep_services.engines.tvm_lockstep.planner import Handover, Launch
from lockstep_services.engines.tvm_lockstep.standalone import STRETCH

Expr = Any


class Assembly:
    def __init__(self, module: Any, calls: Sequence[Launch | Handover], program: Program) -> None:
        main, self._program = module["main"], program
        self._builder = relax.BlockBuilder(
            tvm.IRModule({k: v for k, v in module.functions_items() if k.name_hint != "main"})
        )
        self._tensors: dict[Storage, Expr] = {}
        self._bound = set(main.params)
        with self._builder.function("main", list(main.params)):
            with self._builder.dataflow():
                for call in in_stretches(calls):
                    if isinstance(call, Stretch):
                        self._run(call)
                    else:
                        self._tensors[call.written] = self._hand_over(call)
            self._builder.emit_func_output(main.body.body)
        self.module = self._builder.get()

    def _tensor(self, storage: Storage) -> Expr:
        if storage not in self._tensors:
            self._tensors[storage] = relax.const(np.asarray(storage.values, order="C"), storage.dtype)
        return self._tensors[storage]

    def _run(self, stretch: Stretch) -> None:
        function = self._builder.add_func(self._program.add(stretch), STRETCH)
        inputs = self._program.sized_inputs
        operands = [*inputs, *map(self._tensor, stretch.given)]
        # An earlier stretch has written another part of each of these.
        resumed = {one: len(inputs) + n for n, one in enumerate(stretch.given) if one in stretch.written}
        results = [*resumed, *stretch.made]
        kinds = [tensor_type(one.shape, one.dtype) for one in results]
        if resumed:
            call = relax.call_tir_inplace(function, operands, [resumed.get(one, -1) for one in results], kinds)
        else:
            call = relax.call_tir(function, operands, kinds)
        made = self._builder.emit(call)
        for number, storage in enumerate(results):
            self._tensors[storage] = self._builder.emit(relax.TupleGetItem(made, number)) if results[1:] else made

    def _operand(self, view: View) -> Expr:
        tensor = self._tensor(view.storage)
        if view.shape == view.storage.shape:
            return tensor
        return self._builder.emit(relax.op.reshape(tensor, shape_expression(view.shape)))

    def _hand_over(self, call: Handover) -> Expr:
        what = call.node.attribute
        if not isinstance(what, Original):
            return self._builder.emit(what(*map(self._operand, call.operands)))
        for variable, view in zip(what.variables, call.operands, strict=False):
            if variable not in self._bound:
                self._builder.emit_normalized(relax.VarBinding(variable, self._operand(view)))
                self._bound.add(variable)
        if what.binding is None:
            return next(iter(what.variables), None)
        self._builder.emit_normalized(what.binding)
        self._bound.add(what.binding.var)
        return what.binding.var
