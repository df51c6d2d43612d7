"""Moves generated values into a domain. Those that lie in it already stay bit for bit as they are."""

import math

import numpy as np

from lockstep._onnx.intervals import ANY, Domain
from lockstep_proto._tensors import Array

# A moved value keeps this far from the domain's ends, where rounding could take it outside again.
_MARGIN = 0.01


def _outside(values: Array, domain: Domain) -> Array:
    # NumPy would round a plain float to the array's type before comparing.
    outside: Array = (values < np.float64(domain.low)) | (values > np.float64(domain.high))
    for pole in domain.poles:
        # Next to a pole, the arithmetic on the way rounds to it, or the quotient overflows.
        kind = np.finfo(values.dtype) if values.dtype.kind == "f" else None
        near = float(kind.eps) * abs(pole) + 1 / float(kind.max) if kind else 0
        outside |= (values >= np.float64(pole - near)) & (values <= np.float64(pole + near))
    return outside


def _floats(old: Array, domain: Domain, random: np.random.Generator) -> Array:
    """Reflects values at the nearer end, so that they keep their scale. Those that still do not fit are drawn anew."""
    low, high = domain.low, domain.high
    width = high - low
    low += _MARGIN * min(max(abs(low), 1), width) if math.isfinite(low) else 0
    high -= _MARGIN * min(max(abs(high), 1), width) if math.isfinite(high) else 0
    size = np.abs(old, dtype=np.float64)
    new: Array = np.where(old <= low, low + size, np.where(old >= high, high - size, old + (size + 1) / 4))
    if math.isfinite(width):
        new = np.where((new < low) | (new > high), random.uniform(low, high, new.shape), new)
    return new


def _integers(old: Array, domain: Domain, random: np.random.Generator) -> Array:
    limits = np.iinfo(old.dtype)
    low, high = math.ceil(max(domain.low, limits.min)), math.floor(min(domain.high, limits.max))
    start = max(low, min(1, high - 8))
    valid = [value for value in range(start, min(start + 8, high) + 1) if value in domain]
    return random.choice(np.array(valid, old.dtype), old.shape) if valid else old


def fitted(values: Array, domain: Domain, random: np.random.Generator) -> Array:
    """Returns the same array if all of it is valid."""
    if domain == ANY or not (outside := _outside(values, domain)).any():
        return values
    old, result = values[outside], values.copy()
    with np.errstate(over="ignore"):
        new = (_floats if values.dtype.kind == "f" else _integers)(old, domain, random).astype(values.dtype)
    result[outside] = np.where(np.isfinite(new), new, old)
    return result
