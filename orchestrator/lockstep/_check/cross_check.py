"""From the contenders' outputs to a case's verdict."""

import itertools
from collections.abc import Mapping, Sequence

from lockstep._base.cache import scratch_folder
from lockstep._base.text import listed
from lockstep._check.compare import proves_nothing, rms
from lockstep._check.fingerprint import take_fingerprint
from lockstep._check.groups import agreeing_groups, describe_split
from lockstep._check.pairs import Answer, OutputVerdict, PairChecker
from lockstep._check.ties import exposing, ranking_behind
from lockstep._runner.backend_run import BackendRun
from lockstep._schema.report import Case, Output, Pair
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Array, array_sha256


class _Prober:
    """Runs the model again with an inner tensor as an output. It is needed only when indices differ."""

    def __init__(self, workload: Workload, contenders: Sequence[BackendRun]) -> None:
        self._workload = workload
        self._contenders = [contender for contender in contenders if contender.is_running]
        self._known: dict[tuple[str, int], Array | None] = {}

    def __call__(self, tensor: str, input_set: int) -> Array | None:
        if tensor in self._workload.input_sets[input_set]:
            return self._workload.input_sets[input_set][tensor]
        if (tensor, input_set) not in self._known:
            with scratch_folder() as folder:
                model = exposing(self._workload.model, tensor, folder)
                attempts = (contender.probe(model, tensor, input_set) for contender in self._contenders)
                self._known[tensor, input_set] = next((values for values in attempts if values is not None), None)
        return self._known[tensor, input_set]


def _describe_outputs(
    contender: BackendRun, verdicts: Mapping[str, OutputVerdict], workload: Workload, checker: PairChecker
) -> list[Output]:
    # The first answer to each input set.
    answers = {answer.input_set: answer.outputs for answer in reversed(contender.answers)}
    described = []
    for name, array in answers[0].items():
        output = Output(name=name, shape=list(array.shape), dtype=array.dtype.name, rms=rms(array))
        output.sha256, output.random = array_sha256(array), name in workload.model.graph.random_tensors
        output.ranking = ranking_behind(workload.model, name) is not None
        output.own_tolerance, _ = checker.tolerance(name, contender.label)
        output.fingerprints = [
            take_fingerprint(answers[index][name], unordered=name in workload.spec.unordered)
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
    differences = [
        f"output {name!r}: {v.comparison.difference}" for name, v in verdicts.items() if v.comparison.difference
    ]
    errors = [v.comparison.rel_rms for v in verdicts.values() if v.comparison.rel_rms is not None]
    return Pair(
        labels=labels,
        agrees=not differences if any(verdict.checked for verdict in verdicts.values()) else None,
        rel_rms=max(errors, default=None),
        differences=differences,
    )


def _weak_evidence(answers: Sequence[Answer], workload: Workload) -> list[str]:
    warnings = []
    for name in answers[0].outputs:
        reasons = [proves_nothing(answer.outputs[name]) for answer in answers]
        if name in workload.model.graph.random_tensors:
            warnings.append(f"output {name!r} is random, so its values were not checked")
        elif all(reasons):
            warnings.append(f"output {name!r} is {reasons[0]}, so agreeing on it proves little: try other --inputs")
    return warnings


def using_tf32(contenders: Sequence[BackendRun]) -> list[str]:
    return [contender.label for contender in contenders if contender.result.options.get("tf32") == "true"]


def cross_check(case: Case, workload: Workload, contenders: Sequence[BackendRun]) -> None:
    """Fills in the case's agreement, verdict and summary, and each result's outputs."""
    assert case.reference
    answers = {case.reference: [Answer(*one) for one in enumerate(workload.expected)]} if workload.expected else {}
    # Outputs that came before a crash still count: a mismatch in them is a finding.
    answers |= {contender.label: contender.answers for contender in contenders if contender.answers}
    checker = PairChecker(workload, _Prober(workload, contenders), using_tf32(contenders))
    verdicts = {(one, other): checker.check(answers, other, one) for one, other in itertools.combinations(answers, 2)}
    case.agreement = [_pair(labels, by_output) for labels, by_output in verdicts.items()]
    has_reference = bool(workload.expected) or contenders[0].is_running
    with_reference = {pair.labels[1]: pair for pair in case.agreement if pair.labels[0] == case.reference}

    for contender in contenders:
        if not contender.answers:
            continue
        label, own = contender.label, {}
        if has_reference and label in with_reference:
            own, contender.result.agrees = verdicts[case.reference, label], with_reference[label].agrees
        elif has_reference and with_reference:  # the reference itself
            first_runs = {label: [a for a in contender.answers if a.input_set == 0][:1]}
            own = checker.check(first_runs, label, label)
            contender.result.agrees = True if any(verdict.checked for verdict in own.values()) else None
        contender.result.outputs = _describe_outputs(contender, own, workload, checker)
    if len(answers) > 1:
        case.warnings += _weak_evidence(next(iter(answers.values())), workload)

    deciding = list(with_reference.values()) if has_reference else case.agreement
    failed = [contender.label for contender in contenders if not contender.is_running]
    if any(pair.agrees is False for pair in deciding):
        groups = agreeing_groups(
            list(answers), {frozenset(pair.labels) for pair in case.agreement if pair.agrees is not False}
        )
        case.verdict, case.summary = (
            "mismatch",
            describe_split(groups, case.reference if workload.expected else None),
        )
    elif failed:
        others = "; the others agree" if any(pair.agrees for pair in deciding) else ""
        case.verdict, case.summary = "incomplete", f"no result from {listed(failed)}{others}"
    elif any(pair.agrees for pair in deciding):
        case.verdict, case.summary = "agree", f"{listed(list(answers))} agree"
    else:
        case.verdict, case.summary = (
            "unchecked",
            "every output is random" if deciding else "there is nothing to compare with",
        )
    if case.verdict != "mismatch":
        split = [pair for pair in case.agreement if pair.agrees is False]
        case.warnings += [
            f"{listed(list(pair.labels))} agree with the reference, but not with each other" for pair in split
        ]
