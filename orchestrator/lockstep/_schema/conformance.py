"""Defines `conformance.json`, format 1, and what is counted from it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from lockstep._base.diagnostics import Diagnostic, Finding, Note, Undecided
from lockstep._base.errors import FailureCause

# `random` means that the shapes and types are right, and the values cannot be judged.
Verdict = Literal["right", "wrong", "refused", "crashed", "random"]
VERDICTS: tuple[Verdict, ...] = ("right", "wrong", "refused", "crashed", "random")


class Outcome(BaseModel):
    verdict: Verdict
    message: str | None = None


class TestedBackend(BaseModel):
    label: str
    backend: str
    engine: str | None = None
    version: str | None = None
    # This says why it could not take the tests, or not all of them.
    unavailable: str | None = None
    cause: FailureCause | None = None
    totals: dict[Verdict, int] = {}
    packages: dict[str, str] = {}


class TestResults(BaseModel):
    name: str
    operator: str
    # This is keyed by label.
    results: dict[str, Outcome] = {}


class Change(BaseModel):
    """Records a test case whose verdict differs between two backends of one engine."""

    case: str
    # These two are labels.
    old: str
    new: str
    before: Verdict
    after: Verdict

    @property
    def is_regression(self) -> bool:
        """Says whether the verdict got worse, as it also does when a refusal becomes a wrong result or a crash."""
        order = {"right": 0, "random": 0, "refused": 1, "crashed": 2, "wrong": 3}
        return order[self.after] > order[self.before]


class Conformance(BaseModel):
    format: int = 1
    onnx_version: str
    rtol: float
    atol: float
    command: list[str] = []
    exit_code: int | None = None
    backends: list[TestedBackend]
    # These are the changes between the first backend of an engine and each later one.
    changes: list[Change] = []
    cases: list[TestResults]

    def by_operator(self) -> dict[str, dict[str, Counter[Verdict]]]:
        counts: dict[str, dict[str, Counter[Verdict]]] = defaultdict(lambda: defaultdict(Counter))
        for case in self.cases:
            for label, outcome in case.results.items():
                counts[case.operator][label][outcome.verdict] += 1
        return counts

    def pairs(self) -> list[tuple[str, str]]:
        firsts = {backend.engine: backend.label for backend in reversed(self.backends)}
        return [(firsts[b.engine], b.label) for b in self.backends if b.engine and firsts[b.engine] != b.label]

    def add_up(self) -> None:
        for backend in self.backends:
            counts = Counter(c.results[backend.label].verdict for c in self.cases if backend.label in c.results)
            backend.totals = {verdict: counts[verdict] for verdict in VERDICTS}
        self.changes = [
            Change(case=case.name, old=old, new=new, before=before, after=after)
            for old, new in self.pairs()
            for case in self.cases
            if old in case.results and new in case.results
            if (before := case.results[old].verdict) != (after := case.results[new].verdict)
        ]

    def diagnostics(self, *, regressions_only: bool, backends_named: bool) -> Iterator[Diagnostic]:
        missing = [backend for backend in self.backends if backend.unavailable]
        may_excuse = not backends_named and len(self.backends) - len(missing) >= 2
        for backend in missing:
            is_excused = may_excuse and backend.cause == "platform"
            yield (Note.EXCUSED if is_excused else Undecided.NO_RESULT).of(backend.label)
        for backend in self.backends:
            worse = sum(change.is_regression and change.new == backend.label for change in self.changes)
            if count := worse if regressions_only else backend.totals["wrong"] + backend.totals["crashed"]:
                yield Finding.FAILED_TESTS.of(backend.label, count=count)
