"""Writes a plan's calls as a Relax function, with one TVM function for each distinct kernel."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.compat import tensor_type
from lockstep_services.engines.tvm_lockstep.frontend.reader import Original
from lockstep_services.engines.tvm_lockstep.graph.nodes import Node
from lockstep_services.engines.tvm_lockstep.graph.views import Storage, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.planner import Handover, Launch

Expr = Any


class KernelFailure(Exception):
    def __init__(self, name: str, nodes: list[Node], cause: Exception) -> None:
        super().__init__(str(cause))
        self.name, self.nodes = name, nodes


def _storages(value: object) -> Iterator[Storage]:
    if isinstance(value, View):
        yield value.storage
    elif isinstance(value, tuple):
        yield from (storage for item in value for storage in _storages(item))
    elif dataclasses.is_dataclass(value):
        yield from _storages(tuple(getattr(value, field.name) for field in dataclasses.fields(value)))


class Assembly:
    def __init__(self, module: Any, calls: Sequence[Launch | Handover], cpu: Cpu) -> None:
        main, self._cpu = module["main"], cpu
        self._builder = relax.BlockBuilder(
            tvm.IRModule({k: v for k, v in module.functions_items() if k.name_hint != "main"})
        )
        self._tensors: dict[Storage, Expr] = {}
        self._bound = set(main.params)
        self._functions: dict[object, Expr] = {}
        # This gives the nodes that each kernel computes, by the name of its function.
        self.nodes: dict[str, list[Node]] = {}
        with self._builder.function("main", list(main.params)):
            with self._builder.dataflow():
                for call in calls:
                    self._tensors[call.written] = (
                        self._launch(call) if isinstance(call, Launch) else self._hand_over(call)
                    )
            self._builder.emit_func_output(main.body.body)
        self.module = self._builder.get()

    def _tensor(self, storage: Storage) -> Expr:
        if storage not in self._tensors:
            self._tensors[storage] = relax.const(np.asarray(storage.values, order="C"), storage.dtype)
        return self._tensors[storage]

    def _launch(self, call: Launch) -> Expr:
        used = list(_storages(call.kernel))
        read = [storage for storage in dict.fromkeys(used) if storage is not call.written]
        storages = [*read, call.written]
        if (key := (call.name, repr(call.kernel), tuple(map(storages.index, used)))) not in self._functions:
            try:
                call.kernel.write(code := Code(storages, self._cpu))
                self._functions[key] = self._builder.add_func(code.function(), call.name)
            except Exception as error:
                raise KernelFailure(call.name, call.nodes, error) from error
        function, kind = self._functions[key], tensor_type(call.written.shape, call.written.dtype)
        self.nodes.setdefault(function.name_hint, []).extend(call.nodes)
        if call.written in self._tensors:  # Another kernel has written another part of it.
            return self._builder.emit(relax.call_tir_inplace(function, [*map(self._tensor, storages)], len(read), kind))
        return self._builder.emit(relax.call_tir(function, [*map(self._tensor, read)], kind))

    def _operand(self, view: View) -> Expr:
        tensor = self._tensor(view.storage)
        return tensor if view.shape == view.storage.shape else self._builder.emit(relax.op.reshape(tensor, view.shape))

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
