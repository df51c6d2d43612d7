"""Judges what is lost between two backends of different precisions."""

from collections.abc import Mapping

from lockstep._base.diagnostics import Diagnostic, Undecided
from lockstep._check.accuracy import score_of
from lockstep._check.answers import OutputVerdict
from lockstep._check.loss import Lost, change_beyond_default, drop_beyond_default, pooled
from lockstep._check.precisions import ORDER
from lockstep._check.sides import Sides
from lockstep._config.specs import CheckSpec
from lockstep._schema.outputs import Accuracy, Loss


def _largest_error(losses: list[Lost]) -> float | None:
    return max((one.rel_rms for one in losses if one.rel_rms is not None), default=None)


def loss_of(pair: tuple[str, str], verdicts: Mapping[str, OutputVerdict], sides: Sides) -> Loss | None:
    if not (losses := [verdict.loss for verdict in verdicts.values() if verdict.loss]):
        return None
    against, precision = map(sides.precision, pair)
    layers = [*(sides.layers_of(pair[1]).losses or sides.layers_of(pair[0]).losses)]
    return Loss(precision=precision, against=against, rel_rms=_largest_error(losses), layers=layers)


def beyond_default(
    pair: tuple[str, str],
    verdicts: Mapping[str, OutputVerdict],
    sides: Sides,
    accuracy: Mapping[str, Accuracy | None],
    check: CheckSpec,
) -> Diagnostic | None:
    """Applies the default limit on loss, to the outputs for which the user has set none."""
    losses = [one.loss for one in verdicts.values() if one.loss and one.tolerance_reason != "given"]
    if not losses or check.has_gates:
        return None
    finer, coarser = sorted(pair, key=lambda label: ORDER.index(sides.precision(label)))
    metric = check.metric and "metric"
    if (best := score_of(accuracy.get(finer), metric)) is not None:
        return drop_beyond_default(coarser, best, accuracy.get(coarser), metric)
    # A backend's agreement is counted against the first backend.
    agreement = accuracy.get(pair[1]) if pair[0] == next(iter(accuracy), None) else None
    counted, error = pooled(losses), _largest_error(losses)
    if error is None and counted.labels:
        agreement = Accuracy(samples=counted.labels, agreement=counted.equal_labels / counted.labels)
    found = change_beyond_default(coarser, error, agreement, "--tolerance")
    if found and found.severity == "undecided":
        return None if counted.equal_labels == counted.labels else Undecided.FEW_LABELS.of(*pair, count=counted.labels)
    return found
