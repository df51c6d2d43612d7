"""Compares the outputs of a case's backends, and gives the verdict."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lockstep._base.text import listed
from lockstep._check.compare import rms
from lockstep._check.fingerprint import take_fingerprint
from lockstep._check.groups import agreeing_groups, describe_split
from lockstep._check.noise_source import RUN_COUNTS
from lockstep._check.pairs import Answer, ExtraRuns, OutputVerdict, PairChecker
from lockstep._check.rule import NEAR
from lockstep._check.ties import ranking_behind
from lockstep._check.warnings import Verdicts, doubts, weak_evidence
from lockstep._onnx.precision import precision_of
from lockstep._schema.report import CaseVerdict, Noise, Output, Pair
from lockstep._workload.workload import Workload
from lockstep_proto._spill import LARGE_BYTES
from lockstep_proto._tensors import Array, array_sha256


@dataclass(frozen=True)
class Candidate:
    """Holds one backend's outputs. Those from before a failure still count, and a mismatch in them is a finding."""

    label: str
    answers: list[Answer]
    has_finished: bool = True
    # This is set if its options make it compute more coarsely than the model says.
    precision: str = ""


@dataclass(frozen=True)
class Split:
    """Holds one output on which a pair of backends differs, as each backend gave it."""

    pair: tuple[str, str]
    output: str
    input_set: int
    outputs: Mapping[str, Array]
    # These are the groups of backends that agree, the largest first.
    groups: Sequence[Sequence[str]]


@dataclass(frozen=True)
class CrossCheck:
    verdict: CaseVerdict
    summary: str
    pairs: list[Pair]
    warnings: list[str]
    # These are keyed by label: whether a backend agrees with the reference, and what its outputs are like.
    agrees: Mapping[str, bool | None]
    outputs: Mapping[str, list[Output]]
    noise: list[Noise]
    split: Split | None = None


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
        verdict, output.sha256 = verdicts.get(name), array_sha256(array)
        output.random = name in workload.model.graph.random_tensors and not (verdict and verdict.checked)
        output.ranking = ranking_behind(workload.model, name) is not None
        output.own_tolerance, reason = checker.tolerance(name, candidate.label)
        output.tolerance_given = reason == "given"
        output.inexact = precision_of(workload.model_for(candidate.label).graph, name) != "exact"
        for index in () if output.random else sorted(answers):
            whole, is_unordered = answers[index][name], name in workload.spec.check.unordered
            output.fingerprints.append(take_fingerprint(whole, unordered=is_unordered))
            if (unpadded := checker.unpadded(name, index, whole)) is not whole:
                output.fingerprints[-1].unpadded = take_fingerprint(unpadded, unordered=is_unordered)
        if verdict:
            found = verdict.comparison
            output.rel_rms, output.max_abs, output.cosine = found.rel_rms, found.max_abs, found.cosine
            output.tolerance, output.tolerance_reason = verdict.tolerance, verdict.tolerance_reason
            output.difference, output.note = found.difference, verdict.ruling.note
            output.noise = verdict.ruling.noise.rel_rms if verdict.ruling.noise else None
        described.append(output)
    return described


def _pair(labels: tuple[str, str], verdicts: Mapping[str, OutputVerdict]) -> Pair:
    found = {name: verdict.comparison for name, verdict in verdicts.items()}
    differences = [f"output {name!r}: {one.difference}" for name, one in found.items() if one.difference]
    error = max((one.rel_rms for one in found.values() if one.rel_rms is not None), default=None)
    agrees = not differences if any(verdict.checked for verdict in verdicts.values()) else None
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


def _record_noise(workload: Workload, answers: Sequence[Answer], checker: PairChecker) -> None:
    """Measures the noise of every output, as well as a later `compare` may need it."""
    for answer in {answer.input_set: answer for answer in reversed(answers)}.values():
        for name, array in answer.outputs.items():
            precision = precision_of(workload.model.graph, name)
            if precision != "exact" and array.nbytes < LARGE_BYTES and name not in workload.model.graph.random_tensors:
                like = checker.unpadded(name, answer.input_set, array)
                is_smooth = precision == "float32" and array.dtype.kind == "f"
                for noise, _ in checker.noise.measurements(workload.model, name, answer.input_set, like):
                    if noise.runs > RUN_COUNTS[0] or (is_smooth and noise.rel_rms < NEAR):
                        break


def _without_mismatch(deciding: Sequence[Pair], labels: list[str], failed: list[str]) -> tuple[CaseVerdict, str]:
    any_agree = any(pair.agrees for pair in deciding)
    if failed:
        return "incomplete", f"no result from {listed(failed)}{'; the others agree' if any_agree else ''}"
    if any_agree:
        return "agree", f"{listed(labels)} agree"
    return "unchecked", "every output is random" if deciding else "there is nothing to compare with"


def cross_check(
    workload: Workload, candidates: Sequence[Candidate], extra: ExtraRuns | None = None, *, records_noise: bool = False
) -> CrossCheck:
    """Compares every pair. Without `extra` runs, the tolerance alone decides."""
    reference = reference_label(workload, [candidate.label for candidate in candidates])
    answers = {reference: [Answer(*one) for one in enumerate(workload.expected)]} if workload.expected else {}
    answers |= {candidate.label: candidate.answers for candidate in candidates if candidate.answers}
    checker = PairChecker(workload, extra, {candidate.label: candidate.precision for candidate in candidates})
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
    if records_noise and (main := [one for label, one in answers.items() if label not in workload.other_models]):
        _record_noise(workload, main[0], checker)
    deciding, noise = [*with_reference.values()] if has_reference else pairs, checker.noise.measured(workload.model)
    decisive = {pair.labels: verdicts[pair.labels] for pair in deciding}
    warnings = [*weak_evidence(workload, next(iter(answers.values())), decisive, checker)] if len(answers) > 1 else []
    warnings += doubts(decisive, is_strict=workload.spec.check.strict)
    if any(pair.agrees is False for pair in deciding):
        groups = agreeing_groups([*answers], {frozenset(pair.labels) for pair in pairs if pair.agrees is not False})
        summary = describe_split(groups, reference if workload.expected else None)
        return CrossCheck(
            "mismatch", summary, pairs, warnings, agrees, outputs, noise, _split(answers, decisive, groups)
        )
    split = (listed([*pair.labels]) for pair in pairs if pair.agrees is False)
    warnings += [f"{labels} agree with the reference, but not with each other" for labels in split]
    failed = [candidate.label for candidate in candidates if not candidate.has_finished]
    return CrossCheck(*_without_mismatch(deciding, [*answers], failed), pairs, warnings, agrees, outputs, noise)
