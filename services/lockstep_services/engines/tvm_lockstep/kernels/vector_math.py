"""Computes transcendental functions with arithmetic, where LLVM would call the C library once per element.

Unlike TVM's fast-math pass, these keep float32's accuracy, its infinities and NaN.
"""

import math
from collections.abc import Sequence

from lockstep_services.engines.tvm_lockstep.kernels.vectors import Vector

# ln 2 is split in two parts. The first has few enough bits that its product with the exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a float to an integer, and leaves that integer plus the exponent's bias in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
# These are minimax fits: of exp within ±ln 2 / 2 to 3e-9, and of erf(x) / x in x² up to x = 3.925 to 2e-8.
_EXP = (1, 1, 0.499999934, 0.166665201, 0.0416683942, 0.00836878066, 0.0013814467)
_ERF_NUMERATOR = (1.12837915, 0.19059428, 0.0527693705, 0.00377257313, 0.000284844144, 2.04602479e-06)
_ERF_DENOMINATOR = (1, 0.502242513, 0.114182941, 0.0149832443, 0.0011638635, 3.80477792e-05)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.times_plus(x, coefficient)
    return total


def _power_of_two(rounded: Vector) -> Vector:
    return (rounded.bits_as("int32") << 23).bits_as("float32")


def _split(x: Vector) -> tuple[Vector, Vector]:
    """Returns n, with the rounder added, and exp(x) / 2ⁿ."""
    rounded = x.times_plus(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    return rounded, _polynomial(n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x)), _EXP)


def small_exp(x: Vector) -> Vector:
    """Returns exp(x) for x up to 89, where it is infinite. A result below 1e-38 is zero.

    Arithmetic that underflows is a hundred times slower on some CPUs, and masked attention scores all would.
    """
    rounded, fraction = _split(x.at_least(-88))
    return fraction * _power_of_two(rounded)


def exp(x: Vector) -> Vector:
    vanishes = x < -104
    rounded, fraction = _split(x.unless(vanishes, 0).at_most(89))
    # The exponent is applied in two halves, so that neither power leaves the normal range.
    half = (rounded - _ROUNDER).times_plus(0.5, _ROUNDER)
    return (fraction * _power_of_two(half) * _power_of_two(rounded - half + _ROUNDER)).unless(vanishes, 0)


def sigmoid(x: Vector) -> Vector:
    return x.like(1) / (small_exp((x * -1).at_most(89)) + 1)


def tanh(x: Vector) -> Vector:
    # Near zero the formula cancels, and the series is exact to float32.
    series = x * _polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925))
    formula = x.like(1) - x.like(2) / (small_exp((x + x).at_most(89)) + 1)
    return formula.unless(x.intrinsic("fabs") < 0.35, series)


def erf(x: Vector) -> Vector:
    # Beyond its range the fit rises above 1, so the result is exactly ±1 there.
    x = x.at_least(-5).at_most(5)
    square = x * x
    return (x * _polynomial(square, _ERF_NUMERATOR) / _polynomial(square, _ERF_DENOMINATOR)).at_least(-1).at_most(1)


def divided(x: Vector, divisor: float) -> Vector:
    """Multiplies by the reciprocal, and corrects that by its remainder, which needs a fused multiply-add.

    A quotient that a float can hold comes out exactly, so ties round as they do after a division.
    """
    estimate = x * (1 / divisor)
    corrected = estimate.times_plus(-divisor, x).times_plus(1 / divisor, estimate)
    # The remainder of an infinity is NaN.
    return corrected.unless(corrected.differs(corrected), estimate)
