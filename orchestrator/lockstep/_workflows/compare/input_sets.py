"""Finds the input sets on which two stored cases can be compared."""

from collections.abc import Sequence

from lockstep._base.diagnostics import Diagnostic, Note
from lockstep._base.errors import UsageError
from lockstep._base.text import listed
from lockstep._schema.report import Case


def _cause(old: Case, new: Case) -> str:
    names = listed([*map(repr, sorted({*old.fitted_inputs} ^ {*new.fitted_inputs}))])
    return f"only one of the runs generated {names} inside the domain of Log, Sqrt, division or the like"


def shared_sets(old: Case, new: Case, *, is_first_shared: bool) -> list[int]:
    """Returns the indices of the sets that both ran. The first may differ only because one run kept it in a domain."""
    hashes = zip(old.input_set_sha256, new.input_set_sha256, strict=False)
    shared = [index for index, (was, now) in enumerate(hashes) if was == now]
    if is_first_shared:
        return shared or [0]
    refusal = f"case {old.name!r} ran on different inputs in the two reports"
    remedy = "run both with the same --inputs, or with the same --seed and shapes"
    if old.fitted_inputs == new.fitted_inputs or (old.seed, old.inputs) != (new.seed, new.inputs):
        raise UsageError(f"{refusal}: {remedy}")
    if not shared:
        raise UsageError(
            f"{refusal}, since {_cause(old, new)}: record the baseline again with this release of Lockstep, "
            "or run both with the same --inputs"
        )
    return shared


def fewer_sets_note(old: Case, new: Case, shared: Sequence[int]) -> Diagnostic:
    return Note.FEWER_SETS.of(numbers=[index + 1 for index in shared], cause=_cause(old, new))
