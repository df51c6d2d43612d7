"""Describes a backend's outputs for the report, with all that a later `compare` needs."""

from collections.abc import Mapping, Sequence

import numpy as np

from lockstep._check.answers import Answer, OutputVerdict
from lockstep._check.compare import has_non_finite, rms
from lockstep._check.evidence import why_untelling
from lockstep._check.fingerprint import take_fingerprint
from lockstep._check.noise_source import RUN_COUNTS
from lockstep._check.one_output import RANDOM
from lockstep._check.pairs import PairChecker
from lockstep._check.rule import NEAR
from lockstep._check.ties import ranking_behind
from lockstep._onnx.precision import precision_of
from lockstep._onnx.work import count_work
from lockstep._schema.outputs import Fingerprint, Output
from lockstep._workload.workload import Workload
from lockstep_proto._spill import LARGE_BYTES
from lockstep_proto._tensors import Array, array_sha256

# Each noisy run of a model with more operations takes seconds, and a mix has many sets. If the noise on the first set
# is below this, right engines stay within the tolerance, and the other sets go without.
_COSTLY_FLOPS, _SMALL_NOISE = 2e10, 3e-4


def _first_answers(answers: Sequence[Answer]) -> dict[int, Mapping[str, Array]]:
    return dict(sorted({answer.input_set: answer.outputs for answer in reversed(answers)}.items()))


def _fingerprint(workload: Workload, checker: PairChecker, name: str, index: int, whole: Array) -> Fingerprint:
    unpadded = checker.unpadded(name, index, whole)
    if index == workload.large_set:
        return Fingerprint(shape=[*whole.shape], sha256=array_sha256(whole), finite=not has_non_finite(unpadded))
    is_unordered = name in workload.spec.check.unordered
    found = take_fingerprint(whole, unordered=is_unordered)
    if unpadded is not whole:
        found.unpadded = take_fingerprint(unpadded, unordered=is_unordered)
    return found


def describe_outputs(
    label: str,
    answers: Sequence[Answer],
    verdicts: Mapping[str, OutputVerdict],
    workload: Workload,
    checker: PairChecker,
) -> list[Output]:
    """Describes the first answer to each input set. `verdicts` compare the outputs with the reference's."""
    by_set, described = _first_answers(answers), []
    for name, array in by_set[0].items():
        verdict = verdicts.get(name)
        output = Output(name=name, shape=list(array.shape), dtype=array.dtype.name, rms=rms(array))
        output.sha256 = array_sha256(array)
        output.random = name in workload.model.graph.random_tensors and not (verdict and verdict.untelling != RANDOM)
        output.ranking = ranking_behind(workload.model, name) is not None
        output.own_tolerance, reason = checker.tolerance(name, label)
        output.tolerance_given = reason == "given"
        output.inexact = precision_of(workload.model_for(label).graph, name) != "exact"
        hidden = checker.saturated_sets(name, label, answers) if workload.spec.check.records_noise else []
        for index, outputs in () if output.random else by_set.items():
            found = _fingerprint(workload, checker, name, index, outputs[name])
            found.saturated = index in hidden
            if found.saturated and (scores := checker.scores(name, index, label)) is not None:
                found.scores = take_fingerprint(scores.astype(np.float32), unordered=False)
            output.fingerprints.append(found)
        if not any(found.scores for found in output.fingerprints):
            compared = {index: outputs[name] for index, outputs in by_set.items() if index != workload.large_set}
            output.untelling = why_untelling(compared)
        if verdict:
            comparison = verdict.comparison
            output.rel_rms, output.max_abs, output.cosine = comparison.rel_rms, comparison.max_abs, comparison.cosine
            output.tolerance, output.tolerance_reason = verdict.tolerance, verdict.tolerance_reason
            output.difference = comparison.difference
            output.noise = verdict.ruling.noise.rel_rms if verdict.ruling.noise else None
        described.append(output)
    return described


def _record_set(workload: Workload, index: int, outputs: Mapping[str, Array], checker: PairChecker) -> bool:
    """Measures the noise on one input set, and says whether it is so small that the tolerance would do alone."""
    model, is_small = workload.model_on(workload.input_sets[index]), True
    for name, array in outputs.items():
        precision = precision_of(model.graph, name)
        if precision != "exact" and array.nbytes < LARGE_BYTES and name not in model.graph.random_tensors:
            is_smooth = precision == "float32" and array.dtype.kind == "f"
            enough = _SMALL_NOISE if _is_costly(workload) else NEAR
            for noise, _ in checker.noise.measurements(model, name, index, checker.unpadded(name, index, array)):
                if is_smooth and noise.rel_rms < enough:
                    break
                if noise.runs > RUN_COUNTS[0]:
                    is_small = False
                    break
    return is_small


def _is_costly(workload: Workload) -> bool:
    work = count_work(workload.model, workload.shapes.by_input)
    return bool(workload.mix) or (work is not None and work.flops > _COSTLY_FLOPS)


def record_noise(workload: Workload, answers: Sequence[Answer], checker: PairChecker) -> None:
    """Measures the noise of every output, as well as a later `compare` may need it."""
    for index, outputs in _first_answers(answers).items():
        if index != workload.large_set and _record_set(workload, index, outputs, checker) and _is_costly(workload):
            return
