"""Says which side of a mismatch is nearer the truth, where there is evidence for that."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._check.blocks import blocks
from lockstep._check.compare import norm
from lockstep_proto._tensors import Array


def _distance(output: Array, truth: Array) -> float:
    """Returns the norm of the difference. A value that is finite on one side only is infinitely far off."""
    if output.shape != truth.shape:
        return math.inf
    total = 0.0
    for _, pair in blocks(*np.atleast_1d(output, truth)) if truth.size else ():
        ours, theirs = (block.astype(np.float64) for block in pair)
        differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        if not np.isfinite([ours[differs], theirs[differs]]).all():
            return math.inf
        total = math.hypot(total, norm(ours[differs] - theirs[differs]))
    return total


def farther_side(
    outputs: Mapping[str, Array], pair: Sequence[str], truth: Array, title: str, ratio: float
) -> Diagnostic | None:
    """Blames the one in `pair` that is `ratio` times as far from `truth` as the other, and all that are as far.

    `outputs` holds every backend's, keyed by label.
    """
    distances = {label: _distance(output, truth) for label, output in outputs.items()}
    near, far = sorted(distances[label] for label in pair)
    if not far > ratio * near:
        return None
    wrong = [label for label, distance in distances.items() if distance > ratio * near and distance >= far / 2]
    right = [label for label, distance in distances.items() if distance * ratio < far]
    return Note.PROBABLY_WRONG.of(*wrong, evidence=title, others=right, importers=[])


def majority(groups: Sequence[Sequence[str]], engines: Mapping[str, str]) -> Diagnostic | None:
    """Blames the other groups if the first holds two engines or more, and more than all of those together."""
    # Two backends of one engine share its faults, and so have one vote.
    most, *others = ({engines.get(label, label) for label in group} for group in groups)
    if len(most) < 2 or len(most) <= sum(map(len, others)):
        return None
    return Note.OUTVOTED.of(*(label for group in groups[1:] for label in group), engines=len(most), importers=[])
