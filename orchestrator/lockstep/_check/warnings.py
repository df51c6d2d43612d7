"""Warns where outputs agree and yet leave room for doubt."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lockstep._base.text import listed
from lockstep._check.blocks import blocks
from lockstep._check.compare import proves_nothing
from lockstep._check.pairs import Answer, OutputVerdict, PairChecker
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Array

# These are keyed by the pair of labels, and then by output.
Verdicts = Mapping[tuple[str, str], Mapping[str, OutputVerdict]]


def _has_nan(array: Array) -> bool:
    is_float = array.dtype.kind == "f" and array.size > 0
    return is_float and any(np.isnan(block).any() for _, [block] in blocks(np.atleast_1d(array)))


def weak_evidence(
    workload: Workload, answers: Sequence[Answer], verdicts: Verdicts, checker: PairChecker
) -> Iterator[str]:
    """Yields a warning for each output on which agreement shows little. `answers` are the reference's."""
    is_generated = not workload.spec.inputs.sources
    for name in answers[0].outputs:
        found = [by_output[name] for by_output in verdicts.values() if name in by_output]
        reasons = [proves_nothing(answer.outputs[name]) for answer in answers]
        usual = (answer.outputs[name] for answer in answers if answer.input_set != workload.wide_set)
        if name in workload.model.graph.random_tensors and not any(verdict.checked for verdict in found):
            yield f"output {name!r} is random, so its values were not checked"
        elif all(reasons):
            yield f"output {name!r} is {reasons[0]}, so agreeing on it proves little: try other --inputs"
        elif is_generated and workload.model.inputs and any(map(_has_nan, usual)):
            yield f"output {name!r} holds NaN, which the generated inputs may have caused: pass --inputs or --rng"
        elif checker.is_behind_softmax(name, answers) and not workload.spec.check.strict:
            yield f"output {name!r} is a saturated softmax, which hides all but the top score: --strict looks behind it"
        if noises := [one.ruling.noise.rel_rms for one in found if one.ruling.proves_little and one.ruling.noise]:
            remedy = "real --inputs, or --labels or --metric" if is_generated else "--labels or --metric"
            yield (
                f"rounding alone moves output {name!r} by {max(noises):.2g}, so a bug could hide in that, "
                f"and agreeing on it proves little: give {remedy}"
            )


def doubts(verdicts: Verdicts, *, is_strict: bool) -> Iterator[str]:
    """Yields a warning for each difference that is within the tolerance and yet no rounding."""
    for labels, by_output in verdicts.items():
        for name, verdict in by_output.items():
            if doubt := verdict.ruling.doubt:
                yield f"{listed([*labels])}, output {name!r}: {doubt}{'' if is_strict else '; --strict fails this'}"
