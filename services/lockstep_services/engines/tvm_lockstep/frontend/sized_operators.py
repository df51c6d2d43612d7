"""Imports the operators that take shapes or places as operands. TVM's importer would lose track of symbolic ones."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import numpy_helper
from tvm import relax, tirx

from lockstep_services.engines.tvm_lockstep.compat import dtype_of, known_shape, primitive, shape_expression
from lockstep_services.engines.tvm_lockstep.frontend.assumptions import Assumptions, Undecided
from lockstep_services.engines.tvm_lockstep.frontend.size_tensors import SizeTensor, computed, values_of
from lockstep_services.engines.tvm_lockstep.graph.sizes import (
    Extent,
    broadcast_shapes,
    ceil_div,
    exact_quotient,
    is_fixed,
)
from lockstep_services.engines.tvm_lockstep.graph.views import Shape, Span
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr

# Exporters write a bound beyond this for "to the end".
_ENDLESS = 1 << 30


@dataclass(frozen=True)
class Operator:
    builder: Any
    sized_inputs: Sequence[Expr]
    known: Assumptions
    inputs: Sequence[Expr]
    attributes: Mapping[str, Any]

    def data(self) -> tuple[Expr, Shape]:
        x = self.inputs[0]
        x = x.tensor(self.builder, self.sized_inputs) if isinstance(x, SizeTensor) else x
        if (shape := known_shape(x)) is None:
            raise Undecided("a shape depends on the data")
        return x, shape

    def extents(self, number: int, name: str = "") -> list[Extent] | None:
        """Returns an operand, which older opsets give as the attribute `name`."""
        if number >= len(self.inputs) or self.inputs[number] is None:
            return [*self.attributes[name]] if name in self.attributes else None
        if (values := values_of(self.inputs[number])) is None:
            raise Undecided("a shape depends on the data")
        return [*values.flat]


def _reshape(operator: Operator) -> Expr:
    (x, shape), target = operator.data(), operator.extents(1, "shape") or []
    target = [shape[axis] if size == 0 else size for axis, size in enumerate(target)]
    rest = exact_quotient(math.prod(shape), math.prod(size for size in target if size != -1))
    if rest is None or (rest != 1 and -1 not in target):
        raise Undecided(f"the shape {shape} becomes {target} only for some sizes")
    return relax.op.reshape(x, shape_expression([rest if size == -1 else size for size in target]))


def _flatten(operator: Operator) -> Expr:
    (x, shape), axis = operator.data(), operator.attributes.get("axis", 1)
    return relax.op.reshape(x, shape_expression([math.prod(shape[:axis]), math.prod(shape[axis:])]))


def _expand(operator: Operator) -> Expr:
    x, shape = operator.data()
    return relax.op.broadcast_to(x, shape_expression(broadcast_shapes(shape, operator.extents(1) or ())))


def _constant_of_shape(operator: Operator) -> Expr:
    given, shape = operator.attributes.get("value"), operator.extents(0) or []
    value = numpy_helper.to_array(given).reshape(()) if given else np.zeros((), np.float32)
    if is_fixed(*shape) and len(shape) < 2:
        return relax.const(np.full(shape, value), value.dtype.name)
    return relax.op.broadcast_to(relax.const(value, value.dtype.name), shape_expression(shape))


def _range(operator: Operator) -> Expr | None:
    if any(values_of(one) is None for one in operator.inputs):
        return None
    (start, limit, step), first = ((operator.extents(number) or [])[0] for number in range(3)), operator.inputs[0]
    if is_fixed(start, limit, step) or not is_fixed(step):
        return None
    count = ceil_div(limit - start if step > 0 else start - limit, abs(step))
    dtype = first.dtype if isinstance(first, SizeTensor) else dtype_of(first)
    return computed(
        operator.builder, operator.sized_inputs, [count], lambda value, n: tirx.Cast(dtype, value(start) + n * step)
    )


def _span(known: Assumptions, size: Extent, start: Extent, end: Extent, step: int) -> Span:
    def clamped(place: Extent, lowest: int, highest: Extent) -> Extent:
        if is_fixed(place) and abs(place) >= _ENDLESS:
            return highest if place > 0 else lowest
        place = place if known.is_within(0, place) else place + size
        return lowest if not known.is_within(lowest, place) else place if known.is_within(place, highest) else highest

    if step > 0:
        start = clamped(start, 0, size)
        return Span(start, ceil_div(clamped(end, 0, size) - start, step), step)
    start = clamped(start, 0, size - 1)
    return Span(start, ceil_div(start - clamped(end, -1, size - 1), -step), step)


def _sliced(x: Expr, axis: int, span: Span) -> Expr:
    if span.step < 0:
        size = (known_shape(x) or ())[axis]
        x, span = relax.op.flip(x, axis), Span(size - 1 - span.start, span.count, -span.step)
    start, end = (primitive(one) for one in (span.start, span.stop - span.step + 1))
    return relax.op.strided_slice(x, [axis], [start], [end], [span.step], assume_inbound=True)


def _slice(operator: Operator) -> Expr:
    (x, shape), starts, ends = operator.data(), operator.extents(1, "starts") or [], operator.extents(2, "ends") or []
    axes, steps = operator.extents(3, "axes") or range(len(starts)), operator.extents(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        span = _span(operator.known, shape[axis], start, end, step)
        operator.known.require(1, span.count)
        x = operator.builder.normalize(_sliced(x, axis % len(shape), span))
    return x


def _gather(operator: Operator) -> Expr | None:
    """Takes one place on an axis, such as the last token's."""
    (x, shape), index = operator.data(), values_of(operator.inputs[1])
    axis = operator.attributes.get("axis", 0) % len(shape)
    if index is None or index.size != 1 or is_fixed(place := index.item(), *shape):
        return None
    place = place if operator.known.is_within(0, place) else place + shape[axis]
    operator.known.require(0, place)
    operator.known.require(place + 1, shape[axis])
    kept = shape_expression([*shape[:axis], *index.shape, *shape[axis + 1 :]])
    return relax.op.reshape(_sliced(x, axis, Span(place, 1)), kept)


def _tile(operator: Operator) -> Expr:
    (x, shape), repeats = operator.data(), operator.extents(1) or []
    pairs = [*zip(repeats, shape, strict=True)]
    spread = relax.op.reshape(x, shape_expression([one for size in shape for one in (1, size)]))
    repeated = relax.op.broadcast_to(spread, shape_expression([one for pair in pairs for one in pair]))
    return relax.op.reshape(repeated, shape_expression([*map(math.prod, pairs)]))


# Each returns None to leave its operator to TVM's importer.
CONVERTERS: dict[str, Callable[[Operator], Expr | None]] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Expand": _expand,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Slice": _slice,
    "Gather": _gather,
    "Tile": _tile,
}
