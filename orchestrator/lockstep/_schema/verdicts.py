"""Turns diagnostics into a verdict and an exit code. Every command's exit code comes from `judge`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from lockstep._base.diagnostics import Diagnostic, Finding, Note, Undecided, of_kind
from lockstep._base.errors import FINDING, NO_RESULT, OK

CaseVerdict = Literal["agree", "mismatch", "incomplete", "unchecked", "skipped"]

# The first of these kinds that a case has gives its verdict.
VERDICTS: Mapping[str, CaseVerdict] = {
    Finding.MISMATCH: "mismatch",
    Finding.UNSTEADY: "mismatch",
    Undecided.SKIPPED: "skipped",
    Undecided.CASE_ERROR: "incomplete",
    Undecided.UNFINISHED: "incomplete",
    Undecided.INVALID_MODEL: "incomplete",
    Undecided.NO_RESULT: "incomplete",
    Undecided.SET_REFUSED: "incomplete",
    Undecided.SET_IN_DOUBT: "incomplete",
    Undecided.NO_EVIDENCE: "unchecked",
    Undecided.HIDDEN_SCORES: "unchecked",
    Undecided.TOO_NOISY: "unchecked",
    Undecided.FAR_FROM_EXPECTED: "unchecked",
    Undecided.FEW_LABELS: "unchecked",
    Undecided.HIDDEN_DIFFERENCE: "unchecked",
    Note.EXCUSED: "incomplete",
    Note.ONLY_EXPORTED: "incomplete",
    Note.NOTHING_TO_COMPARE: "unchecked",
}


@dataclass(frozen=True)
class Outcome:
    verdict: CaseVerdict
    exit_code: int


def judge(diagnostics: Iterable[Diagnostic], *, strict: bool = False) -> Outcome:
    """Gives 1 if something was found, 3 if something is undecided, and 0 only if every check was made and passed."""
    found = [*diagnostics]
    kinds = {one.kind for one in found}
    severities = {one.severity for one in found}
    verdict: CaseVerdict = next((verdict for kind, verdict in VERDICTS.items() if kind in kinds), "agree")
    # Bad usage and a fault of our own outrank any result.
    if codes := {one.facts["exit_code"] for one in of_kind(found, Undecided.CASE_ERROR)} - {NO_RESULT}:
        return Outcome(verdict, max(codes))
    if "finding" in severities or (strict and "warning" in severities):
        return Outcome(verdict, FINDING)
    return Outcome(verdict, NO_RESULT if "undecided" in severities else OK)


def most_serious(codes: Iterable[int]) -> int:
    """Joins the exit codes of several cases."""
    return max(codes, key=lambda code: (code not in (OK, FINDING, NO_RESULT), code == FINDING, code), default=NO_RESULT)
