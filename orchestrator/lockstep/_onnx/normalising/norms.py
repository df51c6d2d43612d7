"""Writes the norms with simpler operators. ONNX's own functions for them lose their digits on values far from zero."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from lockstep._onnx.normalising.builder import Builder, NotRewritable, Value, dtype_of, shape_of


def _moments(add: Builder, shape: Sequence[int], axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """Returns the first input less its mean, that mean and the variance. They have this shape, and float32 at least."""
    x, count = add.reshape(add.input(0), shape), math.prod(shape[axis] for axis in axes)
    if not math.prod(shape):
        raise NotRewritable
    if dtype_of(add.input(0)).itemsize < 4:
        x = add("Cast", x, to=ir.DataType.FLOAT)

    def mean_of(value: Value) -> Value:
        return add("Div", add("ReduceSum", value, add.constant(axes)), _number(add, count))

    mean = mean_of(x)
    centred = add("Sub", x, mean)
    return centred, mean, mean_of(add("Mul", centred, centred))


def _number(add: Builder, value: float) -> Value:
    return add.constant(value, np.float64 if dtype_of(add.input(0)) == np.float64 else np.float32)


def _deviation(add: Builder, variance: Value) -> Value:
    return add("Sqrt", add("Add", variance, _number(add, add.attribute("epsilon", 1e-5))))


def _as_the_input(add: Builder, value: Value) -> Value:
    return add("Cast", add.reshape(value, shape_of(add.input(0))), to=ir.DataType.from_numpy(dtype_of(add.input(0))))


def layer_norm(add: Builder) -> list[Value]:
    shape = shape_of(add.input(0))
    centred, mean, variance = _moments(add, shape, range(len(shape))[add.attribute("axis", -1) :])
    deviation = _deviation(add, variance)
    y = add("Mul", _as_the_input(add, add("Div", centred, deviation)), add.input(1))
    statistics = (add("Cast", one, to=add.attribute("stash_type", 1)) for one in (mean, add("Reciprocal", deviation)))
    return [add("Add", y, add.input(2)) if add.input(2) else y, *statistics]


def group_norm(add: Builder) -> list[Value]:
    shape, groups = shape_of(add.input(0)), add.attribute("num_groups")
    # Before opset 21, the weights belong to the groups.
    if shape_of(add.input(1)) != shape[1:2]:
        raise NotRewritable
    centred, _, variance = _moments(add, [shape[0], groups, math.prod(shape[1:]) // groups], [2])
    scale, bias = (add.reshape(add.input(index), [-1, *[1] * (len(shape) - 2)]) for index in (1, 2))
    return [add("Add", add("Mul", _as_the_input(add, add("Div", centred, _deviation(add, variance))), scale), bias)]


def mean_variance_norm(add: Builder) -> list[Value]:
    centred, _, variance = _moments(add, shape_of(add.input(0)), add.attribute("axes", [0, 2, 3]))
    deviation = add("Add", add("Sqrt", variance), _number(add, add.attribute("epsilon", 1e-9)))
    return [_as_the_input(add, add("Div", centred, deviation))]
