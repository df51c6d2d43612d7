"""Says where ONNX's specification settles a result. A difference between engines anywhere else would be no fault."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep._fuzz.sample import Node
from lockstep._fuzz.schemas import schema_of
from lockstep_proto._tensors import Array


def op_types(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVES = op_types(
    "CenterCropPad Compress Concat Constant ConstantOfShape DepthToSpace Dropout Expand EyeLike Flatten Gather "
    "GatherElements GatherND Identity Pad Reshape ReverseSequence Shape Size Slice SpaceToDepth Split Squeeze "
    "TensorScatter Tile Transpose Trilu Unsqueeze Where"
)
_COMPARISONS = op_types("Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual")
_BITS = op_types("And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Not Or Xor")
_CHOICES = op_types(
    "ArgMax ArgMin Clip GlobalMaxPool Hardmax Max MaxPool MaxUnpool Min NonZero OneHot ReduceMax ReduceMin Relu Sign "
    "ThresholdedRelu TopK Unique"
)
# These never round.
EXACT = MOVES | _COMPARISONS | _BITS | _CHOICES | op_types("Abs Ceil Floor Neg Round")
# IEEE 754 or the specification says what these do with NaN and the infinities.
TAKES_NAN = MOVES | _COMPARISONS | op_types("Abs Add Ceil Div Floor Mul Neg Round Sqrt Sub")
_SUMS_OF_NOTHING = op_types("Einsum Gemm MatMul ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare NonZero")
_ON_CODES = op_types("ConvInteger DequantizeLinear MatMulInteger QLinearConv QLinearMatMul")
# Beyond these, the square of a value or a sum of squares may overflow inside an operator.
_LARGEST = {"float16": 60.0, "float32": 1e12, "float64": 1e12}
_NEAR = 1e-4


@dataclass(frozen=True)
class Call:
    """Gives a node's attributes and inputs by the schema's names, since opsets move them from one to the other."""

    node: Node
    opset: int
    arrays: Sequence[Array]
    given: Mapping[str, Any]

    @classmethod
    def of(cls, node: Node, opset: int, values: Mapping[str, Array]) -> "Call":
        schema, named = schema_of(node.op_type, opset), node.named_inputs(opset)
        given = {name: schema.attributes[name].default for name in schema.attributes}
        given |= {**node.attributes, **{formal: values[name] for formal, name in named}}
        return cls(node, opset, [values[name] for _, name in named], given)

    @property
    def x(self) -> Array:
        return self.arrays[0]

    def get(self, name: str, default: Any = None) -> Any:
        value = self.given.get(name)
        return default if value is None else value


_Check = Callable[[Call, Sequence[Array]], Any]
_CHECKS: dict[str, list[_Check]] = {}


def _check(text: str) -> Callable[[_Check], _Check]:
    def register(check: _Check) -> _Check:
        for name in op_types(text):
            _CHECKS.setdefault(name, []).append(check)
        return check

    return register


def is_integer_arithmetic(call: Call) -> bool:
    others = EXACT | _ON_CODES | {"Cast", "CastLike", "Mod"}
    return call.node.op_type not in others and call.x.dtype.kind in "iu" and "output_datatype" not in call.given


def _is_settled_when_empty(call: Call, results: Sequence[Array]) -> bool:
    op_type = call.node.op_type
    if op_type in MOVES | _SUMS_OF_NOTHING:
        return True
    if op_type in ("ReduceMax", "ReduceMin", "TopK") or not (call.node.attributes or len(call.arrays) > 2):
        return not any(one.size for one in results)
    has_no_batch = call.x.ndim > 1 and not call.x.shape[0] and all(call.x.shape[1:])
    return has_no_batch and all(one.size for one in call.arrays[1:]) and not any(one.size for one in results)


def is_defined(call: Call, results: Sequence[Array]) -> bool:
    op_type = call.node.op_type
    # Resize has inputs that are left out by being empty.
    operands = call.arrays[:1] if op_type == "Resize" else call.arrays
    if not all(one.size for one in (*operands, *results)) and not _is_settled_when_empty(call, results):
        return False
    for array in (one for one in (*call.arrays, *results) if one.dtype.kind == "f"):
        is_finite = np.isfinite(array)
        if not is_finite.all() and not (op_type in TAKES_NAN and not all(np.isfinite(x).all() for x in call.arrays)):
            return False
        if op_type not in EXACT and np.abs(array[is_finite]).max(initial=0) > _LARGEST[array.dtype.name]:
            return False
    return all(check(call, results) for check in _CHECKS.get(op_type, ()))


def _within(indices: Array, sizes: Any, *, may_be_negative: bool) -> bool:
    return bool(np.all((indices < sizes) & (indices >= np.negative(sizes) * may_be_negative)))


@_check("Cast CastLike")
def _cast_in_range(call: Call, results: Sequence[Array]) -> Any:
    if call.x.dtype.kind == "f" and results[0].dtype.kind in "iu":
        return np.array_equal(np.trunc(call.x), results[0]) and (results[0].dtype.kind == "i" or (call.x >= 0).all())
    return True


@_check("Div Mod")
def _no_division_by_zero(call: Call, _: Sequence[Array]) -> Any:
    if call.x.dtype.kind == "f":
        # The sign of a zero is not kept by every correct kernel.
        return call.arrays[1].all() and (call.node.op_type == "Div" or call.get("fmod") or call.opset >= 28)
    return call.arrays[1].all() and not (call.x.dtype.kind == "i" and (call.x == np.iinfo(call.x.dtype).min).any())


@_check("BitShift")
def _short_shift(call: Call, _: Sequence[Array]) -> Any:
    return call.opset >= 28 or _within(call.arrays[1], 8 * call.x.itemsize, may_be_negative=False)


@_check("Clip")
def _ordered_limits(call: Call, _: Sequence[Array]) -> Any:
    limits = call.get("min", -np.inf), call.get("max", np.inf)
    return not any(map(np.ndim, limits)) and (call.opset >= 13 or limits[0] <= limits[1])


@_check("PRelu")
def _broadcast_to_the_first(call: Call, _: Sequence[Array]) -> Any:
    return np.broadcast_shapes(*(one.shape for one in call.arrays)) == call.x.shape


@_check("Gather GatherElements ScatterElements")
def _indices_inside(call: Call, _: Sequence[Array]) -> Any:
    indices, axis = call.get("indices"), call.get("axis") % call.x.ndim
    fits = call.node.op_type == "Gather" or all(
        size <= limit for n, (size, limit) in enumerate(zip(indices.shape, call.x.shape, strict=True)) if n != axis
    )
    return fits and _within(indices, call.x.shape[axis], may_be_negative=call.opset >= 11)


@_check("ScatterElements")
def _each_element_once(call: Call, _: Sequence[Array]) -> Any:
    axis = call.get("axis")
    repeats = np.diff(np.sort(call.get("indices") % call.x.shape[axis], axis), axis=axis) == 0
    return call.get("updates").shape == call.get("indices").shape and (
        call.get("reduction", "none") != "none" or not repeats.any()
    )


@_check("ScatterND")
def _each_slice_once(call: Call, _: Sequence[Array]) -> Any:
    indices = call.get("indices")
    rows = indices.reshape(-1, indices.shape[-1]) % call.x.shape[: indices.shape[-1]]
    fits = call.get("updates").shape == (*indices.shape[:-1], *call.x.shape[indices.shape[-1] :])
    return fits and (call.get("reduction", "none") != "none" or len(np.unique(rows, axis=0)) == len(rows))


@_check("OneHot")
def _whole_indices(call: Call, _: Sequence[Array]) -> Any:
    return (call.x == np.trunc(call.x)).all() and (call.opset >= 11 or (call.x >= 0).all())


@_check("TopK Unique")
def _has_an_order(call: Call, _: Sequence[Array]) -> Any:
    return call.node.op_type == "Unique" or call.get("sorted", 1)


@_check("Pad")
def _enough_to_repeat(call: Call, results: Sequence[Array]) -> Any:
    pads, mode = np.reshape(call.get("pads"), (2, -1)), call.get("mode")
    sizes = np.take(call.x.shape, call.get("axes", range(call.x.ndim)))
    if (pads < 0).any():
        return mode == "constant" and (np.minimum(pads, 0).sum(0) + sizes > 0).all()
    return mode == "constant" or (call.x.size and (mode == "edge" or (pads < sizes + (mode == "wrap")).all()))


@_check("ReverseSequence RNN GRU LSTM")
def _lengths_inside(call: Call, _: Sequence[Array]) -> Any:
    steps = call.x.shape[call.get("time_axis", call.get("layout", 0))]
    return _within(call.get("sequence_lens", np.ones(1)) - 1, steps, may_be_negative=False)


@_check("Conv ConvInteger QLinearConv")
def _one_kind_of_padding(call: Call, _: Sequence[Array]) -> Any:
    weights = call.get("W", call.get("w"))
    is_grouped_evenly = call.x.shape[1] == weights.shape[1] * call.get("group") and not len(weights) % call.get("group")
    has_its_bias = call.get("B", weights).shape[0] == len(weights)
    has_its_kernel = tuple(call.get("kernel_shape", weights.shape[2:])) == weights.shape[2:]
    return is_grouped_evenly and has_its_bias and has_its_kernel


@_check("AveragePool Conv ConvInteger ConvTranspose LpPool MaxPool QLinearConv")
def _no_negative_padding(call: Call, _: Sequence[Array]) -> Any:
    """With strides beyond the kernel, the formula for SAME gives padding below zero."""
    if call.get("auto_pad") == "NOTSET":
        return True
    kernel = call.get("kernel_shape") or call.get("W", call.get("w")).shape[2:]
    has_gaps = any(stride > size for stride, size in zip(call.get("strides", ()), kernel, strict=False))
    return not (has_gaps or call.get("pads") or call.get("ceil_mode") or call.get("output_padding"))


@_check("MaxPool")
def _one_largest(call: Call, results: Sequence[Array]) -> Any:
    return len(results) == 1 or len(np.unique(call.x)) == call.x.size


@_check("QuantizeLinear DequantizeLinear")
def _scales_fit(call: Call, _: Sequence[Array]) -> Any:
    scale, *zero = call.arrays[1:]
    fits = (
        scale.ndim == 0
        or call.get("block_size")
        or (call.opset >= 13 and scale.shape == (call.x.shape[call.get("axis")],))
    )
    has_zero_for_sums = call.x.dtype == np.int32 and call.node.op_type == "DequantizeLinear" and any(map(np.any, zero))
    return fits and (scale > 0).all() and all(one.shape == scale.shape for one in zero) and not has_zero_for_sums


@_check("MeanVarianceNormalization")
def _in_float32(call: Call, _: Sequence[Array]) -> Any:
    """ONNX's own function for it mixes types otherwise, so the checker rejects the model."""
    return call.x.dtype == np.float32


@_check("RoiAlign")
def _pixels_are_placed(call: Call, _: Sequence[Array]) -> Any:
    """Earlier opsets have no word on where a region's pixels lie."""
    return call.opset >= 16 and _within(call.get("batch_indices"), len(call.x), may_be_negative=False)


@_check("Attention")
def _cap_is_a_magnitude(call: Call, _: Sequence[Array]) -> Any:
    return call.get("softcap") >= 0


@_check("GroupNormalization InstanceNormalization LayerNormalization MeanVarianceNormalization")
def _has_a_spread(call: Call, _: Sequence[Array]) -> Any:
    """A single value is normalised to 0 ÷ epsilon, which magnifies any rounding in a way that noise does not show."""
    if axes := call.get("axes"):
        return np.take(call.x.shape, axes).prod() > 1
    rows = np.prod(call.x.shape[: call.get("axis", 2)])
    return call.x.size > (len(call.x) * call.get("num_groups") if call.get("num_groups") else rows)


@_check("DynamicQuantizeLinear")
def _has_a_range(call: Call, _: Sequence[Array]) -> Any:
    return call.x.any()


@_check("LpNormalization")
def _has_a_norm(call: Call, _: Sequence[Array]) -> Any:
    return call.x.any(call.get("axis")).all()


@_check("Resize")
def _positions_are_clear(call: Call, results: Sequence[Array]) -> Any:
    """Engines may compute a position in other steps, so one that lies on a boundary must be exact in floats."""
    transform, axes = call.get("coordinate_transformation_mode"), call.get("axes", range(call.x.ndim))
    given = np.ravel(call.get("scales", ()))
    for number, axis in enumerate(axes):
        before, after = call.x.shape[axis], results[0].shape[axis]
        scale = float(given[number]) if given.size else after / before
        is_whole = abs(before * scale - after) < _NEAR
        if not is_whole and (transform == "align_corners" or after in (1, before)):
            return False
        if transform == "align_corners":
            if after == 1:
                return False
            scale = (after - 1) / max(before - 1, 1)
        shift = 0.5 * ("half" in transform)
        doubled = 2 * ((np.arange(1, after) + shift) / scale - shift)
        is_on_boundary = (np.abs(doubled - np.round(doubled)) < _NEAR).any()
        if call.get("mode") == "nearest" and is_on_boundary and np.frexp(scale)[0] != 0.5:
            return False
    return call.get("mode") != "nearest" or not call.get("antialias")
