"""Compares the outputs of a case's backends, and says what that shows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lockstep._base.diagnostics import Caution, Diagnostic, Note
from lockstep._check.description import describe_outputs, record_noise
from lockstep._check.doubts import Verdicts, doubts
from lockstep._check.groups import agreeing_groups, mismatches
from lockstep._check.pairs import Answer, ExtraRuns, OutputVerdict, PairChecker
from lockstep._engines.discovery import family_of
from lockstep._schema.report import Noise, Output, Pair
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


@dataclass(frozen=True)
class Split:
    """Holds one output on which a pair of backends differs, as each backend gave it."""

    pair: tuple[str, str]
    output: str
    input_set: int
    outputs: Mapping[str, Array]
    # These are the groups of backends that agree, that of the most engines first.
    groups: Sequence[Sequence[str]]


@dataclass(frozen=True)
class CrossCheck:
    diagnostics: list[Diagnostic]
    pairs: list[Pair]
    # These are keyed by label: whether a backend agrees with the reference, its outputs, and the notes on those.
    agrees: Mapping[str, bool | None]
    outputs: Mapping[str, list[Output]]
    notes: Mapping[str, list[Diagnostic]]
    noise: list[Noise]
    split: Split | None = None


def reference_label(workload: Workload, labels: Sequence[str]) -> str:
    """Returns the first backend's label or, if outputs are expected, a label for those that no backend has."""
    names = (f"expected{' outputs' * count}" for count in itertools.count())
    return next(name for name in names if name not in labels) if workload.expected else labels[0]


def _pair(labels: tuple[str, str], verdicts: Mapping[str, OutputVerdict]) -> Pair:
    found = {name: verdict.comparison for name, verdict in verdicts.items()}
    differences = [f"output {name!r}: {one.difference}" for name, one in found.items() if one.difference]
    error = max((one.rel_rms for one in found.values() if one.rel_rms is not None), default=None)
    has_evidence = not all(verdict.untelling for verdict in verdicts.values())
    is_open = any(x.ruling.remark and x.ruling.remark.severity == "undecided" for x in verdicts.values())
    agrees = False if differences else True if has_evidence and not is_open else None
    return Pair(labels=labels, agrees=agrees, rel_rms=error, differences=differences)


def _split(answers: Mapping[str, list[Answer]], verdicts: Verdicts, groups: list[list[str]]) -> Split | None:
    """Returns the first output on which a pair differs in its values."""
    for pair, by_output in verdicts.items():
        for name, verdict in by_output.items():
            index = verdict.input_set
            own = {label: [x.outputs for x in given if x.input_set == index] for label, given in answers.items()}
            outputs = {label: found[-1][name] for label, found in own.items() if found and name in found[-1]}
            outputs |= {x: y.outputs[name] for x, y in zip(pair, verdict.answers, strict=False) if name in y.outputs}
            if verdict.comparison.difference and outputs.keys() >= {*pair}:
                return Split(pair, name, index, outputs, groups)
    return None


def _is_ruled_out(pair: tuple[str, str], verdicts: Verdicts, reference: str) -> bool:
    """Says whether both have passed, against the reference, the very checks that they fail against each other."""
    return all(
        (own := verdicts.get((reference, label), {}).get(name)) is not None
        and own.tolerance <= verdict.tolerance
        and (verdict.input_set, verdict.is_of_scores) in own.compared
        for name, verdict in verdicts[pair].items()
        if verdict.comparison.difference
        for label in pair
    )


def _notes(label: str, verdicts: Mapping[str, OutputVerdict]) -> list[Diagnostic]:
    remarks = {name: verdict.ruling.remark for name, verdict in verdicts.items()}
    return [replace(x, backends=[label], output=name) for name, x in remarks.items() if x and x.severity == "note"]


def cross_check(
    workload: Workload, candidates: Sequence[Candidate], extra: ExtraRuns | None = None, *, records_noise: bool = False
) -> CrossCheck:
    """Compares every pair. Without `extra` runs, the tolerance alone decides."""
    reference = reference_label(workload, [candidate.label for candidate in candidates])
    answers = {reference: [Answer(*one) for one in enumerate(workload.expected)]} if workload.expected else {}
    answers |= {candidate.label: candidate.answers for candidate in candidates if candidate.answers}
    engines = {candidate.label: candidate.engine for candidate in candidates}
    expected = reference if workload.expected else None
    precisions = {candidate.label: candidate.precision for candidate in candidates}
    checker = PairChecker(workload, extra, precisions, engines=engines, expected=expected)
    verdicts = {(one, other): checker.check(answers, other, one) for one, other in itertools.combinations(answers, 2)}
    pairs = {labels: _pair(labels, by_output) for labels, by_output in verdicts.items()}
    has_reference = bool(workload.expected) or candidates[0].has_finished
    with_reference = {other: pair for (one, other), pair in pairs.items() if has_reference and one == reference}

    agrees, outputs, notes = {}, {}, {}
    for label in (candidate.label for candidate in candidates if candidate.answers):
        own: Mapping[str, OutputVerdict] = {}
        if label in with_reference:
            own, agrees[label] = verdicts[reference, label], with_reference[label].agrees
            notes[label] = _notes(label, own)
        elif with_reference:  # This is the reference itself.
            own = checker.check({label: [one for one in answers[label] if one.input_set == 0][:1]}, label, label)
            agrees[label] = True if any(pair.agrees is not None for pair in with_reference.values()) else None
        outputs[label] = describe_outputs(label, answers[label], own, workload, checker)
    if records_noise and (main := [one for label, one in answers.items() if label not in workload.other_models]):
        record_noise(workload, main[0], checker)
    noise = checker.noise.measured([workload.model, *workload.folded_models.values()])

    decisive = {labels: found for labels, found in verdicts.items() if labels[0] == reference or not has_reference}
    diagnostics = [*doubts(workload, next(iter(answers.values())), decisive)] if decisive else []
    differing = [labels for labels, pair in pairs.items() if pair.agrees is False]
    # Two outputs may each be near enough to the reference, and yet be twice as far from each other.
    decisive |= {x: verdicts[x] for x in differing if x not in decisive and not _is_ruled_out(x, verdicts, reference)}
    split = None
    if any(labels in decisive for labels in differing):
        families = {label: family_of(engine) for label, engine in engines.items()}
        groups = agreeing_groups([*answers], {frozenset(x) for x in pairs if x not in differing}, families)
        diagnostics = mismatches(groups, expected) + diagnostics
        split = _split(answers, decisive, groups)
    else:
        diagnostics += [Caution.OTHERS_DIFFER.of(*labels) for labels in differing]
    if not pairs:
        diagnostics.append(Note.NOTHING_TO_COMPARE.of())
    return CrossCheck(diagnostics, [*pairs.values()], agrees, outputs, notes, noise, split)
