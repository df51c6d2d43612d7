"""Judges what some backends made of one graph."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lockstep._base.errors import BackendFailure
from lockstep._fuzz.oracle import Oracle
from lockstep._fuzz.sample import Sample
from lockstep._schema.fuzzing import FaultKind
from lockstep_proto._tensors import Tensors

Outcome = Tensors | BackendFailure
# Shape inference cannot confirm what the evaluator says of these.
_SHAPED_BY_DATA = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
_PARTICULARS = re.compile(
    r"\([^()]*\)|\[[^][]*\]|\{[^{}]*\}|\S*/\S+|\b(0x[0-9a-f]+|bool(ean)?|double|half|float|[a-z]*_?-?\d+(\.\d+)?(_t)?)\b",
    re.I,
)
_SYMPTOM_CHARACTERS = 140


@dataclass(frozen=True)
class Fault:
    label: str
    kind: FaultKind
    # This stays the same from one graph to the next, and the message does not.
    symptom: str
    message: str
    # This backend runs the graph, and gives what is right or at least something else.
    witness: str = ""
    # This is false if the evaluator agrees with neither.
    is_sided: bool = True


def symptom_of(message: str) -> str:
    """Drops a message's names, sizes, types and paths."""
    while message != (shorter := _PARTICULARS.sub(" ", message)):
        message = shorter
    return " ".join(re.findall(r"[A-Za-z][\w.]*\w", message))[:_SYMPTOM_CHARACTERS].strip()


def is_suspect(oracle: Oracle, sample: Sample, outcome: Outcome) -> bool:
    """Says whether the other backends need to be asked at all."""
    return isinstance(outcome, BackendFailure) or bool(oracle.differences(outcome, sample.expected))


def fault_of(label: str, sample: Sample, outcomes: Mapping[str, Outcome], oracle: Oracle) -> Fault | None:
    """The evaluator alone never convicts a backend of wrong values, since it has faults of its own."""
    outcome = outcomes[label]
    others = {name: one for name, one in outcomes.items() if name != label and not isinstance(one, BackendFailure)}
    if isinstance(outcome, BackendFailure):
        if outcome.status in ("crashed", "timeout"):
            return Fault(label, "crash" if outcome.status == "crashed" else "hang", "", outcome.message)
        return (
            Fault(label, "refusal", symptom_of(outcome.message), outcome.message, next(iter(others)))
            if others
            else None
        )
    undecided = None
    for output, difference in oracle.differences(outcome, sample.expected).items():
        for name, theirs in others.items():
            if not (between := oracle.differences(outcome, theirs).get(output)):
                continue
            if output not in oracle.differences(theirs, sample.expected):
                return Fault(label, "wrong", difference.symptom, difference.text, name)
            if between.symptom == "values" or not _SHAPED_BY_DATA.isdisjoint(sample.operators):
                undecided = Fault(label, "wrong", between.symptom, between.text, name, is_sided=False)
        if difference.symptom != "values" and _SHAPED_BY_DATA.isdisjoint(sample.operators):
            return Fault(label, "wrong", difference.symptom, difference.text)
    return undecided
