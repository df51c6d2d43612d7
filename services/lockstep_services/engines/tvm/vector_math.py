"""Computes transcendental functions with arithmetic, where LLVM would call the C library once per element.

Unlike TVM's fast-math pass, these keep float32's accuracy, its infinities and NaN.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx, topi

Expr = Any

# ln 2 is split in two parts. The first has few enough bits that its product with the exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Beyond these, exp is 0 and infinity.
_EXP_RANGE = (-104.0, 89.0)


def real(value: float) -> Expr:
    return tirx.const(value, "float32")


def _let(value: Expr, body: Callable[[Expr], Expr], dtype: str = "float32") -> Expr:
    """Names a value: the compiler's passes would otherwise walk it once per use."""
    name = tirx.Var("shared", dtype)
    return tirx.Let(name, value, body(name))


def _power_of_two(exponent: Expr) -> Expr:
    return tirx.reinterpret("float32", (exponent + 127) << 23)


def _series(x: Expr, coefficients: list[float]) -> Expr:
    total = real(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + real(coefficient)
    return total


def exp(argument: Expr) -> Expr:
    def reduced(x: Expr, n: Expr) -> Expr:
        rest = n * real(-_LN2_LOW) + (n * real(-_LN2_HIGH) + x)
        small = _let(rest, lambda r: _series(r, [1 / math.factorial(k) for k in range(8)]))
        # The exponent is applied in two halves, so that neither power leaves the normal range.
        return _let(n.astype("int32"), lambda i: small * _power_of_two(i >> 1) * _power_of_two(i - (i >> 1)), "int32")

    def clamped(x: Expr) -> Expr:
        return _let(tirx.floor(x * real(1 / math.log(2)) + real(0.5)), lambda n: reduced(x, n))

    def checked(x: Expr) -> Expr:
        low, high = map(real, _EXP_RANGE)
        # Arithmetic that underflows is a hundred times slower, and masked attention scores all would.
        inside = tirx.Select(x > low, tirx.Select(x < high, x, high), real(0))
        return tirx.Select(x > low, _let(inside, clamped), tirx.Select(tirx.isnan(x), x, real(0)))

    return _let(argument, checked)


def _sigmoid(x: Expr) -> Expr:
    return real(1) / (real(1) + exp(-x))


def _tanh(argument: Expr) -> Expr:
    def of(x: Expr) -> Expr:
        # Near zero the formula cancels, and the series is exact to float32.
        series = x * _let(x * x, lambda square: _series(square, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835]))
        return tirx.Select(tirx.abs(x) < real(0.25), series, real(1) - real(2) / (exp(x + x) + real(1)))

    return _let(argument, of)


def _map(function: Callable[[Expr], Expr]) -> Callable[[Any], Any]:
    return lambda x: te.compute(x.shape, lambda *index: function(x(*index)), name="math")


def _erf(x: Any) -> Any:
    rational = topi.fast_erf(x)
    return te.compute(x.shape, lambda *i: tirx.Select(tirx.isnan(x(*i)), x(*i), rational(*i)), name="erf")


def _gelu(x: Any) -> Any:
    rational = topi.fast_erf(x * real(math.sqrt(0.5)))
    return te.compute(x.shape, lambda *i: x(*i) * (rational(*i) * real(0.5) + real(0.5)), name="gelu")


def _gelu_tanh(x: Expr) -> Expr:
    return x * _sigmoid(real(2 * math.sqrt(2 / math.pi)) * (x + real(0.044715) * x * x * x))


# This maps each Relax operator to a function from tensor to tensor.
FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "exp": _map(exp),
    "sigmoid": _map(_sigmoid),
    "tanh": _map(_tanh),
    "erf": _erf,
    "nn.gelu": _gelu,
    "nn.gelu_tanh": _map(lambda x: _let(x, _gelu_tanh)),
    "nn.silu": _map(lambda x: _let(x, lambda y: y * _sigmoid(y))),
}
