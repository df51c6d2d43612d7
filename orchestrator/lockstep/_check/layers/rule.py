"""Decides whether one layer's result is right for its precision, with pure functions.

Each element's error is divided by the largest of its own noise, the tensor's median noise, and a few ulps of the value
or of the tensor's typical size. `LIMITS` bounds those ratios. docs/internals/checking.md gives the method.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lockstep._check.blocks import Where, blocks, place_of_largest
from lockstep._check.compare import norm
from lockstep._check.scales import HUGE, gaps
from lockstep_proto._tensors import Array

_SAMPLE = 1 << 16
# The RMS of fewer errors is too uncertain to judge.
_FEWEST_FOR_RMS = 64
# A code may lie this many steps from the unrounded value, as integer kernels round on the way, or from a rounded one.
_FROM_UNROUNDED, _FROM_ROUNDED = 0.75, 1.25
# After float arithmetic alone, it may lie half a step off, and this share of the codes' range.
_FLOAT_SLACK = 2.0**-16
# In each case it may lie this many times its noise beyond that.
_CODE_NOISES = 6
_MOST_EXCESS = 1e30
_LARGE_ERROR = 2.0**-7

# This says whether a tensor holds a quantizer's codes, and of which arithmetic.
Codes = Literal["", "of floats", "of integers"]


@dataclass(frozen=True)
class Limits:
    """Bounds errors in one precision. Each is measured in units of its noise, and of at least `ulps`."""

    ulp: float
    ulps: float
    largest: float
    rms: float
    # The type has no numbers in full precision below this.
    bottom: float = float(np.finfo(np.float32).tiny)


LIMITS = {
    "float32": Limits(2.0**-23, 2, largest=64, rms=8),
    "TF32": Limits(2.0**-10, 0.5, largest=16, rms=2),
    "float16": Limits(2.0**-10, 0.5, largest=16, rms=2, bottom=2.0**-14),
    "bfloat16": Limits(2.0**-7, 0.5, largest=16, rms=2),
}


@dataclass(frozen=True)
class LayerError:
    rel_rms: float
    # This is the error divided by the most that rounding explains, so a layer fails above 1.
    excess: float
    # This says where it is worst, if the layer fails.
    worst: str = ""
    # The error is so large for its precision that a bug could hide in it, even if rounding explains it.
    is_large: bool = False

    @property
    def fails(self) -> bool:
        return self.excess > 1


RIGHT = LayerError(0, 0)


def sample_of(array: Array, size: int = _SAMPLE) -> Array:
    """Returns the same elements of any two arrays of one size, in float64."""
    places = np.random.default_rng(0).integers(array.size, size=size) if array.size > size else slice(None)
    sample: Array = array.reshape(-1)[places].astype(np.float64)
    return sample


def _ordinary_sizes(array: Array) -> Array:
    """Returns the magnitudes in a sample, without zeros and masks."""
    sizes = np.abs(sample_of(array))
    kept: Array = sizes[(sizes > 0) & (sizes <= min(gaps(sizes), default=HUGE))]
    return kept


def _median(array: Array) -> float:
    return float(np.median(sizes)) if (sizes := _ordinary_sizes(array)).size else 0.0


def _typical(clean: Array, limits: Limits) -> float:
    """Returns the size whose last bits any element may lose. Fast float32 kernels spread those of large values."""
    if limits.ulp > LIMITS["float32"].ulp:
        return _median(clean)
    return norm(sizes) / math.sqrt(sizes.size) if (sizes := _ordinary_sizes(clean)).size else 0.0


def _errors(found: Array, clean: Array, top: float) -> Array:
    """Leaves out what the layer itself cannot give in numbers, since each engine goes on from there in its own way."""
    with np.errstate(invalid="ignore", over="ignore"):
        errors: Array = np.abs(found - clean)
    errors[np.isnan(errors)] = np.inf
    errors[~np.isfinite(clean) | ((np.abs(clean) > top) & (found == np.copysign(np.inf, clean)))] = 0
    return errors


# This is a block's place, its clean values, its errors, and the unit that those are measured in.
_Block = tuple[Where, Array, Array, Array]


def _of_floats(found: Array, clean: Array, noise: Array, limits: Limits) -> Iterator[_Block]:
    # A value that is this large may round to infinity.
    top = float(np.finfo(found.dtype).max) * (1 - limits.ulp)
    least = max(_median(noise), limits.ulps * limits.ulp * max(_typical(clean, limits), limits.bottom))
    for where, given in blocks(found, clean, noise):
        ours, theirs, noises = (block.astype(np.float64) for block in given)
        errors = _errors(ours, theirs, top)
        theirs[~np.isfinite(theirs)] = 0
        yield where, theirs, errors, np.maximum(np.maximum(noises, limits.ulps * limits.ulp * np.abs(theirs)), least)


def _of_codes(found: Array, clean: Array, noise: Array, codes: Codes) -> Iterator[_Block]:
    span = np.iinfo(found.dtype)
    steps = _FROM_UNROUNDED if clean.dtype.kind == "f" else _FROM_ROUNDED
    if codes == "of floats" and clean.dtype.kind == "f":
        steps = min(steps, 0.5 + _FLOAT_SLACK * (span.max - span.min))
    for where, [ours, theirs, noises] in blocks(found, clean, noise):
        wanted = np.clip(theirs.astype(np.float64), span.min, span.max)
        yield where, np.nan_to_num(wanted), np.nan_to_num(np.abs(ours - wanted)), steps + _CODE_NOISES * noises


def _of_integers(found: Array, clean: Array, noise: Array) -> Iterator[_Block]:
    """A whole number may differ only where rounding changes it too."""
    for where, [ours, theirs, noises] in blocks(found, clean, noise):
        wanted = theirs.astype(np.float64)
        errors = np.maximum(np.abs(ours - wanted), ours != theirs)
        yield where, wanted, errors, np.where(noises > 0, np.inf, 0.5)


def layer_error(found: Array, clean: Array, noise: Array | None, limits: Limits, codes: Codes = "") -> LayerError:
    """Judges an engine's result against the `clean` one. `noise` is the RMS by which rounding moves each element."""
    if not found.size:
        return RIGHT
    found, clean = np.atleast_1d(found, clean)
    noise = np.broadcast_to(np.float32(0) if noise is None else noise, found.shape)
    is_float = found.dtype.kind == "f"
    if is_float:
        parts = _of_floats(found, clean, noise, limits)
    else:
        parts = _of_codes(found, clean, noise, codes) if codes else _of_integers(found, clean, noise)
    largest, place = 0.0, (0,) * found.ndim
    squares, count, error, size = 0.0, 0, 0.0, 0.0
    for where, values, errors, units in parts:
        with np.errstate(over="ignore"):
            ratios = np.where(np.isinf(units), 0, np.minimum(np.minimum(errors, 1e300) / units, _MOST_EXCESS))
        if (most := float(ratios.max())) > largest:
            largest, place = most, place_of_largest(where, ratios)
        squares += float(np.vdot(ratios, ratios))
        # The zeros that Relu leaves would thin the errors out.
        count += int(np.count_nonzero((values != 0) | (errors != 0)))
        is_ordinary = (np.abs(values) <= HUGE) & (errors <= HUGE)
        error = math.hypot(error, norm(errors[is_ordinary]))
        size = math.hypot(size, norm(values[is_ordinary]))
    excess = largest / limits.largest if is_float else largest
    if is_float and count >= _FEWEST_FOR_RMS:
        excess = max(excess, math.sqrt(squares / count) / limits.rms)
    worst = f"at {[*place]}: {found[place]:.7g} against {clean[place]:.7g}" if excess > 1 else ""
    rel_rms = error / (size or math.sqrt(found.size))
    return LayerError(rel_rms, excess, worst, is_float and rel_rms > max(_LARGE_ERROR, limits.largest * limits.ulp))


class NoiseSum:
    """Adds up how far the noisy runs of a layer lie from its clean one."""

    def __init__(self, clean: Array) -> None:
        self._clean, self._runs = clean, 0
        self._squares = np.zeros(clean.shape, np.float64)
        # Rounding can change how many results there are, as it does for a list of detections.
        self.changes_shape = False

    def add(self, noisy: Array) -> None:
        self._runs += 1
        if noisy.shape != self._clean.shape:
            self.changes_shape = True
            return
        if noisy.dtype.kind == "f":  # A mask of the largest float overflows at the least noise.
            noisy = np.clip(noisy, np.finfo(noisy.dtype).min, np.finfo(noisy.dtype).max)
        with np.errstate(invalid="ignore", over="ignore"):
            squares = np.square(noisy.astype(np.float64) - self._clean)
        self._squares += np.where(np.isnan(squares), np.inf, squares)

    @property
    def rms(self) -> Array:
        found: Array = np.sqrt(self._squares / self._runs)
        return found
