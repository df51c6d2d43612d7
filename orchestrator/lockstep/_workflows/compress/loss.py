"""Decides whether compressing has cost too much. docs/guides/compress.md gives the limits and their reasons."""

import itertools
import math
from collections.abc import Iterator

from lockstep._base.diagnostics import Diagnostic, Finding, Undecided
from lockstep._check.accuracy import SLACK, missed_gates, score_of, score_text
from lockstep._config.specs import CheckSpec
from lockstep._schema.report import Compression, Stage

BASELINE, COMPRESSED = "baseline", "compressed"
# TorchWrapper adds this stage if the user has trained the model further.
TRAINED = "trained"
# This is in points of top-1, or a share of the baseline's value of a user's metric.
_MOST_DROP = 0.05
_MOST_ERROR, _LEAST_AGREEMENT = 0.3, 0.7
# With fewer samples, a few near ties would decide.
_FEWEST_FOR_AGREEMENT = 20


def _beyond_default(record: Compression, stage: Stage) -> Iterator[Diagnostic]:
    metric = record.metric
    if (best := score_of(record.stages[0].accuracy, metric)) is not None:
        limit = _MOST_DROP * abs(best) if metric else _MOST_DROP
        if (score := score_of(stage.accuracy, metric)) is None:
            yield Finding.NO_SCORE.of(COMPRESSED, metric=metric or "top-1")
        elif best - score > limit + SLACK:
            yield Finding.DEFAULT_DROP.of(
                COMPRESSED,
                metric=metric or "top-1",
                score=score_text(score, metric),
                best=score_text(best, metric),
                limit=f"{_MOST_DROP:.0%}" if metric else f"{100 * _MOST_DROP:g} points",
            )
        return
    # The user's own training may be meant to leave the baseline, and only labels can tell whether it did harm.
    untrained = [before for before, after in itertools.pairwise(record.stages) if after.name == TRAINED]
    stage = min([stage, *untrained[:1]], key=lambda one: math.inf if one.rel_rms is None else one.rel_rms)
    accuracy = stage.accuracy
    agreement = accuracy.agreement if accuracy and accuracy.samples >= _FEWEST_FOR_AGREEMENT else None
    if agreement is not None and agreement < _LEAST_AGREEMENT:
        yield Finding.DEFAULT_AGREEMENT.of(COMPRESSED, share=agreement, limit=_LEAST_AGREEMENT)
    elif stage.rel_rms is not None and stage.rel_rms > _MOST_ERROR:
        yield Finding.DEFAULT_ERROR.of(COMPRESSED, rel_rms=stage.rel_rms, limit=_MOST_ERROR)
    elif agreement is None and stage.rel_rms is None and not stage.not_finite:
        yield Undecided.LOSS_UNKNOWN.of()


def loss_of(record: Compression, stage: Stage, check: CheckSpec) -> Iterator[Diagnostic]:
    """Judges a stage by the user's limits, or by the default ones if there is none."""
    accuracies = {BASELINE: record.stages[0].accuracy, COMPRESSED: stage.accuracy}
    yield from missed_gates(accuracies, BASELINE, [COMPRESSED], check, record.metric)
    yield from (Finding.NOT_FINITE.of(COMPRESSED, output=name) for name in stage.not_finite)
    if check.max_error is None:
        yield from () if check.has_gates else _beyond_default(record, stage)
    elif stage.rel_rms is None:
        yield from () if stage.not_finite else [Undecided.LOSS_UNKNOWN.of()]
    elif stage.rel_rms > check.max_error:
        yield Finding.LARGE_ERROR.of(COMPRESSED, rel_rms=stage.rel_rms, limit=check.max_error)
