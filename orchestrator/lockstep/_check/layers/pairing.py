"""Pairs the tensors that a backend shows with those of the reference, and finds the pairs that are wrong."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from lockstep._check.compare import norm
from lockstep._check.layers.rule import LayerError, sample_of
from lockstep._check.scales import HUGE
from lockstep._onnx.layered.model import Layer
from lockstep_proto._tensors import Array, Tensors

_SAMPLE = 4096
# Two tensors can be the same only within this relative distance.
_FARTHEST = 0.3
# Tensors that have nothing to do with each other are at least this far apart.
_UNRELATED = 0.9
_MENDED_RATIO = 3


def can_stand_for(array: Array, other: Array) -> bool:
    """Says whether one could be the other. A tensor may be flattened, or have another width of float."""
    are_floats = array.dtype.kind == other.dtype.kind == "f"
    return array.size == other.size and (are_floats or array.dtype == other.dtype)


def _distance(sample: Array, other: Array) -> float:
    kept = (np.abs(sample) <= HUGE) & (np.abs(other) <= HUGE)
    # Codes lie around their zero point, so it is the spread that tells two tensors apart.
    spread = norm(other[kept] - other[kept].mean()) if kept.any() else 0
    return norm(sample[kept] - other[kept]) / spread if spread else math.inf


def are_related(array: Array, other: Array) -> bool:
    """Says whether two tensors of one name can mean the same. Two files may well number their tensors alike."""
    return _distance(sample_of(array, _SAMPLE), sample_of(other, _SAMPLE)) < _UNRELATED


def paired_by_values(ours: Tensors, theirs: Tensors) -> dict[str, str]:
    """Returns the nearest of our names for each of theirs that has one. Each name is used once."""
    samples = [{name: sample_of(array, _SAMPLE) for name, array in side.items()} for side in (ours, theirs)]
    distances = [
        (_distance(samples[0][our], samples[1][their]), our, their)
        for their in theirs
        for our in ours
        if can_stand_for(ours[our], theirs[their])
    ]
    pairs: dict[str, str] = {}
    for distance, our, their in sorted(distances, key=lambda one: one[0]):
        if distance <= _FARTHEST and their not in pairs and our not in pairs.values():
            pairs[their] = our
    return pairs


def suspect_pairs(layers: Mapping[str, Layer], errors: Mapping[str, LayerError], undone: Collection[str]) -> set[str]:
    """Names the failing tensors that may only hold the same in another form, as after a scale has moved on.

    A wrong layer fails once, since the next one reads its result. A wrong pair fails again where it is read, unless it
    is one of `undone`, whose scale or shift a norm takes away.
    """
    failing = [name for name, error in errors.items() if error.fails]
    read = {source for name in failing for source in layers[name].sources}
    return {name for name in failing if name in read or name in undone}


def is_mended(before: LayerError | None, joined: LayerError | None) -> bool:
    """Says whether joining a layer with those before it has removed its error. Wrong layers in a row add theirs up."""
    if not joined or joined.fails:
        return False
    return not (before and before.fails) or joined.rel_rms * _MENDED_RATIO < before.rel_rms
