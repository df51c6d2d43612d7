"""Writes kernels for pointwise operators, with any reductions among them, as in softmax and the norms."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from lockstep_services.engines.tvm.cpu import largest_divisor
from lockstep_services.engines.tvm_lockstep.graph.formulas import Formula, loads
from lockstep_services.engines.tvm_lockstep.graph.sizes import (
    ceil_div,
    is_fixed,
    usual,
)
from lockstep_services.engines.tvm_lockstep.graph.views import Index, Position, Shape, View
from lockstep_services.engines.tvm_lockstep.kernels.code import Code
from lockstep_services.engines.tvm_lockstep.kernels.indices import (
    expression,
    is_below,
    least,
    share,
    start_of,
)
from lockstep_services.engines.tvm_lockstep.kernels.pointwise import Evaluation, anchor_of, maximum, minimum
from lockstep_services.engines.tvm_lockstep.kernels.vectors import Memory, Variable, Vector

# Each has its first value and its operator. A softmax finds NaN in its sum, so its peak may skip that.
_REDUCERS: dict[str, tuple[float, Callable[[Vector, Vector], Vector]]] = {
    "reduce_sum": (0, operator.add),
    "reduce_max": (-math.inf, maximum),
    "reduce_min": (math.inf, minimum),
    "reduce_peak": (-math.inf, Vector.at_least),
}
# This many sums are under way at once, so that none waits for the last addition.
_INTERLEAVED = 4
# A longer sum is made of partial sums, which keeps its rounding small.
_LONGEST_SUM = 256
_MOST_KEPT = 1 << 16


@dataclass(frozen=True)
class _Element:
    position: Position
    # This is its place in the row.
    number: Index


class Row:
    """Makes one pass over the reduced axes for each reduction, and a last one for the results.

    If vectors lie along the reduced axes, their lanes are combined after a pass. Otherwise each lane has its own row.
    """

    def __init__(
        self,
        code: Code,
        formula: Formula,
        shape: Shape,
        position: Position,
        reduced: Shape,
        along: Shape,
        lanes: int,
        anchor: Callable[[Index, int], Vector] | None = None,
    ) -> None:
        self._code, self._formula, self._position, self._along, self._lanes = code, formula, position, along, lanes
        self._reduced, self._anchor = reduced, anchor
        self._is_along = bool(along) and along[0] in reduced
        count = math.prod(shape[axis] for axis in reduced)
        if self._is_along:
            self._inner = math.prod(shape[axis] for axis in along)
            self._outer = math.prod(shape[axis] for axis in reduced if axis not in along)
        else:
            self._inner = largest_divisor(count, _LONGEST_SUM) if is_fixed(count) else _LONGEST_SUM
            self._outer = ceil_div(count, self._inner)
        self._count = count
        # A vector covers this many elements of the row.
        self._covered = lanes if self._is_along else 1
        size = count * (lanes // self._covered)
        kept = [number for number, step in enumerate(formula) if step.op == "keep" and usual(size) <= _MOST_KEPT]
        self._unwritten = {number: code.scratch(size) for number in kept}
        self._written: dict[int, Memory] = {}
        self._statistics: dict[int, Vector] = {}
        for number, step in enumerate(formula):
            if step.op in _REDUCERS:
                self._statistics[number] = self._reduce(step.operands[0], *_REDUCERS[step.op])

    def statistic(self) -> Vector:
        """Returns the result of a formula that ends with the reduced axes gone."""
        return self._evaluation(_Element(self._position, 0), self._lanes // self._covered).result()

    def results(self) -> Iterator[tuple[Position, Index, Vector]]:
        for outer in self._code.loop(self._outer):
            for number in self._code.loop(ceil_div(self._length(outer), self._covered)):
                element = self._element(outer, start_of(number, self._covered, self._inner))
                yield element.position, element.number, self._evaluation(element, self._lanes).result()

    def _length(self, outer: Index) -> Index:
        """Returns the elements in one part of the row."""
        is_even = self._is_along or is_fixed(self._count)
        return self._inner if is_even else least(self._inner, self._count - outer * self._inner)

    def _element(self, outer: Index, inner: Index) -> _Element:
        number = outer * self._inner + (inner := self._code.let(inner))
        if not self._is_along:
            return _Element([*self._position, (self._reduced, number)], number * self._lanes)
        others = [axis for axis in self._reduced if axis not in self._along]
        return _Element([*self._position, (others, outer), (self._along, inner)], number)

    def _evaluation(self, element: _Element, lanes: int) -> Evaluation:
        given: dict[int, Callable[[], Vector]] = {
            **{step: functools.partial(self._statistics.__getitem__, step) for step in self._statistics},
            **{step: functools.partial(memory.load, element.number, lanes) for step, memory in self._written.items()},
        }
        if self._anchor:
            given[anchor_of(self._formula)] = functools.partial(self._anchor, element.number, lanes)
        return Evaluation(self._code, self._formula, [element.position], lanes, self._along, given)

    def _reduce(self, step: int, first: float, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        code, written = self._code, set[int]()

        def term(element: _Element) -> Vector:
            evaluation = self._evaluation(element, self._lanes)
            value = evaluation.value(step)
            for kept in self._unwritten.keys() & evaluation.values.keys():
                self._unwritten[kept].store(element.number, evaluation.values[kept])
                written.add(kept)
            return value

        total = Variable(code.constant(first, self._lanes))
        for outer in code.loop(self._outer):
            whole, left_over = code.let(self._length(outer) // self._covered), self._inner % self._covered
            ways = largest_divisor(whole, _INTERLEAVED) if is_fixed(whole) else _INTERLEAVED
            partial = [Variable(code.constant(first, self._lanes)) for _ in range(ways)]
            for group in code.loop(whole // ways):
                for way, one in enumerate(partial):
                    one.value = combine(one.value, term(self._element(outer, (group * ways + way) * self._covered)))
            for number in () if is_fixed(whole) else code.loop(whole % ways):
                element = self._element(outer, (whole - 1 - number) * self._covered)
                partial[0].value = combine(partial[0].value, term(element))
            for _ in code.when(is_below(0, left_over)):
                counted = tirx.Broadcast(expression(self._lanes - left_over), self._lanes)
                last = term(self._element(outer, self._inner - self._lanes))
                partial[-1].value = combine(
                    partial[-1].value, last.unless(tirx.Ramp(0, 1, self._lanes) < counted, first)
                )
            terms = [one.value for one in partial]
            total.value = combine(total.value, functools.reduce(combine, terms))
        self._written |= {kept: self._unwritten.pop(kept) for kept in written}
        return total.value.folded(combine) if self._is_along else total.value


@dataclass(frozen=True)
class Rows:
    formula: Formula
    shape: Shape
    reduced: Shape
    # Its reduced axes have size 1 if the formula ends with a statistic.
    result: View

    def _vector_axes(self) -> Shape:
        """Returns the last axes, as many as every view walks evenly."""
        views, axes = [self.result.broadcast(self.shape), *loads(self.formula)], list[int]()
        for axis in reversed([axis for axis, size in enumerate(self.shape) if size != 1]):
            is_alike = not axes or (axis in self.reduced) == (axes[0] in self.reduced)
            if not is_alike or any(len(view.runs([axis, *axes])) > 1 for view in views):
                break
            axes.insert(0, axis)
        return tuple(axes)

    def write(self, code: Code) -> None:
        along = self._vector_axes()
        for lanes in code.widths(math.prod(self.shape[axis] for axis in along)):
            self._write_rows(code, along, lanes)

    def _write_rows(self, code: Code, along: Shape, lanes: int) -> None:
        length = math.prod(self.shape[axis] for axis in along)
        others = [axis for axis in range(len(self.shape)) if axis not in (*along, *self.reduced)]
        count, work = math.prod(self.shape[axis] for axis in others), math.prod(self.shape) * len(self.formula) // 4
        if along and along[0] in self.reduced:
            for task in code.tasks(count, work):
                self._write_row(code, [(others, task)], along, lanes)
            return
        vectors = ceil_div(length, lanes)
        pieces = min(code.cpu.threads, usual(vectors)) if usual(count) < 8 * code.cpu.threads else 1
        for task in code.tasks(count * pieces, work):
            piece = task % pieces if pieces > 1 else 0
            first = code.let(share(piece, vectors, pieces))
            for number in code.loop(share(piece + 1, vectors, pieces) - first):
                column = code.let(start_of(first + number, lanes, length))
                self._write_row(code, [(others, task // pieces), (along, column)], along, lanes)

    def _write_row(self, code: Code, position: Position, along: Shape, lanes: int) -> None:
        row = Row(code, self.formula, self.shape, position, self.reduced, along, lanes)
        if self.result.shape != self.shape:
            code.store(self.result, position, row.statistic(), along)
            return
        for place, _, value in row.results():
            code.store(self.result, place, value, along)
