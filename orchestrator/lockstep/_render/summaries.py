"""Says in one line what a case's verdict rests on."""

from lockstep._base.diagnostics import Diagnostic, Note, Undecided, of_kind
from lockstep._base.text import listed
from lockstep._render.sentences import sentence
from lockstep._schema.report import Case
from lockstep._schema.verdicts import VERDICTS

# A backend's own line says why it has no result.
MISSING = (Undecided.NO_RESULT, Note.EXCUSED, Note.ONLY_EXPORTED)


def in_summary(case: Case, diagnostic: Diagnostic) -> bool:
    return VERDICTS.get(diagnostic.kind) == case.verdict


def summary_of(case: Case) -> str:
    if case.verdict == "agree":
        return f"{listed([*dict.fromkeys(label for pair in case.agreement for label in pair.labels)])} agree"
    parts = [sentence(one) for one in case.diagnostics if in_summary(case, one) and one.kind not in MISSING]
    missing = {label for one in of_kind(case.diagnostics, *MISSING) for label in one.backends}
    if missing and case.verdict == "incomplete":
        parts.append(sentence(Undecided.NO_RESULT.of(*(one.label for one in case.results if one.label in missing))))
        parts += ["the others agree"] if any(pair.agrees for pair in case.agreement) else []
    return "; ".join(parts)
