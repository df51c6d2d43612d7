"""Says where outputs show no difference, and yet leave room for doubt."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lockstep._base.diagnostics import Caution, Diagnostic, Undecided
from lockstep._check.blocks import blocks
from lockstep._check.pairs import RANDOM, Answer, OutputVerdict
from lockstep._workload.workload import Workload
from lockstep_proto._tensors import Array

# These are keyed by the pair of labels, and then by output.
Verdicts = Mapping[tuple[str, str], Mapping[str, OutputVerdict]]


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
        if noises := [verdict.large_noise for verdict in found if verdict.large_noise is not None]:
            yield Caution.LARGE_NOISE.of(output=name, noise=max(noises), is_generated=is_generated)


def _without_evidence(verdicts: Verdicts) -> Iterator[Diagnostic]:
    labels, reasons = dict[str, None](), dict[str | None, None]()
    for pair, by_output in verdicts.items():
        if all(verdict.untelling for verdict in by_output.values()):
            labels |= dict.fromkeys(pair)
            reasons |= dict.fromkeys(verdict.untelling for verdict in by_output.values())
    if labels:
        yield Undecided.NO_EVIDENCE.of(*labels, reasons=[*reasons])


def doubts(workload: Workload, answers: Sequence[Answer], verdicts: Verdicts) -> Iterator[Diagnostic]:
    """Yields the warnings, and what is left undecided. `answers` are the reference's."""
    if workload.spec.check.needs_evidence:
        yield from _without_evidence(verdicts)
        yield from _weak_evidence(workload, answers, verdicts)
    for labels, by_output in verdicts.items():
        for name, verdict in by_output.items():
            if (remark := verdict.ruling.remark) and remark.severity != "note":
                yield replace(remark, backends=[*labels], output=name)
