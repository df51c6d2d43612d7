"""Makes what a report keeps of an output, so that two reports can be compared without the outputs themselves.

The choice of elements, buckets and signs is part of the report's format: `Fingerprint` defines it.
"""

import base64
import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np

from lockstep._check.blocks import blocks
from lockstep._check.compare import (
    OWN_ULPS,
    Comparison,
    far_off,
    hidden_difference,
    huge_difference,
    noise_floor,
    norm,
    special_codes,
)
from lockstep._check.rounding import Errors, Scales, errors_between
from lockstep._check.rule import Arrays, Outputs
from lockstep._check.scales import ChannelScales, gaps
from lockstep._schema.outputs import Fingerprint
from lockstep_proto._tensors import Array, array_sha256, decode, encode

_KEPT_WHOLE = 1024
_SAMPLED = 512
_BUCKETS = 32
# The sketch gives the error to about 13%, so this is four standard deviations.
_SKETCH_MARGIN = 1.5


def _mixed(numbers: Array) -> Array:
    """Applies SplitMix64, since NumPy's generators may change from one release to the next."""
    state = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    mixed: Array = state ^ (state >> np.uint64(31))
    return mixed


def _places(size: int) -> Array:
    return (_mixed(np.arange(_SAMPLED)) % np.uint64(size)).astype(np.intp)


def _add_sketch(found: Fingerprint, array: Array, places: Array) -> None:
    """Adds a sketch of signed sums over all elements. Two sketches are about as far apart as their arrays."""
    special, scales, sums, total, start = hashlib.sha256(), ChannelScales(array.shape), np.zeros(2 * _BUCKETS), 0.0, 0
    for where, [block] in blocks(array):
        values = block.astype(np.float64)
        codes = special_codes(values)
        values[codes != 0] = 0
        special.update(codes.tobytes())
        scales.add(where, values, codes == 0)
        bins = _mixed(np.arange(start, start + values.size)) % np.uint64(2 * _BUCKETS)
        sums += np.bincount(bins.astype(np.intp), values.reshape(-1), 2 * _BUCKETS)
        total, start = math.hypot(total, norm(values)), start + values.size
    found.special_sha256, found.rms = special.hexdigest(), total / math.sqrt(array.size)
    found.sketch = [float(value) for value in sums[:_BUCKETS] - sums[_BUCKETS:]]
    sampled = scales.at(np.unravel_index(places, array.shape), found.rms)
    found.scales = _packed((sampled / (found.rms or 1)).astype(np.float32))


def _packed(array: Array) -> str:
    return base64.b64encode(encode(array)).decode()


def _unpacked(text: str, dtype: str, shape: list[int]) -> Array:
    return decode(base64.b64decode(text), dtype, shape)


def take_fingerprint(output: Array, *, unordered: bool) -> Fingerprint:
    # Each column is sorted alone: rounding could change the order of whole rows, but hardly moves sorted values.
    rows = -2 if output.ndim > 1 and output.shape[-2] > 1 else -1
    array = np.sort(output, rows) if unordered and output.ndim else output
    found = Fingerprint(shape=list(output.shape), sha256=array_sha256(array), sorted=unordered)
    if array.size <= _KEPT_WHOLE:
        found.sample = _packed(array)
        return found
    places = _places(array.size)
    found.sample = _packed(array.flat[places])
    _add_sketch(found, array, places)
    return found


def share_that_differs(new: Fingerprint, old: Fingerprint, dtype: str) -> float:
    """Returns the share of the sampled elements that differ."""
    ours, theirs = (np.frombuffer(base64.b64decode(one.sample), dtype) for one in (new, old))
    return float(np.mean(ours != theirs)) if new.shape == old.shape and theirs.size else float(new.shape != old.shape)


def _values(found: Fingerprint, dtype: str) -> Array:
    return _unpacked(found.sample, dtype, [_SAMPLED] if math.prod(found.shape) > _KEPT_WHOLE else found.shape)


def scales_in(found: Fingerprint, dtype: str) -> Scales:
    """Returns the scales of the values that a fingerprint holds."""
    values = _values(found, dtype)
    if not (found.scales and found.rms) or (values.dtype.kind == "f" and gaps(values)):  # Masks spoil the stored ones.
        return Scales.of(values)
    channels = _unpacked(found.scales, "float32", [_SAMPLED]).astype(np.float64) * found.rms
    return Scales(values, lambda where: channels[where], found.rms)


@dataclass(frozen=True)
class _Samples:
    """Holds two large outputs, as far as their fingerprints show them."""

    new: Fingerprint
    old: Fingerprint
    ours: Array
    theirs: Array

    @property
    def are_floats(self) -> bool:
        return self.theirs.dtype.kind == "f"

    @property
    def _rms_error(self) -> float:
        has_sketches = self.new.sketch and self.old.sketch
        return math.dist(self.new.sketch, self.old.sketch) / math.sqrt(math.prod(self.old.shape)) if has_sketches else 0

    def compared(self, tolerance: float) -> Comparison:
        if self.new.shape != self.old.shape:
            return Comparison(f"its shape is {self.new.shape}, not {self.old.shape}")
        if self.new.sha256 == self.old.sha256:
            return Comparison(None, 0.0, 0.0)
        error = self._rms_error / (self.old.rms or 1.0)
        return Comparison(self._difference(error, tolerance), error)

    def _difference(self, error: float, tolerance: float) -> str | None:
        old = self.old
        if not self.are_floats:
            return (
                f"its values differ, {np.count_nonzero(self.ours != self.theirs)} of {_SAMPLED} sampled ones among them"
            )
        if self.new.special_sha256 != old.special_sha256:
            return "NaN, infinite or huge values sit in other places"
        if error > _SKETCH_MARGIN * tolerance:
            return f"rel_rms is about {error:.2g}, above {tolerance:g}"
        wide = (x.astype(np.float64) for x in (self.ours, self.theirs))
        ours, theirs = (np.where(special_codes(x) == 0, x, 0) for x in wide)
        if old.rms:
            scales = _unpacked(old.scales, "float32", [_SAMPLED]).astype(np.float64) * old.rms
            errors = np.abs(ours - theirs)
            floor = noise_floor([(errors, theirs)], old.rms, tolerance, self.theirs.dtype)
            if count := int((far_off(errors, theirs, scales, floor, tolerance) > 1).sum()):
                return f"{count} of {_SAMPLED} sampled values are far off for their channel"
        return huge_difference(self.ours, self.theirs, tolerance)

    def hidden(self, tolerance: float, slack: float = 0) -> str | None:
        found = hidden_difference(self.ours, self.theirs, _SKETCH_MARGIN * tolerance, slack)
        return found and f"among {_SAMPLED} sampled values and {found}"

    def errors(self, scales: Scales, step: float) -> Errors:
        found = errors_between(self.ours, self.theirs, scales, is_error=True, step=step)
        # A sample knows the RMS of widespread errors best, and only the sketch knows that of rare ones.
        sampled = found.rms * max(1 - 3 / math.sqrt(max(found.changed * _SAMPLED, 1)), 0) if found.changed > 0.5 else 0
        last_bits = OWN_ULPS * float(np.finfo(self.theirs.dtype).eps) * self.old.rms if self.are_floats else 0
        whole = max(self._rms_error / _SKETCH_MARGIN - last_bits, 0)
        is_moved = self.are_floats and self.new.special_sha256 != self.old.special_sha256
        special = found.special or (1 / _SAMPLED if is_moved else 0)
        return replace(found, rms=sampled, whole_rms=whole, special=special, is_sample=True)


def outputs_in(new: Fingerprint, old: Fingerprint, dtype: str) -> Outputs:
    """Returns two outputs of one shape and dtype for the rule to judge. Raises ValueError if one is damaged."""
    ours, theirs = _values(new, dtype), _values(old, dtype)
    return Arrays(ours, theirs) if math.prod(old.shape) <= _KEPT_WHOLE else _Samples(new, old, ours, theirs)
