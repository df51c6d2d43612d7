"""Translates arithmetic, logic, activations and casts."""

import functools
import math
from collections.abc import Callable

import megengine.functional as F
import numpy as np
import onnx
from megengine.core._imperative_rt.core2 import apply
from megengine.core.ops.builtin import Elemwise

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engines.megengine.dtypes import native_dtype
from lockstep_services.engines.megengine.layouts import aligned
from lockstep_services.engines.megengine.node import Node, Tensor, constant, operator
from lockstep_services.engines.megengine.operators.shapes import broadcast


def elemwise(mode: str, *operands: Tensor) -> Tensor:
    """Applies one kernel, without the functional API's promotion of integers to float."""
    return apply(Elemwise(getattr(Elemwise.Mode, mode)), *operands)[0]


def is_float(x: Tensor) -> bool:
    return bool(np.dtype(x.dtype).kind == "f")


def require_float(x: Tensor) -> Tensor:
    if not is_float(x):
        raise UnsupportedNode("it is implemented for float32 only")
    return x


def guarded(node: Node, compute: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Computes a result with an overflow check, because int32 may stand for int64 and must not wrap unnoticed."""
    if operands[0].dtype == np.int32:
        node.guard(compute(*(operand.astype("float32") for operand in operands)))
    return compute(*operands)


def select(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    shape = np.broadcast_shapes(mask.shape, chosen.shape, other.shape)
    mask, chosen, other = (broadcast(x, shape) for x in (mask, chosen, other))
    if chosen.dtype == np.bool_:
        return F.logical_or(F.logical_and(mask, chosen), F.logical_and(F.logical_not(mask), other))
    return F.where(mask, chosen, other)


def _keep_nan(result: Tensor, *operands: Tensor) -> Tensor:
    """Restores the operands' NaN values, which MegEngine's comparisons drop and ONNX passes on."""
    for x in filter(is_float, operands):
        result = select(F.isnan(x), x, result)
    return result


def _pointwise(*op_types: str) -> Callable[[Callable[[Node], Tensor]], object]:
    """Registers a translation. Many of MegEngine's functions give a scalar an axis, which is taken off again."""

    def register(translate: Callable[[Node], Tensor]) -> object:
        def keeping_scalars(node: Node) -> Tensor:
            result = translate(node)
            operands = (node[index] for index in range(len(node.inputs)) if node.has(index))
            return result.reshape(()) if result.shape == (1,) and not any(x.ndim for x in operands) else result

        return operator(*op_types)(keeping_scalars)

    return register


_FLOAT_KERNELS = {
    "Acos": "ACOS", "Asin": "ASIN", "Ceil": "CEIL", "Cos": "COS", "Erf": "ERF", "Exp": "EXP", "Expm1": "EXPM1",
    "Floor": "FLOOR", "HardSwish": "H_SWISH", "Log": "LOG", "Log1p": "LOG1P",
    "Sigmoid": "SIGMOID", "Sin": "SIN", "Tanh": "TANH",
}  # fmt: skip
_FLOAT_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Acosh": F.acosh, "Atan": F.atan, "Atanh": F.atanh, "Cosh": F.cosh,
    "Sqrt": F.sqrt, "Tan": F.tan, "Softplus": F.softplus, "IsNaN": F.isnan,
    # F.asinh and F.sinh cancel for negative values.
    "Sinh": lambda x: select(x < 0, -F.sinh(-x), F.sinh(x)),
    "Asinh": lambda x: select(x < 0, -F.asinh(-x), F.asinh(x)),
    "Reciprocal": lambda x: 1.0 / x,
    "Softsign": lambda x: x / (1.0 + F.abs(x)),
    "Mish": lambda x: x * F.tanh(F.softplus(x)),
}  # fmt: skip
_LOGIC: dict[str, Callable[..., Tensor]] = {
    "And": F.logical_and, "Or": F.logical_or, "Xor": F.logical_xor, "Not": F.logical_not,
}  # fmt: skip
_COMPARISONS: dict[str, Callable[..., Tensor]] = {
    "Equal": F.equal, "Less": F.less, "LessOrEqual": F.less_equal,
    "Greater": F.greater, "GreaterOrEqual": F.greater_equal,
}  # fmt: skip
_ARITHMETIC = {"Add": "ADD", "Sub": "SUB", "Mul": "MUL", "Neg": "NEGATE", "Abs": "ABS"}


@_pointwise(*_FLOAT_KERNELS)
def _float_kernel(node: Node) -> Tensor:
    return elemwise(_FLOAT_KERNELS[node.op_type], require_float(node[0]))


@_pointwise(*_FLOAT_FUNCTIONS)
def _float_function(node: Node) -> Tensor:
    return _FLOAT_FUNCTIONS[node.op_type](require_float(node[0]))


@_pointwise(*_LOGIC)
def _logic(node: Node) -> Tensor:
    return _LOGIC[node.op_type](*aligned(node.tensors()))


@_pointwise(*_COMPARISONS)
def _compare(node: Node) -> Tensor:
    return _COMPARISONS[node.op_type](*(x if is_float(x) else x.astype("int32") for x in aligned(node.tensors())))


@_pointwise(*_ARITHMETIC)
def _arithmetic(node: Node) -> Tensor:
    return guarded(node, functools.partial(elemwise, _ARITHMETIC[node.op_type]), *aligned(node.tensors()))


def _truncated_quotient(node: Node, a: Tensor, b: Tensor) -> Tensor:
    # The lowest int32 has no absolute value.
    for operand in (a, b):
        node.guard(operand.astype("float32"))
    node.guard(a.astype("float32") / b.astype("float32"))
    # That guard refuses a zero divisor; meanwhile it must not kill the process.
    magnitude = elemwise("FLOOR_DIV", elemwise("ABS", a), elemwise("MAX", elemwise("ABS", b), constant(1, "int32")))
    return select(F.logical_xor(a < 0, b < 0), elemwise("NEGATE", magnitude), magnitude)


@_pointwise("Div")
def _div(node: Node) -> Tensor:
    a, b = aligned(node.tensors())
    if is_float(a):
        return elemwise("TRUE_DIV", a, b)
    return _truncated_quotient(node, a.astype("int32"), b.astype("int32")).astype(a.dtype)


@_pointwise("Mod")
def _mod(node: Node) -> Tensor:
    a, b = aligned(node.tensors())
    if is_float(a):
        if not node.attribute("fmod", 0):
            raise UnsupportedNode("fmod=0 is not implemented for floats")
        return elemwise("MOD", a, b)
    dtype, a, b = a.dtype, a.astype("int32"), b.astype("int32")
    rest = a - _truncated_quotient(node, a, b) * b
    # The remainder takes the divisor's sign, not the dividend's.
    if not node.attribute("fmod", 0):
        rest = select(F.logical_and(rest != 0, F.logical_xor(rest < 0, b < 0)), rest + b, rest)
    return rest.astype(dtype)


@_pointwise("Pow")
def _pow(node: Node) -> Tensor:
    return F.pow(*aligned([require_float(node[0]), node[1].astype("float32")]))


@_pointwise("Min", "Max")
def _extreme(node: Node) -> Tensor:
    operands = aligned(node.tensors())
    return _keep_nan(functools.reduce(functools.partial(elemwise, node.op_type.upper()), operands), *operands)


@_pointwise("Sum", "Mean")
def _sum(node: Node) -> Tensor:
    operands = [require_float(x) for x in aligned(node.tensors())]
    total = functools.reduce(F.add, operands)
    return total / len(operands) if node.op_type == "Mean" else total


@_pointwise("Sign")
def _sign(node: Node) -> Tensor:
    x = node[0]
    return _keep_nan((x > 0).astype(x.dtype) - (x < 0).astype(x.dtype), x)


def round_to_even(x: Tensor) -> Tensor:
    # MegEngine rounds ties away from zero, and ONNX rounds them to even.
    is_tie = F.equal(x - F.floor(x), 0.5)
    return select(is_tie, F.round(x * 0.5) * 2.0, F.round(x))


@_pointwise("Round")
def _round(node: Node) -> Tensor:
    return round_to_even(require_float(node[0]))


@_pointwise("IsInf")
def _is_inf(node: Node) -> Tensor:
    x = require_float(node[0])
    # A side that is not wanted is compared with NaN, which nothing equals.
    positive = math.inf if node.attribute("detect_positive", 1) else math.nan
    negative = -math.inf if node.attribute("detect_negative", 1) else math.nan
    return F.logical_or(F.equal(x, positive), F.equal(x, negative))


@_pointwise("Where")
def _where(node: Node) -> Tensor:
    return select(*node.tensors())


@_pointwise("Trilu")
def _triangle(node: Node) -> Tensor:
    x = node[0]
    diagonals = constant(np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None], "int32")
    offset = node[1].reshape(()) if node.has(1) else constant(0, "int32")
    kept = diagonals >= offset if node.attribute("upper", 1) else diagonals <= offset
    return select(kept, x, constant(0, x.dtype))


@_pointwise("Relu")
def _relu(node: Node) -> Tensor:
    return elemwise("RELU", node[0])


@_pointwise("Clip")
def _clip(node: Node) -> Tensor:
    x = node[0]
    for index, name, mode in ((1, "min", "MAX"), (2, "max", "MIN")):
        if node.has(index):
            x = elemwise(mode, x, node[index].reshape(()))
        elif node.attribute(name) is not None:
            x = elemwise(mode, x, constant(node.attribute(name), x.dtype))
    return x


@_pointwise("LeakyRelu", "PRelu")
def _leaky_relu(node: Node) -> Tensor:
    if node.op_type == "PRelu" and node.opset < 7:
        raise UnsupportedNode("it is implemented from opset 7 on")
    x = require_float(node[0])
    x, slope = aligned([x, node[1]]) if node.op_type == "PRelu" else (x, node.attribute("alpha", 0.01))
    # As a factor, it keeps NaN without a selection, which is slow.
    is_negative = elemwise("LT", x, constant(0, x.dtype))
    return x * (is_negative * slope + (1.0 - is_negative))


@_pointwise("Elu", "Selu", "Celu")
def _elu(node: Node) -> Tensor:
    x, is_selu = require_float(node[0]), node.op_type == "Selu"
    alpha = node.attribute("alpha", 1.6732631921768188 if is_selu else 1.0)
    negative = F.minimum(x, 0.0)
    y = F.relu(x) + alpha * F.expm1(negative / alpha if node.op_type == "Celu" else negative)
    return _keep_nan(y * node.attribute("gamma", 1.0507010221481323) if is_selu else y, x)


@_pointwise("HardSigmoid")
def _hard_sigmoid(node: Node) -> Tensor:
    line = require_float(node[0]) * node.attribute("alpha", 0.2) + node.attribute("beta", 0.5)
    return _keep_nan(F.minimum(F.relu(line), 1.0), line)


@_pointwise("ThresholdedRelu")
def _thresholded_relu(node: Node) -> Tensor:
    x = require_float(node[0])
    return select(x > node.attribute("alpha", 1.0), x, constant(0, x.dtype))


@_pointwise("Swish")
def _swish(node: Node) -> Tensor:
    x = require_float(node[0])
    return x * F.sigmoid(x * node.attribute("alpha", 1.0))


@_pointwise("Gelu")
def _gelu(node: Node) -> Tensor:
    x = require_float(node[0])
    if node.require("approximate", "none", "tanh") == "tanh":
        return 0.5 * x * (1.0 + F.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return elemwise("GELU", x)


@_pointwise("Cast", "CastLike")
def _cast(node: Node) -> Tensor:
    # These apply only to float8.
    node.ignore("saturate", "round_mode")
    x = node[0]
    if node.op_type == "Cast":
        dtype = native_dtype(onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to")))
    else:
        dtype = np.dtype(node[1].dtype).name
    if dtype == "bool" and x.dtype != np.bool_:
        return F.logical_not(F.equal(x.astype("float32"), 0.0))
    if dtype == "int32" and is_float(x):
        node.guard(x)
    return x.astype(dtype)
