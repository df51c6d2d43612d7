"""Decides whether two arrays are within a tolerance of each other, with pure functions.

docs/reference/cross-check.md gives the rules and their reasons.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lockstep._base.text import shape_text
from lockstep._check.blocks import ELEMENTS, Where, blocks, place_of_largest
from lockstep._check.scales import HUGE, ChannelScales, gaps, offsets
from lockstep_proto._tensors import Array

# The last rounding of a value is no error.
OWN_ULPS = 2
# The typical error of a larger output comes from a sample.
_MOST_IN_A_MEDIAN = 1 << 19


@dataclass(frozen=True)
class Comparison:
    # This says why they differ, and is None if they agree.
    difference: str | None
    rel_rms: float | None = None
    max_abs: float | None = None
    cosine: float | None = None
    # NaN or infinities lie in different places, which the figures leave out.
    has_special: bool = False


def special_codes(values: Array) -> Array:
    """Returns 0 for ordinary values, and a code for NaN and for each sign of infinite and huge."""
    codes: Array = np.zeros(values.shape, np.int8)
    unusual = ~(np.abs(values) <= HUGE)
    picked = values[unusual]
    codes[unusual] = np.where(np.isnan(picked), 3, np.where(np.isinf(picked), 2, 1) * np.where(picked > 0, 1, -1))
    return codes


def norm(values: Array) -> float:
    # The values are scaled first, or the squares of very small doubles would vanish.
    peak = float(np.abs(values).max(initial=0))
    return peak * math.sqrt(float(np.square(values / peak).sum())) if peak else 0.0


def rms(array: Array) -> float | None:
    """Returns the RMS of the ordinary values, or None if there are none."""
    total, count = 0.0, 0
    for _, [block] in blocks(np.atleast_1d(array)):
        values = block.astype(np.float64)
        ordinary = values[np.abs(values) <= HUGE]
        total, count = math.hypot(total, norm(ordinary)), count + ordinary.size
    return total / math.sqrt(count) if count else None


def has_non_finite(array: Array) -> bool:
    return array.size > 0 and not all(np.isfinite(block).all() for _, [block] in blocks(np.atleast_1d(array)))


def noise_floor(
    parts: Iterable[tuple[Array, Array]], overall: float, tolerance: float, dtype: "np.dtype[Any]", stride: int = 1
) -> float:
    """Returns what rounding explains in a channel near zero. `parts` are errors, with the reference's values."""
    # The median of the large values is taken too, or erasing every small one would raise the floor above them.
    picked = [[errors[kept][::stride].copy() for kept in (x != 0, np.abs(x) >= overall / 2)] for errors, x in parts]
    groups = (np.concatenate(some) for some in zip(*picked, strict=True))
    typical = min((float(np.median(group)) for group in groups if group.size), default=0.0)
    return min(max(30 * typical, 32 * float(np.finfo(dtype).eps) * overall), tolerance * overall)


def far_off(errors: Array, reference: Array, scales: Array, floor: float, tolerance: float) -> Array:
    """Returns each error, divided by the most that its channel allows.

    A detector's scores lie beside large pixel coordinates, so erasing thirty of them leaves rel_rms below 1e-4.
    """
    allowed = min(100 * tolerance, 0.25) * np.maximum(scales, np.abs(reference))
    with np.errstate(over="ignore"):
        excess: Array = errors / np.maximum(allowed, max(floor, np.finfo(float).tiny))
    return excess


class _Worst:
    """Tracks the largest of the values that it is shown, where that lies, and how many are above a limit."""

    def __init__(self, limit: float = 0) -> None:
        self._limit, self.value, self.count = limit, -1.0, 0
        self.place: tuple[int, ...] = ()

    def add(self, where: Where, values: Array) -> None:
        self.count += int((values > self._limit).sum())
        if (largest := float(values.max())) > self.value:
            self.value, self.place = largest, place_of_largest(where, values)

    def shown(self, output: Array, reference: Array) -> str:
        def text(value: Array) -> str:
            return f"{value:.7g}" if value.dtype.kind == "f" else str(value)

        return f"at {list(self.place)}: {text(output[self.place])} against {text(reference[self.place])}"


@dataclass(frozen=True)
class _Part:
    """Holds a block of both arrays in float64, with zeros where either is not ordinary."""

    where: Where
    ours: Array
    theirs: Array
    errors: Array
    ordinary: Array
    # This marks where integers differ, or special values do.
    unequal: Array


def _parts(output: Array, reference: Array) -> Iterator[_Part]:
    for where, given in blocks(output, reference):
        ours, theirs = (block.astype(np.float64) for block in given)
        our_codes, their_codes = special_codes(ours), special_codes(theirs)
        ordinary = (our_codes == 0) & (their_codes == 0)
        ours[~ordinary] = theirs[~ordinary] = 0
        unequal = our_codes != their_codes if reference.dtype.kind == "f" else given[0] != given[1]
        yield _Part(where, ours, theirs, np.abs(ours - theirs), ordinary, unequal)


def less_last_bits(errors: Array, values: Array, dtype: "np.dtype[Any]", slack: float = 0) -> Array:
    """Returns the sizes of the errors, less two ulps of the values that they belong to, or `slack` times those."""
    left: Array = np.maximum(errors - max(OWN_ULPS * float(np.finfo(dtype).eps), slack) * np.abs(values), 0)
    return left


def _narrowed(output: Array, reference: Array, largest: float, offset: Array | None, slack: float) -> Iterator[_Part]:
    """Leaves out the values above `largest`, and takes any offset off the rest, with the rounding that it causes."""
    for part in _parts(output, reference):
        kept = part.ordinary & (np.abs(part.theirs) <= largest)
        theirs, errors = part.theirs, part.errors
        if offset is not None:
            errors = less_last_bits(errors, theirs, reference.dtype, slack)
            theirs = theirs - np.broadcast_to(offset, reference.shape)[part.where]
        theirs, errors = np.where(kept, theirs, 0), np.where(kept, errors, 0)
        yield _Part(part.where, theirs + errors, theirs, errors, kept, np.zeros_like(kept))


def _outliers(parts: Callable[[], Iterable[_Part]], reference: Array, overall: float, tolerance: float) -> _Worst:
    scales, found = ChannelScales(reference.shape), _Worst(1)

    def measured() -> Iterator[tuple[Array, Array]]:
        for part in parts():
            scales.add(part.where, part.theirs, part.ordinary)
            yield part.errors, part.theirs

    floor = noise_floor(measured(), overall, tolerance, reference.dtype, reference.size // _MOST_IN_A_MEDIAN | 1)
    for part in parts():
        found.add(part.where, far_off(part.errors, part.theirs, scales.of_block(part.where, overall), floor, tolerance))
    return found


def _judge(parts: Callable[[], Iterable[_Part]], output: Array, reference: Array, tolerance: float) -> Comparison:
    unequal, worst, count, rows, size = _Worst(), _Worst(), 0, [], reference.size
    for part in parts():
        unequal.add(part.where, part.unequal)
        worst.add(part.where, part.errors)
        count += int(part.ordinary.sum())
        ours, theirs = norm(part.ours), norm(part.theirs)
        alike = float(np.vdot(part.ours / ours, part.theirs / theirs)) if ours and theirs else 0
        rows.append((ours, theirs, norm(part.errors), alike))
    ours, theirs, errors = (math.hypot(*(row[column] for row in rows)) for column in range(3))
    rel_rms = errors / (theirs or math.sqrt(max(count, 1)))
    cosine = sum(a / ours * (b / theirs) * alike for a, b, _, alike in rows) if ours and theirs else None

    difference = None
    if reference.dtype.kind != "f":
        if unequal.count:
            difference = f"{unequal.count} of {size} values differ, the first {unequal.shown(output, reference)}"
    elif unequal.count:
        first = unequal.shown(output, reference)
        difference = f"NaN, infinite or huge values differ in {unequal.count} of {size} places, the first {first}"
    elif not theirs:
        if worst.value > tolerance:
            difference = f"the reference is all zero, but {worst.shown(output, reference)}"
    elif rel_rms > tolerance:
        difference = f"rel_rms {rel_rms:.2g} is above {tolerance:g}, worst {worst.shown(output, reference)}"
    elif rel_rms and (far := _outliers(parts, reference, theirs / math.sqrt(count), tolerance)).count:
        difference = f"{far.count} of {size} values are far off for their channel, worst {far.shown(output, reference)}"
    return Comparison(difference, rel_rms, worst.value, cosine, reference.dtype.kind == "f" and unequal.count > 0)


def huge_difference(output: Array, reference: Array, tolerance: float) -> str | None:
    """Compares the finite values that are too large for the norms, each with its own size."""
    worst = _Worst(tolerance)
    for where, given in blocks(output, reference):
        if (huge := np.isfinite(given[1]) & (np.abs(given[1], dtype=np.float64) > HUGE)).any():
            ours, theirs = (np.where(huge, block, 1).astype(np.float64) for block in given)
            worst.add(where, np.abs(ours / theirs - 1))
    return f"{worst.count} huge values differ, worst {worst.shown(output, reference)}" if worst.count else None


def compare(output: Array, reference: Array, tolerance: float) -> Comparison:
    if output.shape != reference.shape:
        return Comparison(f"its shape is {shape_text(output.shape)}, not {shape_text(reference.shape)}")
    if output.dtype.name != reference.dtype.name:
        return Comparison(f"its dtype is {output.dtype.name}, not {reference.dtype.name}")
    if not reference.size:
        return Comparison(None, 0.0, 0.0)
    output, reference = np.atleast_1d(output, reference)
    kept = list(_parts(output, reference)) if reference.size <= ELEMENTS else []
    found = _judge(lambda: kept or _parts(output, reference), output, reference, tolerance)
    if found.difference or reference.dtype.kind != "f":
        return found
    return replace(found, difference=huge_difference(output, reference, tolerance))


def hidden_difference(output: Array, reference: Array, tolerance: float, slack: float = 0) -> str | None:
    """Finds a difference in floats that mask values or a constant offset hide from `compare`.

    Beside an offset, two ulps of each value are let pass, or `slack` times the value if that is more.
    """
    output, reference = np.atleast_1d(output, reference)
    limits = gaps(reference)
    views = [(f"without the values above {limit:.0e}", limit, None) for limit in limits]
    offset = offsets(reference, smallest := min(limits, default=HUGE))
    for title, limit, shift in views if offset is None else [*views, ("without its offset", smallest, offset)]:
        parts = functools.partial(_narrowed, output, reference, limit, shift, slack)
        if difference := _judge(parts, output, reference, tolerance).difference:
            return f"{title}, {difference}"
    return None
