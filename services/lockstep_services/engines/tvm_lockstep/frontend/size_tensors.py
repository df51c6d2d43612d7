"""Computes the small integer tensors that a model makes of its shapes, while those are symbolic."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from tvm import relax, te, tirx

from lockstep_proto._tensors import Array
from lockstep_services.engines.tvm_lockstep.compat import constant_value, dtype_of, known_shape
from lockstep_services.engines.tvm_lockstep.frontend.assumptions import Assumptions, Undecided
from lockstep_services.engines.tvm_lockstep.frontend.deferred import Deferred
from lockstep_services.engines.tvm_lockstep.graph.sizes import Extent, evaluated, exact_quotient, is_fixed
from lockstep_services.engines.tvm_lockstep.kernels.indices import Expr

_TYPES = ("int64", "int32", "bool")
_MOST_ELEMENTS = 64


@dataclass(frozen=True)
class SizeTensor(Deferred):
    # Its elements are extents.
    values: Array
    dtype: str

    def tensor(self, builder: Any, sized_inputs: Sequence[Expr]) -> Expr:
        return tensor_of(builder, sized_inputs, self.values, self.dtype)


def computed(builder: Any, sized_inputs: Sequence[Expr], shape: Sequence[Extent], element: Callable[..., Expr]) -> Expr:
    """Returns a tensor that depends on sizes alone. `element` gets a function that evaluates a size, and the index."""

    def compute(*inputs: Any) -> Any:
        # The new function has variables of its own, which are those in its inputs' shapes.
        pairs = (zip(known_shape(x) or (), y.shape, strict=True) for x, y in zip(sized_inputs, inputs, strict=True))
        own = {size.symbol: variable for each in pairs for size, variable in each if not is_fixed(size)}

        def value(extent: Extent) -> Expr:
            return tirx.const(int(extent), "int64") if is_fixed(extent) else evaluated(extent, own.__getitem__)

        return te.compute([*map(value, shape)], lambda *index: element(value, *index), name="sizes")

    return builder.emit_te(compute, *sized_inputs, primfunc_name_hint="sizes")


def tensor_of(builder: Any, sized_inputs: Sequence[Expr], values: Array, dtype: str) -> Expr:
    if is_fixed(*values.flat):
        return relax.const(values.astype(dtype), dtype)

    def element(value: Callable[[Extent], Expr], *index: Expr) -> Expr:
        number = sum((at * math.prod(values.shape[axis + 1 :]) for axis, at in enumerate(index)), value(0))
        found = value(values.flat[0])
        for place, extent in enumerate(values.flat[1:], 1):
            found = tirx.Select(number >= place, value(extent), found)
        return tirx.Cast(dtype, found)

    return computed(builder, sized_inputs, values.shape, element)


def values_of(value: Expr) -> Array | None:
    """Returns the extents in a size tensor or in a small constant of integers."""
    if isinstance(value, SizeTensor):
        return value.values
    if value is None or isinstance(value, Deferred) or dtype_of(value) not in _TYPES:
        return None
    found = constant_value(value)
    return found.astype(object) if found is not None and found.size <= _MOST_ELEMENTS else None


def _divided(known: Assumptions, one: Extent, other: Extent) -> Extent:
    if (quotient := exact_quotient(one, other) if other else None) is not None:
        return quotient
    if not is_fixed(other):
        raise Undecided(f"it divides {one} by {other}")
    # ONNX rounds a negative quotient up.
    known.require(0, one)
    known.require(1, other)
    return one // other


def _elementwise(known: Assumptions) -> dict[str, Callable[..., Extent]]:
    within, divided = known.is_within, functools.partial(_divided, known)
    return {
        "Add": operator.add,
        "Sub": operator.sub,
        "Mul": operator.mul,
        "Neg": operator.neg,
        "Div": divided,
        "Mod": lambda a, b: a - divided(a, b) * b if within(0, a) and within(1, b) else _refuse(),
        "Max": lambda *sizes: functools.reduce(lambda a, b: b if within(a, b) else a, sizes),
        "Min": lambda *sizes: functools.reduce(lambda a, b: a if within(a, b) else b, sizes),
        "Abs": lambda a: a if within(0, a) else -a,
        "Equal": known.are_equal,
        "Less": lambda a, b: not within(b, a),
        "Greater": lambda a, b: not within(a, b),
        "LessOrEqual": within,
        "GreaterOrEqual": lambda a, b: within(b, a),
        "Not": operator.not_,
        "Where": lambda condition, a, b: a if condition else b,
        "Identity": lambda a: a,
    }


def _refuse() -> None:
    raise Undecided("it takes a remainder with a negative number")


def _sliced(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    axes = np.arange(len(starts)) if axes is None else axes
    for axis, start, end, step in zip(
        axes, starts, ends, itertools.repeat(1) if steps is None else steps, strict=False
    ):
        x = np.take(x, range(x.shape[axis])[max(start, -x.shape[axis]) : end : step], axis)
    return x


def _moved(name: str, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Array | None:
    """Takes the operators that only move the elements of their first operand."""
    x, *others = operands
    if name == "Concat":
        return np.concatenate(operands, attributes["axis"])
    if not all(is_fixed(*one.flat) for one in others if one is not None):
        return None
    axes = attributes.get("axes", others[0] if others else None)
    moves: dict[str, Callable[[], Array]] = {
        "Gather": lambda: np.take(x, others[0].astype(int), attributes.get("axis", 0)),
        "Slice": lambda: _sliced(x, *others or (attributes["starts"], attributes["ends"], attributes.get("axes"))),
        "Squeeze": lambda: np.squeeze(x, None if axes is None else tuple(np.ravel(axes))),
        "Unsqueeze": lambda: np.expand_dims(x, tuple(np.ravel(axes))),
        "Reshape": lambda: x.reshape([size or x.shape[axis] for axis, size in enumerate(others[0])]),
        "ReduceProd": lambda: np.prod(x, keepdims=attributes.get("keepdims", 1)),
    }
    if name == "ReduceProd" and (x.ndim != 1 or axes is not None or attributes.get("noop_with_empty_axes")):
        return None
    return moves[name]() if name in moves else None


def evaluate(name: str, inputs: Sequence[Expr], attributes: Mapping[str, Any], known: Assumptions) -> SizeTensor | None:
    """Returns None unless the operator's result follows from sizes alone."""
    if name in ("Shape", "Size") and (shape := _shape_of(inputs[0])) is not None:
        sizes = math.prod(shape) if name == "Size" else shape[attributes.get("start") : attributes.get("end")]
        return SizeTensor(np.array(sizes, object), "int64")
    operands = [*map(values_of, inputs)]
    if not inputs or any(one is None and given is not None for one, given in zip(operands, inputs, strict=True)):
        return None
    source = inputs[1 if name == "Where" else 0]
    dtype = source.dtype if isinstance(source, SizeTensor) else dtype_of(source)
    if name == "Cast":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(attributes["to"]).name
        found = operands[0] * 1 if dtype in ("int64", "int32") and operands[0] is not None else None
    elif function := _elementwise(known).get(name):
        dtype = "bool" if name.endswith(("Equal", "Less", "Greater")) else dtype
        try:
            found = np.frompyfunc(function, len(operands), 1)(*operands)
        except Undecided:
            return None
    else:
        found = _moved(name, operands, attributes)
    return None if found is None else SizeTensor(np.asarray(found, object), dtype)


def _shape_of(value: Expr) -> tuple[Extent, ...] | None:
    return (
        value.values.shape
        if isinstance(value, SizeTensor)
        else None
        if isinstance(value, Deferred)
        else known_shape(value)
    )
