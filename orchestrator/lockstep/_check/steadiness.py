"""Finds a backend whose runs on the same inputs differ from each other by more than rounding."""

from collections import Counter
from collections.abc import Sequence

from lockstep._base.diagnostics import Diagnostic, Finding
from lockstep._check.answers import Answer
from lockstep._check.pairs import PairChecker
from lockstep._workload.workload import Workload


def unsteady(
    workload: Workload, label: str, answers: Sequence[Answer], checker: PairChecker, *, runs_natively: bool
) -> Diagnostic | None:
    """`answers` holds each distinct result once."""
    counts = Counter(answer.input_set for answer in answers)
    repeated = [answer for answer in answers if counts[answer.input_set] > 1]
    model = workload.model_for(label)
    state = model.native.settings.get("state", "") if model.native and runs_natively else ""
    # Without a graph, nothing says whether the model draws random numbers.
    if not repeated or not (model.graph.makers or state):
        return None
    for name, verdict in checker.check({label: repeated}, label, label).items():
        if difference := verdict.comparison.difference:
            return Finding.UNSTEADY.of(label, output=name, difference=difference, state=state)
    return None
