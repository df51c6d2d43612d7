"""Sums up how noisy runs of a model differ from each other, and decides whether that explains an error.

Errors are explained if they are neither larger nor more frequent than the differences between those runs.

The safety margin lies in the size of the random factors, and not in a multiple of the result. In a smooth model, the
noise then comes out several times as large as a right engine's error. In a quantized one, a single value that rounds
the other way changes all after it, so the noise is no larger than that error, and a multiple would hide real bugs.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep._check.blocks import Where, blocks
from lockstep._check.compare import less_last_bits, norm
from lockstep._check.scales import HUGE, ChannelScales, gaps
from lockstep._schema.outputs import Noise
from lockstep_proto._tensors import Array

# Errors are counted by their exponent, relative to their scale, within this range.
_LOWEST, _HIGHEST = -24, 40
# A single error may be 2 ** this times as large as the noise that it is matched with.
_EXPONENT_MARGIN = 2
# Larger errors would overflow the norms.
_LARGEST_ERROR = 1e290
# The RMS may be this many times the largest in the noise, and a count of errors this many times the noise's.
_RMS_MARGIN, _COUNT_MARGIN = 1.1, 1.25
# No channel's scale counts as less than this share of the whole output's.
_LEAST_SCALE = 1e-4
# A bug could hide in the noise if this share of the values moves by 2 ** this of their scale, or about 1%.
_WEAK_SHARE, _WEAK_EXPONENT = 0.1, -7


@dataclass(frozen=True)
class Scales:
    """Holds what each value's error is measured against: the value itself, or its channel's RMS if that is larger."""

    values: Array
    of_channels: Callable[[Where], Array]
    overall: float
    # Larger values are masks, which stay out of every RMS.
    largest: float = HUGE

    @staticmethod
    def of(array: Array) -> "Scales":
        array = np.atleast_1d(array)
        channels, total, count = ChannelScales(array.shape), 0.0, 0
        largest = min(gaps(array), default=HUGE) if array.dtype.kind == "f" else HUGE
        for where, [block] in blocks(array):
            is_kept = np.abs(block, dtype=np.float64) <= largest
            values = np.where(is_kept, block, 0).astype(np.float64)
            channels.add(where, values, is_kept)
            total, count = math.hypot(total, norm(values)), count + int(is_kept.sum())
        overall = total / math.sqrt(max(count, 1)) or 1.0
        return Scales(array, lambda where: channels.of_block(where, overall), overall, largest)


@dataclass(frozen=True)
class Errors:
    """Sums up the differences between two arrays. The fields mean what those of `Noise` do."""

    rms: float
    whole_rms: float
    largest: float
    smallest: float
    changed: float
    special: float
    # This has a share for each exponent from the lowest to the highest.
    shares: Array
    # The shares were taken from this many values. A sample may hold a rare error by chance.
    count: int
    is_sample: bool = False


def errors_between(one: Array, other: Array, scales: Scales, *, is_error: bool = False, step: float = 0) -> Errors:
    """Sums up the differences. An error is reduced by its last bits, and counts in no share if it is up to `step`."""
    one, other = np.atleast_1d(one, other)
    counts, total, largest, smallest, changed, special = np.zeros(_HIGHEST - _LOWEST + 1), 0.0, 0.0, math.inf, 0, 0
    whole = 0.0
    for where, [ours, theirs, values] in blocks(one, other, scales.values):
        is_finite = np.isfinite(ours) & np.isfinite(theirs)
        is_changed = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        changed, special = changed + int(is_changed.sum()), special + int((is_changed & ~is_finite).sum())
        picked = is_changed & is_finite
        sizes = np.nan_to_num(np.abs(values[picked], dtype=np.float64), posinf=0)
        with np.errstate(over="ignore"):
            errors = np.minimum(np.abs(ours[picked].astype(np.float64) - theirs[picked]), _LARGEST_ERROR)
        errors = less_last_bits(errors, sizes, one.dtype) if is_error and one.dtype.kind == "f" else errors
        counted = errors[sizes <= scales.largest]
        total, largest = math.hypot(total, norm(counted)), max(largest, counted.max(initial=0))
        whole, smallest = math.hypot(whole, norm(errors)), min(smallest, errors.min(initial=math.inf))
        channels = np.broadcast_to(scales.of_channels(where), picked.shape)[picked]
        relative = errors / np.maximum(np.maximum(sizes, channels), _LEAST_SCALE * scales.overall)
        exponents = np.frexp(relative[errors > step])[1] - 1
        counts += np.bincount(np.clip(exponents, _LOWEST, _HIGHEST) - _LOWEST, minlength=len(counts))
    size, at_least = one.size, counts[::-1].cumsum()[::-1]
    smallest = float(smallest) if largest else 0.0
    return Errors(
        total / math.sqrt(size),
        whole / math.sqrt(size),
        float(largest),
        smallest,
        changed / size,
        special / size,
        at_least / size,
        size,
    )


def _limit(distances: Sequence[float]) -> float:
    if len(distances) == 1:
        return distances[0]
    deviations = 4 if len(distances) > 10 else 6  # Few runs may spread less than the noise does.
    return max(_RMS_MARGIN * max(distances), statistics.fmean(distances) + deviations * statistics.stdev(distances))


def noise_of(runs: Sequence[Array], scales: Scales, output: str, input_set: int) -> Noise | None:
    """Returns how each run differs from the one before it, or None if the runs are not like the output."""
    like = scales.values
    sizes = [run.size for run in runs if np.atleast_1d(run).ndim == like.ndim and run.dtype == like.dtype]
    alike = [run for run in runs if np.atleast_1d(run).shape == like.shape and run.dtype == like.dtype]
    found = [errors_between(*pair, scales) for pair in itertools.pairwise(alike)]
    size_range = max(sizes, default=0) - min(sizes, default=0)
    if not found and not size_range:
        return None
    distances = [one.rms for one in found] or [0.0]
    shares = np.max([one.shares for one in found], 0) if found else []
    return Noise(
        output=output,
        input_set=input_set,
        runs=len(runs),
        rel_rms=min(statistics.fmean(distances) / scales.overall, _LARGEST_ERROR),
        limit=_limit(distances),
        whole_limit=_limit([one.whole_rms for one in found] or [0.0]),
        largest=max((one.largest for one in found), default=0),
        smallest=min((one.smallest for one in found if one.smallest), default=0),
        changed=max((one.changed for one in found), default=0),
        special=max((one.special for one in found), default=0),
        shares={exponent: float(f"{share:.4g}") for exponent, share in enumerate(shares, _LOWEST) if share},
        size_range=size_range,
    )


def explains(noise: Noise, errors: Errors, negligible: float, margin: float = 1) -> bool:
    """Says whether rounding can cause such errors. Single ones below `negligible` times their scale need no cause."""

    def is_rare_enough(share: float, in_noise: float) -> bool:
        expected = in_noise * errors.count
        by_chance = 3 * math.sqrt(expected) + (2 if errors.is_sample and expected else 0)
        return share * errors.count <= max(_COUNT_MARGIN * expected, expected + by_chance)

    lowest = _LOWEST + _EXPONENT_MARGIN
    first = max(math.ceil(math.log2(negligible)), lowest) if negligible else lowest
    # Errors are counted for each power of two, so that a few sensitive values excuse no others.
    pairs = [
        (errors.shares[e - _LOWEST], noise.shares.get(e - _EXPONENT_MARGIN, 0)) for e in range(first, _HIGHEST + 1)
    ]
    pairs += [(errors.special, noise.special)] if negligible else [(errors.changed, noise.changed)]
    is_small = errors.rms <= margin * noise.limit and errors.whole_rms <= margin * noise.whole_limit
    return is_small and all(is_rare_enough(*pair) for pair in pairs)


def could_hide_a_bug(noise: Noise) -> bool:
    return max(noise.shares.get(_WEAK_EXPONENT, 0), noise.special) >= _WEAK_SHARE
