"""Adds LSTM, GRU and RNN to TVM's importer, as one product for all steps and one kernel with a loop."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import relax

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm.cpu import Cpu
from lockstep_services.engines.tvm_lockstep.compat import (
    constant_value,
    dtype_of,
    known_shape,
    primitive,
    shape_expression,
    tensor_type,
)
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent
from lockstep_services.engines.tvm_lockstep.graph.views import Storage
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr
from lockstep_services.engines.tvm_lockstep.kernels.recurrent import ACTIVATIONS, GATES, Blocking, Recurrence, State
from lockstep_services.engines.tvm_lockstep.packed import PackedFunction

_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}


def _constant(expr: Expr) -> Array:
    if (values := constant_value(expr)) is None:
        raise ValueError("its weights are not constant")
    return values


class RecurrentLayer:
    """Raises ValueError for a form that the kernel lacks. Lockstep then unrolls the layer."""

    def __init__(self, kind: str, inputs: Sequence[Expr], attributes: Mapping[str, Any], cpu: Cpu) -> None:
        self._kind, self._attributes, self._cpu = kind, attributes, cpu
        self._x, weights, recurrence, biases, self._lengths, *self._initial, peepholes = [*inputs, *[None] * 8][:8]
        if dtype_of(self._x) != "float32" or not (shape := known_shape(self._x)):
            raise ValueError("it has a kernel only for float32 of known shape")
        if peepholes is not None or "clip" in attributes or attributes.get("input_forget"):
            raise ValueError("it has no kernel with peepholes, clipping or a coupled forget gate")
        self._order = [1, 0, 2] if attributes.get("layout") else [0, 1, 2]
        self._steps, self._batch, _ = (shape[axis] for axis in self._order)
        self._weights, self._recurrence = _constant(weights), _constant(recurrence)
        self._directions, rows, self._hidden = self._recurrence.shape
        self._biases = np.zeros((self._directions, 2 * rows), np.float32) if biases is None else _constant(biases)
        self._blocking = Blocking.of(GATES[kind], self._batch, self._hidden, cpu)

    def _activations(self) -> list[str]:
        usual = _USUAL[self._kind]
        names = [name.decode().capitalize() for name in self._attributes.get("activations", ())] or usual
        if {*names} - {*ACTIVATIONS} or names[len(usual) :] not in ([], names[: len(usual)]):
            raise ValueError("it has no kernel with these activations")
        return names[: len(usual)]

    def _by_gate(self, array: Array) -> Array:
        """Turns [directions, gates × hidden, ...] into [directions, gates, padded, ...]."""
        split = array.reshape(self._directions, -1, self._hidden, *array.shape[2:])
        return np.pad(split, [(0, 0), (0, 0), (0, self._blocking.padded - self._hidden), *[(0, 0)] * (array.ndim - 2)])

    def _packed(self, gates: Array) -> Array:
        blocking = self._blocking
        split = gates.reshape(self._directions, -1, blocking.panels, blocking.width, self._hidden)
        return split.transpose(0, 2, 4, 1, 3).reshape(self._directions, blocking.panels, self._hidden, -1)

    def _given(self, bias: Array) -> Expr:
        shape = self._steps * self._batch, self._weights.shape[-1]
        rows = relax.op.reshape(relax.op.permute_dims(self._x, self._order), shape_expression(shape))
        weights = np.ascontiguousarray(self._by_gate(self._weights).reshape(bias.size, -1).T)
        sums = relax.op.add(relax.op.matmul(rows, relax.const(weights)), relax.const(bias.reshape(-1)))
        return relax.op.reshape(sums, shape_expression((self._steps, self._batch, *bias.shape)))

    def _first_states(self) -> Expr:
        shape = self._directions, self._batch, self._blocking.padded

        def zeros(width: int) -> Expr:
            return relax.op.broadcast_to(relax.const(0, "float32"), shape_expression((*shape[:2], width)))

        def padded(state: Expr) -> Expr:
            if state is None:
                return zeros(shape[2])
            ordered, spare = relax.op.permute_dims(state, self._order), shape[2] - self._hidden
            return relax.op.concat([ordered, zeros(spare)], 2) if spare else ordered

        return relax.op.reshape(relax.op.concat([*map(padded, self._initial)], 0), shape_expression((2, *shape)))

    def emit(self, builder: Any, sized_inputs: Sequence[Expr]) -> Expr:
        own, recurrent = (self._by_gate(half) for half in np.split(self._biases, 2, 1))
        bias, matrices = own + recurrent, [self._by_gate(self._recurrence)]
        if self._kind == "GRU" and self._attributes.get("linear_before_reset"):
            bias[:, 2] = own[:, 2]
        elif self._kind == "GRU":
            matrices = np.split(matrices[0], [2], 1)
        constants = [relax.const(np.ascontiguousarray(x)) for x in (*map(self._packed, matrices), recurrent[:, -1])]
        operands = [self._given(bias), *constants, self._first_states(), self._lengths]
        operands = [builder.normalize(one) for one in operands if one is not None]
        if not all(shapes := [*map(known_shape, operands)]):
            raise ValueError("the shapes of its states are unknown")
        given, *weights, own_bias, initial = (Storage(x or (), "float32") for x in shapes[: len(constants) + 2])
        kernel = Recurrence(
            self._kind,
            self._activations(),
            self._attributes.get("direction") == b"reverse",
            self._hidden,
            self._blocking,
            given,
            weights,
            own_bias,
            initial,
            None if self._lengths is None else Storage((self._batch,), "int32"),
            Storage((self._steps + len(State), *initial.shape[1:]), "float32"),
        )
        function = PackedFunction(sized_inputs, kernel.storages, self._cpu)
        kernel.write(function.code)
        name, kind = (
            builder.add_func(function.finished(), self._kind.lower()),
            tensor_type(kernel.result.shape, "float32"),
        )
        result = builder.emit(relax.call_tir(name, [*sized_inputs, *operands], kind))
        return relax.Tuple([*map(builder.emit, self._outputs(result))])

    def _outputs(self, result: Expr) -> list[Expr]:
        def planes(start: Extent, count: Extent) -> Expr:
            starts, ends = [primitive(start), primitive(0)], [primitive(start + count), primitive(self._hidden)]
            return relax.op.strided_slice(result, [0, 3], starts, ends, assume_inbound=True)

        steps, shape = self._steps, shape_expression((self._directions, self._batch, self._hidden))
        sequence = relax.op.permute_dims(planes(0, steps), [2, 0, 1, 3] if self._order[0] else [0, 1, 2, 3])
        states = (relax.op.reshape(planes(steps + int(state), 1), shape) for state in (State.LAST, State.CELL))
        return [sequence, *(relax.op.permute_dims(state, self._order) for state in states)]
