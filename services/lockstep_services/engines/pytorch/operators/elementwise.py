"""Translates arithmetic, logic, activations and casts."""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional as F

from lockstep_services.engine_api.adapter import UnsupportedNode
from lockstep_services.engines.pytorch.dtypes import torch_dtype
from lockstep_services.engines.pytorch.fusions import RELU_IN_PLACE
from lockstep_services.engines.pytorch.node import Node, Tensor, operator

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs, "Acos": torch.acos, "Acosh": torch.acosh, "Asin": torch.asin, "Asinh": torch.asinh,
    "Atan": torch.atan, "Atanh": torch.atanh, "Ceil": torch.ceil, "Cos": torch.cos, "Cosh": torch.cosh,
    "Exp": torch.exp, "Floor": torch.floor, "IsNaN": torch.isnan, "Log": torch.log, "Neg": torch.neg,
    "Reciprocal": torch.reciprocal, "Round": torch.round, "Sigmoid": torch.sigmoid, "Sin": torch.sin,
    "Sinh": torch.sinh, "Sqrt": torch.sqrt, "Tan": torch.tan, "Tanh": torch.tanh,
    "Relu": torch.relu, RELU_IN_PLACE: torch.relu_, "HardSwish": F.hardswish, "Mish": F.mish, "Softplus": F.softplus,
    "Softsign": F.softsign,
    # Opsets before 13 allow integers.
    "Erf": lambda x: torch.erf(x) if x.is_floating_point() else torch.erf(x).to(x.dtype),
    "Add": torch.add, "Sub": torch.sub, "Where": torch.where,
    "Equal": torch.eq, "Less": torch.lt, "LessOrEqual": torch.le, "Greater": torch.gt, "GreaterOrEqual": torch.ge,
    "And": torch.logical_and, "Or": torch.logical_or, "Xor": torch.logical_xor, "Not": torch.logical_not,
    "BitwiseAnd": torch.bitwise_and, "BitwiseOr": torch.bitwise_or, "BitwiseXor": torch.bitwise_xor,
    "BitwiseNot": torch.bitwise_not,
}  # fmt: skip
_VARIADIC = {"Min": torch.minimum, "Max": torch.maximum, "Sum": torch.add, "Mean": torch.add}


@operator(*_FUNCTIONS)
def _function(node: Node) -> Tensor:
    return _FUNCTIONS[node.op_type](*node.tensors())


@operator(*_VARIADIC)
def _variadic(node: Node) -> Tensor:
    y = functools.reduce(_VARIADIC[node.op_type], node.tensors())
    return y / len(node.inputs) if node.op_type == "Mean" else y


def _number_or_tensor(node: Node, index: int) -> Tensor:
    """Returns a constant scalar as a number, for which PyTorch has quicker kernels."""
    return node.scalar(index) if node.is_constant(index) and node[index].ndim == 0 else node[index]


def _factor(node: Node) -> Tensor:
    # torch.compile fuses attention, and then fails if the scale of its scores is a tensor.
    return _number_or_tensor(node, 1) if node[0].dtype == torch.float32 else node[1]


@operator("Mul")
def _mul(node: Node) -> Tensor:
    return torch.mul(node[0], _factor(node))


@operator("Div")
def _div(node: Node) -> Tensor:
    a, b = node[0], _factor(node)
    return torch.div(a, b) if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@operator("Mod")
def _mod(node: Node) -> Tensor:
    return (torch.fmod if node.attribute("fmod", 0) else torch.remainder)(*node.tensors())


@operator("Pow")
def _pow(node: Node) -> Tensor:
    x = node[0]
    if x.is_floating_point():
        y = torch.pow(x, _number_or_tensor(node, 1))
    else:
        # Beside a float32 exponent, PyTorch would keep only 24 bits of an integer.
        y = torch.pow(x.double() if node[1].is_floating_point() else x, node[1])
    return y if y.dtype == x.dtype else y.to(x.dtype)


@operator("Sign")
def _sign(node: Node) -> Tensor:
    x = node[0]
    # torch.sign gives 0 for NaN.
    return torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign()


@operator("IsInf")
def _is_inf(node: Node) -> Tensor:
    x, positive, negative = node[0], node.attribute("detect_positive", 1), node.attribute("detect_negative", 1)
    if positive:
        return x.isinf() if negative else x.isposinf()
    return x.isneginf() if negative else torch.zeros_like(x, dtype=torch.bool)


@operator("Clip")
def _clip(node: Node) -> Tensor:
    x, has_numbers = node[0], node.is_constant(1) and node.is_constant(2)
    low, high = (
        node.attribute(
            name, node.scalar(index) if has_numbers else node[index].reshape(()) if node.has(index) else None
        )
        for name, index in (("min", 1), ("max", 2))
    )
    return x if low is None and high is None else torch.clamp(x, low, high)


@operator("LeakyRelu")
def _leaky_relu(node: Node) -> Tensor:
    return F.leaky_relu(node[0], node.attribute("alpha", 0.01))


@operator("PRelu")
def _prelu(node: Node) -> Tensor:
    x, slope = node.tensors()
    if node.opset < 7 and slope.ndim == 1:
        slope = slope.reshape(-1, *[1] * (x.ndim - 2))
    aligned = (*[1] * (x.ndim - slope.ndim), *slope.shape)
    if x.is_floating_point() and x.ndim > 1 and aligned[1] == slope.numel():
        return F.prelu(x, slope.reshape(-1))
    return torch.where(x < 0, x * slope, x)


@operator("Elu")
def _elu(node: Node) -> Tensor:
    return F.elu(node[0], node.attribute("alpha", 1.0))


@operator("Selu")
def _selu(node: Node) -> Tensor:
    return F.elu(node[0], node.attribute("alpha", 1.6732631921768188)) * node.attribute("gamma", 1.0507010221481323)


@operator("Celu")
def _celu(node: Node) -> Tensor:
    return F.celu(node[0], node.attribute("alpha", 1.0))


@operator("HardSigmoid")
def _hard_sigmoid(node: Node) -> Tensor:
    alpha, beta = node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    if abs(alpha - 1 / 6) < 1e-8 and beta == 0.5:
        return F.hardsigmoid(node[0])
    return torch.clamp(node[0] * alpha + beta, 0, 1)


@operator("ThresholdedRelu")
def _thresholded_relu(node: Node) -> Tensor:
    return F.threshold(node[0], node.attribute("alpha", 1.0), 0.0)


@operator("Swish")
def _swish(node: Node) -> Tensor:
    x, alpha = node[0], node.attribute("alpha", 1.0)
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@operator("Gelu")
def _gelu(node: Node) -> Tensor:
    return F.gelu(node[0], approximate=node.require("approximate", "none", "tanh"))


@operator("Cast", "CastLike")
def _cast(node: Node) -> Tensor:
    # These apply only to float8.
    node.ignore("saturate", "round_mode")
    if node.opset < 6:
        raise UnsupportedNode("it is implemented from opset 6 on")
    x, dtype = node[0], torch_dtype(node.attribute("to")) if node.op_type == "Cast" else node[1].dtype
    return x if x.dtype == dtype else x.to(dtype)
