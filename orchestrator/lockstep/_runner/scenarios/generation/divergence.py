"""Finds the first token at which a backend would have left the reference's text, and says whether that was a tie."""

import numpy as np

from lockstep._check.rule import TOLERANCES
from lockstep._schema.measurements import Parting
from lockstep_proto._tensors import Array


def first_divergent_token(logits: Array, reference: Array, fed: Array) -> Parting | None:
    """Takes logits as [batch, steps, vocabulary], which both computed on the `fed` tokens."""
    chosen = logits.argmax(-1)
    if not len(places := np.argwhere((chosen != fed).T)):
        return None
    step, row = places[0].tolist()
    pair = [fed[row, step], chosen[row, step]]
    ours, theirs = (one[row, step, pair].astype(np.float64) for one in (logits, reference))
    # It is a tie if rounding could swap the two, whatever else the backend has got wrong.
    gaps, rounding = np.abs([ours[1] - ours[0], theirs[1] - theirs[0]]), TOLERANCES["float32"] * np.abs(theirs).max()
    gap = float(gaps[1]) if np.isfinite(gaps[1]) else None
    return Parting(step=step, row=row, gap=gap, is_tie=bool(gaps.max() <= rounding))


def tied_steps(logits: Array) -> list[int]:
    """Returns the steps at which rounding could swap the two largest logits of a row."""
    best = (np.partition(logits[:, step], -2)[:, -2:] for step in range(logits.shape[1]))
    limit = TOLERANCES["float32"]
    return [step for step, pairs in enumerate(best) if (np.ptp(pairs, axis=1) <= limit * np.abs(pairs).max(1)).any()]
