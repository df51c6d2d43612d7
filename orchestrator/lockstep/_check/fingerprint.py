"""Makes what a report keeps of an output, so that two reports can be compared without the outputs themselves.

The choice of elements, buckets and signs is part of the report's format: docs/reference/report.md defines it.
"""

import base64
import hashlib
import math

import numpy as np

from lockstep._check.blocks import blocks
from lockstep._check.compare import ChannelScales, compare, far_off, noise_floor, norm, special_codes
from lockstep._schema.report import Fingerprint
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


def _describe_floats(found: Fingerprint, array: Array, places: Array) -> None:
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
    if array.dtype.kind == "f":
        _describe_floats(found, array, places)
    return found


def share_that_differs(new: Fingerprint, old: Fingerprint, dtype: str) -> float:
    """Returns the share of the sampled elements that differ."""
    ours, theirs = (np.frombuffer(base64.b64decode(one.sample), dtype) for one in (new, old))
    return float(np.mean(ours != theirs)) if new.shape == old.shape and theirs.size else float(new.shape != old.shape)


def fingerprint_difference(new: Fingerprint, old: Fingerprint, dtype: str, tolerance: float) -> str | None:
    """Says why two outputs of one dtype differ, or returns None if they agree as far as their fingerprints show."""
    size = math.prod(old.shape)
    if new.shape != old.shape:
        return f"its shape is {new.shape}, not {old.shape}"
    if new.sha256 == old.sha256:
        return None
    shape = [_SAMPLED] if size > _KEPT_WHOLE else old.shape
    ours, theirs = (_unpacked(one.sample, dtype, shape) for one in (new, old))
    if size <= _KEPT_WHOLE:
        return compare(ours, theirs, tolerance).difference
    if theirs.dtype.kind != "f":
        return f"its values differ, {np.count_nonzero(ours != theirs)} of {_SAMPLED} sampled ones among them"
    if new.special_sha256 != old.special_sha256:
        return "NaN, infinite or huge values sit in other places"
    error = math.dist(new.sketch, old.sketch) / math.sqrt(size) / (old.rms or 1.0)
    if error > _SKETCH_MARGIN * tolerance:
        return f"rel_rms is about {error:.2g}, above {tolerance:g}"
    ours, theirs = (np.where(special_codes(x.astype(np.float64)) == 0, x, 0).astype(np.float64) for x in (ours, theirs))
    if old.rms:
        scales = _unpacked(old.scales, "float32", shape).astype(np.float64) * old.rms
        errors = np.abs(ours - theirs)
        floor = noise_floor([(errors, theirs)], old.rms, tolerance, np.dtype(dtype))
        excess = far_off(errors, theirs, scales, floor, tolerance)
        if count := int((excess > 1).sum()):
            return f"{count} of {_SAMPLED} sampled values are far off for their channel"
    return None
