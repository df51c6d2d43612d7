"""Measures what a lower precision loses, and judges that by the default limit.

docs/reference/cross-check.md gives the limit.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lockstep._base.diagnostics import Diagnostic, Finding, Undecided
from lockstep._check.accuracy import SLACK, score_of, score_text
from lockstep._check.blocks import blocks
from lockstep._check.compare import norm
from lockstep._check.scales import HUGE, gaps
from lockstep._schema.outputs import Accuracy
from lockstep_proto._tensors import Array

# This is in points of top-1, or a share of the baseline's value of a user's metric.
_MOST_DROP = 0.05
_MOST_ERROR, _LEAST_AGREEMENT = 0.3, 0.7
# With fewer samples, a few near ties would decide.
_FEWEST_FOR_AGREEMENT = 20
# Converters to float16 cut a mask's value down to 10,000 or more.
_HALF_MASK = 8192.0


@dataclass(frozen=True)
class Lost:
    """Sums up how far one output is from the reference's. Indices and labels are counted, and have no norms."""

    error: float = 0
    size: float = 0
    labels: int = 0
    equal_labels: int = 0
    # This many values are NaN or infinite where the reference's are numbers.
    not_finite: int = 0

    @property
    def rel_rms(self) -> float | None:
        return None if self.labels else self.error / (self.size or 1)


def pooled(parts: Iterable[Lost]) -> Lost:
    total = Lost()
    for part in parts:
        norms = math.hypot(total.error, part.error), math.hypot(total.size, part.size)
        counts = total.labels + part.labels, total.equal_labels + part.equal_labels, total.not_finite + part.not_finite
        total = Lost(*norms, *counts)
    return total


def lost_in(output: Array, reference: Array) -> Lost:
    """Compares arrays of one shape. Masks are left out, since each precision has its own value for those."""
    if reference.dtype.kind == "b" or (reference.dtype.kind in "iu" and reference.itemsize > 2):
        return Lost(labels=reference.size, equal_labels=int(np.count_nonzero(output == reference)))
    output, reference = np.atleast_1d(output, reference)
    largest = min(gaps(reference), default=HUGE) if reference.size else HUGE

    def of_block(ours: Array, theirs: Array) -> Lost:
        with np.errstate(invalid="ignore"):
            is_mask = (np.abs(theirs) > largest) & (ours * np.sign(theirs) > min(largest, _HALF_MASK))
        kept = np.isfinite(theirs) & ~is_mask
        finite = kept & np.isfinite(ours)
        return Lost(norm(ours[finite] - theirs[finite]), norm(theirs[finite]), not_finite=int((kept & ~finite).sum()))

    parts = blocks(output, reference) if reference.size else ()
    return pooled(of_block(*(block.astype(np.float64) for block in pair)) for _, pair in parts)


def drop_beyond_default(label: str, best: float, accuracy: Accuracy | None, metric: str | None) -> Diagnostic | None:
    """Judges a backend's top-1 or metric against the baseline's."""
    if (score := score_of(accuracy, metric)) is None:
        return Finding.NO_SCORE.of(label, metric=metric or "top-1")
    if best - score <= (_MOST_DROP * abs(best) if metric else _MOST_DROP) + SLACK:
        return None
    scores = {"score": score_text(score, metric), "best": score_text(best, metric)}
    limit = f"{_MOST_DROP:.0%}" if metric else f"{100 * _MOST_DROP:g} points"
    return Finding.DEFAULT_DROP.of(label, output=None, metric=metric or "top-1", limit=limit, **scores)


def change_beyond_default(label: str, rel_rms: float | None, accuracy: Accuracy | None, flag: str) -> Diagnostic | None:
    """Judges a loss without labels. `flag` is the one with which the user can set another limit."""
    agreement = accuracy.agreement if accuracy and accuracy.samples >= _FEWEST_FOR_AGREEMENT else None
    if agreement is not None and agreement < _LEAST_AGREEMENT:
        return Finding.DEFAULT_AGREEMENT.of(label, share=agreement, limit=_LEAST_AGREEMENT, flag=flag)
    if rel_rms is not None and rel_rms > _MOST_ERROR:
        return Finding.DEFAULT_ERROR.of(label, rel_rms=rel_rms, limit=_MOST_ERROR, flag=flag)
    return Undecided.LOSS_UNKNOWN.of() if agreement is None and rel_rms is None else None
