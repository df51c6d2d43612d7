"""Unrolls an LSTM, a GRU or an RNN over a known number of steps."""

from collections.abc import Sequence

import numpy as np

from lockstep._onnx.normalising.builder import Builder, NotRewritable, Value, shape_of

_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
# Beyond this, the graph takes longer to compile than anyone waits.
_MOST_STEPS = 1024


class _Direction:
    """Holds the weights of one direction, and makes its steps."""

    def __init__(self, add: Builder, index: int, activations: Sequence[str]) -> None:
        self._add, self._index, self._activations = add, index, activations
        self._dtype, self._size = add.node.inputs[0].dtype.numpy(), shape_of(add.node.inputs[2])[2]
        width = _GATES[add.node.op_type] * self._size
        self.weight, self._recurrence = (add.transpose(self.own(add.input(at)), [1, 0]) for at in (1, 2))
        biases = self.own(add.input(3)) if add.input(3) else add.constant(np.zeros(2 * width), self._dtype)
        self.bias, self._recurrent_bias = add.split(biases, [width] * 2, 0)
        self._peepholes = add.split(self.own(add.input(7)), [self._size] * 3, 0) if add.input(7) else None
        if add.node.op_type == "GRU":
            parts = [2 * self._size, self._size]
            self._matrices = add.split(self._recurrence, parts, 1)
            self._biases = add.split(self._recurrent_bias, parts, 0)
        else:
            self.bias = add("Add", self.bias, self._recurrent_bias)

    def own(self, value: Value) -> Value:
        return self._add("Gather", value, self._add.constant(self._index))

    def _activate(self, which: int, x: Value) -> Value:
        add = self._add
        if (limit := add.attribute("clip")) is not None:
            x = add("Clip", x, add.constant(-limit, self._dtype), add.constant(limit, self._dtype))
        return add(self._activations[which], x)

    def _lstm(self, given: Value, hidden: Value, cell: Value) -> list[Value]:
        add = self._add

        def gate(x: Value, which: int, state: Value) -> Value:
            return self._activate(0, add("Add", x, add("Mul", self._peepholes[which], state)) if self._peepholes else x)

        i, o, f, c = add.split(add("Add", given, add("MatMul", hidden, self._recurrence)), [self._size] * 4, 1)
        cell = add("Add", add("Mul", gate(f, 2, cell), cell), add("Mul", gate(i, 0, cell), self._activate(1, c)))
        return [add("Mul", gate(o, 1, cell), add(self._activations[2], cell)), cell]

    def _gru(self, given: Value, hidden: Value) -> list[Value]:
        add = self._add

        def dense(x: Value, part: int) -> Value:
            return add("Add", add("MatMul", x, self._matrices[part]), self._biases[part])

        gates, candidate = add.split(given, [2 * self._size, self._size], 1)
        update, reset = add.split(self._activate(0, add("Add", gates, dense(hidden, 0))), [self._size] * 2, 1)
        if add.attribute("linear_before_reset", 0):
            recurrent = add("Mul", reset, dense(hidden, 1))
        else:
            recurrent = dense(add("Mul", reset, hidden), 1)
        new_share = add("Sub", add.constant(1, self._dtype), update)
        new = add("Mul", new_share, self._activate(1, add("Add", candidate, recurrent)))
        return [add("Add", new, add("Mul", update, hidden))]

    def step(self, given: Value, states: Sequence[Value]) -> list[Value]:
        """Returns the next states. `given` is this step's input times the weights, with the bias."""
        add = self._add
        if add.node.op_type == "RNN":
            return [self._activate(0, add("Add", given, add("MatMul", states[0], self._recurrence)))]
        return self._lstm(given, *states) if add.node.op_type == "LSTM" else self._gru(given, *states)


def unroll(add: Builder) -> list[Value]:
    kind, is_batch_first = add.node.op_type, add.attribute("layout", 0)
    order, dtype = [1, 0, 2] if is_batch_first else [0, 1, 2], add.node.inputs[0].dtype.numpy()
    (steps, batch, width), (count, _, size) = (shape_of(add.input(0))[axis] for axis in order), shape_of(add.input(2))
    names = [name.capitalize() for name in add.attribute("activations", _USUAL[kind] * count)]
    if not 0 < steps <= _MOST_STEPS or add.attribute("input_forget") or {*names} - {"Sigmoid", "Tanh", "Relu"}:
        raise NotRewritable
    rows = add.reshape(add.transpose(add.input(0), order), [steps * batch, width])
    lengths = add.input(4) and add.reshape(add.input(4), [batch, 1])
    sequences, finals = [], []
    for index in range(count):
        direction = _Direction(add, index, names[index * len(_USUAL[kind]) :])
        given = add.split(add("Add", add("MatMul", rows, direction.weight), direction.bias), [batch] * steps, 0)
        zeros, outputs = add.constant(np.zeros((batch, size)), dtype), {}
        initial = map(add.input, (5, 6) if kind == "LSTM" else (5,))
        states = [direction.own(add.transpose(state, order)) if state else zeros for state in initial]
        for time in range(steps)[:: -1 if index or add.attribute("direction") == "reverse" else 1]:
            new = direction.step(given[time], states)
            outputs[time] = new[0]
            if lengths:
                is_inside = add("Greater", lengths, add.constant(time, np.int32))
                outputs[time] = add("Where", is_inside, new[0], zeros)
                new = [add("Where", is_inside, *pair) for pair in zip(new, states, strict=True)]
            states = new
        sequences.append(add.reshape(add.concat([outputs[time] for time in range(steps)], 0), [steps, 1, batch, size]))
        finals.append([add.reshape(state, [1, batch, size]) for state in states])
    last = [add.transpose(add.concat(parts, 0), order) for parts in zip(*finals, strict=True)]
    return [add.transpose(add.concat(sequences, 1), [2, 0, 1, 3] if is_batch_first else [0, 1, 2, 3]), *last]
