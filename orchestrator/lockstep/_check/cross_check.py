"""Compares the outputs of a case's backends, and gives the verdict."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lockstep._base.text import listed
from lockstep._check.compare import proves_nothing, rms
from lockstep._check.fingerprint import take_fingerprint
from lockstep._check.groups import agreeing_groups, describe_split
from lockstep._check.pairs import Answer, OutputVerdict, PairChecker, Probe
from lockstep._check.ties import ranking_behind
from lockstep._schema.report import CaseVerdict, Output, Pair
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import array_sha256


@dataclass(frozen=True)
class Candidate:
    """Holds one backend's outputs. Those from before a failure still count, and a mismatch in them is a finding."""

    label: str
    answers: list[Answer]
    has_finished: bool = True
    uses_tf32: bool = False


@dataclass(frozen=True)
class CrossCheck:
    verdict: CaseVerdict
    summary: str
    pairs: list[Pair]
    warnings: list[str]
    # These are keyed by label: whether a backend agrees with the reference, and what its outputs are like.
    agrees: Mapping[str, bool | None]
    outputs: Mapping[str, list[Output]]


def reference_label(workload: Workload, labels: Sequence[str]) -> str:
    """Returns the first backend's label or, if outputs are expected, a label for those that no backend has."""
    names = (f"expected{' outputs' * count}" for count in itertools.count())
    return next(name for name in names if name not in labels) if workload.expected else labels[0]


def _describe_outputs(
    candidate: Candidate, verdicts: Mapping[str, OutputVerdict], workload: Workload, checker: PairChecker
) -> list[Output]:
    # The first answer to each input set is described.
    answers, described = {answer.input_set: answer.outputs for answer in reversed(candidate.answers)}, []
    for name, array in answers[0].items():
        output = Output(name=name, shape=list(array.shape), dtype=array.dtype.name, rms=rms(array))
        output.sha256, output.random = array_sha256(array), name in workload.model.graph.random_tensors
        output.ranking = ranking_behind(workload.model, name) is not None
        output.own_tolerance, _ = checker.tolerance(name, candidate.label)
        output.fingerprints = [
            take_fingerprint(answers[index][name], unordered=name in workload.spec.check.unordered)
            for index in sorted(answers)
            if not output.random
        ]
        if verdict := verdicts.get(name):
            found = verdict.comparison
            output.rel_rms, output.max_abs, output.cosine = found.rel_rms, found.max_abs, found.cosine
            output.tolerance, output.tolerance_reason = verdict.tolerance, verdict.tolerance_reason
            output.difference, output.note = found.difference, verdict.note
        described.append(output)
    return described


def _pair(labels: tuple[str, str], verdicts: Mapping[str, OutputVerdict]) -> Pair:
    found = {name: verdict.comparison for name, verdict in verdicts.items()}
    differences = [f"output {name!r}: {one.difference}" for name, one in found.items() if one.difference]
    error = max((one.rel_rms for one in found.values() if one.rel_rms is not None), default=None)
    agrees = not differences if any(verdict.checked for verdict in verdicts.values()) else None
    return Pair(labels=labels, agrees=agrees, rel_rms=error, differences=differences)


def _weak_evidence(answers: Sequence[Answer], workload: Workload) -> list[str]:
    warnings = []
    for name in answers[0].outputs:
        reasons = [proves_nothing(answer.outputs[name]) for answer in answers]
        if name in workload.model.graph.random_tensors:
            warnings.append(f"output {name!r} is random, so its values were not checked")
        elif all(reasons):
            warnings.append(f"output {name!r} is {reasons[0]}, so agreeing on it proves little: try other --inputs")
    return warnings


def _without_mismatch(deciding: Sequence[Pair], labels: list[str], failed: list[str]) -> tuple[CaseVerdict, str]:
    any_agree = any(pair.agrees for pair in deciding)
    if failed:
        return "incomplete", f"no result from {listed(failed)}{'; the others agree' if any_agree else ''}"
    if any_agree:
        return "agree", f"{listed(labels)} agree"
    return "unchecked", "every output is random" if deciding else "there is nothing to compare with"


def cross_check(workload: Workload, candidates: Sequence[Candidate], probe: Probe = lambda *_: None) -> CrossCheck:
    """Compares every pair. `probe` gives the values behind indices, which tell a tie from a fault."""
    reference = reference_label(workload, [candidate.label for candidate in candidates])
    answers = {reference: [Answer(*one) for one in enumerate(workload.expected)]} if workload.expected else {}
    answers |= {candidate.label: candidate.answers for candidate in candidates if candidate.answers}
    checker = PairChecker(workload, probe, [candidate.label for candidate in candidates if candidate.uses_tf32])
    verdicts = {(one, other): checker.check(answers, other, one) for one, other in itertools.combinations(answers, 2)}
    pairs = [_pair(labels, by_output) for labels, by_output in verdicts.items()]
    has_reference = bool(workload.expected) or candidates[0].has_finished
    with_reference = {pair.labels[1]: pair for pair in pairs if has_reference and pair.labels[0] == reference}

    agrees, outputs = {}, {}
    for candidate in (candidate for candidate in candidates if candidate.answers):
        label, own = candidate.label, {}
        if label in with_reference:
            own, agrees[label] = verdicts[reference, label], with_reference[label].agrees
        elif with_reference:  # This is the reference itself.
            own = checker.check({label: [one for one in candidate.answers if one.input_set == 0][:1]}, label, label)
            agrees[label] = True if any(verdict.checked for verdict in own.values()) else None
        outputs[label] = _describe_outputs(candidate, own, workload, checker)
    warnings = _weak_evidence(next(iter(answers.values())), workload) if len(answers) > 1 else []

    deciding = [*with_reference.values()] if has_reference else pairs
    if any(pair.agrees is False for pair in deciding):
        groups = agreeing_groups([*answers], {frozenset(pair.labels) for pair in pairs if pair.agrees is not False})
        summary = describe_split(groups, reference if workload.expected else None)
        return CrossCheck("mismatch", summary, pairs, warnings, agrees, outputs)
    split = (listed([*pair.labels]) for pair in pairs if pair.agrees is False)
    warnings += [f"{labels} agree with the reference, but not with each other" for labels in split]
    failed = [candidate.label for candidate in candidates if not candidate.has_finished]
    return CrossCheck(*_without_mismatch(deciding, [*answers], failed), pairs, warnings, agrees, outputs)
