"""Compares the outputs of a case's backends, and says what that shows."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from lockstep._base.diagnostics import Caution, Diagnostic, Note
from lockstep._check.answers import Answer, ExtraRuns, OutputVerdict
from lockstep._check.description import describe_outputs, record_noise
from lockstep._check.doubts import doubts_of_outputs, doubts_of_pair, remarks_on_layers, with_judged_scores
from lockstep._check.groups import agreeing_groups, mismatches
from lockstep._check.pairs import PairChecker
from lockstep._check.precision_loss import beyond_default, loss_of
from lockstep._check.sides import CheckLayers, Sides, Verdicts
from lockstep._check.steadiness import unsteady
from lockstep._engines.discovery import family_of
from lockstep._schema.outputs import Accuracy, LayerCheck, Loss, Noise, Output, Pair
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Array


@dataclass(frozen=True)
class Candidate:
    """Holds one backend's outputs. Those from before a failure still count, and a mismatch in them is a finding."""

    label: str
    answers: list[Answer]
    has_finished: bool = True
    # This is set if its options make it compute more coarsely than the model says.
    precision: str = ""
    engine: str = ""
    accuracy: Accuracy | None = None
    # It runs the model in its engine's own format.
    runs_natively: bool = False


@dataclass(frozen=True)
class Split:
    """Holds one output on which a pair of backends differs, as each backend gave it."""

    pair: tuple[str, str]
    output: str
    input_set: int
    outputs: Mapping[str, Array]


@dataclass(frozen=True)
class CrossCheck:
    diagnostics: list[Diagnostic]
    pairs: list[Pair]
    # These are keyed by label: whether a backend agrees with the reference, its outputs, and the notes on those.
    agrees: Mapping[str, bool | None]
    outputs: Mapping[str, list[Output]]
    notes: Mapping[str, list[Diagnostic]]
    noise: list[Noise]
    # These are keyed by label too.
    layers: Mapping[str, LayerCheck]
    losses: Mapping[str, Loss]
    # After a mismatch, these are the groups of backends that agree, that of the most engines first.
    groups: Sequence[Sequence[str]] = ()
    split: Split | None = None


def reference_label(workload: Workload, labels: Sequence[str]) -> str:
    """Returns the first backend's label or, if outputs are expected, a label for those that no backend has."""
    names = (f"expected{' outputs' * count}" for count in itertools.count())
    return next(name for name in names if name not in labels) if workload.expected else labels[0]


def _pair(
    labels: tuple[str, str], verdicts: Mapping[str, OutputVerdict], inside: Sequence[str], said: Sequence[Diagnostic]
) -> Pair:
    """`inside` are the differences that the outputs alone do not show, and `said` are the pair's diagnostics."""
    found = {name: verdict.comparison for name, verdict in verdicts.items()}
    differences = [f"output {name!r}: {one.difference}" for name, one in found.items() if one.difference]
    # Only the first four are shown, and the node must be among them.
    differences = [*differences[:3], *inside, *differences[3:]]
    error = max((one.rel_rms for one in found.values() if one.rel_rms is not None), default=None)
    severities = {one.severity for one in said}
    has_evidence = not all(verdict.untelling for verdict in verdicts.values())
    agrees = (
        False
        if differences or "finding" in severities
        else True
        if has_evidence and "undecided" not in severities
        else None
    )
    return Pair(labels=labels, agrees=agrees, rel_rms=error, differences=differences)


def _split(answers: Mapping[str, list[Answer]], verdicts: Verdicts) -> Split | None:
    """Returns the first output on which a pair differs in its values."""
    for pair, by_output in verdicts.items():
        for name, verdict in by_output.items():
            index = verdict.input_set
            own = {label: [x.outputs for x in given if x.input_set == index] for label, given in answers.items()}
            outputs = {label: found[-1][name] for label, found in own.items() if found and name in found[-1]}
            outputs |= {x: y.outputs[name] for x, y in zip(pair, verdict.answers, strict=False) if name in y.outputs}
            if verdict.comparison.difference and outputs.keys() >= {*pair}:
                return Split(pair, name, index, outputs)
    return None


def _is_ruled_out(pair: tuple[str, str], verdicts: Verdicts, reference: str) -> bool:
    """Says whether both have passed, against the reference, the very checks that they fail against each other."""
    return all(
        (own := verdicts.get((reference, label), {}).get(name)) is not None
        and own.tolerance <= verdict.tolerance
        and verdict.input_set in own.compared
        and not own.is_only_measured
        for name, verdict in verdicts[pair].items()
        if verdict.comparison.difference
        for label in pair
    )


def _notes(label: str, verdicts: Mapping[str, OutputVerdict]) -> list[Diagnostic]:
    remarks = {name: verdict.ruling.remark for name, verdict in verdicts.items()}
    return [replace(x, backends=[label], output=name) for name, x in remarks.items() if x and x.severity == "note"]


def _once(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Keeps the first of those that say the same of the same backends and output."""
    found: dict[object, Diagnostic] = {}
    for one in diagnostics:
        found.setdefault((one.kind, tuple(one.backends), one.output), one)
    return [*found.values()]


def _described(
    workload: Workload,
    answers: Mapping[str, list[Answer]],
    label: str,
    own: Mapping[str, OutputVerdict] | None,
    checker: PairChecker,
) -> list[Output]:
    """`own` compares the backend with the reference, and is None for the reference itself."""
    if own is None:
        own = checker.check({label: [one for one in answers[label] if one.input_set == 0][:1]}, label, label)
    return describe_outputs(label, answers[label], own, workload, checker)


def cross_check(
    workload: Workload,
    candidates: Sequence[Candidate],
    extra: ExtraRuns | None = None,
    check_layers: CheckLayers | None = None,
    *,
    records_noise: bool = False,
) -> CrossCheck:
    """Compares every pair. Without `extra` runs, the tolerance alone decides."""
    extra = extra or ExtraRuns()
    reference = reference_label(workload, [candidate.label for candidate in candidates])
    answers = {reference: [Answer(*one) for one in enumerate(workload.expected)]} if workload.expected else {}
    answers |= {candidate.label: candidate.answers for candidate in candidates if candidate.answers}
    engines = {candidate.label: candidate.engine for candidate in candidates}
    expected = reference if workload.expected else None
    precisions = {candidate.label: candidate.precision for candidate in candidates}
    accuracy = {candidate.label: candidate.accuracy for candidate in candidates}
    checker = PairChecker(workload, extra, precisions, engines=engines, expected=expected)
    verdicts: Verdicts = {
        (x, other): checker.check(answers, other, x) for x, other in itertools.combinations(answers, 2)
    }
    sides = Sides(workload, answers, precisions, engines, verdicts, extra, check_layers)
    verdicts = with_judged_scores(verdicts, sides)
    inside = {labels: sides.differences(labels) for labels in verdicts}
    said = {labels: [*doubts_of_pair(workload, labels, verdicts, sides)] for labels in verdicts}
    for labels, found in verdicts.items():
        said[labels] += filter(None, [beyond_default(labels, found, sides, accuracy, workload.spec.check)])
    pairs = {labels: _pair(labels, found, inside[labels], said[labels]) for labels, found in verdicts.items()}
    has_reference = bool(workload.expected) or candidates[0].has_finished
    with_reference = {other: pair for (one, other), pair in pairs.items() if has_reference and one == reference}

    agrees, outputs, notes, losses = {}, {}, {}, {}
    for label in (candidate.label for candidate in candidates if candidate.answers):
        own: Mapping[str, OutputVerdict] | None = {}
        if label in with_reference:
            own, agrees[label] = verdicts[reference, label], with_reference[label].agrees
            notes[label] = _notes(label, own)
            if loss := loss_of((reference, label), own, sides):
                losses[label] = loss
        elif with_reference:  # This is the reference itself.
            own = None
            agrees[label] = True if any(pair.agrees is not None for pair in with_reference.values()) else None
        outputs[label] = _described(workload, answers, label, own, checker)
    if records_noise and (main := [one for label, one in answers.items() if label not in workload.other_models]):
        record_noise(workload, main[0], checker)
    noise = checker.noise.measured([workload.model, *workload.folded_models.values()])

    decisive = {labels: found for labels, found in verdicts.items() if labels[0] == reference or not has_reference}
    diagnostics = [*doubts_of_outputs(workload, next(iter(answers.values())), decisive)] if decisive else []
    diagnostics += _once(
        one
        for labels in decisive
        for one in said[labels]
        if one.severity == "finding" or pairs[labels].agrees is not False
    )
    differing = [labels for labels, pair in pairs.items() if pair.agrees is False]
    diagnostics += remarks_on_layers(sides, differing)
    diagnostics += filter(
        None, (unsteady(workload, x.label, x.answers, checker, runs_natively=x.runs_natively) for x in candidates)
    )
    # Two outputs may each be near enough to the reference, and yet be twice as far from each other.
    decisive |= {x: verdicts[x] for x in differing if inside[x] or not _is_ruled_out(x, verdicts, reference)}
    split, groups = None, []
    if any(labels in decisive for labels in differing):
        families = {label: family_of(engine) for label, engine in engines.items()}
        groups = agreeing_groups([*answers], {frozenset(x) for x in pairs if x not in differing}, families)
        diagnostics = mismatches(groups, expected) + diagnostics
        split = _split(answers, decisive)
    else:
        diagnostics += [Caution.OTHERS_DIFFER.of(*labels) for labels in differing]
    if not pairs:
        diagnostics.append(Note.NOTHING_TO_COMPARE.of())
    elif workload.spec.check.quick and workload.spec.check.needs_evidence:
        diagnostics.append(Note.QUICK.of())
    layers = {label: found.record for label, found in sides.layers.items()}
    return CrossCheck(diagnostics, [*pairs.values()], agrees, outputs, notes, noise, layers, losses, groups, split)
