"""Decides whether compressing has cost too much. docs/reference/cross-check.md gives the limits."""

import itertools
import math
from collections.abc import Iterator

from lockstep._base.diagnostics import Diagnostic, Finding, Undecided
from lockstep._check.accuracy import missed_gates, score_of
from lockstep._check.loss import change_beyond_default, drop_beyond_default
from lockstep._config.specs import CheckSpec
from lockstep._schema.compression import Compression, Stage

BASELINE, COMPRESSED = "baseline", "compressed"
# TorchWrapper adds this stage if the user has trained the model further.
TRAINED = "trained"


def _beyond_default(record: Compression, stage: Stage) -> Diagnostic | None:
    if (best := score_of(record.stages[0].accuracy, record.metric)) is not None:
        return drop_beyond_default(COMPRESSED, best, stage.accuracy, record.metric)
    # The user's own training may be meant to leave the baseline, and only labels can tell whether it did harm.
    untrained = [before for before, after in itertools.pairwise(record.stages) if after.name == TRAINED]
    stage = min([stage, *untrained[:1]], key=lambda one: math.inf if one.rel_rms is None else one.rel_rms)
    found = change_beyond_default(COMPRESSED, stage.rel_rms, stage.accuracy, "--max-error")
    return None if found and found.severity == "undecided" and stage.not_finite else found


def loss_of(record: Compression, stage: Stage, check: CheckSpec) -> Iterator[Diagnostic]:
    """Judges a stage by the user's limits, or by the default ones if there is none."""
    accuracies = {BASELINE: record.stages[0].accuracy, COMPRESSED: stage.accuracy}
    yield from missed_gates(accuracies, BASELINE, [COMPRESSED], check, record.metric)
    yield from (Finding.NOT_FINITE.of(COMPRESSED, output=name) for name in stage.not_finite)
    if check.max_error is None:
        yield from () if check.has_gates else filter(None, [_beyond_default(record, stage)])
    elif stage.rel_rms is None:
        yield from () if stage.not_finite else [Undecided.LOSS_UNKNOWN.of()]
    elif stage.rel_rms > check.max_error:
        yield Finding.LARGE_ERROR.of(COMPRESSED, rel_rms=stage.rel_rms, limit=check.max_error)
