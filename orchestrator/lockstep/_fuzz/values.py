"""Draws the values of a tensor, with a bias towards those that break engines."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep_proto._tensors import Array

PLAIN = "plain"
# These keep most functions inside their domains.
TAME = ("positive", "fractions", "above one")
AWKWARD = ("sparse", "ties", "wide", "offset")
NOT_FINITE = "not finite"


def _floats(random: np.random.Generator, shape: Sequence[int], kind: str, *, is_half: bool) -> Any:
    normal = random.standard_normal(shape)
    reach = 1 if is_half else 4
    match kind:
        case "positive":
            return np.abs(normal) + 0.1
        case "fractions":
            return random.uniform(0.05, 0.95, shape)
        case "above one":
            return np.abs(normal) + 1.1
        case "sparse":
            return normal * (random.random(shape) < random.choice([0.03, 0.3]))
        case "ties":
            return random.integers(-5, 6, shape) / 2
        case "wide":
            return np.sign(normal) * 10 ** random.uniform(-reach, reach, shape)
        case "offset":
            return normal + random.choice([-1, 1]) * (10 if is_half else 100)
        case "not finite":
            return np.where(random.random(shape) < 0.4, random.choice([np.nan, np.inf, -np.inf], shape), normal)
    return normal


def _integers(random: np.random.Generator, shape: Sequence[int], kind: str, dtype: "np.dtype[np.integer]") -> Array:
    limits = np.iinfo(dtype)
    if kind in TAME:
        return random.integers(1, 6, shape)
    small = random.integers(max(limits.min, -9), 10, shape)
    if kind == "sparse":
        return small * (random.random(shape) < 0.3)
    if kind == "wide":
        # Each of these is beyond what some other type holds exactly: float32, int32 and float64.
        bits = random.choice([one for one in (26, 34, 55) if one < limits.bits] or [limits.bits - (limits.min < 0)])
        return random.integers(max(limits.min, -(1 << int(bits))), 1 << int(bits), shape)
    return small


def draw_values(random: np.random.Generator, shape: Sequence[int], dtype: str, kind: str) -> Array:
    if dtype == "bool":
        return np.asarray(random.random(shape) < (0.1 if kind == "sparse" else 0.5))
    if np.dtype(dtype).kind != "f":
        return np.asarray(_integers(random, shape, kind, np.dtype(dtype))).astype(dtype)
    # Some engines compute float64 in float32, and say so.
    return np.asarray(_floats(random, shape, kind, is_half=dtype == "float16"), np.float32).astype(dtype)
