"""Writes operators that engines often lack in terms of those that all of them have."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from lockstep._onnx.normalising.builder import Builder, NotRewritable, Value, array_of, dtype_of, shape_of
from lockstep._onnx.normalising.fourier import short_time_transform, transform
from lockstep._onnx.normalising.norms import group_norm, layer_norm, mean_variance_norm
from lockstep._onnx.normalising.recurrent import unroll
from lockstep._onnx.normalising.resizing import resize
from lockstep._onnx.work import einsum_terms

# A sum of this many products of two bytes is still exact in float32.
_EXACT_PRODUCTS = 256


def _one_hot(add: Builder) -> list[Value]:
    shape, depth = shape_of(add.input(0)), int(array_of(add.input(1)).item())
    axis = add.attribute("axis", -1) % (len(shape) + 1)
    indices = add.reshape(add("Cast", add.input(0), to=ir.DataType.INT64), [*shape[:axis], 1, *shape[axis:]])
    classes = np.arange(depth).reshape(-1, *[1] * (len(shape) - axis))
    is_hot = add("Or", *(add("Equal", indices, add.constant(one)) for one in (classes, classes - depth)))
    return [add("Where", is_hot, *(add("Gather", add.input(2), add.constant(index)) for index in (1, 0)))]


def _scatter_nd(add: Builder) -> list[Value]:
    """Picks each row of the result from the data or from the updates."""
    shape, indices = shape_of(add.input(0)), array_of(add.input(1))
    if add.attribute("reduction", "none") != "none":
        raise NotRewritable
    depth = indices.shape[-1]
    rows, width, places = math.prod(shape[:depth]), math.prod(shape[depth:]), indices.reshape(-1, depth)
    sources = np.arange(rows).reshape(shape[:depth])
    sources[tuple(places.T)] = rows + np.arange(len(places))
    both = add.concat([add.reshape(add.input(0), [rows, width]), add.reshape(add.input(2), [len(places), width])], 0)
    return [add.reshape(add("Gather", both, add.constant(sources.ravel())), shape)]


def _einsum(add: Builder) -> list[Value]:
    terms, result = einsum_terms(add.attribute("equation"), [len(shape_of(x)) for x in add.node.inputs])
    operands = zip(terms, add.node.inputs, strict=True)
    pairs = {pair for term, x in operands for pair in zip(term, shape_of(x), strict=True)}
    sizes = dict(pairs)
    # A diagonal and a size that is broadcast are no matrix products.
    if len(sizes) < len(pairs) or any(len({*term}) < len(term) for term in terms):
        raise NotRewritable

    def grouped(x: Value, term: str, *groups: str) -> Value:
        """Returns one axis for each group of letters, and sums over the other letters."""
        rest = "".join(letter for letter in term if letter not in "".join(groups))
        x = add.transpose(x, [term.index(letter) for letter in "".join(groups) + rest])
        shape = [math.prod(sizes[letter] for letter in group) for group in groups]
        if not rest:
            return add.reshape(x, shape)
        return add("ReduceSum", add.reshape(x, [*shape, -1]), add.constant([len(shape)]), keepdims=0)

    x, term = add.input(0), terms[0]
    for index, other in enumerate(terms[1:], 1):
        later = result + "".join(terms[index + 1 :])
        batch = "".join(c for c in term if c in other and c in later)
        inner = "".join(c for c in term if c in other and c not in later)
        left, right = ("".join(c for c in one if c in later and c not in batch) for one in (term, other))
        x = add("MatMul", grouped(x, term, batch, left, inner), grouped(add.input(index), other, batch, inner, right))
        term = batch + left + right
        x = add.reshape(x, [sizes[letter] for letter in term])
    return [grouped(x, term, *result)]


def _integer_matmul(add: Builder) -> list[Value]:
    """Multiplies in float32, in parts that are short enough to be exact."""
    depth, rank = shape_of(add.input(0))[-1], len(shape_of(add.input(1)))
    sizes, parts = [min(_EXACT_PRODUCTS, depth - start) for start in range(0, depth, _EXACT_PRODUCTS)], []
    for index, axis in enumerate((len(shape_of(add.input(0))) - 1, max(rank - 2, 0))):
        x = add("Cast", add.input(index), to=ir.DataType.FLOAT)
        if zero := add.input(index + 2):
            is_per_row = not index and len(shape_of(zero)) == 1 and shape_of(zero) != [1]
            zero = add("Cast", zero, to=ir.DataType.FLOAT)
            x = add("Sub", x, add.reshape(zero, [-1, 1]) if is_per_row else zero)
        parts.append(add.split(x, sizes, axis))
    return [add.sum([add("Cast", add("MatMul", a, b), to=ir.DataType.INT32) for a, b in zip(*parts, strict=True)])]


def _celu(add: Builder) -> list[Value]:
    """ONNX's own function for it gives a scalar an axis."""
    alpha = add.constant(add.attribute("alpha", 1.0), dtype_of(add.input(0)))
    return [add("Mul", add("Elu", add("Div", add.input(0), alpha)), alpha)]


def _softplus(add: Builder) -> list[Value]:
    """ONNX's own function for it overflows above 88."""
    x = add.input(0)
    small = add("Exp", add("Neg", add("Abs", x)))
    return [add("Add", add("Relu", x), add("Log", add("Add", small, add.constant(1, dtype_of(x)))))]


def _log_sum_exp(add: Builder) -> list[Value]:
    """Takes the largest value off first. ONNX's own function for it overflows, and needs float64."""
    x, *axes = add.node.inputs
    if (dtype := dtype_of(x)).kind != "f":
        raise NotRewritable
    settings = {name: one.value for name, one in add.node.attributes.items()}
    limits = [add.constant(one, dtype) for one in (np.finfo(dtype).min, np.finfo(dtype).max)]

    def peak(**changes: int) -> Value:
        # An infinity would cancel itself.
        return add("Clip", add("ReduceMax", x, *axes, **settings | changes), *limits)

    powers = add("Exp", add("Sub", x, peak(keepdims=1)))
    return [add("Add", add("ReduceLogSum", powers, *axes, **settings), peak())]


def fold_split(add: Builder) -> list[Value]:
    """Folds a Split of a constant, which the optimizer leaves because it has several outputs."""
    whole, axis = array_of(add.input(0)), add.attribute("axis", 0)
    ends = np.cumsum([shape_of(output)[axis] for output in add.node.outputs])
    return [add.constant(part, whole.dtype) for part in np.split(whole, ends[:-1], axis)]


REWRITES: dict[str, Callable[[Builder], list[Value]]] = {
    "LSTM": unroll,
    "GRU": unroll,
    "RNN": unroll,
    "OneHot": _one_hot,
    "ScatterND": _scatter_nd,
    "Resize": resize,
    "STFT": short_time_transform,
    "DFT": transform,
    "Einsum": _einsum,
    "MatMulInteger": _integer_matmul,
    "ReduceLogSumExp": _log_sum_exp,
    "Softplus": _softplus,
    "Celu": _celu,
    "LayerNormalization": layer_norm,
    "GroupNormalization": group_norm,
    "MeanVarianceNormalization": mean_variance_norm,
}
