"""Says where outputs and layers show no difference, and yet leave room for doubt."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lockstep._base.diagnostics import Caution, Diagnostic, Note, Undecided
from lockstep._check.answers import Answer, OutputVerdict
from lockstep._check.blocks import blocks
from lockstep._check.one_output import RANDOM
from lockstep._check.sides import Sides, Verdicts
from lockstep._engines.discovery import plain_engine
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Array

# Layers count as checked if this share of them is.
_ENOUGH_LAYERS = 0.5


def _has_nan(array: Array) -> bool:
    is_float = array.dtype.kind == "f" and array.size > 0
    return is_float and any(np.isnan(block).any() for _, [block] in blocks(np.atleast_1d(array)))


def _weak_evidence(workload: Workload, answers: Sequence[Answer], verdicts: Verdicts) -> Iterator[Diagnostic]:
    is_generated = not workload.spec.inputs.sources
    for name in answers[0].outputs:
        found = [by_output[name] for by_output in verdicts.values() if name in by_output]
        usual = (answer.outputs[name] for answer in answers if answer.input_set not in workload.extra_sets)
        if reason := next((verdict.untelling for verdict in found if verdict.untelling), None):
            kind = Caution.RANDOM_OUTPUT if reason == RANDOM else Caution.UNTELLING_OUTPUT
            yield kind.of(output=name, reason=reason)
        elif is_generated and workload.model.inputs and any(map(_has_nan, usual)):
            yield Caution.NAN_FROM_INPUTS.of(output=name)


def _without_evidence(verdicts: Verdicts) -> Iterator[Diagnostic]:
    labels, reasons = dict[str, None](), dict[str | None, None]()
    for pair, by_output in verdicts.items():
        if all(verdict.untelling for verdict in by_output.values()):
            labels |= dict.fromkeys(pair)
            reasons |= dict.fromkeys(verdict.untelling for verdict in by_output.values())
    if labels:
        yield Undecided.NO_EVIDENCE.of(*labels, reasons=[*reasons])


def _why_unchecked(sides: Sides, labels: Sequence[str]) -> str:
    record = sides.layers_of(labels[0]).record
    if record.faults:
        return f"node {record.faults[0].node!r} fails its check"
    return record.skipped or f"only {record.checked} of {record.layers} layers could be told apart"


def _hidden_by_noise(
    workload: Workload, pair: tuple[str, str], verdicts: Verdicts, sides: Sides
) -> Iterator[Diagnostic]:
    """A bug could hide in the rounding of a noisy output, unless the layers were checked."""
    check, by_output = workload.spec.check, verdicts[pair]
    noises = {name: noise for name in by_output if sides.hiding(pair, name) and (noise := sides.noise_in(pair, name))}
    proves_nothing = all(name in noises or verdict.untelling for name, verdict in by_output.items())
    for name, noise in noises.items():
        shares = {label: sides.layers_of(label).share for label in sides.hiding(pair, name)}
        blind = [label for label, share in shares.items() if share < _ENOUGH_LAYERS]
        # With --quick or a gate on accuracy, the user has said what counts.
        if blind and proves_nothing and not (check.quick or check.has_gates):
            yield Undecided.TOO_NOISY.of(*blind, output=name, noise=noise, reason=_why_unchecked(sides, blind))
        elif not all(sides.layers_of(label).leaves_no_doubt for label in shares):
            yield Caution.LARGE_NOISE.of(output=name, noise=noise, is_generated=not workload.spec.inputs.sources)


def _hidden_scores(workload: Workload, pair: tuple[str, str], verdicts: Verdicts, sides: Sides) -> Iterator[Diagnostic]:
    """A saturated output hides the scores that go into it, unless the layer check has judged those."""
    for name, verdict in verdicts[pair].items():
        labels = sides.hiding(pair, name) if verdict.saturated and verdict.untelling != RANDOM else []
        if not all(sides.layers_of(label).has_scores for label in labels):
            # Each of these says that the output itself is what counts.
            is_waived = verdict.tolerance_reason == "given" or len(labels) == 1 or workload.spec.check.quick
            kind = Caution.SCORES_NOT_COMPARED if is_waived else Undecided.HIDDEN_SCORES
            yield kind.of(*pair, output=name, operator=verdict.saturated)


def doubts_of_pair(workload: Workload, pair: tuple[str, str], verdicts: Verdicts, sides: Sides) -> Iterator[Diagnostic]:
    if workload.spec.check.needs_evidence:
        yield from _hidden_by_noise(workload, pair, verdicts, sides)
    yield from _hidden_scores(workload, pair, verdicts, sides)
    for name, verdict in verdicts[pair].items():
        if (remark := verdict.ruling.remark) and remark.severity != "note":
            yield replace(remark, backends=[*pair], output=name)


def doubts_of_outputs(workload: Workload, answers: Sequence[Answer], verdicts: Verdicts) -> Iterator[Diagnostic]:
    """Yields what follows from outputs that prove nothing. `answers` are the reference's."""
    if workload.spec.check.needs_evidence:
        yield from _without_evidence(verdicts)
        yield from _weak_evidence(workload, answers, verdicts)


def with_judged_scores(verdicts: Verdicts, sides: Sides) -> Verdicts:
    """Lets a saturated output that is constant count as evidence, if the scores behind it were judged."""

    def updated(pair: tuple[str, str], verdict: OutputVerdict) -> OutputVerdict:
        is_judged = verdict.saturated and all(
            sides.layers_of(label).has_scores for label in pair if label in sides.layers
        )
        return (
            replace(verdict, untelling=None)
            if is_judged and sides.layers and verdict.untelling == "constant"
            else verdict
        )

    return {pair: {name: updated(pair, x) for name, x in found.items()} for pair, found in verdicts.items()}


def remarks_on_layers(sides: Sides, differing: Sequence[tuple[str, str]]) -> Iterator[Diagnostic]:
    """Says how many layers were checked, and where all backends alike are off."""
    counts, reasons, shared = (defaultdict[object, list[str]](list) for _ in range(3))
    for label, found in sides.layers.items():
        record = found.record
        if record.checked:
            counts[record.checked, record.layers, record.of_export].append(label)
        if record.skipped:
            reasons[record.skipped].append(label)
        if record.faults and not any(label in pair for pair in differing):
            shared[record.faults[0].node].append(label)
    for labels in counts.values():
        record = sides.layers[labels[0]].record
        yield Note.LAYERS_CHECKED.of(*labels, checked=record.checked, layers=record.layers, of_export=record.of_export)
    yield from (Note.LAYERS_NOT_CHECKED.of(*labels, reason=reason) for reason, labels in reasons.items())
    for node, labels in shared.items():
        error = sides.layers[labels[0]].record.faults[0].rel_rms
        yield Caution.SHARED_LAYER.of(*labels, node=node, rel_rms=error, engine=plain_engine().name)
