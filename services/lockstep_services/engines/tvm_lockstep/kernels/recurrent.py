"""Writes the loop over time of an LSTM, a GRU or an RNN. The inputs' share of each gate is computed beforehand.

One kernel loops over the steps, so the compile time does not depend on their number. The threads take different rows or
directions, or else share each step if it is large.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from tvm import tirx

from lockstep_services.engines.tvm.cpu import Cpu, largest_divisor
from lockstep_services.engines.tvm_lockstep.graph.sizes import (
    Extent,
    ceil_div,
    is_fixed,
    usual,
)
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Storage
from lockstep_services.engines.tvm_lockstep.kernels import vector_math
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.indices import (
    least,
)
from lockstep_services.engines.tvm_lockstep.kernels.tiles import Panels, TileProduct
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Place, Vector

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "Sigmoid": vector_math.sigmoid,
    "Tanh": vector_math.tanh,
    "Relu": lambda x: x.at_least(0),
}
# This many sums hide the latency of a multiply-add.
_ENOUGH_SUMS = 12
# The threads meet after every step only if it has this many multiply-adds.
_LEAST_SHARED_STEP = 1 << 16


class State(IntEnum):
    """Numbers the rows of the result that follow its steps. The hidden state alternates between the first two."""

    LAST = 0
    BEFORE_LAST = 1
    # A GRU keeps its update gate here.
    CELL = 2
    RESET_HIDDEN = 3


@dataclass(frozen=True)
class Blocking:
    """Cuts a step into tiles. Each has all gates of some rows of the batch and of a panel of the hidden units."""

    rows: int
    lanes: int
    vectors: int
    panels: int

    @classmethod
    def of(cls, gates: int, batch: Extent, hidden: int, cpu: Cpu) -> "Blocking":
        most, lanes = min((cpu.registers - 2) // gates - 1, 8), cpu.lanes_covering(hidden)
        rows = largest_divisor(batch, most) if is_fixed(batch) else min(usual(batch), most)
        fitting = _ENOUGH_SUMS if rows == 1 else (cpu.registers - 2) // (rows + 1)
        total = math.ceil(hidden / lanes)
        # An even number of panels divides among the threads, and more vectors keep a core busier.
        vectors = min(
            range(1, max(fitting // gates, 1) + 1),
            key=lambda n: math.ceil(total / n / 2) * max(n * gates * rows, 8) + 1 / n,
        )
        vectors = min(vectors, total)
        return cls(rows, lanes, vectors, math.ceil(total / vectors))

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def padded(self) -> int:
        return self.width * self.panels


@dataclass(frozen=True)
class _Unit:
    """Names one vector of hidden units, of one row of the batch, in one step."""

    step: Index
    time: Index
    direction: Index
    row: Index
    column: Index


@dataclass(frozen=True)
class Recurrence:
    kind: str
    activations: Sequence[str]
    is_reverse: bool
    hidden: int
    blocking: Blocking
    # This is [steps, batch, directions, gates, padded].
    given: Storage
    # Each is [directions, panels, hidden, gates × width]. A GRU that resets before its product has two.
    weights: Sequence[Storage]
    # This is [directions, padded], and belongs to the product of a GRU that resets after it.
    bias: Storage
    # This is [2, directions, batch, padded], with the hidden state and the cell.
    initial: Storage
    lengths: Storage | None
    # This is [steps + states, directions, batch, padded].
    result: Storage

    @property
    def storages(self) -> list[Storage]:
        return [self.given, *self.weights, self.bias, self.initial, *filter(None, [self.lengths]), self.result]

    def write(self, code: Code) -> None:
        (steps, batch, directions, gates, padded), blocking = self.given.shape, self.blocking
        size = directions * batch * padded
        for at, lanes in code.vectors(size):
            for number, state in enumerate((self._hidden_before(0), int(State.CELL))):
                code[self.result].store((steps + state) * size + at, code[self.initial].load(number * size + at, lanes))
        chains, work = directions * ceil_div(batch, blocking.rows), size * gates * self.hidden
        if usual(chains) % code.cpu.threads and usual(work) >= _LEAST_SHARED_STEP:
            for step in code.loop(steps):
                for phase in range(len(self.weights)):
                    for task in code.tasks(chains * blocking.panels, work):
                        self._tile(code, phase, step, code.let(task % chains), code.let(task // chains))
            return
        for chain in code.tasks(chains, steps * work):
            for step in code.loop(steps):
                for phase in range(len(self.weights)):
                    for panel in code.loop(blocking.panels):
                        self._tile(code, phase, step, chain, panel)

    def _hidden_before(self, step: Index) -> Index:
        return (self.given.shape[0] + step) % 2

    def _at(self, plane: Index, unit: _Unit) -> Index:
        _, directions, batch, padded = self.result.shape
        return ((plane * directions + unit.direction) * batch + unit.row) * padded + unit.column

    def _state(self, state: Index, unit: _Unit) -> Index:
        return self._at(self.given.shape[0] + state, unit)

    def _tile(self, code: Code, phase: int, step: Index, chain: Index, panel: Index) -> None:
        (steps, batch, directions, _, _), blocking, weights = self.given.shape, self.blocking, self.weights[phase]
        direction, first = code.let(chain % directions), code.let(chain // directions * blocking.rows)
        time = code.let(step + (direction + self.is_reverse) * (steps - 1 - 2 * step))
        width, source = weights.shape[-1], int(State.RESET_HIDDEN) if phase else self._hidden_before(step)
        count = blocking.rows if is_fixed(batch) else code.let(least(blocking.rows, batch - first))
        numbers = (first + least(n, count - 1) for n in range(blocking.rows))
        rows = [self._state(source, _Unit(step, time, direction, number, 0)) for number in numbers]
        sums = code.scratch(blocking.rows * width)
        right = Place(code[weights], (direction * blocking.panels + panel) * self.hidden * width)
        product = TileProduct(Panels(width, blocking.lanes, width // blocking.lanes), [(self.hidden, 1)])
        product.write(code[self.result], rows, right, Place(sums), width)
        for row in code.loop(count):
            for column in (number * blocking.lanes for number in range(blocking.vectors)):
                unit = _Unit(step, time, direction, first + row, panel * blocking.width + column)
                gates = [sums.load(row * width + at, blocking.lanes) for at in range(column, width, blocking.width)]
                self._update(code, phase, unit, gates)

    def _given(self, code: Code, unit: _Unit) -> Iterator[Vector]:
        _, batch, directions, gates, padded = self.given.shape
        start = code.let(((unit.time * batch + unit.row) * directions + unit.direction) * gates * padded + unit.column)
        return (code[self.given].load(start + gate * padded, self.blocking.lanes) for gate in range(gates))

    def _update(self, code: Code, phase: int, unit: _Unit, products: Sequence[Vector]) -> None:
        """Applies the gates, which come in ONNX's order."""
        memory, lanes, given = code[self.result], self.blocking.lanes, [*self._given(code, unit)]
        gate, *squashings = (ACTIVATIONS[name] for name in self.activations)
        old, cell_at = (
            memory.load(self._state(self._hidden_before(unit.step), unit), lanes),
            self._state(int(State.CELL), unit),
        )
        sums = [one + other for one, other in zip(given[2:] if phase else given, products, strict=False)]
        is_over = self.lengths and tirx.LE(code[self.lengths].load(unit.row).expr, tirx.const(0, "int32") + unit.time)
        if self.kind == "RNN":
            new = gate(sums[0])
        elif self.kind == "LSTM":
            old_cell = memory.load(cell_at, lanes)
            cell = gate(sums[2]).times_plus(old_cell, gate(sums[0]) * squashings[0](sums[3]))
            memory.store(cell_at, cell.unless(is_over, old_cell) if self.lengths else cell)
            new = gate(sums[1]) * squashings[1](cell)
        elif len(self.weights) == 1:
            bias = code[self.bias].load(unit.direction * self.blocking.padded + unit.column, lanes)
            new = _blended(gate(sums[0]), old, squashings[0](gate(sums[1]).times_plus(products[2] + bias, given[2])))
        elif phase:
            new = _blended(memory.load(cell_at, lanes), old, squashings[0](sums[0]))
        else:
            memory.store(cell_at, gate(sums[0]))
            memory.store(self._state(int(State.RESET_HIDDEN), unit), gate(sums[1]) * old)
            return
        memory.store(
            self._state(self._hidden_before(unit.step + 1), unit), new.unless(is_over, old) if self.lengths else new
        )
        memory.store(self._at(unit.time, unit), new.unless(is_over, 0) if self.lengths else new)


def _blended(update: Vector, old: Vector, candidate: Vector) -> Vector:
    return update.times_plus(old, (update.like(1) - update) * candidate)
