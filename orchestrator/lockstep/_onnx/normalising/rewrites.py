"""Writes operators that engines often lack in terms of those that all of them have."""

import functools
import math
import string
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from lockstep._onnx.normalising.builder import Builder, NotRewritable, Value, array_of, shape_of
from lockstep._onnx.normalising.recurrent import unroll
from lockstep_proto._tensors import Array

# A sum of this many products of two bytes is still exact in float32.
_EXACT_PRODUCTS = 256
_RESIZE_SETTINGS = (
    "mode",
    "nearest_mode",
    "coordinate_transformation_mode",
    "cubic_coeff_a",
    "exclude_outside",
    "antialias",
)


def _sum(add: Builder, parts: list[Value]) -> Value:
    return functools.reduce(functools.partial(add, "Add"), parts)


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


def _resize_matrix(add: Builder, size: int, wanted: Array) -> Array:
    """Returns each output element's weight for each input element, by resizing the rows of an identity matrix."""
    settings = {name: add.attribute(name) for name in _RESIZE_SETTINGS if name in add.node.attributes}
    is_scale = wanted.dtype.kind == "f"
    inputs = ["x", "", "given"] if is_scale else ["x", "", "", "given"]
    node = onnx.helper.make_node("Resize", inputs, ["y"], **settings)
    given = np.array([1 if is_scale else size, wanted], wanted.dtype)
    [resized] = ReferenceEvaluator(node).run(None, {"x": np.eye(size), "given": given})
    return np.asarray(resized).T


def _resize(add: Builder) -> list[Value]:
    x, shape, dtype = add.input(0), shape_of(add.input(0)), add.node.inputs[0].dtype.numpy()
    wanted = array_of(add.input(3) or add.input(2))
    wanted = wanted if wanted.size else array_of(add.input(2))
    is_cropped = add.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    is_nearest = add.attribute("mode", "nearest") == "nearest"
    keeps_ratio = add.attribute("keep_aspect_ratio_policy", "stretch") != "stretch"
    if is_cropped or keeps_ratio or not (is_nearest or dtype.kind == "f"):
        raise NotRewritable
    for axis, amount in zip(add.attribute("axes", range(len(shape))), wanted, strict=True):
        axis %= len(shape)
        if amount != (1 if wanted.dtype.kind == "f" else shape[axis]):
            matrix = _resize_matrix(add, shape[axis], amount)
            taps = np.argsort(-np.abs(matrix), axis=1, kind="stable")[:, : np.count_nonzero(matrix, axis=1).max()]
            weights = np.take_along_axis(matrix, taps, 1).T.reshape(taps.shape[1], -1, *[1] * (len(shape) - axis - 1))
            parts = [add("Gather", x, add.constant(tap), axis=axis) for tap in taps.T]
            if not is_nearest:
                parts = [add("Mul", part, add.constant(w, dtype)) for part, w in zip(parts, weights, strict=True)]
            x = _sum(add, parts)
    return [x]


def _einsum_terms(add: Builder) -> tuple[list[str], str]:
    """Returns the letters of each operand and of the result, with no ellipsis."""
    equation = add.attribute("equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    written = left.split(",")
    # Each operand's ellipsis stands for this many axes.
    hidden = [len(shape_of(x)) - len(term.replace("...", "")) for term, x in zip(written, add.node.inputs, strict=True)]
    terms = [term.replace("...", spare[:count][::-1]) for term, count in zip(written, hidden, strict=True)]
    result = result if arrow else "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return terms, result.replace("...", spare[: max(hidden)][::-1])


def _einsum(add: Builder) -> list[Value]:
    terms, result = _einsum_terms(add)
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
    return [_sum(add, [add("Cast", add("MatMul", a, b), to=ir.DataType.INT32) for a, b in zip(*parts, strict=True)])]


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
    "Resize": _resize,
    "Einsum": _einsum,
    "MatMulInteger": _integer_matmul,
}
